"""Dividing images among splits, folds and sites, without ever parting a group.

Each group draws a number from the seed and its own name or content, and that number alone places
it, except in a class that would otherwise miss a split. So other files move nothing, and a partner
site, which calls `split_sites` for itself alone, gets the splits that a simulation gives it.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fedsight.config import Settings
from fedsight.core.errors import listed
from fedsight.core.names import Split, identity
from fedsight.core.seeds import derive_generator, derive_seed
from fedsight.datasets import stored_draws
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.datasets.copies import DRAWN_NUMBERS, with_copies_joined
from fedsight.datasets.earlier_split import with_split_of

TEST_LEFT_OUT = "The data brings a test split, which is left out. `fedsight evaluate` scores it."


@dataclass(frozen=True)
class SiteSplits:
    """One site's images, by split."""

    name: str
    train: ImageSet = field(default_factory=ImageSet)
    validation: ImageSet = field(default_factory=ImageSet)
    test: ImageSet = field(default_factory=ImageSet)


def ready_to_split(catalogue: Catalogue, settings: Settings) -> Catalogue:
    """Return the catalogue with the groups that the draws need. This opens each image once."""
    if settings.split_by == "content":
        catalogue = with_copies_joined(catalogue)
    return with_split_of(settings.split_from, catalogue) if settings.split_from else catalogue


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
    # A copy of an image that the data has placed follows it, unless the data placed that too.
    given = {group for site in sites for group in getattr(site, split).groups.tolist()}
    # A group that several sites hold goes where the first of them puts it.
    decided = given.union(*(site.validation.groups.tolist() for site in sites))
    chosen: set[int] = set()

    def sample(free: ImageSet, name: str) -> NDArray[np.bool_]:
        if settings.split_by == "order":
            return stored_draws.sample_groups(free, fraction, settings.seed, split, name)
        seed, least = derive_seed(settings.seed, split), settings.min_class_images
        return sample_groups(free, fraction, seed, least, leaves_one=split == "test")

    def draw(site: SiteSplits) -> SiteSplits:
        groups = site.train.groups.tolist()
        is_given = has_test or bool(getattr(site, split))
        may_move = np.array(
            [not (is_given and p in catalogue.splits) for p in site.train.paths], bool
        )
        free = site.train.where(may_move & ~_among(groups, decided))
        chosen.update(free.groups[sample(free, site.name)].tolist())
        decided.update(groups)
        moves = _among(groups, chosen) | (may_move & _among(groups, given))
        rest, moved = site.train.where(~moves), site.train.where(moves)
        if split == "test":
            return replace(site, train=rest, test=ImageSet.join([site.test, moved]))
        return replace(site, train=rest, validation=ImageSet.join([site.validation, moved]))

    return [draw(site) for site in sites]


def held_out_images(catalogue: Catalogue, images: ImageSet) -> ImageSet:
    """Return what a held-out site is tested on: its test split, or else all of it."""
    return catalogue.part(images, "test") or images


def without_test_split(catalogue: Catalogue) -> Catalogue:
    """Leave out the test split that the data gives, with its images' groups and their copies."""
    tested = catalogue.part(catalogue.images, "test")
    names = [catalogue.group_names.get(path, "") for path in tested.paths]
    names += [entry.group for entry in catalogue.unlabelled if entry.split == "test"]
    patients = set(map(identity, names)) - {""}
    unlabelled = tuple(
        entry
        for entry in catalogue.unlabelled
        if entry.split != "test" and identity(entry.group) not in patients
    )
    if not tested and len(unlabelled) == len(catalogue.unlabelled):
        return catalogue

    def rest(images: ImageSet) -> ImageSet:
        return images.where(~np.isin(images.groups, tested.groups))

    return replace(
        catalogue,
        images=rest(catalogue.images),
        sites={name: rest(images) for name, images in catalogue.sites.items()},
        unlabelled=unlabelled,
        notes=(*catalogue.notes, TEST_LEFT_OUT),
    )


def withhold_small_classes(site: SiteSplits, catalogue: Catalogue, least: int) -> SiteSplits:
    """Leave out each class of which a site has fewer than `least` training images."""
    if least == 1:
        return site
    # They leave every split, or the splits' sizes would reveal a small class.
    is_kept = np.bincount(site.train.labels, minlength=len(catalogue.classes)) >= least
    splits = (site.train, site.validation, site.test)
    return SiteSplits(site.name, *(images.where(is_kept[images.labels]) for images in splits))


