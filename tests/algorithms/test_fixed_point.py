"""Real numbers through integers and Flower's SecAgg+, and back."""

import runpy
import tracemalloc
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from flwr.app import RecordDict
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen as flowers_masks
from numpy.testing import assert_allclose, assert_array_equal

from fedsight.algorithms.fixed_point import Layout, to_integers
from fedsight.core.errors import RunError
from fedsight.runtime.flower_internals import secagg
from fedsight.runtime.flower_internals.messages import act_as_node


def test_digits_by_hand():
    # In eighths, 0.3 is 2 and 0.4 of another, which is 3 sixty-fourths and a little.
    integers = to_integers({"x": np.array([0.3, -0.5])}, weight=1, bits=4, digits=2)
    assert integers.tolist() == [2, -4, 3, 0]
    ((_, values),) = Layout({"x": (2,)}, {"x": 1}, digits=2).from_integers(integers, 1, 4)
    assert values.tolist() == [19 / 64, -0.5]


def test_a_layout_restores_its_arrays_and_refuses_what_it_cannot_hold():
    model = {"weight": np.array([[1.0, -3.0]]), "batches": np.array(5)}
    layout, change = Layout.of_an_update(model), {"weight": [[1e-3, -255.0]], "batches": 1000}
    integers = to_integers(dict(layout.fractions(change.items())), 1, 30, 1)
    restored = dict(layout.from_integers(integers, 1, 30))
    assert_allclose(restored["weight"], change["weight"], atol=3e-7)
    assert restored["batches"] == 1000
    for value in (256, -np.inf, np.nan):
        with pytest.raises(OverflowError, match="weight"):
            next(layout.fractions([("weight", [[0, value]])]))


def add(vectors, threshold, leaving=None, keeps_replies=True):
    """Run the protocol, in which some parties stop answering from a stage on."""
    act_as_node(1)
    states, seen, length = {party: RecordDict() for party in vectors}, [], len(vectors[1])

    def exchange(requests, take):
        replies, stage = {}, len(seen)
        seen.append({})
        for p in (p for p in requests if (leaving or {}).get(p, 4) > stage):
            integers = partial(np.array, vectors[p], np.int32)
            replies[p] = secagg.answer_stage(requests[p], p, states[p], integers)
            secagg.check_reply(requests[p], replies[p], length)
            seen[stage][p] = deepcopy(replies[p]) if keeps_replies else None
            take(replies[p])
        return replies

    return secagg.secure_sum(vectors, threshold, length, exchange), seen


@pytest.mark.parametrize("parties", [2, 3, 4])
def test_the_sum_is_exact_to_the_ends_of_the_range_and_each_vector_looks_random(parties):
    edge = 2 ** (secagg.bits_for(parties) - 1)
    vectors = {p: np.array([edge, -edge, p, *[0] * 70_000]) for p in range(1, parties + 1)}
    (total, counted), seen = add(vectors, threshold=parties)
    assert_array_equal(total, sum(vectors.values()))
    assert counted == set(vectors)
    masked = seen[2][1]["masked"]["masked"].numpy()
    assert masked.dtype == np.uint32
    assert len(np.unique(masked)) > 69_900  # No stretch of the mask is left out or repeated.
    assert_allclose(
        np.unpackbits(masked.view(np.uint8)).reshape(-1, 32).mean(axis=0), 0.5, atol=0.04
    )


def test_a_mask_depends_on_all_of_its_seed():
    def mask(seed):
        with secagg._masking(vector := secagg._Vector(np.zeros(4, np.uint32))):
            np.ones(1) + secagg._mod.pseudo_rand_gen(seed, 2**32, [(1,)])[0]
        return vector.words

    # Flower's own generator gives these two the same mask.
    assert (mask(bytes(32)) != mask(b"\x01" * 32)).all()


@pytest.mark.parametrize("side", [secagg._mod, secagg.secaggplus_workflow], ids=["site", "server"])
def test_a_flower_that_would_use_its_own_masks_is_refused(side, monkeypatch):
    monkeypatch.setattr(side, "pseudo_rand_gen", flowers_masks)
    with pytest.raises(RunError, match="does not use fedsight's masks"):
        add({1: np.array([1]), 2: np.array([2])}, threshold=2)
    monkeypatch.delattr(side, "pseudo_rand_gen")
    for other in {secagg._mod, secagg.secaggplus_workflow} - {side}:
        monkeypatch.setattr(other, "pseudo_rand_gen", other.pseudo_rand_gen)  # To restore it.
    with pytest.raises(RunError, match="does not use fedsight's masks"):
        runpy.run_path(secagg.__file__)


@pytest.mark.parametrize("stage", range(4))
def test_a_party_may_leave_at_any_stage_down_to_the_threshold(stage):
    vectors = {party: np.array([10**party]) for party in (1, 2, 3)}
    (total, counted), _ = add(vectors, threshold=2, leaving={2: stage})
    assert (total.item(), counted) == ((1110, {1, 2, 3}) if stage == 3 else (1010, {1, 3}))
    assert add(vectors, threshold=3, leaving={2: stage})[0] is None


def test_a_party_and_the_server_together_hold_three_vectors_at_most():
    vectors = dict.fromkeys(range(1, 6), np.ones(8_000_000, np.int32))
    tracemalloc.start()
    try:
        (total, _), _ = add(vectors, threshold=5, keeps_replies=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (total == 5).all()
    assert peak < 3.1 * total.nbytes


def test_many_parties_share_keys_only_with_some_neighbours_and_may_still_leave():
    vectors = {party: np.array([party]) for party in range(1, 25)}
    (total, counted), seen = add(vectors, threshold=22, leaving={5: 1, 9: 2})
    assert (total.item(), counted) == (300 - 5 - 9, set(vectors) - {5, 9})
    assert max(len(reply["secaggplus_configs"]["dsts"]) for reply in seen[1].values()) == 10


def test_many_parties_can_all_be_required():
    vectors = {party: np.array([party]) for party in range(1, 22)}
    (total, _), _ = add(vectors, threshold=21)
    assert total.item() == 231
    assert add(vectors, threshold=21, leaving={5: 0})[0] is None
