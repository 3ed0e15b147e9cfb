"""Reading a table with a row for each image: path, label, and perhaps site, split and group."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsight.core.errors import InputError, listed
from fedsight.core.names import identity, split_named, usual_spellings, visible
from fedsight.core.tables import unescaped
from fedsight.datasets.catalogue import Entry, Findings, Listing
from fedsight.datasets.images.decoding import file_state
from fedsight.datasets.images.files import IMAGE_SUFFIXES, is_clutter
from fedsight.datasets.source import ROLES, Source
from fedsight.datasets.sources import findings, labels, spreadsheets, subgroups
from fedsight.datasets.sources.columns import REQUIRED_ROLES, Columns, TableHeader
from fedsight.datasets.sources.locating import in_folder_order, locate
from fedsight.datasets.sources.patients import grouped_by_paths, rounded_number
from fedsight.datasets.spellings import spelling_notes

MANIFEST_SUFFIXES = spreadsheets.TEXT_SUFFIXES + spreadsheets.WORKBOOK_SUFFIXES

_WITHOUT_LABELS = ("path", "site", "group")

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_WORDS_FOR_NOTHING = {"none", "unknown", "-"}
_FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
# A column such as is_test holds yes and no. Its title says which split the yes stands for.
_YES, _NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
_YES_OR_NO_TITLE = re.compile(r"(?:is|in)?[\W_]*(?:(train)|test|hold[\W_]?out).*")


class _Top(NamedTuple):
    """A row of a table that may be its header."""

    table: spreadsheets.Table
    number: int
    header: TableHeader


class _Manifest(NamedTuple):
    """A header, and the rows below it."""

    header: TableHeader
    rows: list[spreadsheets.Row]

    def values(self, position: int) -> list[str]:
        return [cells[position].strip() if position < len(cells) else "" for _, cells in self.rows]

    def cells(self, position: int, rows: Sequence[int]) -> list[str]:
        taken = np.isin([number for number, _ in self.rows], rows).tolist()
        return list(map(_cell, compress(self.values(position), taken)))


class _Record(NamedTuple):
    row: int
    path: str
    label: str
    site: str
    split: str
    group: str
    findings: Findings = ()
    subgroups: tuple[str, ...] = ()


def list_any_table(source: Source) -> Listing | None:
    """List a manifest, if this file is named as one."""
    return list_manifest(source) if source.data.suffix.lower() in MANIFEST_SUFFIXES else None


def list_manifest(source: Source) -> Listing:
    """List the images of a CSV, TSV or xlsx file."""
    records, columns, notes = _read_records(source, ROLES)
    try:
        warnings: list[str] = []
        if not (source.label_columns or source.label_separator):
            given = [record.label for record in records if record.label]
            labels.require_one_finding(set(given), source)
            warnings += labels.label_notes(given, source)
        warnings += _value_notes(records)
        found = labels.without_placeholders(in_folder_order(_entries(records, source)), source)
    except InputError as error:
        # The cause is often a column that was taken for the wrong thing, or a wrong encoding.
        raise InputError("\n".join([str(error), *columns.description, *notes])) from None
    entries = [entry for entry in found if entry.label]
    if lacking := len(found) - len(entries):
        warnings.append(
            f"{lacking:,} of {len(found):,} rows have no label: it is empty, NA or -1. "
            "Only `fedsight adapt` uses such rows, if their files exist."
        )
    # A row with neither a label nor a file is a total or a remark.
    unlabelled = tuple(entry for entry in found if not entry.label and file_state(entry.path))
    sites = tuple({entry.site for entry in entries if entry.site})
    notes += [
        *columns.notes,
        *warnings,
        *labels.folder_notes([e for e in entries if not e.findings]),
    ]
    listing = Listing(
        source.data, entries, sites, tuple(notes), columns.description, (), unlabelled
    )
    if "group" not in columns.positions:
        listing = grouped_by_paths(listing, source)
    if columns.doubt and (
        "group" in columns.positions or not all(e.group for e in listing.entries)
    ):
        raise columns.doubt
    return listing


def list_unlabelled(source: Source) -> Listing:
    """List the images of a table that need not have labels, in its order, with sites and groups."""
    records, columns, notes = _read_records(source, _WITHOUT_LABELS)
    notes += [*columns.notes, *_value_notes(records)]
    listing = Listing(source.data, _entries(records, source), (), (*notes,), columns.description)
    return listing if "group" in columns.positions else grouped_by_paths(listing, source)


def titles_of(source: Source, roles: Sequence[str] = ROLES) -> Sequence[str]:
    """Return the titles of a file's columns, or none if it has no manifest's header."""
    if source.data.suffix.lower() in MANIFEST_SUFFIXES:
        with suppress(InputError):
            return _find_header(source, roles).header.titles
    return ()


def likely_columns(source: Source) -> list[dict[str, str]]:
    """Return the ways in which a table's columns might be named to make it a manifest."""
    with suppress(InputError):
        for _, _, header in _tops(source):
            files = header.candidates("path") or header.suggestions("path")
            likely = sorted({*header.candidates("label"), *header.suggestions("label")} - {*files})
            if files and likely:
                titles = header.titles
                return [{"path": titles[files[0]], "label": titles[p]} for p in likely]
    return []


