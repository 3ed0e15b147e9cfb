"""The membership benchmark finds a full covariance, and finds much less in what a run sends."""

import numpy as np
import pytest

from benchmarks.membership import Images, measure


@pytest.fixture(scope="module")
def images():
    """Made-up features of three classes at two sites, which vary mostly in a few directions."""
    generator, count, width = np.random.default_rng(0), 500, 200
    labels, spread = np.arange(count) % 3, 1 / np.sqrt(np.arange(1, width + 1))
    centres, noise, change = (spread * generator.normal(size=(n, width)) for n in (3, count, count))
    features = centres[labels] + noise
    return Images(features, features + 0.3 * change, labels, np.arange(count) % 2, 3)


def aucs(images):
    return {(method, party): auc for method, party, auc in measure(images, size=150, seed=0)}


def test_a_covariance_of_low_rank_hides_what_a_full_one_gives_away(images, monkeypatch):
    low = aucs(images)
    for module in ("moments", "fedq.compression"):
        monkeypatch.setattr(f"fedsight.algorithms.{module}.IMAGES_PER_DIRECTION", 1)
    full = aucs(images)
    for method in ("`ga`", "FedQ `transport`"):
        assert full[method, "server"] > 0.97
        assert low[method, "folder"] < low[method, "server"] < full[method, "server"] - 0.08
    assert low["FedQ `moments`", "server"] < full["FedQ `moments`", "server"] - 0.05
