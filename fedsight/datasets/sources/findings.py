"""Reading several findings for each row of a table: from a column for each, or from one cell."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from fedsight.core.errors import InputError, listed
from fedsight.core.findings import NO_FINDING, UNKNOWN
from fedsight.core.names import identity, usual_spellings
from fedsight.datasets.catalogue import Findings
from fedsight.datasets.source import Source
from fedsight.datasets.sources.labels import is_missing, require_one_finding

_WORDS = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}
_UNCERTAIN_AS = {"unknown": UNKNOWN, "present": 1, "absent": 0}
_BRACKETS = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)")


def in_columns(
    columns: Mapping[str, Sequence[str]], rows: Sequence[int], source: Source
) -> list[Findings]:
    """Return each row's findings, from the cells under each finding's title."""
    answers: dict[float | None, int] = {
        1: 1,
        0: 0,
        -1: _UNCERTAIN_AS[source.uncertain_as or "unknown"],
    }

    def read(title: str, cells: Sequence[str]) -> Iterator[tuple[str, int]]:
        meanings = {}
        for cell in dict.fromkeys(cells):
            if cell and not is_missing(cell) and _number(cell) not in answers:
                raise InputError(
                    f'{source.data}, row {rows[cells.index(cell)]}: "{cell[:80]}" in the column '
                    f'"{title}" does not say whether that finding is there. Write 1 or 0, yes or '
                    "no, or true or false. Leave the cell empty if it is not known."
                )
            meanings[cell] = title, answers.get(_number(cell), UNKNOWN)
        return (meanings[cell] for cell in cells)

    return list(zip(*(read(*column) for column in columns.items()), strict=True))


def column_notes(columns: Mapping[str, Sequence[str]], source: Source) -> Iterator[str]:
    """Yield a warning for cells that are read as unknown, though they may be meant otherwise."""
    numbers = {title: Counter(map(cache(_number), cells)) for title, cells in columns.items()}
    if ticked := [title for title, own in numbers.items() if own[1] and own[None] and not own[0]]:
        yield (
            f"These findings have empty cells, which are unknown, and no 0: {listed(ticked)}. "
            "If an empty cell means that the finding is absent, write 0 in it."
        )
    count = sum(own[-1] for own in numbers.values())
    if count and not source.uncertain_as:
        yield (
            f"{count:,} cells of the findings are -1, which is read as unknown. "
            f"To count them as present or absent, set {source.option('uncertain_as')}."
        )


def in_cells(cells: Sequence[str], rows: Sequence[int], source: Source) -> list[Findings]:
    """Return each row's findings. One that only other rows name is absent."""
    named = {
        cell: _names_in(cell, source.label_separator)
        for cell in dict.fromkeys(cells)
        if not is_missing(cell)
    }
    spellings = usual_spellings(name for cell in cells for name in named.get(cell, ()))
    names = [n for n in dict.fromkeys(spellings.values()) if identity(n) != identity(NO_FINDING)]
    if not names:
        raise InputError(f"{source.data} names no finding. Check its column of labels.")
    require_one_finding(names, source)  # The separator may be the wrong one.
    meanings: dict[str, Findings] = {}
    for cell, own in named.items():
        present = {spellings[name] for name in own}
        if len(present) > 1 and present.difference(names):
            raise InputError(
                f'{source.data}, row {rows[cells.index(cell)]}: "{cell[:80]}" names a finding '
                f'beside "{NO_FINDING}". Remove one of them.'
            )
        meanings[cell] = tuple((name, int(name in present)) for name in names if present)
    return [meanings.get(cell, ()) for cell in cells]


def _names_in(cell: str, separator: str | None) -> list[str]:
    """Split a cell, which may be a list as Python, JSON or SQL writes it."""
    if identity(cell) == identity(NO_FINDING):  # The separator may be a space.
        return [NO_FINDING]
    if _BRACKETS.fullmatch(cell):
        names = (name.strip(" '\",") for name in cell[1:-1].split(separator))
        return list(filter(None, names)) or [NO_FINDING]
    return list(filter(None, map(str.strip, cell.split(separator))))


def _number(cell: str) -> float | None:
    name = identity(cell).replace("\N{MINUS SIGN}", "-")
    try:
        return float(_WORDS.get(name, name))
    except ValueError:
        return None
