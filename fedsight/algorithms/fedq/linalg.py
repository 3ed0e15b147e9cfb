"""Small pieces of linear algebra that the other modules share."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg

from fedsight.core.arrays import Integers, Matrix, Vector

# Cosines cross the wire as float32, so a smaller spread than this is rounding.
NEGLIGIBLE_SPREAD = 1e-6


def unit_rows(rows: Matrix) -> Matrix:
    """Scale each row to length 1, in float64. A row of zeros stays as it is."""
    rows = np.asarray(rows, dtype=np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def cosines(rows: Matrix) -> Matrix:
    """Return the cosine of every pair of rows."""
    unit = unit_rows(rows)
    return unit @ unit.T


def standardise(values: Vector) -> Vector:
    """Shift and scale to mean 0 and variance 1. Values that do not vary become zeros."""
    if values.size == 0 or values.std() < NEGLIGIBLE_SPREAD:
        return np.zeros_like(values)
    standardised: Vector = (values - values.mean()) / values.std()
    return standardised


def nearest_psd(symmetric: Matrix) -> Matrix:
    """Project onto the positive semidefinite cone, in the Frobenius norm.

    >>> nearest_psd(np.array([[1.0, 2.0], [2.0, 1.0]])).round(6).tolist()
    [[1.5, 1.5], [1.5, 1.5]]
    """
    values, vectors = scipy.linalg.eigh(symmetric)
    vectors *= np.sqrt(values.clip(min=0))
    projected: Matrix = vectors @ vectors.T
    return projected


def off_diagonal(symmetric: Matrix) -> Vector:
    """Return the entries above the diagonal, row by row."""
    return symmetric[np.triu_indices(len(symmetric), k=1)]


def pack_symmetric(symmetric: Matrix) -> Vector:
    """Return the upper triangle, diagonal included, which is half the size."""
    packed: Vector = symmetric[np.tri(len(symmetric), dtype=bool).T]
    return packed


def unpack_symmetric(packed: Vector, size: int) -> Matrix:
    """Undo `pack_symmetric`, in float64."""
    symmetric, upper = np.empty((size, size)), np.tri(size, dtype=bool).T
    symmetric[upper] = symmetric.T[upper] = packed
    return symmetric


@dataclass(frozen=True)
class PairValues:
    """A value for each pair of classes: the entries of `left @ right.T` off its diagonal.

    Only the two thin factors are kept, never the C × C matrix, so statistics cost O(C·rank²).

    >>> PairValues.sums_of(np.array([1.0, 2.0, 6.0])).mean()  # of 1 + 2, 1 + 6 and 2 + 6
    6.0
    """

    left: Matrix
    right: Matrix

    @classmethod
    def sums_of(cls, values: Vector) -> Self:
        """Return the values v_a + v_b."""
        ones = np.ones_like(values)
        return cls(np.column_stack([values, ones]), np.column_stack([ones, values]))

    def __sub__(self, other: "PairValues") -> Self:
        return type(self)(np.hstack([self.left, -other.left]), np.hstack([self.right, other.right]))

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.left * factor, self.right)

    def mean_product(self, other: "PairValues") -> float:
        """Return the mean over the pairs of this value times the other's."""
        everywhere = np.sum((self.left.T @ other.left) * (self.right.T @ other.right))
        diagonal = np.vecdot(self.left, self.right) @ np.vecdot(other.left, other.right)
        return float(everywhere - diagonal) / (len(self.left) * (len(self.left) - 1))

    def mean(self) -> float:
        """Return the mean over the pairs."""
        return self.mean_product(self._ones())

    def centred(self) -> Self:
        """Return the values less their mean."""
        return self - self._ones() * self.mean()

    def spread(self) -> float:
        """Return the standard deviation over the pairs, or 0 if it is only rounding."""
        centred = self.centred()
        variance = centred.mean_product(centred)
        return float(np.sqrt(variance)) if variance > NEGLIGIBLE_SPREAD**2 else 0.0

    def standardised(self) -> Self:
        """Return the values at mean 0 and variance 1, or zeros if they do not vary."""
        spread = self.spread()
        return self.centred() * (1 / spread if spread else 0)

    def placed(self, classes: Integers, num_classes: int) -> Self:
        """Return these values on the given classes among all, and 0 on every other pair."""
        left, right = np.zeros((2, num_classes, self.left.shape[1]))
        left[classes], right[classes] = self.left, self.right
        return type(self)(left, right)

    def block(self, rows: slice, columns: slice) -> Matrix:
        """Return a part of the matrix."""
        return self.left[rows] @ self.right[columns].T

    def _ones(self) -> Self:
        ones = np.ones((len(self.left), 1))
        return type(self)(ones, ones)
