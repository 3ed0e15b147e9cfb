"""Labelled images, from what a data source lists to what a run uses.

A source returns a `Listing`: an `Entry` for each file, with the names that the data gives it.
`build_catalogue` checks the listing and numbers its classes and groups. The result is a
`Catalogue`, whose images are `ImageSet`s.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress, groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsight.config.defaults import FRAMES
from fedsight.core.errors import InputError, did_you_mean
from fedsight.core.findings import UNKNOWN, in_one_cell, present_in, rarer_sizes
from fedsight.core.names import Split, identity, usual_spellings
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.spellings import merged_spellings

Indices = NDArray[np.int64]
# The name of each finding that an image's source labels, with 1, 0 or `UNKNOWN`.
Findings = tuple[tuple[str, int], ...]

MOST_CLASSES = 25_000


class Entry(NamedTuple):
    """One image. "" or None stands for what the data does not say.

    If the data has several `findings` for an image, its `label` lists those that are present.
    `subgroups` has its cells in the columns that the source names for those.
    """

    path: Path
    label: str
    site: str = ""
    split: Split | None = None
    group: str = ""
    findings: Findings = ()
    subgroups: tuple[str, ...] = ()

    @property
    def classes(self) -> list[str]:
        """Its class, or each finding that its source labels."""
        return [name for name, _ in self.findings] or [self.label]

    def with_findings(self, findings: Findings) -> Self:
        """Return it with these. It has no label if none of them is known."""
        if all(value == UNKNOWN for _, value in findings):
            return self._replace(label="", findings=())
        label = in_one_cell(name for name, value in findings if value == 1)
        return self._replace(label=label, findings=findings)

    def renamed(self, new_names: Mapping[str, str | None]) -> Self:
        """Rename or drop classes, by their identities. It has no label if nothing is left."""
        if not self.findings:
            return self._replace(label=new_names.get(identity(self.label), self.label) or "")
        merged: dict[str, tuple[str, int]] = {}
        # Merged findings are present if any is, and absent only if all are.
        for old, value in sorted(self.findings, key=lambda pair: (0, UNKNOWN, 1).index(pair[1])):
            if name := new_names.get(identity(old), old):
                merged[identity(name)] = name, value
        return self.with_findings(tuple(sorted(merged.values())))


@dataclass(frozen=True)
class Listing:
    """The entries of a source, each file once, in an order that is the same on every machine.

    `sites` adds those that may have no image. `notes` are warnings about how the source was read,
    and `columns` are sentences that say which of a table's columns were taken for what. If it
    combines several sources, those are its `parts`. A table's rows that have no label are not among
    the `entries`, but in `unlabelled`.
    """

    source: Path
    entries: list[Entry]
    sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    parts: tuple[Path, ...] = ()
    unlabelled: tuple[Entry, ...] = ()

    @classmethod
    def join(cls, source: Path, parts: Sequence["Listing"]) -> Self:
        """Return the entries of all the parts, in order, with each site in one spelling."""
        site_of = usual_spellings(site for part in parts for site in part.sites)
        return cls(
            source,
            [e._replace(site=site_of.get(e.site, e.site)) for part in parts for e in part.entries],
            tuple(dict.fromkeys(site_of.values())),
            tuple(f"{part.source.name}: {note}" for part in parts for note in part.notes),
            tuple(f"{part.source.name}: {line}" for part in parts for line in part.columns),
            tuple(path for part in parts for path in (part.source, *part.parts)),
            tuple(entry for part in parts for entry in part.unlabelled),
        )

    @property
    def has_findings(self) -> bool:
        """Whether an image may have several findings."""
        return any(entry.findings for entry in self.entries)

    @property
    def spellings(self) -> dict[str, str]:
        """The usual spelling for each name of a class or a finding."""
        return usual_spellings(name for entry in self.entries for name in entry.classes)

    def renamed(self, changes: Mapping[str, str | None]) -> Self:
        """Rename classes, or drop them for None. An image that has no label left goes too."""
        new_names = {identity(old): new for old, new in changes.items()}
        entries = (entry.renamed(new_names) for entry in self.entries)
        return replace(self, entries=[entry for entry in entries if entry.label])

    def changed(self, change: Callable[[Entry], Entry]) -> Self:
        """Return the listing with a change to each entry, labelled or not."""
        entries, unlabelled = map(change, self.entries), map(change, self.unlabelled)
        return replace(self, entries=list(entries), unlabelled=tuple(unlabelled))


def listed_twice(parts: Iterable[Listing]) -> tuple[Path, str, str] | None:
    """Return a file that two listings have, and their names."""
    holders: dict[Path, Listing] = {}
    for part in parts:
        for entry in (*part.entries, *part.unlabelled):
            if (first := holders.setdefault(entry.path, part)) is not part:
                return entry.path, first.source.name, part.source.name
    return None


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Image files, and for each its position in the federation's class list and its group.

    Images with equal `groups` belong together, as one patient's do. With several findings, the
    `labels` are (n, F), as `core.findings` describes them.
    """

    paths: tuple[Path, ...] = ()
    labels: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    groups: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def join(cls, parts: Iterable["ImageSet"]) -> Self:
        """Return the images of all the parts, in order."""
        parts = [part for part in parts if part] or [cls()]
        return cls(
            tuple(path for part in parts for path in part.paths),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.groups for part in parts]),
        )

    @property
    def has_findings(self) -> bool:
        """Whether an image may have several findings."""
        return self.labels.ndim == 2

    @property
    def strata(self) -> Indices:
        """Each image's class or else its rarest finding, which is F for an image that has none."""
        if not self.has_findings:
            return self.labels
        present = self.labels == 1
        rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
        strata: Indices = np.where(present.any(axis=1), rarest, present.shape[1])
        return strata

    def class_sizes(self, count: int) -> Indices:
        """Count each class's images. A finding is as large as the smaller of its two classes."""
        if self.has_findings:
            return np.asarray(rarer_sizes(self.labels), np.int64)
        return np.bincount(self.labels, minlength=count)

    def label_texts(self, classes: Sequence[str]) -> list[str]:
        """Return each image's label as a manifest would have it."""
        if self.has_findings:
            return [in_one_cell(present_in(row, classes)) for row in self.labels]
        return [classes[label] for label in self.labels]

    def of_classes(self, wanted: NDArray[np.bool_]) -> Self:
        """Return the images of some classes. The other findings become unknown."""
        if not self.has_findings:
            return self.where(wanted[self.labels])
        labels = np.where(wanted, self.labels, UNKNOWN)
        return replace(self, labels=labels).where((labels != UNKNOWN).any(axis=1))

    def take(self, indices: Indices) -> Self:
        """Return the images at these positions."""
        paths = tuple(self.paths[index] for index in indices)
        return type(self)(paths, self.labels[indices], self.groups[indices])

    def where(self, wanted: ArrayLike) -> Self:
        """Return the images that a boolean mask selects."""
        return self.take(np.flatnonzero(wanted))

    def without(self, paths: Collection[Path]) -> Self:
        """Return all the images but these files."""
        unwanted = set(paths)
        return self.where([path not in unwanted for path in self.paths]) if unwanted else self


