import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedsight.algorithms.fedq.summary import summarise
from fedsight.algorithms.fedq.transport import group_by_encoder
from fedsight.config.site_file import EncoderChoice
from fedsight.core.cache import Cache
from fedsight.models.embedding import embed
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.models.spec import EncoderSpec
from tests.support.images import DINO, RESNET


@pytest.fixture
def paths(shapes):
    return sorted(shapes.rglob("*.png"))[:11]


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "features.sqlite")


@pytest.mark.parametrize("name", [RESNET, DINO])
def test_features_are_the_same_bits_in_any_batch(name, paths, cache, tmp_path):
    encoder = load_by_name(name, 56)
    few = embed(encoder, [paths[9], paths[2]], cache=Cache(tmp_path / "other.sqlite"))
    assert_array_equal(embed(encoder, paths, cache=cache)[[9, 2]], few)


@pytest.mark.parametrize("name", [RESNET, DINO])
def test_fedq_knows_an_encoder_in_either_precision(name, real_data, cache):
    paths = sorted(real_data.glob("pacs/photo/*/*"))[::20]
    summaries = []
    for precision in ("fp32", "bf16"):
        spec = EncoderSpec(EncoderChoice(encoder=name), 112, precision=precision)
        features = embed(load_encoder(spec), paths, cache=cache)
        summaries.append(
            summarise(features, np.arange(len(paths)) % 2, features, 2, 4, "transport")
        )
    assert not np.array_equal(*(summary.signature for summary in summaries))
    assert len(group_by_encoder(summaries)) == 1


def test_no_image_is_encoded_twice(paths, cache):
    encoder, batches = load_by_name(RESNET, 32), []
    encoder.register_forward_hook(lambda *_: batches.append(1))
    first = embed(encoder, paths, cache=cache)
    assert_array_equal(embed(encoder, paths[::-1], cache=cache), first[::-1])
    assert len(batches) == 2


def test_a_changed_file_or_encoder_is_encoded_anew(paths, cache, tmp_path):
    encoder, path = load_by_name(RESNET, 32), shutil.copy(paths[0], tmp_path / "image.png")
    before = embed(encoder, [path], cache=cache)
    assert not np.array_equal(embed(load_by_name(RESNET, 48), [path], cache=cache), before)
    shutil.copy(paths[1], path)
    assert not np.array_equal(embed(encoder, [path], cache=cache), before)


def test_a_full_cache_drops_its_oldest_entries(tmp_path):
    cache = Cache(tmp_path / "features.sqlite", max_bytes=400_000)
    keys = [str(number).encode() for number in range(200)]
    for key in keys:
        cache.put({key: bytes(4000)})
    kept = list(cache.get(keys))
    assert 50 < len(kept) <= 100
    assert kept == keys[-len(kept) :]
    assert cache.path.stat().st_size < 470_000


def test_a_damaged_cache_costs_one_warning_and_no_result(paths, cache, tmp_path, caplog):
    encoder, damaged = load_by_name(RESNET, 32), Cache(tmp_path / "damaged.sqlite")
    damaged.path.write_text("not a database" * 100)
    assert_array_equal(embed(encoder, paths, cache=damaged), embed(encoder, paths, cache=cache))
    assert caplog.text.count("Cannot use the cache") == 1
