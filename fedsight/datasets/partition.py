"""Seeded ways to divide images among sites and splits, which never part a group."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fedsight.config import DEFAULT_SITES, Settings
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.image_set import ImageSet, Indices
from fedsight.errors import InputError, did_you_mean, listed
from fedsight.names import Split, composed
from fedsight.seeds import derive_generator

_MOST_SITES_NAMED = 30


def sample_in_proportion(
    labels: NDArray[np.integer], fraction: float, generator: np.random.Generator
) -> Indices:
    """Return the positions of ⌊fraction · n⌋ labels, in the classes' proportions."""
    count = int(fraction * len(labels))
    by_class = np.lexsort((generator.random(len(labels)), labels))
    # Even steps along the class-sorted list stratify without rounding small classes away.
    steps = (np.arange(count) + generator.random()) * len(labels) / max(count, 1)
    return np.sort(by_class[steps.astype(np.int64)])


def sample_groups(
    images: ImageSet, fraction: float, generator: np.random.Generator
) -> NDArray[np.bool_]:
    """Mark the images of a sample of the groups, in the classes' proportions."""
    labels, group_of = _label_groups(images)
    return np.isin(group_of, sample_in_proportion(labels, fraction, generator))


def split_off(
    images: ImageSet, fraction: float, generator: np.random.Generator
) -> tuple[ImageSet, ImageSet]:
    """Return the rest, and a sample of the groups in the classes' proportions."""
    sampled = sample_groups(images, fraction, generator)
    return images.where(~sampled), images.where(sampled)


def deal_by_dirichlet(
    images: ImageSet, num_sites: int, alpha: float, generator: np.random.Generator
) -> list[ImageSet]:
    """Share each class's groups among the sites in proportions drawn from Dirichlet(alpha).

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


def deal_into_folds(images: ImageSet, count: int, generator: np.random.Generator) -> Indices:
    """Return each image's fold of a cross-validation. A class's groups go to the folds in turn."""
    labels, group_of = _label_groups(images)
    turns: Indices = np.lexsort((generator.random(len(labels)), labels)).argsort()
    return turns[group_of] % count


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


@dataclass(frozen=True)
class Share:
    """The images that one site holds."""

    name: str
    train: ImageSet = field(default_factory=ImageSet)
    validation: ImageSet = field(default_factory=ImageSet)
    test: ImageSet = field(default_factory=ImageSet)


def set_test_aside(
    catalogue: Catalogue, settings: Settings, dealt: bool
) -> tuple[list[Share], ImageSet]:
    """Return the holders of the training images, and the test images that belong to none."""
    if settings.holdout is not None:
        return _hold_out(catalogue, composed(settings.holdout), settings)
    holders = {"pool": catalogue.images} if dealt else catalogue.sites
    shares = [as_brought(catalogue, name, images) for name, images in holders.items()]
    shares = cut(shares, "test", settings.test_fraction, catalogue, settings.seed)
    if dealt:
        (pool,) = shares
        return [replace(pool, test=ImageSet())], pool.test
    return shares, ImageSet()


def cut(
    shares: list[Share], split: Split, fraction: float, catalogue: Catalogue, seed: int
) -> list[Share]:
    """Move a fraction of each site's training groups to a split that the data does not bring."""
    # One site's test split serves all, but each site measures its gap on validation of its own.
    has_test = split == "test" and any(share.test for share in shares)
    # A group that several sites hold goes where the first of them puts it.
    decided: set[int] = set()
    chosen: set[int] = set()

    def cut_one(share: Share) -> Share:
        groups = share.train.groups.tolist()
        brought = has_test or bool(getattr(share, split))
        free = share.train.where(
            [
                group not in decided and not (brought and path in catalogue.splits)
                for path, group in zip(share.train.paths, groups, strict=True)
            ]
        )
        _, sample = split_off(free, fraction, derive_generator(seed, split, share.name))
        decided.update(groups)
        chosen.update(sample.groups.tolist())
        moves = np.array([group in chosen for group in groups], dtype=bool)
        rest, moved = share.train.where(~moves), share.train.where(moves)
        if split == "test":
            return replace(share, train=rest, test=ImageSet.join([share.test, moved]))
        return replace(share, train=rest, validation=ImageSet.join([share.validation, moved]))

    return [cut_one(share) for share in shares]


def deal(shares: list[Share], catalogue: Catalogue, settings: Settings) -> list[Share]:
    """Pool the images, and deal them to new sites. Validation images follow the same deal."""
    count = settings.sites or DEFAULT_SITES
    names = [f"site-{number:0{len(str(count))}}" for number in range(1, count + 1)]
    if settings.holdout in names:
        raise InputError(
            f'--sites would make a second site called "{settings.holdout}". '
            "Rename the held-out site."
        )
    pool = ImageSet.join(part for share in shares for part in (share.train, share.validation))
    hands = deal_by_dirichlet(pool, count, settings.alpha, derive_generator(settings.seed, "deal"))
    return [as_brought(catalogue, name, hand) for name, hand in zip(names, hands, strict=True)]


def as_brought(catalogue: Catalogue, name: str, images: ImageSet) -> Share:
    """Return a site's images in the splits that the data gives them."""
    if not catalogue.splits:
        return Share(name, images)
    return Share(
        name,
        catalogue.part(images, "train"),
        catalogue.part(images, "validation"),
        catalogue.part(images, "test"),
    )


def withhold_small_classes(share: Share, catalogue: Catalogue, least: int) -> Share:
    """Leave out each class of which a site has fewer than `least` training images."""
    if least == 1:
        return share
    # Out of every split, or their sizes would give a small class away.
    shared = np.bincount(share.train.labels, minlength=len(catalogue.classes)) >= least
    splits = (share.train, share.validation, share.test)
    return Share(share.name, *(images.where(shared[images.labels]) for images in splits))


def held_out_images(catalogue: Catalogue, images: ImageSet) -> ImageSet:
    """Return what a held-out site is tested on: its test split, or else all of it."""
    return catalogue.part(images, "test") or images


def _hold_out(catalogue: Catalogue, name: str, settings: Settings) -> tuple[list[Share], ImageSet]:
    """Test on one site. The other sites' test images go unused."""
    if not catalogue.sites:
        raise InputError(
            f'There is no site "{name}" to hold out: {settings.data} has classes but no sites. '
            "Leave --holdout out, or add site folders or a site column."
        )
    if name not in catalogue.sites:
        raise InputError(
            f'There is no site "{name}" to hold out.{did_you_mean(name, catalogue.sites)} '
            f"Set --holdout to one of: {listed(catalogue.sites, _MOST_SITES_NAMED)}."
        )
    if not catalogue.sites[name]:
        raise InputError(f'The held-out site "{name}" has no images. Hold out another site.')

    test = held_out_images(catalogue, catalogue.sites[name])
    shares = [
        replace(as_brought(catalogue, other, images), test=ImageSet())
        for other, images in catalogue.sites.items()
        if other != name
    ]
    _require_apart(test, ImageSet.join(part for s in shares for part in (s.train, s.validation)))
    return shares, test


def _require_apart(test: ImageSet, others: ImageSet) -> None:
    _, in_test, in_others = np.intersect1d(test.groups, others.groups, return_indices=True)
    if len(in_test):
        raise InputError(
            f"A group spans the held-out site and another, which inflates the score: it has both "
            f"{test.paths[in_test[0]]} and {others.paths[in_others[0]]}. If each site numbers its "
            "own groups, put the site's name before the number. Otherwise keep the group at one."
        )