@dataclass(frozen=True)
class Catalogue:
    """The images of `--data`, labelled by one class list.

    `sites` is empty when the data names none; `images` holds them all either way. `splits` has
    the split of each image that the data gives one, and `group_names` likewise its group.
    `subgroups` are as in an `Entry`, and `notes`, `columns`, `parts` and `unlabelled` as in a
    `Listing`.
    """

    classes: tuple[str, ...]
    images: ImageSet
    sites: dict[str, ImageSet]
    splits: Mapping[Path, Split]
    skipped: tuple[Path, ...]
    notes: tuple[str, ...]
    columns: tuple[str, ...] = ()
    parts: tuple[Path, ...] = ()
    group_names: Mapping[Path, str] = field(default_factory=dict)
    unlabelled: tuple[Entry, ...] = ()
    subgroups: Mapping[Path, tuple[str, ...]] = field(default_factory=dict)

    def part(self, images: ImageSet, split: Split) -> ImageSet:
        """Return those of the images that the data puts in a split. The default is "train"."""
        return images.where([self.splits.get(path, "train") == split for path in images.paths])

    def changed(self, change: Callable[[ImageSet], ImageSet]) -> Self:
        """Return the catalogue with one change to all its images, and so to each site's."""
        sites = {name: change(images) for name, images in self.sites.items()}
        return replace(self, images=change(self.images), sites=sites)

    def with_classes(self, wanted: NDArray[np.bool_]) -> Self:
        """Return the catalogue of some of the classes, as if the others had never been there."""
        positions = np.cumsum(wanted) - 1

        def renumbered(images: ImageSet) -> ImageSet:
            labels = (own := images.of_classes(wanted)).labels
            return replace(own, labels=labels[:, wanted] if own.has_findings else positions[labels])

        kept = self.changed(renumbered)
        splits = {path: self.splits[path] for path in kept.images.paths if path in self.splits}
        return replace(kept, classes=tuple(compress(self.classes, wanted)), splits=splits)

    def identify(self, *more: str) -> str:
        """Return a hash of the images, with their labels, groups, splits and sites."""
        described = (
            identify_images(self.images.paths),
            self.images.labels.tolist(),
            self.images.groups.tolist(),
            [self.splits.get(path) for path in self.images.paths],
            {name: len(own) for name, own in self.sites.items()},
        )
        return hashlib.sha256(repr((*described, *more)).encode()).hexdigest()


