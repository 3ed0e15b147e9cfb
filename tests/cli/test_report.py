import shutil
import sys

import pytest

from fedsight.runs.reading import read_evaluation


@pytest.mark.parametrize("kind", ["frozen", "harmofl", "fedq"])
def test_a_shared_copy_rebuilds_the_same_report(fedsight, runs, tmp_path, kind):
    folder, result = runs[kind]
    kept_back = shutil.ignore_patterns("private", "anchors", "report.html")
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=kept_back)
    assert fedsight("report", copy)[0] == fedsight("report", copy)[0] == 0
    assert fedsight("report", copy, "--out", tmp_path / "page.html")[0] == 0
    page = (folder / "report.html").read_text()
    assert (copy / "report.html").read_text() == (tmp_path / "page.html").read_text() == page
    assert "of 45 images at “oslo”" in page
    assert str(tmp_path.parent) not in page
    assert result.accuracy_interval[0] < result.accuracy <= result.accuracy_interval[1]


def test_the_training_sites_are_shown_by_their_validation_images(runs):
    folder, result = runs["frozen"]
    sites = read_evaluation(folder, result).validation
    assert {name: site.images for name, site in sites.items()} == {
        name: result.per_site[name].validation_images for name in ("lyon", "pune")
    }
    right = sum(site.accuracy.value * site.images for site in sites.values())
    assert right / sum(site.images for site in sites.values()) == pytest.approx(
        result.validation_accuracy
    )
    # Two tables have a row for each site, and one has a row for each of its three classes.
    assert (folder / "report.html").read_text().count(">validation</span>") == 2 * (2 + 3)


@pytest.mark.parametrize("name", ["evaluation.json", "rounds.jsonl", "settings.json"])
def test_a_damaged_run_keeps_its_report(fedsight, runs, tmp_path, name):
    copy = shutil.copytree(runs["frozen"][0], tmp_path / "copy")
    (copy / name).write_text("{")
    status, _, errors = fedsight("report", copy)
    assert (status, f"{name} is missing or damaged" in errors) == (2, True)
    assert (copy / "report.html").read_text() == (runs["frozen"][0] / "report.html").read_text()


def test_no_other_file_is_replaced(fedsight, runs):
    folder, _ = runs["frozen"]
    assert "Name a new file" in fedsight("report", folder, "--out", folder / "result.json")[2]


def test_tensorboard_without_its_package_is_refused_before_flower(fedsight, shapes, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.delattr("fedsight.runtime.simulation.private_superlink")
    status, _, errors = fedsight("run", "--data", shapes, "--tensorboard")
    assert (status, "--tensorboard needs tensorboard" in errors) == (2, True)
