import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from fedsight.evaluation.assessment import calibrate
from fedsight.evaluation.calibration import (
    confidence_bands,
    confidence_table,
    fit_calibration,
    margin_counts,
)
from fedsight.evaluation.figures import Threshold
from fedsight.evaluation.rule import Calibration, Rule
from fedsight.evaluation.site_scores import SiteScores
from fedsight.evaluation.task import Task


def drawn(shares, count=4000, seed=0):
    """Return the logits that are right for equal shares, and labels with other shares."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(len(shares), count, p=shares)
    return 2 * (
        2 * np.eye(len(shares))[labels] + generator.normal(size=(count, len(shares)))
    ), labels


def fitted(logits, labels):
    return Rule(calibration=fit_calibration([margin_counts(logits, labels)]))


@pytest.mark.parametrize("temperature", [0.02, 1, 300])
@pytest.mark.parametrize("knows_the_shares", [False, True])
def test_the_true_chances_are_found_across_sites_with_other_classes(temperature, knows_the_shares):
    shares = [0.7, 0.2, 0.06, 0.04]
    logits, labels = drawn(shares)
    truth = softmax(logits + np.log(shares), axis=1)
    logits = temperature * (logits + knows_the_shares * np.log(shares))
    found = fit_calibration(
        margin_counts(logits[own], labels[own]) for own in (labels < 2, labels > 1)
    )
    assert found.temperature == pytest.approx(temperature, rel=0.08)
    assert found.shares == pytest.approx(shares, abs=0.015)
    confidences = Rule(calibration=found).confidences(logits)
    assert np.abs(confidences - truth).mean() < 0.005
    assert confidences.mean(axis=0) == pytest.approx(shares, abs=0.015)


def test_with_two_classes_it_is_logistic_regression():
    logits, labels = drawn([0.94, 0.06])
    margins = np.diff(logits)
    expected = LogisticRegression(C=np.inf).fit(margins, labels).predict_proba(margins)
    assert fitted(logits, labels).confidences(logits) == pytest.approx(expected, abs=0.03)


def test_calibration_changes_no_answer():
    logits, labels = drawn([0.94, 0.06])
    rule = fitted(logits, labels)
    even = Rule(calibration=rule.calibration, threshold=Threshold(1, rule.even_odds(1)))
    moved = even.recalibrated(rule.calibration.assuming([0.5, 0.5]))
    for each in (rule, even, moved):
        assert (each.answers(logits) == logits.argmax(axis=1)).all()
    assert (rule.confidences(logits).argmax(axis=1) != logits.argmax(axis=1)).mean() > 0.05


def test_other_shares_follow_by_bayes_rule():
    calibration = fitted(*drawn([0.9, 0.1])).calibration.assuming([30, 70])
    logits, _ = drawn([0.3, 0.7], seed=1)
    assert Rule(calibration=calibration).confidences(logits)[:, 1].mean() == pytest.approx(
        0.7, abs=0.02
    )


def test_every_encoder_assumes_the_shares_of_all_the_sites():
    sites = {"a": drawn([0.9, 0.1]), "b": drawn([0.3, 0.7])}
    found = calibrate(
        Task(("a", "b")),
        {n: SiteScores(margins=margin_counts(*own), classifier=n) for n, own in sites.items()},
    )
    assert found["a"].shares == found["b"].shares == pytest.approx([0.6, 0.4], abs=0.02)
    assert np.diff(found["a"].intercepts) == pytest.approx(np.log(0.4 / 0.6), abs=0.2)


@pytest.mark.parametrize("images", [8, 98])
def test_a_validation_without_mistakes_gives_laplaces_confidence(images):
    labels = np.arange(images) % 2
    scores = np.eye(2)[labels]
    confidence = fitted(scores, labels).confidences(scores).max()
    assert 1 - confidence == pytest.approx(1 / (images + 2), rel=0.4)


def test_a_class_that_the_validation_lacks_stays_possible():
    logits, labels = drawn([0.5, 0.5, 0], count=30)
    assert fitted(logits, labels).confidences(np.array([[0, 0, 8]]))[0, 2] > 0.5


def test_a_class_that_the_model_lacks_is_left_out():
    logits, labels = drawn([0.4, 0.4, 0.2])
    logits[:, 2] = -np.inf
    rule = fitted(logits, labels)
    assert rule.calibration.temperature == pytest.approx(1, rel=0.1)
    assert rule.confidences(logits).mean(axis=0) == pytest.approx([0.5, 0.5, 0], abs=0.03)


def test_no_images_give_no_calibration():
    assert fit_calibration([margin_counts(np.empty((0, 3)), np.empty(0, dtype=int))]) is None
    assert fit_calibration([]) is None


def test_a_calibration_travels_with_a_head():
    calibration = Calibration(temperature=2, intercepts=[0, -1], shares=[0.75, 0.25])
    tensors = {"head.bias": np.zeros(2), **calibration.tensors()}
    assert Calibration.take_from(tensors) == calibration
    assert (list(tensors), Calibration.take_from(tensors)) == (["head.bias"], None)


def test_confidence_is_compared_with_accuracy_by_hand():
    sums = confidence_table(np.array([0.55, 0.92, 0.96]), np.array([1, 0, 1]))
    assert [tuple(dict(band).values()) for band in confidence_bands(sums)] == [
        pytest.approx((0.5, 0.6, 1, 0.55, 1)),
        pytest.approx((0.9, 1.0, 2, 0.94, 0.5)),
    ]
