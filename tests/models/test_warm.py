"""A frozen encoder is loaded only to encode, and its cached metadata is never stale."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

from fedsight.config.site_file import EncoderChoice
from fedsight.core.cache import Cache
from fedsight.core.errors import RunError
from fedsight.models import embedding, warm
from fedsight.models.embedding import embed
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.models.spec import EncoderSpec
from tests.support.images import RESNET

NEW_PROCESS = """
import sys
from pathlib import Path
from fedsight.models.warm import load_deferred
from fedsight.models.embedding import embed
from fedsight.models.spec import EncoderSpec
from fedsight.config.site_file import EncoderChoice
import fedsight.client_app.handlers

encoder = load_deferred(EncoderSpec(EncoderChoice(encoder=sys.argv[1]), 32))
print(embed(encoder, [Path(sys.argv[2])]).sum())
print(*{"timm", "torchvision", "transformers", "sklearn"} & sys.modules.keys())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def paths(shapes):
    return sorted(shapes.rglob("*.png"))[:3]


@pytest.fixture
def loads(monkeypatch):
    seen = []
    monkeypatch.setattr(warm, "load_encoder", lambda *a: seen.append(a) or load_encoder(*a))
    return seen


def encoder_of(model, size=32, whole_image=False, **more):
    choice = EncoderChoice(encoder=str(model), **more)
    return warm.load_deferred(EncoderSpec(choice, size, whole_image)).place_on(torch.device("cpu"))


def features(encoder, paths):
    return embed(encoder, paths)


def change_weights(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file({k: v * 2 for k, v in tensors.items()}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


def change_pooling(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_args": {"global_pool": "max"}}))


def test_the_model_is_loaded_again_only_for_a_new_image(folder, paths, loads, tmp_path):
    real = encoder_of(folder)
    first, noted = features(real, paths[:2]), encoder_of(folder)
    assert_array_equal(features(noted, paths[:2]), first)
    assert (noted.fingerprint, noted.preprocessing) == (real.fingerprint, real.preprocessing)
    assert len(loads) == 1
    assert_array_equal(features(noted, paths), embed(real, paths, cache=Cache(tmp_path / "other")))
    assert len(loads) == 2


def test_a_new_process_with_cached_features_imports_no_model_library(paths):
    expected = features(encoder_of(RESNET), paths[:1]).sum()
    command = [sys.executable, "-c", NEW_PROCESS, RESNET, paths[0]]
    assert subprocess.check_output(command, text=True).split() == [str(expected)]


@pytest.mark.parametrize("change", [change_weights, change_pooling])
def test_a_changed_model_gives_its_own_features(folder, paths, change):
    before = features(encoder_of(folder, 64), paths)
    change(folder)
    assert not np.allclose(features(encoder_of(folder, 64), paths), before)


def test_a_large_file_is_hashed_again_only_when_it_changes(folder, monkeypatch):
    monkeypatch.setattr(warm, "_LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(warm, "_SETTLED_SECONDS", -1)
    before = encoder_of(folder).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert encoder_of(folder).fingerprint == before
    change_weights(folder)
    assert encoder_of(folder).fingerprint != before


def test_other_settings_or_libraries_do_not_share_metadata(folder, loads, monkeypatch):
    encoder_of(folder), encoder_of(folder, size=48), encoder_of(folder, whole_image=True)
    monkeypatch.setattr(warm, "library_versions", lambda: "timm==99")
    encoder_of(folder)
    assert len(loads) == 4


def test_features_are_kept_by_the_arithmetic_and_the_libraries(folder, paths, monkeypatch):
    encoder = encoder_of(folder)
    Cache.default().clear()  # Of the encoder's metadata.
    for precision, stored in (("fp32", 3), ("auto", 3), ("bf16", 6)):
        encoder.precision = precision
        features(encoder, paths)
        assert Cache.default().usage()[0] == stored
    monkeypatch.setattr(embedding, "library_versions", lambda: "pillow==99")
    features(encoder, paths)
    assert Cache.default().usage()[0] == 9


def test_a_model_that_changes_before_it_is_loaded_is_refused(folder, paths):
    encoder_of(folder)
    noted = encoder_of(folder)
    change_weights(folder)
    Cache.default().clear()
    with pytest.raises(RunError, match="changed during the run"):
        features(noted, paths)
    assert Cache.default().usage()[0] == 0


def test_damaged_metadata_is_written_again(folder, loads):
    encoder_of(folder)
    with closing(sqlite3.connect(Cache.default().path)) as database, database:
        database.execute("UPDATE features SET vector = '{'")
    encoder_of(folder), encoder_of(folder)
    assert len(loads) == 2


@pytest.mark.parametrize("name", ["timm/test_resnet.r160_in1k", "torchvision/squeezenet1_1"])
def test_a_weights_file_needs_no_download_and_may_change(name, paths, tmp_path, monkeypatch):
    def refuse(*_, **__):
        pytest.fail("It asked for pretrained weights.")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", refuse)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", refuse)
    for seed in (0, 1):
        torch.manual_seed(seed)
        own = load_by_name(name, 32, blank=True)
        torch.save(own.network.state_dict(), tmp_path / "own.pt")
        assert encoder_of(name, weights=tmp_path / "own.pt").fingerprint == own.fingerprint


def test_one_weights_file_in_two_architectures_gives_two_sets_of_features(paths, tmp_path):
    names, weights = ("timm/mobilenetv3_small_100", "timm/tf_mobilenetv3_small_100"), tmp_path / "w"
    torch.save(load_by_name(names[0], 32, blank=True).network.state_dict(), weights)
    plain, padded_otherwise = (
        encoder_of(name, whole_image=True, weights=weights) for name in names
    )
    padded_otherwise.preprocessing = plain.preprocessing
    padded_otherwise.fingerprint = plain.fingerprint
    assert not np.array_equal(features(plain, paths), features(padded_otherwise, paths))


def test_a_file_that_is_replaced_while_it_waits_is_not_cached(folder, paths, tmp_path, monkeypatch):
    path, digest = Path(shutil.copy(paths[0], tmp_path / "image.png")), embedding.content_digest
    with monkeypatch.context() as patch:
        patch.setattr(
            embedding, "content_digest", lambda p: (digest(p), shutil.copy(paths[1], p))[0]
        )
        swapped = features(encoder_of(folder), [path])
    assert not np.array_equal(features(encoder_of(folder), paths[:1]), swapped)
