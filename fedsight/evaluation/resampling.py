"""Counts of right answers under a bootstrap of groups, and the intervals that they give.

Each site resamples its own groups and sends sums, which add up over sites and give a variance.
A small test often lacks the rare patient whose images are all wrong, so the variance alone claims
too much. Each limit therefore counts one more group, which is all wrong or all right. For
independent images that is exactly the interval of Clopper and Pearson.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import betaincinv

from fedsight.core.arrays import Integers, Vector
from fedsight.evaluation.figures import Estimate

REPLICATES, _AT_ONCE = 400, 100
_TAIL = 0.025
_NOTHING = 1e-9


def _draws(groups: int, seed: int) -> Iterator[Integers]:
    """Yield rows of how often each group is counted: once, and then as each replicate draws it."""
    generator = np.random.default_rng(seed)
    yield np.ones((1, groups), dtype=np.int64)
    for _ in range(REPLICATES // _AT_ONCE):
        # With a fixed number of draws, a site with one group would show no variance at all.
        yield generator.poisson(size=(_AT_ONCE, groups))


@dataclass(frozen=True)
class Counts:
    """Images and right answers in each of k parts of a test, such as its classes.

    Attributes
    ----------
    images, right : (1 + REPLICATES, k)
        The first row is the test itself.
    groups : (k,)
    """

    images: NDArray[Any]
    right: NDArray[Any]
    groups: NDArray[Any]

    @classmethod
    def of(
        cls, right: NDArray[Any], part: Integers, parts: int, groups: Integers, seed: int
    ) -> Self:
        """Count (n,) answers, which may be partly right. One seed gives the same replicates."""
        _, first, index = np.unique(groups, return_index=True, return_inverse=True)
        # Numbered by first appearance, so that the draws do not depend on what groups are called.
        columns, rows = np.tile(first.argsort().argsort()[index], 2), np.r_[part, parts + part]
        values = np.r_[np.ones(len(right)), right]
        by_group = csr_array((values, (rows, columns)), shape=(2 * parts, len(first)))
        totals = np.hstack([by_group @ draws.T for draws in _draws(len(first), seed)])
        images, sums = np.hsplit(totals.T, 2)
        return cls(
            images.astype(np.int64),
            sums.astype(np.int64 if right.dtype == bool else np.float32),
            np.diff(by_group.indptr[: parts + 1]).astype(np.int64),
        )

    @classmethod
    def pool(cls, sites: Sequence["Counts"], weights: Vector) -> Self:
        """Return the weighted sum."""

        def total(name: str) -> NDArray[Any]:
            parts = (w * getattr(site, name) for w, site in zip(weights, sites, strict=True))
            return np.asarray(sum(parts)).round(10)  # Seven sevenths must be a whole number.

        return cls(total("images"), total("right"), total("groups"))

    def share(self, part: int = 0) -> Estimate:
        """Return the share of right answers in one part."""
        value, deviations, group = self._ratio(part)
        variance, images = float(np.mean(deviations**2)), self.images[0, part]
        if self.groups[part] == images:  # Each image is its own group, so it needs no estimate.
            variance = value * (1 - value) / images
        return _interval(value, variance, value * group, (1 - value) * group)

    def mean_share(self) -> Estimate:
        """Return the mean of the shares of the parts that have images."""
        parts = np.flatnonzero(self.images[0]).tolist()
        values, deviations, group = map(np.array, zip(*map(self._ratio, parts), strict=True))
        # Each part's deviations are from its own mean, which hides one group's worth of them. A
        # part with one group shows none at all, so it counts as a coin.
        groups = self.groups[parts]
        deviations = np.sqrt(groups / np.maximum(groups - 1, 1)) @ deviations
        variance = (np.mean(deviations**2) + np.sum(groups <= 1) / 4) / len(parts) ** 2
        # One more group weighs most in a rare part, or else if it has images in several.
        spread = np.var(np.mean(self.images[1:, parts] / self.images[0, parts], axis=1))
        fall, rise = (
            max(np.max(room * group) / len(parts), room.mean() * spread / (1 + spread))
            for room in (values, 1 - values)
        )
        return _interval(float(values.mean()), variance, fall, rise)

    def auroc(self, value: float) -> Estimate:
        """Return the interval of an AUROC, if these are the sums of its images' placements."""
        (_, negatives, negative), (_, positives, positive) = self._ratio(0), self._ratio(1)
        # A patient whom the model cannot read is ranked at random, so half of the pairs are wrong.
        variance, group = float(np.mean((negatives + positives) ** 2)), max(negative, positive) / 2
        return _interval(value, variance, value * group, (1 - value) * group)

    def average_precision(self, value: float, part: int) -> Estimate:
        """Return its interval as that of a share of the positive groups (Boyd and others, 2013)."""
        groups = self.groups[part]
        fall, rise = value / (groups + 1), (1 - value) / (groups + 1)
        return _interval(value, value * (1 - value) / groups, fall, rise)

    def gain_over(self, other: "Counts") -> Estimate:
        """Return the paired difference from another model's share on the same replicates."""
        value, deviations, group = replace(self, right=1.0 * self.right - other.right)._ratio(0)
        return difference_interval(value, float(np.mean(deviations**2)), group)

    def _ratio(self, part: int) -> tuple[float, Vector, float]:
        """Return a share, how each replicate's differs from it, and the weight of one more group.

        The differences are to first order, and so defined even if a replicate drew no image.
        """
        right, images = self.right[:, part], self.images[:, part]
        value, size = float(right[0] / images[0]), images[0] / self.groups[part]
        if size > 1:  # The size of an average image's group, which is more if the sizes differ.
            size = max(size, np.mean((images[1:] - images[0]) ** 2) / images[0])
        return value, (right[1:] - value * images[1:]) / images[0], size / (images[0] + size)


def difference_interval(value: float, variance: float, group: float) -> Estimate:
    """Return the interval of a difference of two shares, in which one more `group` has a weight."""
    share = (1 + value) / 2  # A difference lies between −1 and 1.
    half = _interval(share, variance / 4, share * group, (1 - share) * group)
    return Estimate(value=value, low=2 * half.low - 1, high=2 * half.high - 1)


def _interval(share: float, variance: float, fall: float, rise: float) -> Estimate:
    """Return the 95% interval of a share that one more group could move by `fall` or `rise`."""
    low, high = _lower_limit(share, variance, fall), 1 - _lower_limit(1 - share, variance, rise)
    return Estimate(value=share, low=min(low, share), high=max(high, share))


def _lower_limit(share: float, variance: float, fall: float) -> float:
    """Add a group that is all wrong, and take the beta with the mean and variance that result."""
    if share < _NOTHING:
        return 0.0
    mean, weight = share - fall, fall / share
    variance = (variance * (1 - weight) + fall**2) * (1 - weight) / (1 + weight)
    size = max(mean * (1 - mean) / variance - 1, 1)
    return float(betaincinv(mean * size, (1 - mean) * size, _TAIL))
