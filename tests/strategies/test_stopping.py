"""Flower ends a run by raising through the strategy, and GA must let that pass."""

from types import SimpleNamespace

import pytest
from flwr.serverapp import exception

from tests.strategies.federations import MESSAGE, Sites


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
