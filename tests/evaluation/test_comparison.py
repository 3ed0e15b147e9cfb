"""Paired differences, against scikit-learn and SciPy, and on simulated patients."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from fedsight.core.findings import UNKNOWN
from fedsight.evaluation.comparison import Outputs, compare_outputs
from fedsight.evaluation.findings import FindingsTask
from fedsight.evaluation.task import Task
from tests.evaluation.test_coverage import SIZES

CLASSES = ("a", "b", "c")
AUROC = 'AUROC for "ill"'


def three_classes(count, size):
    """Two models' logits for `count` patients, whose `size` images each are much alike."""
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(count), size)
    labels = generator.choice(3, count, p=(0.5, 0.3, 0.2))[groups]

    def noise():
        return generator.normal(size=(count, 3))[groups] + generator.normal(
            0, 0.3, (len(groups), 3)
        )

    first = np.eye(3)[labels] + noise()
    return labels, groups, [first, first + 0.3 * np.eye(3)[labels] + 0.7 * noise()]


def compared(task, labels, groups, logits, threshold=None):
    outputs = [Outputs.of(task, task.rule_of({"": task.rule(None, threshold)}), x) for x in logits]
    return compare_outputs(task, labels, groups, outputs)


def by_scikit_learn(labels, logits):
    return {
        "accuracy": metrics.accuracy_score(labels, logits.argmax(axis=1)),
        "balanced accuracy": metrics.balanced_accuracy_score(labels, logits.argmax(axis=1)),
        "macro AUROC": metrics.roc_auc_score(labels, softmax(logits, axis=1), multi_class="ovr"),
    }


def test_the_figures_are_scikit_learns_and_the_intervals_a_bootstrap_of_patients():
    labels, groups, logits = three_classes(600, 3)
    found = compared(Task(CLASSES), labels, groups, logits)
    assert (found.images, found.groups) == (1800, 600)
    first, second = (by_scikit_learn(labels, own) for own in logits)
    assert list(found.figures) == list(first)

    def gains(patients):
        rows = (3 * patients[:, None] + np.arange(3)).ravel()
        old, new = ([*by_scikit_learn(labels[rows], own[rows]).values()] for own in logits)
        return np.subtract(new, old)

    errors = stats.bootstrap(
        [np.arange(600)], gains, n_resamples=200, method="basic", rng=np.random.default_rng(0)
    ).standard_error
    for (name, figure), error in zip(found.figures.items(), errors, strict=True):
        assert (figure.first, figure.second) == pytest.approx((first[name], second[name]))
        assert figure.gain.value == pytest.approx(second[name] - first[name])
        assert (figure.gain.high - figure.gain.low) / 2 == pytest.approx(1.96 * error, rel=0.25)


def test_the_variances_are_the_paired_t_tests_and_delongs(monkeypatch):
    monkeypatch.setattr(
        "fedsight.evaluation.comparison.difference_interval", lambda _, variance, __: variance
    )
    labels, groups, logits = three_classes(200, 1)
    found = compared(Task(CLASSES, "c"), labels, groups, logits).figures
    old, new = (1 * (own.argmax(axis=1) == labels) for own in logits)
    assert found["accuracy"].gain == pytest.approx(stats.sem(new - old) ** 2)
    scores = [softmax(own, axis=1)[:, 2] for own in logits]
    old, new = (1 * (own[labels == 2, None] > own[labels != 2]) for own in scores)
    delong = sum(stats.sem((new - old).mean(axis=axis)) ** 2 for axis in (0, 1))
    assert found['AUROC for "c"'].gain == pytest.approx(delong)


def test_a_threshold_decides_the_answers_and_the_auroc_leads():
    labels, groups, logits = three_classes(100, 2)
    found = compared(Task(CLASSES, "c"), labels, groups, logits, threshold=0.2).figures
    scores = softmax(logits[1], axis=1)[:, 2]
    specificity, sensitivity = metrics.recall_score(labels == 2, scores >= 0.2, average=None)
    answers = np.where(scores >= 0.2, 2, logits[1][:, :2].argmax(axis=1))
    expected = [metrics.roc_auc_score(labels == 2, scores), sensitivity, specificity]
    expected += [np.mean(answers == labels), metrics.balanced_accuracy_score(labels, answers)]
    assert [figure.second for figure in found.values()] == pytest.approx(expected)


