"""A folder that holds manifests: read by them if columns are named, or else compared with them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from fedsight.core.errors import InputError, listed
from fedsight.core.names import Split, identity, split_within
from fedsight.datasets.catalogue import Entry, Listing, listed_twice
from fedsight.datasets.images.files import is_clutter
from fedsight.datasets.source import Source
from fedsight.datasets.sources.columns import AmbiguousGroupError
from fedsight.datasets.sources.locating import in_folder_order
from fedsight.datasets.sources.manifests import (
    MANIFEST_SUFFIXES,
    likely_columns,
    list_manifest,
    titles_of,
)
from fedsight.datasets.sources.patients import group_at

SHEET_SUFFIXES = {*MANIFEST_SUFFIXES} - {".txt"}


def list_by_sheets(source: Source) -> Listing | None:
    """List a folder by its one manifest, or by one for each split, if the settings name columns."""
    data = source.data
    if not data.is_dir() or not source.table_settings:
        return None
    sheets = list(_sheets_in([data]))
    sheets = [path for path in sheets if titles_of(replace(source, data=path))] or sheets[:1]
    if not sheets:
        source.refuse(source.table_settings)
    if len(sheets) == 1:
        return list_manifest(replace(source, data=sheets[0]))
    splits = {found[0]: path for path in sheets if (found := split_within(path.stem))}
    if len(splits) < len(sheets):
        raise InputError(
            f"{data} holds several manifests: {listed(path.name for path in sheets)}. "
            "Give one of them as the data."
        )

    def in_split(split: Split, sheet: Path) -> Listing:
        listing = list_manifest(replace(source, data=sheet))
        return listing.changed(lambda entry: entry._replace(split=entry.split or split))

    parts = list(starmap(in_split, splits.items()))
    if twice := listed_twice(parts):
        path, first, second = twice
        raise InputError(
            f"{path} is in both {first} and {second}, which inflates the score. Take it out of one."
        )
    listing = Listing.join(data, parts)
    return replace(listing, entries=in_folder_order(listing.entries))


def compared_with_sheets(listing: Listing, folders: Iterable[Path], source: Source) -> Listing:
    """Refuse class folders that a manifest contradicts, and take the patients that one names.

    A user who has named the layout has chosen the folders, and gets only a warning.
    """
    for sheet in _sheets_in(folders):
        readings = list(_readings(replace(source, data=sheet, subgroups=())))
        classes = _classes(listing)
        readings = [reading for reading in readings if _classes(reading) & classes] or readings
        conflicts = [_conflict(listing.entries, reading.entries) for reading in readings]
        note = f"The folders give the labels. To use {sheet.name} instead, give it as the data."
        if conflicts and (conflict := conflicts[0]) and all(conflicts):
            if source.layout == "auto":
                raise InputError(
                    f"{sheet} disagrees with the folders: it labels {conflict.path} as "
                    f'"{conflict.label}". To use the sheet, give it as the data. To use the '
                    f"folders, set {source.option('layout')} to classes or sites."
                )
            note = f"{sheet.name} disagrees with the folders. {note}"
        listing = replace(listing, notes=(*listing.notes, note))
        if readings and not source.has_no_groups:
            listing = _with_groups_of(readings[0], listing)
    return listing


def _sheets_in(folders: Iterable[Path]) -> Iterator[Path]:
    for path in (path for folder in folders for path in sorted(folder.iterdir())):
        is_lock = path.name.startswith("~$")  # Excel's, while the workbook is open.
        if path.suffix.lower() in SHEET_SUFFIXES and not (is_lock or is_clutter(path.name)):
            yield path


def _readings(sheet: Source) -> Iterator[Listing]:
    """Yield the sheet as it reads with each column that may hold its labels."""
    for columns in likely_columns(sheet):
        try:
            yield list_manifest(replace(sheet, columns={**sheet.columns, **columns}))
        except AmbiguousGroupError:
            raise
        except InputError:  # It need not be a manifest at all.
            continue


def _classes(listing: Listing) -> set[str]:
    return set(map(identity, {entry.label for entry in listing.entries}))


def _conflict(in_folders: list[Entry], in_sheet: list[Entry]) -> Entry | None:
    """Return a row that contradicts the folders. Other words for the same classes do not.

    Neither do finer classes, nor coarser ones.
    """
    folder_of = {entry.path: identity(entry.label) for entry in in_folders}
    rows = [(e, identity(e.label), folder_of[e.path]) for e in in_sheet if e.path in folder_of]
    classes = set(folder_of.values())
    folders, labels = {row[1]: row[2] for row in rows}, {row[2]: row[1] for row in rows}
    is_coarser = len(folders) > 1 and all(labels[folder] == label for _, label, folder in rows)
    for entry, label, folder in rows:
        if label != folder if label in classes else folders[label] != folder and not is_coarser:
            return entry
    return None


def _with_groups_of(sheet: Listing, listing: Listing) -> Listing:
    groups = {entry.path: entry.group for entry in sheet.entries if entry.group}

    def grouped(entry: Entry) -> Entry:
        if not (group := groups.get(entry.path)) or entry.group == group_at(entry.site, group):
            return entry
        # Each hospital numbers the patients in its own sheet.
        is_own = identity(sheet.source.parent.name) == identity(entry.site)
        return entry._replace(group=group_at(entry.site, group) if is_own else group)

    entries = list(map(grouped, listing.entries))
    if entries == listing.entries:
        return listing
    line = f"{sheet.source.name} names the patients or other groups, which are kept whole."
    return replace(listing, entries=entries, columns=(*listing.columns, line))
