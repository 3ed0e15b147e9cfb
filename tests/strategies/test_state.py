"""Stopping GA, checkpointing it with `state_dict`, and resuming it with `load_state_dict`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp import exception
from flwr.serverapp.strategy import FedAvg, Result

from fedsight.core.errors import InputError
from tests.strategies.federations import MESSAGE, Sites, quadratic

ROUNDS = 6
STATE = {
    "weights": {"a": 0.25, "b": 0.75},
    "gaps": {"a": 0.0, "b": 0.5},
    "local_losses": {"a": 1.0, "b": 2.0},
    "round": 2,
}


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
    run = api.run(strategy, quadratic(reporting), ROUNDS)
    return run.models[done], json.loads(states[done])


@pytest.mark.parametrize("reporting", ["abc", ""], ids=["reported", "asked"])
@pytest.mark.parametrize("done", [1, 4])
def test_a_resumed_run_equals_an_uninterrupted_one(api, reporting, done):
    whole = ga(api)
    expected = api.run(whole, quadratic(reporting), ROUNDS).model["w"]
    model, state = interrupted(api, done, reporting)
    assert state["round"] == done

    resumed = ga(api)
    resumed.load_state_dict(state)
    run = api.run(resumed, quadratic(reporting, initial=model), ROUNDS - done)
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
    MESSAGE.run(resumed, quadratic(initial=model), ROUNDS)
    assert resumed.state_dict() == interrupted(MESSAGE, ROUNDS)[1]


def test_a_loaded_state_serves_only_the_next_start():
    strategy = ga(MESSAGE)
    strategy.load_state_dict(interrupted(MESSAGE, 3)[1])
    MESSAGE.run(strategy, quadratic(), 3)
    MESSAGE.run(strategy, quadratic(), ROUNDS)
    assert strategy.state_dict() == interrupted(MESSAGE, ROUNDS)[1]


def test_a_run_with_no_rounds_left_keeps_its_state():
    strategy = ga(MESSAGE)
    strategy.load_state_dict(STATE)
    MESSAGE.run(strategy, quadratic(), 0)
    assert strategy.state_dict() == STATE


def test_the_state_is_copied_in_and_out(api):
    strategy, state = ga(api), json.loads(json.dumps(STATE))
    strategy.load_state_dict(state)
    state["weights"].clear()
    strategy.state_dict()["gaps"].clear()
    assert (strategy.weights, strategy.gaps) == (STATE["weights"], STATE["gaps"])


@pytest.mark.parametrize(
    "state",
    [
        {"ga": STATE},
        json.dumps(STATE),
        STATE | {"weights": [0.25, 0.75]},
        STATE | {"weights": {"a": 10, "b": 30}},
        STATE | {"local_losses": {"c": 1.0}},
        STATE | {"local_losses": {"a": np.nan}},
    ],
)
def test_anything_but_a_state_is_refused(state):
    with pytest.raises(InputError, match="with the keys weights, gaps, local_losses, round"):
        ga(MESSAGE).load_state_dict(state)


class Stopped(BaseException):
    """Like the exception that Flower's grid raises after `flwr stop`."""


def test_a_stop_during_gas_own_messages_is_not_taken_for_a_sites_failure(api):
    def evaluate(*_):
        raise Stopped

    strategy = api.wrap(api.base("FedAvg"), num_rounds=2)
    with pytest.raises(Stopped):
        api.run(strategy, Sites(reporting="", evaluate=evaluate))


@pytest.mark.skipif(not hasattr(exception, "PrivacyBudgetExhausted"), reason="an old Flower")
def test_a_spent_privacy_budget_ends_the_run_after_one_release_for_each_round():
    from flwr.supercore.privacy_accounting import PrivacySpent, SamplingMethod

    releases = []
    accountant = SimpleNamespace(
        config=SimpleNamespace(
            sampling_method=SamplingMethod.NO_AMPLIFICATION, population_size=3, max_epsilon=2
        ),
        compose=releases.append,
        would_exceed=lambda _: len(releases) == 2,
        get_privacy_spent=lambda: PrivacySpent(len(releases), 1e-5, len(releases), "by count"),
    )
    base = MESSAGE.flower.DifferentialPrivacyServerSideFixedClipping(
        MESSAGE.base("FedAvg"), 1e-6, 10, 3, accountant=accountant
    )
    strategy = MESSAGE.wrap(base)
    with pytest.raises(exception.PrivacyBudgetExhausted):
        MESSAGE.run(strategy, Sites(), rounds=5)
    assert strategy.state_dict()["round"] == len(releases) == 2
    assert strategy.weights["a"] > 1 / 3
