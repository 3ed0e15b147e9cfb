"""GA over each strategy that Flower ships, on both of its APIs."""

import numpy as np
import pytest
import scipy.stats
from flwr.common import Code, FitRes, Status
from flwr.server import SimpleClientManager
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.core.errors import InputError
from fedsight.strategies import QuotientOneShot
from fedsight.strategies.reweighting import weighted_median, weighted_trimmed_mean
from tests.strategies.federations import LEGACY, MESSAGE, Sites, _Proxy, initial_parameters

AVERAGING = ["FedAvg", "FedProx", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "MultiKrum"]
ROBUST = ["FedMedian", "FedTrimmedAvg"]
SERVER_CLIPPING = [f"DifferentialPrivacyServerSide{kind}Clipping" for kind in ("Fixed", "Adaptive")]
CLIENT_CLIPPING = [f"DifferentialPrivacyClientSide{kind}Clipping" for kind in ("Fixed", "Adaptive")]
LEGACY_ONLY = ["FaultTolerantFedAvg", "FedOpt"]
ACCEPTED = [
    (api, name) for api in (MESSAGE, LEGACY) for name in AVERAGING + ROBUST + SERVER_CLIPPING
]
ACCEPTED += [(LEGACY, name) for name in LEGACY_ONLY]
REFUSED = {
    "Krum": "selects",
    "Bulyan": "selects",
    "QFedAvg": "weights of its own",
    **dict.fromkeys(["FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"], "joins trees"),
    **dict.fromkeys([*CLIENT_CLIPPING, "DPFedAvgFixed", "DPFedAvgAdaptive"], "clip their own"),
}
FAVOUR_A = (1, 0, 0, 0, 0)


def label(value):
    return getattr(value, "name", value)


def tug_of_war():
    """Site a, which GA favours, pulls one way. Site e pulls so far that MultiKrum leaves it out."""

    def trained(index, number, model):
        rope = (1, -0.25, -0.25, -0.25, -3)[index]
        return {"w": np.eye(5, dtype="f")[index], "rope": np.full(1, rope, "f")}

    initial = {"w": np.zeros(5, "f"), "rope": np.zeros(1, "f")}
    return Sites(FAVOUR_A, trained=trained, initial=initial)


def build(api, name, sites=None, inner=None, norm=100.0):
    sites = sites or Sites()
    if name.startswith(("DifferentialPrivacy", "DPFedAvg")):
        norm_key = {"Fixed": "clipping_norm", "Adaptive": "initial_clipping_norm"}
        options = {"noise_multiplier": 0.0, "num_sampled_clients": sites.count}
        if name.startswith("Diff"):
            options[norm_key["Fixed" if "Fixed" in name else "Adaptive"]] = norm
        elif "Fixed" in name:
            options["clip_norm"] = norm
        return getattr(api.flower, name)(inner or api.base("FedAvg"), **options)
    options = {
        "FedProx": {"proximal_mu": 0.1},
        "FedAvgM": {"server_momentum": 0.5},
        "MultiKrum": {"num_nodes_to_select" if api is MESSAGE else "num_clients_to_keep": 4},
        "QFedAvg": {"client_learning_rate": 0.1} if api is MESSAGE else {},
    }.get(name, {})
    if api is LEGACY:
        name = name.removeprefix("Multi")
        options["initial_parameters"] = initial_parameters(sites)
    return api.base(name, **options)


def test_these_tests_know_every_strategy_that_flower_ships(api):
    known = {*AVERAGING, *ROBUST, *SERVER_CLIPPING, *LEGACY_ONLY, *REFUSED, "FedAvgAndroid"}
    assert set(api.flower.__all__) - known <= {"Strategy", "Result"}


