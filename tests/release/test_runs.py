"""The release's run folders open, resume to the release's results, and can be replaced."""

import csv
import io
import json
import re

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import load_file

import fedsight
from fedsight.client_app import app as client_app
from fedsight.runs.reading import read_result
from fedsight.runs.resuming import parse_resumed, parse_run_config
from fedsight.server_app import main as server
from tests.support.images import RESNET, touch_images
from tests.support.local_grid import LocalGrid
from tests.support.partners import Partners

# Another CPU rounds differently.
TOLERANCE = 1e-3
# Messages may grow, the version moves on, and the release's intervals were too narrow.
_FREE = ("bytes", "version", "interval")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result_of(folder):
    """Return result.json, with the key that the changelog renames under its new name."""
    result = json.loads((folder / "result.json").read_text())
    for entry in (result, *result["per_site"].values()):
        if (alone := entry.pop("local_only_accuracy", None)) is not None:
            entry["alone_accuracy"] = entry.get("alone_accuracy") or alone
    return result


def rounds_of(folder):
    files = folder.glob("rounds.jsonl")  # A fedq run has none.
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def assert_holds(now, then, where="result"):
    """Check that a document has all that the release's had. It may have more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, where
            if not any(word in key for word in _FREE):
                assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for index, (item_now, item) in enumerate(zip(now, then, strict=True)):
            assert_holds(item_now, item, f"{where}[{index}]")
    else:
        assert now == pytest.approx(then, abs=TOLERANCE), where


def assert_same_run(folder, released):
    assert_holds(result_of(folder), result_of(released))
    assert_holds(rounds_of(folder), rounds_of(released), "rounds")
    model = load_file(folder / "model.safetensors")
    for name, array in load_file(released / "model.safetensors").items():
        assert_allclose(model[name], array, TOLERANCE, TOLERANCE, err_msg=name)


@pytest.mark.parametrize("run", ["ga", "frozen", "fedq"])
def test_a_run_predicts_as_it_did_and_gets_a_report(stored, command, run):
    header, *rows = rows_of(command("predict", stored / run, stored / "images/pune"))
    released_header, *released = rows_of((stored / f"{run}.csv").read_text())
    assert header == released_header == ["path", "label", "confidence"]
    assert [row[:2] for row in rows] == [row[:2] for row in released]
    assert_allclose([float(r[2]) for r in rows], [float(r[2]) for r in released], atol=TOLERANCE)

    classifier = fedsight.load(stored / run)
    assert list(classifier.classes) == result_of(stored / run)["classes"]
    assert classifier.predict(released[0][0]) == [released[0][1]]
    command("report", stored / run, "--out", stored / "page.html")
    assert "rectangle" in (stored / "page.html").read_text()


@pytest.mark.parametrize(
    ("run", "overall", "by_site"),
    [("fedq", 0.625, [0.75, 0.5]), ("fedq-transport", 7 / 12, [1, 1])],
    ids=["on the test images", "on the images that each site kept back"],
)
def test_fedqs_accuracy_alone_is_read_under_its_new_name(second, run, overall, by_site):
    result = read_result(second / run)
    assert result.alone_accuracy == pytest.approx(overall)
    assert [site.alone_accuracy for site in result.per_site.values()] == by_site


def test_the_exported_file_agrees_with_its_run(stored):
    path = stored / "images/pune/line/0.png"
    session = onnxruntime.InferenceSession(stored / "ga/model.onnx")
    (confidences,) = session.run(None, {session.get_inputs()[0].name: np.array([Image.open(path)])})
    assert_allclose(confidences, fedsight.load(stored / "ga").confidences(path), atol=0.01)


def test_a_fedq_run_takes_in_a_summary_of_either_version(stored, command):
    new = stored / "new.safetensors"
    site = ("--data", stored / "images/pune", "--encoder", RESNET, "--min-class-images", 1)
    command("summarise", stored / "fedq", *site, "--out", new)
    for name, summary in (("old", stored / "pune.safetensors"), ("new", new)):
        command("update", stored / "fedq", "--add", summary, "--out", stored / name)
    assert result_of(stored / "old")["sites"] == ["lyon", "oslo", "pune"]
    # Only the covariance differs, which a summary now has at low rank.
    new, old = (load_file(stored / name / "model.safetensors") for name in ("new", "old"))
    assert_allclose(new["geometry"], old["geometry"], atol=TOLERANCE)
    assert result_of(stored / "new")["sites"] == ["lyon", "oslo", "pune"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("frozen", "--tune head --rounds 4"),
        (
            "fine-tuned",
            "--model ./model --image-size 32 --base scaffold --holdout pune --rounds 4 "
            "--average-rounds 3",
        ),
    ],
)
def test_a_checkpoint_resumes_to_the_releases_result(stored, command, monkeypatch, name, flags):
    monkeypatch.chdir(stored)
    out = stored / f"unfinished-{name}"
    printed = command("run", "--data", "images", *flags.split(), "--out", out, "--resume")
    assert re.findall(r"Round (\d)/4", printed) == ["3", "4"]
    assert_same_run(out, stored / f"resumed-{name}")


def test_flwr_run_resumes_with_the_stored_split_which_is_no_key_of_its_config(stored):
    out = stored / "unfinished-frozen"
    config = parse_resumed({"data": stored / "images", "out": out, "resume": True}).to_run_config()
    assert config.pop("split-by") == "order"
    server.run(LocalGrid(client_app, 11, config), parse_run_config(config))
    assert_same_run(out, stored / "resumed-frozen")


def test_the_releases_defaults_are_not_said_to_have_no_effect(stored, command, monkeypatch):
    monkeypatch.chdir(stored)
    flags = ("--data", "images", "--out", "unfinished-frozen", "--resume")
    assert "has no effect" not in command("run", *flags)


def test_a_run_at_partner_sites_resumes_to_the_releases_result(stored, upgrade_site):
    partners = Partners(stored / "today", stored / "images")
    for site in partners.names:
        upgrade_site(stored / "partners" / site / "site.toml", partners.folder / site / "site.toml")
    log = (stored / "partners/lyon/sent.jsonl").rename(partners.folder / "lyon/sent.jsonl")
    earlier = log.read_text().splitlines()

    out = stored / "unfinished-partners"
    flags = {"tune": "head", "rounds": 3, "image-size": 32}
    partners.submit(flags | {"out": out, "resume": True})
    assert partners.trained == {"lyon": 1, "oslo": 1, "pune": 0}
    assert_same_run(out, stored / "resumed-partners")

    lines = log.read_text().splitlines()
    assert lines[: len(earlier)] == earlier
    assert json.loads(lines[len(earlier)]).keys() >= json.loads(earlier[0]).keys()


def test_a_sites_copy_of_a_run_predicts(stored):
    (copy,) = (stored / "partners/lyon/models").iterdir()
    images = sorted(stored.glob("images/pune/*/*.png"))
    labels = fedsight.load(copy).predict(images)
    right = [label == image.parent.name for label, image in zip(labels, images, strict=True)]
    assert np.mean(right) == pytest.approx(result_of(copy)["accuracy"])


def test_a_run_that_began_with_no_flags_keeps_the_releases_defaults(stored):
    out = stored / "unfinished-defaults"
    then = json.loads((out / "unfinished-run/settings.json").read_text())["settings"]
    then["tune"] = "head" if then.pop("freeze-encoder") else "full"
    settings = parse_resumed({"data": stored / "images", "out": out, "resume": True})
    assert (settings.model, settings.base, settings.head_rounds) == (RESNET, "fedavg", 10)
    at_the_sites = type(settings).parse(settings.to_run_config()).resolved()
    assert {key: at_the_sites[key] for key in then} == then | {"resume": True}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("frozen", "--tune head --rounds 2"),
        ("fedq", f"--method fedq --encoders {RESNET} --anchor-count 4"),
    ],
)
def test_a_finished_run_is_shown_and_left_as_it_is(stored, command, name, flags):
    before, data = contents(stored / name), ("--data", stored / "images", "--holdout", "pune")
    flags = (*flags.split(), "--image-size", 32, "--out", stored / name, "--resume")
    assert f"{result_of(stored / name)['accuracy']:.3f}" in command("run", *data, *flags)
    assert contents(stored / name) == before


@pytest.mark.parametrize("name", ["ga", "fedq"])
def test_a_run_is_replaced_whole_and_the_users_files_stay(stored, command, name):
    out = stored / name
    released, before = result_of(out), contents(out)
    own = ("anchors/0100.png", "private/notes.txt", "tensorboard/mine")
    touch_images(out, *own)
    flags = ("--model", stored / "model", "--base=fedavg", "--rounds", 1, "--image-size", 32)
    command(
        "run",
        "--data",
        stored / "images",
        *flags,
        "--min-class-images=1",
        "--out",
        out,
        "--overwrite",
    )

    written = json.loads((out / "settings.json").read_text())["files"]
    assert contents(out).keys() == {
        out / name for name in (*own, *written, "report.html", "model-card.txt")
    }
    assert contents(out)[out / "model.safetensors"] != before[out / "model.safetensors"]
    result = result_of(out)
    assert result.keys() >= released.keys()
    assert result["per_site"]["lyon"].keys() >= released["per_site"]["lyon"].keys()


def test_a_sweep_is_continued(stored, command):
    cells = contents(stored / "sweep/cells")
    data = ("--data", stored / "images", "--holdout", "pune", "--out", stored / "sweep")
    flags = ("--model", RESNET, "--rounds", 2, "--image-size", 32)
    command("benchmark", *data, *flags, "--seeds", 1, "--studies", "bases")
    assert cells == contents(stored / "sweep/cells")
