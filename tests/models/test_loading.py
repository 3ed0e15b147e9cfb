import argparse
import shutil

import pytest
import safetensors.torch
import timm
import torch

from fedsight.config.site_file import OWN_MODEL, read_site_file
from fedsight.core.errors import InputError
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.models.spec import EncoderSpec
from tests.support.images import RESNET
from tests.support.in_process import run_in_process

FACTORY = f'factory = "{__name__}:pixels"\nimage-size = 16\n'


def pixels():
    return torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten())


def load(folder, text, encoding="utf-8"):
    (folder / "site.toml").write_text(text, encoding=encoding)
    return load_encoder(EncoderSpec(read_site_file(folder / "site.toml"), 32))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_factory_builds_the_encoder_at_the_sites_own_size(tmp_path, encoding):
    assert load(tmp_path, FACTORY.replace("\n", "\r\n"), encoding).width == 3 * 16 * 16


@pytest.mark.parametrize(
    ("name", "prefix", "save"),
    [
        ("ours.safetensors", "", safetensors.torch.save_file),
        ("ours.pt", "module.", torch.save),
        ("ours.ckpt", "model.", lambda tensors, path: torch.save({"state_dict": tensors}, path)),
    ],
)
def test_local_weights_replace_the_pretrained_ones(tmp_path, name, prefix, save):
    trained = load_by_name(RESNET, 32)
    next(trained.parameters()).data += 0.1
    tensors = {**trained.network.state_dict(), "fc.weight": torch.ones(2)}
    save({prefix + key: tensor for key, tensor in tensors.items()}, tmp_path / name)
    loaded = load(tmp_path, f'encoder = "{RESNET}"\nweights = "{name}"')
    assert loaded.fingerprint == trained.fingerprint != load_by_name(RESNET, 32).fingerprint


SMALL_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2}


def load_vit(folder, checkpoint):
    torch.save(checkpoint, folder / "ours.pth")
    arguments = "arguments = { embed_dim = 16, depth = 2, num_heads = 2 }"
    return load(folder, f'encoder = "timm/vit_tiny_patch16_224"\nweights = "ours.pth"\n{arguments}')


def vit(**changes):
    return timm.create_model("vit_tiny_patch16_224", img_size=32, **SMALL_VIT | changes).eval()


@pytest.mark.parametrize(
    "spare",
    [
        {"mask_token": torch.ones(16), "decoder_blocks.0.norm1.weight": torch.ones(16)},
        {"diagnosis.weight": torch.ones(2, 16), "diagnosis.bias": torch.ones(2)},
    ],
)
def test_a_checkpoint_like_retfounds_loads_without_its_heads(tmp_path, spare):
    model = vit(num_classes=0)
    checkpoint = {"model": model.state_dict() | spare, "args": argparse.Namespace(lr=1), "epoch": 9}
    encoder = load_vit(tmp_path, checkpoint)
    assert torch.equal(encoder.probe(), model(encoder.probe_image()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depth": 3}, r"no place for blocks\.2\.norm1\.weight, .* and 8 more"),
        ({"init_values": 0.1}, r"no place for blocks\.0\.ls1\.gamma"),
        ({"global_pool": "avg"}, r"They lack norm\.weight, norm\.bias\. .* for fc_norm\.weight"),
        ({"mlp_ratio": 2}, r"another shape for blocks\.0\.mlp\.fc1\.weight"),
    ],
)
def test_weights_of_another_architecture_are_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_vit(tmp_path, {f"module.{k}": v for k, v in vit(**changes).state_dict().items()})


def test_resnet34s_weights_do_not_pass_for_resnet18s(tmp_path):
    torch.save(timm.create_model("resnet34").state_dict(), tmp_path / "ours.pt")
    with pytest.raises(InputError, match=r"no place for layer1\.2\.conv1\.weight"):
        load(tmp_path, f'encoder = "{RESNET}"\nweights = "ours.pt"')


def test_the_other_networks_of_a_checkpoint_are_named(tmp_path, caplog):
    student = {f"student.{name}": tensor for name, tensor in vit().state_dict().items()}
    load_vit(tmp_path, student | {"queue": torch.ones(3)})
    assert 'the part "student"' in caplog.text
    assert "not used: queue." in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "set exactly one of encoder and factory"),
        ("encoder = resnet", "is not TOML"),
        ('encodr = "x"', 'Did you mean "encoder"'),
        ('factory = "lab.py"', 'write it as "package.module:function"'),
        ('factory = "no_such_lab:build"', "Cannot import the factory"),
        ('factory = "torch.nn:Identity"', "return a torch module that maps"),
        (f"{FACTORY}mean = [0.5]", r"mean cannot be \[0\.5\]: it must be three numbers"),
        (f"{FACTORY}std = [1, 0, 1]", "it must be three numbers above 0"),
        (f'{FACTORY}arguments = "depth=2"', "it must be a table"),
        (f'{FACTORY}pooling = "max"', "'class', 'mean', 'class\\+mean' or"),
        (f'{FACTORY}pooling = "mean"', "pooling does not apply to a factory"),
        (f'encoder = "{RESNET}"\npooling = "mean"', "a feature map, not tokens"),
        (f"{FACTORY}format-version = 2", "reads version 1"),
        (f'{FACTORY}weights = "missing.pt"', "does not exist"),
        (f'{FACTORY}weights = "whole-model.pt"', "not a plain state dict"),
        (f'{FACTORY}weights = "other.pt"', "do not fit the model"),
    ],
)
def test_a_wrong_site_file_is_refused_with_a_hint(tmp_path, text, message):
    torch.save(pixels(), tmp_path / "whole-model.pt")
    torch.save(torch.nn.Sequential(torch.nn.BatchNorm2d(4)).state_dict(), tmp_path / "other.pt")
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_a_site_joins_with_its_own_model_and_the_server_learns_nothing_of_it(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "lyon/site.toml").write_text(FACTORY)
    config = {"method": "fedq", "data": data, "encoders": RESNET, "image-size": 56}
    result, _ = run_in_process(config | {"out": tmp_path / "run"})
    assert [site.encoder for site in result.per_site.values()] == [OWN_MODEL, RESNET, RESNET]
    assert result.per_site["lyon"].accuracy > 0.6
    for path in (tmp_path / "run").rglob("*.*"):
        assert __name__.encode() not in path.read_bytes()


def test_a_change_to_a_factorys_code_changes_its_fingerprint(tmp_path, monkeypatch):
    before = load(tmp_path, FACTORY).fingerprint
    changed = pixels().append(torch.nn.Tanh())
    monkeypatch.setattr(f"{__name__}.pixels", lambda: changed)
    assert load(tmp_path, FACTORY).fingerprint != before


@pytest.mark.parametrize("text", ['encoder = "./secret"', f'encoder = "{RESNET}"\nimage-size = 64'])
def test_the_server_is_told_no_path_and_no_name_that_would_mislead(tmp_path, text):
    (tmp_path / "site.toml").write_text(text)
    assert read_site_file(tmp_path / "site.toml").label == OWN_MODEL
