"""Temperature scaling (Guo, Pleiss, Sun and Weinberger, 2017) from sums that add up over sites.

A site cannot know the temperature while it scores, so it measures at each one of a fixed grid.
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import log_softmax, softmax

from fedsight.arrays import Integers, Matrix
from fedsight.evaluation.figures import ConfidenceBand

TEMPERATURES = 2.0 ** (np.arange(-28, 41) / 4)
BANDS = 10


def loss_curve(scores: Matrix, labels: Integers) -> Matrix:
    """Return the sums that `fit_temperature` needs, from (n, C) logits.

    Each temperature has a row: the number of images, their loss, and their loss had the label been
    another class at random. Classes that the model never predicts are left out with their images.
    """
    usable = np.isfinite(scores[np.arange(len(labels)), labels])
    possible = np.isfinite(scores[usable]).all(axis=0)
    curve = np.zeros((len(TEMPERATURES), 3))
    if usable.any() and possible.sum() > 1:
        logits = scores[usable][:, possible].astype(np.float64)
        own = np.arange(len(logits)), (possible.cumsum() - 1)[labels[usable]]
        for row, temperature in zip(curve, TEMPERATURES, strict=True):
            losses = -log_softmax(logits / temperature, axis=1)
            loss = losses[own].sum()
            row[:] = len(logits), loss, (losses.sum() - loss) / (possible.sum() - 1)
    return curve


def fit_temperature(curves: Iterable[Matrix]) -> float | None:
    """Return the temperature with the least loss over the sites, or None if they had no images."""
    images, loss, loss_if_wrong = sum(curves, np.zeros((len(TEMPERATURES), 3))).T
    if not images.any():
        return None
    # After n images without a mistake, Laplace's rule expects one in n + 2. Without smoothing,
    # such a validation would send the temperature to 0 and every confidence to 1.
    smoothing = 1 / (images + 2)
    return float(TEMPERATURES[np.argmin((1 - smoothing) * loss + smoothing * loss_if_wrong)])


def confidence_table(scores: Matrix, labels: Integers) -> Matrix:
    """Return (temperatures, bands, 3) sums: images, their confidence, and their right answers."""
    right = scores.argmax(axis=1) == labels
    table = np.zeros((len(TEMPERATURES), BANDS, 3), dtype=np.float32)
    for rows, temperature in zip(table, TEMPERATURES, strict=True):
        confidence = softmax(scores / temperature, axis=1).max(axis=1)
        band = np.minimum((confidence * BANDS).astype(np.int64), BANDS - 1)
        rows[:] = np.transpose([np.bincount(band, w, BANDS) for w in (None, confidence, right)])
    return table


def at_temperature(table: Matrix, temperature: float) -> Matrix:
    """Return the (bands, 3) sums of a `confidence_table` at one temperature of the grid."""
    sums: Matrix = table[np.abs(TEMPERATURES - temperature).argmin()].astype(np.float64)
    return sums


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