@pytest.mark.parametrize(("api", "name"), ACCEPTED, ids=label)
def test_raising_a_sites_weight_raises_its_influence_and_leaves_the_metrics(api, name):
    sites = tug_of_war()
    alone = api.run(build(api, name, sites), sites)
    equal, raised = (
        api.run(api.wrap(build(api, name, sites), step, decay=False), sites) for step in (0, 0.4)
    )
    assert raised.model["rope"].item() > equal.model["rope"].item() + 1e-3
    assert raised.metrics[2]["accuracy"] == pytest.approx(alone.metrics[2]["accuracy"])


@pytest.mark.parametrize(("api", "name"), ACCEPTED, ids=label)
def test_with_equal_weights_a_base_gives_what_it_gives_alone(api, name):
    def trained(index, number, model):
        return {"w": np.random.default_rng([index, number]).normal(size=5).astype(np.float32)}

    sites = Sites(FAVOUR_A, trained=trained, size=lambda index: 10)
    alone = api.run(build(api, name, sites), sites).model["w"]
    wrapped = api.run(api.wrap(build(api, name, sites), 0, decay=False), sites).model["w"]
    assert wrapped == pytest.approx(alone, abs=1e-5)
    assert wrapped.dtype == np.float32


@pytest.mark.parametrize(("api", "name"), ACCEPTED, ids=label)
def test_a_weight_of_zero_breaks_no_base(api, name):
    sites = Sites((0, 0, 0, 0, 1))
    strategy = api.wrap(build(api, name, sites), 0.9, decay=False)
    assert np.isfinite(api.run(strategy, sites).model["w"]).all()
    assert strategy.weights == pytest.approx({"a": 0, "b": 0, "c": 0, "d": 0, "e": 1})


def test_androids_own_encoding_is_kept():
    base, manager, sites = LEGACY.flower.FedAvgAndroid(), SimpleClientManager(), Sites((1, 0))
    clients = [_Proxy(sites, index) for index in range(2)]
    for client in clients:
        manager.register(client)
    strategy = LEGACY.wrap(base, 0.1, decay=False)

    def result(index):
        model = base.ndarrays_to_parameters([np.eye(2, dtype=np.float32)[index]])
        losses = {"loss-before": 1.0 + sites.gaps[index], "loss-after": 1.0}
        return clients[index], FitRes(Status(Code.OK, ""), model, 10, losses)

    model = base.ndarrays_to_parameters([np.zeros(2, np.float32)])
    for number in (1, 2):
        strategy.configure_fit(number, model, manager)
        model, _ = strategy.aggregate_fit(number, [result(0), result(1)], [])
    assert base.parameters_to_ndarrays(model)[0] == pytest.approx([0.6, 0.4])


@pytest.mark.parametrize(
    ("api", "name"),
    [(api, name) for api in (MESSAGE, LEGACY) for name in REFUSED if name in api.flower.__all__],
    ids=label,
)
def test_a_base_in_which_weight_is_not_influence_is_refused_with_the_reason(api, name):
    with pytest.raises(InputError, match=f"cannot work over {name}: .*{REFUSED[name]}"):
        api.wrap(build(api, name), num_rounds=2)


@pytest.mark.parametrize("inner", ["Krum", "FedMedian", "MultiKrum"])
def test_a_base_is_refused_for_what_it_wraps_as_well(api, inner):
    with pytest.raises(InputError, match=f"cannot work over .*{inner.removeprefix('Multi')}"):
        api.wrap(build(api, SERVER_CLIPPING[0], inner=build(api, inner)), num_rounds=2)


def test_fedsights_own_strategies_are_no_bases():
    for base in (QuotientOneShot(), MESSAGE.wrap(MESSAGE.base("FedAvg"))):
        with pytest.raises(InputError, match=f"cannot work over {type(base).__name__}"):
            MESSAGE.wrap(base)


def test_a_base_of_the_other_api_is_pointed_to_the_other_wrapper():
    with pytest.raises(InputError, match="use LegacyGeneralizationAdjustment"):
        MESSAGE.wrap(LEGACY.base("FedAvg"))
    with pytest.raises(InputError, match="use GeneralizationAdjustment"):
        LEGACY.wrap(MESSAGE.base("FedAvg"), num_rounds=2)


