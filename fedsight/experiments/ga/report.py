"""A sweep of GA as Markdown and CSV."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsight.core.csv_output import write_csv
from fedsight.core.tables import as_text, markdown, mean_and_sd, with_spread
from fedsight.core.wording import NOTHING
from fedsight.experiments.ga.plan import EQUAL, PLAIN, Cell, Key, Plan, Weighting
from fedsight.experiments.ga.plots import plot_rounds, plot_surfaces
from fedsight.experiments.statistics import mean_interval
from fedsight.runs.sharing import shared_name

SeedsBySites = NDArray[np.float64]

_DIVERGED = "diverged"
_ACCURACY_DIGITS, _GAP_DIGITS = 3, 4


@dataclass(frozen=True)
class Difference:
    """A mean difference between paired runs, with its 95% interval over seeds."""

    mean: float
    interval: tuple[float, float] | None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


@dataclass(frozen=True)
class SweepFigures:
    """Each method returns an array by seed and held-out site."""

    plan: Plan
    cells: Mapping[Key, Cell]

    def accuracy(self, base: str, weighting: Weighting) -> SeedsBySites:
        """Return the accuracy at the held-out site."""
        return self._gather(base, weighting, lambda cell: cell.accuracy)

    def gap_mean(self, base: str, weighting: Weighting) -> SeedsBySites:
        """Return the mean over the training sites of their last gaps."""
        return self._gather(base, weighting, lambda cell: float(np.mean(cell.last_gaps)))

    def gap_spread(self, base: str, weighting: Weighting) -> SeedsBySites:
        """Return the standard deviation over the training sites of their last gaps."""
        return self._gather(base, weighting, lambda cell: float(np.std(cell.last_gaps)))

    def at_a_new_site(self, base: str) -> dict[str, SeedsBySites]:
        """Return GA's accuracy at the held-out site, and how well each figure foretold it."""

        def gather(measure: Callable[[Cell], float | None]) -> SeedsBySites:
            return self._gather(base, self.plan.ga, measure)

        accuracy, validation = gather(lambda c: c.accuracy), gather(lambda c: c.validation_accuracy)
        forecast = gather(lambda cell: cell.forecast.mean if cell.forecast else None)
        return {
            "accuracy": accuracy,
            "adapted without labels": gather(lambda cell: cell.adapted_accuracy),
            "validation": validation,
            "forecast": forecast,
            "forecast, adapted": gather(lambda c: c.forecast.adapted_mean if c.forecast else None),
            "validation's error": np.abs(validation - accuracy),
            "forecast's error": np.abs(forecast - accuracy),
        }

    def at_the_members(self, base: str, joins: bool = False) -> dict[str, SeedsBySites]:
        """Return the mean over the training sites or, if it `joins`, the small site's figures."""

        def gather(name: str) -> SeedsBySites:
            def measure(cell: Cell) -> float | None:
                sites = [m for site, m in cell.members.items() if not joins or site == cell.holdout]
                return float(np.mean([getattr(site, name) for site in sites])) if sites else None

            return self._gather(base, self.plan.ga, measure, joins)

        alone, own = gather("alone_accuracy"), gather("own_accuracy")
        shared = gather("shared_accuracy")
        return {"alone": alone, "shared model": shared, "own model": own, "gain": own - alone}

    def effect_of_ga(
        self,
        measure: Callable[[str, Weighting], SeedsBySites],
        bases: Sequence[str],
        against: Weighting,
    ) -> Difference:
        """Return GA's figure less another weighting's.

        Folds of one seed share their splits, so a seed's mean counts as one observation.
        """
        paired = [measure(base, self.plan.ga) - measure(base, against) for base in bases]
        by_seed = np.mean(paired, axis=(0, 2)).tolist()
        return Difference(float(np.mean(by_seed)), mean_interval(by_seed))

    def _gather(
        self,
        base: str,
        weighting: Weighting,
        measure: Callable[[Cell], float | None],
        joins: bool = False,
    ) -> SeedsBySites:
        by_seed = [
            [self.cells[Key(base, weighting, site, seed, joins)] for site in self.plan.holdouts]
            for seed in range(self.plan.seeds)
        ]
        values = [[measure(cell) if cell.rounds else None for cell in row] for row in by_seed]
        return np.array(values, dtype=np.float64)


