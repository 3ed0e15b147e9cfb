"""Whole runs on clips, volumes and stills together, and every use of their models."""

import csv
import io
import json
import shutil
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import fedsight
from fedsight.cli import main
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError
from fedsight.datasets.catalogue import ImageSet
from fedsight.models.embedding import embed
from fedsight.models.loading import load_encoder
from fedsight.models.spec import EncoderSpec
from fedsight.training.examples import Examples
from tests.support.images import CLASSES, RESNET
from tests.support.in_process import run_in_process
from tests.support.volumes import write_cases, write_clip, write_nifti, write_series


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("cases"), {"lyon": 8, "oslo": 8, "pune": 4})


def run(cases, out, config):
    common = {"data": cases, "holdout": "pune", "image-size": 32, "min-class-images": 1}
    return run_in_process(common | {"out": out} | config)[0]


@pytest.fixture(scope="module")
def frozen(cases, tmp_path_factory):
    out = tmp_path_factory.mktemp("frozen") / "run"
    result = run(cases, out, {"model": RESNET, "tune": "head"})
    assert result.accuracy > 0.7
    return out


def assert_predicts_as_it_was_tested(folder):
    (listed,) = folder.parent.glob("*/split.csv")
    rows = [row for row in csv.DictReader(io.StringIO(listed.read_text())) if row["prediction"]]
    assert len(rows) == 12
    model, paths = fedsight.load(folder), [row["path"] for row in rows]
    assert model.predict(paths) == [row["prediction"] for row in rows]
    chosen = [model.classes.index(row["prediction"]) for row in rows]
    confidences = model.confidences(paths)[range(len(rows)), chosen]
    assert_allclose(confidences, [float(row["confidence"]) for row in rows], atol=2e-3)


def test_predict_gives_one_row_for_each_case(frozen, cases, capsys):
    assert_predicts_as_it_was_tested(frozen)
    assert main(["predict", str(frozen), str(cases / "pune/ring"), str(cases / "lyon/disc/0")]) == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    names = [row["path"].removeprefix(f"{cases}/") for row in rows]
    assert names == [
        *(f"pune/ring/{n}" for n in ("1.nii.gz", "2.mp4", "3.png", "0")),
        "lyon/disc/0",
    ]


def test_compare_and_the_contact_sheets_count_each_case_once(frozen, cases, tmp_path, capsys):
    assert main(["compare", str(frozen), str(frozen)]) == 0
    assert "Compared on 12 images" in capsys.readouterr().out
    assert main(["check", str(cases / "pune"), "--out", str(tmp_path / "page.html")]) == 0
    assert (tmp_path / "page.html").read_text().count("<img") == 12


def test_a_volume_has_one_answer_as_nifti_and_as_a_shuffled_series(frozen, tmp_path):
    volume = np.random.default_rng(0).integers(0, 999, (20, 32, 32)).astype(np.int16)
    series = write_series(tmp_path / "series", volume, flips=(0, 2))
    first, second = fedsight.load(frozen).confidences(
        [series, write_nifti(tmp_path / "a.nii", volume)]
    )
    assert np.array_equal(first, second)


def test_the_onnx_file_answers_a_case_as_predict_does(frozen, cases):
    assert main(["export", str(frozen)]) == 0
    session, model = onnxruntime.InferenceSession(frozen / "model.onnx"), fedsight.load(frozen)
    assert json.loads(session.get_modelmeta().custom_metadata_map["frames"]) == 16
    for path in cases.glob("pune/*/*"):
        inputs = {"images": model.frames(path)}
        (label,), confidences = session.run(["case_labels", "case_confidences"], inputs)
        assert [model.classes[label]] == model.predict(path)
        assert_allclose(confidences, model.confidences(path), atol=1e-3)


def test_a_new_site_scores_and_adapts_by_cases(frozen, cases, tmp_path):
    def result_of(command, data, name):
        assert main([command, str(frozen), str(data), "--out", str(tmp_path / name)]) == 0
        return json.loads((tmp_path / name / "result.json").read_text())

    tested = json.loads((frozen / "result.json").read_text())["accuracy"]
    assert result_of("evaluate", cases / "pune", "scores")["accuracy"] == tested
    new = write_cases(tmp_path / "data", {"lima": 10}) / "lima"
    assert result_of("adapt", new, "labelled")["adaptation"]["images"] == 30
    for name in CLASSES:
        (new / name).rename(new / f"unsorted {name}")
    assert result_of("adapt", new, "unlabelled")["adaptation"]["images"] == 30
    assert len(fedsight.load(tmp_path / "labelled").frames(cases / "pune/ring/0")) == 3


