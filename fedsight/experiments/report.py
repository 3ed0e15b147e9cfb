"""Figures over seeds, with their paired differences, as Markdown and CSV."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import scipy.stats
from matplotlib.figure import Figure

from fedsight.core.tables import as_text, markdown, mean_and_sd, with_spread, write_csv

_DIGITS = {"gap mean": 4, "gap spread": 4}
_WHOLE_NUMBERS = ("bytes", "rounds")
_DPI = 120


@dataclass(frozen=True)
class Estimate:
    """One figure, by seed. It is NaN where a run diverged, and has no seeds if it is unknown.

    Subtracting one estimate from another pairs their seeds.
    """

    by_seed: dict[int, float]
    is_difference: bool = False
    p_value: float | None = None

    def __sub__(self, other: "Estimate") -> "Estimate":
        seeds = sorted(self.by_seed.keys() & other.by_seed.keys())
        return Estimate({seed: self.by_seed[seed] - other.by_seed[seed] for seed in seeds}, True)

    @property
    def mean(self) -> float:
        """The mean over the seeds."""
        return fmean(self.by_seed.values())

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% t-interval of the mean, or None if the seeds do not differ."""
        values = list(self.by_seed.values())
        if np.ptp(values) < 1e-12:
            return None
        margin = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
        return float(self.mean - margin), float(self.mean + margin)

    def shown(self, digits: int = 3) -> str:
        """Return the mean with its standard deviation, or a difference with its interval."""
        if math.isnan(self.mean):
            return "diverged"
        if not self.is_difference:
            return with_spread(self.by_seed.values(), digits)
        # An end that rounds to zero keeps its sign, which tells whether the interval holds zero.
        mean, *ends = (f"{x:+.{digits}f}" for x in (self.mean, *(self.interval or ())))
        text = f"{mean} ({ends[0]} to {ends[1]})" if ends else mean
        return text if self.p_value is None else f"{text}, p = {self.p_value:.3f}"


# By row, and then by column.
Rows = dict[str, dict[str, Estimate]]


@dataclass(frozen=True)
class Table:
    """Estimates by row and column, under a title and perhaps an explanation."""

    title: str
    rows: Rows
    note: str = ""


def with_p_values(differences: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """Test a family of differences by Wilcoxon's signed ranks, with Holm's correction."""
    p_values = {}
    for name, difference in differences.items():
        values = np.round(list(difference.by_seed.values()), 12)
        p_values[name] = float(scipy.stats.wilcoxon(values).pvalue) if values.any() else 1.0
    tested, largest = dict(differences), 0.0
    for position, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - position) * p_values[name])
        tested[name] = replace(tested[name], p_value=min(largest, 1.0))
    return tested


def write_report(
    folder: Path, opening: str, tables: Iterable[Table], pictures: Mapping[str, Figure | None]
) -> str:
    """Write report.md, the pictures, results.csv and runs.csv, and return the Markdown."""
    lines = [opening, "", "Figures are the mean ± the standard deviation over seeds."]
    results: list[tuple[object, ...]] = [
        ("table", "row", "measure", "mean", "sd", "low", "high", "seeds")
    ]
    runs: list[tuple[object, ...]] = [("table", "row", "measure", "seed", "value")]
    for table in tables:
        cells: dict[str, dict[str, str]] = {}
        seeds: set[int] = set()
        for row, columns in table.rows.items():
            for column, estimate in ((c, e) for c, e in columns.items() if e.by_seed):
                cells.setdefault(as_text(row), {})[as_text(column)] = _shown(column, estimate)
                place, by_seed = (table.title, row, column), estimate.by_seed
                ends = estimate.interval or (None, None)
                results.append((*place, *mean_and_sd(by_seed.values()), *ends, len(by_seed)))
                runs += ((*place, seed, value) for seed, value in by_seed.items())
                seeds.update(by_seed)
        if cells:
            lines += ["", f"## {table.title}", "", f"Seeds: {len(seeds)}. {table.note}".strip()]
            lines += ["", *markdown(cells)]
    for name, rows in (("results.csv", results), ("runs.csv", runs)):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            write_csv(file, ([_unless_nan(value) for value in row] for row in rows))
    for name, picture in pictures.items():
        if picture:
            picture.savefig(folder / f"{name}.png", dpi=_DPI)
            lines += ["", f"![{name.replace('-', ' ')}]({name}.png)"]
    report = "\n".join(lines) + "\n"
    (folder / "report.md").write_text(report, encoding="utf-8")
    return report


def _unless_nan(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value


def _shown(column: str, estimate: Estimate) -> str:
    if column in _WHOLE_NUMBERS:
        return f"{estimate.mean:,.0f}"
    return estimate.shown(_DIGITS.get(column, 3))
