"""Whether a site's reply makes sense. Each check raises if it does not.

These catch accidents, such as a broken installation. They are no defence against a site that
poisons the model on purpose.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedsight.algorithms.discriminant import SiteSums
from fedsight.config import Settings, protocol
from fedsight.config.protocol import (
    CandidateReport,
    Introduction,
    TrainReport,
    TrainRequest,
    ValidationReport,
)
from fedsight.config.registry import BASES
from fedsight.evaluation.assessment import check_scores
from fedsight.evaluation.review import Review, SiteReview
from fedsight.evaluation.site_scores import SiteScores
from fedsight.evaluation.task import Task

# No round of SGD that is still learning multiplies a model's largest weight by this much.
_LARGEST_GROWTH = 1e4
# Sites compute in float32 at most, so a larger loss comes of an overflow.
_LARGEST_LOSS = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class ReplyValidator:
    """Checks replies against a run's settings, its number of classes and its head's width."""

    settings: Settings
    num_classes: int
    width: int = 0

    @classmethod
    def of(cls, settings: Settings, model: ArrayRecord) -> Self:
        """Return the validator of a `ga` or `plain` run, from the shape of its head."""
        return cls(settings, *model["head.weight"].shape)

    def check_update(
        self, site: Introduction, content: RecordDict, model: ArrayRecord, asked: TrainRequest
    ) -> None:
        """Check the reply to a train message that held `model`."""
        records, has_gap = {protocol.ARRAYS, protocol.METRICS, protocol.SITE}, asked.measure_gap
        if self.settings.secure_aggregation:
            records.remove(protocol.ARRAYS)
        elif asked.send_sums:
            records.add(protocol.SUMS)
            self.check_sums(site, content)
        _require(content.keys() == records, f"its records are {', '.join(content)}")
        trained = content.array_records.get(protocol.ARRAYS, model)
        _require(
            trained.keys() == model.keys() and all(_fits(trained[n], model[n]) for n in model),
            "its tensors are not the model's",
        )

        metrics = content.metric_records[protocol.METRICS]
        report = TrainReport.unpack(metrics)
        self._check_validation(site, report)
        counts = report.class_counts
        _require(
            metrics.keys() == report.pack().keys()
            and (report.loss_before is not None) == (report.loss_after is not None) == has_gap
            and (report.gap_error is not None) == (has_gap and self.settings.step_damping)
            and (counts is not None) == BASES[self.settings.base].shares_class_counts,
            "its metrics are not the run's",
        )
        _require(
            report.num_examples == site.train_images
            and report.local_steps > 0
            and (counts is None or self._adds_up(counts, report.num_examples)),
            "its counts are not those of its training images",
        )

    def check_sums(
        self, site: Introduction, content: RecordDict, with_covariance: bool = True
    ) -> None:
        """Check that a site's sums are of its training images, in the head's inputs."""
        sums = SiteSums(protocol.from_record(content.array_records[protocol.SUMS]))
        shapes = {"counts": (self.num_classes,), "sums": (self.num_classes, self.width)}
        if with_covariance:
            shapes["covariance"] = (self.width * (self.width + 1) // 2,)
        _require(
            {name: array.shape for name, array in sums.arrays.items()} == shapes
            and self._adds_up(sums.counts.tolist(), site.train_images or 0),
            "its sums are not those of its training images",
        )
        _require(all(np.isfinite(a).all() for a in sums.arrays.values()), "its sums hold NaN")

    def check_review(self, _: Introduction, content: RecordDict) -> None:
        """Check that figures can be made from a site's review."""
        _require(all(map(protocol.is_finite, content.array_records.values())), "it holds NaN")
        arrays = protocol.from_record(content.array_records[protocol.REVIEW])
        Review.of({"": SiteReview.from_arrays(arrays)})

    def check_candidates(
        self, site: Introduction, content: RecordDict, names: Collection[str]
    ) -> None:
        """Check the reply to the evaluation that ends a run of `ga` or `plain`."""
        for name in names:
            report = CandidateReport.unpack(content[name])
            self._check_validation(site, report)
            _require(
                0 <= report.test_correct <= report.test_images == site.test_images,
                "its counts are not those of its test images",
            )
        self.check_scores(site, content)

    def check_scores(self, _: Introduction, content: RecordDict) -> None:
        """Check that figures can be made from each record of scores."""
        for record in protocol.without_own(content).array_records.values():
            arrays = protocol.from_record(record)
            _require(not any(np.isnan(a).any() for a in arrays.values()), "its scores hold NaN")
            classes = tuple(map(str, range(self.num_classes)))
            task = Task(classes, self.settings.positive and classes[0])
            check_scores(task, SiteScores.from_arrays(arrays))

    def _check_validation(self, site: Introduction, report: ValidationReport) -> None:
        images, correct = report.validation_images, report.validation_correct
        by_class = (report.validation_images_by_class, report.validation_correct_by_class)
        if self.settings.select_by == "balanced-accuracy":
            fits = all(map(self._adds_up, by_class, (images, correct)))
        else:
            fits = by_class == (None, None)
        _require(
            fits and 0 <= correct <= images == site.validation_images,
            "its counts are not those of its validation images",
        )
        _require(not report.validation_loss < 0, "its loss is negative")

    def _adds_up(self, counts: list[int] | None, total: int) -> bool:
        if counts is None or len(counts) != self.num_classes:
            return False
        return min(counts) >= 0 and sum(counts) == total


def weight_limit(model: ArrayRecord, parameter_names: Collection[str]) -> float:
    """Return the size beyond which a weight that was trained from this model has diverged."""
    return _LARGEST_GROWTH * (1 + max(_largest(model, name) for name in parameter_names))


def has_diverged(
    report: TrainReport, trained: ArrayRecord, parameter_names: Collection[str], limit: float
) -> bool:
    """Tell whether a loss or a tensor is not finite, or a weight is beyond the limit."""
    losses = [
        report.validation_loss,
        report.train_loss,
        report.loss_before,
        report.loss_after,
        report.gap_error,
    ]
    return not all(abs(loss or 0) <= _LARGEST_LOSS for loss in losses) or not all(
        _largest(trained, name) < (limit if name in parameter_names else math.inf)
        for name in trained
    )


def _largest(model: ArrayRecord, name: str) -> float:
    return float(np.abs(model[name].numpy()).max(initial=0))


def _fits(array: Array, original: Array) -> bool:
    """Tell whether an array decodes to the original's type and shape, and is labelled so."""
    try:
        values = array.numpy()
    except (EOFError, TypeError, ValueError):
        return False
    expected = (original.dtype, tuple(original.shape))
    return (str(values.dtype), values.shape) == (array.dtype, tuple(array.shape)) == expected


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
