"""Fitting a shared linear head to one site, from that head's logits and the site's own images.

Nothing else of the federation is needed, so a model can be adapted without its sites' statistics.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from fedsight.algorithms.colours import difference
from fedsight.algorithms.linalg import leading_eigenpairs, unit_rows
from fedsight.algorithms.moments import Moments, shrunk
from fedsight.core.arrays import Arrays, Integers, Mask, Matrix, Vector

# The shared logits are scaled to this spread at the site. A surer head could not be corrected.
_SPREAD_OF_LOGITS = 1.5
_WEIGHT_PENALTY, _BIAS_PENALTY = 0.04, 0.1
# That the features vary alike in all directions counts as this many images.
_COVARIANCE_PRIOR = 50
_MOST_STEPS = 200
_TINY = 1e-9
# Fewer images without labels tell more about their classes than about their site.
FEWEST_TO_ADAPT = 30
# Evidence of a shift, as squared lengths. The first is a part of the features' spread at the site,
# and the other two of the spread of the classes' typical logits.
_LEAST_CHANGE_OF_LOOK, _LEAST_UNEXPLAINED_SHIFT, _LEAST_SPREAD = 0.5, 0.04, 0.4
# At a new site a head is too sure, which would make the class shares look more even than they are.
_TEMPERATURE_FOR_SHARES = 3
_SHIFT_STEPS = 15
# Clusters are sought in at most this many of the features' main directions. Each direction needs
# some images, and each class some directions.
_MOST_DIRECTIONS, _IMAGES_FOR_A_DIRECTION, _DIRECTIONS_FOR_A_CLASS = 24, 5, 2
# The head's answers must explain this part of the features' variance, or the clusters may not be
# the classes. The new answers must explain so many times as much, or the head was right already.
_LEAST_EXPLAINED, _CLEARLY_MORE = 0.25, 1.03
# That a cluster lies at the site's mean counts as this many images.
_CLUSTER_PRIOR, _CLUSTER_RIDGE, _FIRST_SHARPNESS, _CLUSTER_STEPS = 3, 0.3, 4, 20
# A match of colours is tried on so many images, since each must be encoded again.
IMAGES_TO_TRY_A_MATCH = 100
# What a match of colours may make of the distances from the training images' mean and classes.
_CLEARLY_NEARER, _NO_FURTHER = (0.9, 0.9), (1.05, 1.15)
# Classes that are no more uneven than this seldom pass for another look, or move a site's
# colours by a whole spread.
_MOST_OF_ONE_CLASS, _FAR_COLOURS = 2 / 3, 1
# The logit of a class that nobody had. It is finite, so that losses stay finite.
UNKNOWN_CLASS_LOGIT = -100.0
TYPICAL = "typical."


@dataclass(frozen=True)
class Correction:
    """A site's logits, as a linear function of the shared logits and of its features.

    Attributes
    ----------
    mix : (C, C)
    weights : (d, C)
    biases : (C,)
    """

    mix: Matrix
    weights: Matrix
    biases: Vector

    @classmethod
    def none(cls, width: int, count: int) -> Self:
        """Return the one that changes none of `count` logits."""
        return cls(np.eye(count), np.zeros((width, count)), np.zeros(count))

    def __call__(self, logits: Matrix, points: Matrix) -> Matrix:
        """Return the site's (n, C) logits."""
        shared = np.where(np.isfinite(logits), logits, 0)
        corrected: Matrix = shared @ self.mix + points @ self.weights + self.biases
        return corrected

    def after(self, shift: "Shift") -> Self:
        """Return the correction of the shared logits, if this is one of those less a shift."""
        return replace(self, biases=self.biases - shift.offset @ self.mix)

    def fold(self, weights: Matrix, biases: Vector) -> tuple[Matrix, Vector]:
        """Return the site's (d, C) weights and (C,) biases, given those of the shared head."""
        (own_biases,) = self(biases[None], np.zeros((1, len(weights))))
        return weights @ self.mix + self.weights, own_biases

    def applied_to(self, head: Arrays) -> Arrays:
        """Fold it into the tensors of a network's last layer."""
        weights, biases = self.fold(head["head.weight"].T, head["head.bias"])
        own = {"head.weight": weights.T, "head.bias": biases}
        return {name: array.astype(np.float32, order="C") for name, array in own.items()}


