import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.geometry import (
    AnchorGeometry,
    PairValues,
    SiteGram,
    estimate_reliabilities,
    pool_profiles,
    remove_small_sample_trend,
    standardise_gram,
    tiles,
)
from fedsight.algorithms.fedq.summary import summarise
from fedsight.algorithms.linalg import cosines, off_diagonal, standardise
from tests.support.embeddings import dense, make_sites


def three_pairs(ab, ac, bc):
    return PairValues(np.array([[0.0, ab, ac], [ab, 0, bc], [ac, bc, 0]]), np.eye(3))


def site_gram(values, counts=(2, 2, 2)):
    inverse_counts = np.array([1 / count if count else np.inf for count in counts])
    return SiteGram(three_pairs(*values), inverse_counts, scale=(0, 1))


def on_pairs(values):
    """Pick the pairs 01, 02 and 12 out of a tile of three classes."""
    return values[..., [1, 2, 5]]


def summary_of(directions, labels, counts, num_classes):
    embeddings = np.repeat(np.array(directions, dtype=float), counts, axis=0)
    return summarise(embeddings, np.repeat(labels, counts), None, num_classes, 32, "none")


@given(st.integers(0, 10**6), st.integers(3, 9))
def test_statistics_from_the_factors_are_those_of_the_matrix(seed, num_classes):
    factor, other = np.random.default_rng(seed).normal(size=(2, num_classes, 4))
    values, others = PairValues(factor, factor), PairValues(other, other)
    assert values.mean() == pytest.approx(dense(values).mean())
    assert values.spread() == pytest.approx(dense(values).std())
    assert values.mean_product(others) == pytest.approx(np.mean(dense(values) * dense(others)))
    assert_allclose(dense(values.standardised()), standardise(dense(values)), atol=1e-9)


def test_a_standardised_gram_matrix_by_hand():
    seen = standardise_gram(
        summary_of([[1, 0], [0, 1], [-1, 0]], [0, 1, 3], [4, 4, 4], num_classes=4)
    )
    # The cosines of the pairs 01, 03 and 13 are 0, -1 and 0, and class 2 is absent.
    assert seen.scale == pytest.approx((-1 / 3, np.sqrt(2) / 3), abs=1e-6)
    assert_allclose(dense(seen.values), np.array([1, 0, -2, 0, 1, 0]) / np.sqrt(2), atol=1e-6)


def test_a_pair_is_weighted_by_its_counts_and_its_sites_reliability_with_a_floor():
    site = standardise_gram(
        summary_of([[1, 0], [0, 1], [1, 1]], [0, 1, 2], [2, 6, 3], num_classes=3)
    )
    (tile,) = tiles([site] * 3, np.array([0.5, -1, np.nan]))
    assert_allclose(on_pairs(tile.weights), np.outer([0.5, 0.01, 0.01], [12 / 8, 6 / 5, 18 / 9]))
    assert tile.support.sum() == 3 * 3


def test_two_classes_offer_no_pairs():
    site = standardise_gram(summary_of([[1, 0], [0, 1]], [0, 1], [5, 5], num_classes=3))
    assert not next(tiles([site], np.ones(1))).weights.any()


def test_a_falling_trend_is_removed_and_a_rising_one_is_not():
    noise = three_pairs(1, 2, 3)
    assert_allclose(dense(remove_small_sample_trend(three_pairs(0.75, 0.5, 0.25), noise)), 0.5)
    assert_allclose(dense(remove_small_sample_trend(three_pairs(1, 2, 6), noise)), [1, 2, 6])


def test_each_pair_is_averaged_over_the_sites_that_observed_it():
    sites = [site_gram([2, 1, 0], (6, 6, 6)), site_gram([6, 9, 9], (2, 2, 0))]
    (tile,) = tiles(sites, np.ones(2))
    assert_allclose(on_pairs(tile.consensus()), [(3 * 2 + 6) / 4, 1, 0])
    assert on_pairs(tile.support).tolist() == [2, 1, 1]
    assert_allclose(on_pairs(tile.consensus_of_others()), [[6, 0, 0], [2, 0, 0]])


def test_reliability_is_the_correlation_with_the_others_alone():
    sites = [site_gram([-1, 0, 1], (100, 100, 100)), site_gram([-1, 1, 0])]
    assert_allclose(estimate_reliabilities(sites), [0.5, 0.5])


def test_reliability_is_unknown_with_too_little_overlap():
    sites = [site_gram([-1, 0, 1]), site_gram([1, 0, 0], (2, 2, 0))]
    assert np.isnan(estimate_reliabilities(sites)).all()


def test_the_second_estimate_discounts_a_contrary_site():
    sites = [site_gram([-1, 0, 1])] * 3 + [site_gram([1, -1, 0])]
    # Against (-1, 0, 1) twice and (1, -1, 0) once, the first estimate is only 0.87.
    assert_allclose(estimate_reliabilities(sites), [1, 1, 1, -0.5], atol=1e-4)


def test_leaving_a_site_out_is_the_anchor_geometry_of_the_others():
    sites, _ = make_sites(3, num_sites=3, classes_held=5)
    first, *others = (site.summary() for site in sites.values())
    sums, counts = pool_profiles(others)
    held = np.flatnonzero(counts)
    without = AnchorGeometry(*pool_profiles([first, *others]), left_out=first).block()
    expected = standardise(off_diagonal(cosines(sums[held])))
    assert_allclose(off_diagonal(without[np.ix_(held, held)]), expected, atol=1e-9)
    assert np.setdiff1d(first.held, held).size > 0
    assert not without[counts == 0].any()
