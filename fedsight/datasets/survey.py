"""All that `fedsight check` finds out about some data, and its text."""

from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from fedsight.datasets.findings import NO_SHARED_CLASS, look_alikes, spanned_by
from fedsight.datasets.sources.listing import Entry, Listing
from fedsight.names import Split, composed, identity, usual_spellings
from fedsight.tables import count_table

_NO_SPLIT = "(no split)"
_MOST_COPIES = 4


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
        if (brought := {entry.split for entry in entries}) - {None}:
            by_split = Counter((entry.site, entry.split or _NO_SPLIT) for entry in entries)
            splits = [name or _NO_SPLIT for name in (*get_args(Split), None) if name in brought]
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
            [self._describe(same) for same in self.copies if spanned_by(same)],
        )
        yield from _section(
            "Other identical images, which a random split may part",
            [self._describe(same) for same in self.copies if _may_be_parted(same)],
        )

    def _describe(self, copies: list[Entry]) -> str:
        source = self.listing.source
        root = source if source.is_dir() else source.parent
        # A copy from each place comes before a second from any, so the few shown span them.
        by_place: dict[object, Entry] = {}
        for copy in copies:
            by_place.setdefault((copy.site, copy.split, copy.label), copy)
        shown = list(dict.fromkeys([*by_place.values(), *copies]))[:_MOST_COPIES]
        paths = (c.path.relative_to(root) if c.path.is_relative_to(root) else c.path for c in shown)
        more = f" and {len(copies) - len(shown):,} more" if len(copies) > len(shown) else ""
        spans = " and ".join(spanned_by(copies))
        return " = ".join(map(str, paths)) + more + (f" (across {spans})" if spans else "")


def _may_be_parted(copies: list[Entry]) -> bool:
    groups = {copy.group or copy.path for copy in copies}
    return not spanned_by(copies) and copies[0].split in (None, "train") and len(groups) > 1


def _section(title: str, findings: list[str]) -> Iterator[str]:
    yield ""
    yield f"{title}: {len(findings) or 'none'}"
    yield from (f"  {finding}" for finding in findings)
