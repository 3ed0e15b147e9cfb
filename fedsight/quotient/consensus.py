"""The direct geometry: what the sites' Gram matrices agree on.

The pairs of classes are visited a tile at a time, so memory never holds a C × C matrix per site.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from fedsight.arrays import Integers, Matrix, Vector
from fedsight.quotient.linalg import NEGLIGIBLE_SPREAD
from fedsight.quotient.low_rank import PairValues
from fedsight.quotient.summary import Summary

FEWEST_CLASSES = 3
RELIABILITY_FLOOR = 0.01
RELIABILITY_ROUNDS = 2
TILE_SIDE = 128

_FEWEST_SHARED_PAIRS = 3


@dataclass(frozen=True)
class Observation:
    """One site's evidence.

    Attributes
    ----------
    values
        Its standardised Gram entries, and 0 on the pairs that it does not hold.
    inverse_counts : (C,)
        1/n, which is infinite for a class on which it has nothing to say.
    scale
        The mean and spread that the standardisation removed, if there was one.
    """

    values: PairValues
    inverse_counts: Vector
    scale: tuple[float, float] | None


def observe(summary: Summary) -> Observation:
    """Read a summary's Gram matrix. Under three classes leave nothing to standardise."""
    held, num_classes = summary.held, len(summary.counts)
    inverse_counts = np.full(num_classes, np.inf)
    if len(held) < FEWEST_CLASSES:
        return Observation(PairValues.sums_of(np.zeros(num_classes)), inverse_counts, scale=None)
    inverse_counts[held] = 1 / summary.counts[held]
    noise = PairValues.sums_of(np.sqrt(inverse_counts[held]))
    entries = remove_small_sample_trend(summary.gram(), noise)
    values = entries.standardised().placed(held, num_classes)
    return Observation(values, inverse_counts, scale=(entries.mean(), entries.spread()))


def remove_small_sample_trend(entries: PairValues, noise: PairValues) -> PairValues:
    """Undo the tendency of prototypes made from few images to look less alike than they are."""
    noise = noise.standardised()
    return entries - noise * min(entries.mean_product(noise), 0)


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


def _ratio(sums: Matrix, weights: Matrix) -> Matrix:
    # Where the weight is 0 the sum is 0 too.
    return sums / np.maximum(weights, np.finfo(np.float64).tiny)


def tiles(sites: Sequence[Observation], reliabilities: Vector) -> Iterator[Tile]:
    """Yield the tiles that cover the pairs. A reliability that is NaN counts as the floor."""
    inverse_counts = np.array([site.inverse_counts for site in sites])
    trust = np.fmax(reliabilities, RELIABILITY_FLOOR)[:, None, None]
    starts = range(0, inverse_counts.shape[1], TILE_SIDE)
    sides = [slice(start, start + TILE_SIDE) for start in starts]
    for rows, columns in combinations_with_replacement(sides, 2):
        values = np.array([site.values.block(rows, columns) for site in sites])
        # n_a·n_b / (n_a + n_b), times the site's reliability
        weights = trust / (inverse_counts[:, rows, None] + inverse_counts[:, None, columns])
        if rows == columns:
            weights = np.triu(weights, k=1)
        yield Tile(rows, columns, values.reshape(len(sites), -1), weights.reshape(len(sites), -1))


def estimate_reliabilities(sites: Sequence[Observation]) -> Vector:
    """Return each site's correlation with the others, or NaN where they overlap too little."""
    reliabilities: Vector = np.ones(len(sites))
    for _ in range(RELIABILITY_ROUNDS):
        totals = np.sum([_correlation_sums(tile) for tile in tiles(sites, reliabilities)], axis=0)
        reliabilities = _correlation(totals)
    return reliabilities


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