def write_report(plan: Plan, cells: Mapping[Key, Cell], folder: Path) -> str:
    """Write report.md, the CSV files and the pictures, and return the Markdown."""
    figures = SweepFigures(plan, cells)
    for name, rows in (("results.csv", _summary_rows(figures)), ("runs.csv", _run_rows(cells))):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            write_csv(file, rows)

    lines = ["# GA benchmark", "", _describe(plan)]
    if "bases" in plan.studies:
        lines += ["", _headline(figures), "", "## What GA changed", ""]
        lines += [
            "GA's figure less the other's in the same fold, with its 95% interval over seeds."
        ]
        lines += ["", *markdown(_effect_table(figures)), "", "## Accuracy and gaps", ""]
        rows_by_name = {
            f"{base}, {weighting.name}": _row(figures, base, weighting)
            for base in plan.bases
            for weighting in (PLAIN, EQUAL, plan.ga)
        }
        lines += markdown(rows_by_name)
    for title, (explanation, measures) in _site_tables(figures).items():
        table = {
            name: {column: _mean_over_sites(values, column) for column, values in row.items()}
            for name, row in measures.items()
        }
        lines += ["", f"## {title}", "", explanation, "", *markdown(table)]
    if plan.ablation:
        lines += ["", f"## Step size and decay, over {plan.bases[0]}", ""]
        lines += markdown({w.name: _row(figures, plan.bases[0], w) for w in plan.ablation})
    for name, plot in (("weights-and-gaps", plot_rounds), ("loss-surface", plot_surfaces)):
        if plot(plan, cells, folder / f"{name}.png"):
            lines += ["", f"![{name.replace('-', ' ')}]({name}.png)"]
    report = "\n".join(lines) + "\n"
    (folder / "report.md").write_text(report, encoding="utf-8")
    return report


def _site_tables(
    figures: SweepFigures,
) -> dict[str, tuple[str, dict[str, dict[str, SeedsBySites]]]]:
    """Return the tables of GA's runs that tell of a new site and of the members, by title."""
    plan, tables = figures.plan, {}
    bases = plan.bases if "bases" in plan.studies else ()
    if bases:
        tables["At a site that took no part"] = (
            "These are GA's runs. Validation is optimistic, since it is at the sites that trained. "
            "An error is the distance from the accuracy at the held-out site.",
            {base: figures.at_a_new_site(base) for base in bases},
        )
    members = {base: figures.at_the_members(base) for base in bases}
    if plan.joining:
        small = figures.at_the_members(plan.bases[0], joins=True)
        members[f"{plan.bases[0]}, a site with five images of each class"] = small
    if members:
        tables["At the sites that took part"] = (
            "Accuracy on the images that a site kept back. The gain is its own model's over alone, "
            "and may be chance unless its 95% interval over seeds excludes zero.",
            members,
        )
    return tables


def _mean_over_sites(values: SeedsBySites, column: str) -> str:
    """Return the mean with its spread or a gain's interval, unless some run lacks the figure."""
    if np.isnan(by_seed := values.mean(axis=1)).any():
        return NOTHING
    if column == "gain":
        gain = Difference(by_seed.mean(), mean_interval(by_seed.tolist()))
        return _show_difference(gain, _ACCURACY_DIGITS)
    return with_spread(by_seed, _ACCURACY_DIGITS)


def _describe(plan: Plan) -> str:
    settings = plan.settings
    counts = sorted({settings.changed(base=base).rounds for base in plan.bases})
    rounds = " or ".join(map(str, counts))
    how = {"head": "A head on frozen", "lora": "LoRA on", "full": "Fine-tuning"}[settings.tune]
    return (
        f"{how} {as_text(shared_name(settings.model))} for {rounds} rounds, leaving one site "
        f"out. Seeds: {plan.seeds}. Figures are the mean ± the standard deviation over seeds. "
        "Gaps are the training sites' in the last round."
    )


