"""The totals of the counts by class must give the figures that each site's own would."""

import re

import numpy as np
import pytest
from scipy.special import softmax

from fedsight.evaluation.assessment import assess, assess_here
from fedsight.evaluation.calibration import fit_calibration, margin_counts
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.site_scores import SiteScores, TallyRequest
from fedsight.evaluation.totals import joined, shapes_of_counts, take_out_counts
from tests.evaluation.test_assessment import CALIBRATION, patients, task_of
from tests.evaluation.test_calibration import drawn


def added_up(task, sites, asked=None):
    rests, counts = zip(*(take_out_counts(task, site, asked) for site in sites), strict=True)
    names = shapes_of_counts(task, asked)
    return joined(task, rests, {name: sum(own[name] for own in counts) + 1e-9 for name in names})


@pytest.mark.parametrize("task", [task_of(3), task_of(3, "1", sensitivity=0.9)])
def test_the_figures_are_the_same(task):
    sites = {
        "a": (patients(0, 60), patients(1, 70)),
        "without groups": (patients(2, 60, images=1), patients(3, 70, images=1)),
        "without a test": (patients(4, 60), None),
    }

    def ask(requests):
        scores = [SiteScores.of(task, *own, requests[""]) for own in sites.values()]
        return {"": added_up(task, scores, requests[""])}

    found = assess(task, ask, {"": ""}, {"": CALIBRATION})
    expected = assess_here(task, sites, {"": CALIBRATION})
    assert found.figures.by_group.by_class is not None
    assert numbers(found.with_the_sites_of(expected)) == pytest.approx(numbers(expected))


def numbers(assessment):
    text = f"{assessment.figures!r} {assessment.operating_point!r}"
    return list(map(float, re.findall(r"\d[\d.e-]*", text)))


def calibrations(shares):
    margins = [margin_counts(*drawn(shares, seed=seed)) for seed in range(2)]
    total = added_up(task_of(len(shares)), [SiteScores(margins=m) for m in margins])
    return fit_calibration([total.margins]), fit_calibration(margins)


def test_the_calibration_is_the_same():
    found, expected = calibrations([0.7, 0.2, 0.1])
    assert found.shares == expected.shares
    assert found.temperature == pytest.approx(expected.temperature, rel=1e-4)
    assert found.intercepts == pytest.approx(expected.intercepts, abs=1e-4)


def test_many_classes_share_one_histogram_and_take_their_intercepts_from_their_shares():
    found, expected = calibrations(np.linspace(1, 4, 80) / 200)
    assert shapes_of_counts(task_of(80), None)["margins"][:2] == (1, 1)
    assert found.temperature == pytest.approx(1, rel=0.1)
    assert softmax(found.intercepts) == pytest.approx(expected.shares)


def test_what_stays_open_does_not_tell_a_sites_classes():
    asked = TallyRequest(rule=Rule())
    scores = SiteScores.of(task_of(3), None, patients(0, 200, images=1), asked)
    rest, counts = take_out_counts(task_of(3), scores, asked)
    assert {name.split(".")[1] for name in rest.arrays() if "." in name} == {
        "sample",
        "confidence",
        "overall",
    }
    # With the same draws, this covariance would be the site's number of images in each class.
    draws = np.column_stack([rest.test.overall.images, counts["test.by_class.images"]])[1:]
    assert np.abs(np.corrcoef(draws.T)[0, 1:]).max() < 0.2
