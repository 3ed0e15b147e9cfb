"""The classifier that a FedQ site ends with, chosen without its test images.

The candidates are the federation's classifier, the site's own, and a blend of the two, which is the
`discriminant` base's own head. They are compared by cross-validation on the site's training images.
The federation has seen those, so each fold is first taken out of its sums.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedsight import discriminant
from fedsight.arrays import Arrays, Integers, Matrix
from fedsight.evaluation.calibration import fit_calibration, margin_counts
from fedsight.quotient.moments import Gaussians
from fedsight.quotient.readout import LinearReadout, Pooled, own_head_tensors

FOLDS = 5

Candidate = Literal["blend", "shared", "alone"]


@dataclass(frozen=True)
class OwnHead:
    """The chosen classifier, and what else the cross-validation found.

    Attributes
    ----------
    choice, candidates
        The winner's name, and each candidate as fitted to all the site's training images.
    tensors
        The winner, as `LinearReadout.of` reads it, and its calibration for this site.
    shared_margins
        Calibrates the shared classifier, on images that were taken out of it.
    """

    choice: Candidate
    candidates: dict[Candidate, LinearReadout]
    tensors: Arrays
    shared_margins: Integers | None


def choose_own_head(
    pooled: Pooled, embeddings: Matrix, labels: Integers, folds: Integers, in_model: bool = True
) -> OwnHead:
    """Choose for a site with (n, d) training embeddings, which are `in_model` unless left out."""
    fitted = _fit(pooled, embeddings, labels)
    candidates = _candidates(pooled, fitted)
    if len(np.unique(folds)) < 2:
        return OwnHead("shared", candidates, own_head_tensors(pooled.space, None), None)

    scores = cross_validate(pooled, embeddings, labels, folds, in_model)
    right = {name: np.sum(own.argmax(axis=1) == labels) for name, own in scores.items()}
    # Its own images cannot show what a site would lose with the classes that it lacks.
    if fitted["alone"].held.sum() < fitted["blend"].held.sum():
        del right["alone"]
    choice = max(right, key=right.__getitem__)  # In a tie, the first.
    tensors = own_head_tensors(pooled.space, fitted.get(choice))
    if calibration := fit_calibration([margin_counts(scores[choice], labels)]):
        tensors |= calibration.tensors()
    return OwnHead(choice, candidates, tensors, margin_counts(scores["shared"], labels))


def cross_validate(
    pooled: Pooled, embeddings: Matrix, labels: Integers, folds: Integers, in_model: bool = True
) -> dict[Candidate, Matrix]:
    """Return each candidate's (n, C) scores, each image's as if the site had not had its fold."""
    others = pooled.moments - pooled.sent(embeddings, labels) if in_model else None
    scores: dict[Candidate, Matrix] = {}
    for fold in np.unique(folds):
        rest = embeddings[folds != fold], labels[folds != fold]
        without = replace(pooled, moments=others + pooled.sent(*rest)) if others else pooled
        for name, classify in _candidates(without, _fit(without, *rest)).items():
            table = scores.setdefault(name, np.empty((len(labels), len(classify.biases))))
            table[folds == fold] = classify(embeddings[folds == fold])
    return scores


def _fit(pooled: Pooled, embeddings: Matrix, labels: Integers) -> dict[Candidate, Gaussians]:
    points, federation = pooled.space.place(embeddings), pooled.classes()
    return {
        "blend": discriminant.fit_to_labels(federation, points, labels),
        "alone": discriminant.fit_alone(points, labels, len(federation.held)),
    }


def _candidates(
    pooled: Pooled, fitted: dict[Candidate, Gaussians]
) -> dict[Candidate, LinearReadout]:
    def classifier(name: Candidate) -> LinearReadout:
        return LinearReadout.in_space(pooled.space, fitted[name].discriminant())

    return {"blend": classifier("blend"), "shared": pooled.readout(), "alone": classifier("alone")}
