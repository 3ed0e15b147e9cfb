"""Finding what is wrong with the data before any time is spent on it.

A run calls `require_readable` and `data_warnings` on its plan. `fedsight check` prints a `Survey`
of the source, which names every file.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self, get_args

from fedsight.config.defaults import FRAMES
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.findings import UNKNOWN
from fedsight.core.names import Split, composed, identity
from fedsight.core.tables import count_table
from fedsight.datasets.catalogue import Entry, ImageSet, Listing, build_catalogue
from fedsight.datasets.copies import are_copies
from fedsight.datasets.federation import Federation
from fedsight.datasets.images.inspection import Look, find_unreadable, inspect_images
from fedsight.datasets.sources.folders import NO_SHARED_CLASS
from fedsight.datasets.spellings import kept_apart, look_alikes

_MOST_CLASSES_NAMED = 5
_PARTS_SHOWN = 3  # A site, a class and a file.
_NO_SPLIT = "(no split)"
_MOST_COPIES_SHOWN = 4
_MOST, _NEARLY_ALL = 0.75, 0.95


def require_readable(federation: Federation, frames: int = FRAMES) -> None:
    """Decode every image once. A test image would otherwise fail after the last round."""
    require_readable_files([*_entries(federation), *federation.anchors], frames)


def require_readable_files(paths: Sequence[Path], frames: int) -> None:
    """Refuse the images if any cannot be read, and name all of those."""
    if failures := find_unreadable(paths, frames):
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
        yield from (_finding_warnings if federation.has_findings else _class_warnings)(federation)
    yield from _copy_warnings(federation)


def _class_warnings(federation: Federation) -> Iterator[str]:
    names, sites = federation.classes, federation.sites
    holders = Counter(names[label] for site in sites for label in sorted({*site.train.labels}))
    tested = {names[label] for site in sites for label in site.test.labels}
    untrained = sorted(tested - holders.keys())
    for name in untrained[:_MOST_CLASSES_NAMED]:
        yield (
            f'The class "{name}" has test images but no training image, so they will all count as '
            f"wrong.{did_you_mean(name, holders.keys() - tested)}"
        )
    if others := untrained[_MOST_CLASSES_NAMED:]:
        yield f"More classes have test images but no training image: {listed(others)}."
    if max(holders.values()) == 1:
        yield NO_SHARED_CLASS


def _finding_warnings(federation: Federation) -> Iterator[str]:
    sizes = ImageSet.join(s.train for s in federation.sites).class_sizes(len(federation.classes))
    if untrained := list(compress(federation.classes, sizes == 0)):
        yield (
            "The model cannot learn these findings, because no training image has them, or none "
            f"is known to lack them: {listed(untrained)}."
        )


def _entries(federation: Federation) -> dict[Path, Entry]:
    return {
        path: Entry(path, label, site.name, split)
        for site in federation.sites
        for split in get_args(Split)
        for images in [getattr(site, split)]
        for path, label in zip(images.paths, images.label_texts(federation.classes), strict=True)
    }


def _copy_warnings(federation: Federation) -> Iterator[str]:
    """Yield a warning for identical images that the plan has parted."""
    entries = list(_entries(federation).values())
    copies = _identical(entries, _inspect(entries)[0])
    if parted := [same for same in copies if _spanned_by(same)]:
        kinds = dict.fromkeys(kind for same in parted for kind in _spanned_by(same))
        first, second = (_short(entry.path) for entry in parted[0][:2])
        more = sum(map(len, parted)) - 2
        rest = f", and {more:,} more files have a copy" if more else ""
        yield (
            f"Identical images are in different {' and '.join(kinds)}, which can distort the "
            f"score: {first} equals {second}{rest}. `fedsight check` lists them."
        )


def _short(path: Path) -> str:
    """Return enough of a path to find the file in the data, and not where the data is kept."""
    return "/".join(path.relative_to(path.anchor).parts[-_PARTS_SHOWN:])


@dataclass(frozen=True)
class Survey:
    """All that `fedsight check` finds. The `readable` images have their classes' usual names."""

    listing: Listing
    classes: Sequence[str]
    readable: Listing
    looks: dict[Path, Look]
    unreadable: dict[Path, str]

    @classmethod
    def of(cls, listing: Listing, frames: int, classes: Sequence[str] | None = None) -> Self:
        """Open every image. It refuses the listings that a run would refuse."""
        classes = build_catalogue(listing, classes).classes
        looks, unreadable = _inspect(listing.entries, frames)
        usual = listing.renamed({name: name for name in listing.spellings.values()})
        readable = replace(listing, entries=[e for e in usual.entries if e.path in looks])
        return cls(listing, classes, readable, looks, unreadable)

    def lines(self) -> Iterator[str]:
        """Yield the counts of the images, and then each kind of fault."""
        yield from _counts(self.readable, self.classes)
        if warnings := self.one_site_warnings():
            yield from ("", *(f"Warning: {warning}" for warning in warnings))
        spellings, source = self.listing.spellings, self.listing.source
        merged = [f'"{a}" is read as "{b}"' for a, b in spellings.items() if composed(a) != b]
        alike = [f'"{a}" and "{b}" are two classes' for a, b in look_alikes(self.classes)]
        copies = _identical(self.listing.entries, self.looks)
        root = source if source.is_dir() else source.parent
        for title, findings in {
            "Unreadable files": list(self.unreadable.values()),
            "Class names that look alike": merged + alike,
            "Identical images in two sites, splits or classes": [
                _describe(same, root) for same in copies if _spanned_by(same)
            ],
            "Other identical images, which a split keeps together": [
                _describe(same, root) for same in copies if not _spanned_by(same)
            ],
        }.items():
            yield from ("", f"{title}: {len(findings) or 'none'}", *(f"  {f}" for f in findings))

    def by_class(self) -> dict[str, dict[str, list[Path]]]:
        """Return the images of each class by site, or else those that have each finding."""
        found: dict[str, dict[str, list[Path]]] = {name: {} for name in self.classes}
        for entry in sorted(self.readable.entries, key=lambda entry: entry.site):
            for name in [n for n, value in entry.findings if value == 1] or [entry.label]:
                found.setdefault(name, {}).setdefault(entry.site, []).append(entry.path)
        return {name: sites for name, sites in found.items() if sites}

    def one_site_warnings(self) -> list[str]:
        """Warn of the classes that a model could tell by the look of a site."""
        entries, warnings = self.readable.entries, []
        everyone = Counter(entry.site for entry in entries)
        labelled = Counter((n, e.site) for e in entries for n, v in e.findings if v != UNKNOWN)
        for name, sites in self.by_class().items():
            # A finding is learnt only from the sites that label it.
            sizes = Counter({s: n for (own, s), n in labelled.items() if own == name}) or everyone
            site = max(sites, key=lambda site: len(sites[site]))
            own, total = len(sites[site]), sum(map(len, sites.values()))
            # A site that has most of all the images has most of each class too.
            is_usual = sizes[site] - own > _MOST * (sizes.total() - total)
            if len(sizes) > 1 and (own == total or (own >= _NEARLY_ALL * total and not is_usual)):
                share = "Every image" if own == total else "Nearly every image"
                warnings.append(
                    f'{share} of "{name}" comes from the site "{site}", so the model may learn '
                    "the site instead of the class. Add some from other sites."
                )
        if (more := len(warnings) - _MOST_CLASSES_NAMED) > 1:
            warnings[_MOST_CLASSES_NAMED:] = [f"{more:,} more classes come from one site."]
        return warnings

    def require_readable(self) -> None:
        """Fail if a run would stop at an unreadable file."""
        if self.unreadable:
            raise InputError(
                f"{len(self.unreadable)} of {len(self.listing.entries)} files cannot be read. "
                "Replace or remove them, or run with --skip-unreadable."
            )


