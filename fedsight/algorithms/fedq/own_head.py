"""The classifier that a FedQ site ends with, chosen without its test images.

The candidates are the federation's classifier, the site's own, and a blend: the shared head with a
correction from the site's images. They are compared by cross-validation on the site's training
images. The federation has seen those, so each fold is first taken out of its sums.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedsight.algorithms.adaptation import fit_to_labels
from fedsight.algorithms.fedq.readout import LinearReadout, Pooled, own_head_tensors
from fedsight.algorithms.moments import Moments
from fedsight.core.arrays import Arrays, Integers, Matrix

FOLDS = 5
# A shared head that is right less often than this, against the site alone, is no start for a blend.
_MISLEADING = 0.5

Candidate = Literal["blend", "shared", "alone"]


@dataclass(frozen=True)
class OwnHead:
    """The chosen classifier, and what else the cross-validation found.

    Attributes
    ----------
    choice, candidates
        The winner's name, and each candidate as fitted to all the site's training images.
    tensors
        The winner, as `LinearReadout.of` reads it.
    logits
        Each candidate's (n, C) logits for images that it was fitted without, which can therefore
        calibrate it. It is empty if the site has only one fold.
    """

    choice: Candidate
    candidates: dict[Candidate, LinearReadout]
    tensors: Arrays
    logits: dict[Candidate, Matrix]


def choose_own_head(
    pooled: Pooled, embeddings: Matrix, labels: Integers, folds: Integers, in_model: bool = True
) -> OwnHead:
    """Choose for a site with (n, d) training embeddings, which are `in_model` unless left out."""
    shared = pooled.readout()
    can_validate = len(np.unique(folds)) > 1
    if can_validate and in_model:
        logits = unseen_logits(pooled, embeddings, labels, folds)
    else:
        logits = shared(embeddings)
    points = shared.place(embeddings)
    candidates: dict[Candidate, LinearReadout] = {
        "blend": shared.corrected(fit_to_labels(logits, points, labels)),
        "shared": shared,
        "alone": _alone(pooled, embeddings, labels),
    }
    if not can_validate:
        return OwnHead("shared", candidates, own_head_tensors(pooled.space, None), {})

    scores = {name: logits.copy() for name in candidates}
    for fold in np.unique(folds):
        held, rest = folds == fold, folds != fold
        correct = fit_to_labels(logits[rest], points[rest], labels[rest])
        scores["blend"][held] = correct(logits[held], points[held])
        scores["alone"][held] = _alone(pooled, embeddings[rest], labels[rest])(embeddings[held])
    right = {name: np.sum(own.argmax(axis=1) == labels) for name, own in scores.items()}
    # Its own images cannot show what a site would lose with the classes that it lacks.
    if np.any(np.isfinite(shared.biases) > np.isfinite(candidates["alone"].biases)):
        del right["alone"]
    elif right["shared"] < _MISLEADING * right["alone"]:
        del right["blend"]
    choice = max(right, key=right.__getitem__)  # In a tie, the first.
    tensors = own_head_tensors(pooled.space, None if choice == "shared" else candidates[choice])
    return OwnHead(choice, candidates, tensors, scores)


def unseen_logits(pooled: Pooled, embeddings: Matrix, labels: Integers, folds: Integers) -> Matrix:
    """Return the shared head's (n, C) logits, each image's as if the site had not had its fold."""
    others = pooled.moments - pooled.sent(embeddings, labels)
    logits = np.empty((len(labels), len(others.counts)))
    for fold in np.unique(folds):
        rest = pooled.sent(embeddings[folds != fold], labels[folds != fold])
        without = replace(pooled, moments=others + rest).readout()
        logits[folds == fold] = without(embeddings[folds == fold])
    # A class that only one fold holds is the least likely for that fold's images.
    lost = np.isinf(logits) & np.isfinite(logits).any(axis=0)
    return np.where(lost, np.min(logits, initial=0, where=np.isfinite(logits)), logits)


def _alone(pooled: Pooled, embeddings: Matrix, labels: Integers) -> LinearReadout:
    own = Moments.of(pooled.space.place(embeddings), labels, len(pooled.moments.counts))
    return LinearReadout.in_space(pooled.space, own.discriminant())