def build_catalogue(
    listing: Listing,
    classes: Sequence[str] | None = None,
    skip_unreadable: bool = False,
    frames: int = FRAMES,
) -> Catalogue:
    """Label the entries, by a federation's class list or by their own."""
    if not listing.entries:
        raise InputError(f"No image of {listing.source} has a label. Fill in its column of labels.")
    skipped = find_unreadable([e.path for e in listing.entries], frames) if skip_unreadable else {}
    entries = [entry for entry in listing.entries if entry.path not in skipped]
    if not entries:
        raise InputError(
            f"No image of {listing.source} can be read. `fedsight check` gives the reasons."
        )
    _require_whole_splits(entries, listing.source)
    _require_whole_groups(entries, listing.source)
    _require_one_kind_of_label(entries, listing.source)

    spellings, has_findings = replace(listing, entries=entries).spellings, listing.has_findings
    if classes is None:
        classes = _own_classes(spellings, listing.source, has_findings)
    label_of = _labels(spellings, classes, listing.source)
    entries.sort(key=lambda entry: (entry.site, 0 if has_findings else label_of[entry.label]))

    @cache
    def row_of(findings: Findings) -> list[int]:
        known = {label_of[name]: value for name, value in findings}
        return [known.get(label, UNKNOWN) for label in range(len(classes))]

    first_of_group: dict[str, int] = {}
    groups = (
        first_of_group.setdefault(identity(entry.group), position) if entry.group else position
        for position, entry in enumerate(entries)
    )
    images = ImageSet(
        tuple(entry.path for entry in entries),
        np.array(
            [row_of(e.findings) if e.findings else label_of[e.label] for e in entries], np.int64
        ),
        np.fromiter(groups, np.int64),
    )
    sites = dict.fromkeys(listing.sites, ImageSet())
    for site, positions in groupby(range(len(entries)), lambda position: entries[position].site):
        if site:
            sites[site] = images.take(np.fromiter(positions, np.int64))
    splits = {entry.path: entry.split for entry in entries if entry.split}
    notes = (*listing.notes, *merged_spellings(spellings, "class"))
    return Catalogue(
        tuple(classes),
        images,
        dict(sorted(sites.items())),
        splits,
        tuple(skipped),
        notes,
        listing.columns,
        listing.parts,
        {entry.path: entry.group for entry in entries if entry.group},
        listing.unlabelled,
        {entry.path: entry.subgroups for entry in entries if entry.subgroups},
    )


def _own_classes(spellings: dict[str, str], source: Path, are_findings: bool) -> tuple[str, ...]:
    classes = tuple(sorted(set(spellings.values()), key=identity))
    if len(classes) < 2 and not are_findings:
        raise InputError(
            f'{source} holds only the class "{classes[0]}". Give it two or more: as folders, '
            "<site>/<class>/<image> or <class>/<image>, or as the labels of a manifest."
        )
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"{source} has {len(classes):,} classes, and the limit is {MOST_CLASSES:,}. "
            "Check that its labels, or its folders, are the classes."
        )
    return classes


def _labels(names: Collection[str], classes: Sequence[str], source: Path) -> dict[str, int]:
    known = {identity(name): label for label, name in enumerate(classes)}
    for name in names:
        if identity(name) not in known:
            raise InputError(
                f'{source} has the class "{name}", which the federation does not list.'
                f"{did_you_mean(name, classes)} Rename or drop the class, as "
                "rename-classes and drop-classes do."
            )
    return {name: known[identity(name)] for name in names}


def _require_one_kind_of_label(entries: list[Entry], source: Path) -> None:
    if len(kinds := {bool(entry.findings): entry.path for entry in entries}) > 1:
        raise InputError(
            f"In {source}, {kinds[True]} has findings and {kinds[False]} has one class. "
            "Give every source label-columns or label-separator, or none of them."
        )


def _require_whole_splits(entries: list[Entry], source: Path) -> None:
    divided = {entry.site: entry for entry in entries if entry.split}
    for entry in entries:
        if not entry.split and (other := divided.get(entry.site)):
            raise InputError(
                f"{source} gives no split for {entry.path}, but puts {other.path} in "
                f'"{other.split}". Give a split to all of a site\'s images, or to none.'
            )


def _require_whole_groups(entries: list[Entry], source: Path) -> None:
    first_of_group: dict[str, Entry] = {}
    for entry in entries:
        first = first_of_group.setdefault(identity(entry.group), entry) if entry.group else entry
        if first.split != entry.split:
            raise InputError(
                f'In {source}, the group "{entry.group}" spans two splits, which inflates the '
                f"score: {first.path} is in {first.split or 'none'} and {entry.path} in "
                f"{entry.split or 'none'}. Move the group to one split, or set a manifest's "
                "--split-column to none. If they are not one group, give them two names, or set "
                "--group-column to none."
            )
