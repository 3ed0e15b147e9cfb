"""LoRA and model files, from a run to its predictions, in a simulation and at partner sites."""

import json
import logging
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose
from PIL import Image

import fedsight
from fedsight.cli import main
from fedsight.config.registry import BASES
from fedsight.core.errors import FedsightError, InputError
from fedsight.models import loading, warm
from fedsight.models.encoder import Encoder
from fedsight.runs.writing import RunWriter
from fedsight.server_app.transport import PartnerTransport
from tests.models import test_families as families
from tests.server_app.test_resume import assert_resumes_as_if_unbroken, fail
from tests.support.images import write_sites
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

FACTORY = f"{__name__}:own_network"
OPTIONS = {"arguments": {"init_values": 0.1}, "pooling": "class+mean", "mean": [0.1, 0.2, 0.3]}
OPTION_LINES = 'arguments = { init_values = 0.1 }\npooling = "class+mean"\nmean = [0.1, 0.2, 0.3]'


def own_network():
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.Tanh(), nn.Flatten(), nn.Linear(64, 12))


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_sites(root, {"lyon": 6, "oslo": 4, "pune": 4})
    return root


@pytest.fixture
def model_file(tmp_path):
    families.timm_folder(tmp_path / "vit", init_values=0.1)
    (tmp_path / "model.toml").write_text(f'encoder = "./vit"\n{OPTION_LINES}')
    return tmp_path / "model.toml"


@pytest.fixture
def config(few, tmp_path, model_file):
    data = {"data": few, "holdout": "pune", "device": "cpu", "out": tmp_path / "run"}
    return data | {
        "model": str(model_file),
        "tune": "lora",
        "base": "fedavg",
        "rounds": 3,
        "min-class-images": 1,
    }


@pytest.fixture
def partners(few, tmp_path, monkeypatch):
    monkeypatch.setattr(PartnerTransport, "poll_seconds", 0)
    return Partners(tmp_path / "kits", few, min_class_images=1)


def submitted(config):
    return {key: value for key, value in config.items() if key not in ("data", "device")}


def assert_predicts_as_it_scored(folder, few, **options):
    images = sorted(few.glob("pune/*/*.png"))
    labels = fedsight.load(folder, **options).predict(images)
    right = [label == image.parent.name for label, image in zip(labels, images, strict=True)]
    assert np.mean(right) == pytest.approx(
        json.loads((folder / "result.json").read_text())["accuracy"]
    )


def assert_exports_merged(folder, few):
    assert main(["export", str(folder)]) == 0
    assert not [
        t.name for t in onnx.load(folder / "model.onnx").graph.initializer if "lora" in t.name
    ]
    path = min(few.glob("pune/*/*.png"))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    confidences = session.run(None, {"images": np.array([Image.open(path)])})[0]
    assert_allclose(confidences, fedsight.load(folder).confidences(path), atol=0.01)


def test_lora_stores_only_adapters_and_head_and_exports_them_merged(config, few, model_file):
    result, _ = run_in_process(config | {"learning-rate": 0.05, "validation-fraction": 0.3})
    folder = config["out"]
    model_file.unlink()  # The run folder has what it said.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    assert all(name.startswith(("head.", "typical.")) or ".lora_B." in name for name in tensors)
    assert all(array.any() for array in tensors.values())
    assert result.gaps.keys() == {"lyon", "oslo"}
    assert_predicts_as_it_scored(folder, few)

    assert_exports_merged(folder, few)

    # The run holds none of the pretrained weights, so it must have the same ones.
    families.timm_folder(model_file.with_name("vit"), init_values=0.2)
    with pytest.raises(InputError, match="is not the encoder that"):
        fedsight.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mobilevit", "vit-mae", "siglip2-naflex", "bioclip"])
def test_a_family_that_is_called_in_its_own_way_tunes_and_exports(config, few, tmp_path, family):
    folder = tmp_path / family
    if family in families.OPEN_CLIP_HALVES:
        families.open_clip_folder(folder, family)
    else:
        families.saved(folder, *families.FAMILIES[family]()[:2])
    run_in_process(config | {"model": str(folder), "rounds": 1})
    assert_predicts_as_it_scored(config["out"], few)
    assert_exports_merged(config["out"], few)


def test_lora_starts_from_the_closed_form_head(config):
    _, grid = run_in_process(config | {"rounds": 1, "learning-rate": 1e-12})
    assert grid.exchanges.count("train") == 2
    lora = safetensors.numpy.load_file(config["out"] / "model.safetensors")["head.weight"]
    full = {"tune": "full", "rounds": 1, "learning-rate": 1e-12, "overwrite": True}
    run_in_process(config | full)
    assert lora.any()
    assert_allclose(
        lora, safetensors.numpy.load_file(config["out"] / "model.safetensors")["head.weight"]
    )


