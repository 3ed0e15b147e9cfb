"""Each caution appears when its cause does, and not before."""

import numpy as np
import pytest

from fedsight.evaluation.figures import Detection, Estimate, Forecast, OperatingPoint
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.tally import Predictions, pool_figures
from fedsight.evaluation.task import Task
from fedsight.report.page import render
from fedsight.report.terminal import summary_lines
from fedsight.runs.cautions import threshold_cautions, with_cautions
from fedsight.runs.finished import Run
from fedsight.runs.formats import Adaptation, RunResult, SiteResult
from tests.report.runs import text_of

CLASSES = ["common", "other", "rare"]
LABELS = np.repeat([0, 1, 2], [120, 79, 1])


def run_with(wrong=0, margin=3.0, **changes):
    """Return a run that takes so many of "common" for "other", and misses the one "rare"."""
    answers = np.where((np.arange(200) < wrong) | (LABELS == 2), 1, LABELS)
    images = Predictions(margin * np.eye(3)[answers], LABELS, np.arange(200), seed=0)
    figures = pool_figures({"oslo": Task.of(CLASSES).tally(images, Rule())})
    values = {
        "method": "ga",
        "classes": CLASSES,
        "sites": ["lyon", "pune"],
        "holdout": "oslo",
        "accuracy": figures.overall.accuracy.value,
        "accuracy_interval": (figures.overall.accuracy.low, figures.overall.accuracy.high),
        "baseline": figures.by_class.baseline(CLASSES),
        "validation_accuracy": 0.95,
        "calibrated": True,
        "bytes_per_site": 1,
        "per_site": {"oslo": SiteResult(encoder="e", largest_upload_bytes=1)},
    }
    return Run(with_cautions(Run(RunResult(**values | changes), {}, figures)), {}, figures)


def member(alone, own, interval):
    figures = {"alone_accuracy": alone, "own_accuracy": own, "gain_interval": interval}
    return {"lyon": SiteResult(encoder="e", largest_upload_bytes=1, kept_back_images=50, **figures)}


def forecast(mean):
    return Forecast(low=mean, high=mean, mean=mean, adapted_mean=mean, by_site={}, stand_in=False)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"wrong": 20}, []),
        ({"wrong": 40}, ["far-below-validation"]),
        ({"wrong": 40, "margin": 9, "validation_accuracy": 0.8}, ["confident-and-wrong"]),
        ({"wrong": 79, "margin": 1, "validation_accuracy": 0.6}, []),
        ({"wrong": 80, "margin": 1, "validation_accuracy": 0.6}, ["worse-than-guessing"]),
        ({"forecast": forecast(0.9)}, []),
        ({"forecast": forecast(0.8)}, ["low-forecast"]),
        ({"forecast": forecast(0.8).model_copy(update={"stand_in": True})}, []),
        ({"per_site": member(0.8, 0.8, (-0.1, 0.1))}, []),
        ({"per_site": member(0.9, 0.7, (-0.3, -0.1))}, ["better-alone"]),
        ({"weights": {"lyon": [0.5, 0.94], "pune": [0.5, 0.06]}}, []),
        ({"weights": {"lyon": [0.5, 0.96], "pune": [0.5, 0.04]}}, ["vanished-weight"]),
        ({"test_copies": 3}, ["test-copies"]),
    ],
)
def test_a_caution_reaches_the_result_the_terminal_and_the_page(changes, expected):
    run = run_with(**changes)
    assert [caution.kind for caution in run.result.cautions] == expected
    for caution in run.result.cautions:
        assert f"Caution: {caution.text}" in summary_lines(run.result)
        assert caution.text[:30] in render(run)


def test_the_page_says_whether_to_use_the_model():
    def answer(**changes):
        return text_of(render(run_with(**changes))).partition("At a new site: ")[2]

    assert answer().startswith("Perhaps, once you have checked it there.")
    assert answer(forecast=forecast(0.5)).startswith("Not as it is.")
    assert answer(wrong=100).startswith("No. It did worse than guessing.")
    assert answer(wrong=70, validation_accuracy=0.65).startswith("Not yet.")


