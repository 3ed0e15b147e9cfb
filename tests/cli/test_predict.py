import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedsight
from fedsight.evaluation.rule import Calibration, Rule
from fedsight.models.hub import model_folder
from fedsight.runs.model import load_stored_model
from fedsight.runs.reading import read_evaluation
from tests.support.images import DINO, RESNET


@pytest.fixture
def predict(fedsight):
    return partial(fedsight, "predict")


@pytest.mark.parametrize(
    ("kind", "options", "scored_at"),
    [
        ("frozen", [], "oslo"),
        ("fine-tuned", [], "oslo"),
        ("harmofl", [], "oslo"),
        ("prototype", [], "lyon"),
        ("fedq", [], "lyon"),
        ("fedq", ["--encoder", DINO], "pune"),
    ],
)
def test_predict_reproduces_the_runs_accuracy(runs, shapes, predict, kind, options, scored_at):
    folder, result = runs[kind]
    status, rows, errors = predict(folder, shapes / "oslo", *options)
    assert status == 0
    assert all("unlike the training images" in line for line in errors.splitlines())
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert all(0 < float(row["confidence"]) <= 1 for row in rows)
    right = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    assert (len(rows), right / 45) == (45, result.per_site[scored_at].accuracy)


@pytest.mark.parametrize("kind", ["frozen", "harmofl", "prototype", "fedq"])
def test_confidences_are_those_that_the_report_measured(runs, shapes, predict, kind):
    folder, result = runs[kind]
    options = [[], ["--encoder", DINO]] if kind == "fedq" else [[]]
    rows = [row for own in options for row in predict(folder, shapes / "oslo", *own)[1]]
    bands = read_evaluation(folder, result).confidence
    expected = np.average([b.confidence for b in bands], weights=[b.images for b in bands])
    assert np.mean([float(row["confidence"]) for row in rows]) == pytest.approx(expected, abs=1e-3)


def test_calibration_corrects_a_timid_model(runs, shapes):
    folder, result = runs["frozen"]
    model, images = load_stored_model(folder, None, "cpu"), sorted(shapes.glob("oslo/*/*"))

    def error():
        logits = np.array([answer.logits for answer in model.classify(images)])
        claimed = model.rule.confidences(logits).max(axis=1)
        return abs(np.mean(claimed) - result.accuracy)

    calibrated = error()
    model.rule = Rule()
    assert calibrated < 0.1 < error()


def test_top_k_gives_each_image_its_likeliest_classes(runs, shapes, predict):
    folder, images = runs["frozen"][0], shapes / "oslo/ring"
    best, every = predict(folder, images)[1], predict(folder, images, "--top-k", 99)[1]
    assert every[::3] == best
    assert predict(folder, images, "--top-k", 2)[1][1::2] == every[1::3]
    confidences = np.array([float(row["confidence"]) for row in every]).reshape(15, 3)
    assert (np.diff(confidences) <= 0).all()
    assert confidences.sum(axis=1) == pytest.approx(1, abs=2e-4)


def test_images_are_taken_as_they_come(runs, shapes):
    model = load_stored_model(runs["frozen"][0], None, "cpu")
    waiting = iter([shapes / "oslo/ring/000.png"] * 1000)
    next(model.classify(waiting))
    assert len(list(waiting)) > 900


def test_python_gives_what_the_command_gives(runs, shapes, predict):
    folder, paths = runs["fedq"][0], sorted(shapes.glob("oslo/*/00[01].png"))
    rows = predict(folder, *paths, "--encoder", DINO)[1]
    model = fedsight.load(str(folder), encoder=DINO)
    assert (model.classes, model.calibrated) == (["disc", "ring", "stripes"], True)
    assert model.predict(map(str, paths)) == [row["label"] for row in rows]
    confidences = model.confidences([Image.open(path).convert("RGBA") for path in paths])
    assert [f"{row.max():.4f}" for row in confidences] == [row["confidence"] for row in rows]
    assert (model.confidences(paths[3]) == confidences[3:4]).all()
    assert model.confidences([]).shape == (0, 3)
    with pytest.raises(ValueError, match=r"Cannot read absent\.png"):
        model.predict("absent.png")
    with pytest.raises(TypeError, match="fromarray"):
        model.predict([np.zeros((32, 32, 3))])