def _read_records(source: Source, roles: Sequence[str]) -> tuple[list[_Record], Columns, list[str]]:
    """Return the rows by role, the columns that they come from, and warnings about the encoding."""
    found, number, header = _find_header(source, roles)
    header.assign(roles)  # A wrong setting is refused before a large file is parsed.
    width = max(position for position, title in enumerate(header.titles, 1) if title)
    if found.sheet:
        header = TableHeader(header.titles[:width], source)
    table = _Manifest(header, [row for row in found.rows(width) if row[0] > number])
    path, notes, columns = source.data, list(found.notes), header.choose(table.values, roles)
    if found.delimiter:
        _require_whole_rows(table, found.delimiter, columns.positions)
    if not (records := list(_records(table, columns.positions))):
        raise InputError(f"{path} has a header but no rows. Add a row for each image.")
    for role in ("path", "site", "group"):
        if value := rounded_number(getattr(record, role) for record in records):
            row = next(record.row for record in records if getattr(record, role) == value)
            raise InputError(
                f'{path}, row {row}: a spreadsheet has rounded the {role} to "{value}", so two '
                "may have become the same. Export the sheet again from its origin, with the "
                f'column "{table.header.titles[columns.positions[role]]}" formatted as text.'
            )
    if "label" in roles:
        records, doubts = _with_findings(records, table)
        records, notes = _with_subgroups(records, table, columns.positions), notes + doubts
    no_label = labels.missing_labels((record.label for record in records), source)
    no_group = set(filter(labels.is_missing, {record.group for record in records}))
    if count := sum(record.group in no_group for record in records):
        notes.append(
            f'{count:,} rows have a missing group, such as "{min(no_group)}", so each is a group '
            "of its own. If that is a patient's name, give the patient another."
        )
    records = [
        record._replace(
            label="" if record.label in no_label and not record.findings else record.label,
            group="" if record.group in no_group else record.group,
        )
        for record in records
    ]
    return records, columns, notes


def _with_findings(records: list[_Record], table: _Manifest) -> tuple[list[_Record], list[str]]:
    """Return the rows with their findings, if the settings name any, and the warnings."""
    source, rows, notes = table.header.source, [record.row for record in records], list[str]()
    if source.label_columns:
        titles = table.header.titles
        columns = {_cell(titles[p]): table.cells(p, rows) for p in table.header.findings}
        found = findings.in_columns(columns, rows, source)
        notes += findings.column_notes(columns, source)
    elif source.label_separator:
        found = findings.in_cells([record.label for record in records], rows, source)
    else:
        return records, []
    entries = map(cache(Entry(Path(), "").with_findings), found)
    pairs = zip(records, entries, strict=True)
    return [record._replace(label=e.label, findings=e.findings) for record, e in pairs], notes


