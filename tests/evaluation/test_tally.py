"""The figures that the server pools, against those of the scores that it never sees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from scipy.stats import binomtest
from sklearn import metrics

from fedsight.evaluation.rule import Rule
from fedsight.evaluation.site_scores import SiteScores
from fedsight.evaluation.tally import Predictions, pool_figures
from fedsight.evaluation.task import Task


def sent(scores, labels, groups=None, seed=0, scores_alone=None):
    labels = np.asarray(labels)
    groups = np.arange(len(labels)) if groups is None else groups
    rival = None if scores_alone is None else scores_alone.argmax(axis=1)
    images = Predictions(np.asarray(scores, float), labels, groups, seed, rival)
    counted = Task(tuple("abcd"[: scores.shape[1]])).tally(images, Rule())
    return SiteScores.from_arrays(SiteScores(counted).arrays()).test


def answers(right):
    """Return scores and labels of two classes that give these right and wrong answers."""
    labels = np.arange(len(right)) % 2
    return np.eye(2)[np.where(right, labels, 1 - labels)], labels


def width(estimate):
    return estimate.high - estimate.low


def test_a_small_test_by_hand():
    scores = np.log([[0.7, 0.2, 0.1], [0.4, 0.5, 0.1], [0.6, 0.3, 0.1], [0.1, 0.8, 0.1]])
    figures = pool_figures(
        {"a": sent(scores[:3], [0, 0, 1], seed=1), "b": sent(scores[3:], [1], seed=2)}
    )
    assert [site.accuracy.value for site in figures.per_site.values()] == [1 / 3, 1]
    assert (figures.overall.images, figures.overall.accuracy.value) == (4, 0.5)
    assert figures.by_class.confusion == [(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 1)]
    first, _, absent = figures.by_class.classes
    assert (first.sensitivity.value, first.specificity, first.auroc) == (0.5, 0.5, 0.75)
    assert (absent.sensitivity, absent.specificity, absent.auroc) == (None, 1, None)
    assert figures.by_class.balanced_accuracy.value == 0.5


@pytest.mark.parametrize("scale", [0.02, 1, 100])
def test_pooled_figures_are_those_of_the_pooled_scores(scale):
    generator = np.random.default_rng(0)
    labels = generator.choice(4, 600, p=[0.6, 0.25, 0.1, 0.05])
    scores = scale * (generator.normal(size=(600, 4)) + np.eye(4)[labels])
    parts = np.split(np.argsort(labels + generator.normal(size=600)), [50, 300])
    by_class = pool_figures(
        {str(n): sent(scores[part], labels[part], seed=n) for n, part in enumerate(parts)}
    ).by_class

    predicted = scores.argmax(axis=1)
    expected = metrics.confusion_matrix(labels, predicted)
    assert all(expected[row, column] == images for row, column, images in by_class.confusion)
    balanced = metrics.balanced_accuracy_score(labels, predicted)
    assert by_class.balanced_accuracy.value == pytest.approx(balanced)
    for index, figures in enumerate(by_class.classes):
        own = labels == index
        odds = scores[:, index] - np.logaddexp.reduce(np.delete(scores, index, axis=1), axis=1)
        assert figures.auroc == pytest.approx(metrics.roc_auc_score(own, odds), abs=2e-3)
        assert figures.specificity == pytest.approx(np.mean(predicted[~own] != index))


def test_a_class_that_is_never_predicted_ranks_by_chance():
    scores = np.array([[1, 0, -np.inf], [0, 1, -np.inf], [1, 0, -np.inf]])
    never = pool_figures({"a": sent(scores, [0, 1, 2])}).by_class.classes[2]
    assert (never.sensitivity.value, never.specificity, never.auroc) == (0, 1, 0.5)


@pytest.mark.parametrize("right", [0, 13, 20])
def test_without_groups_the_interval_is_clopper_and_pearsons(right):
    accuracy = pool_figures({"a": sent(*answers(np.arange(20) < right))}).overall.accuracy
    expected = binomtest(right, 20).proportion_ci(method="exact")
    assert_allclose((accuracy.low, accuracy.high), expected, atol=1e-9)


@pytest.mark.parametrize("right", [30, 40])
def test_copies_within_a_group_add_no_certainty(right):
    once = np.arange(40) < right
    copies = answers(np.repeat(once, 10))
    alone = pool_figures({"a": sent(*answers(once))}).overall.accuracy
    grouped = pool_figures({"a": sent(*copies, groups=np.arange(400) // 10)})
    for estimate in (grouped.overall.accuracy, grouped.by_class.balanced_accuracy):
        assert width(estimate) == pytest.approx(width(alone), rel=0.15)
    assert width(pool_figures({"a": sent(*copies)}).overall.accuracy) < width(alone) / 2.5


def test_the_names_of_groups_change_nothing():
    test, groups = answers(np.arange(60) % 7 < 4), np.arange(60) // 4
    assert pool_figures({"a": sent(*test, groups)}) == pool_figures({"a": sent(*test, -groups)})


@pytest.mark.parametrize("group_size", [1, 5])
def test_images_that_many_sites_score_count_once(group_size):
    scores, labels = answers(np.arange(100) < 70)
    site = sent(scores, labels, np.arange(100) // group_size, scores_alone=scores[::-1])
    one, many = pool_figures({"a": site}), pool_figures(dict.fromkeys("abcdefg", site))
    assert (many.shared, one.shared, many.overall.images) == (True, False, 100)
    for name in ("accuracy", "gain"):
        assert dict(getattr(many.overall, name)) == pytest.approx(dict(getattr(one.overall, name)))
    assert many.by_class.confusion == one.by_class.confusion


def test_classifiers_are_ranked_each_on_its_own_scale():
    scores, labels = np.array([[3, 0], [2, 0], [1, 0], [0.5, 0]]), [0, 0, 1, 1]
    sites = {name: sent(k * scores, labels) for name, k in (("a", 1), ("b", 50))}
    assert pool_figures(sites, {"a": "one", "b": "another"}).by_class.classes[0].auroc == 1


def test_intervals_cover_the_truth_when_patients_differ():
    generator = np.random.default_rng(0)
    covered, covered_if_ungrouped = [], []
    for seed in range(60):
        groups = np.repeat(np.arange(25), generator.integers(1, 20, 25))
        test = answers(generator.random(len(groups)) < generator.beta(0.8, 0.2, 25)[groups])
        for outcomes, known in ((covered, groups), (covered_if_ungrouped, None)):
            site = sent(*test, known, seed)
            accuracy = pool_figures({"a": site}).overall.accuracy
            outcomes.append(accuracy.low < 0.8 < accuracy.high)
    assert np.mean(covered) >= 0.94 > 0.7 > np.mean(covered_if_ungrouped)


def test_sites_with_one_patient_each_are_as_uncertain_as_one_site_with_them_all():
    test = answers(np.repeat(np.arange(16) < 10, 10))
    groups = np.arange(160) // 10
    apart = {
        str(g): sent(*(a[groups == g] for a in test), np.zeros(10, int), seed=g) for g in range(16)
    }
    together = pool_figures({"a": sent(*test, groups)}).overall.accuracy
    assert width(pool_figures(apart).overall.accuracy) == pytest.approx(width(together), rel=0.1)
    assert width(together) > 0.4


def test_the_gain_is_paired():
    scores, labels = answers(np.arange(200) < 110)
    alone, _ = answers(np.arange(200) < 100)
    overall = pool_figures({"a": sent(scores, labels, scores_alone=alone)}).overall
    assert overall.gain.value == 0.05
    # Ten images differ, all one way. The lower limit allows for one that differs the other way.
    exact = binomtest(10, 200).proportion_ci()
    assert overall.gain.high == pytest.approx(exact.high, abs=0.005)
    assert 0 < overall.gain.low < exact.low
    assert overall.alone.high > overall.accuracy.value


def test_a_rare_class_makes_balanced_accuracy_uncertain():
    labels = np.repeat([0, 1], [500, 4])
    figures = pool_figures({"a": sent(np.eye(2)[labels], labels)})
    assert figures.overall.accuracy.low > 0.99 > 0.85 > figures.by_class.balanced_accuracy.low


def test_nothing_that_is_sent_grows_with_the_images():
    def shapes(images):
        scores = log_softmax(answers(np.arange(images) % 3 > 0)[0], axis=1)
        arrays = SiteScores(sent(scores, np.arange(images) % 2)).arrays()
        return {name: array.shape for name, array in arrays.items()}

    assert shapes(12) == shapes(1200)
