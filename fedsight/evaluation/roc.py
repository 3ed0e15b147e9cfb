"""The ROC curve, its area and its thresholds, from histograms of scores that add up over sites.

A class's `histograms` have shape (2, BINS): a row for the images of the other classes, and a row
for its own. The bins divide the log odds of that class.
"""

import math

import numpy as np
from scipy.special import expit, log_softmax, logsumexp

from fedsight.core.arrays import Integers, Matrix, Vector
from fedsight.evaluation.figures import fewest_images_for

BINS = 2048
# Bins widen by 1.2% each, so that they serve small and large logits alike.
_FINEST, _WIDEST = 0.01, 2000.0
_SPAN = np.arcsinh(_WIDEST / _FINEST)


def score_bins(scores: Matrix) -> Integers:
    """Return the bin of each of (n, C) logits."""
    margins = log_odds(scores.astype(np.float64)) - _odds_of_guessing(scores.shape[1])
    position = np.arcsinh(margins / _FINEST) / _SPAN
    bins: Integers = np.clip((position + 1) * BINS / 2, 0, BINS - 1).astype(np.int64)
    return bins


def _edges(num_classes: int) -> Vector:
    """Return the confidence at which each bin begins, and then 1."""
    margins = _FINEST * np.sinh((2 * np.arange(BINS) / BINS - 1) * _SPAN)
    return np.append(expit(margins + _odds_of_guessing(num_classes)), 1)


def _odds_of_guessing(num_classes: int) -> float:
    """Return the log odds under a model that prefers no class, where the bins are finest."""
    return -math.log(max(num_classes - 1, 1))


def log_odds(scores: Matrix) -> Matrix:
    """Return log(p / (1 − p)), which keeps the order of probabilities that round to 1."""
    log_p = log_softmax(scores, axis=1)
    is_top = np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    rest = np.where(is_top, -np.inf, log_p)
    log_q = np.where(is_top, logsumexp(rest, axis=1, keepdims=True), np.log1p(-np.exp(rest)))
    odds: Matrix = log_p - log_q
    return odds


def auroc(histograms: Matrix) -> Vector:
    """Return the chance that a class's image outranks another's, or NaN where either is lacking.

    The histograms may be those of several classes, with shape (C, 2, BINS).
    """
    others, own = histograms.reshape(-1, 2, BINS).swapaxes(0, 1)
    wins = np.vecdot(own, others.cumsum(axis=1) - others / 2)
    pairs = own.sum(axis=1) * others.sum(axis=1)
    areas: Vector = wins / np.where(pairs > 0, pairs, np.nan)
    return areas


def placements(histograms: Matrix) -> Matrix:
    """Return, for an image in each cell, the share of the other kind that it is ranked rightly to.

    Over either kind of image these average to the AUROC (DeLong and others, 1988).
    """
    shares = histograms / histograms.sum(axis=1, keepdims=True).clip(min=1e-12)
    others_below, own_below = shares.cumsum(axis=1) - shares / 2
    return np.array([1 - own_below, others_below])


def exact_placements(others: Vector, own: Vector) -> tuple[Vector, Vector]:
    """Return the `placements` of each image of both kinds, from their scores and without bins."""

    def share_below(scores: Vector, rivals: Vector) -> Vector:
        rivals = np.sort(rivals)
        ranks = rivals.searchsorted(scores, "left") + rivals.searchsorted(scores, "right")
        return ranks / (2 * len(rivals))

    return 1 - share_below(others, own), share_below(own, others)


def average_precision(histograms: Matrix) -> float:
    """Return the mean, over a class's images, of the precision at a threshold just below each."""
    from_the_top = histograms[:, ::-1]
    false, true = from_the_top[:, from_the_top.any(axis=0)].cumsum(axis=1)
    return float(np.average(true / (true + false), weights=np.diff(true, prepend=0)))


def curve(histograms: Matrix) -> list[tuple[float, float]]:
    """Return the numbers of false and of true positives as the threshold falls, bin by bin."""
    from_the_top = histograms[:, ::-1]
    counts = from_the_top.cumsum(axis=1)[:, from_the_top.any(axis=0)].round(6)
    return list(zip(*counts.tolist(), strict=True))


def threshold_for_specificity(histograms: Matrix, share: float, num_classes: int) -> float | None:
    """Return the confidence below which this share of the other classes' images lies."""
    bins = _bins_holding(share, histograms[0])
    return None if bins is None else float(_edges(num_classes)[bins])


def threshold_for_sensitivity(histograms: Matrix, share: float, num_classes: int) -> float | None:
    """Return the confidence that this share of the class's own images reaches."""
    bins = _bins_holding(share, histograms[1, ::-1])
    return None if bins is None else float(_edges(num_classes)[BINS - bins])


def _bins_holding(share: float, counts: Vector) -> int | None:
    """Return how many bins hold ⌈share · (n + 1)⌉ of n images, unless n is too small for that.

    A new image is as likely to have any of the n + 1 ranks, so on average it meets the share too.
    """
    if counts.sum() < fewest_images_for(share):
        return None
    needed = math.ceil(round(share * (counts.sum() + 1), 9))
    return int(np.searchsorted(counts.cumsum(), needed)) + 1
