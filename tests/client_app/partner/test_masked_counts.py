"""Under masks, the server gets the counts by class only as totals, and finds the same figures."""

import re

import pytest

from fedsight.core.errors import RunError
from fedsight.runs.reading import read_result
from tests.client_app.partner.test_faults import failing
from tests.support.partners import Partners

TARGET = {"positive": "ring", "specificity": 0.8}
BY_CLASS = "by_class|confusion|histograms|by_truth|by_answer|placements|margins"


@pytest.fixture
def sites(shapes, tiny_model, tmp_path):
    """Three sites that allow an open run too, and any quorum."""
    partners = Partners(tmp_path / "sites", shapes)
    for site in partners.names:
        partners.write_file(site, encoder=str(tiny_model), secure_aggregation=False)
    return partners


@pytest.fixture
def config(tiny_model, tmp_path):
    return {"model": tiny_model, "image-size": 32, "method": "plain", "out": tmp_path / "run"}


@pytest.mark.parametrize("more", [TARGET, {"base": "fedavg", "rounds": 3, "holdout": "pune"}])
def test_the_figures_are_an_open_runs_and_a_sites_own_stay_there(sites, config, tmp_path, more):
    masked = sites.submit(config | more)
    own = read_result(*sites.copies_at("lyon")).per_site["lyon"]
    log = sites.folder / "lyon/sent.jsonl"
    assert not re.search(BY_CLASS, log.read_text())
    assert masked.per_site["lyon"].by_class is masked.per_site["lyon"].operating_point is None

    expected = sites.submit(config | more | {"secure-aggregation": False, "out": tmp_path / "open"})
    assert re.search(BY_CLASS, log.read_text())
    names = {
        "accuracy_interval",
        "balanced_accuracy",
        "baseline",
        "class_shares",
        "operating_point",
    }
    assert numbers(masked, names) == pytest.approx(numbers(expected, names), abs=1e-3)
    names = {"accuracy", "by_class", "operating_point"}
    assert own.by_class
    assert numbers(own, names) == pytest.approx(numbers(expected.per_site["lyon"], names), abs=1e-3)


def numbers(figures, names):
    return list(map(float, re.findall(r"\d[\d.e-]*", figures.model_dump_json(include=names))))


@pytest.mark.parametrize("target", [{}, TARGET])
def test_no_second_total_is_taken_without_a_site_of_the_first(sites, config, target):
    def fail_the_next(reply):
        sites.faults["oslo", "evaluate"] = failing(5)
        return reply

    sites.faults["oslo", "evaluate"] = fail_the_next
    config |= {"quorum": 2} | target
    if target:
        with pytest.raises(RunError, match="oslo left between two masked sums"):
            sites.submit(config)
        assert sites.submit(config | {"resume": True}).operating_point.threshold
    else:
        result = sites.submit(config)
        assert (result.missed, result.calibrated) == ({"oslo": ["the test"]}, True)
        assert result.balanced_accuracy is None is not result.accuracy