def _with_subgroups(
    records: list[_Record], table: _Manifest, positions: dict[str, int]
) -> list[_Record]:
    source, rows = table.header.source, [record.row for record in records]
    columns = [
        subgroups.tidied(table.cells(position, rows), rows, title, source.data)
        for title, position in zip(
            source.subgroups, table.header.subgroups(table.values, positions), strict=True
        )
    ]
    pairs = zip(records, zip(*columns, strict=True), strict=False)
    return [record._replace(subgroups=cells) for record, cells in pairs] or records


def _tops(source: Source) -> list[_Top]:
    return [
        _Top(table, number, TableHeader([visible(cell) for cell in cells], source))
        for table in spreadsheets.tables_in(source)
        for number, cells in table.top
    ]


def _find_header(source: Source, roles: Sequence[str]) -> _Top:
    """Return the first row that has the titles which a manifest needs."""
    path, tried = source.data, _tops(source)
    required = [role for role in roles if role in REQUIRED_ROLES]
    found = [top for top in tried if all(map(top.header.candidates, required))]
    if len(sheets := dict.fromkeys(top.table.sheet for top in found)) > 1:
        raise InputError(
            f"{path} lists images on several sheets: {listed(sheets)}. Put them on one, "
            "with a site or split column if that is what the sheets stand for."
        )
    if found:
        return found[0]
    nearest = max((header for _, _, header in tried), key=_likeness, default=None)
    if nearest and sum(map(bool, nearest.titles)) > 1:
        nearest.assign(roles)  # It says which column is lacking, and lists those that there are.
    if "label" not in roles:
        raise InputError(f'{path} has no header with the column "path". Add one.')
    raise InputError(
        f'{path} has no header with the columns "path" and "label". Add one. For the list files '
        "of PACS or DomainNet, point --data at their folder."
    )


def _likeness(header: TableHeader) -> tuple[int, int]:
    """Rank a row as a header: by the titles that it has, and then by those that are recognised."""
    words = sum(any(map(str.isalpha, title)) for title in header.titles)
    recognised = sum(bool(header.candidates(role)) for role in ROLES)
    return recognised if words > 1 else 0, words


def _require_whole_rows(table: _Manifest, delimiter: str, positions: dict[str, int]) -> None:
    """Refuse separators that have made too many cells, and quotation marks that made too few.

    A mark that stands for inches or for "as above" pairs with the next such mark, and all that
    lies between them becomes one cell.
    """
    width, path = len(table.header.titles), positions["path"]
    label = positions.get("label", path)
    known = set(table.values(label)) - {""}

    def is_row(line: str) -> bool:
        cells = [cell.strip(' "') for cell in line.split(delimiter)]
        return len(cells) > max(path, label) and (
            cells[path].lower().endswith(IMAGE_SUFFIXES)
            or (len(cells) >= width and cells[label] in known)
        )

    for number, cells in table.rows:
        where = f"{table.header.source.data}, row {number}"
        lines = delimiter.join(cells).splitlines()
        joins_rows = len(lines) > 1 and sum(map(is_row, lines)) > 1
        joins_cells = len(cells) < width and any(
            cell.startswith(delimiter) and cell.endswith(delimiter) for cell in cells
        )
        if joins_rows or joins_cells:
            raise InputError(
                f"{where}: a quotation mark pairs with a later one, which joins the "
                f"{'rows' if joins_rows else 'cells'} between them into one cell. Remove the "
                'marks, or write each as """" so that it stands for itself.'
            )
        if any(map(str.strip, cells[width:])):
            raise InputError(
                f"{where}: it has more cells than the header. "
                "Put quotation marks around a value that holds the separator."
            )


def _records(table: _Manifest, positions: dict[str, int]) -> Iterator[_Record]:
    titles = {role: table.header.titles[position] for role, position in positions.items()}
    cells = {role: list(map(_cell, table.values(p))) for role, p in positions.items()}
    splits = _splits_of_yes_and_no(titles["split"], cells["split"]) if "split" in cells else {}
    for index, (number, _) in enumerate(table.rows):
        values = {role: column[index] for role, column in cells.items()}
        if not any(values.values()) or values == titles:
            continue
        if not is_clutter(values["path"].replace("\\", "/").rpartition("/")[2]):
            _require_values(values, titles, table.header.source.data, number)
            if splits:
                values["split"] = splits[values["split"]]
            yield _Record(
                number, **{role: values.get(role, "") for role in ROLES}, findings=(), subgroups=()
            )


