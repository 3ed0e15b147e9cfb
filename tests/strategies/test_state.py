"""Checkpointing GA with `state_dict`, and resuming it with `load_state_dict`."""

import json

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg, Result

from fedsight.core.errors import InputError
from tests.strategies.federations import MESSAGE, Sites

ROUNDS = 6
TARGETS = np.array([[0, 0, 1.0], [0, 1, 0], [4, 4, 0]])
STATE = {
    "weights": {"a": 0.25, "b": 0.75},
    "gaps": {"a": 0.0, "b": 0.5},
    "local_losses": {"a": 1.0, "b": 2.0},
    "round": 2,
}


def sites(reporting="abc", **overrides):
    """Sites that go half of the way to their targets, so that the gaps change every round."""
    return Sites(
        reporting=reporting,
        trained=lambda index, _, model: {"w": (model["w"] + TARGETS[index]) / 2},
        loss=lambda index, _, model: float(np.sum((model["w"] - TARGETS[index]) ** 2)),
        **overrides,
    )


def ga(api, base="FedAvg"):
    return api.wrap(api.base(base), num_rounds=ROUNDS)


def interrupted(api, done, reporting="abc"):
    """Return the model and the state after some rounds of a run, the state by way of JSON."""
    strategy, states = ga(api), {}
    hook = "aggregate_train" if api is MESSAGE else "aggregate_fit"
    aggregate = getattr(strategy, hook)

    def aggregate_and_save(number, *replies):
        result = aggregate(number, *replies)
        states[number] = json.dumps(strategy.state_dict())
        return result

    setattr(strategy, hook, aggregate_and_save)
    run = api.run(strategy, sites(reporting), ROUNDS)
    return run.models[done], json.loads(states[done])


@pytest.mark.parametrize("reporting", ["abc", ""], ids=["reported", "asked"])
@pytest.mark.parametrize("done", [1, 4])
def test_a_resumed_run_equals_an_uninterrupted_one(api, reporting, done):
    whole = ga(api)
    expected = api.run(whole, sites(reporting), ROUNDS).model["w"]
    model, state = interrupted(api, done, reporting)
    assert state["round"] == done

    resumed = ga(api)
    resumed.load_state_dict(state)
    run = api.run(resumed, sites(reporting, initial=model), ROUNDS - done)
    assert run.model["w"].tobytes() == expected.tobytes()
    assert resumed.state_dict() == whole.state_dict()


def test_a_loop_that_goes_on_counting_resumes_too():
    class Continuing(FedAvg):
        def start(self, grid, arrays, num_rounds, evaluate_fn):
            for number in range(4, num_rounds + 1):
                messages = self.configure_train(number, arrays, ConfigRecord(), grid)
                arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            return Result(arrays)

    model, state = interrupted(MESSAGE, 3)
    resumed = ga(MESSAGE, Continuing)
    resumed.load_state_dict(state)
    MESSAGE.run(resumed, sites(initial=model), ROUNDS)
    assert resumed.state_dict() == interrupted(MESSAGE, ROUNDS)[1]


def test_a_loaded_state_serves_only_the_next_start():
    strategy = ga(MESSAGE)
    strategy.load_state_dict(interrupted(MESSAGE, 3)[1])
    MESSAGE.run(strategy, sites(), 3)
    MESSAGE.run(strategy, sites(), ROUNDS)
    assert strategy.state_dict() == interrupted(MESSAGE, ROUNDS)[1]


def test_a_run_with_no_rounds_left_keeps_its_state():
    strategy = ga(MESSAGE)
    strategy.load_state_dict(STATE)
    MESSAGE.run(strategy, sites(), 0)
    assert strategy.state_dict() == STATE


def test_the_state_is_copied_in_and_out(api):
    strategy, state = ga(api), json.loads(json.dumps(STATE))
    strategy.load_state_dict(state)
    state["weights"].clear()
    strategy.state_dict()["gaps"].clear()
    assert (strategy.weights, strategy.gaps) == (STATE["weights"], STATE["gaps"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"ga": STATE}, "with the keys weights, gaps, local_losses, round"),
        (json.dumps(STATE), "must be a dictionary"),
        (STATE | {"weights": [0.25, 0.75]}, '"weights" in GA.s state has the wrong type'),
        (STATE | {"weights": {"a": 10, "b": 30}}, "no run can have made"),
        (STATE | {"local_losses": {"c": 1.0}}, "no run can have made"),
        (STATE | {"local_losses": {"a": np.nan}}, "no run can have made"),
    ],
)
def test_anything_but_a_state_is_refused(state, message):
    with pytest.raises(InputError, match=message):
        ga(MESSAGE).load_state_dict(state)
