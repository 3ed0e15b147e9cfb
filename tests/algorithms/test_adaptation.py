"""Fitting the shared head to a site, on made-up sites whose truth is known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsight.algorithms.adaptation import (
    Correction,
    Typical,
    find_shift,
    fit_to_clusters,
    fit_to_labels,
    keeps_match,
)
from fedsight.algorithms.discriminant import as_head, fit_alone, logits, typical_of
from fedsight.algorithms.moments import Gaussians

WIDTH = 16
MEANS = 4 * np.eye(3, WIDTH) + 3
ALL = np.ones(3, bool)
HEAD = as_head(Gaussians(MEANS, np.eye(WIDTH), ALL))
TYPICAL = typical_of(HEAD, MEANS, ALL)
# Another camera: it moves the features far, and partly along the classes.
LOOK = np.r_[3.0, 0, -3, 4, -4, 4, -4, np.zeros(WIDTH - 7)]


def site(generator, counts, offset=0.0, means=MEANS):
    labels = np.repeat(np.arange(len(counts)), counts)
    return means[labels] + offset + generator.normal(size=(len(labels), WIDTH)), labels


def accuracy(head, points, labels):
    return np.mean(logits(head, points).argmax(axis=1) == labels)


def own_head(head, points, labels):
    return fit_to_labels(logits(head, points), points, labels).applied_to(head)


def test_a_correction_by_hand():
    correction = Correction(2 * np.eye(2), np.array([[1.0, -1]]), np.array([0.0, 5]))
    assert correction(np.array([[3.0, -np.inf]]), np.array([[10.0]])).tolist() == [[16, -5]]
    head = correction.applied_to({"head.weight": np.array([[1.0], [2]]), "head.bias": np.ones(2)})
    assert (head["head.weight"].tolist(), head["head.bias"].tolist()) == ([[3], [3]], [2, 7])


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 9]))
def test_the_scale_of_neither_logits_nor_features_matters(seed, count):
    points, labels = site(np.random.default_rng(seed), [count] * 3, LOOK)
    scores = logits(HEAD, points)
    first = fit_to_labels(scores, points, labels)(scores, points)
    second = fit_to_labels(7 * scores + 1, 3 * points, labels)(7 * scores + 1, 3 * points)
    assert second == pytest.approx(first, abs=0.02)


def test_a_small_site_gains_by_joining_and_a_large_one_loses_nothing():
    generator, means, offset = np.random.default_rng(1), MEANS / 2, np.linspace(-1, 1, WIDTH)
    shared = as_head(Gaussians(means, np.eye(WIDTH), ALL))
    test = site(generator, [2000] * 3, offset, means)

    def gain(count):
        train = site(generator, [count] * 3, offset, means)
        alone = as_head(fit_alone(*train, 3))
        return accuracy(own_head(shared, *train), *test) - accuracy(alone, *test)

    assert np.mean([gain(2) for _ in range(10)]) > 0.08
    assert abs(gain(500)) < 0.005


def test_a_site_keeps_the_class_that_it_lacks_and_learns_the_one_that_only_it_has():
    generator = np.random.default_rng(0)
    test = site(generator, [200] * 3)
    assert accuracy(own_head(HEAD, *site(generator, [20, 20, 0])), *test) > 0.9

    lacking = as_head(Gaussians(MEANS, np.eye(WIDTH), np.array([True, True, False])))
    assert accuracy(own_head(lacking, *site(generator, [20, 20, 20])), *test) > 0.95
    without = own_head(lacking, *site(generator, [20, 20, 0]))
    assert 2 not in logits(without, test[0]).argmax(axis=1)


def test_a_rare_class_counts_as_much_as_a_common_one():
    generator, means = np.random.default_rng(0), MEANS / 3
    shared = as_head(Gaussians(means, np.eye(WIDTH), ALL))
    own = own_head(shared, *site(generator, [2000, 100, 100], means=means))
    answers = logits(own, site(generator, [1000] * 3, means=means)[0]).argmax(axis=1)
    assert np.bincount(answers).max() < 1200


def test_a_shift_and_the_class_shares_are_found_despite_an_uneven_mix():
    points, labels = site(np.random.default_rng(0), [100, 600, 200], LOOK)
    shift = find_shift(logits(HEAD, points), points, TYPICAL)
    assert shift.offset == pytest.approx(HEAD["head.weight"] @ LOOK, abs=0.5)
    assert shift.shares == pytest.approx(np.array([1, 6, 2]) / 9, abs=0.02)
    adapted = shift.correction(WIDTH).applied_to(HEAD)
    assert accuracy(HEAD, points, labels) < 0.9 < 0.98 < accuracy(adapted, points, labels)


def test_a_site_that_gets_mostly_one_answer_is_left_alone():
    points, _ = site(np.random.default_rng(0), [600, 200, 100], LOOK)
    assert np.mean(logits(HEAD, points).argmax(axis=1) == 0) > 2 / 3
    assert find_shift(logits(HEAD, points), points, TYPICAL) is None


@pytest.mark.parametrize("counts", [[70, 70, 70], [180, 10, 10], [0, 200, 0]])
@pytest.mark.parametrize("apart", [1, 1 / 4], ids=["clear classes", "overlapping classes"])
def test_no_class_shares_pass_for_a_shift(counts, apart):
    means = 3 + apart * (MEANS - 3)
    head = as_head(Gaussians(means, np.eye(WIDTH), ALL))
    points, _ = site(np.random.default_rng(0), counts, means=means)
    assert find_shift(logits(head, points), points, typical_of(head, means, ALL)) is None


def test_a_look_that_moves_no_logit_few_images_and_a_single_class_change_nothing():
    generator = np.random.default_rng(0)
    for counts, look in (
        ([70] * 3, np.r_[0, 0, 0, LOOK[3:]]),
        ([9] * 3, LOOK),
        ([200, 0, 0], LOOK),
    ):
        points, _ = site(generator, counts, look)
        assert find_shift(logits(HEAD, points), points, TYPICAL) is None


# A look that moves no logit, and a site whose second class has moved towards the first, and aside.
FAR = np.r_[0, 0, 0, LOOK[3:]]
MOVED = MEANS + np.outer([0, 1, 0], 0.4 * (MEANS[0] - MEANS[1]) + 4 * np.eye(WIDTH)[9])


def follow_clusters(points, head=HEAD, typical=TYPICAL):
    scores = logits(head, points)
    return fit_to_clusters(scores, points, typical, find_shift(scores, points, typical))


def test_answers_follow_a_class_that_has_moved_by_itself_which_no_shift_can_do():
    generator = np.random.default_rng(0)
    (points, _), test = (site(generator, [n, 2 * n, n], FAR, MOVED) for n in (50, 500))
    correction, shares = follow_clusters(points)
    adapted = correction.applied_to(HEAD)
    assert accuracy(HEAD, *test) < 0.88 < 0.97 < accuracy(adapted, *test)
    assert shares == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    before, after = (logits(head, points) for head in (HEAD, adapted))
    after -= after.mean(axis=1, keepdims=True)
    assert after.var(axis=0).sum() == pytest.approx(before.var(axis=0).sum(), rel=1e-4)


def test_clusters_are_followed_after_the_shift_and_give_no_class_that_nobody_had():
    points, labels = site(np.random.default_rng(0), [150, 200, 350], (FAR + LOOK) / 2, MOVED)
    assert find_shift(logits(HEAD, points), points, TYPICAL)
    assert accuracy(follow_clusters(points).correction.applied_to(HEAD), points, labels) > 0.98

    held = np.array([True, True, False])
    points, _ = site(np.random.default_rng(0), [200, 300, 0], FAR, MOVED)
    lacking = as_head(Gaussians(MEANS, np.eye(WIDTH), held))
    correction, shares = follow_clusters(points, lacking, typical_of(lacking, MEANS, held))
    assert shares[2] == 0
    assert set(logits(correction.applied_to(lacking), points)[:, 2]) == {-100}


@pytest.mark.parametrize(("counts", "look"), [([70] * 3, 0), ([9] * 3, FAR), ([180, 10, 10], FAR)])
def test_clusters_are_not_followed_at_a_usual_a_small_or_a_one_sided_site(counts, look):
    assert follow_clusters(site(np.random.default_rng(0), counts, look, MOVED)[0]) is None


@pytest.mark.parametrize("counts", [[70] * 3, [120, 60, 3], [100, 100, 0]])
def test_a_head_that_is_right_is_not_bent_to_the_clusters(counts):
    assert follow_clusters(site(np.random.default_rng(0), counts, FAR)[0]) is None


def test_clusters_are_not_followed_where_the_features_vary_mostly_in_another_way():
    points, _ = site(np.random.default_rng(0), [70] * 3, 5 * FAR, MOVED)
    assert follow_clusters(points) is not None
    points[::2, -1] += 12  # Such as two scanners.
    assert follow_clusters(points) is None


def is_kept(matched, usual, colours):
    typical = replace(TYPICAL, colours=np.ones((2, 3)))
    return keeps_match(matched, usual, np.full((2, 3), colours), partial(logits, HEAD), typical)


def test_a_match_must_bring_features_nearer_unless_the_colours_are_far_off():
    points, _ = site(np.random.default_rng(0), [50] * 3)
    for colours, is_far in ((1.2, False), (2.0, True)):
        assert is_kept(points, points + LOOK, colours)
        assert not is_kept(points + LOOK, points, colours)
        assert is_kept(points + 0.098 * LOOK, points + 0.1 * LOOK, colours) == is_far


def test_a_match_that_moves_one_common_class_to_the_middle_of_them_all_is_dropped():
    points, _ = site(np.random.default_rng(0), [95, 3, 2])
    matched = points - MEANS[0] + MEANS.mean(axis=0)
    assert TYPICAL.distances(matched).mean() < 0.9 * TYPICAL.distances(points).mean()
    assert not is_kept(matched, points, 2.0)


def test_a_match_may_spread_one_common_answer_but_not_turn_it_into_another():
    generator = np.random.default_rng(0)
    (first, _), (second, _), (mixed, _) = (
        site(generator, counts) for counts in ([95, 3, 2], [3, 95, 2], [40, 30, 30])
    )
    for colours in (1.2, 2.0):
        assert not is_kept(second, first, colours)
        assert not is_kept(second, first + LOOK, colours)
        assert is_kept(mixed, first + LOOK, colours)


def test_the_stored_direction_is_coarse_but_gives_the_cosine_with_the_exact_mean():
    generator = np.random.default_rng(0)
    points = generator.normal(size=400) + generator.normal(size=(400, 400))
    mean = points.mean(axis=0)
    typical, other = (Typical.of(np.eye(2), rows.mean(axis=0)) for rows in (points, points[1:]))
    assert len(np.unique(typical.direction)) < 9
    assert np.mean(np.sign(typical.direction) != np.sign(other.direction)) < 0.01
    assert mean @ typical.direction == pytest.approx(np.linalg.norm(mean))
    assert typical.distances(points).max() < typical.distances(-points).min()

    tensors = typical.tensors() | {"head.bias": np.ones(2)}
    assert np.array_equal(Typical.take_from(tensors).direction, typical.direction)
    assert (list(tensors), Typical.take_from(tensors)) == (["head.bias"], None)
