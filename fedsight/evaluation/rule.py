"""The one rule that turns a model's logits into confidences and answers.

Every figure, list and prediction comes from it, and `runs/export.py` repeats it for ONNX.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, model_validator
from scipy.special import expit, logit, logsumexp, softmax

from fedsight.core.arrays import Arrays, Integers, Matrix, Vector
from fedsight.core.findings import classes_of
from fedsight.evaluation.figures import Threshold

_Positive = Annotated[FiniteFloat, Field(gt=0)]
_TENSOR = "own_head_{}{}"
_LEAST_SHARE = 1e-4


class Calibration(BaseModel, frozen=True):
    """The confidences are the softmax of logits / `temperature` + `intercepts`.

    They are chances where the classes have these `shares`. It may have only a temperature.
    """

    temperature: _Positive
    intercepts: list[FiniteFloat] = []
    shares: list[_Positive] = []

    @model_validator(mode="after")
    def _require_a_share_for_each_intercept(self) -> Self:
        if len(self.shares) != len(self.intercepts):
            raise ValueError("the intercepts and the shares are of different classes")
        return self

    def assuming(self, shares: Sequence[float] | Vector) -> "Calibration":
        """Return the calibration where the classes have other shares, by Bayes' rule."""
        new = np.maximum(np.divide(shares, np.sum(shares)), _LEAST_SHARE)
        shift = np.subtract(self.intercepts, np.log(self.shares)) if self.shares else 0
        return Calibration(
            temperature=self.temperature,
            intercepts=(shift + np.log(new)).tolist(),
            shares=(new / new.sum()).tolist(),
        )

    def tensors(self, part: str = "") -> Arrays:
        """Return it as tensors that go with a site's own head, for one part of the task."""
        return {_TENSOR.format(name, part): np.array(value, ndmin=1) for name, value in self}

    @classmethod
    def take_from(cls, tensors: Arrays, part: str = "") -> Self | None:
        """Undo `tensors`, and leave the head's own."""
        keys = {name: _TENSOR.format(name, part) for name in cls.model_fields}
        values = {name: tensors.pop(key).tolist() for name, key in keys.items() if key in tensors}
        return cls(**values | {"temperature": values["temperature"][0]}) if values else None


class Rule(BaseModel, frozen=True):
    """A model's calibration and threshold. It may lack either."""

    calibration: Calibration | None = None
    threshold: Threshold | None = None

    @property
    def parts(self) -> Mapping[str, "Rule"]:
        """The rule of each of `Task.parts`."""
        return {"": self}

    @property
    def is_calibrated(self) -> bool:
        """Whether each confidence can be read as a chance."""
        return all(part.calibration for part in self.parts.values())

    @property
    def shares(self) -> list[float] | None:
        """The prevalence that each confidence assumes, if that is known."""
        return (self.calibration and self.calibration.shares) or None

    def calibrated(self, logits: Matrix) -> Matrix:
        """Return the logarithms of (n, C) confidences, up to a constant for each image."""
        scores = logits.astype(np.float64)  # In float32 the unlikely classes would all be 0.
        if known := self.calibration:
            scores = scores / known.temperature + np.array(known.intercepts or 0)
        return scores

    def confidences(self, logits: Matrix) -> Matrix:
        """Return (n, C) confidences."""
        confidences: Matrix = softmax(self.calibrated(logits), axis=1)
        return confidences

    def answers(self, logits: Matrix) -> Integers:
        """Return the positive class where it reaches its threshold, or else the highest logit.

        The highest confidence would seldom be that of a rare class.
        """
        if not self.threshold:
            return np.asarray(logits.argmax(axis=1))
        positive, least = self.threshold
        others = np.delete(np.arange(logits.shape[1]), positive)
        reached = self.confidences(logits)[:, positive] >= least
        return np.where(reached, positive, others[logits[:, others].argmax(axis=1)])

    def recalibrated(self, calibration: Calibration) -> "Rule":
        """Return the rule with another calibration, and its threshold as far from even odds."""
        rule = Rule(calibration=calibration)
        if not self.threshold:
            return rule
        label, confidence = self.threshold
        odds = logit(confidence) - logit(self.even_odds(label)) + logit(rule.even_odds(label))
        return Rule(calibration=calibration, threshold=Threshold(label, float(expit(odds))))

    def even_odds(self, label: int) -> float:
        """Return the confidence that would be a half if the classes were equally common.

        With two classes, a threshold there changes no answer.
        """
        if not (intercepts := self.calibration and self.calibration.intercepts):
            return 0.5
        others = np.delete(intercepts, label)
        return float(expit(intercepts[label] - logsumexp(others, b=1 / len(others))))


class FindingRules(Rule, frozen=True):
    """A rule for each finding's two logits. The calibrations and thresholds are all in those."""

    findings: list[Rule]

    @property
    def parts(self) -> Mapping[str, Rule]:
        """The rule of each finding."""
        return {str(position): rule for position, rule in enumerate(self.findings)}

    @property
    def shares(self) -> list[float] | None:
        """The prevalence of each finding, if all are calibrated."""
        known = [own.shares[1] for own in self.findings if own.shares]
        return known if len(known) == len(self.findings) else None

    @property
    def thresholds(self) -> list[float]:
        """The confidence from which each finding is present, whether it was set or not."""
        return [
            own.threshold.confidence if own.threshold else own.even_odds(1) for own in self.findings
        ]

    def confidences(self, logits: Matrix) -> Matrix:
        """Return the (n, F) confidences that the findings are present."""
        rules = enumerate(self.findings)
        return np.column_stack(
            [own.confidences(logits[:, classes_of(f)])[:, 1] for f, own in rules]
        )

    def answers(self, logits: Matrix) -> Integers:
        """Return (n, F) labels."""
        rules = enumerate(self.findings)
        return np.column_stack([own.answers(logits[:, classes_of(f)]) for f, own in rules])


def logits_of_a_group(logits: Matrix) -> Vector:
    """Return the mean of (n, C) logits, which gives the same answer under every calibration."""
    mean: Vector = logits.mean(axis=0, dtype=np.float64)
    return mean
