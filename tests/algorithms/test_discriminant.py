"""The closed form against hand-computed values, and on made-up sites whose truth is known."""

from operator import or_

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedsight.algorithms import discriminant
from fedsight.algorithms.discriminant import (
    SiteSums,
    as_head,
    logits,
    pool,
    shapes_of_terms,
    totals_of,
)
from fedsight.algorithms.ga import GaState, Losses, reliability
from fedsight.algorithms.linalg import unpack_symmetric
from fedsight.algorithms.moments import IMAGES_PER_DIRECTION, Gaussians
from fedsight.evaluation.review import familiar_distance, sum_distances

MEANS = 4 * np.eye(3, 8)


def site(generator, counts, offset=0.0):
    labels = np.repeat(np.arange(len(counts)), counts)
    return MEANS[labels] + offset + generator.normal(size=(len(labels), 8)), labels


def sums_of(points, labels, classes=3):
    return SiteSums.of(points, labels, classes, points[:0])


def test_a_sites_sums_by_hand():
    points = np.array([[0.0, 0], [2, 0], [5, 1], [5, 3]])
    sums = SiteSums.of(points, np.array([0, 0, 2, 2]), 3, changes=np.array([[2.0, 2], [0, 0]]))
    assert sums.counts.tolist() == [2, 0, 2]
    assert sums.sums.tolist() == [[2, 0], [0, 0], [10, 4]]
    # Within the classes each axis has variance 1/2. The views add half of their mean square, 2.
    # Four images are too few for any direction, so only that mean variance leaves the site.
    assert unpack_symmetric(sums.covariance, 2).tolist() == [[1.5, 0], [0, 1.5]]
    labels, changes = np.tile([0, 0, 2, 2], 10), np.array([[2.0, 2], [0, 0]])
    sums = SiteSums.of(np.tile(points, (10, 1)), labels, 3, changes)
    assert unpack_symmetric(sums.covariance, 2) == pytest.approx(np.array([[1.5, 1], [1, 1.5]]))


def test_a_covariance_has_few_directions_though_the_views_add_many():
    generator = np.random.default_rng(0)
    points, changes = generator.normal(size=(2, 60, 100))
    covariance = SiteSums.of(points, np.arange(60) % 2, 2, changes).covariance
    values = np.linalg.eigvalsh(unpack_symmetric(covariance, 100))
    assert np.sum(values > 1.001 * values[0]) == 60 // IMAGES_PER_DIRECTION


def test_the_sites_spread_has_two_directions_each_however_many_classes_they_have():
    generator = np.random.default_rng(0)
    sites = [sums_of(generator.normal(size=(12, 40)), np.arange(12) % 6, 6) for _ in range(3)]
    values = np.linalg.eigvalsh(pool(sites, [1, 1, 1]).covariance)
    assert np.sum(values > 1.001 * values[0]) <= 6


def test_two_sites_that_differ_by_an_offset_by_hand():
    points, labels = np.array([[-1.0], [1], [9], [11]]), np.array([0, 0, 1, 1])
    classes = pool([sums_of(points - 2, labels, 2), sums_of(points + 2, labels, 2)], [1, 1])
    assert classes.means == pytest.approx(np.array([[0], [10]]))
    # 1 within the classes, and 4 between the sites, times (K + 1)/(K − 1).
    assert classes.covariance == pytest.approx(np.array([[13]]))
    head = as_head(classes)
    assert head["head.weight"] == pytest.approx(np.array([[-5], [5]]) / 13)
    assert head["head.bias"] == pytest.approx(np.array([25, -25]) / 13)


def test_a_weight_moves_the_means_towards_its_site():
    points, labels = np.array([[-1.0], [1], [9], [11]]), np.array([0, 0, 1, 1])
    classes = pool([sums_of(points - 2, labels, 2), sums_of(points + 2, labels, 2)], [1, 3])
    assert classes.means == pytest.approx(np.array([[1], [11]]))


def test_one_site_gets_scikit_learns_shrunk_discriminant():
    points, labels = site(np.random.default_rng(0), [70, 70, 70])
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=0.5).fit(points, labels)
    ours = softmax_free(logits(as_head(pool([sums_of(points, labels)], [1])), points))
    assert ours == pytest.approx(softmax_free(theirs.decision_function(points)), abs=1e-3)


