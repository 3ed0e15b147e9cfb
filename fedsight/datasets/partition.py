"""Dividing images among splits, folds and sites, without ever parting a group.

Each group draws a number from the seed and its own name or content, and that number alone places
it, except in a class that would otherwise miss a split. So other files move nothing, and a partner
site, which calls `split_sites` for itself alone, gets the splits that a simulation gives it.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from fedsight.core.errors import listed
from fedsight.core.findings import NO_FINDING, UNKNOWN, memberships
from fedsight.core.names import Split, identity
from fedsight.core.seeds import derive_generator, derive_seed
from fedsight.core.wording import counted
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.datasets.copies import DRAWN_NUMBERS, are_copies, with_copies_joined
from fedsight.datasets.earlier_split import EarlierSplit, with_split_of
from fedsight.datasets.images.decoding import content_digest

TEST_LEFT_OUT = "The data brings a test split, which is left out. `fedsight evaluate` scores it."
_ROUNDING = 1e-6


@dataclass(frozen=True)
class SiteSplits:
    """One site's images, by split."""

    name: str
    train: ImageSet = field(default_factory=ImageSet)
    validation: ImageSet = field(default_factory=ImageSet)
    test: ImageSet = field(default_factory=ImageSet)

    @property
    def has_findings(self) -> bool:
        """Whether an image may have several findings."""
        return any(images.has_findings for images in (self.train, self.validation, self.test))


@dataclass(frozen=True)
class Draws:
    """All that is random in a split. A stored run may bring a subclass, to draw as it once did."""

    seed: int

    def grouped(self, catalogue: Catalogue) -> Catalogue:
        """Return the catalogue with the groups that the draws need. This opens each image once."""
        return with_copies_joined(catalogue)

    def identify(self, catalogue: Catalogue) -> str:
        """Return a hash of all in the data that the draws depend on."""
        return catalogue.identify(*map(identity, catalogue.group_names.values()))

    def sample(
        self, images: ImageSet, fraction: float, split: Split, site: str, least: int = 1
    ) -> NDArray[np.bool_]:
        """Mark the images of the groups whose draw is below `fraction`, but for small classes.

        A class that has `least` images keeps as many unmarked, and any class keeps one. Of the
        groups that it can spare, one or more are marked, and the test leaves one for validation.
        """
        draws, group_of = _draws(images, derive_seed(self.seed, split))
        sampled = draws < fraction
        for _, members, sizes in _groups_by_class(images, draws, group_of):
            kept = least if sizes.sum() >= least else 1
            spare = int(np.sum(sizes.sum() - np.cumsum(sizes) >= kept))
            if split == "test" and spare > 1:
                spare -= 1
            sampled[members[spare:]] = False
            if spare and not sampled[members].any():
                sampled[members[0]] = True
        return sampled[group_of]

    def partition(
        self, images: ImageSet, classes: Sequence[str], num_sites: int, alpha: float
    ) -> list[ImageSet]:
        """Divide each class's groups among the sites with chances drawn from Dirichlet(alpha).

        A site may receive nothing. A group of several classes goes by the rarest.
        """
        draws, group_of = _draws(images, derive_seed(self.seed, "site"))
        names = (*classes, NO_FINDING)
        site_of: Indices = np.empty(len(draws), dtype=np.int64)
        for label, members, _ in _groups_by_class(images, draws, group_of):
            generator = derive_generator(self.seed, "shares", identity(names[label]))
            ends = np.cumsum(generator.dirichlet(np.full(num_sites, alpha)))
            site_of[members] = np.searchsorted(ends[:-1], draws[members], side="right")
        return [images.where(site_of[group_of] == site) for site in range(num_sites)]

    def anchors(self, candidates: Sequence[Path], count: int, test: ImageSet) -> tuple[Path, ...]:
        """Draw some of the files that are no copies of a test image."""

        def draw(path: Path) -> int:
            return derive_seed(self.seed, "anchor", content_digest(path).hex())

        allowed = compress(candidates, ~are_copies(candidates, test.paths))
        return tuple(sorted(allowed, key=draw)[:count])


@dataclass(frozen=True)
class SplitOptions:
    """How a site's images are split. Without a `validation_fraction`, none is drawn."""

    draws: Draws
    test_fraction: float
    validation_fraction: float | None
    min_class_images: int = 1
    earlier: EarlierSplit | None = None


def ready_to_split(catalogue: Catalogue, options: SplitOptions) -> Catalogue:
    """Return the catalogue with its final groups, and with the splits of any earlier run."""
    catalogue = options.draws.grouped(catalogue)
    return with_split_of(options.earlier, catalogue) if options.earlier else catalogue


def split_sites(
    images_by_site: Mapping[str, ImageSet],
    catalogue: Catalogue,
    options: SplitOptions,
    keeps_test: bool,
) -> list[SiteSplits]:
    """Split each site's images. A split that the data does not give is drawn from its training set.

    Without `keeps_test`, the model is tested elsewhere, and any given test images go unused.
    """
    sites = [given_splits(name, images, catalogue) for name, images in images_by_site.items()]
    if keeps_test:
        sites = draw_split(sites, "test", catalogue, options)
    else:
        sites = [replace(site, test=ImageSet()) for site in sites]
    return draw_split(sites, "validation", catalogue, options)