def test_a_run_of_stills_refuses_a_stack_before_it_trains(cases, tiny_model, tmp_path):
    data = shutil.copytree(cases, tmp_path / "data")
    write_clip(data / "pune/ring/stack.tif", np.zeros((2, 32, 32, 3), np.uint8))
    with pytest.raises(InputError, match=r"TIFF stack.*--skip-unreadable"):
        run(data, tmp_path / "run", {"model": tiny_model, "frames": 0})


def test_a_model_that_does_not_store_its_frames_reads_only_stills(frozen, cases, tmp_path, capsys):
    folder = shutil.copytree(frozen, tmp_path / "earlier")
    info = json.loads((folder / "model.json").read_text())
    del info["frames"]
    (folder / "model.json").write_text(json.dumps(info))
    frames = fedsight.load(frozen).frames(cases / "pune/ring/2.mp4")
    animation, still = (
        write_clip(tmp_path / "a.png", frames),
        write_clip(tmp_path / "b.png", frames[:1]),
    )
    assert np.array_equal(*fedsight.load(folder).confidences([animation, still]))
    assert not np.array_equal(*fedsight.load(frozen).confidences([animation, still]))
    assert main(["predict", str(folder), str(cases / "pune/ring")]) == 0
    assert len(list(csv.DictReader(io.StringIO(capsys.readouterr().out)))) == 1 + 3


def test_the_cache_and_tuning_pool_a_case_alike(cases, tiny_model):
    paths = sorted(cases.glob("pune/ring/*"))
    spec = EncoderSpec(EncoderChoice(encoder=tiny_model), 32, frames=16)
    encoder, numbers = load_encoder(spec), np.arange(len(paths))
    examples = Examples.of_images(ImageSet(tuple(paths), numbers, numbers), encoder.preprocessing)
    inputs, labels = zip(*examples.batches(3, encoder.device), strict=True)
    assert torch.cat(labels).tolist() == numbers.tolist()
    whole = embed(encoder, paths)
    assert_allclose(torch.cat([encoder(x) for x in inputs]).detach(), whole, atol=1e-4)
    ((drawn, _),) = examples.batches(4, encoder.device, shuffle=True)
    assert drawn.shape == (4, 4, 3, 32, 32)
    middles = embed(load_encoder(EncoderSpec(spec.choice, 32, frames=1)), paths)
    assert np.isclose(middles, whole).all(axis=1).tolist() == [False, False, False, True]


@pytest.mark.parametrize("base", ["refit", "rsc", "amplitude-mix", "harmofl"])
def test_tuning_takes_cases(cases, tiny_model, tmp_path, base):
    config = {"model": tiny_model, "tune": "full", "base": base, "rounds": 1, "batch-size": 8}
    run(cases, tmp_path / "run", config | {"secure-aggregation": False})
    assert_predicts_as_it_was_tested(tmp_path / "run")


def test_fedq_keeps_the_frames_of_its_anchors_and_takes_a_late_site(cases, tmp_path):
    folder, summary = tmp_path / "run", tmp_path / "lima.safetensors"
    anchors = write_cases(tmp_path / "public", {"goa": 4})
    result = run(cases, folder, {"method": "fedq", "encoders": RESNET, "anchors": anchors})
    assert result.accuracy > 0.6
    assert_predicts_as_it_was_tested(folder)
    kept = Counter(path.suffix for path in tmp_path.glob("*/anchors/*"))
    assert kept == {".tif": 9, ".png": 3}
    new = write_cases(tmp_path / "data", {"lima": 5}) / "lima"
    late = ["summarise", folder, "--data", new, "--encoder", RESNET, "--out", summary]
    assert main(list(map(str, late))) == 0
    assert (
        main(list(map(str, ["update", folder, "--add", summary, "--out", tmp_path / "new"]))) == 0
    )
