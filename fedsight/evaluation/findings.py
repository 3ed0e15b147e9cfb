"""The task of telling which of several findings an image has.

A finding is a task of two classes, on the images for which it is known. So the counts, the
calibration, the threshold and the intervals of each finding are those of one of the task's `parts`.
This module has only what concerns all the findings at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy.linalg

from fedsight.algorithms.adaptation import Correction, Shift, Typical
from fedsight.core.arrays import Integers, Matrix, Vector
from fedsight.core.findings import UNKNOWN, classes_of, in_one_cell, memberships, present_in
from fedsight.evaluation import roc
from fedsight.evaluation.rule import FindingRules, Rule
from fedsight.evaluation.tally import Tally
from fedsight.evaluation.task import IMAGES_OF_A_RARE_CLASS, Choice, Task

if TYPE_CHECKING:
    from torch import Tensor


class _Finding(Task):
    def fit_threshold(self, validations: Sequence[Tally], rule: Rule) -> float | None:
        """Without a target, take the finding's prevalence, where the two rates sum to the most.

        Most findings are rare, and a head that has learnt so would otherwise seldom answer them.
        """
        if rule.calibration and not (self.specificity or self.sensitivity):
            return rule.calibration.shares[1]
        return super().fit_threshold(validations, rule)


@dataclass(frozen=True)
class FindingsTask(Task):
    """The `classes` are findings, with the labels and logits that `core.findings` describes."""

    has_findings: ClassVar[bool] = True
    measure: ClassVar[str] = "macro AUROC"

    @property
    def parts(self) -> Mapping[str, Task]:
        """Each finding's task, by its position as text."""
        return {
            str(position): _Finding((f"no {name}", name), name, self.specificity, self.sensitivity)
            for position, name in enumerate(self.classes)
        }

    # The loss

    def loss(
        self,
        logits: "Tensor",
        labels: "Tensor",
        weights: "Tensor | None" = None,
        reduction: str = "mean",
        smoothing: float = 0,
    ) -> "Tensor":
        """Return the cross-entropy of the known findings. An image's is the mean of its own."""
        from torch.nn.functional import cross_entropy

        labels = labels.reshape(-1, len(self.classes))
        pairs = logits.reshape(*labels.shape, 2).transpose(1, 2)
        losses = cross_entropy(
            pairs, labels, ignore_index=UNKNOWN, reduction="none", label_smoothing=smoothing
        )
        counted = labels != UNKNOWN if weights is None else _weights_of(labels, weights)
        if reduction == "mean":
            return (counted * losses).sum() / counted.sum()
        by_image = (counted * losses).sum(dim=1) / counted.sum(dim=1)
        return by_image.sum() if reduction == "sum" else by_image

    def balancing_weights(self, labels: "Tensor") -> "Tensor":
        """Return the `weights` under which the images with a finding count as those without."""
        return 1 / _class_sizes(labels).clamp(min=1)

    def draw_weights(self, labels: "Tensor") -> "Tensor":
        """Return each image's weight in a draw that takes a class at random, and then an image."""
        return _weights_of(labels, 1 / (_class_sizes(labels) + IMAGES_OF_A_RARE_CLASS)).sum(dim=1)

    # A site's own head

    def fit_to_labels(self, logits: Matrix, points: Matrix, labels: Integers) -> Correction:
        """Correct each finding that some of the images have and some lack, and keep the others."""
        own = []
        for finding, (part, column) in enumerate(zip(self.parts.values(), labels.T, strict=True)):
            known, pair = column != UNKNOWN, classes_of(finding)
            if len(np.unique(column[known])) == 2:
                own.append(part.fit_to_labels(logits[known, pair], points[known], column[known]))
            else:
                own.append(Correction.none(points.shape[1], 2))
        return Correction(
            scipy.linalg.block_diag(*(each.mix for each in own)),
            np.hstack([each.weights for each in own]),
            np.hstack([each.biases for each in own]),
        )

    def find_shift(self, logits: Matrix, features: Matrix, typical: Typical) -> Shift | None:
        """Return each finding's shift. One that shows none has an offset and shares of zero."""
        shift = Shift(*np.zeros((2, self.outputs)))
        for finding, part in enumerate(self.parts.values()):
            pair = classes_of(finding)
            described = replace(typical, logits=typical.logits[pair, pair])
            if own := part.find_shift(logits[:, pair], features, described):
                shift.offset[pair], shift.shares[pair] = own.offset, own.shares
        return shift if shift.shares.any() else None

    # The decision rule

    def rule_of(self, parts: Mapping[str, Rule]) -> Rule:
        """Return the rule that answers each finding by its own."""
        return FindingRules(findings=[parts.get(key, Rule()) for key in self.parts])

    def names(self, answers: Integers) -> list[Any]:
        """Return a list of the findings of each image."""
        return [present_in(row, self.classes) for row in answers]

    @property
    def confidence_titles(self) -> list[str]:
        """A column for each finding."""
        return [f"{name}_confidence" for name in self.classes]

    def choices(self, rule: Rule, logits: Matrix, most: int = 1) -> Iterator[list[Choice]]:
        """Yield each image's one answer, which lists its findings."""
        rows = zip(self.names(rule.answers(logits)), rule.confidences(logits).tolist(), strict=True)
        for present, row in rows:
            confidences = dict(zip(self.confidence_titles, row, strict=True))
            yield [Choice(in_one_cell(present), confidences)]

    def require_images_for_threshold(self, validation_labels: Integers) -> None:
        """Refuse nothing. A finding that is too rare for the target gets a caution instead."""

    # The score of a model that has no rule

    def credit(self, logits: Matrix, labels: Integers) -> Vector:
        """Return the macro AUROC, plus n times each image's influence on it.

        These pseudo-values have the macro AUROC as their mean, and their spread gives its interval.
        It is over the findings that some of these images have and some lack, or else it is a half.
        """
        areas, influence = [], np.zeros(len(labels))
        margins = logits[:, 1::2] - logits[:, ::2]
        for scores, column in zip(margins.T, labels.reshape(margins.shape).T, strict=True):
            absent, present = column == 0, column == 1
            if absent.any() and present.any():
                others, own = roc.exact_placements(scores[absent], scores[present])
                areas.append(area := own.mean())
                influence[absent] += (others - area) / len(others)
                influence[present] += (own - area) / len(own)
        values = np.mean(areas or 0.5) + len(labels) * influence / max(len(areas), 1)
        return np.asarray(values.round(3))  # An exact fraction would show the classes' sizes.

    def balanced_score(self, logits: Matrix, labels: Integers) -> float:
        """Return the macro AUROC, which does not depend on how common a finding is."""
        return self.count_correct(logits, labels) / len(labels)


def _class_sizes(labels: "Tensor") -> "Tensor":
    return labels.new_tensor(memberships(labels.numpy()).sum(axis=0))


def _weights_of(labels: "Tensor", weights: "Tensor") -> "Tensor":
    """Return the weight of the class of each of (n, F) labels, or 0 where that is unknown."""
    absent, present = weights.reshape(-1, 2).T
    by_label: Tensor = present.where(labels == 1, absent) * (labels != UNKNOWN)
    return by_label
