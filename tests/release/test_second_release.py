"""Every format of the second release opens, predicts as it did, and resumes to its model."""

import csv
import io
import re

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import load_file

import fedsight
from fedsight.cli import main
from fedsight.client_app.partner.approval import Approval
from fedsight.config import Settings
from fedsight.config.site_file import read_site_file
from fedsight.core.errors import InputError
from fedsight.runs.watch import identify_data
from tests.release.test_runs import TOLERANCE, assert_holds, contents, result_of, rounds_of
from tests.support.partners import Partners

RUNS = ("closed-form", "threshold", "weights", "tuned", "fedq", "fedq-transport")
DERIVED = ("closed-form-adapted", "fedq-adapted", "fedq-updated")


def assert_same_answers(printed, file):
    """The release's warning about unfamiliar images is no part of an answer."""
    now, then = (list(csv.DictReader(io.StringIO(text))) for text in (printed, file.read_text()))
    for row, released in zip(now, then, strict=True):
        assert (row["path"], row["label"]) == (released["path"], released["label"])
        for key in filter(lambda key: "confidence" in key, released):
            assert float(row[key]) == pytest.approx(float(released[key]), abs=TOLERANCE)


def assert_same_model(folder, released):
    assert_holds(rounds_of(folder), rounds_of(released), "rounds")
    model = load_file(folder / "model.safetensors")
    for name, array in load_file(released / "model.safetensors").items():
        assert_allclose(model[name], array, TOLERANCE, TOLERANCE, err_msg=name)


@pytest.mark.parametrize("run", [*RUNS, *DERIVED])
def test_a_run_predicts_as_it_did_and_gets_a_report(stored, second, command, run):
    before = contents(second / run)
    printed = command("predict", second / run, stored / "images/pune")
    assert_same_answers(printed, second / f"{run}.csv")
    command("report", second / run, "--out", stored / "page.html")
    assert "<h1" in (stored / "page.html").read_text()
    assert contents(second / run) == before


@pytest.mark.parametrize("run", ["closed-form", "fedq", "copy"])
def test_a_members_own_head_predicts_as_it_did(stored, second, command, run):
    (folder,) = second.glob("partners/lyon/models/*" if run == "copy" else run)
    printed = command("predict", folder, stored / "images/lyon", "--site", "lyon")
    assert_same_answers(printed, second / ("copy.csv" if run == "copy" else f"{run}-lyon.csv"))


@pytest.mark.parametrize("run", ["closed-form", "fedq"])
def test_what_gives_images_away_is_told_once_with_a_step_that_removes_it(
    stored, second, command, caplog, run
):
    folder = second / run
    fedsight.load(folder)
    (warning,) = (text for text in caplog.messages if "trained on" in text)
    if run == "fedq":
        assert f"fedsight update {folder} --out NEW" in warning
        command("update", folder, "--out", folder := second / "new")
        assert not (folder / "anchors").exists()
    else:
        (folder / "statistics.safetensors").unlink()
    printed = command("predict", folder, stored / "images/pune")
    now, then = (
        [row["label"] for row in csv.DictReader(io.StringIO(text))]
        for text in (printed, (second / f"{run}.csv").read_text())
    )
    assert now == then


def test_a_models_two_files_are_evaluated_but_keep_their_threshold(stored, second, command):
    (alone := second / "alone").mkdir()
    for name in ("model.json", "model.safetensors"):
        (second / "threshold" / name).rename(alone / name)
    command("evaluate", alone, stored / "images/pune", "--out", second / "again")
    now, then = (result_of(second / name)["operating_point"] for name in ("again", "evaluated"))
    assert now["sensitivity"] == then["sensitivity"]
    assert (
        main(["adapt", str(alone), str(stored / "images/pune"), "--out", str(second / "new")]) == 2
    )


def test_the_exported_file_agrees_with_its_run_and_its_threshold(stored, second):
    paths = sorted(stored.glob("images/pune/*/*.png"))
    session = onnxruntime.InferenceSession(second / "threshold/model.onnx")
    pixels = np.array([Image.open(path) for path in paths])
    confidences, labels = session.run(None, {session.get_inputs()[0].name: pixels})
    classifier = fedsight.load(second / "threshold")
    assert classifier.threshold == result_of(second / "threshold")["operating_point"]["threshold"]
    assert_allclose(confidences, classifier.confidences(paths), atol=0.01)
    assert [classifier.classes[label] for label in labels] == classifier.predict(paths)


