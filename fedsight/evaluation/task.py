"""What a model is asked to tell about an image.

The rest of fedsight passes labels, logits and counts around without looking into them. It asks the
task for the loss, for the answers, for the counts that a site sends, and for the threshold.
`findings.py` has the second task, for images that may each have several findings.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from fedsight.algorithms import adaptation
from fedsight.algorithms.adaptation import Correction, Shift, Typical, UnlabelledFit
from fedsight.core.arrays import Integers, Mask, Matrix, Vector
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import identity
from fedsight.evaluation import calibration, roc
from fedsight.evaluation.figures import Detection, Estimate, Threshold, fewest_images_for
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.rule import Calibration, Rule
from fedsight.evaluation.tally import (
    Predictions,
    Tally,
    add_sparse,
    pool_counts,
    sample_weights,
    sparse,
)

if TYPE_CHECKING:
    from torch import Tensor

# Where the classes are balanced, one with fewer images still counts for less than the others.
# It would be learnt by heart, and its score is mostly luck.
IMAGES_OF_A_RARE_CLASS = 10


class Choice(NamedTuple):
    """An answer as `predict` and the split's list write it, with its confidences by title."""

    label: str
    confidences: dict[str, float]


@dataclass(frozen=True)
class Task:
    """Each image has one class. Its label is that class's position, and it has a logit for each.

    Attributes
    ----------
    positive
        The class to detect, if any. It is the answer from a threshold on its confidence.
    specificity, sensitivity
        The rate at which that threshold is set. With neither, it lies at even odds.
    """

    has_findings: ClassVar[bool] = False
    # What the mean of `credit` is called. The run's figures that are named for accuracy hold it.
    measure: ClassVar[str] = "accuracy"

    classes: tuple[str, ...]
    positive: str | None = None
    specificity: float | None = None
    sensitivity: float | None = None

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        positive: str | None = None,
        specificity: float | None = None,
        sensitivity: float | None = None,
    ) -> Self:
        """Return the task that a user asked for, who may spell the positive class another way."""
        if positive is None and (specificity or sensitivity):
            rate = "specificity" if specificity else "sensitivity"
            raise InputError(f"--{rate} needs the class to detect. Name it with --positive.")
        if positive is None or positive in classes:
            return cls(tuple(classes), positive, specificity, sensitivity)
        for name in classes:
            if identity(name) == identity(positive):
                return cls(tuple(classes), name, specificity, sensitivity)
        raise InputError(
            f'There is no class "{positive}".{did_you_mean(positive, classes)} '
            f"Set --positive to one of: {listed(classes)}."
        )

    @property
    def parts(self) -> Mapping[str, "Task"]:
        """The tasks that each get their own counts, calibration and threshold, by a key.

        This task is its only part, and has the empty key.
        """
        return {"": self}

    @property
    def outputs(self) -> int:
        """The number of an image's logits."""
        return sum(len(part.classes) for part in self.parts.values())

    @property
    def has_thresholds(self) -> bool:
        """Whether any part is to answer by a threshold."""
        return any(part.positive for part in self.parts.values())

    @property
    def _positive_label(self) -> int:
        assert self.positive is not None
        return self.classes.index(self.positive)

    # The loss

    def loss(
        self,
        logits: "Tensor",
        labels: "Tensor",
        weights: "Tensor | None" = None,
        reduction: str = "mean",
        smoothing: float = 0,
    ) -> "Tensor":
        """Return the cross-entropy of (n, C) logits, with `weights` for the classes."""
        from torch.nn.functional import cross_entropy  # Nothing else here needs torch.

        return cross_entropy(
            logits, labels, weights, reduction=reduction, label_smoothing=smoothing
        )

    def balancing_weights(self, labels: "Tensor") -> "Tensor":
        """Return the `weights` under which each class of these labels counts the same."""
        return 1 / labels.bincount(minlength=len(self.classes)).clamp(min=1)

    def draw_weights(self, labels: "Tensor") -> "Tensor":
        """Return each image's weight in a draw that gives the classes nearly equal shares."""
        return 1 / (labels.bincount()[labels] + IMAGES_OF_A_RARE_CLASS)

    # A site's own head

    def fit_to_labels(self, logits: Matrix, points: Matrix, labels: Integers) -> Correction:
        """Return the correction of a shared head for a site's labelled points."""
        return adaptation.fit_to_labels(logits, points, labels)

    def find_shift(self, logits: Matrix, features: Matrix, typical: Typical) -> Shift | None:
        """Return what a site's look adds to a shared head's logits, if its images show that."""
        return adaptation.find_shift(logits, features, typical)

    def fit_without_labels(
        self, logits: Matrix, features: Matrix, typical: Typical, tuned: Matrix | None = None
    ) -> UnlabelledFit | None:
        """Take any shift away. Given a `tuned` encoder's points, follow their clusters too."""
        shift, width = self.find_shift(logits, features, typical), features.shape[1]
        shifted = UnlabelledFit(shift.correction(width), shift.shares) if shift else None
        if tuned is None or self.has_findings:
            return shifted
        return adaptation.fit_to_clusters(logits, tuned, typical, shift) or shifted

    # The decision rule

    def rule(self, calibration: Calibration | None, threshold: float | None = None) -> Rule:
        """Return the rule of a model that has this calibration and this threshold."""
        if self.positive is None or threshold is None:
            return Rule(calibration=calibration)
        return Rule(calibration=calibration, threshold=Threshold(self._positive_label, threshold))

    def rule_of(self, parts: Mapping[str, Rule]) -> Rule:
        """Return the whole model's rule, from those of the parts that have one."""
        return parts.get("", Rule())

    def answers(self, logits: Matrix) -> Integers:
        """Return the answers of a model that has no rule yet."""
        return self.rule_of({}).answers(logits)

    def names(self, answers: Integers) -> list[Any]:
        """Return each image's answer in words."""
        return [self.classes[label] for label in answers]

    @property
    def confidence_titles(self) -> list[str]:
        """Those of a `Choice`."""
        return ["confidence", *["positive_confidence"] * (self.positive is not None)]

    def choices(self, rule: Rule, logits: Matrix, most: int = 1) -> Iterator[list[Choice]]:
        """Yield for each image its answer, and after that the likeliest other classes."""
        for row, answer in zip(rule.confidences(logits), rule.answers(logits), strict=True):
            ranked = list(dict.fromkeys([answer, *(-row).argsort(kind="stable")[:most]]))[:most]
            more = (
                {"positive_confidence": float(row[self._positive_label])} if self.positive else {}
            )
            yield [Choice(self.classes[c], {"confidence": float(row[c]), **more}) for c in ranked]

    def calibrations(self, images: Predictions) -> dict[str, Calibration]:
        """Calibrate each part on one site's images, if it has any."""
        found = {
            key: part.fit_calibration([part.calibration_counts(own.logits, own.labels)])
            for key, part in self.parts.items()
            if (own := images.part(key))
        }
        return {key: own for key, own in found.items() if own}

    def fit_calibration(
        self, counts: Sequence[Integers], shares_from: Sequence[Integers] = ()
    ) -> Calibration | None:
        """Fit to some `calibration_counts`, for the classes' shares in those or in others."""
        found = calibration.fit_calibration(counts)
        if found and shares_from:
            return found.assuming(calibration.class_sizes(shares_from))
        return found

    def fit_threshold(self, validations: Sequence[Tally], rule: Rule) -> float | None:
        """Return the confidence that meets the target, unless too few images show where it lies."""
        histograms, num_classes = self.histograms(validations), len(self.classes)
        if self.specificity:
            return roc.threshold_for_specificity(histograms, self.specificity, num_classes)
        if self.sensitivity:
            return roc.threshold_for_sensitivity(histograms, self.sensitivity, num_classes)
        return rule.even_odds(self._positive_label)

    @property
    def images_for_threshold(self) -> int:
        """How many images of the kind that the target is about it takes to set the threshold."""
        return fewest_images_for(self.specificity or self.sensitivity or 0)

    def require_images_for_threshold(self, validation_labels: Integers) -> None:
        """Refuse a target now, if it would be found unattainable only after the last round."""
        if not (share := self.specificity or self.sensitivity):
            return
        if (images := self._sets_threshold(validation_labels).sum()) < self.images_for_threshold:
            rate = "specificity" if self.specificity else "sensitivity"
            raise InputError(
                f"A {rate} of {share:g} can be set only on {self.images_for_threshold:,} or more "
                f"validation images that are {'not ' if self.specificity else ''}"
                f'"{self.positive}", and the sites have {images:,}. Lower --{rate}, raise '
                "--validation-fraction, or add images."
            )

    def groups_behind_threshold(self, validations: Sequence[Tally]) -> int:
        """Count the groups whose images set the threshold."""
        groups = sum(tally.by_class.groups for tally in validations if tally.by_class)
        return int(np.sum(groups, where=self._sets_threshold(np.arange(len(self.classes)))))

    def _sets_threshold(self, labels: Integers) -> Mask:
        """Mark the other classes' images for a specificity, or else the positive class's."""
        marks: Mask = (labels == self._positive_label) == (self.specificity is None)
        return marks

    # The score of a model that has no rule

    def credit(self, logits: Matrix, labels: Integers) -> Vector | Mask:
        """Return a value for each image, whose mean is the task's `measure`."""
        right: Mask = self.answers(logits) == labels
        return right

    def count_correct(self, logits: Matrix, labels: Integers) -> float:
        """Return the images times the `measure`, which for an accuracy is a whole number."""
        total: float = self.credit(logits, labels).sum().clip(0, len(labels)).item()
        return total

    def balanced_score(self, logits: Matrix, labels: Integers) -> float:
        """Return the `measure` as it would be if the classes had nearly equal shares."""
        weights = 1 / (np.bincount(labels)[labels] + IMAGES_OF_A_RARE_CLASS)
        return float(np.average(self.credit(logits, labels), weights=weights))

    def count_right(self, logits: Matrix, labels: Integers, groups: Integers, seed: int) -> Counts:
        """Return the sums of `credit`, from which two models' difference gets its interval."""
        return Counts.of(self.credit(logits, labels), np.zeros_like(groups), 1, groups, seed)

    # The counts behind the figures of one part

    def calibration_counts(self, logits: Matrix, labels: Integers) -> Integers:
        """Return what a site sends so that the server can fit the calibration."""
        return calibration.margin_counts(logits, labels)

    def tally(self, images: Predictions, rule: Rule, pooled: list[float] | None = None) -> Tally:
        """Count the answers under a rule. `pooled` are the whole test's `histograms`, but flat."""
        labels, classes = images.labels, np.arange(len(self.classes))
        answers, bins = rule.answers(images.logits), roc.score_bins(rule.calibrated(images.logits))
        right = answers == labels

        def count(values: Vector | Mask, part: Integers | Mask, parts: int = 2) -> Counts:
            # With the same draws, a site's open counts would pick its own out of a total by class.
            seed = images.seed + (parts > 1)
            return Counts.of(values, part.astype(np.int64), parts, images.groups, seed)

        more: dict[str, Any] = {}
        if images.rival is not None:
            more["alone"] = count(images.rival == labels, 0 * labels, 1)
        if pooled:
            is_positive = labels == self._positive_label
            by_cell = roc.placements(np.reshape(pooled, (2, roc.BINS)))
            placements = by_cell[1 * is_positive, bins[:, self._positive_label]]
            more["placements"] = count(placements, is_positive)
        if rule.threshold:
            is_positive, is_found = labels == self._positive_label, answers == self._positive_label
            more["by_truth"] = count(is_found == is_positive, is_positive)
            more["by_answer"] = count(is_found == is_positive, is_found)
        confidence = rule.confidences(images.logits)[np.arange(len(images)), answers]
        return Tally(
            sample=np.array(list(hashlib.sha256(str(images.seed).encode()).digest()[:16])),
            confidence=calibration.confidence_table(confidence, 1.0 * right),
            overall=count(right, 0 * labels, 1),
            by_class=count(right, labels, len(classes)),
            confusion=sparse(labels * len(classes) + answers),
            histograms=sparse((2 * classes + (labels[:, None] == classes)) * roc.BINS + bins),
            **more,
        )

    def histograms(self, tallies: Sequence[Tally]) -> Matrix:
        """Return the positive class's (2, BINS) histograms, over tallies that are by class."""
        shape = (len(self.classes), 2, roc.BINS)
        total = add_sparse([own.histograms for own in tallies], sample_weights(tallies), shape)
        positive: Matrix = total[self._positive_label]
        return positive

    def detection(self, tallies: Sequence[Tally]) -> Detection | None:
        """Return the rates at which the positive class is found, over tallies that are by class."""
        if not tallies:
            return None
        histograms = self.histograms(tallies)
        estimates: dict[str, Estimate] = {}
        for counts, names in (
            (pool_counts(tallies, "by_truth"), ("specificity", "sensitivity")),
            (pool_counts(tallies, "by_answer"), ("npv", "ppv")),
        ):
            for part, name in enumerate(names):
                if counts and counts.images[0, part]:
                    estimates[name] = counts.share(part)
        negatives, positives = histograms.sum(axis=1).round().astype(int).tolist()
        rates: dict[str, Any] = {}
        if negatives and positives:
            rates["auroc"] = float(roc.auroc(histograms)[0])
            if placements := pool_counts(tallies, "placements"):
                estimates["auroc"] = placements.auroc(rates["auroc"])
            if by_class := pool_counts(tallies, "by_class"):
                precision = roc.average_precision(histograms)
                estimates["average_precision"] = by_class.average_precision(
                    precision, self._positive_label
                )
        for name, estimate in estimates.items():
            rates |= {name: estimate.value, f"{name}_interval": estimate.interval}
        return Detection(positives=positives, negatives=negatives, **rates)
