"""A classifier in closed form from the sites' sums, and the same one fitted to a single site.

The features of an image of class c at site i are modelled as

    f = μ_c + o_i + noise,

with a mean for each class, an offset for each site, and noise that all classes share. The offset
stands for the site's stain, camera and habits. Taking it out keeps a class that is common at one
site from being learnt as that site's look.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import scipy.spatial
from numpy.typing import NDArray

from fedsight.algorithms.adaptation import UNKNOWN_CLASS_LOGIT, Typical
from fedsight.algorithms.colours import COLOURS
from fedsight.algorithms.linalg import leading_eigenpairs, pack_symmetric, unpack_symmetric
from fedsight.algorithms.moments import Gaussians, Moments, low_rank
from fedsight.core.arrays import Arrays, Integers, Mask, Matrix, Vector

# What is known beforehand of a site's offset, that it is zero, counts as this many images.
_OFFSET_PRIOR = 3
# Altered views overstate how sites differ.
_VIEW_WEIGHT = 0.5
# Tuning puts the classes in the features' main directions. The others hold less well at a new site,
# so they get this many times the mean variance.
_TUNED_RIDGE = 3
# A smaller part of a class's weight is what rounding leaves of none.
_ROUNDING = 1e-4
HEAD = ("head.weight", "head.bias")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class SiteSums:
    """What a site sends, once, about the (n, d) features of its training images.

    The `arrays` may wait in a file, so the functions here take one site's at a time.
    """

    arrays: Mapping[str, NDArray[Any]]

    @classmethod
    def of(cls, points: Matrix, labels: Integers, num_classes: int, changes: Matrix | None) -> Self:
        """Sum (n, d) features. `changes` are (m, d): those of a view, less those of its image.

        With None in their place, the sums have no covariance.
        """
        moments = Moments.of(points, labels, num_classes)
        parts = {"counts": moments.counts, "sums": moments.sums}
        if changes is not None:
            covariance = moments.covariance()
            covariance += _VIEW_WEIGHT * changes.T @ changes / max(len(changes), 1)
            parts["covariance"] = pack_symmetric(low_rank(covariance, len(points)))
        return cls({name: part.astype(np.float32) for name, part in parts.items()})

    @classmethod
    def with_views(cls, points: Matrix, views: Matrix, labels: Integers, num_classes: int) -> Self:
        """Sum (n, d) tuned features, and those of their views, which count as another site."""
        own, altered = (Moments.of(rows, labels, num_classes) for rows in (points, views))
        covariance = np.mean([own.covariance(), altered.covariance()], axis=0)
        covariance += _TUNED_RIDGE * covariance.diagonal().mean() * np.eye(len(covariance))
        parts = {"counts": own.counts, "sums": own.sums, "view_sums": altered.sums}
        parts["covariance"] = pack_symmetric(low_rank(covariance, len(points)))
        return cls({name: part.astype(np.float32) for name, part in parts.items()})

    @property
    def counts(self) -> Vector:
        """The (C,) numbers of images."""
        return self.arrays["counts"]

    @property
    def sums(self) -> Matrix:
        """The (C, d) sums of each class's features."""
        return self.arrays["sums"]

    @property
    def covariance(self) -> Vector:
        """The (d(d + 1)/2,) upper triangle of the features' covariance within their classes.

        It includes half the covariance of their change under an altered view, and is of low rank.
        """
        return self.arrays["covariance"]

    @property
    def means(self) -> Matrix:
        """The (C, d) class means, with zeros for a class that the site lacks."""
        return np.asarray(self.sums / self.counts.astype(np.float64).clip(min=1)[:, None])

    @property
    def class_shares(self) -> Vector:
        """Each class's part of the site's images."""
        counts = self.counts.astype(np.float64)
        return np.asarray(counts / counts.sum())


def totals_of(sites: Sequence[SiteSums], weights: Sequence[float]) -> Arrays:
    """Return all that the classifier needs, if site i has the weight pᵢ.

    It comes in two steps, each a weighted mean over the sites, which is what masks can give.
    """
    shares = np.divide(weights, sum(weights))
    terms = terms_of_means(sites, shares)
    means, _ = solve_for_means(terms)
    return terms | terms_of_covariance(sites, shares, means, concentration_of(shares))


