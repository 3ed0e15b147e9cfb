"""Finding what is wrong with the data before any time is spent on it.

A run calls `require_readable` and `data_warnings` on its plan. `fedsight check` prints a `Survey`
of the listing, which names every file.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import Split, composed, identity, usual_spellings
from fedsight.core.tables import count_table
from fedsight.datasets.catalogue import Entry, ImageSet, Listing
from fedsight.datasets.copies import are_copies
from fedsight.datasets.federation import Federation
from fedsight.datasets.images.inspection import find_unreadable, inspect_images
from fedsight.datasets.sources.folders import NO_SHARED_CLASS
from fedsight.datasets.spellings import kept_apart, look_alikes

_MOST_CLASSES_NAMED = 5
_PARTS_SHOWN = 3  # A site, a class and a file.
_NO_SPLIT = "(no split)"
_MOST_COPIES_SHOWN = 4


def require_readable(federation: Federation) -> None:
    """Decode every image once. A test image would otherwise fail after the last round."""
    splits = (
        split for site in federation.sites for split in (site.train, site.validation, site.test)
    )
    paths = dict.fromkeys(path for split in splits for path in split.paths)
    require_readable_files([*paths, *federation.anchors])


def require_readable_files(paths: Sequence[Path]) -> None:
    """Refuse the images if any cannot be read, and name all of those."""
    if failures := find_unreadable(paths):
        first, *others = failures
        more = f" The same goes for {listed(map(str, others))}." if others else ""
        raise InputError(f"{failures[first]}{more} --skip-unreadable leaves such files out.")


def count_test_copies(federation: Federation) -> int:
    """Return how many test images are copies or near copies of a training or validation image."""
    seen = [path for site in federation.sites for path in site.train.paths + site.validation.paths]
    tests = dict.fromkeys(path for site in federation.sites for path in site.test.paths)
    return int(are_copies(list(tests), seen).sum())


def data_warnings(federation: Federation) -> Iterator[str]:
    """Yield a warning for each sign that the data does not say what its owner meant.

    The federation may be a partner's view of it, which holds one site. The warnings that need
    the images' pixels come last, and cost little once `require_readable` has seen them.
    """
    yield from federation.notes
    if federation.skipped:
        yield f"Skipped as unreadable: {listed(map(_short, federation.skipped))}."
    if federation.empty_sites:
        yield f"Left out, with no training images: {listed(federation.empty_sites)}."
    yield from kept_apart(look_alikes(federation.classes), "class")
    if len(federation.training_sites) > 1:  # One site cannot tell what the others train on.
        yield from _class_warnings(federation)
    yield from _copy_warnings(federation)


def _class_warnings(federation: Federation) -> Iterator[str]:
    holders = Counter(
        name for site in federation.sites for name in _classes(federation, [site.train])
    )
    untrained = sorted(_classes(federation, (s.test for s in federation.sites)) - holders.keys())
    for name in untrained[:_MOST_CLASSES_NAMED]:
        yield (
            f'The class "{name}" has test images but no training image, so they will all count as '
            f"wrong.{did_you_mean(name, holders)}"
        )
    if others := untrained[_MOST_CLASSES_NAMED:]:
        yield f"More classes have test images but no training image: {listed(others)}."
    if max(holders.values()) == 1:
        yield NO_SHARED_CLASS


def _copy_warnings(federation: Federation) -> Iterator[str]:
    """Yield a warning for identical images that the plan has parted."""
    entries = {
        path: Entry(path, federation.classes[label], site.name, split)
        for site in federation.sites
        for split in get_args(Split)
        for images in [getattr(site, split)]
        for path, label in zip(images.paths, images.labels, strict=True)
    }
    _, copies = inspect_entries(list(entries.values()))
    if parted := [same for same in copies if _spanned_by(same)]:
        kinds = dict.fromkeys(kind for same in parted for kind in _spanned_by(same))
        yield (
            f"Identical images are in different {' and '.join(kinds)}, which can distort the "
            f"score: {_example(parted)}. `fedsight check` lists them."
        )


def _example(copies: list[list[Entry]]) -> str:
    first, second, *_ = copies[0]
    more = sum(map(len, copies)) - 2
    rest = f", and {more:,} more files have a copy" if more else ""
    return f"{_short(first.path)} equals {_short(second.path)}{rest}"


def _short(path: Path) -> str:
    """Return enough of a path to find the file in the data, and not where the data is kept."""
    return "/".join(path.relative_to(path.anchor).parts[-_PARTS_SHOWN:])


def _classes(federation: Federation, splits: Iterable[ImageSet]) -> set[str]:
    return {federation.classes[label] for split in splits for label in np.unique(split.labels)}


@dataclass(frozen=True)
class Survey:
    """A listing, why some of its files cannot be read, and the sets of files with equal pixels."""

    listing: Listing
    unreadable: dict[Path, str]
    copies: list[list[Entry]]

    def lines(self) -> Iterator[str]:
        """Yield the counts of readable images, and then each kind of finding."""
        entries = [entry for entry in self.listing.entries if entry.path not in self.unreadable]
        spellings = usual_spellings(entry.label for entry in self.listing.entries)
        classes = sorted(set(spellings.values()), key=identity)
        sites = sorted({*self.listing.sites, *(entry.site for entry in entries)} - {""})
        groups = {entry.group for entry in entries} - {""}
        sizes: dict[str, Sized] = {
            "Images": entries,
            "Classes": classes,
            "Sites": sites,
            "Groups": groups,
        }
        yield "  ".join(f"{kind}: {len(items):,}" for kind, items in sizes.items() if items)
        yield from self.listing.notes
        counts = Counter((entry.site, spellings[entry.label]) for entry in entries)
        if len(sites) > 1 and len(counts) == len(classes):
            yield NO_SHARED_CLASS

        yield from count_table(counts, sites, classes)
        if (given := {entry.split for entry in entries}) - {None}:
            by_split = Counter((entry.site, entry.split or _NO_SPLIT) for entry in entries)
            splits = [name or _NO_SPLIT for name in (*get_args(Split), None) if name in given]
            yield from count_table(by_split, sites, splits)

        merged = [
            f'"{name}" is read as "{usual}"'
            for name, usual in spellings.items()
            if composed(name) != usual
        ]
        alike = [f'"{a}" and "{b}" are two classes' for a, b in look_alikes(classes)]
        yield from _section("Unreadable files", list(self.unreadable.values()))
        yield from _section("Class names that look alike", merged + alike)
        yield from _section(
            "Identical images in two sites, splits or classes",
            [self._describe(same) for same in self.copies if _spanned_by(same)],
        )
        yield from _section(
            "Other identical images, which a split keeps together",
            [self._describe(same) for same in self.copies if not _spanned_by(same)],
        )

    def _describe(self, copies: list[Entry]) -> str:
        source = self.listing.source
        root = source if source.is_dir() else source.parent
        # A copy from each place comes before a second from any, so the few shown span them.
        by_place: dict[object, Entry] = {}
        for copy in copies:
            by_place.setdefault((copy.site, copy.split, copy.label), copy)
        shown = list(dict.fromkeys([*by_place.values(), *copies]))[:_MOST_COPIES_SHOWN]
        paths = (c.path.relative_to(root) if c.path.is_relative_to(root) else c.path for c in shown)
        more = f" and {len(copies) - len(shown):,} more" if len(copies) > len(shown) else ""
        spans = " and ".join(_spanned_by(copies))
        return " = ".join(map(str, paths)) + more + (f" (across {spans})" if spans else "")


def inspect_entries(entries: Sequence[Entry]) -> tuple[dict[Path, str], list[list[Entry]]]:
    """Return why some of the files cannot be read, and the sets of files with equal pixels."""
    unreadable: dict[Path, str] = {}
    by_pixels: dict[bytes, list[Entry]] = {}
    results = inspect_images([entry.path for entry in entries])
    for entry, (path, result) in zip(entries, results, strict=True):
        if isinstance(result, str):
            unreadable[path] = result
        else:
            by_pixels.setdefault(result.pixels, []).append(entry)
    return unreadable, [same for same in by_pixels.values() if len(same) > 1]


def _spanned_by(copies: Iterable[Entry]) -> list[str]:
    """Return which of "sites", "splits" and "classes" differ among the copies of one image."""
    places = [(copy.site, copy.split, identity(copy.label)) for copy in copies]
    kinds = zip(("sites", "splits", "classes"), zip(*places, strict=True), strict=True)
    return [kind for kind, values in kinds if len(set(values)) > 1]


def _section(title: str, findings: list[str]) -> Iterator[str]:
    yield ""
    yield f"{title}: {len(findings) or 'none'}"
    yield from (f"  {finding}" for finding in findings)
