"""Telling a broken site from one that only differs.

Agreeing little with the other sites proves nothing, since an honest lab with another stain does
that too. It only draws a warning. A site is left out if its summary also shows, beyond chance, a
fault that no change of look explains:

- Its own classes hardly differ from each other, as with shuffled labels.
- They differ far less than elsewhere, and in no way that others share, as with a random encoder.
- They match the other sites' classes well, but under other names.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import ncfdtr, stdtrit

from fedsight.algorithms.fedq.geometry import (
    estimate_reliabilities,
    pool_profiles,
    standardise_gram,
)
from fedsight.algorithms.fedq.summary import Summary, present
from fedsight.core.arrays import Integers, Matrix, Vector

# Shares of the other sites' median.
_LOW_AGREEMENT, _NO_AGREEMENT = 0.4, 0.2
_LOW_SEPARATION, _NO_SEPARATION = 0.5, 0.25
# A site is judged only against at least this many others.
_FEWEST_OTHERS = 2
# With less evidence than this, a figure is mostly chance.
_FEWEST_IMAGES_BESIDE_LARGEST_CLASS = 5
_FEWEST_CLASSES_TO_CORRELATE = 20
# How often chance may pass for evidence.
_RISK = 0.001
# A profile counts as this many independent numbers: the fewest that real sites' were worth.
_DIMENSIONS = 12
# Sites that agree less than this are no standard for the names of the classes.
_CLEAR_AGREEMENT = 0.4
_SHARE_REGAINED_BY_RENAMING = 0.6

_ALIKE = "its classes hardly differ from each other, as with shuffled labels or a random encoder"
_FOREIGN = "its classes differ little, and in no way that other sites' do, as with a random encoder"
_RENAMED = "its classes match the other sites' under other names, as with swapped labels"
_UNRELATED = "its classes relate to each other as at no other site"
_DISAGREES = "its classes agree little with the other sites'"


@dataclass(frozen=True)
class Suspicion:
    """What is odd about a site, and whether the evidence is enough to leave it out."""

    reason: str
    is_sure: bool = False


def find_suspects(summaries: Mapping[str, Summary]) -> dict[str, Suspicion]:
    """Return what is odd about each site that stands out, in the order of the summaries."""
    rest = dict(summaries)
    found: dict[str, Suspicion] = {}
    while rest:
        sites = list(rest.values())
        judge = _judge_by_geometry if sites[0].profiles is None else _judge_by_profiles
        odd = {name: own for name, own in zip(rest, judge(sites), strict=True) if own}
        if not (broken := [name for name, own in odd.items() if own.is_sure]):
            found |= odd
            break
        # A broken site makes others look odd, the more so the larger it is. So it goes first.
        worst = max(broken, key=lambda name: rest[name].counts.sum())
        found[worst] = odd[worst]
        del rest[worst]
    return {name: found[name] for name in summaries if name in found}


def _judge_by_profiles(sites: Sequence[Summary]) -> list[Suspicion | None]:
    sums, counts = pool_profiles(sites)
    matches = [_Match.of(own, sums - own.profile_sums(), counts - own.counts) for own in sites]
    agreements = np.array([match.slope() if match else np.nan for match in matches])
    variances = [Variances.of(site) for site in sites]
    separations = np.array([own.separation if own else np.nan for own in variances])

    def judge(site: int, match: _Match) -> Suspicion | None:
        # A slope above 1 only shows that a broken site has blurred the others' profiles.
        usual = np.minimum(_median_of_others(agreements, site), 1)
        disagrees = agreements[site] < np.fmax(_LOW_AGREEMENT * usual, 0)
        own, usual_separation = variances[site], _median_of_others(separations, site)
        is_alike = separations[site] < _NO_SEPARATION * usual_separation
        if not disagrees:
            return Suspicion(_ALIKE) if is_alike else None
        if own and own.chance_if(_NO_SEPARATION * usual_separation) < _RISK:
            return Suspicion(_ALIKE, is_sure=True)
        if usual > _CLEAR_AGREEMENT:
            is_weak = separations[site] < _LOW_SEPARATION * usual_separation
            if is_weak and match.highest_slope() < _NO_AGREEMENT * usual:
                return Suspicion(_FOREIGN, is_sure=True)
            if not is_alike and match.best_slope() > _SHARE_REGAINED_BY_RENAMING * usual:
                return Suspicion(_RENAMED, is_sure=True)
        return Suspicion(_ALIKE if is_alike else _DISAGREES)

    return [judge(site, match) if match else None for site, match in enumerate(matches)]


def _judge_by_geometry(sites: Sequence[Summary]) -> list[Suspicion | None]:
    """Without anchors there is only the reliability, which needs many classes to mean anything."""
    enough = [len(site.held) >= _FEWEST_CLASSES_TO_CORRELATE for site in sites]
    reliabilities = estimate_reliabilities([standardise_gram(site) for site in sites])
    reliabilities = np.where(enough, reliabilities, np.nan)

    def judge(site: int) -> Suspicion | None:
        usual = _median_of_others(reliabilities, site)
        if not reliabilities[site] < _LOW_AGREEMENT * usual:
            return None
        return Suspicion(_UNRELATED, is_sure=usual > _CLEAR_AGREEMENT / 2)

    return [judge(site) for site in range(len(sites))]


def _median_of_others(values: Vector, site: int) -> float:
    """Return NaN, which fails every comparison, if too few other sites have a value."""
    others = np.delete(values, site)
    others = others[np.isfinite(others)]
    return float(np.median(others)) if len(others) >= _FEWEST_OTHERS else np.nan


@dataclass(frozen=True)
class Variances:
    """The one-way analysis of variance of a site's profiles.

    Attributes
    ----------
    ratio
        The F statistic: the mean square between the classes over that within them.
    freedom : (2,)
        The degrees of freedom of those two.
    per_class
        The images of a class, if all classes had equally many.
    """

    ratio: float
    freedom: Vector
    per_class: float

    @classmethod
    def of(cls, summary: Summary) -> Self | None:
        """Analyse a summary, unless it has too few images or they have no spread."""
        counts, scatter = summary.counts[summary.held].astype(np.float64), summary.scatter()
        images, classes = counts.sum(), len(counts)
        if not 1 < classes < images or scatter[1] <= 0:
            return None
        freedom = np.array([classes - 1, images - classes])
        between, within = scatter / freedom
        return cls(between / within, freedom, (images - counts @ counts / images) / (classes - 1))

    @property
    def separation(self) -> float:
        """The variance of the classes' true means over that within a class. Chance gives 0."""
        return (self.ratio - 1) / self.per_class

    def chance_if(self, separation: float) -> float:
        """Return the chance of so small an F statistic at a site with this true separation."""
        between, within = _DIMENSIONS * self.freedom
        return float(ncfdtr(between, within, between * self.per_class * separation, self.ratio))


