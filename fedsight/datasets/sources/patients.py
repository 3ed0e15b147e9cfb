"""Recognising the names of patients: in paths, in DICOM, and in a column by its values alone."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, zip_longest
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from fedsight.config.groups import NO_COLUMN
from fedsight.core.names import composed, identity, split_within
from fedsight.datasets.catalogue import Entry, Listing
from fedsight.datasets.images.decoding import reader_for
from fedsight.datasets.images.dicom import DicomReader
from fedsight.datasets.images.series import patient_of
from fedsight.datasets.source import Source

_PERSON = r"(?<![^\W\d_])(?:patient|subject|participant|person|sub(?=-){})[\W_]*(?:id[\W_]*)?\d+"
_IN_FILE_NAME = re.compile(_PERSON.format(""), re.IGNORECASE)
_IN_FOLDER_NAME = re.compile(
    _PERSON.format(r"|case|subj|pat|pt|mrn|^p(?=[-_]?\d{3})") + r"(?:[-_.]\d+)*", re.IGNORECASE
)
# Fewer folders below the classes are more likely years, views or magnifications than patients.
_FEWEST_FOLDERS = 5
_YEAR = re.compile(r"19[5-9]\d|20[0-3]\d")

_FEWEST_IDS, _FEWEST_REPEATS = 8, 5
_NEARLY_ALL = 0.9
_MEASUREMENT = re.compile(
    r"-\d+|-?\d*[.,]\d+|\d+ ?x ?\d+|(\S+ ){3}.*"
    r"|(19|20)\d\d[-/.](0[1-9]|1[0-2])|\d\d?[-. ]+[^\W\d]{3,9}[-. ]+(19|20)\d\d"
    r"|(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|(19|20)\d\d[01]\d[0-3]\d|\d\d?:\d\d)([ t:].*)?"
)
_SMALL_NUMBER = re.compile(r"0|[1-9]\d{0,3}")
# R writes 100000 as 1e+05, which loses nothing.
_SCIENTIFIC = re.compile(r"(?!\de)(\d)[.,]?(\d*)[Ee]\+(\d+)")
_SPREADSHEET_DIGITS = 15


def patient_in(folder: str) -> str:
    """Return the part of a folder's name that names a patient, such as patient07, or else ""."""
    match = _IN_FOLDER_NAME.search(composed(folder))
    return match[0] if match else ""


def grouped_by_paths(listing: Listing, source: Source) -> Listing:
    """Give each image the patient that its path names, or else its folder below the class."""
    entries = [*listing.entries, *listing.unlabelled]
    if source.has_no_groups or not entries:
        return listing
    start = len(listing.source.parts)
    if not listing.source.is_dir():
        shared = os.path.commonpath({entry.path.parent.absolute() for entry in entries})
        start = len(Path(shared).parts)
    parts = cache(lambda folder: {identity(part): composed(part) for part in folder.parts[start:]})

    @cache
    def folders(folder: Path, label: str, site: str) -> tuple[str, list[str]]:
        """Return the patient that a folder's path names, and the folders below the class."""
        names, known = parts(folder), (identity(label), identity(site))
        named = (patient_in(part) for name, part in names.items() if name not in known)
        below = list(names.values())[list(names).index(known[0]) + 1 :] if known[0] in names else []
        return next(filter(None, named), ""), [part for part in below if not split_within(part)]

    places = {(entry.path.parent, entry.label, entry.site) for entry in entries}
    level = _level_of_groups([(place[1:], folders(*place)[1]) for place in places])

    def grouped(entry: Entry) -> Entry:
        name, below = folders(entry.path.parent, entry.label, entry.site)
        if not name and (match := _IN_FILE_NAME.search(composed(entry.path.name))):
            name = match[0]
        if not name and level is not None and level < len(below):
            name = below[level]
        # Each hospital numbers the patients in its own folder.
        is_in_site = entry.site and identity(entry.site) in parts(entry.path.parent)
        return entry._replace(group=group_at(entry.site, name) if is_in_site else name)

    found = listing.changed(grouped)
    if not any(entry.group for entry in (*found.entries, *found.unlabelled)):
        return listing
    line = (
        "The paths name patients or other groups, which are kept whole. If they do not, set "
        f"{source.option('group_column')} to {NO_COLUMN}."
    )
    return replace(found, columns=(*listing.columns, line))


