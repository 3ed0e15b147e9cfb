import shutil

import pytest
import safetensors.torch
import torch

from fedsight.errors import InputError
from fedsight.models.loading import load_choice, load_encoder
from fedsight.site_file import OWN_MODEL, read_site_file
from tests.support.images import RESNET
from tests.support.in_process import run_in_process

FACTORY = f'factory = "{__name__}:pixels"\nimage-size = 16\n'


def pixels():
    return torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten())


def load(folder, text, encoding="utf-8"):
    (folder / "site.toml").write_text(text, encoding=encoding)
    return load_choice(read_site_file(folder / "site.toml"), 32, "fp32")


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
    trained = load_encoder(RESNET, 32)
    next(trained.parameters()).data += 0.1
    tensors = {**trained.network.state_dict(), "fc.weight": torch.ones(2)}
    save({prefix + key: tensor for key, tensor in tensors.items()}, tmp_path / name)
    loaded = load(tmp_path, f'encoder = "{RESNET}"\nweights = "{name}"')
    assert loaded.fingerprint == trained.fingerprint != load_encoder(RESNET, 32).fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "set exactly one of encoder and factory"),
        ("encoder = resnet", "is not TOML"),
        ('encodr = "x"', 'Did you mean "encoder"'),
        ('factory = "lab.py"', 'write it as "package.module:function"'),
        ('factory = "no_such_lab:build"', "Cannot import the factory"),
        ('factory = "torch.nn:Identity"', "return a torch module that maps"),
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
