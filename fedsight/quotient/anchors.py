"""Coordinates from the anchors, which mean the same thing under every encoder."""

from functools import cached_property

import numpy as np
import scipy.linalg

from fedsight.arrays import Matrix
from fedsight.quotient.linalg import unit_rows

PROFILE_RIDGE = 0.01
TRANSPORT_RIDGE = 0.1
POOR_COVERAGE = 0.8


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
    """

    def __init__(self, anchor_embeddings: Matrix) -> None:
        self._origin = unit_rows(anchor_embeddings).mean(axis=0)
        self.anchors = self.place(anchor_embeddings)

    def place(self, embeddings: Matrix) -> Matrix:
        """Return (n, d) embeddings centred, and scaled back to length 1."""
        return unit_rows(unit_rows(embeddings) - self._origin)

    @cached_property
    def profile_map(self) -> Matrix:
        """The (d, m) matrix that takes a point of this space to its profile φ."""
        return profile_map(self.anchors)

    @cached_property
    def coefficient_map(self) -> Matrix:
        """The (d, m) matrix that takes a point f to the mix of anchors c = (EEᵀ + λI)⁻¹ E f.

        Another encoder turns c into a point of its own space, by mixing its own anchors.
        """
        root = whitening(self.anchors @ self.anchors.T, TRANSPORT_RIDGE)
        return self.anchors.T @ root @ root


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
