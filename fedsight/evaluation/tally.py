"""What a site sends of its test: counts and sums, and never a row for an image."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from fedsight.arrays import Integers, Matrix, Vector
from fedsight.evaluation.calibration import confidence_table
from fedsight.evaluation.resampling import Counts

BINS = 512
# Bins widen by 5% each, so that they serve a timid model and a very sure one alike.
_FINEST, _WIDEST = 0.01, 2000.0


def histogram_cells(scores: Matrix, labels: Integers) -> Integers:
    """Return where each of (n, C) logits falls in a flat (C, 2, BINS) histogram.

    The middle axis tells the images of other classes from those of the class itself.
    """
    classes = np.arange(scores.shape[1])
    # Shifted so that a model which prefers no class is at 0, where the bins are finest.
    margins = _log_odds(scores.astype(np.float64)) + np.log(max(len(classes) - 1, 1))
    position = np.arcsinh(margins / _FINEST) / np.arcsinh(_WIDEST / _FINEST)
    bins = np.clip((position + 1) * BINS / 2, 0, BINS - 1).astype(np.int64)
    cells: Integers = (2 * classes + (labels[:, None] == classes)) * BINS + bins
    return cells


def auroc(histograms: Matrix) -> Vector:
    """Return the chance that a class's image outranks another's, or NaN where either is lacking."""
    others, own = histograms.reshape(-1, 2, BINS).swapaxes(0, 1)
    wins = np.vecdot(own, others.cumsum(axis=1) - others / 2)
    pairs = own.sum(axis=1) * others.sum(axis=1)
    areas: Vector = wins / np.where(pairs > 0, pairs, np.nan)
    return areas


def _log_odds(scores: Matrix) -> Matrix:
    """Return log(p / (1 − p)), which keeps the order of probabilities that round to 1."""
    log_p = log_softmax(scores, axis=1)
    is_top = np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    rest = np.where(is_top, -np.inf, log_p)
    log_q = np.where(is_top, logsumexp(rest, axis=1, keepdims=True), np.log1p(-np.exp(rest)))
    odds: Matrix = log_p - log_q
    return odds


@dataclass(frozen=True)
class Tally:
    """One model's answers on one site's test images.

    Attributes
    ----------
    sample : (16,)
        Equal at sites that hold the same test images, which also draw the same replicates.
    overall, alone
        The right answers of the model and, in FedQ, of the site's own class means.
    confidence
        See `confidence_table`.
    by_class, confusion, histograms
        The last two are sparse: a row of flat positions, and a row of counts. A site that
        withholds its small classes sends none of the three.
    """

    sample: Integers
    confidence: Matrix
    overall: Counts
    alone: Counts | None = None
    by_class: Counts | None = None
    confusion: Integers | None = None
    histograms: Integers | None = None


def tally(
    scores: Matrix,
    labels: Integers,
    groups: Integers,
    seed: int,
    *,
    scores_alone: Matrix | None = None,
    by_class: bool = True,
) -> Tally:
    """Count (n, C) logits against their labels.

    `seed` must follow from the test images, and stay at the site: whoever knew the replicates'
    draws could solve their sums for each image's answer.
    """
    num_classes, predicted = scores.shape[1], scores.argmax(axis=1)
    detail: dict[str, Any] = {}
    if by_class:
        detail["by_class"] = Counts.of(predicted == labels, labels, num_classes, groups, seed)
        detail["confusion"] = _sparse(labels * num_classes + predicted)
        detail["histograms"] = _sparse(histogram_cells(scores, labels))
    return Tally(
        sample=np.array(list(hashlib.sha256(str(seed).encode()).digest()[:16])),
        confidence=confidence_table(scores, labels),
        overall=Counts.overall(scores, labels, groups, seed),
        alone=None if scores_alone is None else Counts.overall(scores_alone, labels, groups, seed),
        **detail,
    )


def _sparse(cells: Integers) -> Integers:
    return np.array(np.unique(cells, return_counts=True))
