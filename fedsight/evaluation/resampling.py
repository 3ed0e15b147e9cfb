"""Counts of right answers under a bootstrap of groups, and the intervals that they give.

Each site resamples its own groups and sends sums, which add up over sites. The replicates give a
variance, and the interval is Wilson's for as many independent images as would have that variance.
Unlike the replicates' percentiles, it does not shrink to a point when every answer is right.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from fedsight.arrays import Integers, Matrix, Vector
from fedsight.evaluation.figures import Estimate

REPLICATES = 400
_QUANTILE = 0.975
_Z = float(ndtri(_QUANTILE))
_NO_VARIANCE = 1e-20


def resample_groups(groups: Integers, seed: int) -> Iterator[Integers]:
    """Yield how often each image is counted: once, and then as each replicate draws its group."""
    _, first, index = np.unique(groups, return_index=True, return_inverse=True)
    # Numbered by first appearance, so that the draws do not depend on what groups are called.
    index, count = first.argsort().argsort()[index], len(first)
    generator = np.random.default_rng(seed)
    yield np.ones(len(groups), dtype=np.int64)
    for _ in range(REPLICATES):
        # With a fixed number of draws, a site with one group would show no variance at all.
        yield generator.poisson(size=count)[index]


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
        rows = [
            (np.bincount(part, times, parts), np.bincount(part, times * right, parts))
            for times in resample_groups(groups, seed)
        ]
        images, sums = np.swapaxes(rows, 0, 1)
        part_of_group = np.unique(np.column_stack([part, groups]), axis=0)[:, 0]
        return cls(
            images.astype(np.int64),
            sums.astype(np.int64 if right.dtype == bool else np.float32),
            np.bincount(part_of_group, minlength=parts),
        )

    @classmethod
    def overall(cls, scores: Matrix, labels: Integers, groups: Integers, seed: int) -> Self:
        """Count (n, C) logits as one part."""
        return cls.of(scores.argmax(axis=1) == labels, np.zeros_like(labels), 1, groups, seed)

    @classmethod
    def pool(cls, sites: Sequence["Counts"], weights: Vector) -> Self:
        """Return the weighted sum."""

        def total(name: str) -> NDArray[Any]:
            parts = (w * getattr(site, name) for w, site in zip(weights, sites, strict=True))
            return np.asarray(sum(parts)).round(10)  # Seven sevenths must be a whole number.

        return cls(total("images"), total("right"), total("groups"))

    def share(self, part: int = 0) -> Estimate:
        """Return the share of right answers in one part."""
        value, deviations = _ratio(self.right[:, part], self.images[:, part])
        images, groups = self.images[0, part], self.groups[part]
        if groups == images:  # Each image is its own group, so the variance needs no estimate.
            return wilson(value, images)
        return wilson(value, _effective_size(value, deviations, images, groups, groups))

    def mean_share(self, all_groups: int) -> Estimate:
        """Return the mean of the shares of the parts that have images."""
        parts = np.flatnonzero(self.images[0])
        values, deviations = zip(
            *(_ratio(self.right[:, part], self.images[:, part]) for part in parts), strict=True
        )
        # A mean of shares is as precise as one share of this many, so the rarest part dominates.
        images, groups = (
            len(parts) ** 2 / np.sum(1 / sizes[parts]) for sizes in (self.images[0], self.groups)
        )
        value, deviation = float(np.mean(values)), np.mean(deviations, axis=0)
        size = _effective_size(value, deviation, images, min(groups, all_groups), all_groups)
        return wilson(value, size)

    def auroc(self, value: float) -> Estimate:
        """Return the interval of an AUROC, if these are the sums of its images' placements."""
        deviations = np.sum([_ratio(self.right[:, k], self.images[:, k])[1] for k in (0, 1)], 0)
        # Few groups often hold no badly ranked one, and then the replicates vary too little. So
        # the size may rise only part of the way from that of the groups to that of the images.
        images, groups = (_auroc_size(value, *sizes) for sizes in (self.images[0], self.groups))
        most = np.sqrt(images * groups)
        return wilson(value, _effective_size(value, deviations, most, groups, self.groups.min()))

    def gain_over(self, other: "Counts") -> Estimate:
        """Return the paired difference from another model's share on the same replicates."""
        value, deviations = _ratio(1.0 * self.right[:, 0] - other.right[:, 0], self.images[:, 0])
        groups = float(self.groups[0])
        # The second term is one more disagreement, so that two models that always agree on a
        # small test are not declared equal.
        margin = _student(groups) * np.sqrt(np.mean(deviations**2) + 1 / groups**2)
        return Estimate(value=value, low=max(value - margin, -1), high=min(value + margin, 1))


def wilson(share: float, size: float) -> Estimate:
    """Return Wilson's 95% interval for a share of `size` independent images."""
    prior = _Z**2 / size
    centre = (share + prior / 2) / (1 + prior)
    margin = _Z * np.sqrt((max(share * (1 - share), 0) + prior / 4) / size) / (1 + prior)
    low, high = np.clip(centre - margin, 0, share), np.clip(centre + margin, share, 1)
    return Estimate(value=share, low=low, high=high)


def _ratio(right: NDArray[Any], images: NDArray[Any]) -> tuple[float, Vector]:
    """Return a share, and how each replicate's differs from it, to first order.

    To first order it is defined even for a replicate that drew no image of a rare class.
    """
    value = float(right[0] / images[0])
    return value, (right[1:] - value * images[1:]) / images[0]


def _effective_size(
    share: float, deviations: Vector, images: float, groups: float, all_groups: float
) -> float:
    """Return the number of independent images that would give a share this variance."""
    variance = float(np.mean(deviations**2))
    if variance < _NO_VARIANCE:
        return float(groups)
    size = share * (1 - share) / variance * (_Z / _student(all_groups)) ** 2
    return float(np.clip(size, 1, images))


def _auroc_size(area: float, negatives: float, positives: float) -> float:
    """Return the size of a share that varies as this area does, by Newcombe's formula (2006)."""
    others = (negatives + positives) / 2 - 1
    return negatives * positives / (1 + others * ((1 - area) / (2 - area) + area / (1 + area)))


def _student(groups: float) -> float:
    """Return the quantile that allows for a variance that was estimated from few groups."""
    count = max(groups, 2)
    return float(stdtrit(count - 1, _QUANTILE) * np.sqrt(count / (count - 1)))
