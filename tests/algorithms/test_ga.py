import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.algorithms.ga import GaState, Losses, adjust, confine

THIRDS = np.full(3, 1 / 3)


def one_round(state, before, after, step):
    state.add_sites(after)
    state.adjust_weights(state.measure_gaps(Losses(before, after)), step)


def test_worked_example_with_decay():
    adjusted = adjust(THIRDS, np.array([0.30, 0.10, 0.05]), step=(1 - 1 / 40) * 0.05)
    assert_allclose(adjusted, [0.382083, 0.317083, 0.300833], atol=1e-6)


def test_worked_example_with_clipping():
    adjusted = adjust(np.array([0.02, 0.49, 0.49]), np.array([0, 0.3, 0.3]), step=0.05)
    assert_allclose(adjusted, [0, 0.5, 0.5])


def test_the_maximum_is_signed():
    # The excesses are -0.2, 0.1 and 0.1. Dividing by the largest magnitude would move half as far.
    adjusted = adjust(THIRDS, np.array([0, 0.3, 0.3]), step=0.05)
    assert_allclose(adjusted - THIRDS, [-0.1, 0.05, 0.05])


@pytest.mark.parametrize("gaps", [[0, 0, 0], [0.1 + 0.2, 0.3, 0.3]])
def test_gaps_that_are_equal_up_to_rounding_leave_the_weights_alone(gaps):
    assert adjust(THIRDS, np.array(gaps), step=0.05).tolist() == THIRDS.tolist()


def test_rounding_depends_on_the_size_of_the_losses():
    large, small = GaState(), GaState()
    for state, loss, difference in ((large, 1000.0, 1e-4), (small, 1e-7, 1e-8)):
        one_round(state, {"a": loss, "b": loss}, {"a": loss, "b": loss}, step=0.1)
        one_round(state, {"a": loss + difference, "b": loss}, {"a": loss, "b": loss}, step=0.1)
    assert large.weights == {"a": 0.5, "b": 0.5}
    assert small.weights == pytest.approx({"a": 0.6, "b": 0.4})


@given(st.integers(0, 10**6), st.integers(2, 30), st.floats(0.001, 0.99))
def test_weights_stay_a_distribution_and_ignore_the_gaps_scale_and_offset(seed, count, step):
    generator = np.random.default_rng(seed)
    weights, gaps = generator.dirichlet(np.ones(count)), generator.normal(size=count)
    adjusted = adjust(weights, gaps, step)
    assert adjusted.min() >= 0
    assert adjusted.sum() == pytest.approx(1)
    assert adjusted[gaps.argmin()] < weights[gaps.argmin()]
    assert_allclose(adjust(weights, 7 * gaps + 3, step), adjusted, atol=1e-9)


def started():
    state = GaState()
    one_round(state, dict.fromkeys("abc", 2.0), dict.fromkeys("abc", 1.0), step=0.1)
    return state


def test_the_first_round_has_no_gaps_and_equal_weights():
    assert started().gaps == dict.fromkeys("abc", 0)
    assert started().weights == dict.fromkeys("abc", 1 / 3)


def test_an_absent_site_keeps_its_weight():
    state = started()
    one_round(state, {"a": 1.5, "b": 1.1}, {"a": 1, "b": 1}, step=0.1)
    assert state.weights == pytest.approx({"a": 1 / 3 + 0.1, "b": 1 / 3 - 0.1, "c": 1 / 3})


def test_a_new_site_starts_at_the_mean_weight():
    state = started()
    one_round(state, {"a": 1.5, "b": 1.1, "d": 9}, {"a": 1, "b": 1, "d": 1}, step=0.1)
    assert state.weights == pytest.approx({"a": 0.35, "b": 0.15, "c": 0.25, "d": 0.25})


@given(st.integers(0, 10**6), st.integers(2, 30), st.floats(0, 0.99), st.floats(1.01, 5))
def test_confined_weights_keep_their_total_and_their_order(seed, count, low, high):
    weights = np.sort(np.random.default_rng(seed).dirichlet(np.full(count, 0.5)))
    confined = confine(weights, low / count, high / count)
    assert low / count <= confined.min() <= confined.max() <= high / count
    assert confined.sum() == pytest.approx(1)
    assert np.all(np.diff(confined) >= 0)


def test_a_newcomer_pushes_no_site_below_the_floor():
    state = GaState(weights={"a": 0.9, "b": 0.1})
    state.add_sites("c", bounds=(0.1, 1))
    assert state.weights == pytest.approx({"a": 0.6 - 1 / 60, "b": 0.1, "c": 1 / 3 - 1 / 60})


def test_the_state_goes_through_json_and_on_as_before():
    state = started()
    restored = GaState(**json.loads(json.dumps(dataclasses.asdict(state))))
    for each in (state, restored):
        one_round(each, {"a": 1.5, "b": 1.1}, {"a": 1, "b": 1}, step=0.1)
    assert restored == state != started()


def test_huge_gaps_whose_mean_rounds_to_the_largest_leave_the_weights_alone():
    gaps = np.array([2.0**100, 2.0**100, 2.0**100, np.nextafter(2.0**100, 0)])
    assert adjust(np.full(4, 0.25), gaps, step=0.05).tolist() == [0.25] * 4
