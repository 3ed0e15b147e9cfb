"""Fitting a shared linear head to one site, from that head's logits and the site's own images.

Nothing else of the federation is needed, so a model can be adapted without its sites' statistics.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_softmax

from fedsight.arrays import Arrays, Integers, Mask, Matrix, Vector
from fedsight.quotient.moments import Moments, shrunk

# The shared logits are scaled to this spread at the site. A surer head could not be corrected.
_SPREAD_OF_LOGITS = 1.5
_WEIGHT_PENALTY, _BIAS_PENALTY = 0.04, 0.1
# That the features vary alike in all directions counts as this many images.
_COVARIANCE_PRIOR = 50
_MOST_STEPS = 200
_TINY = 1e-9
# The logit of a class that nobody had. It is finite, so that losses stay finite.
UNKNOWN_CLASS_LOGIT = -100.0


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

    def __call__(self, logits: Matrix, points: Matrix) -> Matrix:
        """Return the site's (n, C) logits."""
        shared = np.where(np.isfinite(logits), logits, 0)
        corrected: Matrix = shared @ self.mix + points @ self.weights + self.biases
        return corrected

    def applied_to(self, head: Arrays) -> Arrays:
        """Return the site's head, if the shared one takes the same points."""
        weights = self.mix.T @ head["head.weight"] + self.weights.T
        (biases,) = self(head["head.bias"][None], np.zeros((1, len(self.weights))))
        return {"head.weight": weights.astype(np.float32), "head.bias": biases.astype(np.float32)}


def fit_to_labels(logits: Matrix, points: Matrix, labels: Integers) -> Correction:
    """Correct the shared head's (n, C) logits for (n, d) labelled points.

    This is a logistic regression in the site's whitened features, with a penalty that pulls it to
    zero. A site with many images gets nearly what it would alone, and one with few leans on the
    shared head, as every site does for the classes that it lacks. All classes count alike.
    """
    num_classes, known = logits.shape[1], known_classes(logits)
    held = np.bincount(labels, minlength=num_classes) > 0
    # Each logit is taken against the mean of the known classes. An unknown class starts there.
    mix = np.diag(1.0 * known) - np.outer(known, known) / max(known.sum(), 1)
    shared = np.where(known, logits, 0) @ mix
    scale = _SPREAD_OF_LOGITS / max(np.sqrt(shared.var(axis=0).sum() / num_classes), _TINY)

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
    within = Moments.of(points, labels, num_classes).covariance(shrinkage=0)
    covariance = share * within + (1 - share) * points.var(axis=0).mean() * np.eye(width)
    root = scipy.linalg.cholesky(shrunk(covariance))
    whitening: Matrix = scipy.linalg.lapack.dtrtri(root)[0] / np.sqrt(width)
    return whitening


def _regress(points: Matrix, offsets: Matrix, labels: Integers) -> Matrix:
    """Return the (d + 1, C) weights and biases that are best added to (n, C) logits."""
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
