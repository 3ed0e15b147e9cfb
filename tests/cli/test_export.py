"""ONNX Runtime against `fedsight predict`."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from fedsight import load
from fedsight.cli import main
from fedsight.models.encoder import Preprocessing
from fedsight.runs.export import framing_graph
from fedsight.runs.model import load_stored_model

SIZES = [(32, 32), (97, 61), (45, 120), (20, 27)]


@pytest.fixture(scope="module")
def exported(runs, tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    folders = {kind: shutil.copytree(runs[kind][0], root / kind) for kind in ("harmofl", "fedq")}
    assert [main(["export", str(folder)]) for folder in folders.values()] == [0, 0]
    return folders


@pytest.mark.parametrize("kind", ["harmofl", "fedq"])
def test_onnx_runtime_agrees_with_predict(fedsight, exported, shapes, tmp_path, kind):
    folder = exported[kind]
    content = (folder / "model.onnx").read_bytes()
    assert sys.prefix.encode() not in content
    assert b'.py", line' not in content

    session = onnxruntime.InferenceSession(content)
    metadata = session.get_modelmeta().custom_metadata_map
    classes = json.loads(metadata["classes"])
    assert json.loads(metadata["calibrated"])
    model = load_stored_model(folder, None, "cpu")
    framing = framing_graph(model.encoder.preprocessing, 10).SerializeToString()
    for size in SIZES:
        images = [Image.open(shapes / f"oslo/{name}/000.png").resize(size) for name in classes]
        paths = [tmp_path / f"{name}.png" for name in classes]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        answers = [row["label"] for row in fedsight("predict", folder, *paths)[1]]
        # Resizing rounds a few pixels otherwise, which the test of the framing bounds.
        (framed,) = onnxruntime.InferenceSession(framing).run(None, {"images": np.stack(images)})
        expected = model.rule.confidences(model(torch.from_numpy(framed)).detach().numpy())
        assert np.ptp(expected, axis=0).max() > 0.1
        for count in (1, 3):
            confidences, labels = session.run(None, {"images": np.stack(images[:count])})[:2]
            assert_allclose(confidences, expected[:count], atol=1e-4)
            assert [classes[label] for label in labels] == answers[:count]
    assert json.loads(metadata["class_shares"]) == load(folder).class_shares


def test_a_large_jpeg_agrees_if_it_is_decoded_as_the_file_says(exported, shapes, tmp_path):
    path = tmp_path / "large.jpg"
    Image.open(shapes / "oslo/ring/000.png").resize((900, 700), Image.Resampling.NEAREST).save(path)
    session, image = onnxruntime.InferenceSession(exported["fedq"] / "model.onnx"), Image.open(path)
    image.draft(None, json.loads(session.get_modelmeta().custom_metadata_map["jpeg_draft_size"]))
    assert image.width < 900
    (confidences,) = session.run(["confidences"], {"images": np.asarray(image)[None]})
    assert_allclose(confidences, load(exported["fedq"]).confidences(path), atol=0.003)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "changes", [{}, {"resize": 37}, {"resize": 29}, {"resize": 35, "squash": True}]
)
def test_the_file_frames_an_image_as_pillow_does(interpolation, changes):
    preprocessing = replace(Preprocessing(32, 32, False, interpolation, (), ()), **changes)
    session = onnxruntime.InferenceSession(framing_graph(preprocessing, 10).SerializeToString())
    generator = np.random.default_rng(0)
    for width, height in [*SIZES, (640, 480), (33, 32), (1, 1)]:
        pixels = generator.integers(256, size=(height, width, 3), dtype=np.uint8)
        (framed,) = session.run(None, {"images": pixels[None]})
        expected = np.asarray(preprocessing.frame(Image.fromarray(pixels)))
        differences = np.abs(framed[0].transpose(1, 2, 0) - expected)
        assert differences.max() <= 2
        assert differences.mean() < 0.05


def test_the_file_matches_colours_as_pillow_does():
    match = ((0.5, 0.2), (1.0, -0.3), (2.5, 0.0))
    preprocessing = Preprocessing(16, 16, False, "bilinear", (), (), colour_match=match)
    session = onnxruntime.InferenceSession(framing_graph(preprocessing, 10).SerializeToString())
    image = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).convert("RGB")
    (framed,) = session.run(None, {"images": np.asarray(image)[None]})
    assert np.array_equal(framed[0].transpose(1, 2, 0), preprocessing.frame(image))
    assert framed[0, :, -1, -1].tolist() == [209, 255, 255]


def test_the_manuals_examples_run(fedsight, exported, shapes, tmp_path, monkeypatch, capsys):
    shutil.copytree(exported["harmofl"], tmp_path / "runs/a")
    shutil.copytree(shapes / "oslo/ring", tmp_path / "new-photos")
    monkeypatch.chdir(tmp_path)
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "using-a-model.md").read_text() + (docs / "reading-results.md").read_text()
    commands = re.findall(r"(?m)^fedsight ((?:predict|report) .*)", manual)
    assert [fedsight(*shlex.split(line, comments=True))[0] for line in commands] == [0] * 4
    Path("scans").mkdir()
    volume = np.random.default_rng(0).integers(256, size=(24, 24, 5), dtype=np.int16)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), "scans/017.nii.gz")
    names = {}
    for code in re.findall(r"(?s)```python\n(.*?)```", manual):
        exec(code, names)
    assert names["confidences"].shape == (1, 3)
    assert capsys.readouterr().out == "['ring', 'ring']\n[False]\nring\n"


def test_wrong_exports_are_refused(fedsight, runs, tmp_path, monkeypatch):
    folder, _ = runs["frozen"]
    assert "holds no result.json" in fedsight("export", tmp_path)[2]
    for out in (folder / "model.safetensors", tmp_path / "absent/model.onnx"):
        assert "Name a new file" in fedsight("export", folder, "--out", out)[2]
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, errors = fedsight("export", folder)
    assert (status, "needs onnxscript" in errors) == (2, True)