def classes_of(totals: Arrays, are_findings: bool = False) -> Gaussians:
    """Return the classes as a new site will see them. Those of findings come in pairs."""
    means, held = solve_for_means(totals)
    covariance = unpack_symmetric(totals["covariance"], means.shape[1])
    if are_findings:
        covariance += _spread_of_findings(means, totals["mass"])
    return Gaussians(means, covariance, held)


def _spread_of_findings(means: Matrix, mass: Vector) -> Matrix:
    """Return the covariance of the findings' mean images, which differ only by who labels them.

    If two groups of sites share no finding, the difference in their looks is in the class means and
    not in the offsets. It must count as noise too, or it would move one group's scores for the
    other's findings. Two groups understate their spread threefold, as two sites do.
    """
    weights, pairs = mass.reshape(-1, 1, 2), means.reshape(-1, 2, means.shape[1])
    labelled = weights.sum(axis=(1, 2)) > 0
    centres = (weights @ pairs)[labelled, 0] / weights[labelled].sum(axis=2)
    spread: Matrix = 3 * np.cov(centres, rowvar=False, bias=True)
    return spread


def pool(sites: Sequence[SiteSums], weights: Sequence[float]) -> Gaussians:
    """Return the classes of some sites."""
    return classes_of(totals_of(sites, weights))


def terms_of_means(sites: Sequence[SiteSums], shares: Vector) -> Arrays:
    """Return what it takes to fit the sites' class means m as μ_c + o_i.

    Each of μ and o is a weighted mean of what the other leaves, μ = A(m − o) and o = B(m − μ), and
    putting the second into the first leaves one linear system. Any colours are averaged along.
    """
    sites, shares = _views_as_sites(sites, shares)
    counts = np.array([site.counts for site in sites], np.float64)
    images = counts.sum(axis=1, keepdims=True)
    mass, over_classes = shares[:, None] * counts / images, counts / (images + _OFFSET_PRIOR)
    centred, centre = np.zeros(sites[0].sums.shape), np.zeros(sites[0].sums.shape[1])
    for index, site in enumerate(sites):
        means = site.means
        own_centre = over_classes[index] @ means
        centred += mass[index, :, None] * (means - own_centre)
        centre += shares[index] * own_centre
    terms = {
        "mass": mass.sum(axis=0),
        "coupling": mass.T @ over_classes,
        "centred": centred,
        "centre": centre,
        "over_classes": shares @ over_classes,
    }
    if all(COLOURS in site.arrays for site in sites):
        terms[COLOURS] = np.tensordot(shares, [site.arrays[COLOURS] for site in sites], 1)
    return terms


def solve_for_means(terms: Arrays) -> tuple[Matrix, Mask]:
    """Return the (C, d) class means at a site with the mean offset, and which classes any has."""
    held = terms["mass"] > 0
    mass = np.where(held, terms["mass"], 1)[:, None]
    means = np.linalg.solve(np.eye(len(mass)) - terms["coupling"] / mass, terms["centred"] / mass)
    mean_offset = terms["centre"] - terms["over_classes"] @ means
    return np.where(held[:, None], means + mean_offset, 0), held