@dataclass(frozen=True)
class _Match:
    """The (k, m) profiles of the classes that a site shares with the others."""

    ours: Matrix
    theirs: Matrix
    weights: Vector

    @classmethod
    def of(cls, own: Summary, other_sums: Matrix, other_counts: Integers) -> Self | None:
        shared = (own.counts > 0) & (other_counts > 0)
        weights = 1 / (1 / own.counts[shared] + 1 / other_counts[shared])
        if weights.sum() - weights.max(initial=0) < _FEWEST_IMAGES_BESIDE_LARGEST_CLASS:
            return None
        theirs = other_sums[shared] / other_counts[shared, None]
        return cls(present(own.profiles)[shared], theirs, weights)

    def slope(self, order: Integers | slice = slice(None)) -> float:
        """Regress ours on theirs, each less their mean.

        Taking the means out forgives a site whose images are all shifted. A slope, unlike a
        correlation, forgives one that has few images.
        """
        theirs = self._centred(self.theirs[order])
        variation = self.weights @ np.vecdot(theirs, theirs)
        covariation = self.weights @ np.vecdot(self.ours, theirs)
        return float(covariation / variation) if variation > 0 else np.nan

    def highest_slope(self) -> float:
        """Return an upper confidence bound of the slope, which is wide if there are few classes.

        Each class is one observation, and the error is the sandwich estimate.
        """
        if (freedom := len(self.weights) - 2) < 1:
            return np.inf
        ours, theirs = (self._centred(rows) for rows in (self.ours, self.theirs))
        slope = self.slope()
        errors = self.weights * np.vecdot(ours - slope * theirs, theirs)
        error = np.linalg.norm(errors) / (self.weights @ np.vecdot(theirs, theirs))
        return float(slope + stdtrit(freedom, 1 - _RISK) * error * np.sqrt(1 + 2 / freedom))

    def _centred(self, rows: Matrix) -> Matrix:
        centred: Matrix = rows - np.average(rows, axis=0, weights=self.weights)
        return centred

    def best_slope(self) -> float:
        """Return the slope under the renaming of the classes that fits best."""
        ours, theirs = (rows - rows.mean(axis=0) for rows in (self.ours, self.theirs))
        costs = self.weights[:, None] * cdist(ours, theirs, "sqeuclidean")
        return self.slope(linear_sum_assignment(costs)[1])
