"""`ga` and `plain` with the real apps and a real model, joined without Ray."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

from fedsight.client_app import site
from fedsight.core.errors import InputError, RunError
from fedsight.models.loading import load_by_name
from tests.support.images import RESNET, write_classes
from tests.support.in_process import run_in_process

OPEN = {"secure-aggregation": False}


@pytest.fixture
def config(shapes, tmp_path):
    recipe = {"model": RESNET, "image-size": 32, "rounds": 3}
    return recipe | {"data": shapes, "device": "cpu", "out": tmp_path / "run"}


def model_bytes(config):
    return (config["out"] / "model.safetensors").read_bytes()


def rounds_of(config):
    return [json.loads(line) for line in (config["out"] / "rounds.jsonl").read_text().splitlines()]


def test_a_round_is_one_exchange_and_the_sums_the_test_and_the_review_end_the_run(config):
    config |= {"base": "fedavg", "holdout": "oslo", "step-damping": False} | OPEN
    result, grid = run_in_process(config)
    assert grid.exchanges == [
        "query",
        *["train"] * 3,
        "query.sums",
        "evaluate",
        "evaluate",
        "evaluate.review",
    ]
    assert result.sites == list(result.weights) == list(result.gaps) == ["lyon", "pune"]
    assert [len(values) for values in result.weights.values()] == [3, 3]
    assert result.weights["lyon"][0] == 0.5
    # With two sites, the whole step moves from one to the other.
    assert abs(result.weights["lyon"][1] - 0.5) == pytest.approx((1 - 1 / 3) * 0.05)
    assert result.accuracy == result.per_site["oslo"].accuracy > 0.8


def test_a_frozen_encoder_stays_off_the_wire(config):
    result, grid = run_in_process(config | {"base": "fedavg"} | OPEN)
    head_bytes = 4 * 3 * (512 + 1)
    updates = [reply.content for reply in grid.replies if reply.metadata.message_type == "train"]
    sizes = [sum(record.count_bytes() for record in update.values()) for update in updates]
    assert head_bytes < min(sizes) <= max(sizes) < head_bytes + 1000
    sums_bytes = head_bytes + 4 * (512 * 513 // 2)
    assert sums_bytes < result.bytes_per_site < sums_bytes + 1000


def test_plain_weights_the_sites_by_their_images(config):
    result, _ = run_in_process(config | {"method": "plain", "base": "fedavg"})
    assert result.gaps is None
    images = {name: site.train_images for name, site in result.per_site.items()}
    assert images["lyon"] > images["oslo"] > images["pune"]
    total = sum(images.values())
    assert result.weights == {name: [pytest.approx(n / total)] * 3 for name, n in images.items()}


@pytest.mark.parametrize("method", ["ga", "plain"])
def test_the_same_seed_gives_the_same_model_whatever_the_order_of_replies(
    config, method, tiny_model
):
    config |= {
        "method": method,
        "model": tiny_model,
        "tune": "full",
        "base": "fedavg",
        "rounds": 2,
        "overwrite": True,
    }
    models = []
    for seed, shuffle in ((0, 1), (0, 4), (1, 1)):
        run_in_process(config | {"seed": seed}, shuffle=shuffle, spare_nodes=shuffle)
        models.append(model_bytes(config))
    assert models[0] == models[1] != models[2]


@pytest.mark.parametrize(("method", "freeze"), [("ga", False), ("plain", False), ("ga", True)])
def test_a_batchnorm_model_keeps_every_dtype_and_shape(config, method, freeze):
    run_in_process(
        config
        | {
            "method": method,
            "tune": "full",
            "base": "fedavg",
            "rounds": 1,
            "freeze-batchnorm": freeze,
        }
    )
    stored = safetensors.numpy.load(model_bytes(config))
    original = {
        f"encoder.{name}": tensor.numpy()
        for name, tensor in load_by_name(RESNET).state_dict().items()
    }
    assert stored.keys() - original.keys() == {
        "head.weight",
        "head.bias",
        "typical.logits",
        "typical.direction",
        "typical.colours",
    }
    for name, array in original.items():
        assert (stored[name].dtype, stored[name].shape) == (array.dtype, array.shape), name

    def moved(name):
        return not np.allclose(
            stored[f"encoder.network.{name}"], original[f"encoder.network.{name}"]
        )

    assert moved("conv1.weight")
    assert moved("bn1.running_mean") != freeze


def test_the_kept_round_is_the_best_on_validation_and_not_the_last(config):
    # This learning rate overshoots, so that later rounds are worse.
    config |= {"method": "plain", "base": "fedavg", "learning-rate": 30, "weight-decay": 0.2} | OPEN
    result, _ = run_in_process(config | {"rounds": 5})
    best = max(rounds_of(config), key=lambda r: (r["validation_accuracy"], -r["validation_loss"]))
    assert result.kept_round == best["round"] < 5

    kept = model_bytes(config)
    shorter, _ = run_in_process(config | {"rounds": best["round"], "overwrite": True})
    assert model_bytes(config) == kept
    assert shorter.accuracy == result.accuracy


def test_the_held_out_site_has_no_say_in_the_model(config, shapes, tmp_path):
    config |= {"base": "fedavg", "holdout": "oslo", "overwrite": True}
    honest, _ = run_in_process(config)
    model = model_bytes(config)

    swapped = shutil.copytree(shapes, tmp_path / "swapped") / "oslo"
    for old, new in (("disc", "spare"), ("ring", "disc"), ("spare", "ring")):
        (swapped / old).rename(swapped / new)
    misled, _ = run_in_process(config | {"data": swapped.parent})
    assert model_bytes(config) == model
    assert misled.accuracy < honest.accuracy - 0.3


def test_an_empty_site_and_a_site_of_one_image_are_handled(config, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "empty").mkdir()
    write_classes(data / "tiny", per_class=1, classes=["ring"])
    result, _ = run_in_process(config | {"data": data, "base": "fedavg", "min-class-images": 1})
    assert result.empty_sites == ["empty"]
    assert result.per_site["tiny"].accuracy is None
    assert result.gaps["tiny"][1] > 0


def test_divergence_fails_the_run_and_leaves_the_earlier_one_whole(config):
    run_in_process(config | {"base": "fedavg"})
    earlier = model_bytes(config)
    with pytest.raises(RunError, match=r"diverged\. Lower --learning-rate"):
        run_in_process(config | {"base": "fedavg", "learning-rate": 1e12, "overwrite": True})
    assert model_bytes(config) == earlier


def test_corrupt_test_images_are_all_named_before_any_training(config, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for name in ("003.png", "scan.heic"):
        (data / "pune/ring" / name).write_text("oops")
    with pytest.raises(InputError, match=r"003\.png: it is not an image.* goes for .*scan\.heic"):
        run_in_process(config | {"data": data, "holdout": "pune", "rounds": 1})
    assert not (config["out"] / "unfinished-run/rounds.jsonl").exists()


def test_bf16_gives_nearly_the_same_model_and_stores_float32(config):
    config |= {"base": "fedavg", "overwrite": True}
    heads = []
    for precision in ("fp32", "bf16"):
        run_in_process(config | {"precision": precision})
        heads.append(safetensors.numpy.load(model_bytes(config))["head.weight"])
    assert heads[1].dtype == np.float32
    assert 0 < np.linalg.norm(heads[1] - heads[0]) < 0.1 * np.linalg.norm(heads[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("tune", ["head", "full"])
def test_sites_train_on_cuda_where_there_is_one(config, tune):
    result, _ = run_in_process(config | {"tune": tune, "base": "fedavg", "device": "auto"})
    assert {site.device for site in result.per_site.values()} == {"cuda"}
    assert result.accuracy > 0.6


def test_the_finished_model_encodes_each_image_once(shapes, tiny_model, tmp_path, monkeypatch):
    encoded, encode = [], site.features_of
    monkeypatch.setattr(site, "features_of", lambda *a: encoded.append(len(a[1])) or encode(*a))
    config = {"data": shapes, "model": tiny_model, "image-size": 24, "holdout": "pune"}
    run_in_process(config | {"tune": "full", "base": "fedavg", "rounds": 1, "out": tmp_path})
    # Each training site also encodes a blank page, and the held-out site its images recoloured.
    assert sum(encoded) == 135 + 2 + 30
