"""Finding what is wrong with the data before any time is spent on it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from fedsight.datasets.federation import Federation
from fedsight.datasets.findings import NO_SHARED_CLASS, kept_apart, look_alikes, spanned_by
from fedsight.datasets.image_set import ImageSet
from fedsight.datasets.images.inspection import find_unreadable, inspect_images
from fedsight.datasets.sources.listing import Entry
from fedsight.errors import InputError, did_you_mean, listed
from fedsight.names import Split

logger = logging.getLogger(__name__)
_MOST_CLASSES_NAMED = 5
_PARTS_SHOWN = 3  # A site, a class and a file.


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
    """Return how many test images have the very pixels of one that shapes the model."""

    def pixels(splits: Iterable[ImageSet]) -> list[bytes | str]:
        paths = dict.fromkeys(path for split in splits for path in split.paths)
        return [verdict for _, verdict in inspect_images(list(paths))]

    seen = set(pixels(part for site in federation.sites for part in (site.train, site.validation)))
    return sum(digest in seen for digest in pixels(site.test for site in federation.sites))


def inspect_entries(entries: Sequence[Entry]) -> tuple[dict[Path, str], list[list[Entry]]]:
    """Return why some of the files cannot be read, and the sets of files with equal pixels."""
    unreadable: dict[Path, str] = {}
    by_pixels: dict[bytes, list[Entry]] = {}
    verdicts = inspect_images([entry.path for entry in entries])
    for entry, (path, verdict) in zip(entries, verdicts, strict=True):
        if isinstance(verdict, str):
            unreadable[path] = verdict
        else:
            by_pixels.setdefault(verdict, []).append(entry)
    return unreadable, [same for same in by_pixels.values() if len(same) > 1]


def doubts(federation: Federation) -> Iterator[str]:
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
        yield from _class_doubts(federation)
    yield from _copy_doubts(federation)


def _class_doubts(federation: Federation) -> Iterator[str]:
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


def _copy_doubts(federation: Federation) -> Iterator[str]:
    """Yield a warning for identical images that the plan has parted, and one for the rest."""
    entries = {
        path: Entry(path, federation.classes[label], site.name, split, str(group))
        for site in federation.sites
        for split in get_args(Split)
        for images in [getattr(site, split)]
        for path, label, group in zip(images.paths, images.labels, images.groups, strict=True)
    }
    _, copies = inspect_entries(list(entries.values()))
    if parted := [same for same in copies if spanned_by(same)]:
        kinds = dict.fromkeys(kind for same in parted for kind in spanned_by(same))
        yield (
            f"Identical images are in different {' and '.join(kinds)}, which can distort the "
            f"score: {_example(parted)}. `fedsight check` lists them."
        )
    others = [s for s in copies if not spanned_by(s) and len({copy.group for copy in s}) > 1]
    if others:
        yield (
            f"Identical images count as separate ones, and another seed may part them: "
            f"{_example(others)}. Keep one of each."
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
