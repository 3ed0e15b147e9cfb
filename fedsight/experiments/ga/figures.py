"""The numbers of a sweep's tables. A run that diverged makes those that need it NaN."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsight.experiments.ga.cell import Cell
from fedsight.experiments.ga.plan import Key, Plan, Weighting
from fedsight.experiments.statistics import mean_interval

Values = NDArray[np.float64]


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
class Figures:
    """Each method returns an array by seed and held-out site."""

    plan: Plan
    cells: Mapping[Key, Cell]

    def accuracy(self, base: str, weighting: Weighting) -> Values:
        """Return the accuracy at the held-out site."""
        return self._gather(base, weighting, lambda cell: cell.accuracy)

    def gap_mean(self, base: str, weighting: Weighting) -> Values:
        """Return the mean over the training sites of their last gaps."""
        return self._gather(base, weighting, lambda cell: float(np.mean(cell.last_gaps)))

    def gap_spread(self, base: str, weighting: Weighting) -> Values:
        """Return the standard deviation over the training sites of their last gaps."""
        return self._gather(base, weighting, lambda cell: float(np.std(cell.last_gaps)))

    def at_a_new_site(self, base: str) -> dict[str, Values]:
        """Return GA's accuracy at the held-out site, and how well each figure foretold it."""

        def gather(measure: Callable[[Cell], float | None]) -> Values:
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

    def at_the_members(self, base: str, joins: bool = False) -> dict[str, Values]:
        """Return the mean over the training sites or, if it `joins`, the small site's figures."""

        def gather(name: str) -> Values:
            def measure(cell: Cell) -> float | None:
                sites = [m for site, m in cell.members.items() if not joins or site == cell.holdout]
                return float(np.mean([getattr(site, name) for site in sites])) if sites else None

            return self._gather(base, self.plan.ga, measure, joins)

        alone, own = gather("alone_accuracy"), gather("own_accuracy")
        shared = gather("shared_accuracy")
        return {"alone": alone, "shared model": shared, "own model": own, "gain": own - alone}

    def effect_of_ga(
        self, measure: Callable[[str, Weighting], Values], bases: Sequence[str], against: Weighting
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
    ) -> Values:
        by_seed = [
            [self.cells[Key(base, weighting, site, seed, joins)] for site in self.plan.holdouts]
            for seed in range(self.plan.seeds)
        ]
        values = [[measure(cell) if cell.rounds else None for cell in row] for row in by_seed]
        return np.array(values, dtype=np.float64)
