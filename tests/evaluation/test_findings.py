import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from fedsight.algorithms import discriminant
from fedsight.core.findings import UNKNOWN
from fedsight.evaluation.assessment import assess, assess_here, calibrate
from fedsight.evaluation.findings import FindingsTask
from fedsight.evaluation.site_scores import SiteScores
from fedsight.evaluation.tally import Predictions
from tests.evaluation.test_totals import added_up

TASK = FindingsTask(("effusion", "mass", "nodule"))
PREVALENCE, SLOPES = np.array([0.4, 0.1, 0.2]), np.array([1, 5, 0.2])


def drawn(seed, images=2000, unknown=()):
    """Return logits that rank alike for each finding, but on very different scales."""
    generator = np.random.default_rng(seed)
    labels = 1 * (generator.random((images, 3)) < PREVALENCE)
    logits = np.zeros((images, 6))
    logits[:, 1::2] = SLOPES * (generator.normal(size=labels.shape) + 1.5 * labels + 2)
    labels[generator.random(labels.shape) < 0.1] = labels[:, unknown] = UNKNOWN
    return Predictions(logits, labels, np.arange(images), seed)


def by_sklearn(score, *sites):
    labels, logits = np.vstack([s.labels for s in sites]), np.vstack([s.logits for s in sites])
    columns = zip(labels.T, logits.T[1::2], strict=True)
    return [score(y[y != UNKNOWN], x[y != UNKNOWN]) for y, x in columns]


@pytest.fixture(scope="module")
def sites():
    return {"a": (drawn(0, unknown=[0]), drawn(1, unknown=[0])), "b": (drawn(2), drawn(3))}


@pytest.fixture(scope="module")
def calibrations(sites):
    return calibrate(TASK, {s: SiteScores.to_calibrate(TASK, own[0]) for s, own in sites.items()})


def test_an_unknown_finding_is_left_out_of_the_loss():
    logits = torch.tensor([[0.0, 1, 0, 2, 0, 3], [0, -1, 0, 9, 0, 9]], requires_grad=True)
    labels = torch.tensor([[1, 0, UNKNOWN], [1, UNKNOWN, UNKNOWN]])
    first, second, third = -np.log(expit([1, -2, -1]))
    assert TASK.loss(logits, labels, reduction="none").tolist() == pytest.approx(
        [(first + second) / 2, third]
    )
    balanced = TASK.loss(logits, labels, TASK.balancing_weights(labels))
    assert balanced.item() == pytest.approx(((first + third) / 2 + second) / 2)
    balanced.backward()
    assert (logits.grad[:, 1::2] != 0).tolist() == (labels != UNKNOWN).tolist()


def test_an_image_with_a_rare_finding_is_drawn_more_often():
    weights = TASK.draw_weights(torch.tensor([[0, 0, 0]] * 99 + [[0, 1, 0]]))
    assert weights[-1] > 3 * weights[0]


def test_each_finding_is_scored_on_the_images_where_it_is_known(sites, calibrations):
    found = assess_here(TASK, sites, calibrations).for_the_result(TASK.classes)
    points, tests = found["findings"].values(), [test for _, test in sites.values()]
    areas = by_sklearn(roc_auc_score, *tests)
    assert [point.auroc for point in points] == pytest.approx(areas, abs=2e-3)
    assert [point.average_precision for point in points] == pytest.approx(
        by_sklearn(average_precision_score, *tests), abs=5e-3
    )
    assert found["macro_auroc"] == pytest.approx(np.mean(areas), abs=1e-3)
    assert found["accuracy"] is None
    assert found["findings"]["effusion"].positives == np.sum(sites["b"][1].labels[:, 0] == 1)


def test_each_finding_has_its_own_calibration_and_threshold(sites, calibrations):
    temperatures = [calibrations[key].temperature for key in TASK.parts]
    assert temperatures == pytest.approx(SLOPES / 1.5, rel=0.2)
    task = FindingsTask(TASK.classes, specificity=0.9)
    rule, images = assess_here(task, sites, calibrations).rule(task), drawn(4, 5000)
    assert rule.confidences(images.logits).mean(axis=0) == pytest.approx(PREVALENCE, abs=0.03)
    cleared = np.mean(rule.answers(images.logits) == 0, axis=0, where=images.labels == 0)
    assert cleared == pytest.approx([0.9] * 3, abs=0.03)


