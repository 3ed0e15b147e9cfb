"""What the report may know of a run. Nothing in it comes from private/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedsight.artifacts import layout, reading
from fedsight.artifacts.formats import RoundRecord, RunResult
from fedsight.errors import InputError
from fedsight.evaluation.figures import ClassFigures, Figures
from fedsight.quotient.linalg import Matrix


@dataclass(frozen=True)
class Run:
    """A finished run. It has no `figures` if no site tested its model."""

    result: RunResult
    settings: dict[str, Any]
    figures: Figures | None = None
    rounds: tuple[RoundRecord, ...] = ()
    geometry: Matrix | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run folder."""
        result, settings = reading.read_result(folder), reading.read_stored_settings(folder)
        if result.copy_for:
            raise InputError(
                f"{folder} is a site's copy, which lacks the other sites' figures. "
                f"Ask the server's operator for {layout.REPORT}."
            )
        figures = None if result.accuracy is None else reading.read_evaluation(folder, result)
        if result.method == "fedq":
            return cls(result, settings, figures, geometry=reading.read_geometry(folder)[1])
        return cls(result, settings, figures, rounds=tuple(reading.read_rounds(folder)))

    @property
    def classes_weakest_first(self) -> list[tuple[str, ClassFigures]]:
        """Each class with its figures, and last those that have no test images."""
        if not (self.figures and self.figures.by_class):
            return []
        return sorted(
            zip(self.result.classes, self.figures.by_class.classes, strict=True),
            key=lambda row: row[1].sensitivity.value if row[1].sensitivity else 2,
        )
