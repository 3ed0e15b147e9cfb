"""Which subgroup an image is in, by a column of its manifest such as sex or age.

Each holder of images proposes a `Division` that says nothing of any one group, such as a patient,
and all of them use the one that is `agreed`. `without_small` then decides what may be counted.
"""

import math
import re
from collections.abc import Collection, Sequence
from itertools import chain, pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, FiniteFloat

from fedsight.core.arrays import Integers, Mask, Vector
from fedsight.core.names import identity, usual_spellings
from fedsight.core.terminal import printable

# The first two subgroups of every column. The others are rare values and small subgroups together.
NAMES = ("(others)", "(not given)")
OTHERS, NOT_GIVEN = range(len(NAMES))
# A value that fewer groups share could identify one, whatever the run's limits are.
FEWEST_TO_NAME = 5
# So few numbers are codes or grades, and are not put into bands.
MOST_CODES = 7

Band = tuple[float | None, float | None]

_QUARTILES = (0.25, 0.5, 0.75)
# A comma before exactly three digits may part thousands or decimals.
_NUMBER = re.compile(
    r"(?P<relation>[<>]=?|[≤≥])? ?(?![1-9]\d{0,2},\d{3}(?!\d))"
    r"(?P<number>[-−]?(\d{1,30}([.,]\d+)?|\.\d+)(e[-+]?\d\d?)?) ?\+? ?(y|yo|yrs?|years?)?"
)
_ROUNDING = 1e-6


def number_in(cell: str) -> float | None:
    """Return the number in a cell such as 45,5 or 90+ or >89 or 045Y."""
    if not (match := _NUMBER.fullmatch(identity(cell))):
        return None
    number = float(match["number"].replace(",", ".").replace("−", "-"))
    return math.nextafter(number, {"<": -math.inf, ">": math.inf}.get(match["relation"], number))


class Division(BaseModel, frozen=True):
    """The subgroups of one column: its `values`, or else the bands that the `edges` part."""

    values: list[Annotated[str, AfterValidator(printable)]] = []
    edges: list[FiniteFloat] = []

    @classmethod
    def proposed(cls, cells: Sequence[str], groups: Integers, least: int) -> Self:
        """Return the values that `least` groups share, or round edges with as many on each side."""
        least = max(least, FEWEST_TO_NAME)
        numbers = _numbers(cells)
        if len(np.unique(numbers[known := ~np.isnan(numbers)])) > MOST_CODES:
            return cls(edges=_round_edges(numbers[known], groups[known], least))
        spellings = usual_spellings(filter(None, cells))
        holders: dict[str, set[int]] = {}
        for cell, group in zip(cells, groups.tolist(), strict=True):
            holders.setdefault(spellings.get(cell, ""), set()).add(group)
        # Sorted, or their order would tell of the sheet's first rows.
        return cls(values=sorted(v for v, own in holders.items() if v and len(own) >= least))

    @classmethod
    def agreed(cls, proposals: Collection["Division"]) -> Self:
        """Return the quartiles of the edges that were proposed, or else all the values."""
        if edges := [*chain(*(own.edges for own in proposals))]:
            quartiles = np.quantile(edges, _QUARTILES, method="inverted_cdf")
            return cls(edges=np.unique(quartiles).tolist())
        values = set(usual_spellings(chain(*(own.values for own in proposals))).values())
        return cls(values=sorted(values, key=_in_reading_order))

    @property
    def bands(self) -> dict[str, Band]:
        """The ends of each band, by its name. The lower end belongs to it."""
        ends: list[float | None] = [None, *self.edges, None] if self.edges else []
        return {_name_of(low, high): (low, high) for low, high in pairwise(ends)}

    @property
    def names(self) -> list[str]:
        """The name of each subgroup, at the position that `place` gives it."""
        return [*NAMES, *(self.bands or self.values)]

    def place(self, cells: Sequence[str]) -> Integers:
        """Return the position of each cell's subgroup."""
        if self.edges:
            numbers = _numbers(cells)
            places = np.where(
                np.isnan(numbers), OTHERS, len(NAMES) + np.digitize(numbers, self.edges)
            )
        else:
            known = {identity(value): p for p, value in enumerate(self.values, len(NAMES))}
            places = np.array([known.get(identity(cell), OTHERS) for cell in cells], np.int64)
        return np.where([bool(cell) for cell in cells], places, NOT_GIVEN)


def _numbers(cells: Sequence[str]) -> Vector:
    numbers = {cell: number_in(cell) for cell in set(cells)}
    return np.array([numbers[cell] for cell in cells], np.float64)


