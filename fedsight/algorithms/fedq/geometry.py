"""Steps 1, 2, 3 and 5 of `server.fuse`. Step 4 is in `gate`.

The pairs of classes are visited a tile at a time, so memory never holds a C × C matrix per site.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from fedsight.algorithms.fedq.summary import Summary
from fedsight.algorithms.linalg import NEGLIGIBLE_SPREAD, nearest_psd, unit_rows
from fedsight.core.arrays import Integers, Matrix, Vector

# The mean and the spread that a standardisation removed.
Scale = tuple[float, float]

FEWEST_CLASSES = 3
RELIABILITY_FLOOR = 0.01
RELIABILITY_ROUNDS = 2
TILE_SIDE = 128

_FEWEST_SHARED_PAIRS = 3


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


# Step 1: standardise each site's Gram matrix.


@dataclass(frozen=True)
class SiteGram:
    """One site's standardised Gram matrix.

    Attributes
    ----------
    values
        Its entries, and 0 on the pairs that the site does not hold.
    inverse_counts : (C,)
        1/n, which is infinite for a class on which the site has nothing to say.
    scale
        None if the site has too few classes to standardise.
    """

    values: PairValues
    inverse_counts: Vector
    scale: Scale | None


def gram_of(summary: Summary) -> PairValues:
    """Return the rank-r Gram matrix G of the classes that a site holds."""
    vectors = summary.eigenvectors[summary.held].astype(np.float64)
    return PairValues(vectors * summary.eigenvalues, vectors)


def standardise_gram(summary: Summary) -> SiteGram:
    """Return (G − mean) / spread, over the pairs of classes that the site holds."""
    held, num_classes = summary.held, len(summary.counts)
    inverse_counts = np.full(num_classes, np.inf)
    if len(held) < FEWEST_CLASSES:
        return SiteGram(PairValues.sums_of(np.zeros(num_classes)), inverse_counts, scale=None)
    inverse_counts[held] = 1 / summary.counts[held]
    noise = PairValues.sums_of(np.sqrt(inverse_counts[held]))  # 1/√n_a + 1/√n_b
    entries = remove_small_sample_trend(gram_of(summary), noise)
    values = entries.standardised().placed(held, num_classes)
    return SiteGram(values, inverse_counts, scale=(entries.mean(), entries.spread()))


def remove_small_sample_trend(entries: PairValues, noise: PairValues) -> PairValues:
    """Undo the tendency of prototypes made from few images to look less alike than they are."""
    noise = noise.standardised()
    return entries - noise * min(entries.mean_product(noise), 0)


# Step 2: form the consensus D.


def form_consensus(sites: Sequence[SiteGram]) -> tuple[Matrix, Integers, Vector]:
    """Return the (C, C) consensus D and support S, and the (K,) reliabilities ρ.

    D_ab = Σ_k w_kab G_kab / Σ_k w_kab, where w_kab = ρ_k · n_ka n_kb / (n_ka + n_kb).
    S_ab is the number of sites that hold both classes.
    """
    reliabilities = estimate_reliabilities(sites)
    shape = (len(sites[0].inverse_counts),) * 2
    direct, support = np.zeros(shape, np.float32), np.zeros(shape, np.int16)
    for tile in tiles(sites, reliabilities):
        for matrix, values in ((direct, tile.consensus()), (support, tile.support)):
            block = matrix[tile.rows, tile.columns]
            block[:] = values.reshape(block.shape)
    return direct + direct.T, support + support.T, reliabilities


def estimate_reliabilities(sites: Sequence[SiteGram]) -> Vector:
    """Return each site's correlation with the others, or NaN where they overlap too little."""
    reliabilities: Vector = np.ones(len(sites))
    for _ in range(RELIABILITY_ROUNDS):
        totals = np.sum([_correlation_sums(tile) for tile in tiles(sites, reliabilities)], axis=0)
        reliabilities = _correlation(totals)
    return reliabilities


@dataclass(frozen=True)
class Tile:
    """A block of the class matrix, as (K, P) arrays over the sites and the block's entries.

    A weight is 0 where the site does not hold the pair, and on or below the diagonal.
    """

    rows: slice
    columns: slice
    values: Matrix
    weights: Matrix

    @cached_property
    def observed(self) -> Matrix:
        """1 where a site holds the pair, and otherwise 0."""
        return np.sign(self.weights)

    @cached_property
    def support(self) -> Integers:
        """The (P,) number of sites that hold each pair."""
        support: Integers = np.count_nonzero(self.weights, axis=0)
        return support

    def consensus(self) -> Vector:
        """Return each pair's weighted mean, or 0 where no site holds it."""
        return _ratio((self.weights * self.values).sum(axis=0), self.weights.sum(axis=0))

    def consensus_of_others(self) -> Matrix:
        """Return, on each site's pairs, the weighted mean without that site; else 0."""
        weighted = self.weights * self.values
        others = _ratio(weighted.sum(axis=0) - weighted, self.weights.sum(axis=0) - self.weights)
        return others * self.observed