@pytest.mark.parametrize(
    ("holdout", "first", "share"),
    [
        ("oslo", 'Accuracy on the held-out site "oslo": 0.895', "89.5%"),
        (None, "Rough forecast for a new site: 0.700", "70.0%"),
    ],
)
def test_a_new_site_leads_beside_the_commonest_class_and_validation_follows(holdout, first, share):
    run = run_with(wrong=20, holdout=holdout, forecast=forecast(0.7))
    lines, page = summary_lines(run.result), render(run)
    headline = text_of(page, "h1")
    at_home = text_of(page, "header").partition(headline)[2].partition("Can I use it?")[0]
    assert lines[0].startswith(first)
    assert lines[1:3] == [
        'Always answering "common", the commonest class of the test: 0.600',
        "Validation at the sites that trained it, which is optimistic: 0.950",
    ]
    assert all(part in headline for part in (share, "took no part", "right on 60.0%"))
    assert all(part in at_home for part in ("95.0%", "optimistic"))


@pytest.mark.parametrize(
    ("low", "high", "said"),
    [(0.01, 0.2, "helped"), (-0.01, 0.2, "is not shown to help"), (-0.2, -0.01, "did harm")],
)
def test_a_gain_is_claimed_only_if_its_interval_excludes_zero(low, high, said):
    gain = Estimate(value=(low + high) / 2, low=low, high=high)
    adaptation = Adaptation(images=200, labelled=True, before=gain, gain=gain)
    run = run_with(made_by="adapt", holdout=None, adaptation=adaptation)
    assert f"Adapting {said}:" in "".join(summary_lines(run.result))
    assert f"Adapting {said}." in render(run)


def test_the_commonest_mistake_leads_and_not_the_class_of_one_image():
    run = run_with(wrong=60)
    findings = render(run).partition("</dl>")[2]
    assert text_of(findings, "ul").startswith(
        "Its commonest mistake is to take “common” for “other”. "
        "It does so for 60 of that class's 120 images."
    )
    assert [name for name, _ in run.classes_weakest_first] == ["common", "rare", "other"]


@pytest.mark.parametrize(
    ("specificity", "sensitivity", "expected"),
    [
        ((0.88, 0.8, 0.94), (0.7, 0.6, 0.8), []),
        ((0.8, 0.6, 0.92), (0.7, 0.6, 0.8), ["may not hold at “oslo”. Its specificity is 80.0%"]),
        ((0.87, 0.85, 0.89), (0.7, 0.6, 0.8), ["does not hold at “oslo”. Its specificity is 87"]),
        ((1, 0.97, 1), (0.2, 0.1, 0.3), ["does not hold at “oslo”. Its sensitivity is 20.0%"]),
    ],
)
def test_a_threshold_that_does_not_hold_is_named(specificity, sensitivity, expected):
    point = OperatingPoint(
        **{"positive": "ill", "threshold": 0.3, "target_specificity": 0.9, "set_on": 50},
        **{"specificity": specificity[0], "specificity_interval": specificity[1:]},
        **{"sensitivity": sensitivity[0], "sensitivity_interval": sensitivity[1:]},
        validation=Detection(sensitivity=0.8, sensitivity_interval=(0.7, 0.9)),
    )
    result = RunResult(
        **{"method": "ga", "classes": ["ill", "well"], "sites": [], "holdout": "oslo"},
        **{"accuracy": None, "bytes_per_site": 0, "per_site": {}, "operating_point": point},
    )
    texts = [caution.text for caution in threshold_cautions(Run(result, {}))]
    assert len(texts) == len(expected)
    assert all(part in text for part, text in zip(expected, texts, strict=True))
