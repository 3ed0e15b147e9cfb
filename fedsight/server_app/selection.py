"""Choosing the model to keep, by the validation of each round. Nothing here sees a test score.

The model that round r makes is validated by the train replies of round r + 1, and the last model
by the one evaluation that ends the run.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from flwr.app import ArrayRecord

from fedsight.config import Settings, protocol
from fedsight.config.protocol import ValidationReport
from fedsight.core.arrays import Arrays
from fedsight.core.errors import DivergenceError, RunError
from fedsight.runs.formats import RoundRecord, TrainedRound


@dataclass(frozen=True)
class Validation:
    """A model's scores on the training sites' validation images, taken together."""

    accuracy: float
    loss: float
    balanced_accuracy: float | None = None
    by_site: Mapping[str, ValidationReport] = field(default_factory=dict, compare=False)

    @classmethod
    def pool(cls, reports: Mapping[str, ValidationReport]) -> Self:
        """Pool the sites' reports. Where the loss is not a number, all answers count as wrong."""
        by_site = {site: report for site, report in reports.items() if report.validation_images}
        finite = [report for report in by_site.values() if math.isfinite(report.validation_loss)]
        if not finite:
            return cls(0, math.inf, by_site=by_site)
        total_loss = sum(report.validation_loss * report.validation_images for report in finite)
        return cls(
            sum(report.validation_correct for report in finite) / _images(by_site.values()),
            total_loss / _images(finite),
            _balanced_accuracy(by_site.values(), finite),
            by_site,
        )

    def at(self, sites: Collection[str]) -> Self:
        """Return the scores at some of the sites."""
        return self.pool({site: r for site, r in self.by_site.items() if site in sites})

    @property
    def rank(self) -> tuple[float, float]:
        """Balanced accuracy if the run measures it, or else accuracy; on a tie, the lower loss."""
        score = self.accuracy if self.balanced_accuracy is None else self.balanced_accuracy
        return score, -self.loss


@dataclass(frozen=True)
class Candidate:
    """The model that a round made, or the mean of several that ended with that round."""

    round: int
    arrays: ArrayRecord
    validation: Validation


def better(best: Candidate | None, challenger: Candidate) -> Candidate:
    """Return the one that ranks higher at the sites that scored both, or else the later one.

    Otherwise a round would win merely because a hard site had missed it.
    """
    if best is None:
        return challenger
    both = best.validation.by_site.keys() & challenger.validation.by_site.keys()
    if not both:
        return challenger
    return max(best, challenger, key=lambda candidate: candidate.validation.at(both).rank)


@dataclass(frozen=True)
class Round:
    """A finished round, and the model that it made."""

    figures: TrainedRound
    arrays: ArrayRecord

    @property
    def number(self) -> int:
        """Counted from 1."""
        return self.figures.round


class History:
    """The records of a run's rounds, and the models that may be kept.

    `on_record` gets each round's record once its model has been validated.
    """

    def __init__(
        self, settings: Settings, on_record: Callable[[RoundRecord], None] | None = None
    ) -> None:
        self.records: list[RoundRecord] = []
        self.best: Candidate | None = None
        self.latest: Round
        self.model_sum: Arrays = {}
        self._settings = settings
        self._on_record = on_record

    def add(self, finished: Round, incoming: Validation) -> None:
        """Take in a round, and the validation that it brought for the one before."""
        if finished.number > 1:
            self.validate_latest(incoming)
        self.latest = finished
        averaged = self._settings.average_rounds
        if averaged > 1 and finished.number > self._settings.rounds - averaged:
            for name, array in finished.arrays.items():
                total = self.model_sum.get(name, 0) + array.numpy().astype(np.float64)
                self.model_sum[name] = np.asarray(total)

    def validate_latest(self, validation: Validation) -> Candidate:
        """Record the latest round, and return the best model so far."""
        self.add_record(
            RoundRecord(
                **dict(self.latest.figures),
                validation_loss=validation.loss,
                validation_accuracy=validation.accuracy,
                validation_balanced_accuracy=validation.balanced_accuracy,
            )
        )
        self.best = better(self.best, Candidate(self.latest.number, self.latest.arrays, validation))
        return self.best

    def add_record(self, record: RoundRecord) -> None:
        """Add a record, and pass it on."""
        self.records.append(record)
        if self._on_record:
            self._on_record(record)

    def mean_model(self) -> ArrayRecord | None:
        """Return the mean of the last rounds' models, if the run asks for it."""
        if not self.model_sum:
            return None
        mean = {
            name: total / self._settings.average_rounds for name, total in self.model_sum.items()
        }
        return protocol.restore_dtypes(protocol.to_record(mean), self.latest.arrays)


def pool_finite(reports: Mapping[str, ValidationReport], number: int) -> Validation:
    """Pool the validation of a round's model, which must have a finite loss somewhere."""
    pooled = Validation.pool(reports)
    if not pooled.by_site:
        raise RunError(
            f"No site that has validation images scored the model of round {number}. "
            "Once one is back, --resume goes on with the run in --out."
        )
    if not math.isfinite(pooled.loss):
        raise DivergenceError(f"The model of round {number} has a finite loss at no site")
    return pooled


def _images(reports: Collection[ValidationReport]) -> int:
    return sum(report.validation_images for report in reports)


def _balanced_accuracy(
    reports: Collection[ValidationReport], finite: Collection[ValidationReport]
) -> float | None:
    """Return the mean sensitivity of the classes that have a validation image."""
    if any(report.validation_images_by_class is None for report in reports):
        return None
    images = np.array([report.validation_images_by_class for report in reports]).sum(axis=0)
    correct = np.array([report.validation_correct_by_class for report in finite]).sum(axis=0)
    return float(np.mean(correct[images > 0] / images[images > 0]))