def tiles(sites: Sequence[SiteGram], reliabilities: Vector) -> Iterator[Tile]:
    """Yield the tiles that cover the pairs. A reliability that is NaN counts as the floor."""
    inverse_counts = np.array([site.inverse_counts for site in sites])
    floored = np.fmax(reliabilities, RELIABILITY_FLOOR)[:, None, None]
    starts = range(0, inverse_counts.shape[1], TILE_SIDE)
    sides = [slice(start, start + TILE_SIDE) for start in starts]
    for rows, columns in combinations_with_replacement(sides, 2):
        values = np.array([site.values.block(rows, columns) for site in sites])
        # n_a·n_b / (n_a + n_b), times the site's reliability
        weights = floored / (inverse_counts[:, rows, None] + inverse_counts[:, None, columns])
        if rows == columns:
            weights = np.triu(weights, k=1)
        yield Tile(rows, columns, values.reshape(len(sites), -1), weights.reshape(len(sites), -1))


def _ratio(sums: Matrix, weights: Matrix) -> Matrix:
    # Where the weight is 0 the sum is 0 too.
    return sums / np.maximum(weights, np.finfo(np.float64).tiny)


def _correlation_sums(tile: Tile) -> Matrix:
    shared = tile.observed * (tile.support > 1)
    own, others = tile.values * shared, tile.consensus_of_others()
    products = np.vecdot(own, own), np.vecdot(others, others), np.vecdot(own, others)
    return np.array([shared.sum(axis=1), own.sum(axis=1), others.sum(axis=1), *products])


def _correlation(totals: Matrix) -> Vector:
    count = totals[0]
    x, y, xx, yy, xy = totals[1:] / count.clip(min=1)
    spreads = np.sqrt(np.clip([xx - x**2, yy - y**2], 0, None))
    measurable = (count >= _FEWEST_SHARED_PAIRS) & (spreads > NEGLIGIBLE_SPREAD).all(axis=0)
    correlations: Vector = (xy - x * y) / np.where(measurable, spreads.prod(axis=0), np.nan)
    return correlations


# Step 3: form the anchor geometry A.


def form_anchor_geometry(summaries: Sequence[Summary]) -> tuple[Matrix, Scale]:
    """Return the (C, C) matrix A_ab = (cos(φ_a, φ_b) − mean) / spread, and that scale.

    φ_a is the mean profile of the images of class a at all the sites.
    """
    geometry = AnchorGeometry(*pool_profiles(summaries))
    return geometry.block().astype(np.float32), geometry.scale


def pool_profiles(summaries: Sequence[Summary]) -> tuple[Matrix, Integers]:
    """Return the (C, m) sums of all the sites' profiles, and the (C,) counts."""
    sums = summaries[0].profile_sums()
    for summary in summaries[1:]:
        sums += summary.profile_sums()
    return sums, np.sum([summary.counts for summary in summaries], axis=0)


class AnchorGeometry:
    """A, block by block and perhaps without one site. It is 0 for a class that no site holds."""

    def __init__(self, sums: Matrix, counts: Integers, left_out: Summary | None = None) -> None:
        self._sums, self._left_out = sums, left_out
        self._held = (counts if left_out is None else counts - left_out.counts) > 0
        directions = self._directions(slice(None))[self._held]
        cosines = PairValues(directions, directions)
        self.scale = (cosines.mean(), cosines.spread()) if len(directions) > 1 else (0.0, 0.0)

    def block(self, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        """Return a part of the (C, C) matrix."""
        mean, spread = self.scale
        values = self._directions(rows) @ self._directions(columns).T
        values -= mean
        values *= self._held[rows, None] * (1 / spread if spread else 0)
        values *= self._held[columns]
        return values

    def _directions(self, classes: slice) -> Matrix:
        own = 0 if self._left_out is None else self._left_out.profile_sums(classes)
        return unit_rows(self._sums[classes] - own)


# Step 5: restore the scale, and project.


def mean_scale(sites: Sequence[SiteGram], default: Scale = (0, 0)) -> Scale:
    """Return the mean of the sites' scales, or the default if no site has enough classes."""
    mean, spread = np.mean([site.scale for site in sites if site.scale] or [default], axis=0)
    return mean, spread


def project(blend: Matrix, scale: Scale) -> Matrix:
    """Return the positive semidefinite matrix nearest to mean + spread · blend.

    The diagonal is set to 1 first. `blend` is overwritten, to save a (C, C) copy.
    """
    mean, spread = scale
    blend *= spread
    blend += mean
    np.fill_diagonal(blend, 1)
    return nearest_psd(blend)
