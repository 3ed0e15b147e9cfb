"""What the model sees: the whole image, and 16-bit values on the scale of their source."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import fedsight
from fedsight.config import Settings
from fedsight.runs.data import federation_of, scales_of
from tests.support.images import RESNET
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

METHODS = {
    "ga": {"model": RESNET},
    "fedq": {"method": "fedq", "encoders": RESNET, "anchor-count": 16},
}
# Each site's black. Only brightness tells the classes apart.
BLACK = {"lyon": 0, "oslo": 32768, "pune": 0}


def write(root, draw):
    noise = np.random.default_rng(0).random
    for site in BLACK:
        for number in range(40):
            (folder := root / site / "ny"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(draw(noise, site, number % 2)).save(folder / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    def draw(noise, site, sick):
        return (BLACK[site] + (4000 if sick else 1000) * noise((32, 32))).astype(np.uint16)

    return write(tmp_path_factory.mktemp("deep"), draw)


def held_out_accuracy(run, data):
    images = sorted(data.glob("pune/*/*"))
    answers = fedsight.load(run).predict(images)
    return np.mean(
        [answer == path.parent.name for answer, path in zip(answers, images, strict=True)]
    )


def card_of(run):
    return json.loads((run / "model.json").read_text())


@pytest.mark.parametrize("method", METHODS)
def test_a_finding_at_the_edge_of_a_wide_image_is_seen(tmp_path, method):
    def draw(noise, site, sick):
        return (100 * noise((32, 96)) + 150 * sick * (np.arange(96) < 24)).astype(np.uint8)

    data, out = write(tmp_path / "data", draw), tmp_path / "run"
    config = {"data": data, "holdout": "pune", "image-size": 32, "out": out}
    result, _ = run_in_process(config | METHODS[method])
    assert held_out_accuracy(out, data) == result.accuracy > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_brightness_survives_in_training_and_for_an_image_alone(deep, tmp_path, method):
    config = {"data": deep, "holdout": "pune", "image-size": 32, "out": tmp_path / "run"}
    result, _ = run_in_process(config | METHODS[method])
    assert card_of(config["out"])["scales"] == [[0, 4096, 256], [32768, 36864, 256]]
    assert held_out_accuracy(config["out"], deep) == result.accuracy > 0.9

    classifier, images = fedsight.load(config["out"]), sorted(deep.glob("*/*/[01].png"))
    alone = [classifier.confidences(Image.open(path))[0] for path in images]
    assert_allclose(alone, classifier.confidences(images), atol=1e-6)
    assert classifier.predict(images) == [path.parent.name for path in images]


@pytest.mark.parametrize(
    ("trained", "new"), [((1, 0), (1, 32768)), ((1, 0), (16, 0)), ((16, 0), (1, 0))]
)
def test_a_held_out_site_may_store_its_values_in_another_way(tmp_path, trained, new):
    def draw(noise, site, sick):
        factor, black = new if site == "pune" else trained
        return (black + factor * (4000 if sick else 1000) * noise((32, 32))).astype(np.uint16)

    data, out = write(tmp_path / "data", draw), tmp_path / "run"
    config = {"data": data, "holdout": "pune", "image-size": 32, "out": out}
    result, _ = run_in_process(config | METHODS["ga"])
    assert held_out_accuracy(out, data) == result.accuracy > 0.9


def test_a_scale_for_each_image_shares_no_cached_features_with_that_of_the_source(deep, tmp_path):
    config = {"data": deep, "holdout": "pune", "image-size": 32, "model": RESNET}
    run_in_process(config | {"out": tmp_path / "source"})
    result, _ = run_in_process(config | {"scale-by": "image", "out": tmp_path / "image"})
    assert card_of(tmp_path / "image")["scales"] is None
    assert held_out_accuracy(tmp_path / "image", deep) == result.accuracy < 0.8


def test_partner_sites_agree_on_the_simulations_scales(deep, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsight.server_app.transport.PartnerTransport.poll_seconds", 0)
    config = {"model": RESNET, "holdout": "pune", "image-size": 32}
    result = Partners(tmp_path / "sites", deep).submit(config | {"out": tmp_path / "run"})
    assert card_of(tmp_path / "run")["scales"] == [[0, 4096, 256], [32768, 36864, 256]]
    assert held_out_accuracy(tmp_path / "run", deep) == result.accuracy > 0.9


def test_neither_a_held_out_site_nor_a_private_one_sets_a_scale(deep):
    def scales(**flags):
        settings = Settings.parse({"data": deep, **flags})
        return scales_of(federation_of(settings).sources, settings)

    assert scales(holdout="oslo") == ((0, 4096, 256),)
    assert scales(method="fedq", readout="prototype", epsilon=1) == ()