def test_under_clipping_no_site_moves_the_model_further_than_the_noise_assumes(api, warnings):
    # The weights are 0.8 and 0.2 in round 2, so the unit updates become 1.6 and 0.4 long.
    sites = Sites((1, 0), trained=lambda i, _, model: {"w": model["w"] + np.eye(2, dtype="f")[i]})
    base = build(api, SERVER_CLIPPING[0], sites, norm=1.2)
    models = api.run(api.wrap(base, 0.3, decay=False), sites).models
    assert models[2]["w"] - models[1]["w"] == pytest.approx([1.2 / 2, 0.4 / 2])
    assert "no effect" not in warnings()


def test_under_clipping_a_site_that_is_left_out_does_not_enlarge_the_others(api):
    sites = Sites(trained=lambda index, *_: {"w": np.eye(3)[0] * (np.nan if index else 1)})
    base = build(api, SERVER_CLIPPING[0], sites, norm=1)
    model = api.run(api.wrap(base, decay=False), sites, rounds=1).model
    assert model["w"] == pytest.approx([1 / 3, 0, 0], abs=1e-6)


def test_clipping_that_undoes_the_weights_is_reported(api, warnings):
    api.run(api.wrap(build(api, SERVER_CLIPPING[0], norm=0.01), decay=False), Sites())
    assert "no effect in this round: every update is clipped" in warnings()


def test_under_clipping_a_variance_is_not_extrapolated(api):
    def trained(index, number, model):
        variance = model["bn.running_var"] * (0.1 if index == 0 else 1)
        return {"w": np.eye(2, dtype="f")[index], "bn.running_var": variance}

    initial = {"w": np.zeros(2, "f"), "bn.running_var": np.ones(1, "f")}
    sites = Sites((1, 0), trained=trained, initial=initial)
    model = api.run(api.wrap(build(api, SERVER_CLIPPING[0], sites), 0.4, decay=False), sites).model
    assert model["bn.running_var"] == pytest.approx([0.55**2])
    assert model["w"] == pytest.approx([0.9, 0.1])


def test_the_base_decides_what_a_failure_means(api):
    sites = Sites(is_there=lambda index, number: (index, number) != (1, 2))
    models = api.run(api.wrap(build(api, SERVER_CLIPPING[0]), decay=False), sites).models
    assert models[2]["w"].tolist() == models[1]["w"].tolist()


@pytest.mark.parametrize("name", ["FedAvg", *SERVER_CLIPPING])
def test_under_dp_a_run_says_once_that_the_gaps_are_not_private(api, name, warnings):
    api.run(api.wrap(build(api, name), decay=False), Sites())
    assert warnings().count("outside the differential privacy guarantee") == (name != "FedAvg")


def test_inside_a_dp_wrapper_ga_asks_to_be_put_around_it(api, warnings):
    inner = api.wrap(api.base("FedAvg"), decay=False)
    api.run(build(api, SERVER_CLIPPING[0], inner=inner), Sites())
    assert warnings().count("Put GA around the DP wrapper") == 1


@given(st.integers(0, 10**6), st.lists(st.integers(0, 4), min_size=1, max_size=8).filter(any))
def test_a_whole_weight_counts_as_that_many_copies(seed, copies):
    values = np.random.default_rng(seed).normal(size=(len(copies), 2, 3))
    repeated, weights = values.repeat(copies, axis=0), np.array(copies) / sum(copies)
    cut = int(0.3 * len(repeated)) / len(repeated)
    assert_allclose(weighted_median(values, weights), np.median(repeated, axis=0))
    assert_allclose(
        weighted_trimmed_mean(values, weights, cut), scipy.stats.trim_mean(repeated, 0.3)
    )


def test_a_trimmed_outlier_leaves_no_trace():
    values = np.array([-1e30, -1e30, -1e30, 1, 2, 3, 4, 1e30, 1e30, 1e30])
    assert_allclose(weighted_trimmed_mean(values, np.full(10, 0.1), cut=0.3), 2.5)