def softmax_free(scores):
    return scores - scores.mean(axis=1, keepdims=True)


def test_a_class_that_is_common_at_one_site_is_not_learnt_as_its_look():
    generator, look = np.random.default_rng(0), 10 * np.eye(8)[7]
    sites = [site(generator, [900, 50, 50], look), site(generator, [50, 900, 50], -look)]
    means = pool([sums_of(*own) for own in sites], [1, 1]).means
    assert np.abs(means - MEANS).max() < 0.5
    # The plain means of the pooled images would be some 9 off, along the look.
    points, labels = map(np.concatenate, zip(*sites, strict=True))
    assert points[labels == 0].mean(axis=0)[7] > 8


@given(st.integers(0, 2**32 - 1))
def test_neither_the_order_of_sites_nor_the_scale_of_weights_or_features_matters(seed):
    generator = np.random.default_rng(seed)
    counts = generator.integers(0, 6, (4, 3)) + np.eye(4, 3, dtype=int) + [0, 0, 1]
    sites = [site(generator, own, generator.normal(size=8)) for own in counts]
    weights, probe = generator.uniform(0.1, 1, 4), generator.normal(size=(5, 8))
    first = as_head(pool([sums_of(*own) for own in sites], weights))
    second = as_head(pool([sums_of(3 * x, y) for x, y in sites[::-1]], 7 * weights[::-1]))
    assert logits(second, 3 * probe) == pytest.approx(logits(first, probe), abs=1e-3)


def test_sites_without_a_shared_class_and_a_class_that_nobody_has():
    generator = np.random.default_rng(0)
    sites = [site(generator, [50, 0, 0]), site(generator, [0, 50, 0])]
    classes = pool([sums_of(*own) for own in sites], [1, 1])
    assert classes.held.tolist() == [True, True, False]
    assert np.abs(classes.means[:2] - MEANS[:2]).max() < 0.6
    scores = logits(as_head(classes), 1000 * generator.normal(size=(100, 8)))
    assert np.isfinite(scores).all()
    assert 2 not in scores.argmax(axis=1)


def test_a_site_without_weight_has_no_say():
    generator = np.random.default_rng(0)
    sites = [sums_of(*site(generator, [9, 9, 9], offset)) for offset in (0, 1, 50)]
    with_it, without = pool(sites, [1, 1, 0]), pool(sites[:2], [1, 1])
    assert with_it.means == pytest.approx(without.means)
    assert with_it.covariance == pytest.approx(without.covariance)


def uneven_sites(seed, number):
    """The first site alone has class 2, and the others may lack one more."""
    generator = np.random.default_rng(seed)
    counts = generator.integers(0, 6, (number, 3)) * [1, 1, 0] + [1, 0, 0]
    counts[0, 2] = 4
    sites = [sums_of(*site(generator, own, generator.normal(size=8))) for own in counts]
    return sites, generator.uniform(0.1, 1, number).tolist()


@given(st.integers(0, 2**32 - 1), st.integers(2, 5))
def test_a_site_that_takes_itself_out_of_the_totals_gets_the_means_of_the_others(seed, number):
    sites, weights = uneven_sites(seed, number)
    totals, shares = totals_of(sites, weights), np.divide(weights, sum(weights))
    for out in range(number):
        expected = pool(sites[:out] + sites[out + 1 :], weights[:out] + weights[out + 1 :])
        concentration = discriminant.concentration_of(shares)
        found = discriminant.without(totals, sites[out], shares[out], concentration)
        assert found.held.tolist() == expected.held.tolist()
        assert found.means == pytest.approx(expected.means, abs=1e-8)


def test_a_site_that_takes_itself_out_leaves_no_trace_of_its_look_in_the_covariance():
    generator, look = np.random.default_rng(0), 30 * np.eye(8)[7]
    sites = [sums_of(*site(generator, [40, 9, 20], shift)) for shift in (look, 0, 1)]
    found = discriminant.without(totals_of(sites, [1, 1, 1]), sites[0], 1 / 3, 1 / 3)
    # With two sites, a concentration of 1/3 widens their spread as the three sites' did.
    means, _ = discriminant.solve_for_means(totals_of(sites[1:], [1, 1]))
    expected = discriminant.terms_of_covariance(sites[1:], np.array([0.5, 0.5]), means, 1 / 3)
    assert pool(sites, [1, 1, 1]).covariance[7, 7] > 300
    assert found.covariance == pytest.approx(unpack_symmetric(expected["covariance"], 8), abs=0.1)


