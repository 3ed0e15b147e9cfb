"""Whether a site's reply makes sense. Each check raises if it does not.

These catch accidents, such as a broken installation. They are no defence against a site that
poisons the model on purpose.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedsight.algorithms.colours import COLOURS, COLOURS_SHAPE
from fedsight.config import protocol
from fedsight.config.protocol import (
    CandidateReport,
    Introduction,
    TrainReport,
    TrainRequest,
    ValidationReport,
)
from fedsight.core.arrays import Vector
from fedsight.evaluation import assessment
from fedsight.evaluation.review import Review, SiteReview
from fedsight.evaluation.site_scores import SiteScores
from fedsight.evaluation.task import Task
from fedsight.server_app.recipe import Recipe

# No round of SGD that is still learning multiplies a model's largest weight by this much.
_LARGEST_GROWTH = 1e4
# Sites compute in float32 at most, so a larger loss comes of an overflow.
_LARGEST_LOSS = float(np.finfo(np.float32).max)


def check_update(
    site: Introduction, reply: RecordDict, request: RecordDict, recipe: Recipe, masked: bool
) -> None:
    """Check the reply to a train message."""
    model = request.array_records[protocol.ARRAYS]
    asked, shape = TrainRequest.unpack(request[protocol.CONFIG]), model["head.weight"].shape
    records = {protocol.METRICS, protocol.SITE}
    if not masked:
        records |= {protocol.ARRAYS, protocol.SUMS} if asked.send_sums else {protocol.ARRAYS}
    if asked.send_sums:
        check_sums(site, reply, shape, masked)
    _require(reply.keys() == records, f"its records are {', '.join(reply)}")
    if (trained := reply.array_records.get(protocol.ARRAYS)) is not None:
        _require(
            trained.keys() == model.keys() and all(_fits(trained[n], model[n]) for n in model),
            "its tensors are not the model's",
        )

    metrics = reply.metric_records[protocol.METRICS]
    report = TrainReport.unpack(metrics)
    if recipe.base.refits_head:
        few = min(site.validation_images or 0, protocol.MOST_ROUND_VALIDATION)
        site = site.model_copy(update={"validation_images": few})
    _check_validation(site, report, shape[0], recipe.by_class)
    counts, has_gap = report.class_counts, asked.measure_gap
    _require(
        metrics.keys() == report.pack().keys()
        and (report.loss_before is not None) == (report.loss_after is not None) == has_gap
        and (report.gap_error is not None) == (has_gap and recipe.step_damping)
        and (counts is not None) == recipe.base.shares_class_counts,
        "its metrics are not the run's",
    )
    _require(
        report.num_examples == site.train_images
        and report.local_steps > 0
        and (counts is None or _adds_up(counts, shape[0], report.num_examples)),
        "its counts are not those of its training images",
    )


def check_sums(
    site: Introduction,
    reply: RecordDict,
    shape: Sequence[int],
    masked: bool,
    with_covariance: bool = True,
    with_views: bool = False,
) -> None:
    """Check that any sums are of the site's training images, for a head of the `shape` (C, d)."""
    if masked:
        return
    sums, (classes, width) = protocol.from_record(reply.array_records[protocol.SUMS]), shape
    shapes = {"counts": (classes,), "sums": (classes, width), COLOURS: COLOURS_SHAPE}
    if with_views:
        shapes["view_sums"] = (classes, width)
    if with_covariance:
        shapes["covariance"] = (width * (width + 1) // 2,)
    _require(
        {name: array.shape for name, array in sums.items()} == shapes
        and _are_training_counts(site, sums["counts"]),
        "its sums are not those of its training images",
    )
    _require(all(np.isfinite(array).all() for array in sums.values()), "its sums hold NaN")


def check_review(_: Introduction, reply: RecordDict) -> None:
    """Check that figures can be made from a site's review."""
    _require(all(map(protocol.is_finite, reply.array_records.values())), "it holds NaN")
    arrays = protocol.from_record(reply.array_records[protocol.REVIEW])
    Review.of({"": SiteReview.from_arrays(arrays)})


def check_candidates(
    site: Introduction, reply: RecordDict, task: Task, names: Collection[str], by_class: bool
) -> None:
    """Check the reply to the evaluation that ends the rounds."""
    for name in names:
        report = CandidateReport.unpack(reply[name])
        _check_validation(site, report, len(task.classes), by_class)
        _require(
            0 <= report.test_correct <= report.test_images == site.test_images,
            "its counts are not those of its test images",
        )
    check_scores(site, reply, task)


def check_scores(site: Introduction, reply: RecordDict, task: Task) -> None:
    """Check that figures can be made from each record of scores, and from any review."""
    for name, record in protocol.without_own(reply).array_records.items():
        if name == protocol.REVIEW:
            check_review(site, RecordDict({name: record}))
        else:
            arrays = protocol.from_record(record)
            _require(not any(np.isnan(a).any() for a in arrays.values()), "its scores hold NaN")
            assessment.check_scores(task, SiteScores.from_arrays(arrays))


def _check_validation(
    site: Introduction, report: ValidationReport, classes: int, by_class: bool
) -> None:
    images, correct = report.validation_images, report.validation_correct
    parts = report.validation_images_by_class, report.validation_correct_by_class
    if by_class:
        fits = _adds_up(parts[0], classes, images) and _adds_up(parts[1], classes, correct)
    else:
        fits = parts == (None, None)
    _require(
        fits and 0 <= correct <= images == site.validation_images,
        "its counts are not those of its validation images",
    )
    _require(not report.validation_loss < 0, "its loss is negative")


def _are_training_counts(site: Introduction, counts: Vector) -> bool:
    images = site.train_images or 0
    if not site.has_findings:
        return _adds_up(counts.tolist(), len(counts), images)
    # Each image is known to have or to lack at least one finding.
    return bool(counts.min() >= 0 and counts.reshape(-1, 2).sum(1).max() <= images <= counts.sum())


def _adds_up(counts: list[int] | None, classes: int, total: float) -> bool:
    if counts is None or len(counts) != classes:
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
