"""The rule of Generalization Adjustment (Zhang et al., CVPR 2023), and the state that it keeps.

Site i's gap Gᵢ is the global model's loss there, less the loss of the model that the site trained
the round before. With μ the mean gap and d the step size, round r of R moves the site's weight by

    aᵢ ← aᵢ + (Gᵢ − μ) / maxⱼ(Gⱼ − μ) · (1 − r/R) · d

and then the weights are clipped at 0 and normalised. `adjust` and `decayed` are this formula.
`reliability`, `confine` and `look_like_sums` are not in the paper.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fedsight.core.arrays import Vector

# A floor and a cap on each weight.
Bounds = tuple[float, float]

UNBOUNDED = (0.0, 1.0)
# Sites compute losses in float32, so gaps closer than this share of a loss differ by rounding.
_ROUNDING = 1e-6
# Guessing among 22,000 classes costs this much cross-entropy for each image.
_LARGEST_MEAN_LOSS = 10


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


def decayed(step_size: float, r: int, num_rounds: int) -> float:
    """Return the step of round r, which counts from 0.

    >>> decayed(0.2, r=3, num_rounds=4)
    0.05
    """
    return max(1 - r / num_rounds, 0) * step_size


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


def look_like_sums(losses: Vector, counts: Vector) -> bool:
    """Tell whether one model's losses at several sites are sums over examples, and not means.

    They are if they are too large for means, and agree better once each is divided by its count.

    >>> look_like_sums(losses=np.array([21.0, 170.0]), counts=np.array([10, 100]))
    True
    """
    if losses.min() <= 0 or np.exp(np.log(losses).mean()) <= _LARGEST_MEAN_LOSS:
        return False
    return bool(np.log(losses / counts).std() < np.log(losses).std() - _ROUNDING)


@dataclass
class Losses:
    """One round's losses by site. A site whose evaluation failed lacks that loss.

    Attributes
    ----------
    before, after
        The loss of the global model, and of the model that the site trained from it.
    gap_errors
        The standard error of the gap, at the sites that report one.
    counts
        The number of examples that each site has reported with its losses.
    """

    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    gap_errors: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Gaps:
    """The gaps of the sites that have trained before, and their standard errors if all have one.

    Gaps that differ by no more than `tolerance` count as equal.
    """

    sites: list[str]
    values: Vector
    errors: Vector | None
    tolerance: float


@dataclass
class GaState:
    """All that GA remembers. The server keeps it, so the sites need no state.

    Attributes
    ----------
    weights
        The weight of every site seen so far. They sum to 1.
    gaps
        The gap of each site that was measured in the latest round. A site's first gap is 0.
    local_losses
        Each site's loss on the last model that it trained.
    round
        The number of the latest round, counted from 1.
    """

    weights: dict[str, float] = field(default_factory=dict)
    gaps: dict[str, float] = field(default_factory=dict)
    local_losses: dict[str, float] = field(default_factory=dict)
    round: int = 0

    def measure_gaps(self, losses: Losses, are_sums: bool = False) -> Gaps:
        """Return this round's gaps for one example, and keep its local losses for the next's."""
        sites = sorted(losses.before.keys() & self.local_losses.keys())
        self.gaps = {site: 0.0 for site in losses.after if site not in self.local_losses}
        unit = {site: losses.counts.get(site, 1) if are_sums else 1 for site in sites}
        self.gaps |= {s: (losses.before[s] - self.local_losses[s]) / unit[s] for s in sites}
        self.local_losses |= losses.after
        errors = [losses.gap_errors[s] / unit[s] for s in sites if s in losses.gap_errors]
        return Gaps(
            sites,
            np.array([self.gaps[site] for site in sites]),
            np.array(errors) if len(errors) == len(sites) else None,
            _ROUNDING * max((abs(losses.before[site]) / unit[site] for site in sites), default=0),
        )

    def adjust_weights(self, gaps: Gaps, step: float, bounds: Bounds = UNBOUNDED) -> None:
        """Let the sites that have a gap trade weight among themselves. The others keep theirs."""
        if not gaps.sites:
            return
        if gaps.errors is not None:
            step *= reliability(gaps.values, gaps.errors)
        weights = np.array([self.weights[site] for site in gaps.sites])
        adjusted = confine(adjust(weights, gaps.values, step, gaps.tolerance), *bounds)
        self.weights |= dict(zip(gaps.sites, adjusted.tolist(), strict=True))

    def add_sites(self, sites: Iterable[str], bounds: Bounds = UNBOUNDED) -> None:
        """Start each of these sites that is new at the mean weight."""
        if newcomers := [site for site in sites if site not in self.weights]:
            total = len(self.weights) + len(newcomers)
            kept = {site: a * len(self.weights) / total for site, a in self.weights.items()}
            weights = dict(sorted((kept | dict.fromkeys(newcomers, 1 / total)).items()))
            confined = confine(np.array(list(weights.values())), *bounds)
            self.weights = dict(zip(weights, confined.tolist(), strict=True))
