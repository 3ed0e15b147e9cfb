"""Text files and workbooks as rows of text, with no value turned into a number or a blank.

A file can hold a table in several ways: a workbook on any of its sheets, and a text file with any
separator. The top of each is read first, so that a header is found before the file is read whole.
"""

import csv
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fedsight.core.errors import InputError, first_line
from fedsight.core.text_files import MOST_BYTES, Text, read_text
from fedsight.datasets.source import Source

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DELIMITERS = ",;\t|"
MOST_ROWS = 2_000_000
MOST_CELLS = 30_000_000
# A style or a stray mark can make every row of a workbook 16,384 cells wide.
MOST_WORKBOOK_COLUMNS = 1000

# A row's number, as an editor or a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]
# A sheet of openpyxl's, and the XML that it is read from.
_Sheet = tuple[Any, zipfile.Path]

_PREVIEW_ROWS = 50
_FOREIGN = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
# A last line, which an open quotation mark swallows along with the rows before it.
_END = "\N{SYMBOL FOR END OF TEXT}"


class Table(NamedTuple):
    """One way to read a file: by a separator, or as a workbook's sheet.

    `rows` gives the rows that are not empty. A sheet's are only as wide as it is told.
    """

    top: list[Row]
    rows: Callable[[int], list[Row]]
    notes: list[str]
    delimiter: str = ""
    sheet: str = ""


def tables_in(source: Source) -> list[Table]:
    """Return a text by each separator, or each visible sheet of a workbook."""
    path = source.data
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        notes = [f"{source.option('encoding')} has no effect on a workbook."] * bool(
            source.encoding
        )
        with _open_workbook(path) as sheets:
            return [
                Table(top, partial(_workbook_rows, path, name), notes, sheet=name)
                for name, sheet in sheets.items()
                for top in [list(_sheet_rows(sheet, MOST_WORKBOOK_COLUMNS, _PREVIEW_ROWS))]
            ]
    text = read_text(path, source.encoding)
    notes = list(encoding_notes(text, source))

    def by(delimiter: str) -> Table:
        top: list[Row] = []
        with suppress(InputError):  # Under a wrong separator, quotation marks need not pair.
            top.extend(islice(delimited_rows(text, delimiter), _PREVIEW_ROWS))
        return Table(
            top, lambda _: _within_limits(delimited_rows(text, delimiter), path), notes, delimiter
        )

    return list(map(by, DELIMITERS))


def encoding_notes(text: Text, source: Source) -> Iterator[str]:
    """Yield a warning if a code page was guessed, with a word that shows how good the guess is."""
    if not (source.encoding or text.is_unicode) and (word := _FOREIGN.search(text.content)):
        yield (
            f"{text.path.name} is not Unicode, and is read in the encoding {text.encoding}, which "
            f'gives words such as "{word[0]}". They may be garbled. Save it as UTF-8, or set '
            f"{source.option('encoding')}: cp1252 for Western, cp1250 for Central European, "
            "cp1251 for Cyrillic, gbk for Chinese."
        )


def _workbook_rows(path: Path, sheet: str, width: int) -> list[Row]:
    with _open_workbook(path) as sheets:
        return _within_limits(_sheet_rows(sheets[sheet], width), path)


def delimited_rows(text: Text, delimiter: str) -> Iterator[Row]:
    """Yield the rows of a text."""
    lines = chain((line[0] for line in _LINE.finditer(text.content)), [_END])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    with suppress(csv.Error):
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                break
            yield line, cells
            line = reader.line_num + 1
    raise InputError(
        f"{text.path}, row {line}: a quotation mark is not closed. Close it, or remove it."
    )


def _within_limits(rows: Iterable[Row], path: Path) -> list[Row]:
    kept, cells = [], 0
    for row in rows:
        if any(row[1]):
            kept.append(row)
            cells += len(row[1])
        if len(kept) > MOST_ROWS or cells > MOST_CELLS:
            raise InputError(
                f"{path} is beyond the limit of {MOST_ROWS:,} rows and {MOST_CELLS:,} cells. "
                "Save it without the rows or columns that are not needed."
            )
    return kept


@contextmanager
def _open_workbook(path: Path) -> Iterator[dict[str, _Sheet]]:
    """Open the visible sheets, for reading row by row."""
    from openpyxl.reader.excel import ExcelReader

    if not path.is_file():  # A pipe would block.
        raise InputError(f"{path} is not an ordinary file. Name one that is.")
    try:
        # The warnings are about styles and extensions.
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            _require_small(archive, path)
            reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
            with closing(reader.archive):
                reader.read()
                files = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
                yield {
                    sheet.title: (sheet, zipfile.Path(archive, files[sheet.title]))
                    for sheet in reader.wb.worksheets
                    if sheet.sheet_state == "visible"
                }
    except InputError:
        raise
    except Exception as error:  # A damaged archive can make the parser fail in any way.
        raise InputError(
            f"Cannot read {path} as a workbook: {first_line(error)}. Save it again as xlsx or CSV."
        ) from None


def _require_small(archive: zipfile.ZipFile, path: Path) -> None:
    size = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
    if size > MOST_BYTES:
        raise InputError(
            f"The sheets of {path} unpack to {size / 1e6:,.0f} MB, and the limit is "
            f"{MOST_BYTES / 1e6:,.0f} MB. Save the sheet of images as CSV."
        )


def _sheet_rows(sheet: _Sheet, width: int, last_row: int | None = None) -> Iterator[Row]:
    """Yield the rows that have a value. A cell merged over rows is in each of them."""
    worksheet, xml = sheet
    worksheet.reset_dimensions()  # Some programs state a wrong size.
    bottoms = _merged_cells(xml)
    carried: dict[int, tuple[int, str]] = {}
    previous = None
    for number, row in enumerate(worksheet.iter_rows(max_row=last_row, max_col=width), start=1):
        if row is previous:  # One blank row stands for a whole gap, which may be a million rows.
            continue
        previous = row
        if not any(cells := list(map(_shown, row))):
            continue
        carried = {column: held for column, held in carried.items() if held[0] >= number}
        for column, (_, value) in carried.items():
            cells[column] = value
        for column, bottom in bottoms.get(number, {}).items():
            if column < width:
                carried[column] = bottom, cells[column]
        yield number, cells


def _merged_cells(xml: zipfile.Path) -> dict[int, dict[int, int]]:
    """Return each merged cell's last row, by its first row and its column's position.

    openpyxl gives these only when it holds every cell of the workbook in memory.
    """
    from openpyxl.utils import range_boundaries

    bottoms: dict[int, dict[int, int]] = {}
    for reference in _MERGED.findall(xml.read_bytes()):
        column, top, _, bottom = (n or 1 for n in range_boundaries(reference.decode()))
        bottoms.setdefault(top, {})[column - 1] = bottom
    return bottoms


def _shown(cell: Any) -> str:
    """Return a cell as the spreadsheet shows it: the number 7 may be formatted as 007."""
    if (value := cell.value) is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0:
        width = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
        return f"{int(value):0{width}}"
    return str(value)