def _counts(listing: Listing, classes: Sequence[str]) -> Iterator[str]:
    entries = listing.entries
    sites = sorted({*listing.sites, *(entry.site for entry in entries)} - {""})
    groups = {entry.group for entry in entries} - {""}
    sizes = zip(
        ("Images", "Findings" if listing.has_findings else "Classes", "Sites", "Groups"),
        map(len, (entries, classes, sites, groups)),
        strict=True,
    )
    yield "  ".join(f"{kind}: {size:,}" for kind, size in sizes if size)
    yield from listing.notes
    if listing.has_findings:
        for title, wanted in (("is present", 1), ("is absent", 0)):
            found = ((e.site, name) for e in entries for name, v in e.findings if v == wanted)
            yield from ("", f"Images in which each finding {title}:")
            yield from count_table(Counter(found), sites, classes, overlap=True)
    else:
        counts = Counter((entry.site, entry.label) for entry in entries)
        if len(sites) > 1 and len(counts) == len(classes):
            yield NO_SHARED_CLASS
        yield from count_table(counts, sites, classes)
    if (given := {entry.split for entry in entries}) - {None}:
        by_split = Counter((entry.site, entry.split or _NO_SPLIT) for entry in entries)
        splits = [name or _NO_SPLIT for name in (*get_args(Split), None) if name in given]
        yield from count_table(by_split, sites, splits)


def _describe(copies: list[Entry], root: Path) -> str:
    # A copy from each place comes before a second from any, so the few shown span them.
    by_place: dict[object, Entry] = {}
    for copy in copies:
        by_place.setdefault((copy.site, copy.split, copy.label), copy)
    shown = list(dict.fromkeys([*by_place.values(), *copies]))[:_MOST_COPIES_SHOWN]
    paths = (c.path.relative_to(root) if c.path.is_relative_to(root) else c.path for c in shown)
    more = f" and {len(copies) - len(shown):,} more" if len(copies) > len(shown) else ""
    spans = " and ".join(_spanned_by(copies))
    return " = ".join(map(str, paths)) + more + (f" (across {spans})" if spans else "")


def _inspect(
    entries: Sequence[Entry], frames: int = FRAMES
) -> tuple[dict[Path, Look], dict[Path, str]]:
    """Return the files' looks, and why the others cannot be read."""
    found = dict(inspect_images([entry.path for entry in entries], frames))
    looks = {path: look for path, look in found.items() if isinstance(look, Look)}
    return looks, {path: why for path, why in found.items() if isinstance(why, str)}


def _identical(entries: Iterable[Entry], looks: Mapping[Path, Look]) -> list[list[Entry]]:
    """Return the sets of files with equal pixels."""
    by_pixels: dict[bytes, list[Entry]] = {}
    for entry in entries:
        if look := looks.get(entry.path):
            by_pixels.setdefault(look.pixels, []).append(entry)
    return [same for same in by_pixels.values() if len(same) > 1]


def _spanned_by(copies: Iterable[Entry]) -> list[str]:
    """Return which of "sites", "splits" and "classes" differ among the copies of one image."""
    places = [(copy.site, copy.split, identity(copy.label)) for copy in copies]
    kinds = zip(("sites", "splits", "classes"), zip(*places, strict=True), strict=True)
    return [kind for kind, values in kinds if len(set(values)) > 1]
