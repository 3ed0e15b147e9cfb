"""(ε, δ) differential privacy for the `prototype` read-out, applied at the site.

A site sends the (C, m) class sums of u(f) = unit(place(f) @ `private_map`), with Gaussian noise.

Their sensitivity is 1. The function u is made from the public anchors and the frozen encoder alone,
so adding or removing an image leaves the other images' terms as they are. It changes one row, by a
vector of length 1 or 0. Nothing else that is sent depends on the images.
"""

from collections.abc import Iterable

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_ndtr, ndtr

from fedsight.algorithms.fedq.anchors import PROFILE_RIDGE, CentredSpace
from fedsight.algorithms.linalg import unit_rows
from fedsight.algorithms.moments import class_sums
from fedsight.core.arrays import Integers, Matrix, Vector

# Noised sums of unit profiles are no longer made. A site that has kept some sends them again, since
# new noise on the same images would spend its budget twice.
NOISED_MIXES, NOISED_PROFILES = "noised_mixes", "noised_sums"

_DIRECTIONS = 32


def gaussian_sigma(epsilon: float, delta: float) -> float:
    """Return the least noise for a sensitivity of 1: Balle and Wang's analytic mechanism (2018).

    >>> round(gaussian_sigma(8, 1e-5), 3), round(gaussian_sigma(2, 1e-5), 3)
    (0.6, 1.994)
    """
    log_sigma = scipy.optimize.brentq(
        lambda log: gaussian_delta(epsilon, [np.exp(log)]) - delta, -30, 30, xtol=1e-12
    )
    return float(np.exp(log_sigma))


def gaussian_delta(epsilon: float, sigmas: Iterable[float]) -> float:
    """Return the δ at ε of several summaries together, given the σ of each one's noise.

    Together they are exactly one Gaussian mechanism, whose 1/σ² is the sum of theirs.
    """
    sigma = sum(each**-2 for each in sigmas) ** -0.5
    shift, slack = 0.5 / sigma, epsilon * sigma
    return float(ndtr(shift - slack) - np.exp(epsilon + log_ndtr(-shift - slack)))


def private_map(space: CentredSpace) -> Matrix:
    """Return the (d, m) map to the mix of anchors (EEᵀ + λI)⁻¹ E f, where λ is a large eigenvalue.

    The inverse whitens by the anchors' covariance, which costs no privacy. The ridge fades out all
    but the leading directions, so that an image spends its length of 1 where the classes differ.
    """
    values, vectors = scipy.linalg.eigh(space.anchors @ space.anchors.T)
    ridge = max(values[-1 - min(_DIRECTIONS, len(values) // 4)], PROFILE_RIDGE * values.mean())
    inverse: Matrix = (vectors / (values.clip(min=0) + (ridge or 1))) @ vectors.T
    return space.anchors.T @ inverse


def unit_mix_sums(
    embeddings: Matrix, labels: Integers, anchor_embeddings: Matrix, num_classes: int
) -> Matrix:
    """Return (C, m) sums that adding or removing one image moves by a length of at most 1."""
    space = CentredSpace(anchor_embeddings)
    return class_sums(unit_rows(space.place(embeddings) @ private_map(space)), labels, num_classes)


def profiles_as_mixes(
    sums: Matrix, counts: Vector | None, space: CentredSpace, to_profiles: Matrix
) -> Matrix:
    """Return about the `unit_mix_sums` of the images that have these (C, m) sums of profiles."""
    points = sums @ to_profiles.T
    if counts is None:  # Every embedding has about as much along the anchors' mean.
        counts = points @ space.origin / (space.origin @ space.origin or 1)
    centred = (points - np.outer(counts, space.origin)) / space.radius
    to_mixes = private_map(space)
    typical_length = np.linalg.norm(space.anchors @ to_mixes, axis=1).mean()
    mixes: Matrix = centred @ to_mixes / (typical_length or 1)
    return mixes


def add_noise(sums: Matrix, sigma: float) -> Matrix:
    """Noise every row, so that an absent class looks like any other.

    There is no seed to pass: whoever knew it could take the noise off again.
    """
    noise = np.random.default_rng().normal(scale=sigma, size=sums.shape)
    return (sums + noise).astype(np.float32)


def noise_weight(sigma: float, num_anchors: int, images_per_class: float) -> float:
    """Return what a site's noised sums count for, where plain ones count for 1.

    A sum of n unit vectors has a sampling variance of about n. The noise adds σ²·m to that.
    """
    return images_per_class / (images_per_class + sigma**2 * num_anchors)
