"""Tables as plain text, Markdown or CSV. In each, a user's name for something stays text."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import TextIO

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsight.core.terminal import for_data

_PAGE_WIDTH = 100
_COLUMN_GAP = 2
_MOST_CELLS = 50_000  # About five seconds of formatting.
_TOTAL = "(all)"

_FORMULA = re.compile(r"\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")


def format_table(
    rows: Sequence[Sequence[str]], right: Container[int] = (), borders: box.Box | None = None
) -> list[str]:
    """Return the rows with their cells aligned: to the left, but for the columns in `right`.

    Cells hold users' names, so nothing in them is read as markup, wrapped or cut short.
    """
    table = Table(box=borders, show_header=False, pad_edge=borders is not None)
    for index in range(max(map(len, rows), default=0)):
        table.add_column(justify="right" if index in right else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(re.sub(r"[\t\n]", " ", cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(table)
    # Markdown's upper and lower borders are blank lines.
    return [line.rstrip() for line in text.getvalue().split("\n") if line.strip()]


def count_table(
    counts: Counter[tuple[str, str]],
    sites: Sequence[str],
    kinds: Sequence[str],
    overlap: bool = False,
) -> Iterator[str]:
    """Yield counts by site and kind, with their totals. Many kinds run down the page.

    Kinds that `overlap` are not added up.
    """
    totals: Counter[str] = Counter()
    for (_, kind), count in counts.items():
        totals[kind] += count
    if len(sites) > 1 and len(sites) * len(kinds) > _MOST_CELLS:
        yield from ("", f"With {len(sites):,} sites, only the totals are shown.")
        sites = []
    named = [(site, [counts[site, kind] for kind in kinds]) for site in sites]
    named.append((_TOTAL, [totals[kind] for kind in kinds]))
    rows = [("", *kinds, _TOTAL)]
    rows += [(name, *(f"{count:,}" for count in (*own, sum(own)))) for name, own in named]
    rows = [row[:-1] for row in rows] if overlap else rows

    columns = list(zip(*rows, strict=True))
    width = sum(max(map(cell_len, column)) + _COLUMN_GAP for column in columns)
    shown = columns if width > _PAGE_WIDTH and len(kinds) > len(sites) else rows
    yield ""
    yield from format_table(shown, right=range(1, len(shown[0])))


def mean_and_sd(values: Iterable[float]) -> tuple[float, float | None]:
    """Return the mean, and the standard deviation if there is more than one value."""
    values = list(values)
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None


def with_spread(values: Iterable[float], digits: int = 3) -> str:
    """Return the mean ± the standard deviation."""
    mean, sd = mean_and_sd(values)
    return f"{mean:z.{digits}f}" if sd is None else f"{mean:z.{digits}f} ± {sd:.{digits}f}"


def as_text(name: str) -> str:
    """Keep a user's name for something from being read as Markdown."""
    return re.sub(r"[\\`*\[\]<>|$]", r"\\\g<0>", " ".join(name.split()))


def markdown(rows: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Return the lines of a Markdown table of cells by row and column."""
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    header, alignment = ["", *columns], ["---", *["---:"] * len(columns)]
    body = [[name, *(cells.get(column, "") for column in columns)] for name, cells in rows.items()]
    return format_table([header, alignment, *body], range(1, len(header)), box.MARKDOWN)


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
