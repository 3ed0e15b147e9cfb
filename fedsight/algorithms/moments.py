"""Class sums and second moments, which add up over sites, and the classifier that they give."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Self

import numpy as np
import scipy.linalg

from fedsight.algorithms.linalg import leading_eigenpairs, pack_symmetric, unpack_symmetric
from fedsight.core.arrays import Arrays, Integers, Mask, Matrix, Vector
from fedsight.core.findings import memberships

SHRINKAGE = 0.5
# Keeps the covariance invertible when no class has two different images.
_LEAST_VARIANCE = 1e-9
# A covariance leaves a site with one direction for this many of its images.
IMAGES_PER_DIRECTION = 20


@dataclass(frozen=True)
class Gaussians:
    """Classes with (C, d) means and one (d, d) covariance. `held` marks those that are known."""

    means: Matrix
    covariance: Matrix
    held: Mask

    def discriminant(self) -> Matrix:
        """Return the linear discriminant as (d + 1, C): the weights, and a last row of biases.

        The covariance is shrunk halfway to a multiple of the identity, and the classes have equal
        priors. A class that is not held gets a bias of −∞.
        """
        try:  # Cholesky's factor takes half the time, and serves `whiten` and later calls too.
            weights = scipy.linalg.cho_solve((self._root, True), self.means.T)
        except np.linalg.LinAlgError:  # Noise can make a covariance indefinite.
            weights = scipy.linalg.solve(shrunk(self.covariance), self.means.T, assume_a="sym")
        biases = np.where(self.held, -np.vecdot(self.means, weights.T) / 2, -np.inf)
        return np.vstack([weights, biases])

    def whiten(self, points: Matrix) -> Matrix:
        """Map (n, d) points to where the shrunk covariance is the identity."""
        whitened: Matrix = scipy.linalg.solve_triangular(self._root, points.T, lower=True).T
        return whitened

    @cached_property
    def _root(self) -> Matrix:
        root: Matrix = scipy.linalg.cholesky(shrunk(self.covariance), lower=True)
        return root


@dataclass(frozen=True)
class Moments:
    """Of labelled points x: (C,) counts, (C, d) class sums, and the (d, d) sum of x xᵀ."""

    counts: Vector
    sums: Matrix
    squares: Matrix

    @classmethod
    def of(cls, points: Matrix, labels: Integers, num_classes: int) -> Self:
        """Sum (n, d) points. With (n, F) labels, a point counts once for each known finding."""
        if labels.ndim == 2:
            members = memberships(labels).astype(np.float64)
            squares = (points.T * members.sum(axis=1)) @ points
            return cls(members.sum(axis=0), members.T @ points, squares)
        counts = np.bincount(labels, minlength=num_classes).astype(np.float64)
        return cls(counts, class_sums(points, labels, num_classes), points.T @ points)

    def to_arrays(self, prefix: str) -> Arrays:
        """Return the arrays of a model, each named PREFIX_FIELD."""
        arrays = vars(self) | {"squares": pack_symmetric(self.squares)}
        return {f"{prefix}_{name}": array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str) -> Self:
        """Undo `to_arrays`."""
        counts, sums = (arrays[f"{prefix}_{n}"].astype(np.float64) for n in ("counts", "sums"))
        return cls(counts, sums, unpack_symmetric(arrays[f"{prefix}_squares"], sums.shape[1]))

    @staticmethod
    def total(parts: Iterable["Moments"]) -> "Moments":
        """Add up the moments of several sets of points."""
        return reduce(add, parts)

    def __add__(self, other: "Moments") -> Self:
        return type(self)(
            self.counts + other.counts, self.sums + other.sums, self.squares + other.squares
        )

    def __sub__(self, other: "Moments") -> Self:
        return self + other * -1

    def __mul__(self, weight: float) -> Self:
        return type(self)(self.counts * weight, self.sums * weight, self.squares * weight)

    def mapped(self, linear_map: Matrix) -> Self:
        """Return the moments of the points x @ linear_map."""
        return type(self)(
            self.counts, self.sums @ linear_map, linear_map.T @ self.squares @ linear_map
        )

    @property
    def means(self) -> Matrix:
        """The (C, d) class means, with zeros for a class that has no points."""
        return self.sums / np.where(self.counts > 0, self.counts, 1)[:, None]

    @property
    def scatter(self) -> Matrix:
        """The (d, d) sum of squares of the points around their classes' means."""
        return self.squares - self.means.T @ self.sums

    def covariance(self) -> Matrix:
        """Return the covariance that the classes share."""
        covariance: Matrix = self.scatter / self.counts.sum()
        return covariance

    def gaussians(self) -> Gaussians:
        """Return the classes that have points, with their means and their shared covariance."""
        return Gaussians(self.means, self.covariance(), self.counts > 0)

    def discriminant(self) -> Matrix:
        """Return the linear discriminant of the classes that have points."""
        return self.gaussians().discriminant()


def shrunk(covariance: Matrix, shrinkage: float = SHRINKAGE) -> Matrix:
    """Return a covariance moved towards the multiple of the identity that has the same trace."""
    mean_variance = max(np.trace(covariance) / len(covariance), _LEAST_VARIANCE)
    covariance = covariance * (1 - shrinkage)
    covariance[np.diag_indices_from(covariance)] += shrinkage * mean_variance
    return covariance


def low_rank(covariance: Matrix, images: int) -> Matrix:
    """Keep a (d, d) covariance's main directions, and give all others their mean variance.

    A full covariance of fewer images than features spans exactly those images, and so tells
    whether any known image was among them.
    """
    width, rank = len(covariance), images // IMAGES_PER_DIRECTION
    if rank >= width:
        return covariance
    values, vectors = leading_eigenpairs(covariance, rank)
    rest = max(np.trace(covariance) - values.sum(), 0) / (width - rank)
    kept: Matrix = (vectors * (values - rest)) @ vectors.T + rest * np.eye(width)
    return kept


def class_sums(points: Matrix, labels: Integers, num_classes: int) -> Matrix:
    """Return the (C, d) sums of each class's points."""
    sums = np.zeros((num_classes, points.shape[1]))
    np.add.at(sums, labels, points)
    return sums
