import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.server import fuse
from fedsight.algorithms.fedq.summary import summarise
from fedsight.algorithms.linalg import cosines
from tests.support.embeddings import make_sites


def summaries_of(sites, readout="prototype"):
    return [site.summary(readout=readout) for site in sites.values()]


@given(
    st.integers(0, 10**6),
    st.integers(1, 6),
    st.integers(1, 12),
    st.sampled_from(["none", "prototype"]),
)
def test_the_geometry_is_positive_semidefinite_however_little_is_held(seed, count, held, readout):
    sites, _ = make_sites(seed, num_sites=count, classes_held=held)
    geometry = fuse(summaries_of(sites, readout)).geometry
    assert_allclose(geometry, geometry.T, atol=1e-12)
    assert np.linalg.eigvalsh(geometry).min() > -1e-9


@pytest.mark.parametrize("readout", ["none", "prototype"])
def test_sites_that_agree_get_their_own_gram_matrix_back(readout):
    centres = np.random.default_rng(0).normal(size=(6, 8))
    fusion = fuse([summarise(centres, np.arange(6), np.eye(8), 6, 32, readout)] * 3)
    assert_allclose(fusion.geometry, cosines(centres), atol=1e-5)
    assert_allclose(fusion.reliabilities, 1)


def test_the_size_of_a_tile_changes_nothing(monkeypatch):
    summaries = summaries_of(make_sites(0)[0])
    whole = fuse(summaries)
    monkeypatch.setattr("fedsight.algorithms.fedq.geometry.TILE_SIDE", 5)
    tiled = fuse(summaries)
    assert_allclose(tiled.geometry, whole.geometry, atol=1e-6)
    assert_allclose(tiled.reliabilities, whole.reliabilities)


def test_anchors_fill_in_the_pairs_that_no_site_holds():
    sites, centres = make_sites(0, num_sites=12, classes_held=4, noise=0.1)
    fusion, truth = fuse(summaries_of(sites)), cosines(centres)
    unseen = (fusion.direct == 0) & ~np.eye(12, dtype=bool)
    assert unseen.sum() > 20
    assert np.corrcoef(fusion.geometry[unseen], truth[unseen])[0, 1] > 0.6


def test_memory_holds_no_class_by_class_matrix_for_each_site():
    num_classes, generator = 1000, np.random.default_rng(0)
    embeddings = generator.normal(size=(num_classes, 16))
    summary = summarise(embeddings, np.arange(num_classes), np.eye(16), num_classes, 8, "prototype")

    def peak_bytes(num_sites):
        tracemalloc.start()
        fuse([summary] * num_sites)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    one_float32_matrix = 4 * num_classes**2
    assert (peak_bytes(22) - peak_bytes(2)) / 20 < one_float32_matrix / 2