def test_without_a_target_a_rare_finding_is_found_as_often_as_it_is_cleared(sites, calibrations):
    rare = assess_here(TASK, sites, calibrations).operating_points["1"]
    assert rare.sensitivity == pytest.approx(rare.specificity, abs=0.1)


def test_masked_totals_give_the_same_figures(sites, calibrations):
    def ask(requests):
        scores = [SiteScores.of(TASK, *own, requests[""]) for own in sites.values()]
        return {"": SiteScores.from_arrays(added_up(TASK, scores, requests[""]).arrays())}

    found = assess(TASK, ask, {"": ""}, calibrations).operating_points
    for key, expected in assess_here(TASK, sites, calibrations).operating_points.items():
        for rate in ("auroc", "average_precision", "sensitivity", "specificity"):
            assert dict(found[key].estimate(rate)) == pytest.approx(dict(expected.estimate(rate)))


def test_the_credits_give_the_macro_auroc_and_its_spread():
    draws = [drawn(seed, 200) for seed in range(300)]
    credits = np.array([TASK.credit(own.logits, own.labels) for own in draws])
    assert credits[0].mean() == pytest.approx(
        np.mean(by_sklearn(roc_auc_score, draws[0])), abs=1e-4
    )
    errors = credits.std(axis=1) / np.sqrt(200)
    assert errors.mean() == pytest.approx(credits.mean(axis=1).std(), rel=0.15)


def test_the_interval_of_an_average_precision_covers_it():
    truth, covered = by_sklearn(average_precision_score, drawn(0, 100_000))[2], 0
    part = TASK.parts["2"]
    for seed in range(100):
        tally = part.tally(drawn(seed, 200).part("2"), part.rule(None))
        low, high = part.detection([tally]).average_precision_interval
        covered += low <= truth <= high
    assert covered >= 92


def test_a_site_learns_a_finding_that_it_never_labelled_and_keeps_it_in_its_own_head():
    generator = np.random.default_rng(0)
    looks = generator.normal(size=(3, 20))

    def site(unknown):
        labels = 1 * (generator.random((400, 3)) < PREVALENCE)
        points = labels @ looks + generator.normal(size=(400, 20)) + generator.normal(size=20)
        return points, labels, np.where(np.arange(3) == unknown, UNKNOWN, labels)

    (points, truth, labels), other = site(unknown=0), site(unknown=1)
    sums = [
        discriminant.SiteSums.of(x, y, 6, x[:0]) for x, _, y in ((points, truth, labels), other)
    ]
    shared = discriminant.logits(discriminant.as_head(discriminant.pool(sums, [1, 1])), points)
    own = TASK.fit_to_labels(shared, points, labels)(shared, points)
    assert roc_auc_score(truth[:, 0], own[:, 1] - own[:, 0]) > 0.97
    assert (own == shared).all(axis=0).tolist() == [True] * 2 + [False] * 4


def test_the_look_of_sites_that_never_label_a_finding_does_not_move_its_scores():
    generator = np.random.default_rng(0)
    looks, sums, sites = generator.normal(size=(3, 20)), [], []
    for unknown, offset in (([0], looks[0]), ([1, 2], 0)):  # The first looks as finding 0 does.
        labels = 1 * (generator.random((400, 3)) < PREVALENCE)
        points = labels @ looks + generator.normal(size=(400, 20)) + offset
        points[:, :5] += 10 * np.any(offset)
        sites.append((points, labels[:, 0].copy()))
        labels[:, unknown] = UNKNOWN
        sums.append(discriminant.SiteSums.of(points, labels, 6, points[:0]))
    classes = discriminant.classes_of(discriminant.totals_of(sums, [1, 1]), are_findings=True)
    for points, truth in sites:
        answers = TASK.answers(discriminant.logits(discriminant.as_head(classes), points))
        assert np.mean(answers[:, 0] == truth) > 0.85
