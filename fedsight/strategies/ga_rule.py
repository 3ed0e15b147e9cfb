"""Generalization Adjustment's mathematics, apart from any Flower API."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsight.arrays import Vector

Bounds = tuple[float, float]

UNBOUNDED = (0.0, 1.0)
# Sites compute losses in float32, so gaps closer than this share of a loss differ by rounding.
_ROUNDING = 1e-6

_SHARE_ROUNDING = 1e-9


def adjust(weights: Vector, gaps: Vector, step: float, tolerance: float = _ROUNDING) -> Vector:
    """Move weight towards the sites whose gap is above the mean, keeping the total.

    >>> adjust(np.array([0.02, 0.49, 0.49]), gaps=np.array([0, 0.3, 0.3]), step=0.05)
    array([0. , 0.5, 0.5])
    """
    excess = gaps - gaps.mean()
    if np.ptp(gaps) <= tolerance or excess.max() <= 0 or step == 0:
        return weights
    moved = (weights + step * excess / excess.max()).clip(min=0)
    adjusted: Vector = moved * weights.sum() / moved.sum()
    return adjusted


def reliability(gaps: Vector, errors: Vector) -> float:
    """Return the share of the gaps' variance that their standard errors do not explain.

    The rule takes a full step however small the gaps are, even where they differ only by the luck
    of a few validation images. This is the factor by which to shorten it.

    >>> reliability(gaps=np.array([0.0, 0.2, 0.4]), errors=np.array([0.1, 0.1, 0.1]))
    0.75
    """
    noise, variance = float(np.mean(errors**2)), float(gaps.var(ddof=1)) if len(gaps) > 1 else 0
    return round(1 - noise / variance, 12) if variance > noise else 0.0


def confine(weights: Vector, floor: float, cap: float) -> Vector:
    """Return the nearest weights with the same total that lie between the floor and the cap.

    Where the total is too small or too large for that, the sites share it equally.

    >>> confine(np.array([0.0, 0.3, 0.7]), floor=0.1, cap=0.5)
    array([0.1, 0.4, 0.5])
    """
    if floor <= weights.min() and min(weights.max(), 1) <= cap:
        return weights
    if not floor < weights.mean() < cap:
        return np.full_like(weights, weights.mean())
    # The answer is clip(weights + shift), whose total is piecewise linear in the shift.
    shifts = np.sort(np.concatenate([floor - weights, cap - weights]))
    totals = [(weights + shift).clip(floor, cap).sum() for shift in shifts]
    confined: Vector = (weights + np.interp(weights.sum(), totals, shifts)).clip(floor, cap)
    return confined


@dataclass
class GapWeights:
    """All that GA remembers, by site: so the sites themselves need no state.

    `dataclasses.asdict` turns it into plain JSON values, and the constructor takes them back.
    """

    weights: dict[str, float] = field(default_factory=dict)
    gaps: dict[str, float] = field(default_factory=dict)
    local_losses: dict[str, float] = field(default_factory=dict)

    def admit(self, sites: Iterable[str], bounds: Bounds = UNBOUNDED) -> None:
        """Start each of these sites that is new at the mean weight."""
        if newcomers := [site for site in sites if site not in self.weights]:
            total = len(self.weights) + len(newcomers)
            kept = {site: a * len(self.weights) / total for site, a in self.weights.items()}
            weights = dict(sorted((kept | dict.fromkeys(newcomers, 1 / total)).items()))
            confined = confine(np.array(list(weights.values())), *bounds)
            self.weights = dict(zip(weights, confined.tolist(), strict=True))

    def update(
        self,
        before: Mapping[str, float],
        after: Mapping[str, float],
        step: float,
        bounds: Bounds = UNBOUNDED,
        errors: Mapping[str, float] | None = None,
    ) -> None:
        """Take in one round's losses: of the global model, and of each site's trained model.

        Sites that have a gap trade weight among themselves, and the others keep theirs. If they
        all give their gap's standard error, the step is damped.
        """
        self.admit(after, bounds)
        returning = sorted(before.keys() & self.local_losses.keys())
        self.gaps = {site: 0.0 for site in after if site not in self.local_losses}
        self.gaps |= {site: before[site] - self.local_losses[site] for site in returning}
        self.local_losses.update(after)
        if not returning:
            return
        gaps = np.array([self.gaps[site] for site in returning])
        if errors and errors.keys() >= set(returning):
            step *= reliability(gaps, np.array([errors[site] for site in returning]))
        adjusted = adjust(
            np.array([self.weights[site] for site in returning]),
            gaps,
            step,
            tolerance=_ROUNDING * max(abs(before[site]) for site in returning),
        )
        self.weights |= dict(zip(returning, confine(adjusted, *bounds).tolist(), strict=True))


def weighted_median(values: NDArray[Any], weights: Vector) -> NDArray[Any]:
    """Return the value along axis 0 that has half of the weight on either side.

    >>> weighted_median(np.array([1.0, 2.0, 9.0]), weights=np.array([0.2, 0.2, 0.6]))
    array(9.)
    """
    ranked, ends = _rank(values, weights)
    # These differ only where the half falls between two values.
    lower, upper = (
        np.take_along_axis(ranked, (ends >= half).argmax(axis=0, keepdims=True), axis=0)
        for half in (0.5 - _SHARE_ROUNDING, 0.5 + _SHARE_ROUNDING)
    )
    return np.asarray(np.concatenate([lower, upper]).mean(axis=0))


def weighted_trimmed_mean(values: NDArray[Any], weights: Vector, cut: float) -> NDArray[Any]:
    """Return the mean along axis 0, with the share `cut` of the weight taken off either end.

    >>> weighted_trimmed_mean(np.array([1.0, 2.0, 6.0]), np.array([0.25, 0.25, 0.5]), cut=0.25)
    array(4.)
    """
    ranked, ends = _rank(values, weights)
    kept = np.diff(ends.clip(cut, 1 - cut), axis=0, prepend=cut)
    # What rounding leaves of a trimmed value's weight must not let a huge value in.
    kept[kept < _SHARE_ROUNDING] = 0
    return np.asarray((kept * ranked).sum(axis=0) / kept.sum(axis=0))


def _rank(values: NDArray[Any], weights: Vector) -> tuple[NDArray[Any], Vector]:
    """Sort along axis 0, and return with each value the share of the weight up to its end."""
    order = values.argsort(axis=0)
    return np.take_along_axis(values, order, axis=0), (weights / weights.sum())[order].cumsum(0)
