"""Fitting a temperature and an intercept for each class, from counts that add up over sites.

Given that an image is of one of two classes, its chances depend only on the margin between their
logits (Begg and Gray, 1984). So histograms of margins are all that the fit needs, and one message
brings them. Each image's top class is paired with every other. With two classes, this is Platt's
scaling.
"""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from fedsight.core.arrays import Integers, Matrix, Vector
from fedsight.evaluation.figures import ConfidenceBand
from fedsight.evaluation.rule import Calibration

BANDS = 10
MARGIN_BINS = 256
# Bins widen by 13% each. The first counts a class's images, and the last is for a class that the
# model never answers.
_FINEST, _WIDEST = 0.002, 20_000.0
_SPAN = np.arcsinh(_WIDEST / _FINEST)
# What few images cannot show is left to normal priors. The intercepts are a multiple of the log
# shares, which is near 1 unless the head has learnt the shares, plus a little for each class.
_SPREAD_OF_MULTIPLE, _SPREAD_OF_CLASS = 1.0, 0.3
_USUAL_LOG_ODDS, _SPREAD_OF_LOG_SLOPE = 2.0, 2.0


def margin_counts(logits: Matrix, labels: Integers) -> Integers:
    """Return four rows: a true class, another class, the bin of their margin, and the images.

    Bin 0 has all the images of a class, unless the model never answers it.
    """
    classes = np.arange(logits.shape[1])
    own = logits[np.arange(len(labels)), labels]
    known = np.isfinite(own)
    logits, labels, own = logits[known], labels[known], own[known]
    top, true = logits.argmax(axis=1)[:, None], labels[:, None]
    image, other = np.nonzero(((true == top) | (classes == top)) & (classes != true))
    position = np.arcsinh((own[image] - logits[image, other]) / _FINEST) / _SPAN
    bins = np.clip((position + 1) * MARGIN_BINS / 2, 1, MARGIN_BINS - 1).astype(np.int64)
    cells, images = np.unique([labels[image], other, bins], axis=1, return_counts=True)
    sizes = [classes, classes, 0 * classes, np.bincount(labels, minlength=len(classes))]
    return np.hstack([sizes, [*cells, images]])


def class_sizes(counts: Iterable[Integers]) -> Vector:
    """Return the images of each class in some `margin_counts`, and half an image more."""
    true, _, bins, images = np.hstack(list(counts))
    return np.bincount(true, images * (bins == 0)) + 0.5


def fit_calibration(counts: Iterable[Integers]) -> Calibration | None:
    """Return the calibration for the sites' `margin_counts`, or None if they had no images."""
    cells = np.hstack([np.empty((4, 0), np.int64), *counts])
    true, other, bins, images = cells[:, (cells[2] > 0) & (cells[2] < MARGIN_BINS - 1)]
    if not images.any():
        return None
    sizes = class_sizes([cells])
    count, log_shares = len(sizes), np.log(sizes) - np.log(sizes).mean()
    margins = _FINEST * np.sinh(((2 * bins + 1) / MARGIN_BINS - 1) * _SPAN)
    usual = np.quantile(np.abs(margins), 0.5, weights=images, method="inverted_cdf")
    # After n images without a mistake, Laplace's rule expects one in n + 2. Without smoothing,
    # such a validation would send every confidence to 1.
    smoothing = 1 / (sizes.sum() - count / 2 + 2) / (count - 1)

    def unpack(point: Vector) -> tuple[float, Vector]:
        slope = _USUAL_LOG_ODDS / usual * np.exp(_SPREAD_OF_LOG_SLOPE * point[0])
        multiple = 1 + _SPREAD_OF_MULTIPLE * point[1]
        return slope, multiple * log_shares + _SPREAD_OF_CLASS * point[2:]

    def loss_and_gradient(point: Vector) -> tuple[float, Vector]:
        slope, intercepts = unpack(point)
        odds = slope * margins + intercepts[true] - intercepts[other]
        errors = images * (expit(odds) - 1 + smoothing)
        by_class = np.bincount(true, errors, count) - np.bincount(other, errors, count)
        gradient = np.r_[
            _SPREAD_OF_LOG_SLOPE * slope * errors @ margins,
            _SPREAD_OF_MULTIPLE * by_class @ log_shares,
            _SPREAD_OF_CLASS * by_class,
        ]
        loss = images @ (np.logaddexp(0, -odds) + smoothing * odds)
        return loss + point @ point / 2, gradient + point

    start = np.zeros(2 + count)
    best = minimize(loss_and_gradient, start, jac=True, bounds=[(-50, 50)] * len(start))
    slope, intercepts = unpack(best.x)
    return Calibration(
        temperature=1 / slope, intercepts=intercepts.tolist(), shares=(sizes / sizes.sum()).tolist()
    )


def confidence_table(confidence: Vector, right: Vector) -> Matrix:
    """Return (bands, 3) sums over answers: of 1, of their confidence, and of the right ones."""
    band = np.minimum((confidence * BANDS).astype(np.int64), BANDS - 1)
    return np.transpose([np.bincount(band, w, BANDS) for w in (None, confidence, right)])


def confidence_bands(sums: Matrix) -> list[ConfidenceBand]:
    """Return the bands that have images."""
    return [
        ConfidenceBand(
            low=band / BANDS,
            high=(band + 1) / BANDS,
            images=images,
            confidence=confidence / images,
            accuracy=right / images,
        )
        for band, (images, confidence, right) in enumerate(sums)
        if images
    ]