def test_each_finding_counts_only_where_it_is_known():
    generator = np.random.default_rng(0)
    labels = generator.choice([UNKNOWN, 0, 1], (200, 3))
    labels[:, 2] = UNKNOWN
    logits = generator.normal(size=(2, 200, 6))
    found = compared(FindingsTask(CLASSES), labels, np.arange(200), logits).figures
    margins = logits[1, :, 1::2] - logits[1, :, ::2]
    known = [
        (y[y != UNKNOWN], s[y != UNKNOWN]) for y, s in zip(labels.T[:2], margins.T[:2], strict=True)
    ]
    areas = [metrics.roc_auc_score(y, s) for y, s in known]
    assert {name: figure.second for name, figure in found.items()} == pytest.approx(
        {
            "macro AUROC": np.mean(areas),
            "accuracy": np.mean([metrics.accuracy_score(y, s > 0) for y, s in known]),
            "balanced accuracy": np.mean(
                [metrics.balanced_accuracy_score(y, s > 0) for y, s in known]
            ),
            'AUROC for "a"': areas[0],
            'AUROC for "b"': areas[1],
        }
    )


def test_swapping_the_models_turns_every_interval_round():
    labels, groups, logits = three_classes(20, 2)
    forth, back = (compared(Task(CLASSES), labels, groups, logits[::step]) for step in (1, -1))
    for one, other in zip(forth.figures.values(), back.figures.values(), strict=True):
        assert one.gain.interval == pytest.approx((-other.gain.high, -other.gain.low))


def test_one_patient_shows_nothing_however_many_images_it_has():
    labels, logits = np.zeros(500, int), np.eye(3)[np.repeat([[1], [0]], 500, axis=1)]
    found = compared(Task(CLASSES, "c"), labels, labels, logits).figures
    assert list(found) == ["specificity", "accuracy", "balanced accuracy"]
    assert found["accuracy"].gain.low < 0 < found["accuracy"].gain.value


def patients(generator, count, sizes, changed, gaps):
    """A third are ill. The second model differs from the first on a share of the patients."""
    groups = np.repeat(np.arange(count), SIZES[sizes](generator, count))
    labels = 1 * (generator.random(count) < 1 / 3)[groups]

    def margins(gap):
        own = generator.normal(size=len(groups))
        return gap / 2 + 0.8 * generator.normal(size=count)[groups] + 0.6 * own

    first = margins(gaps[0])
    second = np.where((generator.random(count) < changed)[groups], margins(gaps[1]), first)
    return labels, groups, [own[:, None] * np.eye(2)[labels] for own in (first, second)]


@pytest.mark.parametrize(
    ("count", "sizes", "changed", "gaps"),
    [
        pytest.param(200, "one", 1, (1.5, 2), id="independent images"),
        pytest.param(100, "skewed", 1, (1.5, 2), id="patients of unequal sizes"),
        pytest.param(6, "many", 1, (1.5, 1.5), id="six patients"),
        pytest.param(15, "skewed", 1, (1, 3), id="fifteen patients"),
        pytest.param(150, "one", 0.02, (1.5, 1.5), id="rarely different"),
        pytest.param(150, "one", 0.02, (3, -3), id="rarely different, and then worse"),
        pytest.param(40, "few", 0.06, (3, -3), id="a few patients all wrong"),
    ],
)
def test_the_intervals_cover_the_truth(count, sizes, changed, gaps):
    generator, task = np.random.default_rng(0), Task(("well", "ill"), "ill")
    runs = [
        compared(task, *patients(generator, count, sizes, changed, gaps)).figures
        for _ in range(400)
    ]
    means, chances = np.divide(gaps, 2), np.array([1 - changed, changed])
    areas = stats.norm.cdf((means[:, None] + means) / np.sqrt(2))
    right = changed * np.diff(stats.norm.cdf(means)).item()
    truth = dict.fromkeys(("sensitivity", "specificity", "accuracy", "balanced accuracy"), right)
    for name, value in (truth | {AUROC: chances @ areas @ chances - areas[0, 0]}).items():
        values, lows, highs = np.transpose(
            [list(dict(run[name].gain).values()) for run in runs if name in run]
        )
        coverage, width = np.mean((lows <= value) & (value <= highs)), np.mean(highs - lows)
        print(f"{name}: coverage {coverage:.3f}, {width / (2 * 1.96 * np.std(values)):.2f} wide")
        assert coverage >= 0.94
        if changed == 1 and count >= 100:  # An interval from −1 to 1 would cover too.
            assert width < 1.6 * 2 * 1.96 * np.std(values)
