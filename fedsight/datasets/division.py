"""Dividing a catalogue among sites and splits, with respect for the splits that it brings."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedsight.config import DEFAULT_SITES, Settings
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.image_set import ImageSet
from fedsight.datasets.names import Split, composed
from fedsight.datasets.splits import deal_by_dirichlet, split_off
from fedsight.errors import InputError, did_you_mean, listed
from fedsight.seeds import derive_generator

_MOST_SITES_NAMED = 30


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
