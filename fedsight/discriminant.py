"""A classifier in closed form from the sites' sums, and the same one fitted to a single site.

The features of an image of class c at site i are modelled as

    f = μ_c + o_i + noise,

with a mean for each class, an offset for each site, and noise that all classes share. The offset
stands for the site's stain, camera and habits. Taking it out keeps a class that is common at one
site from being learnt as that site's look.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.spatial
from numpy.typing import NDArray
from scipy.special import softmax

from fedsight.arrays import Arrays, Integers, Mask, Matrix, Vector
from fedsight.quotient.linalg import pack_symmetric, unpack_symmetric
from fedsight.quotient.moments import Gaussians, Moments

# What is known beforehand counts as this many images: of a site's offset, that it is zero; and at
# a member site, the federation's mean of each class and its covariance.
_OFFSET_PRIOR, _MEAN_PRIOR, _COVARIANCE_PRIOR = 3, 3, 50
# Guessed classes are often wrong, so against them the federation's means count for more.
_MEAN_PRIOR_WITHOUT_LABELS = 100
_ADAPTATION_STEPS = 10
# Altered views overstate how sites differ.
_VIEW_WEIGHT = 0.5
# Fewer images without labels tell more about their classes than about their site.
FEWEST_TO_ADAPT = 30
# The score of a class that nobody had. It is finite, so that losses stay finite.
_UNKNOWN_CLASS_SCORE = -100.0


@dataclass(frozen=True)
class SiteSums:
    """What a site sends, once, about the (n, d) features of its training images.

    Attributes
    ----------
    counts : (C,)
    sums : (C, d)
        The sum of each class's features.
    covariance : (d(d + 1)/2,)
        The upper triangle of the features' covariance within their classes, plus half that of their
        change under an altered view.
    """

    counts: Vector
    sums: Matrix
    covariance: Vector

    @classmethod
    def of(cls, points: Matrix, labels: Integers, num_classes: int, changes: Matrix) -> Self:
        """Sum (n, d) features. `changes` are (m, d): those of a view, less those of its image."""
        moments = Moments.of(points, labels, num_classes)
        covariance = moments.covariance(shrinkage=0)
        covariance += _VIEW_WEIGHT * changes.T @ changes / max(len(changes), 1)
        parts = (moments.counts, moments.sums, pack_symmetric(covariance))
        return cls(*(part.astype(np.float32) for part in parts))


def pool(sites: Sequence[SiteSums], weights: Sequence[float]) -> Gaussians:
    """Return the classes as a new site will see them, if site i has the weight pᵢ.

    The means and then the covariance each follow from a weighted mean over the sites, which is all
    that secure aggregation can give.
    """
    shares = np.divide(weights, sum(weights))
    means, held = solve_for_means(terms_of_means(sites, shares))
    covariance = covariance_around(means, sites, shares, concentration_of(shares))
    return Gaussians(means, unpack_symmetric(covariance, means.shape[1]), held)


def terms_of_means(sites: Sequence[SiteSums], shares: Vector) -> Arrays:
    """Return the terms for fitting the sites' class means m as μ_c + o_i.

    Each of μ and o is a weighted mean of what the other leaves, μ = A(m − o) and o = B(m − μ), and
    putting the second into the first leaves one linear system.
    """
    counts, site_means, mass = _by_site_and_class(sites, shares)
    over_classes = counts / (counts.sum(axis=1, keepdims=True) + _OFFSET_PRIOR)
    site_centres = np.einsum("sc,scd->sd", over_classes, site_means)
    return {
        "mass": mass.sum(axis=0),
        "coupling": mass.T @ over_classes,
        "centred": np.einsum("sc,scd->cd", mass, site_means) - mass.T @ site_centres,
        "centre": shares @ site_centres,
        "over_classes": shares @ over_classes,
    }


def shapes_of_terms(num_classes: int, width: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes that `terms_of_means` gives."""
    blank = SiteSums(np.ones(num_classes), np.zeros((num_classes, width)), np.zeros(0))
    return {name: term.shape for name, term in terms_of_means([blank], np.ones(1)).items()}


def solve_for_means(terms: Arrays) -> tuple[Matrix, Mask]:
    """Return the (C, d) class means at a site with the mean offset, and which classes any has."""
    held = terms["mass"] > 0
    mass = np.where(held, terms["mass"], 1)[:, None]
    means = scipy.linalg.solve(
        np.eye(len(held)) - terms["coupling"] / mass, terms["centred"] / mass
    )
    mean_offset = terms["centre"] - terms["over_classes"] @ means
    return np.where(held[:, None], means + mean_offset, 0), held


