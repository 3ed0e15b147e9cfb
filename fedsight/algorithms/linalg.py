"""Small pieces of linear algebra that the other modules share."""

import numpy as np
import scipy.linalg

from fedsight.core.arrays import Matrix, Vector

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


def leading_eigenpairs(symmetric: Matrix, count: int) -> tuple[Vector, Matrix]:
    """Return the largest eigenvalues, and their vectors as columns."""
    size = len(symmetric)
    if count == 0:
        return np.zeros(0), np.zeros((size, 0))
    values, vectors = scipy.linalg.eigh(symmetric, subset_by_index=(size - count, size - 1))
    return values, vectors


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
