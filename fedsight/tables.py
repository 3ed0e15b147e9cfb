"""Tables for the terminal and for Markdown."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

_PAGE_WIDTH = 100
_MOST_CELLS = 500_000
_TOTAL = "(all)"


def count_table(
    counts: Counter[tuple[str, str]], sites: Sequence[str], kinds: Sequence[str]
) -> Iterator[str]:
    """Yield counts by site and kind, with their totals. Many kinds run down the page."""
    totals: Counter[str] = Counter()
    for (_, kind), count in counts.items():
        totals[kind] += count
    if len(sites) * len(kinds) > _MOST_CELLS:
        yield from ("", f"With {len(sites):,} sites, only the totals are shown.")
        sites = []
    named = [(site, [counts[site, kind] for kind in kinds]) for site in sites]
    named.append((_TOTAL, [totals[kind] for kind in kinds]))
    rows = [["", *kinds, _TOTAL]]
    rows += [[name, *(f"{count:,}" for count in (*own, sum(own)))] for name, own in named]

    columns = [list(column) for column in zip(*rows, strict=True)]
    too_wide = sum(max(map(len, column)) + 2 for column in columns) > _PAGE_WIDTH
    yield from _pages(rows if too_wide and len(kinds) > len(sites) else columns)


def _pages(columns: list[list[str]]) -> Iterator[str]:
    """Align columns, and begin again with the first whenever the page is full."""
    width = max(map(len, columns[0]))
    titles = [cell.ljust(width) for cell in columns[0]]
    lines = titles
    for column in columns[1:]:
        width = max(map(len, column)) + 2
        if len(lines[0]) + width > _PAGE_WIDTH and lines is not titles:
            yield from ("", *lines)
            lines = titles
        lines = [line + cell.rjust(width) for line, cell in zip(lines, column, strict=True)]
    yield from ("", *lines)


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


def markdown(rows: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    """Yield the lines of a table of cells by row and column."""
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    yield f"| | {' | '.join(columns)} |"
    yield "|---|" + "---:|" * len(columns)
    for name, cells in rows.items():
        yield f"| {name} | {' | '.join(cells.get(column, '') for column in columns)} |"