def note_on_withheld(site: SiteSplits, classes: Sequence[str], least: int) -> str | None:
    """Tell a site's own user what `withhold_small_classes` leaves out."""
    held = np.unique(np.concatenate([site.train.labels, site.validation.labels, site.test.labels]))
    sizes = np.bincount(site.train.labels, minlength=len(classes))
    if least == 1 or not (small := [classes[label] for label in held if sizes[label] < least]):
        return None
    return (
        f'Site "{site.name}" withholds these classes, because it has fewer than {least} training '
        f"images of each (min-class-images): {listed(small)}."
    )


def dirichlet_partition(
    images: ImageSet, classes: Sequence[str], num_sites: int, alpha: float, seed: int
) -> list[ImageSet]:
    """Divide each class's groups among the sites with chances drawn from Dirichlet(alpha).

    A site may receive nothing. A group of several classes goes by the rarest.
    """
    draws, group_of = _draws(images, derive_seed(seed, "site"))
    site_of: Indices = np.empty(len(draws), dtype=np.int64)
    for label, members, _ in _groups_by_class(images, draws, group_of):
        generator = derive_generator(seed, "shares", identity(classes[label]))
        ends = np.cumsum(generator.dirichlet(np.full(num_sites, alpha)))
        site_of[members] = np.searchsorted(ends[:-1], draws[members], side="right")
    return [images.where(site_of[group_of] == site) for site in range(num_sites)]


def assign_folds(images: ImageSet, count: int, seed: int) -> Indices:
    """Return each image's fold of a cross-validation. A class of two groups or more is in two."""
    draws, group_of = _draws(images, derive_seed(seed, "fold"))
    folds = (draws * count).astype(np.int64)
    by_class = [members for _, members, _ in _groups_by_class(images, draws, group_of)]
    for members in (*by_class, np.argsort(draws)):
        if len(members) > 1 and np.ptp(folds[members]) == 0:
            folds[members[-1]] = (folds[members[-1]] + 1) % count
    return folds[group_of]


def sample_groups(
    images: ImageSet, fraction: float, seed: int, least: int = 1, leaves_one: bool = False
) -> NDArray[np.bool_]:
    """Mark the images of the groups whose draw is below `fraction`, but for small classes.

    A class that has `least` images keeps as many unmarked, and any class keeps one. Of the groups
    that it can spare, one or more are marked, and with `leaves_one` a second is left for later.
    """
    draws, group_of = _draws(images, seed)
    sampled = draws < fraction
    for _, members, sizes in _groups_by_class(images, draws, group_of):
        kept = least if sizes.sum() >= least else 1
        spare = int(np.sum(sizes.sum() - np.cumsum(sizes) >= kept))
        if leaves_one and spare > 1:
            spare -= 1
        sampled[members[spare:]] = False
        if spare and not sampled[members].any():
            sampled[members[0]] = True
    return sampled[group_of]


def sample_in_proportion(
    labels: NDArray[np.integer], fraction: float, generator: np.random.Generator
) -> Indices:
    """Return the positions of ⌊fraction · n⌋ labels, in the classes' proportions."""
    count = int(fraction * len(labels))
    by_class = np.lexsort((generator.random(len(labels)), labels))
    # Even steps along the class-sorted list stratify without rounding small classes away.
    steps = (np.arange(count) + generator.random()) * len(labels) / max(count, 1)
    return np.sort(by_class[steps.astype(np.int64)])


def _among(groups: list[int], wanted: set[int]) -> NDArray[np.bool_]:
    return np.array([group in wanted for group in groups], dtype=bool)


def _draws(images: ImageSet, seed: int) -> tuple[NDArray[np.float64], Indices]:
    """Return a uniform number in [0, 1) for each group, and each image's place in that list."""
    groups, group_of = np.unique(images.groups, return_inverse=True)
    digests = b"".join(
        hashlib.blake2b(b"%d %d" % (seed, group % DRAWN_NUMBERS), digest_size=8).digest()
        for group in groups.tolist()
    )
    return (np.frombuffer(digests, ">u8") >> 11) / 2.0**53, group_of


def _groups_by_class(
    images: ImageSet, draws: NDArray[np.float64], group_of: Indices
) -> Iterator[tuple[int, Indices, Indices]]:
    """Yield each class, its groups by rising draw, and how many of its images each one has.

    The rarest class comes last, so that it has the last word on a group of several classes.
    """
    labels, counts = np.unique(images.labels, return_counts=True)
    by_class = np.split(group_of[np.argsort(images.labels)], np.cumsum(counts)[:-1])
    for index in np.argsort(-counts, kind="stable"):
        members, sizes = np.unique(by_class[index], return_counts=True)
        rising = np.argsort(draws[members])
        yield int(labels[index]), members[rising], sizes[rising]
