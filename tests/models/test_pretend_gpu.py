"""Whole runs on a pretend CUDA device, which raises if a tensor is in the wrong place."""

import shutil
from typing import get_args

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import fedsight
from fedsight.algorithms.fedq.options import Readout
from fedsight.cli import main
from fedsight.config import Augmentation, Settings
from fedsight.config.registry import BASES
from fedsight.config.site_file import EncoderChoice
from fedsight.experiments.ga_trial import run_trial
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.models.spec import EncoderSpec
from fedsight.runs.data import federation_of
from tests.models import test_families as families
from tests.support.images import write_sites
from tests.support.in_process import run_in_process

TUNINGS = ("head", "lora", "full")
RECIPES = [
    (name, tune)
    for name, base in BASES.items()
    for tune in TUNINGS
    if (not base.needs if tune == "head" else not base.closed_form)
]


class Small(nn.Sequential):
    """With a tensor that is neither a parameter nor a buffer, as a lab's own code may have."""

    def __init__(self, device="cpu"):
        first = nn.Conv2d(3, 4, 4, stride=4), nn.BatchNorm2d(4), nn.Tanh()
        super().__init__(*first, nn.Conv2d(4, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.to(device)
        self.mean = torch.full((3, 1, 1), 0.5, device=device)

    def forward(self, images):
        return super().forward(images - self.mean)


def small_on_the_gpu():
    return Small("cuda")


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("few"), {"lyon": 4, "oslo": 4, "pune": 12})


@pytest.fixture
def config(few, tmp_path):
    (tmp_path / "model.toml").write_text(f'factory = "{__name__}:small_on_the_gpu"')
    data = {"data": few, "holdout": "pune", "image-size": 16, "out": tmp_path / "run"}
    data |= {"min-class-images": 1, "secure-aggregation": False}
    return data | {"model": str(tmp_path / "model.toml"), "device": "cuda", "rounds": 2}


def trial(config):
    settings = Settings.parse(config)
    return run_trial(settings, federation_of(settings))


def assert_serves(gpu, folder, images, site_file=None):
    """Predict as the CPU does, then evaluate and adapt."""
    paths = sorted(images.glob("*/*.png"))
    expected = fedsight.load(folder, site_file=site_file, device="cpu").confidences(paths)
    model = fedsight.load(folder, site_file=site_file, device="cuda")
    gpu.calls.clear()
    assert_allclose(model.confidences(paths), expected, atol=1e-3)
    assert gpu.calls["conv2d"]

    flags = ["--device", "cuda", *(["--site-file", site_file] if site_file else [])]
    for command in ("evaluate", "adapt"):
        out = folder.with_name(command)
        assert main([command, str(folder), str(images), "--out", str(out), *flags]) == 0
    maps = ["--heat-maps", str(folder.with_name("maps"))]
    assert main(["predict", str(folder), str(paths[0]), *maps, *flags]) == 0
    assert not gpu.in_tf32["conv2d"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.cat([there, torch.ones(2)]),
        lambda there: (2 * there).numpy(),
        lambda there: torch.ones(2)[there.long()],
        lambda there: nn.Linear(2, 2)(there),
        lambda there: nn.Linear(2, 2).cuda()(there.cpu()),
    ],
)
def test_the_pretend_device_refuses_what_cuda_does(gpu, mistake):
    there = torch.ones(2, device="cuda")
    assert (there.device.type, (there + torch.tensor(1)).cpu().numpy().sum()) == ("cuda", 4)
    with pytest.raises((RuntimeError, TypeError), match="the GPU"):
        mistake(there)


@pytest.mark.parametrize(("base", "tune"), RECIPES)
def test_every_base_trains_in_every_way_and_never_in_tf32(gpu, config, base, tune):
    trial(config | {"base": base, "tune": tune})
    assert gpu.calls["linear"]
    assert bool(gpu.calls["backward"]) != BASES[base].closed_form
    assert gpu.in_tf32["conv2d"] == gpu.in_tf32["backward"] == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_augmentation_class_weights_and_loss_scaling(gpu, config, precision):
    recipe = {"augment": ",".join(get_args(Augmentation)), "class-weighted": True}
    trial(config | recipe | {"tune": "full", "freeze-batchnorm": False, "precision": precision})
    assert gpu.calls["grid_sample"]
    assert bool(gpu.calls["_amp_update_scale_"]) == (precision == "fp16")


@pytest.mark.parametrize(
    ("base", "tune"),
    [("discriminant", "head"), ("fedavg", "lora"), ("harmofl", "full"), ("refit", "full")],
)
def test_a_stored_run_predicts_evaluates_and_adapts(gpu, config, few, base, tune):
    run_in_process(config | {"base": base, "tune": tune, "positive": "ring"})
    assert_serves(gpu, config["out"], few / "pune", config["model"])


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_so_does_a_transformer_that_is_loaded_from_its_folder(gpu, config, few, tmp_path, tune):
    families.timm_folder(tmp_path / "vit")
    run_in_process(config | {"model": str(tmp_path / "vit"), "image-size": 32, "tune": tune})
    assert_serves(gpu, config["out"], few / "pune")


@pytest.mark.parametrize("readout", get_args(Readout))
def test_every_readout_of_fedq(gpu, config, few, tmp_path, readout):
    data = shutil.copytree(few, tmp_path / "data")
    shutil.copy(config.pop("model"), data / "lyon/site.toml")
    families.timm_folder(tmp_path / "vit")
    del config["rounds"]
    fedq = {"method": "fedq", "readout": readout, "encoders": str(tmp_path / "vit")}
    result, _ = run_in_process(config | fedq | {"data": data, "image-size": 32})
    assert {site.device for site in result.per_site.values()} == {"cuda"}
    assert gpu.calls["conv2d"]
    if readout != "none":
        assert_serves(gpu, config["out"], few / "pune")


@pytest.mark.parametrize("family", ["dinov2", "mobilevit", "vit-mae", "siglip2-naflex"])
def test_a_transformers_model_gets_all_its_inputs_on_the_device(gpu, tmp_path, family):
    model, processor, _ = families.FAMILIES[family]()
    families.saved(tmp_path, model, processor)
    encoder = load_by_name(str(tmp_path))
    expected = encoder.probe()
    features = encoder.place_on(torch.device("cuda")).probe()
    assert features.is_cuda
    assert_allclose(features.cpu(), expected, atol=1e-4)


def test_a_factorys_device_does_not_change_its_encoder(gpu):
    usual, moved = (
        load_encoder(EncoderSpec(EncoderChoice(factory=f"{__name__}:{name}"), 16))
        for name in ("Small", "small_on_the_gpu")
    )
    assert moved.device.type == "cpu"
    assert torch.equal(moved.probe(), usual.probe())
    assert "mean" not in moved.network.state_dict()  # Stored runs do not have it.