def test_a_class_or_file_like_a_formula_stays_text(runs, shapes, predict, tmp_path, monkeypatch):
    folder = shutil.copytree(runs["frozen"][0], tmp_path / "run")
    edit_info(classes=["disc", "=1+1", "stripes"])(folder)
    shutil.copy(shapes / "oslo/ring/000.png", tmp_path / "=a.png")
    monkeypatch.chdir(tmp_path)
    rows = predict(folder, "=a.png", "--top-k", 3)[1]
    assert ("./=a.png", "'=1+1") in [(row["path"], row["label"]) for row in rows]


def test_an_unreadable_file_is_reported_and_the_rest_are_classified(
    runs, shapes, predict, tmp_path
):
    (tmp_path / "a.png").write_text("oops")
    good = shutil.copy(shapes / "oslo/ring/000.png", tmp_path / 'b, "é".png')
    status, rows, errors = predict(runs["frozen"][0], tmp_path / "gone.png", tmp_path)
    assert "gone.png does not exist" in errors
    assert (status, [row["path"] for row in rows]) == (2, [str(good)])
    assert "a.png: it is not an image" in errors


def test_an_encoder_that_has_moved_can_be_named(runs, shapes, predict):
    folder, _ = runs["frozen"]
    moved = predict(folder, shapes / "oslo/ring", "--encoder", model_folder(RESNET))
    assert moved == predict(folder, shapes / "oslo/ring")


def edit_info(**changes):
    def edit(folder):
        card = json.loads((folder / "model.json").read_text())
        (folder / "model.json").write_text(json.dumps(card | changes))

    return edit


@pytest.mark.parametrize(
    ("kind", "harm", "expected"),
    [
        ("frozen", shutil.rmtree, "does not exist"),
        ("frozen", lambda folder: (folder / "model.json").unlink(), "model.json"),
        ("frozen", lambda folder: (folder / "model.json").write_text("{"), "damaged"),
        ("frozen", lambda folder: (folder / "model.safetensors").write_text("x"), "damaged"),
        ("frozen", edit_info(format_version=99), "Upgrade fedsight"),
        ("frozen", edit_info(fingerprint="0"), "is not the encoder"),
        (
            "frozen",
            edit_info(classes=["a", "b"], calibration=None),
            "does not fit",
        ),
        ("frozen", edit_info(calibration={"temperature": 0}), "damaged"),
        (
            "frozen",
            edit_info(calibration=Calibration(temperature=1).assuming([1]).model_dump()),
            "damaged",
        ),
        ("frozen", edit_info(encoder="/another/machine/model"), "new place with --encoder"),
        ("fedq", edit_info(classes=["a", "b"]), "damaged"),
    ],
)
def test_a_harmed_run_folder_is_refused(runs, shapes, predict, tmp_path, kind, harm, expected):
    folder = shutil.copytree(runs[kind][0], tmp_path / "run")
    harm(folder)
    status, rows, errors = predict(folder, shapes / "oslo")
    assert (status, rows) == (2, [])
    assert expected in errors


def test_wrong_arguments_are_refused(runs, shapes, predict, tmp_path):
    folder, _ = runs["frozen"]
    assert "at least 1" in predict(folder, shapes, "--top-k", 0)[2]
    assert "holds no images" in predict(folder, tmp_path)[2]
    assert "does not exist" in predict(folder, tmp_path / "x.png")[2]
    assert "is not the encoder" in predict(folder, shapes, "--encoder", DINO)[2]