@dataclass(frozen=True)
class Typical:
    """What a model knows of its training images. It is too coarse to tell which they were.

    Attributes
    ----------
    logits : (C, C)
        The logits of each class's mean.
    direction : (d,)
        That of the mean features, rounded far more than one image can move it. It is scaled so
        that its product with a unit vector is about that vector's cosine with the exact mean.
    colours : (2, 3)
        Those of an average training site, if the model may be given a match to them.
    """

    logits: Matrix
    direction: Vector
    colours: Matrix | None = None

    @classmethod
    def of(cls, logits: Matrix, mean_features: Vector) -> Self:
        """Describe the training images."""
        (exact,) = unit_rows(mean_features[None])
        rounded = np.rint(exact * np.sqrt(len(exact)))
        length = max(rounded @ exact, _TINY)
        return cls(logits.astype(np.float32), (rounded / length).astype(np.float32))

    def distances(self, features: Matrix) -> Vector:
        """Return how far the directions of (n, d) features are from the training images' mean."""
        apart = unit_rows(features) - unit_rows(self.direction[None])
        return np.asarray(np.linalg.norm(apart, axis=1))

    def corrected(self, correct: Correction, points: Matrix, labels: Integers) -> Self:
        """Return it for the head that was fitted to these labelled points."""
        own = Moments.of(points, labels, len(self.logits))
        means = np.where(own.counts[:, None] > 0, own.means, points.mean(axis=0))
        return replace(self, logits=correct(self.logits, means).astype(np.float32))

    def tensors(self, prefix: str = TYPICAL) -> Arrays:
        """Return the tensors that a model stores."""
        return {prefix + name: array for name, array in vars(self).items() if array is not None}

    @classmethod
    def take_from(cls, tensors: Arrays, prefix: str = TYPICAL) -> Self | None:
        """Undo `tensors`, and leave the model's others."""
        if f"{prefix}logits" not in tensors:
            return None
        logits, direction = tensors.pop(f"{prefix}logits"), tensors.pop(f"{prefix}direction")
        return cls(logits, direction, tensors.pop(f"{prefix}colours", None))


@dataclass(frozen=True)
class Shift:
    """What a site's look adds to each class's logit, and the classes' shares there. Both (C,)."""

    offset: Vector
    shares: Vector

    def correction(self, width: int) -> Correction:
        """Return the correction that takes the offset away."""
        return Correction.none(width, len(self.offset)).after(self)


def find_shift(logits: Matrix, features: Matrix, typical: Typical) -> Shift | None:
    """Return how a site shifts the shared head's (n, C) logits, or None if it may not.

    One common class moves the mean logits just as another camera does. So the site's (n, d)
    features must differ clearly from the training images', its logits and its answers must spread
    as several classes would, and no class shares may explain their mean. Even then the answers keep
    equal priors, since the shares are only a guess.
    """
    if not _looks_new(logits, features, typical):
        return None
    known, (scores, means) = known_classes(logits), _centred(logits, typical)
    unexplained, _ = _expect_and_maximise(scores, means, with_shares=True)
    between_classes = means.var(axis=0).sum()
    if (
        scores.var(axis=0).sum() < _LEAST_SPREAD * between_classes
        or unexplained @ unexplained <= _LEAST_UNEXPLAINED_SHIFT * between_classes
    ):
        return None
    shift = Shift(np.zeros(len(known)), np.zeros(len(known)))
    shift.offset[known], shift.shares[known] = _expect_and_maximise(scores, means, False)
    return shift


class UnlabelledFit(NamedTuple):
    """A head's correction for a site that has no labels, and the classes' (C,) shares there."""

    correction: Correction
    shares: Vector


