"""What the page says."""

import re

import numpy as np
import pytest

from fedsight.core import wording
from fedsight.report import charts
from fedsight.report.charts import geometry_map
from fedsight.runs.reading import read_result
from tests.report import runs
from tests.report.runs import write_run

CLASSES, SITES = ["cat", "dog", "owl"], ["lyon", "oslo"]


def text_of(page, part="html"):
    return runs.text_of(page.read_text(), part)


def test_ga_opens_with_how_good_where_and_against_what(tmp_path):
    page = write_run(tmp_path, "ga", CLASSES, SITES, holdout="pune", skipped_images=2)
    accuracy, opening = read_result(tmp_path).accuracy, text_of(page, "header")
    verdict = f"The model is right on {accuracy:.1%} of 120 images at “pune”, a site that took no"
    assert re.fullmatch(
        rf"{verdict} part. Always answering “\w+” would be right on 3\d\.\d%\.", text_of(page, "h1")
    )
    assert re.search(
        r"right on 3\S+ At the 2 sites that trained it.* 90.0% .* That is optimistic", opening
    )
    assert "One run cannot show whether that helped" in text_of(page)
    assert "Left out as unreadable: 2 images" in opening
    assert "resample the test's 60 groups" in text_of(page)
    assert "/home/ada" not in page.read_text()


def test_a_model_that_knows_nothing_is_not_praised(tmp_path):
    opening = text_of(write_run(tmp_path, "plain", CLASSES, SITES, skill=0), "header")
    assert "not shown to beat always answering" in opening
    assert "No site was held out" in opening


@pytest.mark.parametrize(
    ("skill", "expected"),
    [(3, "do better together"), (1, "cannot tell together from alone"), (0, "do worse together")],
)
def test_fedq_claims_only_what_the_interval_supports(tmp_path, skill, expected):
    assert expected in text_of(write_run(tmp_path, "fedq", CLASSES, SITES, skill), "header")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rounds": 2}, "kept round 2, the last"),
        ({"averaged_rounds": 3}, "kept the mean of the last 3 rounds' models"),
        ({"kept_round": 2}, "kept round 2, by its validation accuracy of 0.900"),
        (
            {"kept_round": 2, "validation_balanced_accuracy": 0.75},
            "by its validation balanced accuracy of 0.750",
        ),
        ({"gaps": {"lyon": [None] * 12, "oslo": [0.0] * 11 + [None]}}, "Each site's gap"),
    ],
)
def test_unusual_rounds_are_reported(tmp_path, changes, expected):
    assert expected in text_of(write_run(tmp_path, "ga", CLASSES, SITES, **changes))


def test_a_share_is_never_rounded_to_all_or_none():
    shares = [0, 0.0001, 0.8234, 0.9999, 1, None]
    assert list(map(wording.percent, shares)) == ["0%", "0.1%", "82.3%", "99.9%", "100%", "–"]


def test_a_line_meets_the_ticks_of_its_values():
    chart = charts.over_rounds({"a": [-0.2, None, 0.1, 0.3]}, {}, kept_round=3)
    assert (chart.x.ticks, chart.y.ticks) == ([1, 2, 3, 4], [-0.2, -0.1, 0, 0.1, 0.2, 0.3])
    assert chart.path(chart.lines[0].points) == "0.0,174.0 256.0,69.6 384.0,0.0"
    assert chart.path(chart.dashed) == "256.0,174.0 256.0,0.0"


@pytest.mark.parametrize("values", [[5.2e-8] * 3, [1e-6, 3e-6], [-2e-5, 1e-5], [0.50001, 0.5002]])
def test_the_labels_of_tiny_changes_fit_the_margin(values):
    labels = list(map(wording.shortest, charts.over_rounds({"a": values}, {}, 1).y.ticks))
    assert len(set(labels)) == len(labels) > 1
    assert max(map(len, labels)) <= len("−0.001")


def test_the_dendrogram_joins_the_most_alike_first():
    heat_map = geometry_map("abc", np.array([[1, 0.2, 0.7], [0.2, 1, 0.1], [0.7, 0.1, 1]]))
    assert (heat_map.names, heat_map.pairs[0]) == (["b", "a", "c"], ("a", "c", 0.7))
    assert heat_map.values[1, 2] == 0.7
    assert heat_map.branches == [(1, 0, 2, 0, 0.05), (0, 0, 1.5, 0.05, 1)]


@pytest.mark.parametrize("value", ["/home/ada/scans", "hf:/home/ada/scans"])
def test_no_full_path_is_shown(value):
    assert wording.setting(value) == "scans"