def terms_of_covariance(
    sites: Sequence[SiteSums], shares: Vector, means: Matrix, concentration: float
) -> Arrays:
    """Return the upper triangle of the covariance at a new site, and what `without` needs of it.

    A new site's class means differ from the federation's. How is unknown, so it counts as noise,
    in the directions in which the sites' own means differ. Their spread understates it: by
    (K + 1)/(K − 1) for K sites of equal weight, as in any prediction interval.
    """
    sites, shares = _views_as_sites(sites, shares)
    widening = (1 + concentration) / (1 - concentration)
    within = np.zeros(means.shape[1] * (means.shape[1] + 1) // 2)
    contrasts, differences = [], []
    for share, site in zip(shares, sites, strict=True):
        within += share * site.covariance
        apart = site.means - means
        contrasts.append(np.sqrt(widening * share) * _contrasts(apart, site.class_shares))
        differences.append(contrasts[-1] @ apart)
    of_classes, between = np.vstack(contrasts), np.vstack(differences)
    return {
        "covariance": within + pack_symmetric(between.T @ between),
        "cross": of_classes.T @ between,
        "contrasts": of_classes.T @ of_classes,
    }


def _views_as_sites(sites: Sequence[SiteSums], shares: Vector) -> tuple[list[SiteSums], Vector]:
    """Give half of each site's share to its altered views, if the sums have those."""
    if "view_sums" not in sites[0].arrays:
        return list(sites), shares
    views = [
        SiteSums(ChainMap({"sums": s.arrays["view_sums"]}, cast(Arrays, s.arrays))) for s in sites
    ]
    return [*sites, *views], np.tile(shares, 2) / 2


def _contrasts(apart: Matrix, shares: Vector) -> Matrix:
    """Return two rows of weights for (C, d) differences: their mean, and their main contrast.

    With a row for each class, the covariance would span the site's mean of even a small class.
    """
    held, contrast = shares > 0, np.zeros(len(shares))
    rest = np.sqrt(shares[held, None]) * (apart[held] - shares @ apart)
    _, vector = leading_eigenpairs(rest @ rest.T, 1)
    contrast[held] = np.sqrt(shares[held]) * vector[:, 0]
    return np.array([shares, contrast - contrast.sum() * shares])


def without(
    totals: Arrays, site: SiteSums, share: float, concentration: float, are_findings: bool = False
) -> Gaussians:
    """Return the classes of the other sites. Only the site itself knows what to take out."""
    means, _ = solve_for_means(totals)
    own = terms_of_means([site], np.array([share]))
    own |= terms_of_covariance([site], np.array([share]), means, concentration)
    others = {name: (totals[name] - own[name]) / (1 - share) for name in own}
    # Of a class that only this site has, rounding errors are left.
    is_left = others["mass"] > _ROUNDING * totals["mass"]
    for name in ("mass", "coupling", "centred"):
        others[name][~is_left] = 0
    classes = classes_of(others, are_findings)
    # The other sites' spread is around means that this site has moved, so it holds its look.
    move = classes.means - means
    overlap = move.T @ (others["cross"] - others["contrasts"] @ move / 2)
    return replace(classes, covariance=classes.covariance - overlap - overlap.T)


def shapes_of_terms(num_classes: int, width: int) -> tuple[Shapes, Shapes]:
    """Return the shapes that `terms_of_means` and `terms_of_covariance` give."""
    by_class, by_pair, means = (num_classes,), (num_classes, num_classes), (num_classes, width)
    first: Shapes = {"mass": by_class, "over_classes": by_class, "coupling": by_pair}
    second: Shapes = {"covariance": (width * (width + 1) // 2,), "contrasts": by_pair}
    return first | {"centred": means, "centre": (width,)}, second | {"cross": means}


def mean_features(terms: Arrays) -> Vector:
    """Return the weighted mean of the sites' features."""
    return np.asarray(terms["centre"] / terms["over_classes"].sum())


def concentration_of(shares: Vector) -> float:
    """Return 1/K for K sites of equal weight, and never that of fewer than two."""
    return min(float(shares @ shares), 0.5)


def fit_alone(points: Matrix, labels: Integers, num_classes: int) -> Gaussians:
    """Return the classes of a site that has only its own images."""
    return Moments.of(points, labels, num_classes).gaussians()


def distances(classes: Gaussians, points: Matrix) -> Vector:
    """Return the Mahalanobis distance of each of (n, d) points to the nearest class."""
    points, means = (classes.whiten(rows) for rows in (points, classes.means[classes.held]))
    nearest: Vector = scipy.spatial.distance.cdist(points, means).min(axis=1)
    return nearest


def as_head(classes: Gaussians) -> Arrays:
    """Return the classes' linear discriminant as the tensors of a network's last layer."""
    # Scores count only against each other, and float32 holds them best around zero.
    rows = np.zeros((len(classes.held), classes.means.shape[1] + 1), np.float32)
    known = classes.discriminant().T[classes.held]
    rows[classes.held], rows[~classes.held, -1] = known - known.mean(axis=0), UNKNOWN_CLASS_LOGIT
    return {"head.weight": rows[:, :-1].copy(), "head.bias": rows[:, -1].copy()}


def logits(head: Mapping[str, Matrix], points: Matrix) -> Matrix:
    """Return a head's (n, C) scores for (n, d) features."""
    scores: Matrix = points @ head["head.weight"].T + head["head.bias"]
    return scores


def typical_of(head: Mapping[str, Matrix], means: Matrix, held: Mask) -> Typical:
    """Describe the training images by their (C, d) class means, without giving those away."""
    return Typical.of(logits(head, means), means[held].mean(axis=0))