def fit_to_clusters(
    logits: Matrix, points: Matrix, typical: Typical, shift: Shift | None
) -> UnlabelledFit | None:
    """Fit a Gaussian to each class of a new site's (n, d) points, or return None if it may not.

    Tuning puts the classes in the features' main directions. They still form clusters there at a
    new site, but the head's borders cut through them. So its (n, C) logits, less any `shift`, are
    only each image's prior. The new logits have their spread, for which the model was calibrated.
    """
    known = known_classes(logits)
    count = min(_MOST_DIRECTIONS, len(points) // _IMAGES_FOR_A_DIRECTION, points.shape[1])
    if count < _DIRECTIONS_FOR_A_CLASS * known.sum() or not _looks_new(logits, points, typical):
        return None
    mix = _against_the_mean(known)
    shared = (np.where(known, logits - (shift.offset if shift else 0), 0) @ mix)[:, known]
    centre, (_, directions) = points.mean(axis=0), leading_eigenpairs(np.cov(points.T), count)
    along, prior = (points - centre) @ directions, shared / _spread(shared)
    slopes, offsets, found = _fit_mixture(along, prior)
    own = prior + along @ slopes + offsets
    before, after = (_explained(points, scores.argmax(axis=1)) for scores in (shared, own))
    if before < _LEAST_EXPLAINED or after < _CLEARLY_MORE * before:
        return None

    scale = _spread(shared) / _spread(own)
    weights, shares = np.zeros((len(centre), len(known))), np.zeros(len(known))
    weights[:, known], shares[known] = scale * directions @ slopes, found
    biases = np.full(len(known), UNKNOWN_CLASS_LOGIT)
    biases[known] = scale * offsets - centre @ weights[:, known]
    correction = Correction(scale / _spread(shared) * mix, weights, biases)
    return UnlabelledFit(correction.after(shift) if shift else correction, shares)


def _fit_mixture(points: Matrix, prior: Matrix) -> tuple[Matrix, Vector, Vector]:
    """Return the weights and biases to add to (n, C) logits, and the classes' shares, by EM.

    The fit needs the shares, or it would split a common class. The biases leave them out.
    """
    members = softmax(_FIRST_SHARPNESS * prior, axis=1)
    for _ in range(_CLUSTER_STEPS):
        sizes, sums = members.sum(axis=0), members.T @ points
        means = sums / (sizes[:, None] + _CLUSTER_PRIOR)
        within = (points.T @ points - means.T @ sums) / len(points)
        within += _CLUSTER_RIDGE * within.diagonal().mean() * np.eye(len(within))
        weights = np.linalg.solve(within, means.T)
        biases = -np.vecdot(means, weights.T) / 2
        members = softmax(prior + points @ weights + biases + np.log(sizes + 1), axis=1)
    return weights, biases, members.mean(axis=0)


def _explained(points: Matrix, answers: Integers) -> float:
    """Return the part of the points' variance that lies between those with different answers."""
    within = Moments.of(points, answers, answers.max() + 1).covariance()
    return float(1 - np.trace(within) / points.var(axis=0).sum())


def _spread(logits: Matrix) -> float:
    """Return how far (n, C) logits typically vary over the images, against each image's mean."""
    return float(np.sqrt((logits - logits.mean(axis=1, keepdims=True)).var(axis=0).mean()))


def _against_the_mean(known: Mask) -> Matrix:
    """Return the (C, C) map that takes logits against the known classes' mean, and others to 0."""
    mix: Matrix = np.diag(1.0 * known) - np.outer(known, known) / max(known.sum(), 1)
    return mix


def _looks_new(logits: Matrix, features: Matrix, typical: Typical) -> bool:
    """Tell whether enough images differ clearly from the training images, and in their answers."""
    return (
        len(logits) >= FEWEST_TO_ADAPT
        and _is_mixed(logits)
        and _change_of_look(features, typical) >= _LEAST_CHANGE_OF_LOOK
    )


def keeps_match(
    matched: Matrix,
    usual: Matrix,
    colours: Matrix,
    logits_of: Callable[[Any], Matrix],
    typical: Typical,
) -> bool:
    """Tell from a site's (n, d) features, with and without a match of its `colours`, if to keep it.

    They must come clearly nearer to the training images. A tuned encoder's features hardly show a
    site's look, so where the colours are far off, it is enough that they move no further away.
    Where colour tells the class, though, a match turns one common class into another. So the
    answers must spread over the classes, and for that weaker evidence, already without the match.
    """
    assert typical.colours is not None

    def describe(features: Matrix) -> tuple[Vector, bool]:
        scores, means = _centred(logits_of(features), typical)
        to_a_class = cdist(scores, means, "sqeuclidean").min(axis=1)
        return np.array([typical.distances(features).mean(), to_a_class.mean()]), _is_mixed(scores)

    (after, is_mixed), (before, was_mixed) = describe(matched), describe(usual)
    if was_mixed and difference(colours, typical.colours) > _FAR_COLOURS:
        return bool(np.all(after < before * _NO_FURTHER))
    return bool((was_mixed or is_mixed) and np.all(after < before * _CLEARLY_NEARER))


def _is_mixed(logits: Matrix) -> bool:
    """Tell whether the answers spread over the classes."""
    return bool(np.bincount(logits.argmax(axis=1)).max() <= _MOST_OF_ONE_CLASS * len(logits))


def _centred(logits: Matrix, typical: Typical) -> tuple[Matrix, Matrix]:
    """Return the known classes' logits, each row around its mean: of images, and of the classes."""
    known = known_classes(logits)
    scores, means = logits[:, known], typical.logits[np.ix_(known, known)]
    return scores - scores.mean(axis=1, keepdims=True), means - means.mean(axis=1, keepdims=True)


def _change_of_look(features: Matrix, typical: Typical) -> float:
    """Return the squared distance between the two means, over the site's own variance."""
    points = unit_rows(features)
    mean = points.mean(axis=0)
    length = np.linalg.norm(mean)
    apart = 2 * length * (length - mean @ typical.direction)
    return float(apart / max(points.var(axis=0).sum(), _TINY))


def _expect_and_maximise(logits: Matrix, means: Matrix, with_shares: bool) -> tuple[Vector, Vector]:
    """Guess the classes, take the mean of what they leave as the offset, and repeat.

    It starts from no offset, so images that the head already knows stay where they are.
    """
    offset, priors = np.zeros(len(means)), np.zeros(len(means))
    temperature = _TEMPERATURE_FOR_SHARES if with_shares else 1
    for _ in range(_SHIFT_STEPS):
        shares = softmax((logits - offset) / temperature + priors, axis=1).mean(axis=0)
        offset = logits.mean(axis=0) - shares @ means
        if with_shares:
            priors = np.log(shares + _TINY)
    return offset, shares


def fit_to_labels(logits: Matrix, points: Matrix, labels: Integers) -> Correction:
    """Correct the shared head's (n, C) logits for (n, d) labelled points.

    This is a logistic regression in the site's whitened features, with a penalty that pulls it to
    zero. A site with many images gets nearly what it would alone, and one with few leans on the
    shared head, as every site does for the classes that it lacks. All classes count alike.
    """
    num_classes, known = logits.shape[1], known_classes(logits)
    held = np.bincount(labels, minlength=num_classes) > 0
    mix = _against_the_mean(known)
    shared = np.where(known, logits, 0) @ mix
    scale = _SPREAD_OF_LOGITS / max(_spread(shared), _TINY)

    centre, whitening = points.mean(axis=0), _whitening(points, labels, num_classes)
    own = _regress(
        (points - centre) @ whitening, scale * shared[:, held], held.cumsum()[labels] - 1
    )
    weights, biases = np.zeros((points.shape[1], num_classes)), np.zeros(num_classes)
    weights[:, held] = whitening @ own[:-1]
    biases[held] = own[-1] - centre @ weights[:, held]
    biases[~known & ~held] = UNKNOWN_CLASS_LOGIT
    return Correction(scale * mix, weights, biases)


def known_classes(logits: Matrix) -> Mask:
    """Mark the classes that the head can answer."""
    known: Mask = (np.isfinite(logits) & (logits != UNKNOWN_CLASS_LOGIT)).any(axis=0)
    return known


def _whitening(points: Matrix, labels: Integers, num_classes: int) -> Matrix:
    """Return the (d, d) map under which points lie at about 1 from their class's mean."""
    count, width = points.shape
    share = count / (count + _COVARIANCE_PRIOR)
    within = Moments.of(points, labels, num_classes).covariance()
    covariance = share * within + (1 - share) * points.var(axis=0).mean() * np.eye(width)
    root = scipy.linalg.cholesky(shrunk(covariance))
    whitening: Matrix = scipy.linalg.lapack.dtrtri(root)[0] / np.sqrt(width)
    return whitening


def _regress(points: Matrix, offsets: Matrix, labels: Integers) -> Matrix:
    """Return the (d + 1, C) weights and biases that are best added to (n, C) logits."""
    if len(points) < points.shape[1]:  # The best weights lie in the points' span.
        basis, coordinates = np.linalg.qr(points.T)
        within = _regress(coordinates.T, offsets, labels)
        return np.vstack([basis @ within[:-1], within[-1]])
    inputs = np.column_stack([points, np.ones(len(points))])
    shape, counts = (inputs.shape[1], offsets.shape[1]), np.bincount(labels)
    balance = (counts.mean() / counts[labels])[:, None]
    targets = np.eye(len(counts))[labels]
    penalties = np.append(np.full(points.shape[1], _WEIGHT_PENALTY), _BIAS_PENALTY)[:, None]

    def loss_and_gradient(flat: Vector) -> tuple[float, Vector]:
        weights = flat.reshape(shape)
        logs = log_softmax(offsets + inputs @ weights, axis=1)
        loss = np.sum(penalties * weights**2) / 2 - np.sum(balance * targets * logs)
        gradient = penalties * weights + inputs.T @ (balance * (np.exp(logs) - targets))
        return loss, gradient.ravel()

    start, options = np.zeros(np.prod(shape)), {"maxiter": _MOST_STEPS}
    found = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    )
    weights: Matrix = found.x.reshape(shape)
    return weights
