"""Sites that are sampled, late, gone, new or broken; and the limits on weights."""

import random

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedsight.core.errors import InputError
from tests.strategies.federations import LEGACY, MESSAGE, Sites

both_ways = pytest.mark.parametrize("reporting", ["abcde", ""], ids=["reported", "asked"])


def ga(api, step_size=0.1, **options):
    return api.wrap(api.base("FedAvg"), step_size, decay=False, **options)


@both_ways
def test_sampled_sites_trade_among_themselves(api, reporting):
    random.seed(0)
    base = api.base("FedAvg", **{"fraction_fit" if api is LEGACY else "fraction_train": 0.6})
    strategy = api.wrap(base, num_rounds=20)
    run = api.run(strategy, Sites((1, 0.5, 0.5, 0.5, 0), reporting), 20)
    weights, last = np.array(list(strategy.weights.values())), run.model["w"]
    assert (weights.argmax(), weights.argmin(), weights.sum()) == (0, 4, pytest.approx(1))
    sampled = np.isin(list(strategy.weights), list(strategy.gaps))
    assert sampled.sum() == 3
    assert last == pytest.approx(weights * sampled / weights[sampled].sum(), abs=1e-6)


@both_ways
def test_a_site_that_is_away_keeps_its_weight_and_comes_back(api, reporting):
    sites = Sites((1, 0.5, 0), reporting, is_there=lambda index, number: (index, number) != (1, 2))
    models = api.run(ga(api), sites, 3).models
    assert models[2]["w"] == pytest.approx([0.65, 0, 0.35])
    assert models[3]["w"] == pytest.approx([1 / 3 + 0.2, 1 / 3, 1 / 3 - 0.2])


def test_a_late_site_keeps_its_weight():
    class Impatient(MESSAGE.wrap):
        def aggregate_train(self, server_round, replies):
            in_time = [r for r in replies if server_round == 1 or r.content["site"]["name"] != "b"]
            return super().aggregate_train(server_round, in_time)

    run = MESSAGE.run(Impatient(MESSAGE.base("FedAvg"), 0.1, decay=False), Sites())
    assert run.model["w"] == pytest.approx([0.65, 0, 0.35])


@both_ways
def test_a_new_site_starts_at_the_mean_weight(api, reporting):
    sites = Sites((1, 0, 9), reporting, is_there=lambda index, number: index < 2 or number > 1)
    assert api.run(ga(api), sites).model["w"] == pytest.approx([1 / 3 + 0.1, 1 / 3 - 0.1, 1 / 3])


def test_training_goes_on_when_the_only_site_with_weight_has_gone(api):
    sites = Sites((1, 0, 0), is_there=lambda index, number: index > 0 or number < 3)
    assert api.run(ga(api, 0.9), sites, 3).model["w"] == pytest.approx([0, 0.5, 0.5])


@both_ways
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("part", ["loss", "update"])
def test_a_loss_or_update_that_is_not_finite_leaves_the_site_out(
    api, reporting, bad, part, warnings
):
    def loss(index, number, model):
        return bad if (index, number) == (1, 2) else Sites((1, 0.5, 0)).loss(index, number, model)

    def trained(index, number, model):
        return {"w": np.full(3, bad) if (index, number) == (1, 2) else np.eye(3)[index]}

    broken = {"loss": loss} if part == "loss" else {"trained": trained}
    run = api.run(ga(api), Sites((1, 0.5, 0), reporting, **broken), 3)
    assert run.models[2]["w"] == pytest.approx([0.65, 0, 0.35])
    assert run.models[3]["w"] == pytest.approx([1 / 3 + 0.2, 1 / 3, 1 / 3 - 0.2])
    assert run.metrics[2]["accuracy"] == pytest.approx(80 / 90)
    assert f'"b" is left out of the round: its {part}' in warnings()


