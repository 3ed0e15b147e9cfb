"""Thresholds and figures from the sites' counts, against scikit-learn on the pooled predictions."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from fedsight.core.wording import threshold_text
from fedsight.evaluation.assessment import assess, pool_scores
from fedsight.evaluation.figures import Threshold
from fedsight.evaluation.rule import Calibration, Rule
from fedsight.evaluation.site_scores import SiteScores, TallyRequest
from fedsight.evaluation.tally import Predictions
from fedsight.evaluation.task import Task

CALIBRATION = Calibration(temperature=4, intercepts=[0, -1, 0.5], shares=[0.3, 0.2, 0.5])


def task_of(num_classes, positive=None, **target):
    return Task.of(list(map(str, range(num_classes))), positive, **target)


def patients(seed, count, classes=3, images=4):
    """Draw patients of one class each, whose images are alike."""
    generator = np.random.default_rng(seed)
    groups = np.repeat(np.arange(count), generator.integers(1, 2 * images, count))
    labels = generator.integers(classes, size=count)[groups]
    noise = generator.normal(size=(count, classes))[groups]
    noise += generator.normal(size=(len(groups), classes))
    return Predictions(4 * (2 * np.eye(classes)[labels] + noise), labels, groups, seed)


def over_the_wire(task, validation, test, asked=None):
    scores = SiteScores.of(task, validation, test, asked or TallyRequest(rule=Rule()))
    return SiteScores.from_arrays(scores.arrays())


def study(sites, task):
    def ask(requests):
        return {name: over_the_wire(task, *sites[name], asked) for name, asked in requests.items()}

    return assess(task, ask, dict.fromkeys(sites, ""), {"": CALIBRATION})


def pooled(parts):
    logits = np.vstack([part.logits for part in parts])
    confidences = softmax(logits / 4 + CALIBRATION.intercepts, axis=1)
    return confidences, np.concatenate([part.labels for part in parts])


def answers_and_labels(parts, threshold):
    (confidences, labels), logits = pooled(parts), np.vstack([part.logits for part in parts])
    return np.where(confidences[:, 1] >= threshold, 1, 2 * (logits[:, 2] > logits[:, 0])), labels


def means_by_group(part):
    members = [part.groups == group for group in np.unique(part.groups)]
    logits = np.array([part.logits[own].mean(axis=0) for own in members])
    return Predictions(logits, np.array([part.labels[own][0] for own in members]), None, 0)


def assert_rates(rates, parts, threshold):
    confidences, labels = pooled(parts)
    truth, found = labels == 1, confidences[:, 1] >= threshold
    assert (rates.positives, rates.negatives) == (truth.sum(), (~truth).sum())
    (npv, ppv), (specificity, sensitivity), *_ = metrics.precision_recall_fscore_support(
        truth, found
    )
    assert (rates.sensitivity, rates.specificity) == pytest.approx((sensitivity, specificity))
    assert (rates.ppv, rates.npv) == pytest.approx((ppv, npv))
    assert rates.auroc == pytest.approx(metrics.roc_auc_score(truth, confidences[:, 1]), abs=3e-3)


@pytest.fixture(scope="module")
def sites():
    return {name: (patients(n, 60), patients(10 + n, 70)) for n, name in enumerate("abc")}


@pytest.mark.parametrize("rate", ["specificity", "sensitivity"])
def test_every_figure_is_that_of_the_pooled_predictions(sites, rate):
    found = study(sites, task_of(3, "1", **{rate: 0.9}))
    point, (validations, tests) = found.operating_point, zip(*sites.values(), strict=True)
    assert 0.9 <= getattr(point.validation, rate) < 0.92
    assert_rates(point.validation, validations, point.threshold)
    assert_rates(point, tests, point.threshold)
    assert_rates(point.by_group, list(map(means_by_group, tests)), point.threshold)
    assert_rates(found.for_a_site("b")["operating_point"], tests[1:2], point.threshold)
    assert found.figures.by_class.classes[1].auroc == pytest.approx(point.auroc)

    for figure, parts in (
        (found.figures.overall, tests),
        (found.figures.per_site["b"], tests[1:2]),
        (found.figures.validation["b"], validations[1:2]),
        (found.figures.by_group, list(map(means_by_group, tests))),
    ):
        assert figure.accuracy.value == np.mean(
            np.equal(*answers_and_labels(parts, point.threshold))
        )
    answers, labels = answers_and_labels(tests, point.threshold)
    confusion = metrics.confusion_matrix(labels, answers)
    assert all(confusion[row, column] == n for row, column, n in found.figures.by_class.confusion)

    confidences, labels = pooled(tests)
    claimed = sum(band.images * band.confidence for band in found.figures.confidence)
    assert claimed == pytest.approx(confidences[np.arange(len(labels)), answers].sum())
    false, true = np.transpose(found.figures.curve)
    exact = metrics.confusion_matrix_at_thresholds(labels == 1, confidences[:, 1])
    assert set(zip(false, true, strict=True)) <= set(zip(exact[1], exact[3], strict=True))
    precision = np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1]
    expected = metrics.average_precision_score(labels == 1, confidences[:, 1])
    assert precision == pytest.approx(expected, abs=0.01)


def test_the_test_images_do_not_move_the_threshold(sites):
    others = {name: (validation, patients(99, 20)) for name, (validation, _) in sites.items()}
    target = task_of(3, "1", specificity=0.9)
    assert study(sites, target).thresholds == study(others, target).thresholds != {}


@pytest.mark.parametrize(
    ("target", "low", "high"),
    [
        ({"specificity": 0.8}, 0.8, 0.9),  # Of 9 + 1 ranks, 8 lie below it.
        ({"specificity": 0.9}, 0.9, 0.92),
        ({"sensitivity": 0.8}, 0.1, 0.2),
    ],
)
def test_a_threshold_by_hand(target, low, high):
    confidences = np.tile(np.arange(1, 10) / 10, 2)
    logits = np.log(np.column_stack([1 - confidences, confidences]))
    counts = task_of(2).tally(Predictions(logits, np.repeat([0, 1], 9), np.arange(18), 0), Rule())
    assert low < task_of(2, "1", **target).fit_threshold([counts], Rule()) <= high
    assert task_of(2, "1", specificity=0.91).fit_threshold([counts], Rule()) is None


def test_below_its_threshold_the_best_other_class_is_the_answer():
    logits = np.log([[0.1, 0.7, 0.2], [0.05, 0.85, 0.1], [0.6, 0.3, 0.1]])
    assert Rule().answers(logits).tolist() == [1, 1, 0]
    assert Rule(threshold=Threshold(1, 0.8)).answers(logits).tolist() == [2, 1, 0]
    assert Rule(threshold=Threshold(1, 0.25)).answers(logits).tolist() == [1, 1, 1]
    assert list(map(threshold_text, (0.123456, 0.99987654, 2.5e-7))) == [
        "0.123",
        "0.999877",
        "2.5e-07",
    ]


def test_groups_by_hand():
    logits = np.array([[0, 3], [1, 0], [1, 0], [2, 0], [0, 1], [0, 1], [1, 0]], float)
    labels, groups = np.array([1, 1, 1, 1, 1, 0, 1]), np.array([7, 7, 7, 5, 5, 9, 9])
    without_groups = Predictions(np.eye(2), np.arange(2), np.arange(2), 1)
    scores = {
        "a": over_the_wire(task_of(2), None, Predictions(logits, labels, groups, 0)),
        "b": over_the_wire(task_of(2), None, without_groups),
    }
    # One sure image outweighs two unsure ones in group 7, and in 5. Group 9 has two labels.
    by_group = pool_scores(task_of(2), scores).figures.by_group
    assert (by_group.groups, by_group.mixed, by_group.accuracy.value) == (4, 1, 0.75)
    assert pool_scores(task_of(2), {"b": scores["b"]}).figures.by_group is None


def test_each_sites_figures_by_class_are_its_own(sites):
    task = Task(("x", "y", "z"))
    scores = {"a": over_the_wire(task, *sites["a"]), "b": over_the_wire(task, sites["b"][0], None)}
    found = pool_scores(task, scores)
    for site, images in (("a", sites["a"][1]), ("b", sites["b"][0])):
        row, truth = found.for_a_site(site)["by_class"]["y"], images.labels == 1
        specificity, sensitivity = metrics.recall_score(
            truth, images.logits.argmax(axis=1) == 1, average=None
        )
        assert (row.sensitivity.value, row.specificity) == pytest.approx((sensitivity, specificity))
        area = metrics.roc_auc_score(truth, softmax(images.logits, axis=1)[:, 1])
        assert row.auroc == pytest.approx(area, abs=3e-3)


def test_a_test_of_one_class_gives_the_rates_that_it_can(sites):
    validation, test = sites["a"]
    healthy = Predictions(test.logits, 0 * test.labels, test.groups, 0)
    point = study({"a": (validation, healthy)}, task_of(3, "1", specificity=0.9)).operating_point
    assert (point.positives, point.sensitivity, point.auroc) == (0, None, None)
    assert 0 < point.specificity < 1
