"""Scoring a training image as if the model had been built without it, to calibrate confidences.

A summary is made of all of a site's training images, and the model is far too sure of those. But
each read-out is a function of sums, so an image can be taken out again. For that the server sends
a few statistics with the model, and not the pooled sums, which would reveal the other sites'.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from fedsight.arrays import Arrays, Integers, Matrix, Vector
from fedsight.quotient.anchors import CentredSpace, profile_map
from fedsight.quotient.linalg import unit_rows
from fedsight.quotient.moments import SHRINKAGE, Moments
from fedsight.quotient.options import Readout
from fedsight.quotient.readout import TEMPERATURE, LinearReadout, moments_by_space, space_of
from fedsight.quotient.summary import Summary

RECORD = "leave-out"
_MOST_LEVERAGE = 0.999


def statistics(summaries: Sequence[Summary], readout: Readout) -> Arrays:
    """Return what `left_out_scores` needs beside the model that these summaries made."""
    match readout:
        case "none":
            return {}
        case "prototype":
            return {"counts_0": np.sum([summary.counts for summary in summaries], axis=0)}
        case "moments":
            return _statistics_of(Moments.total(s.anchor_moments() for s in summaries), 0)
        case "transport":
            arrays: Arrays = {}
            for index, (_, moments) in enumerate(moments_by_space(summaries)):
                arrays |= _statistics_of(moments, index)
            return arrays


def left_out_scores(
    embeddings: Matrix,
    labels: Integers,
    model: Arrays,
    statistics: Arrays,
    anchor_embeddings: Matrix,
) -> tuple[Matrix, Integers]:
    """Return the (n, C) scores and the labels of the images whose class would remain."""
    index: int | None = 0
    if "pooled_sums" in model:
        index = space_of(CentredSpace(anchor_embeddings).anchors, model)
    readout = LinearReadout.of(model, anchor_embeddings)
    # An encoder that the model does not know had no images in it.
    counts = statistics.get(f"counts_{index}", np.zeros(len(readout.biases)))
    usable = counts[labels] >= 2
    embeddings, labels = embeddings[usable], labels[usable]
    scores = readout(embeddings)
    if "profiles" in model:
        # A prototype is a mean, so the image's profile is subtracted from its sum.
        profiles = unit_rows(embeddings) @ profile_map(anchor_embeddings)
        others = counts[labels, None] * model["profiles"][labels] - profiles
        cosines = np.vecdot(unit_rows(profiles), unit_rows(others))
        scores[np.arange(len(labels)), labels] = cosines / TEMPERATURE
    elif usable.any():
        separations, spread = statistics[f"separations_{index}"], statistics[f"spread_{index}"]
        scores = _downdate(scores, labels, counts, separations, float(spread))
    return scores, labels


def _statistics_of(moments: Moments, index: int) -> Arrays:
    """Return the class counts, and two kinds of squared Mahalanobis distance.

    `separations` are between class means, and `spread` is a typical image's from its class mean.
    """
    factor = scipy.linalg.cho_factor(moments.covariance())
    products = moments.means @ scipy.linalg.cho_solve(factor, moments.means.T)
    scatter = moments.covariance(shrinkage=0) * moments.counts.sum()
    freedom = max((moments.counts - 1).clip(min=0).sum(), 1)
    separations = products.diagonal()[:, None] + products.diagonal() - 2 * products
    return {
        f"counts_{index}": moments.counts,
        f"separations_{index}": separations.astype(np.float32),
        f"spread_{index}": np.array(scipy.linalg.cho_solve(factor, scatter).trace() / freedom),
    }


def _downdate(
    scores: Matrix, labels: Integers, counts: Vector, separations: Matrix, spread: float
) -> Matrix:
    """Take each image out of its class mean and, by Sherman and Morrison, out of the covariance.

    With r the image less its class mean, this needs h = rᵀΣ⁻¹r, for which its mean stands in.
    """
    own = np.arange(len(labels)), labels
    growth = (counts[labels] / (counts[labels] - 1))[:, None]  # Of r, as the mean moves away.
    h = spread / growth
    rate = (1 - SHRINKAGE) * growth / counts.sum()  # Σ loses rate · r rᵀ.
    inflation = 1 / (1 - np.minimum(rate * h, _MOST_LEVERAGE))

    margins = scores[own][:, None] - scores
    towards = margins - separations[labels] / 2  # (μ_own − μ_c)ᵀΣ⁻¹r
    distances = h + 2 * margins + rate * inflation * (h + towards) ** 2
    distances[own] = (growth**2 * h * inflation)[:, 0]
    left_out: Matrix = -distances / 2
    return left_out
