"""CSV in which a name stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TextIO

from fedsight.core.terminal import for_data

_FORMULA = re.compile(r"\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")


def write_csv(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write each row as soon as it comes.

    A cell that would be taken for a formula gets a leading apostrophe or, if it is a path, "./".
    """
    file = for_data(file)
    for row in rows:
        # The writer quotes only the characters of its own line ending, so that ending has both.
        line = io.StringIO()
        csv.writer(line, lineterminator="\r\n").writerow(map(_as_text, row))
        file.write(line.getvalue().removesuffix("\r\n") + "\n")
        file.flush()


def unescaped(cell: str) -> str:
    """Return a cell without the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def _as_text(cell: object) -> object:
    if isinstance(cell, str | PurePath) and _FORMULA.match(str(cell)):
        if isinstance(cell, PurePath):
            return f"./{cell}"
        return cell if _NUMBER.fullmatch(cell) else f"'{cell}"
    return cell