@pytest.mark.parametrize(
    "base",
    [
        pytest.param(name, marks=() if name == "scaffold" else pytest.mark.slow)
        for name, base in BASES.items()
        if not base.closed_form
    ],
)
def test_lora_resumes_bit_for_bit_under_each_base(config, base, tiny_model):
    config |= {"base": base, "model": tiny_model, "image-size": 40, "freeze-batchnorm": False}
    fail(config, RunWriter, "record_checkpoint", call=3)
    assert assert_resumes_as_if_unbroken(config) == 1


def test_partner_sites_tune_by_lora_once_they_name_the_model_themselves(config, partners, few):
    with pytest.raises(FedsightError, match=r"Add that file's lines to its site\.toml"):
        partners.submit(submitted(config))
    encoder = str(config["out"].with_name("vit"))
    for site in partners.names:
        partners.write_file(site, encoder=encoder, **OPTIONS | {"pooling": "mean"})
    with pytest.raises(FedsightError, match="its encoder is not the server's"):
        partners.submit(submitted(config))

    for site in partners.names:
        partners.write_file(site, encoder=encoder, **OPTIONS)
    assert partners.submit(submitted(config)).gaps.keys() == {"lyon", "oslo"}
    (copy,) = partners.copies_at("lyon")
    assert_predicts_as_it_scored(copy, few)


def test_a_factory_is_named_in_no_message_and_no_run_folder(config, partners, few, model_file):
    model_file.write_text(f'factory = "{FACTORY}"\nimage-size = 32')
    for site in partners.names:
        partners.write_file(site, factory=FACTORY, image_size=32)
    sent, push = [], partners.push_messages
    partners.push_messages = lambda messages: sent.extend(messages) or push(messages)
    partners.submit(submitted(config))

    told = [partners._config, *(message.content.config_records for message in sent)]
    assert "own_network" not in repr(told)
    assert not [path for path in config["out"].glob("*.*") if b"own_network" in path.read_bytes()]
    with pytest.raises(InputError, match="Give --site-file"):
        fedsight.load(config["out"])
    assert_predicts_as_it_scored(config["out"], few, site_file=model_file)


def test_a_factorys_run_opens_on_a_machine_that_rounds_differently(config, model_file, monkeypatch):
    model_file.write_text(f'factory = "{FACTORY}"\nimage-size = 32')
    result, _ = run_in_process(config | {"tune": "head", "base": "", "rounds": ""})
    probe = Encoder.probe
    monkeypatch.setattr(Encoder, "probe", lambda encoder: probe(encoder) + 1e-7)
    assert fedsight.load(config["out"], site_file=model_file).classes == result.classes


@pytest.mark.parametrize(("family", "tune"), [("ijepa", "head"), ("efficientnet", "full")])
def test_a_run_on_an_encoder_that_was_loaded_wrongly_keeps_its_predictions_and_says_so(
    config, few, tmp_path, family, tune, caplog
):
    folder = families.saved(tmp_path / family, *families.FAMILIES[family]()[:2])
    config |= {
        "model": str(folder),
        "tune": tune,
        "base": "fedavg",
        "rounds": 1,
        "whole-image": True,
    }
    images, load = sorted(few.glob("pune/*/*.png")), loading.from_transformers

    def as_in_the_release(*arguments):
        right = load(*arguments)
        return Encoder(right.network, right.correction.preprocessing, right.correction.extract)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "from_transformers", as_in_the_release)
        patch.setenv("FEDSIGHT_CACHE", str(tmp_path / "cache"))
        run_in_process(config)
        then = fedsight.load(config["out"]).confidences(images)
    warm.frozen_encoder.cache_clear()
    logging.getLogger("fedsight").addHandler(caplog.handler)  # A run takes the log for itself.
    assert_allclose(fedsight.load(config["out"]).confidences(images), then)
    assert "wrongly: it " in caplog.text

    run_in_process(config | {"overwrite": True})
    caplog.clear()
    logging.getLogger("fedsight").addHandler(caplog.handler)
    assert not np.allclose(fedsight.load(config["out"]).confidences(images), then, atol=1e-3)
    assert "wrongly" not in caplog.text


def test_a_run_whose_encoder_is_now_refused_is_told_that_it_was_wrong(config, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "resnet")
    run_in_process(
        config | {"model": str(folder), "tune": "head", "base": "", "rounds": "", "image-size": 32}
    )
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(
        tensors | {"extra.weight": np.ones(1)}, folder / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"no place for extra\.weight.* results were wrong too"):
        fedsight.load(config["out"])