def grouped_by_headers(listing: Listing, source: Source) -> Listing:
    """Join all the DICOM of a patient who has a clip or a volume, and any groups that it is in."""
    if source.has_no_groups or not source.frames:
        return listing
    headers = {
        entry: patient_of(entry.path)
        for entry in (*listing.entries, *listing.unlabelled)
        if reader_for(entry.path) in (DicomReader, None)
    }
    ids = {entry: patient for entry, (patient, is_stack) in headers.items() if patient and is_stack}
    at_sites, sizes = Counter(e.site for e in ids), Counter((e.site, p) for e, p in ids.items())
    patients = {
        entry: group_at(entry.site, patient) if entry.site else patient
        for entry, (patient, _) in headers.items()
        if 0 < sizes[entry.site, patient] < max(_FEWEST_REPEATS, _NEARLY_ALL * at_sites[entry.site])
    }
    if ids.keys() - patients.keys():
        note = (
            "Nearly all the DICOM series of a site have the same patient ID, so it is ignored. If "
            "a patient has several, name the patients in the folders or in a manifest."
        )
        listing = replace(listing, notes=(*listing.notes, note))
    if not patients:
        return listing

    # A name from a header comes after any that the data gave.
    joined = DisjointSet((True, patient) for patient in patients.values())
    for entry, patient in patients.items():
        if entry.group:
            joined.add((False, entry.group))
            joined.merge((False, entry.group), (True, patient))
    names = {key: min(keys)[1] for keys in joined.subsets() for key in keys}

    def grouped(entry: Entry) -> Entry:
        key = (True, patients[entry]) if entry in patients else (False, entry.group)
        return entry._replace(group=names.get(key, entry.group))

    line = (
        "The DICOM headers name patients, who are kept whole. If they do not, set "
        f"{source.option('group_column')} to {NO_COLUMN}."
    )
    return replace(listing.changed(grouped), columns=(*listing.columns, line))


def group_at(site: str, group: str) -> str:
    """Return the name of a site's own group, which no other site's has."""
    return group and f"{site}/{number if (number := identity(group)).isdigit() else group}"


def _level_of_groups(places: list[tuple[tuple[str, str], list[str]]]) -> int | None:
    """Return the first level below the classes that has many folders. Numbered ones come first."""
    ranks = {}
    for level, names in enumerate(zip_longest(*(below for _, below in places))):
        held = {(place[0], name) for place, name in zip(places, names, strict=True) if name}
        distinct = {name for _, name in held}
        # Patients may be numbered from 2001, but the classes would not share them.
        at_sites = {(site, name) for (_, site), name in held}
        if all(map(_YEAR.fullmatch, distinct)) and 2 * len(held) > 3 * len(at_sites):
            continue
        if len(distinct) >= _FEWEST_FOLDERS and len(held) >= 2 * len(dict(held)):
            ranks[level] = mostly(map(has_digit, distinct))
    return max(ranks, key=ranks.__getitem__, default=None)


def look_like_ids(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Tell whether a column's values say who a row is of, and do not describe or measure it.

    Codes do if there are many. Small numbers and words could be ages or places on the body, so the
    rows that share one must also lie together or agree in their label.
    """
    rows = [(identity(cell), label) for cell, label in zip(cells, labels, strict=True) if cell]
    values = dict(rows)
    repeats = len(rows) - len(values)
    if len(values) < _FEWEST_IDS or repeats < _FEWEST_REPEATS:
        return False
    if 2 * sum(bool(_MEASUREMENT.fullmatch(value)) for value in values) > len(values):
        return False
    are_many, are_numbered = len(values) ** 2 >= len(rows), mostly(map(has_digit, values))
    are_codes = are_numbered and not mostly(map(_SMALL_NUMBER.fullmatch, values))
    if are_codes and are_many and repeats >= (1 - _NEARLY_ALL) * len(rows):
        return True
    lie_together = sum(1 for _ in groupby(value for value, _ in rows)) == len(values)
    by_chance = 1 - sum((count / len(rows)) ** 2 for count in Counter(labels).values())
    differing = sum(values[value] != label for value, label in rows) / repeats
    return (are_numbered or are_many) and (lie_together or differing < by_chance / 5)


def rounded_number(cells: Iterable[str]) -> str | None:
    """Return a value whose last digits a spreadsheet has lost, if there is one."""
    values = list(dict.fromkeys(cells))
    for value in values:
        if (match := _SCIENTIFIC.fullmatch(value)) and len(match[2]) < int(match[3]):
            return value
    long = [value for value in values if value.isdigit() and len(value) > _SPREADSHEET_DIGITS]
    is_cut = len(long) > 2 and not any(value[_SPREADSHEET_DIGITS:].strip("0") for value in long)
    return long[0] if is_cut else None


def has_digit(name: str) -> bool:
    """Tell whether a name has a number in it."""
    return any(map(str.isdigit, name))


def mostly(findings: Iterable[object]) -> bool:
    """Tell whether nearly all of some findings are true."""
    counts = Counter(map(bool, findings))
    return counts[True] >= _NEARLY_ALL * counts.total()
