from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.anchors import CentredSpace
from fedsight.algorithms.fedq.compression import CompactMoments
from fedsight.algorithms.fedq.readout import LinearReadout, own_discriminant, pooled_in
from fedsight.algorithms.fedq.summary import summarise
from fedsight.algorithms.fedq.transport import (
    fit_transport,
    fused_geometry,
    group_by_encoder,
    length_factor,
)
from fedsight.algorithms.linalg import cosines, unit_rows
from fedsight.algorithms.moments import Moments, low_rank
from tests.support.embeddings import federate_sites, make_sites


def test_compression_by_hand():
    # The scatter is diag(72, 16, 4, 0). Of 24 points, one axis is kept.
    points = np.tile(np.vstack([np.diag([3, 2, 1, 0]), [-3, 0, 0, 0]]), (2, 1))
    points = np.vstack([points, -points, np.zeros((4, 4))])
    compact = CompactMoments.of(points + 5, np.zeros(24, int), 1)
    assert compact.axes.shape == (1, 4)
    scatter = compact.expanded().squares - 24 * 25
    assert_allclose(scatter, np.diag([72, 20 / 3, 20 / 3, 20 / 3]), atol=1e-9)


@given(st.integers(0, 10**6), st.integers(2, 150), st.sampled_from([3, 60]))
def test_compact_moments_are_each_sites_at_low_rank_and_add_up_with_no_more_loss(
    seed, count, width
):
    generator = np.random.default_rng(seed)
    points, labels = generator.normal(size=(count, width)), generator.integers(4, size=count)
    halves = [(points[i::2], labels[i::2], 4) for i in (0, 1)]
    parts = [CompactMoments.of(*half) for half in halves]
    for part, half in zip(parts, halves, strict=True):
        expected = low_rank(Moments.of(*half).covariance(), len(half[0]))
        assert_allclose(part.expanded().covariance(), expected, atol=1e-9)
    total = CompactMoments.total(parts).expanded()
    for name, array in vars(Moments.total(part.expanded() for part in parts)).items():
        assert_allclose(getattr(total, name), array, atol=1e-9)


def test_the_factor_by_hand():
    # The one class that both sides hold asks for ¼, against five that are taken to ask for 1.
    own = Moments(np.array([2.0, 0]), np.array([[1.0, 6], [0, 0]]), np.zeros((2, 2)))
    mixes = Moments(np.array([1.0, 9]), np.array([[2.0], [9]]), np.zeros((1, 1)))
    assert length_factor(own, mixes, np.array([[1.0, 0]])) == pytest.approx((0.25 + 5) / 6)


def test_a_summary_is_small_and_holds_no_embedding_of_an_anchor():
    points = np.random.default_rng(0).normal(size=(456, 2048))
    summary = summarise(points[:200], np.arange(200) % 100, points[200:], 100, 32, "transport")
    assert summary.own_axes.shape == (10, 2048)
    assert sum(array.nbytes for array in summary.arrays().values()) < 700_000
    rows = [np.atleast_2d(a) for a in summary.arrays().values() if a.shape[-1:] == (2048,)]
    assert np.abs(unit_rows(np.vstack(rows)) @ CentredSpace(points[200:]).anchors.T).max() < 0.3


def test_with_axes_enough_sites_of_one_encoder_get_the_discriminant_of_all_their_images(
    monkeypatch,
):
    monkeypatch.setattr("fedsight.algorithms.fedq.compression.IMAGES_PER_DIRECTION", 1)
    site = make_sites(0)[0]["site-0"]
    halves = [replace(site, train=site.train[i::2], labels=site.labels[i::2]) for i in (0, 1)]
    model = fit_transport([half.summary(readout="transport") for half in halves])
    pooled = own_discriminant(site.train, site.labels, site.anchors, 12)
    assert_allclose(LinearReadout.of(model, site.anchors).biases, pooled.biases, rtol=0.02)


def test_transport_adds_the_classes_that_only_other_encoders_hold():
    sites, _ = make_sites(0, classes_held=6)
    first = sites.pop("site-0")
    for half in (0, 1):
        sites[f"half-{half}"] = replace(
            first, train=first.train[half::2], labels=first.labels[half::2]
        )
    model = federate_sites(sites, "transport")[0]
    own = own_discriminant(first.train, first.labels, first.anchors, 12)(first.test)
    assert sum(name.endswith("signature") for name in model) == 6
    assert np.mean(own.argmax(axis=1) == first.test_labels) <= 0.5 < 0.85 < first.accuracy(model)


def test_an_encoder_is_recognised_through_rounding_but_not_through_a_rotation():
    site, generator = make_sites(0)[0]["site-0"], np.random.default_rng(0)
    rounded = replace(site, anchors=site.anchors * generator.normal(1, 0.01, site.anchors.shape))
    summaries = [s.summary(readout="transport") for s in (site, site.rotated(generator), rounded)]
    assert group_by_encoder(summaries) == [[0, 2], [1]]


def test_images_that_the_anchors_do_not_cover_count_for_less_in_transport():
    summary = make_sites(0)[0]["site-0"].summary(readout="transport")
    counts = [
        fit_transport([replace(summary, coverage=np.array(share))])["pooled_counts"].sum()
        for share in (1.0, 0.7, 0.1)
    ]
    assert counts[0] == summary.counts.sum() / 2 > counts[1] > counts[2] > 0


def test_the_server_finds_the_geometry_of_the_class_means_that_only_the_sites_can_form():
    sites, _ = make_sites(0, num_sites=3)
    summaries = [site.summary(readout="transport") for site in sites.values()]
    at_the_sites = []
    for site in sites.values():
        pooled = pooled_in(fit_transport(summaries), site.anchors)
        space, held = pooled.space, pooled.means().any(axis=1)
        means = (space.origin + space.radius * pooled.means()) * held[:, None]
        at_the_sites.append(cosines(means) + np.diag(~held))
    assert_allclose(fused_geometry(summaries), np.mean(at_the_sites, axis=0), atol=0.01)