def test_a_models_own_infinities_are_no_fault(api):
    sites = Sites(initial={"w": np.zeros(3, "f"), "mask": np.array([0, -np.inf], "f")})
    assert api.run(ga(api), sites).model["w"].argmax() == 0


def test_a_site_without_examples_gets_no_weight(api, warnings):
    run = api.run(ga(api), Sites(size=lambda index: 10 * (index != 1)))
    assert run.model["w"] == pytest.approx([0.6, 0, 0.4])
    assert '"b" is left out of the round: it trained on 0 examples' in warnings()


def test_integers_survive_the_average(api):
    sites = Sites(initial={"w": np.zeros(3, "f"), "batches": np.array(8)})
    batches = api.run(ga(api), sites).model["batches"]
    assert (batches, batches.dtype) == (8, np.int64)


def test_without_decay_the_step_stays(api):
    models = api.run(ga(api, 0.05), Sites((1, 0)), 4).models
    assert [models[number]["w"][0] for number in (2, 3, 4)] == pytest.approx([0.55, 0.6, 0.65])


def test_a_floor_saves_the_easy_site_and_a_cap_holds_the_hard_one(api):
    def final(**bounds):
        return api.run(ga(api, **bounds), Sites((1, 0.5, 0)), 12).model["w"]

    assert final()[2] == 0
    assert final(min_weight=0.1)[2] == pytest.approx(0.1)
    assert final(min_weight=0.1, max_weight=0.5) == pytest.approx([0.5, 0.4, 0.1])


@pytest.mark.parametrize("bounds", [{"min_weight": 0.4}, {"max_weight": 0.3}])
def test_limits_that_leave_no_room_are_reported(api, bounds, warnings):
    assert api.run(ga(api, **bounds), Sites()).model["w"] == pytest.approx([1 / 3] * 3)
    assert "must lie on either side of 1/3" in warnings()


@pytest.mark.parametrize(
    "bounds", [{"min_weight": -0.1}, {"min_weight": 0.5}, {"max_weight": 0}, {"max_weight": np.nan}]
)
def test_limits_that_no_federation_could_meet_are_refused(api, bounds):
    with pytest.raises(InputError, match=f"{next(iter(bounds))} cannot be"):
        ga(api, **bounds)


def test_a_run_in_which_no_weight_moved_says_so(api, warnings):
    api.run(api.wrap(api.base("FedAvg"), num_rounds=2), Sites())
    assert "GA " not in warnings()
    api.run(api.wrap(api.base("FedAvg"), num_rounds=2), Sites((0, 0, 0)))
    assert "GA is not moving the weights" in warnings()


def test_where_start_is_never_called_the_number_of_rounds_is_asked_for():
    with pytest.raises(InputError, match="the argument num_rounds, or decay=False"):
        LEGACY.wrap(LEGACY.base("FedAvg"))
    with pytest.raises(InputError, match="the argument num_rounds, or decay=False"):
        MESSAGE.wrap(MESSAGE.base("FedAvg")).configure_train(1, None, ConfigRecord(), None)


@pytest.mark.parametrize("loss", [1e308, -1e308])
def test_a_loss_that_would_overflow_leaves_the_site_out(api, loss, warnings):
    sites = Sites(loss=lambda i, number, model: loss if i == 1 else Sites().loss(i, number, model))
    assert api.run(ga(api), sites).model["w"] == pytest.approx([0.6, 0, 0.4])
    assert '"b" is left out of the round: its loss' in warnings()


def test_a_weight_that_has_all_but_vanished_is_reported_once(api, warnings):
    # Site c falls by 0.07 a round from 1/3: to 0.053 in round 5, and below 1/30 in round 6.
    api.run(ga(api, 0.07), Sites((1, 0.5, 0)), 5)
    assert "vanished" not in warnings()
    api.run(ga(api, 0.07), Sites((1, 0.5, 0)), 8)
    assert warnings().count("vanished") == warnings().count('"c" has all but vanished') == 1
