"""(ε, δ) differential privacy for the `prototype` read-out, applied at the site."""

import numpy as np
import scipy.optimize
from scipy.special import log_ndtr, ndtr

from fedsight.arrays import Integers, Matrix
from fedsight.quotient.anchors import profile_map
from fedsight.quotient.linalg import unit_rows
from fedsight.quotient.moments import class_sums

NOISED_SUMS = "noised_sums"


def gaussian_sigma(epsilon: float, delta: float) -> float:
    """Return the least noise for a sensitivity of 1: Balle and Wang's analytic mechanism (2018).

    >>> round(gaussian_sigma(8, 1e-5), 3), round(gaussian_sigma(2, 1e-5), 3)
    (0.6, 1.994)
    """

    def excess_delta(log_sigma: float) -> float:
        shift, slack = 0.5 * np.exp(-log_sigma), epsilon * np.exp(log_sigma)
        return float(ndtr(shift - slack) - np.exp(epsilon + log_ndtr(-shift - slack)) - delta)

    return float(np.exp(scipy.optimize.brentq(excess_delta, -30, 30, xtol=1e-12)))


def unit_profile_sums(
    embeddings: Matrix, labels: Integers, anchor_embeddings: Matrix, num_classes: int
) -> Matrix:
    """Return (C, m) sums that adding or removing one image moves by a length of at most 1."""
    profiles = unit_rows(embeddings @ profile_map(anchor_embeddings))
    return class_sums(profiles, labels, num_classes)


def add_noise(sums: Matrix, sigma: float) -> Matrix:
    """Noise every row, so that an absent class looks like any other.

    There is no seed to pass: whoever knew it could take the noise off again.
    """
    noise = np.random.default_rng().normal(scale=sigma, size=sums.shape)
    return (sums + noise).astype(np.float32)


def noise_weight(sigma: float, num_anchors: int, images_per_class: float) -> float:
    """Return what a site's noised sums count for, where plain ones count for 1.

    A sum of n unit profiles has a sampling variance of about n. The noise adds σ²·m to that.
    """
    return images_per_class / (images_per_class + sigma**2 * num_anchors)
