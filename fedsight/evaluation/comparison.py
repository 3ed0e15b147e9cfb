"""The paired differences between two models' figures on the same images.

Every figure is an average of means over some of the images, such as each class's. So the variance
of a difference is that of its groups' summed deviations, which for an AUROC of independent images
is DeLong's. As in `resampling`, each limit then counts one more group, which favours one model.
That keeps an interval open where the two models have never disagreed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedsight.core.arrays import Integers, Mask, Matrix
from fedsight.core.findings import UNKNOWN, classes_of
from fedsight.evaluation import roc
from fedsight.evaluation.figures import Estimate
from fedsight.evaluation.resampling import difference_interval
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.task import Task


class Outputs(NamedTuple):
    """A model's answers, which are shaped as the labels, and the (n, C) log odds of its classes."""

    answers: Integers
    scores: Matrix

    @classmethod
    def of(cls, task: Task, rule: Rule, logits: Matrix) -> Self:
        """Return what a model makes of its logits. A finding's score is that of its presence."""
        if not task.has_findings:
            return cls(rule.answers(logits), roc.log_odds(rule.calibrated(logits)))
        pairs = (logits[:, classes_of(finding)] for finding in range(len(task.classes)))
        return cls(rule.answers(logits), np.column_stack([p[:, 1] - p[:, 0] for p in pairs]))


class Difference(NamedTuple):
    """One figure of two models, and the second's `gain` over the first."""

    first: float
    second: float
    gain: Estimate


@dataclass(frozen=True)
class Comparison:
    """The figures that some images can show, by name. The verdict goes by the first."""

    images: int
    groups: int
    figures: dict[str, Difference]


class _Mean(NamedTuple):
    """The m images that one mean is over, and each model's values for them, as (2, m)."""

    rows: Mask
    values: Matrix


def auroc_of(name: str) -> str:
    """Return what a comparison calls the AUROC of one class or finding."""
    return f'AUROC for "{name}"'


def compare_outputs(
    task: Task, labels: Integers, groups: Integers, models: Sequence[Outputs]
) -> Comparison:
    """Compare two models. A figure for which the images lack a class is left out."""
    names, groups = np.unique(groups, return_inverse=True)
    answers, scores = (np.stack(both) for both in zip(*models, strict=True))
    classes = range(len(task.classes))
    # As (n, C) findings: each class against the rest.
    truth = labels if task.has_findings else 1 * (labels[:, None] == classes)

    def auroc(wanted: Iterable[int]) -> Difference | None:
        means = (mean for c in wanted for mean in _placements(truth[:, c], scores[:, :, c]))
        return _difference(means, groups, is_auroc=True)

    def share(parts: Iterable[tuple[Mask, Mask]]) -> Difference | None:
        means = (_Mean(rows, 1.0 * right[:, rows]) for rows, right in parts if rows.any())
        return _difference(means, groups)

    right = answers == labels
    figures: Mapping[str, Difference | None]
    if task.has_findings:
        figures = {
            "macro AUROC": auroc(classes),
            "accuracy": share((labels[:, f] != UNKNOWN, right[:, :, f]) for f in classes),
            "balanced accuracy": share(
                (labels[:, f] == value, right[:, :, f]) for f in classes for value in (0, 1)
            ),
            **{auroc_of(name): auroc([f]) for f, name in enumerate(task.classes)},
        }
    else:
        figures = {
            "accuracy": share([(np.ones(len(labels), bool), right)]),
            "balanced accuracy": share((labels == c, right) for c in classes),
        }
        if task.positive is None:
            # Two classes have one curve between them.
            is_pair = len(classes) == 2
            figures |= {"AUROC": auroc([1])} if is_pair else {"macro AUROC": auroc(classes)}
        else:
            positive = task.classes.index(task.positive)
            is_positive = labels == positive
            is_told = (answers == positive) == is_positive
            figures = {
                auroc_of(task.positive): auroc([positive]),
                "sensitivity": share([(is_positive, is_told)]),
                "specificity": share([(~is_positive, is_told)]),
                **figures,
            }
    return Comparison(len(labels), len(names), {n: found for n, found in figures.items() if found})


def _placements(truth: Integers, scores: Matrix) -> Iterator[_Mean]:
    """Yield the two means that each equal an AUROC, if both kinds of image are there."""
    absent, present = truth == 0, truth == 1
    if absent.any() and present.any():
        by_model = [roc.exact_placements(own[absent], own[present]) for own in scores]
        for rows, values in zip((absent, present), zip(*by_model, strict=True), strict=True):
            yield _Mean(rows, np.stack(values))


def _difference(
    means: Iterable[_Mean], groups: Integers, is_auroc: bool = False
) -> Difference | None:
    """Compare the models by their average over some means. The groups are numbered from 0."""
    size = groups.max() + 1
    figures, deviations, weights = [], np.zeros(size), np.zeros(size)
    lone_groups, heaviest = 0, 0.0
    for rows, values in means:
        figures.append(values.mean(axis=1))
        gains = values[1] - values[0]
        shares = np.bincount(groups[rows], minlength=size) / len(gains)
        weights += shares
        heaviest = max(heaviest, _one_more_group(shares))
        if shares.max() == 1:  # One group shows no variance, so it counts as a coin.
            lone_groups += 1
        else:  # A group pulls the mean towards itself, which hides its share of its variance.
            sums = np.bincount(groups[rows], gains - gains.mean(), size)
            deviations += sums / len(gains) / np.sqrt(1 - shares)
    if not (count := len(figures)):
        return None
    first, second = np.mean(figures, axis=0).tolist()
    # Both of an AUROC's means move it in full, since each image is also the others' rival.
    variance = (deviations @ deviations + lone_groups) / (count / (1 + is_auroc)) ** 2
    # One more group weighs most in a rare class, or else if it has images in several.
    group = max(heaviest / count, _one_more_group(weights / count))
    return Difference(first, second, difference_interval(second - first, variance, group))


def _one_more_group(shares: Matrix) -> float:
    """Return the share of a new group that is as large as an average image's."""
    usual = float(shares @ shares)
    return usual / (1 + usual)
