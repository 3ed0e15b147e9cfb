"""Real numbers through integers and Flower's SecAgg+, and back."""

import runpy
from itertools import pairwise

import numpy as np
import pytest
from flwr.app import RecordDict
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen as flowers_masks
from numpy.testing import assert_allclose, assert_array_equal

from fedsight.algorithms.fixed_point import Layout, from_integers, to_integers
from fedsight.core.errors import RunError
from fedsight.runtime.flower_internals import secagg
from fedsight.runtime.flower_internals.messages import act_as_node


def test_digits_by_hand():
    # In eighths, 0.3 is 2 and 0.4 of another, which is 3 sixty-fourths and a little.
    integers = to_integers(np.array([0.3, -0.5]), bits=4, digits=2)
    assert integers.tolist() == [2, -4, 3, 0]
    assert from_integers(integers, 4, 2).tolist() == [19 / 64, -0.5]


def test_a_layout_restores_its_arrays_and_refuses_what_it_cannot_hold():
    model = {"weight": np.array([[1.0, -3.0]]), "batches": np.array(5)}
    layout, change = Layout.of_an_update(model), {"weight": [[1e-3, -255.0]], "batches": 1000}
    restored = layout.unflatten(from_integers(to_integers(layout.flatten(change), 30, 1), 30, 1))
    assert_allclose(restored["weight"], change["weight"], atol=3e-7)
    assert restored["batches"] == 1000
    for value in (256, -np.inf, np.nan):
        with pytest.raises(OverflowError, match="weight"):
            layout.flatten(change | {"weight": [[0, value]]})


def add(vectors, threshold, leaving=None, as_they_come=False):
    """Run the protocol, in which some parties stop answering from a stage on."""
    act_as_node(1)
    states, seen = {party: RecordDict() for party in vectors}, []

    def exchange(requests):
        present = (p for p in requests if (leaving or {}).get(p, 4) > len(seen))
        replies = {
            p: secagg.answer_stage(requests[p], p, states[p], lambda p=p: vectors[p])
            for p in present
        }
        for party, reply in replies.items():
            secagg.check_reply(requests[party], reply, len(vectors[party]))
        for earlier, later in pairwise(replies.values() if as_they_come else ()):
            secagg.move_masked_vector(earlier, later)
        seen.append(replies)
        return replies

    return secagg.secure_sum(vectors, threshold, exchange), seen


@pytest.mark.parametrize("parties", [2, 3, 4])
def test_the_sum_is_exact_to_the_ends_of_the_range_and_each_vector_looks_random(parties):
    edge = 2 ** (secagg.bits_for(parties) - 1)
    vectors = {p: np.array([edge, -edge, p, *[0] * 4000]) for p in range(1, parties + 1)}
    (total, counted), seen = add(vectors, threshold=parties)
    assert_array_equal(total, sum(vectors.values()))
    assert counted == set(vectors)
    masked = seen[2][1]["masked"]["1"].numpy()
    assert masked.dtype == np.uint32
    assert_allclose(
        np.unpackbits(masked.view(np.uint8)).reshape(-1, 32).mean(axis=0), 0.5, atol=0.04
    )


def test_a_mask_depends_on_all_of_its_seed():
    from flwr.server.workflow.secure_aggregation.secaggplus_workflow import pseudo_rand_gen

    # Flower's own generator gives these two the same mask.
    first, second = (pseudo_rand_gen(seed, 2**32, [(4,)]) for seed in (bytes(32), b"\x01" * 32))
    assert (first[0] != second[0]).all()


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


def test_masked_vectors_that_are_added_as_they_come_leave_one_to_keep():
    vectors = {party: np.arange(-500, 500) * party for party in (1, 2, 3)}
    (total, counted), seen = add(vectors, threshold=3, as_they_come=True)
    assert_array_equal(total, sum(vectors.values()))
    assert counted == set(vectors)
    assert [reply["masked"]["1"].numpy().size for reply in seen[2].values()] == [1, 1, 1000]


def test_many_parties_share_keys_only_with_some_neighbours_and_may_still_leave():
    vectors = {party: np.array([party]) for party in range(1, 25)}
    (total, counted), seen = add(vectors, threshold=22, leaving={5: 1, 9: 2})
    assert (total.item(), counted) == (300 - 5 - 9, set(vectors) - {5, 9})
    assert max(len(reply["secaggplus_configs"]["dsts"]) for reply in seen[1].values()) == 10