def _headline(figures: SweepFigures) -> str:
    effect = figures.effect_of_ga(figures.accuracy, figures.plan.bases, against=EQUAL)
    if math.isnan(effect.mean):
        return "**Some runs diverged**, so there is no overall figure. Lower --learning-rate."
    if effect.interval is None:
        answer = "It takes more seeds to tell GA's effect from noise"
    elif effect.is_clear:
        answer = "GA helped" if effect.mean > 0 else "GA did harm"
    else:
        answer = "GA's effect is within noise"
    shown = _show_difference(effect, _ACCURACY_DIGITS + 1)
    return f"**{answer}.** Against equal weights, it changed the held-out accuracy by {shown}."


def _effects(figures: SweepFigures, bases: Sequence[str]) -> dict[str, Difference]:
    return {
        "accuracy, against plain": figures.effect_of_ga(figures.accuracy, bases, PLAIN),
        "accuracy, against equal": figures.effect_of_ga(figures.accuracy, bases, EQUAL),
        "gap spread, against equal": figures.effect_of_ga(figures.gap_spread, bases, EQUAL),
    }


def _groups_of_bases(plan: Plan) -> dict[str, Sequence[str]]:
    together = {"all bases": plan.bases} if len(plan.bases) > 1 else {}
    return {base: [base] for base in plan.bases} | together


def _effect_table(figures: SweepFigures) -> dict[str, dict[str, str]]:
    return {
        name: {
            title: _show_difference(effect, _digits(title))
            for title, effect in _effects(figures, bases).items()
        }
        for name, bases in _groups_of_bases(figures.plan).items()
    }


def _measures(figures: SweepFigures, base: str, weighting: Weighting) -> dict[str, SeedsBySites]:
    """Return a row's figures by seed."""
    accuracy = figures.accuracy(base, weighting)
    return {
        **{f"at {site}": a for site, a in zip(figures.plan.holdouts, accuracy.T, strict=True)},
        "mean": accuracy.mean(axis=1),
        "worst site": accuracy.min(axis=1),
        "gap mean": figures.gap_mean(base, weighting).mean(axis=1),
        "gap spread": figures.gap_spread(base, weighting).mean(axis=1),
    }


def _row(figures: SweepFigures, base: str, weighting: Weighting) -> dict[str, str]:
    return {
        as_text(title): _DIVERGED if np.isnan(values).any() else with_spread(values, _digits(title))
        for title, values in _measures(figures, base, weighting).items()
    }


def _digits(title: str) -> int:
    return _GAP_DIGITS if title.startswith("gap") else _ACCURACY_DIGITS


def _show_difference(difference: Difference, digits: int) -> str:
    if math.isnan(difference.mean):
        return _DIVERGED
    # An end that rounds to zero keeps its sign, which tells whether the interval holds zero.
    mean, *ends = (f"{x:+.{digits}f}" for x in (difference.mean, *(difference.interval or ())))
    return f"{mean} ({ends[0]} to {ends[1]})" if ends else mean


def _summary_rows(figures: SweepFigures) -> Iterator[tuple[object, ...]]:
    plan = figures.plan
    yield "base", "weighting", "measure", "mean", "sd", "low", "high"
    for base in plan.bases:
        for weighting in plan.weightings(base):
            for title, values in _measures(figures, base, weighting).items():
                yield base, weighting.name, title, *mean_and_sd(values), None, None
    for name, bases in _groups_of_bases(plan).items() if "bases" in plan.studies else ():
        for title, effect in _effects(figures, bases).items():
            yield name, plan.ga.name, title, effect.mean, None, *(effect.interval or (None, None))
    for _, rows in _site_tables(figures).values():
        for name, row in rows.items():
            for title, values in row.items():
                if not np.isnan(values).any():
                    yield name, plan.ga.name, title, *mean_and_sd(values.mean(axis=1)), None, None


def _run_rows(cells: Mapping[Key, Cell]) -> Iterator[tuple[object, ...]]:
    columns = ("base", "weighting", "holdout", "seed", "accuracy", "validation_accuracy")
    yield *columns, "adapted_accuracy", "forecast"
    for cell in (cell for key, cell in cells.items() if not key.joins):
        forecast = cell.forecast.mean if cell.forecast else None
        yield *(getattr(cell, column) for column in columns), cell.adapted_accuracy, forecast