def mean_features(terms: Arrays) -> Vector:
    """Return the weighted mean of the sites' features."""
    return np.asarray(terms["centre"] / terms["over_classes"].sum())


def concentration_of(shares: Vector) -> float:
    """Return 1/K for K sites of equal weight, and never that of fewer than two."""
    return min(float(shares @ shares), 0.5)


def covariance_around(
    means: Matrix, sites: Sequence[SiteSums], shares: Vector, concentration: float
) -> Vector:
    """Return the upper triangle of the covariance at a new site.

    A new site has an offset too. It is unknown, so it counts as noise, with all else that separates
    a site's class mean from the federation's. The sites' own spread understates that: by
    (K + 1)/(K − 1) for K sites of equal weight, as in any prediction interval.
    """
    _, site_means, mass = _by_site_and_class(sites, shares)
    apart = (np.sqrt(mass)[..., None] * (site_means - means))[mass > 0]
    between = apart.T @ apart * (1 + concentration) / (1 - concentration)
    within = sum(share * site.covariance for share, site in zip(shares, sites, strict=True))
    return np.asarray(within + pack_symmetric(between))


def _by_site_and_class(sites: Sequence[SiteSums], shares: Vector) -> tuple[Matrix, Matrix, Matrix]:
    """Return the (K, C) counts, the (K, C, d) means, and the (K, C) parts of the whole weight."""
    counts = np.array([site.counts for site in sites], np.float64)
    site_means = np.array([site.sums for site in sites]) / counts.clip(min=1)[..., None]
    return counts, site_means, shares[:, None] * counts / counts.sum(axis=1, keepdims=True)


def fit_to_labels(federation: Gaussians, points: Matrix, labels: Integers) -> Gaussians:
    """Return a site's own classes, with the federation's as their prior.

    A site with many images gets nearly what it would alone. One with few leans on the federation,
    as every site does for the classes that it lacks.
    """
    own = Moments.of(points, labels, len(federation.means))
    known = federation.held[labels]
    residuals = points[known] - federation.means[labels[known]]
    offset = residuals.sum(axis=0) / (len(residuals) + _OFFSET_PRIOR)

    prior = _MEAN_PRIOR * federation.held
    held = federation.held | (own.counts > 0)
    sums = own.sums + prior[:, None] * (federation.means + offset)
    share = len(points) / (len(points) + _COVARIANCE_PRIOR)
    return Gaussians(
        sums / np.where(held, own.counts + prior, 1)[:, None],
        share * own.covariance(shrinkage=0) + (1 - share) * federation.covariance,
        held,
    )


def fit_without_labels(federation: Gaussians, points: Matrix) -> Gaussians:
    """Return the federation's classes, moved to where a new site's (n, d) features lie.

    This is expectation maximisation: guess the classes, and take the mean of what they leave. It
    starts from no offset, so that images which the model already knows stay where they are. At the
    end, each class moves a little further, towards the images that are taken for it.
    """
    head, offset = as_head(federation), np.zeros(points.shape[1])
    for _ in range(_ADAPTATION_STEPS):
        guesses = softmax(logits(head, points - offset), axis=1)
        offset = (points - guesses @ federation.means).mean(axis=0)
    sums = guesses.T @ points + _MEAN_PRIOR_WITHOUT_LABELS * (federation.means + offset)
    counts = guesses.sum(axis=0) + _MEAN_PRIOR_WITHOUT_LABELS
    return replace(federation, means=sums / counts[:, None])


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
    rows[classes.held], rows[~classes.held, -1] = known - known.mean(axis=0), _UNKNOWN_CLASS_SCORE
    return {"head.weight": rows[:, :-1].copy(), "head.bias": rows[:, -1].copy()}


def logits(head: Mapping[str, Matrix], points: Matrix) -> Matrix:
    """Return a head's (n, C) scores for (n, d) features."""
    scores: Matrix = points @ head["head.weight"].T + head["head.bias"]
    return scores


def to_arrays(classes: Gaussians) -> Arrays:
    """Return the classes in the form that is sent and stored."""
    return {
        "means": classes.means.astype(np.float32),
        "covariance": pack_symmetric(classes.covariance).astype(np.float32),
        "held": classes.held,
    }


def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> Gaussians:
    """Undo `to_arrays`."""
    means = arrays["means"].astype(np.float64)
    return Gaussians(means, unpack_symmetric(arrays["covariance"], means.shape[1]), arrays["held"])
