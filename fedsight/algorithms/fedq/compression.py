"""Moments at the low rank in which they may leave a site.

The scatter within the classes keeps its main axes, and every other direction gets the same
variance. This is `moments.low_rank` as factors, which need no d × d matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from fedsight.algorithms.linalg import leading_eigenpairs, unit_rows
from fedsight.algorithms.moments import IMAGES_PER_DIRECTION, Moments, class_sums
from fedsight.core.arrays import Arrays, Integers, Matrix, Vector

# The axes hold at most this many numbers, which is 32 axes of 2,048 features or 170 of 384.
_NUMBERS_IN_AXES = 2**16
_LARGEST_CODE = 127


@dataclass(frozen=True)
class CompactMoments:
    """(C,) counts, (C, d) class means, and their scatter as axesᵀ axes + diag(diagonal)."""

    counts: Vector
    means: Matrix
    axes: Matrix
    diagonal: Vector

    @classmethod
    def of(cls, points: Matrix, labels: Integers, num_classes: int) -> Self:
        """Reduce (n, d) points."""
        counts = np.bincount(labels, minlength=num_classes).astype(np.float64)
        means = class_sums(points, labels, num_classes) / counts.clip(min=1)[:, None]
        residuals = points - means[labels]
        if len(points) > points.shape[1]:
            return cls.of_scatter(counts, means, residuals.T @ residuals)
        # With few points, the n × n matrix gives the same axes sooner.
        values, vectors = leading_eigenpairs(
            residuals @ residuals.T, _rank(counts, points.shape[1])
        )
        directions = unit_rows(vectors.T @ residuals)
        return cls._of_eigenpairs(counts, means, values, directions, np.sum(residuals**2))

    @classmethod
    def of_scatter(cls, counts: Vector, means: Matrix, scatter: Matrix) -> Self:
        """Reduce the (d, d) scatter of some points, as `of` would reduce the points."""
        values, vectors = leading_eigenpairs(scatter, _rank(counts, len(scatter)))
        return cls._of_eigenpairs(counts, means, values, vectors.T, np.trace(scatter))

    @classmethod
    def _of_eigenpairs(
        cls, counts: Vector, means: Matrix, values: Vector, directions: Matrix, trace: float
    ) -> Self:
        rank, width = directions.shape
        rest = max(trace - values.sum(), 0) / (width - rank) if rank < width else 0.0
        axes = np.sqrt((values - rest).clip(min=0))[:, None] * directions
        return cls(counts, means, axes, np.full(width, rest))

    @classmethod
    def total(cls, parts: Sequence["CompactMoments"]) -> Self:
        """Add up several sites' moments, and lose nothing more."""
        counts = np.sum([part.counts for part in parts], axis=0)
        means = np.sum([part.sums for part in parts], axis=0) / counts.clip(min=1)[:, None]
        apart = [(np.sqrt(p.counts)[:, None] * (p.means - means))[p.counts > 0] for p in parts]
        rows = np.vstack([*(part.axes for part in parts), *(apart if len(parts) > 1 else ())])
        # R has the same scatter in at most d rows, and does not show which site gave what.
        axes = np.asarray(np.linalg.qr(rows, mode="r"))
        return cls(counts, means, axes, np.sum([part.diagonal for part in parts], axis=0))

    @property
    def sums(self) -> Matrix:
        """The (C, d) class sums."""
        return self.counts[:, None] * self.means

    def mapped(self, linear_map: Matrix) -> Self:
        """Return those of the points x @ linear_map, with the same axes and so no new ones."""
        rest = np.mean(self.diagonal @ linear_map**2)
        means, axes = self.means @ linear_map, self.axes @ linear_map
        return type(self)(self.counts, means, axes, np.full(linear_map.shape[1], rest))

    def as_sent(self) -> Self:
        """Return these with the means rounded to 8 bits, as they reach the server."""
        codes, steps = quantise(self.means)
        return replace(self, means=codes * steps[:, None])

    def expanded(self) -> Moments:
        """Return the moments that these stand for."""
        squares = self.axes.T @ self.axes + self.means.T @ self.sums
        squares[np.diag_indices_from(squares)] += self.diagonal
        return Moments(self.counts, self.sums, squares)

    def to_arrays(self, prefix: str) -> Arrays:
        """Return the arrays of a model, each named PREFIX_FIELD."""
        arrays = vars(self) | {"axes": self.axes.astype(np.float16, order="C")}
        return {f"{prefix}_{name}": array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str) -> Self:
        """Undo `to_arrays`."""
        return cls(*(arrays[f"{prefix}_{field.name}"].astype(np.float64) for field in fields(cls)))


def _rank(counts: Vector, width: int) -> int:
    """Return how many axes to keep. A class of n points spreads in at most n − 1 directions."""
    private = min(counts.sum() // IMAGES_PER_DIRECTION, (counts - 1).clip(min=0).sum())
    return int(min(private, max(_NUMBERS_IN_AXES // width, 1), width))


def quantise(rows: Matrix) -> tuple[Matrix, Vector]:
    """Return each row as 8-bit codes, and the step by which to multiply them.

    >>> codes, steps = quantise(np.array([[254.0, -100.0, 0.9], [0, 0, 0]]))
    >>> codes.tolist(), steps.tolist()
    ([[127, -50, 0], [0, 0, 0]], [2.0, 0.0])
    """
    steps = np.abs(rows).max(axis=1) / _LARGEST_CODE
    return np.round(rows / np.where(steps > 0, steps, 1)[:, None]).astype(np.int8), steps
