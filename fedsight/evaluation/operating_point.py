"""Detecting one class at a threshold: the rule, a site's counts under it, and the pooled rates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.special import softmax

from fedsight.arrays import Integers, Mask, Matrix
from fedsight.evaluation import roc
from fedsight.evaluation.figures import Detection, Estimate, Threshold
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.tally import Predictions, Tally, pool_histograms, sample_weights


def confidences_of(logits: Matrix, temperature: float | None = None) -> Matrix:
    """Return (n, C) confidences. In float32 the unlikely classes would all be 0."""
    confidences: Matrix = softmax(logits.astype(np.float64) / (temperature or 1), axis=1)
    return confidences


def decide(confidences: Matrix, threshold: Threshold | None) -> Integers:
    """Return the answer for each row of (n, C) confidences.

    That is the positive class if it reaches its threshold, and else the likeliest other class.
    """
    if threshold:
        confidences = confidences.copy()
        reached = confidences[:, threshold.label] >= threshold.confidence
        confidences[:, threshold.label] = np.where(reached, np.inf, -np.inf)
    labels: Integers = confidences.argmax(axis=1)
    return labels


class ThresholdRequest(BaseModel):
    """Asks a site to score a calibrated model, and then to count at its threshold.

    The second request has the test's pooled histograms, by image and by group, as flat lists.
    """

    positive: int
    temperature: float
    threshold: float | None = None
    test_histograms: list[float] | None = None
    group_histograms: list[float] | None = None


def with_detections(
    tally: Tally, images: Predictions, asked: ThresholdRequest, histograms: list[float] | None
) -> Tally:
    """Return a tally with the counts that the request allows, unless it withholds its classes."""
    if tally.by_class is None:
        return tally
    is_positive = images.labels == asked.positive

    def count(values: Matrix | Mask, part: Mask) -> Counts:
        return Counts.of(values, part.astype(np.int64), 2, images.groups, images.seed)

    if histograms:
        bins = roc.score_bins(images.logits / asked.temperature)[:, asked.positive]
        by_cell = roc.placements(np.reshape(histograms, (2, roc.BINS)))
        tally = replace(tally, placements=count(by_cell[1 * is_positive, bins], is_positive))
    if asked.threshold is not None:
        confidences = confidences_of(images.logits, asked.temperature)
        is_found = decide(confidences, Threshold(asked.positive, asked.threshold)) == asked.positive
        right = is_found == is_positive
        tally = replace(tally, by_truth=count(right, is_positive), by_answer=count(right, is_found))
    return tally


def pool_detections(tallies: Sequence[Tally], positive: int) -> Detection | None:
    """Return the rates on the images of some tallies, which must all have their classes."""
    if not tallies:
        return None
    weights, histograms = sample_weights(tallies), pool_histograms(tallies, positive)

    def pooled(name: str) -> Counts | None:
        counts = [getattr(tally, name) for tally in tallies]
        return Counts.pool(counts, weights) if all(counts) else None

    estimates: dict[str, Estimate] = {}
    for counts, names in (
        (pooled("by_truth"), ("specificity", "sensitivity")),
        (pooled("by_answer"), ("npv", "ppv")),
    ):
        for part, name in enumerate(names):
            if counts and counts.images[0, part]:
                estimates[name] = counts.share(part)
    negatives, positives = histograms.sum(axis=1).round().astype(int).tolist()
    rates: dict[str, Any] = {}
    if negatives and positives:
        rates["auroc"] = float(roc.auroc(histograms)[0])
        if placements := pooled("placements"):
            estimates["auroc"] = placements.auroc(rates["auroc"])
    for name, estimate in estimates.items():
        rates |= {name: estimate.value, f"{name}_interval": (estimate.low, estimate.high)}
    return Detection(positives=positives, negatives=negatives, **rates)
