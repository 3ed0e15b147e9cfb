"""What the cautions and the report may know of a run, which is nothing of its private folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedsight.core.arrays import Matrix
from fedsight.core.wording import quoted
from fedsight.evaluation.figures import Baseline, ClassFigures, Figures, Forecast
from fedsight.runs import migrations, reading
from fedsight.runs.formats import RoundRecord, RunResult, SiteResult


@dataclass(frozen=True)
class Run:
    """A finished run. It has no `figures` if nobody tested its model, or if it is a site's copy."""

    result: RunResult
    settings: dict[str, Any]
    figures: Figures | None = None
    rounds: tuple[RoundRecord, ...] = ()
    geometry: Matrix | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run folder."""
        result, settings = reading.read_result(folder), reading.read_settings_file(folder).settings
        if result.copy_for:
            return cls(result, settings)
        figures = None if result.accuracy is None else reading.read_evaluation(folder, result)
        if result.made_by:
            return cls(result, settings, figures)
        if result.one_shot:
            return cls(result, settings, figures, geometry=reading.read_geometry(folder)[1])
        return cls(result, settings, figures, rounds=tuple(reading.read_rounds(folder)))

    @property
    def where(self) -> str:
        """Where the test was, in words that can follow a verb."""
        if self.result.made_by:
            return "on these images"
        return f"at {quoted(self.result.holdout)}" if self.result.holdout else "on the test images"

    @property
    def has_threshold(self) -> bool:
        """Whether the model answers by a threshold."""
        point = self.result.operating_point
        return point is not None and point.threshold is not None

    @property
    def figures_ignore_threshold(self) -> bool:
        """Whether the figures outside `operating_point` are of other answers than the model's."""
        return self.has_threshold and migrations.figures_ignore_threshold(self.result)

    @property
    def baseline(self) -> Baseline | None:
        """Always answering the test's commonest class, if the test has others too."""
        found = self.result.baseline
        if not found and self.figures and self.figures.by_class:
            found = self.figures.by_class.baseline(self.result.classes)
        return found if found and found.accuracy < 1 else None

    @property
    def fitting_forecast(self) -> Forecast | None:
        """The forecast, if it is about a real new site. A tuned encoder can far exceed it."""
        forecast, is_tuned = self.result.forecast, self.settings.get("tune") in ("lora", "full")
        return forecast if forecast and not (forecast.dealt or is_tuned) else None

    @property
    def leading_forecast(self) -> Forecast | None:
        """The forecast, if it is the best evidence of how the model does at a new site."""
        result = self.result
        if result.holdout or result.made_by or self.has_threshold or result.findings:
            return None
        return self.fitting_forecast

    @property
    def members(self) -> dict[str, SiteResult]:
        """The sites that compared their own model with staying alone."""
        return {name: site for name, site in self.result.per_site.items() if site.gain}

    @property
    def classes_weakest_first(self) -> list[tuple[str, ClassFigures]]:
        """Each class with its figures, and last those that have no test images.

        A class counts by the top of its interval, so that one missed image does not come first.
        """
        if not (self.figures and self.figures.by_class):
            return []
        return sorted(
            zip(self.result.classes, self.figures.by_class.classes, strict=True),
            key=lambda row: row[1].sensitivity.high if row[1].sensitivity else 2,
        )