def _in_reading_order(value: str) -> tuple[float, str]:
    """Sort values such as <18, 18-39 and 100+ by their numbers, and words after them."""
    match = re.match(r"[<>≤≥= ]*(-?\d+(\.\d+)?)", value)
    return float(match[1]) - _ROUNDING * (value[0] == "<") if match else math.inf, identity(value)


def _name_of(low: float | None, high: float | None) -> str:
    if low is None:
        return f"under {high:z.12g}"
    return f"{low:z.12g} and over" if high is None else f"{low:z.12g} to under {high:z.12g}"


def _round_edges(numbers: Vector, groups: Integers, least: int) -> list[float]:
    """Return round numbers near the quartiles, in steps of up to a third of the usual range."""
    spread = np.ptp(np.quantile(numbers, [0.1, 0.9])) or np.ptp(numbers)
    power = 10.0 ** math.floor(math.log10(spread / 3))
    step = max(k * power for k in (1, 2, 5) if k * power <= spread / 3 * (1 + _ROUNDING))
    steps = np.floor(np.quantile(numbers, _QUARTILES) / step)
    shares = {}
    for edge in (float(f"{step * n:.12g}") for n in sorted({*steps, *(steps + 1)})):
        below = numbers < edge
        if min(len(np.unique(groups[side])) for side in (below, ~below)) >= least:
            shares[edge] = below.mean()
    if not shares:
        return []
    return sorted({min(shares, key=lambda edge: abs(shares[edge] - q)) for q in _QUARTILES})


def without_small(
    columns: Sequence[Integers],
    groups: Integers,
    least: int,
    seed: int,
    sites: Integers | None = None,
) -> list[Integers]:
    """Move images among the `OTHERS`, so that no difference of counts is that of a small subgroup.

    `columns` have each image's subgroup, and the `seed` must be secret. Whoever holds the images of
    all the `sites` gives those too. Its empty cells then stay as they are, since they describe no
    one, and only figures that have been added up will leave it.
    """
    if least == 1:
        return list(columns)
    generator = np.random.default_rng(seed)
    kept: list[Integers] = []
    by_site = np.zeros_like(groups) if sites is None else sites
    is_empty = np.any(np.equal(columns, NOT_GIVEN), axis=0) & (sites is not None)
    for original in columns:
        places, order = original.copy(), generator.permutation(len(groups))
        stays = is_empty & (original == NOT_GIVEN)
        harmless = is_empty | _singled_out([by_site, *kept], groups)
        while True:
            _pool_small(places, groups, least, order, stays)
            # Two columns that differ in one group would give it away, as their counts' difference.
            exposed = _singled_out([by_site, *kept, places], groups) & ~harmless
            shown = (places != OTHERS) & ~stays
            if not (exposed.any() and shown.any()):
                break
            suspects = np.unique(
                places[shown & exposed] if (shown & exposed).any() else places[shown]
            )
            places[places == suspects[np.bincount(places)[suspects].argmin()]] = OTHERS
        kept.append(places)
    return kept


def _pool_small(
    places: Integers, groups: Integers, least: int, order: Integers, stays: Mask
) -> None:
    """Put each small subgroup among the others, and fill those up with groups drawn at random.

    The whole test less the subgroups that are shown gives the others, so they must be enough too.
    To hide the next smallest subgroup with them would often cost half of the test.
    """
    while True:
        sizes = np.bincount(np.unique([places, groups], axis=1)[0])
        places[(sizes[places] < least) & ~stays] = OTHERS
        pooled, shown = np.unique(groups[places == OTHERS]), (places != OTHERS) & ~stays
        if not (0 < len(pooled) < least and shown.any()):
            return
        largest = places == places[shown][sizes[places[shown]].argmax()]
        drawn = order[(largest & ~np.isin(groups, pooled))[order]][0]
        places[largest & (groups == groups[drawn])] = OTHERS


def _singled_out(columns: Sequence[Integers], groups: Integers) -> Mask:
    """Mark the images whose group a combination of counts may give, alone or with one other.

    A row's leverage is at least 1/k if any combination is of only k rows.
    """
    rows, row_of = np.unique(np.column_stack([groups, *columns]), axis=0, return_inverse=True)
    members = np.hstack([own[:, None] == np.unique(own) for own in rows.T[1:]]).astype(np.float64)
    leverages = np.vecdot(members @ np.linalg.pinv(members.T @ members, rtol=1e-10), members)
    exposed: Mask = leverages[row_of] > 1 / 2 - _ROUNDING
    return exposed