@given(st.integers(0, 2**32 - 1))
def test_the_totals_are_weighted_means_of_what_each_site_finds_alone(seed):
    sites, _ = uneven_sites(seed, 2)
    totals, alone = totals_of(sites, [1, 3]), np.ones(1)
    means, _ = discriminant.solve_for_means(totals)
    first, second = (
        discriminant.terms_of_means([own], alone)
        | discriminant.terms_of_covariance([own], alone, means, 0.5)
        for own in sites
    )
    assert {name: term.shape for name, term in totals.items()} == or_(*shapes_of_terms(3, 8))
    for name, total in totals.items():
        assert total == pytest.approx((first[name] + 3 * second[name]) / 4, abs=1e-6), name


def test_a_covariance_that_is_not_positive_still_gives_a_discriminant():
    classes = Gaussians(np.eye(2), np.diag([7.0, -5]), np.ones(2, bool))  # Shrunk, 4 and −2.
    assert classes.discriminant()[:2] == pytest.approx(np.diag([1 / 4, -1 / 2]))


def test_distances_are_to_the_nearest_known_class_under_the_shrunk_covariance():
    means, held = np.array([[0.0, 0], [10, 0], [3, 0]]), np.array([True, True, False])
    classes = Gaussians(means, np.diag([7.0, 1]), held)  # Shrunk, that is 5.5 and 2.5.
    found = discriminant.distances(classes, np.array([[3.0, 0], [10, 5]]))
    assert found == pytest.approx([3 / np.sqrt(5.5), 5 / np.sqrt(2.5)])


def test_the_familiar_distance_pools_the_sites_and_goes_a_quarter_of_the_way_to_a_blank_page():
    parts = [np.exp([0.0]), np.exp([2.0]), np.empty(0)]
    usual = np.exp(1 + 1.644854)
    assert familiar_distance(sum_distances(d, 1) for d in parts) == pytest.approx(usual)
    assert familiar_distance(sum_distances(d, usual + 8) for d in parts) == pytest.approx(usual + 2)
    assert familiar_distance([sum_distances(parts[0], 5)]) is None


@pytest.mark.parametrize(("error", "share"), [(0, 1), (0.1, 0.75), (0.2, 0), (5, 0)])
def test_damping_shortens_the_step_by_the_share_of_noise(error, share):
    gaps = {"a": 0.0, "b": 0.2, "c": 0.4}
    assert reliability(np.array([*gaps.values()]), np.full(3, error)) == pytest.approx(share)
    state = GaState(dict.fromkeys(gaps, 1 / 3), local_losses=dict.fromkeys(gaps, 0.0))
    state.adjust_weights(state.measure_gaps(Losses(gaps, gaps, dict.fromkeys(gaps, error))), 0.1)
    assert state.weights["c"] == pytest.approx(1 / 3 + 0.1 * share)


def test_a_sites_altered_views_count_as_a_site_of_half_its_weight():
    generator, labels = np.random.default_rng(0), np.arange(90) % 3
    sets = generator.normal(size=(2, 2, 90, 4)) + generator.normal(size=(2, 2, 1, 4))
    sets += 3 * np.eye(4)[labels]
    joined = [SiteSums.with_views(points, views, labels, 3) for points, views in sets]
    apart = [SiteSums.of(points, labels, 3, points[:0]) for points in sets.reshape(4, 90, 4)]
    found = discriminant.pool(joined, [3, 1])
    assert_allclose(found.means, discriminant.pool(apart, [3, 3, 1, 1]).means, atol=1e-5)

    totals = discriminant.totals_of(joined, [1, 1])
    other = discriminant.without(totals, joined[0], 0.5, 0.5)
    assert_allclose(other.means, discriminant.pool(joined[1:], [1]).means, atol=1e-5)


def test_the_covariance_of_tuned_features_gains_three_times_its_mean_variance():
    points = np.tile([[2.0, 0], [-2, 0]], (20, 1))
    sums = SiteSums.with_views(points, points, np.zeros(40, int), 1)
    assert sums.covariance.tolist() == [4 + 6, 0, 6]