def test_the_list_of_the_split_is_a_manifest_and_scores_as_it_did(second, command):
    run, out = second / "threshold", second / "again"
    command("evaluate", run, run / "private/split.csv", "--out", out)
    now, then = (result_of(folder)["operating_point"] for folder in (out, second / "evaluated"))
    for rate in ("threshold", "sensitivity", "specificity"):
        assert now[rate] == pytest.approx(then[rate], abs=TOLERANCE)
    command("report", second / "evaluated")
    assert "rectangle" in (second / "evaluated/report.html").read_text()


@pytest.mark.parametrize("run", ["closed-form", "weights", "tuned", "fedq", "fedq-adapted"])
def test_a_run_is_adapted(stored, second, command, run):
    command("adapt", second / run, stored / "images/oslo", "--out", second / "new")
    assert result_of(second / "new")["adaptation"]["images"] == 12
    assert fedsight.load(second / "new").classes == result_of(second / run)["classes"]


def test_a_fedq_run_takes_in_a_summary(stored, second, command):
    command(
        "update", second / "fedq", "--add", second / "pune.safetensors", "--out", second / "new"
    )
    printed = command("predict", second / "new", stored / "images/pune")
    assert_same_answers(printed, second / "fedq-updated.csv")


def test_the_files_of_sources_and_of_models_mean_what_they_did(stored, second):
    sources, folder = (Settings(data=data) for data in (second / "sources.toml", stored / "images"))
    assert identify_data(sources) == identify_data(folder)
    choice = read_site_file(second / "model.toml")
    assert (choice.mean, choice.std) == ((0.6,) * 3, (0.4,) * 3)


@pytest.mark.parametrize("name", ["closed-form", "fine-tuned", "masked"])
def test_a_checkpoint_resumes_to_the_releases_model(second, command, name):
    out = second / f"unfinished-{name}"
    assert re.findall(r"Round (\d)/3", command("run", "--out", out, "--resume")) == ["3"]
    assert_same_model(out, second / f"resumed-{name}")
    assert not list(second.glob(f"{out.name}*/unfinished-run"))


def test_a_run_at_partner_sites_resumes_to_the_releases_model(stored, second, upgrade_site):
    partners = Partners(stored / "today", stored / "images")
    for site in partners.names:
        upgrade_site(second / "partners" / site / "site.toml", partners.folder / site / "site.toml")
    log = (second / "partners/lyon/sent.jsonl").rename(partners.folder / "lyon/sent.jsonl")
    earlier = log.read_text()
    partners.submit({"out": second / "unfinished-partners", "resume": True})
    assert partners.trained == {"lyon": 1, "oslo": 1, "pune": 0}
    assert_same_model(second / "unfinished-partners", second / "resumed-partners")
    assert log.read_text().startswith(earlier)
    assert len(partners.copies_at("lyon")) == 1


def test_a_site_keeps_its_decision_and_what_it_spent_of_its_budget(stored, second):
    assert Approval.read(second / "approving").decision == "approved"
    partners = Partners(stored / "today", stored / "images")
    for site in partners.names:
        partners.write_file(site, encoder=str(stored / "model"), epsilon=3.0, epsilon_budget=6.0)
    (second / "approving/private-summaries").rename(partners.folder / "lyon/private-summaries")
    config = {"method": "fedq", "encoders": str(stored / "model"), "readout": "prototype"}
    config |= {"anchors": second / "fedq/anchors", "classes": "ellipse,line,rectangle"}
    with pytest.raises(InputError, match='"lyon": it has spent ε = 4'):
        partners.submit(config | {"epsilon": 3, "image-size": 32, "out": second / "new"})


def test_an_update_alone_takes_the_anchors_and_the_sums_out_of_a_fedq_run(stored, second, command):
    command("update", second / "fedq", "--out", second / "clean")
    assert not list((second / "clean").rglob("*.png"))
    assert not any("sums" in name for name in load_file(second / "clean/model.safetensors"))
    images = sorted(stored.glob("images/pune/*/*.png"))
    old, new = (fedsight.load(second / name).predict(images) for name in ("fedq", "clean"))
    assert new == old