def given_splits(name: str, images: ImageSet, catalogue: Catalogue) -> SiteSplits:
    """Return a site's images in the splits that the data gives them."""
    return SiteSplits(name, *(catalogue.part(images, split) for split in get_args(Split)))


def draw_split(
    sites: list[SiteSplits], split: Split, catalogue: Catalogue, options: SplitOptions
) -> list[SiteSplits]:
    """Move a fraction of each site's training groups to a split, unless the data gives it."""
    fraction = options.test_fraction if split == "test" else options.validation_fraction
    if fraction is None:
        return sites
    # One site's test split serves all, but each site measures its gap on validation of its own.
    has_test = split == "test" and any(site.test for site in sites)
    # A copy of an image that the data has placed follows it, unless the data placed that too.
    given = {group for site in sites for group in getattr(site, split).groups.tolist()}
    # A group that several sites hold goes where the first of them puts it.
    decided = given.union(*(site.validation.groups.tolist() for site in sites))
    chosen: set[int] = set()

    def draw(site: SiteSplits) -> SiteSplits:
        groups = site.train.groups.tolist()
        is_given = has_test or bool(getattr(site, split))
        may_move = np.array(
            [not (is_given and p in catalogue.splits) for p in site.train.paths], bool
        )
        free = site.train.where(may_move & ~_among(groups, decided))
        sampled = options.draws.sample(free, fraction, split, site.name, options.min_class_images)
        chosen.update(free.groups[sampled].tolist())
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
    rest = catalogue.changed(lambda images: images.where(~np.isin(images.groups, tested.groups)))
    return replace(rest, unlabelled=unlabelled, notes=(*catalogue.notes, TEST_LEFT_OUT))


def withhold_small_classes(
    site: SiteSplits, classes: Sequence[str], least: int
) -> tuple[SiteSplits, str | None]:
    """Leave out each class with fewer than `least` training images, and tell the site's user."""
    if site.has_findings:
        return (site, None) if least == 1 else _withhold_rare_findings(site, classes, least)
    splits = (site.train, site.validation, site.test)
    is_kept = site.train.class_sizes(len(classes)) >= least
    held = np.unique(ImageSet.join(splits).labels)
    if least == 1 or not (small := [classes[label] for label in held if not is_kept[label]]):
        return site, None
    # They leave every split, or the splits' sizes would reveal a small class.
    return SiteSplits(site.name, *(images.of_classes(is_kept) for images in splits)), (
        f'Site "{site.name}" withholds these classes, because it has fewer than {least} training '
        f"images of each (min-class-images): {listed(small)}."
    )


def _withhold_rare_findings(
    site: SiteSplits, findings: Sequence[str], least: int
) -> tuple[SiteSplits, str | None]:
    """Forget each finding unless `least` images have it and as many lack it."""
    train, count, singled_out = site.train, len(findings), 0
    while train := train.of_classes(train.class_sizes(count) >= least):
        # Two findings that differ in one image would give it away, as the difference of their
        # sums. Its leverage is at least 1/k if any combination of sums is of only k images.
        members = memberships(train.labels).astype(np.float64)
        leverages = np.vecdot(members, np.linalg.pinv(members, rtol=_ROUNDING).T)
        if not (exposed := leverages > 1 / min(least - 1, 2) - _ROUNDING).any():
            break
        train, singled_out = train.where(~exposed), singled_out + exposed.sum()
    # The other splits add to no sum of features, so a site may test what it does not train on.
    is_common = ImageSet.join([site.train, site.validation, site.test]).class_sizes(count) >= least
    others = (images.of_classes(is_common) for images in (site.validation, site.test))

    withheld = []
    labelled = (site.train.labels.reshape(-1, count) != UNKNOWN).any(axis=0)
    if rare := list(compress(findings, labelled & (train.class_sizes(count) == 0))):
        withheld.append(
            f"these findings, because fewer than {least} of its training images have each, or "
            f"lack it (min-class-images): {listed(rare)}"
        )
    if singled_out:
        withheld.append(
            f"{counted(singled_out, 'training image')} that the difference between its findings' "
            "sums would single out"
        )
    note = f'Site "{site.name}" withholds {". It also withholds ".join(withheld)}.'
    return SiteSplits(site.name, train, *others), note if withheld else None


def assign_folds(images: ImageSet, count: int, seed: int) -> Indices:
    """Return each image's fold of a cross-validation. A class of two groups or more is in two."""
    draws, group_of = _draws(images, derive_seed(seed, "fold"))
    folds = (draws * count).astype(np.int64)
    by_class = [members for _, members, _ in _groups_by_class(images, draws, group_of)]
    for members in (*by_class, np.argsort(draws)):
        if len(members) > 1 and np.ptp(folds[members]) == 0:
            folds[members[-1]] = (folds[members[-1]] + 1) % count
    return folds[group_of]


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
    labels, counts = np.unique(strata := images.strata, return_counts=True)
    by_class = np.split(group_of[np.argsort(strata)], np.cumsum(counts)[:-1])
    for index in np.argsort(-counts, kind="stable"):
        members, sizes = np.unique(by_class[index], return_counts=True)
        rising = np.argsort(draws[members])
        yield int(labels[index]), members[rising], sizes[rising]
