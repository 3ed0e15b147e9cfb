"""Thresholds and figures from the sites' counts, against scikit-learn on the pooled predictions."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn import metrics

from fedsight.evaluation import roc, tally
from fedsight.evaluation.figures import Target, Threshold, threshold_text
from fedsight.evaluation.operating_point import (
    ThresholdRequest,
    decide,
    pool_detections,
)
from fedsight.evaluation.site_scores import SiteScores, assess, assess_at_threshold
from fedsight.evaluation.tally import Predictions, pool_histograms

TEMPERATURE = 4.0


def patients(seed, count, classes=3, images=4):
    """Draw patients of one class each, whose images are alike."""
    generator = np.random.default_rng(seed)
    groups = np.repeat(np.arange(count), generator.integers(1, 2 * images, count))
    labels = generator.integers(classes, size=count)[groups]
    noise = generator.normal(size=(count, classes))[groups]
    noise += generator.normal(size=(len(groups), classes))
    return Predictions(TEMPERATURE * (2 * np.eye(classes)[labels] + noise), labels, groups, seed)


def over_the_wire(validation, test, asked=None, by_class=True):
    return SiteScores.from_arrays(SiteScores.of(validation, test, asked, by_class).arrays())


def study(sites, target, withholding=()):
    def ask(requests):
        return {n: over_the_wire(*sites[n], r, n not in withholding) for n, r in requests.items()}

    return assess_at_threshold(ask, target, dict.fromkeys(sites, ""), {"": TEMPERATURE})


def pooled(parts):
    logits = np.vstack([part.logits for part in parts])
    return softmax(logits / TEMPERATURE, axis=1), np.concatenate([part.labels for part in parts])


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
    found = study(sites, Target("ill", 1, 3, **{rate: 0.9}))
    point, (validations, tests) = found.operating_point, zip(*sites.values(), strict=True)
    assert 0.9 <= getattr(point.validation, rate) < 0.92
    assert_rates(point.validation, validations, point.threshold)
    assert_rates(point, tests, point.threshold)
    assert_rates(point.by_group, list(map(means_by_group, tests)), point.threshold)
    assert_rates(found.detections["b"], tests[1:2], point.threshold)
    assert found.figures.by_class.classes[1].auroc == pytest.approx(point.auroc)

    confidences, labels = pooled(tests)
    false, true = np.transpose(found.figures.curve)
    exact = metrics.confusion_matrix_at_thresholds(labels == 1, confidences[:, 1])
    assert set(zip(false, true, strict=True)) <= set(zip(exact[1], exact[3], strict=True))
    precision = np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1]
    expected = metrics.average_precision_score(labels == 1, confidences[:, 1])
    assert precision == pytest.approx(expected, abs=0.01)


def test_the_test_images_do_not_move_the_threshold(sites):
    others = {name: (validation, patients(99, 20)) for name, (validation, _) in sites.items()}
    target = Target("ill", 1, 3, specificity=0.9)
    assert study(sites, target).thresholds == study(others, target).thresholds != {}


@pytest.mark.parametrize(
    ("target", "low", "high"),
    [
        ({"specificity": 0.8}, 0.8, 0.9),  # Of 9 + 1 ranks, 8 lie below it.
        ({"specificity": 0.9}, 0.9, 0.92),
        ({"sensitivity": 0.8}, 0.1, 0.2),
        ({}, 0.49, 0.51),
    ],
)
def test_a_threshold_by_hand(target, low, high):
    confidences = np.tile(np.arange(1, 10) / 10, 2)
    logits = np.log(np.column_stack([1 - confidences, confidences]))
    counts = tally.tally(Predictions(logits, np.repeat([0, 1], 9), np.arange(18), 0))
    histograms = pool_histograms([counts], 1)
    assert low < roc.choose_threshold(histograms, Target("ill", 1, 2, **target)) <= high
    assert roc.choose_threshold(histograms, Target("ill", 1, 2, specificity=0.91)) is None


def test_below_its_threshold_the_likeliest_other_class_is_the_answer():
    confidences = np.array([[0.1, 0.7, 0.2], [0.05, 0.8, 0.15], [0.6, 0.3, 0.1]])
    assert decide(confidences, None).tolist() == [1, 1, 0]
    assert decide(confidences, Threshold(1, 0.8)).tolist() == [2, 1, 0]
    assert decide(confidences, Threshold(1, 0.3)).tolist() == [1, 1, 1]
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
        "a": over_the_wire(None, Predictions(logits, labels, groups, 0)),
        "b": over_the_wire(None, without_groups),
    }
    # One sure image outweighs two unsure ones in group 7, and in 5. Group 9 has two labels.
    by_group = assess(scores).figures.by_group
    assert (by_group.groups, by_group.mixed, by_group.accuracy.value) == (4, 1, 0.75)
    assert assess({"b": scores["b"]}).figures.by_group is None


def test_each_sites_figures_by_class_are_its_own(sites):
    scores = {"a": over_the_wire(*sites["a"]), "b": over_the_wire(sites["b"][0], None)}
    found = assess(scores | {"c": over_the_wire(*sites["c"], by_class=False)})
    assert found.for_a_site("c", "xyz").get("by_class") is None
    for site, images in (("a", sites["a"][1]), ("b", sites["b"][0])):
        row, truth = found.for_a_site(site, "xyz")["by_class"]["y"], images.labels == 1
        specificity, sensitivity = metrics.recall_score(
            truth, images.logits.argmax(axis=1) == 1, average=None
        )
        assert (row.sensitivity.value, row.specificity) == pytest.approx((sensitivity, specificity))
        area = metrics.roc_auc_score(truth, softmax(images.logits, axis=1)[:, 1])
        assert row.auroc == pytest.approx(area, abs=3e-3)


def test_a_site_that_withholds_its_classes_sends_nothing_by_class(sites):
    asked = ThresholdRequest(
        positive=1, temperature=1, threshold=0.5, test_histograms=[1] * 2 * roc.BINS
    )
    sent = SiteScores.of(*sites["a"], asked, by_class=False).arrays()
    assert {name.split(".")[1] for name in sent if "." in name} == {
        "sample",
        "confidence",
        "overall",
    }
    point = study(sites, Target("ill", 1, 3, specificity=0.9), withholding="a").operating_point
    assert point.left_out == ["a"]
    assert_rates(point, [sites["b"][1], sites["c"][1]], point.threshold)


def test_a_test_of_one_class_gives_the_rates_that_it_can(sites):
    validation, test = sites["a"]
    healthy = Predictions(test.logits, 0 * test.labels, test.groups, 0)
    point = study({"a": (validation, healthy)}, Target("ill", 1, 3, 0.9)).operating_point
    assert (point.positives, point.sensitivity, point.auroc) == (0, None, None)
    assert 0 < point.specificity < 1


@pytest.mark.parametrize(
    ("trials", "count", "images", "area"),
    [
        (60, 40, 5, 0.85),
        *(
            pytest.param(500, count, images, area, marks=pytest.mark.slow)
            for count, images in ((40, 1), (30, 6), (150, 3))
            for area in (0.7, 0.95)
        ),
    ],
)
def test_the_intervals_cover_the_truth(monkeypatch, trials, count, images, area):
    """Scores are normal, and 60% of their variance is the patient's. A third are positive."""
    monkeypatch.setattr(tally, "confidence_table", lambda *_: None)  # It takes the most time.
    gap, generator = np.sqrt(2) * norm.ppf(area), np.random.default_rng(0)
    right = norm.cdf(gap / 2)
    truth = {"sensitivity": right, "specificity": right, "auroc": area}
    truth |= {"ppv": right / (right + 2 * (1 - right)), "npv": 2 * right / (2 * right + 1 - right)}
    covered = {rate: [] for rate in truth}
    for seed in range(trials):
        groups = np.repeat(np.arange(count), generator.integers(1, 2 * images, count))
        labels = 1 * (generator.random(count) < 1 / 3)[groups]
        scores = gap * (labels - 0.5) + np.sqrt(0.6) * generator.normal(size=count)[groups]
        scores += np.sqrt(0.4) * generator.normal(size=len(groups))
        logits = np.column_stack([0 * scores, scores])
        histograms = np.zeros((2, roc.BINS))
        np.add.at(histograms, (labels, roc.score_bins(logits)[:, 1]), 1)
        asked = ThresholdRequest(
            positive=1, temperature=1, threshold=0.5, test_histograms=histograms.ravel().tolist()
        )
        counts = [
            SiteScores.of(
                None, Predictions(logits[own], labels[own], groups[own], 2 * seed + n), asked
            ).test
            for n, own in enumerate((groups % 2 == 0, groups % 2 == 1))
        ]
        rates = pool_detections(counts, 1)
        for rate, value in truth.items():
            if estimate := rates.estimate(rate):
                covered[rate].append(estimate.low <= value <= estimate.high)
    shares = {rate: round(float(np.mean(outcomes)), 3) for rate, outcomes in covered.items()}
    print(shares)
    assert min(shares.values()) >= (0.9 if trials > 100 else 0.88)
