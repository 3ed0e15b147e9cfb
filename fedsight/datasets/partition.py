"""Dividing images among splits and among sites. The draws are seeded, and never part a group.

`split_sites` makes the training, validation and test splits. A simulation calls it for all its
sites and a partner site for itself alone, so that both get the same splits from the same seed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fedsight.config import Settings
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.names import Split
from fedsight.seeds import derive_generator


@dataclass(frozen=True)
class SiteSplits:
    """One site's images, by split."""

    name: str
    train: ImageSet = field(default_factory=ImageSet)
    validation: ImageSet = field(default_factory=ImageSet)
    test: ImageSet = field(default_factory=ImageSet)


def split_sites(
    images_by_site: Mapping[str, ImageSet],
    catalogue: Catalogue,
    settings: Settings,
    keeps_test: bool,
) -> list[SiteSplits]:
    """Split each site's images. A split that the data does not give is drawn from its training set.

    Without `keeps_test`, the model is tested elsewhere, and any given test images go unused.
    """
    sites = [given_splits(name, images, catalogue) for name, images in images_by_site.items()]
    if keeps_test:
        sites = draw_split(sites, "test", catalogue, settings)
    else:
        sites = [replace(site, test=ImageSet()) for site in sites]
    if not settings.one_shot or (settings.positive is not None and settings.epsilon is None):
        sites = draw_split(sites, "validation", catalogue, settings)
    return sites


def given_splits(name: str, images: ImageSet, catalogue: Catalogue) -> SiteSplits:
    """Return a site's images in the splits that the data gives them."""
    if not catalogue.splits:
        return SiteSplits(name, images)
    return SiteSplits(
        name,
        catalogue.part(images, "train"),
        catalogue.part(images, "validation"),
        catalogue.part(images, "test"),
    )


def draw_split(
    sites: list[SiteSplits], split: Split, catalogue: Catalogue, settings: Settings
) -> list[SiteSplits]:
    """Move a fraction of each site's training groups to a split, unless the data gives it."""
    fraction = settings.test_fraction if split == "test" else settings.validation_fraction
    # One site's test split serves all, but each site measures its gap on validation of its own.
    has_test = split == "test" and any(site.test for site in sites)
    # A group that several sites hold goes where the first of them puts it.
    decided: set[int] = set()
    chosen: set[int] = set()

    def draw(site: SiteSplits) -> SiteSplits:
        groups = site.train.groups.tolist()
        is_given = has_test or bool(getattr(site, split))
        free = site.train.where(
            [
                group not in decided and not (is_given and path in catalogue.splits)
                for path, group in zip(site.train.paths, groups, strict=True)
            ]
        )
        _, sample = split_off(free, fraction, derive_generator(settings.seed, split, site.name))
        decided.update(groups)
        chosen.update(sample.groups.tolist())
        moves = np.array([group in chosen for group in groups], dtype=bool)
        rest, moved = site.train.where(~moves), site.train.where(moves)
        if split == "test":
            return replace(site, train=rest, test=ImageSet.join([site.test, moved]))
        return replace(site, train=rest, validation=ImageSet.join([site.validation, moved]))

    return [draw(site) for site in sites]


def held_out_images(catalogue: Catalogue, images: ImageSet) -> ImageSet:
    """Return what a held-out site is tested on: its test split, or else all of it."""
    return catalogue.part(images, "test") or images


def withhold_small_classes(site: SiteSplits, catalogue: Catalogue, least: int) -> SiteSplits:
    """Leave out each class of which a site has fewer than `least` training images."""
    if least == 1:
        return site
    # They leave every split, or the splits' sizes would reveal a small class.
    is_kept = np.bincount(site.train.labels, minlength=len(catalogue.classes)) >= least
    splits = (site.train, site.validation, site.test)
    return SiteSplits(site.name, *(images.where(is_kept[images.labels]) for images in splits))


def dirichlet_partition(
    images: ImageSet, num_sites: int, alpha: float, generator: np.random.Generator
) -> list[ImageSet]:
    """Divide each class's groups among the sites in proportions drawn from Dirichlet(alpha).

    A site may receive nothing.
    """
    labels, group_of = _label_groups(images)
    site_of: Indices = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        shares = generator.dirichlet(np.full(num_sites, alpha))
        ends = np.round(np.cumsum(shares) * len(members))
        site_of[members] = np.searchsorted(ends, np.arange(len(members)), side="right")
    site_of_image = site_of[group_of]
    return [images.where(site_of_image == site) for site in range(num_sites)]


def assign_folds(images: ImageSet, count: int, generator: np.random.Generator) -> Indices:
    """Return each image's fold of a cross-validation. A class's groups go to the folds in turn."""
    labels, group_of = _label_groups(images)
    turns: Indices = np.lexsort((generator.random(len(labels)), labels)).argsort()
    return turns[group_of] % count


def split_off(
    images: ImageSet, fraction: float, generator: np.random.Generator
) -> tuple[ImageSet, ImageSet]:
    """Return the rest, and a sample of the groups in the classes' proportions."""
    sampled = sample_groups(images, fraction, generator)
    return images.where(~sampled), images.where(sampled)


def sample_groups(
    images: ImageSet, fraction: float, generator: np.random.Generator
) -> NDArray[np.bool_]:
    """Mark the images of a sample of the groups, in the classes' proportions."""
    labels, group_of = _label_groups(images)
    return np.isin(group_of, sample_in_proportion(labels, fraction, generator))


def sample_in_proportion(
    labels: NDArray[np.integer], fraction: float, generator: np.random.Generator
) -> Indices:
    """Return the positions of ⌊fraction · n⌋ labels, in the classes' proportions."""
    count = int(fraction * len(labels))
    by_class = np.lexsort((generator.random(len(labels)), labels))
    # Even steps along the class-sorted list stratify without rounding small classes away.
    steps = (np.arange(count) + generator.random()) * len(labels) / max(count, 1)
    return np.sort(by_class[steps.astype(np.int64)])


def _label_groups(images: ImageSet) -> tuple[Indices, Indices]:
    """Return a label for each group, and for each image the position of its group.

    A group counts as its rarest class, which is the one that a split could most easily miss.
    Groups are in the order of the images, so the values of their ids change no draw.
    """
    rarest_first = np.lexsort((np.bincount(images.labels)[images.labels], images.groups))
    ids, starts = np.unique(images.groups[rarest_first], return_index=True)
    leaders = rarest_first[starts]
    ordered = np.sort(leaders)
    leader_of_image = leaders[np.searchsorted(ids, images.groups)]
    return images.labels[ordered], np.searchsorted(ordered, leader_of_image)