def _cell(text: str) -> str:
    return unescaped(visible(text))


def _splits_of_yes_and_no(title: str, cells: list[str]) -> dict[str, str]:
    """Return the split for each value of a column such as is_test, or nothing for another."""
    answers = {cell: identity(cell) for cell in set(cells) - {title}}
    match = _YES_OR_NO_TITLE.fullmatch(identity(title))
    # "train/test" does not say which of the two a 1 stands for.
    if not match or (match[1] and "test" in match[0]) or (not match[1] and "train" in match[0]):
        return {}
    if not set(answers.values()) <= _YES | _NO or not any(answers):
        return {}
    yes, no = ("train", "test") if match[1] else ("test", "train")
    return {cell: yes if answer in _YES else no for cell, answer in answers.items()}


def _require_values(values: dict[str, str], titles: dict[str, str], source: Path, row: int) -> None:
    for role, value in values.items():
        if _CONTROL_CHARACTER.search(value):
            problem = f"the {role} {value[:80]!r} has a line break or a control character"
            fix = "Remove it"
        elif value in _FORMULA_ERRORS and not (role in ("label", "group") and value == "#N/A"):
            problem, fix = f"the {role} is the error {value}", "Correct its formula"
        elif not value and role == "path":
            problem, fix = f"it has no {role}", "Fill it in, or delete the row"
        else:
            continue
        raise InputError(f'{source}, row {row}: {problem} in the column "{titles[role]}". {fix}.')


def _value_notes(records: list[_Record]) -> Iterator[str]:
    """Yield a warning for each sign that the sites or the groups are not those that were meant."""
    yield from spelling_notes((record.site for record in records), "site")
    yield from spelling_notes((record.group for record in records), "group")
    groups = {identity(group) for group in {record.group for record in records}}
    for word in sorted(_WORDS_FOR_NOTHING & groups):
        yield (
            f'All the rows whose group is "{word}" are one group. '
            "For no group, leave the cell empty."
        )
    if len(groups) > 1 and 2 * (blank := sum(not r.group for r in records)) >= len(records):
        yield (
            f"{blank:,} of {len(records):,} rows have no group, so each is a group of its own. "
            "If a group is named on its first row only, fill it down."
        )


def _entries(records: list[_Record], source: Source) -> list[Entry]:
    """Return an entry for each file. Rows may repeat one, but not disagree about it."""
    written = [record.path for record in records]
    files = locate(written, source.data, source.image_root, source.option("image_root"))
    site_names = usual_spellings(record.site for record in records)
    group_names = usual_spellings(record.group for record in records)
    has_sites, split_of = any(site_names), cache(split_named)
    seen: dict[Path, tuple[int, Entry]] = {}
    for record, file in zip(records, files, strict=True):
        where = f"{source.data}, row {record.row}"
        if has_sites and record.label and not record.site:
            raise InputError(f"{where}: it has no site, though other rows do. Fill it in.")
        # WILDS gives the rows without a label splits of their own, such as train_unlabeled.
        if record.split and record.label and not split_of(record.split):
            raise InputError(f'{where}: "{record.split}" is no split. Write train, val or test.')
        entry = Entry(
            file,
            record.label,
            site_names[record.site],
            split_of(record.split),
            group_names[record.group],
            record.findings,
            record.subgroups,
        )
        row, first = seen.setdefault(file, (record.row, entry))
        if first is not entry and (role := _difference(first, entry)):
            raise InputError(
                f'{where}: "{record.path}" is also in row {row}, with another {role}. '
                "Keep one of the rows."
            )
    return [entry for _, entry in seen.values()]


def _difference(first: Entry, second: Entry) -> str | None:
    for role in ("label", "site", "split", "group"):
        if identity(getattr(first, role) or "") != identity(getattr(second, role) or ""):
            return role
    if [*map(identity, first.subgroups)] != [*map(identity, second.subgroups)]:
        return "subgroup"
    return "label" if first.findings != second.findings else None
