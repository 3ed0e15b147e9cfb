"""Coordinates from the anchors, which mean the same thing under every encoder."""

from functools import cached_property

import numpy as np
import scipy.linalg

from fedsight.algorithms.linalg import unit_rows
from fedsight.core.arrays import Matrix, Vector

PROFILE_RIDGE = 0.01
TRANSPORT_RIDGE = 0.3
POOR_COVERAGE = 0.8

_SIGNATURE_ROWS = 4
_SAME_ENCODER_COSINE = 0.98


def profile_map(anchor_embeddings: Matrix) -> Matrix:
    """Return the (d, m) matrix that takes a unit embedding f to φ = (EEᵀ + λI)^(-1/2) E f."""
    anchors = unit_rows(anchor_embeddings)
    return anchors.T @ whitening(anchors @ anchors.T, PROFILE_RIDGE)


def whitening(kernel: Matrix, ridge: float) -> Matrix:
    """Return (K + ridge · mean eigenvalue · I)^(-1/2) for an (m, m) anchor kernel K."""
    values, vectors = scipy.linalg.eigh(kernel)
    values = values.clip(min=0)
    # The symmetric root keeps axis j tied to anchor j, so profiles compare across encoders.
    root: Matrix = (vectors / np.sqrt(values + ridge * values.mean())) @ vectors.T
    return root


class CentredSpace:
    """An encoder's space, with its origin moved to the mean of the anchors.

    Attributes
    ----------
    anchors : (m, d)
        The anchors in this space: E.
    origin : (d,)
        The mean of the anchors' unit embeddings.
    """

    def __init__(self, anchor_embeddings: Matrix) -> None:
        self.origin: Vector = unit_rows(anchor_embeddings).mean(axis=0)
        self.anchors = self.place(anchor_embeddings)
        # What `place` divides by, on average. A mean x here is about origin + radius · x there.
        offsets = unit_rows(anchor_embeddings) - self.origin
        self.radius = float(np.linalg.norm(offsets, axis=1).mean()) or 1.0

    def place(self, embeddings: Matrix) -> Matrix:
        """Return (n, d) embeddings centred, and scaled back to length 1."""
        return unit_rows(unit_rows(embeddings) - self.origin)

    @cached_property
    def profile_map(self) -> Matrix:
        """The (d, m) matrix that takes a point of this space to its profile φ."""
        return profile_map(self.anchors)


def coefficient_map(anchors: Matrix) -> Matrix:
    """Return the (d, m) matrix that takes a point f to the mix of anchors c = (EEᵀ + λI)⁻¹ E f.

    Another encoder turns c into a point of its own space, by mixing its own centred anchors.
    """
    root = whitening(anchors @ anchors.T, TRANSPORT_RIDGE)
    return anchors.T @ root @ root


def signature(anchors: Matrix) -> Matrix:
    """Return the directions of a few sums of the centred anchors, by which an encoder is known.

    Unlike a hash of its weights, they cover the preprocessing too, work for any model, and survive
    a change of device or precision.
    """
    rows = min(_SIGNATURE_ROWS, len(anchors))
    return unit_rows(np.array([anchors[row::rows].sum(axis=0) for row in range(rows)]))


def same_encoder(first: Matrix, second: Matrix) -> bool:
    """Tell whether two signatures are of one encoder."""
    return first.shape == second.shape and np.vecdot(first, second).mean() > _SAME_ENCODER_COSINE


def coverage(embeddings: Matrix, anchor_embeddings: Matrix) -> float:
    """Return how well the anchors cover a site's images, from 0 to 1.

    It is an image's mean cosine with its nearest anchor, in the centred space, as a share of an
    anchor's with its nearest other anchor. Anchors that are drawn like the images give about 1.
    """
    if len(embeddings) == 0:
        return 0.0
    space = CentredSpace(anchor_embeddings)
    among_anchors = space.anchors @ space.anchors.T
    np.fill_diagonal(among_anchors, -1)
    reached = (space.place(embeddings) @ space.anchors.T).max(axis=1).mean()
    expected = among_anchors.max(axis=1).mean()
    return float(np.clip(reached / expected, 0, 1)) if expected > 0 else 0.0
