"""The loss, the answers and the refusals of the task with one class for each image."""

import numpy as np
import pytest
import torch

from fedsight.core.errors import InputError
from fedsight.evaluation.task import Task

CLASSES = ["mole", "Melanoma", "scar"]
CONFIDENCES = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7], [0.6, 0.1, 0.3]])


def test_the_positive_class_is_found_under_another_spelling():
    assert Task.of(CLASSES, " melanoma").positive == "Melanoma"
    with pytest.raises(InputError, match=r'no class "melanom".*Did you mean "Melanoma"'):
        Task.of(CLASSES, "melanom")


def test_the_balanced_score_counts_a_large_class_nearly_as_much_as_a_very_large_one():
    labels = np.repeat([0, 1, 2], [990, 90, 10])  # The classes then weigh .99, .9 and .5.
    only = {label: np.eye(3)[np.full(len(labels), label)] for label in range(3)}
    scores = [Task.of(CLASSES).balanced_score(logits, labels) for logits in only.values()]
    assert scores == pytest.approx(np.array([0.99, 0.9, 0.5]) / 2.39)


def test_with_balancing_weights_each_class_has_the_same_part_in_the_loss():
    task, logits, labels = (
        Task.of(CLASSES),
        torch.tensor(CONFIDENCES).log(),
        torch.tensor([0, 2, 0]),
    )
    first, second, third = -np.log([0.5, 0.7, 0.6])
    assert task.loss(logits, labels).item() == pytest.approx((first + second + third) / 3)
    balanced = task.loss(logits, labels, task.balancing_weights(labels).double())
    assert balanced.item() == pytest.approx(((first + third) / 2 + second) / 2)


def test_the_answer_comes_before_likelier_classes():
    task = Task.of(CLASSES, "Melanoma")
    first, second, _ = task.choices(task.rule(None, 0.25), np.log(CONFIDENCES), most=2)
    assert [choice.label for choice in first + second] == ["Melanoma", "mole", "scar", "Melanoma"]
    assert second[0].confidences == pytest.approx({"confidence": 0.7, "positive_confidence": 0.2})


@pytest.mark.parametrize(("rate", "label"), [("specificity", 0), ("sensitivity", 1)])
def test_a_target_needs_enough_images_of_its_own_kind(rate, label):
    task = Task.of(CLASSES, "Melanoma", **{rate: 0.9})
    task.require_images_for_threshold(np.full(9, label))
    with pytest.raises(InputError, match=f"A {rate} of 0.9 .* 9 or more .* have 8"):
        task.require_images_for_threshold(np.repeat([label, 1 - label], [8, 50]))
