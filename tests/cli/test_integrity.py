"""A stored model is known by its checksum, and its encoder by its revision on the Hub."""

import json
import shutil

import pytest
import safetensors.torch
from numpy.testing import assert_array_equal

import fedsight
from fedsight.core.errors import InputError
from fedsight.models.hub import model_folder
from tests.support.images import RESNET

KINDS = ("frozen", "prototype")
NEWER = "f" * 40


@pytest.mark.parametrize("kind", [*KINDS, "fine-tuned"])
def test_a_damaged_model_is_refused(runs, tmp_path, kind):
    run = shutil.copytree(runs[kind][0], tmp_path / "run")
    content = (run / "model.safetensors").read_bytes()
    (run / "model.safetensors").write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged.*checksum"):
        fedsight.load(run)


@pytest.mark.parametrize("kind", KINDS)
def test_the_runs_revision_is_loaded_after_the_hub_has_moved_on(
    runs, shapes, tmp_path, monkeypatch, kind
):
    run, image, then = runs[kind][0], shapes / "oslo/ring/000.png", model_folder(RESNET)
    assert json.loads((run / "model.json").read_text())["revisions"] == {RESNET: then.name}
    expected = fedsight.load(run).confidences(image)

    repository = tmp_path / then.parents[1].name
    old, new = (shutil.copytree(then, repository / "snapshots" / n) for n in (then.name, NEWER))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(NEWER)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    # A revision with the same weights will do.
    away = old.rename(tmp_path / "away")
    assert_array_equal(fedsight.load(run).confidences(image), expected)

    weights = safetensors.torch.load_file(then / "model.safetensors")
    weights["bn1.bias"] = weights["bn1.bias"] + 1
    safetensors.torch.save_file(weights, new / "model.safetensors")
    with pytest.raises(InputError, match=f"revision {then.name} .* has {NEWER}"):
        fedsight.load(run)

    away.rename(old)
    assert_array_equal(fedsight.load(run).confidences(image), expected)
