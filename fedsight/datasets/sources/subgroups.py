"""The cells of a column that `--subgroups` names, as people type them."""

import re
from collections.abc import Sequence

from fedsight.core.errors import InputError
from fedsight.core.names import identity
from fedsight.core.terminal import printable
from fedsight.datasets.sources.labels import is_missing
from fedsight.datasets.sources.patients import mostly
from fedsight.evaluation.subgroups import FEWEST_TO_NAME, MOST_CODES, NAMES, number_in

MOST_VALUES = 50

# "None" may be an answer, as to a question about smoking.
_WORDS_FOR_NOTHING = {"unknown", "missing", "not given", "not known", "-", "?", *NAMES}
_LONGEST_VALUE = 80
# A number with a unit, or with marks between its thousands.
_QUANTITY = re.compile(r"-?\d[\d.,'\s]*\D*")


class SubgroupError(InputError):
    """A column cannot give subgroups. The message may quote cells, and the `summary` does not."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary


def tidied(cells: Sequence[str], rows: Sequence[int], title: str, where: object) -> list[str]:
    """Return a column with "" for what is missing, or refuse it if it would make no subgroups."""
    tidy = {cell: _tidied(cell) for cell in dict.fromkeys(cells)}
    values = {identity(value): cell for cell, value in tidy.items() if value}
    words = [cell for value, cell in values.items() if number_in(value) is None]
    filled = sum(bool(tidy[cell]) for cell in cells)
    are_many = len(words) > min(MOST_VALUES, max(filled / 2, FEWEST_TO_NAME))
    are_strays = words and len(values) - len(words) > max(MOST_CODES, len(words))
    if are_strays or (are_many and mostly(map(_QUANTITY.fullmatch, words))):
        problem = f'the column "{title}" has cells that are not plain numbers'
        raise SubgroupError(
            f'{where}, row {rows[cells.index(words[0])]}: {problem}, such as "{tidy[words[0]]}". '
            "Write a number such as 45, 45.5 or 90+, with no unit and nothing between its "
            "thousands, or leave the cell empty.",
            f"{problem}. Its administrator sees which.",
        )
    if are_many:
        raise identifiers(title, where, f"has {len(words):,} values in {filled:,} rows")
    return [tidy[cell] for cell in cells]


def identifiers(title: str, where: object, evidence: str) -> SubgroupError:
    """Return the refusal of a column that may say who or what each image is."""
    problem = f'the column "{title}" {evidence}, and so could put identifiers into the report.'
    return SubgroupError(
        f"In {where}, {problem} Give --subgroups a column of numbers, or of up to {MOST_VALUES} "
        "values that many patients share. If it is such a column, give it another title.",
        f"{problem} Leave it out of --subgroups.",
    )


def _tidied(cell: str) -> str:
    if is_missing(cell) or identity(cell) in _WORDS_FOR_NOTHING:
        return ""
    value = printable(" ".join(cell.split()))
    if number_in(value) is not None:
        return value.replace(",", ".")
    return value if len(value) <= _LONGEST_VALUE else f"{value[:_LONGEST_VALUE]}…"
