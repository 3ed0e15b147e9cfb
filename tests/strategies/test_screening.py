"""Replies whose arrays have other names, shapes, dtypes, sizes or encodings than the model's."""

import io
import re
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status
from flwr.server import SimpleClientManager

from fedsight.config.protocol import from_record, to_record
from fedsight.core.errors import InputError, RunError
from tests.strategies.federations import LEGACY, MESSAGE, Sites
from tests.strategies.test_own_base import own_base, weighted
from tests.strategies.test_reweighting import SERVER_CLIPPING, build
from tests.support.local_grid import LocalGrid

DP = SERVER_CLIPPING[0]
every_handover = pytest.mark.parametrize("name", ["FedAvg", "FedAvgM", "FedMedian", DP])


def ga(api, base, step_size=0.1):
    return api.wrap(base, step_size, decay=False)


def sending(trained):
    return Sites(trained=trained, loss=lambda *_: 1.0)


def odd_site(arrays):
    """Site b sends these arrays, and the others a model of ones."""
    return sending(lambda index, *_: arrays if index == 1 else {"w": np.ones(3, "f")})


@every_handover
@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"w": np.full(1, 9, "f")}, "is of shape (1,), and should be of shape (3,)"),
        ({"w": np.full(4, 9, "f")}, "is of shape (4,), and should be of shape (3,)"),
        ({}, "it sent no array"),
        ({"w": np.full(3, 9, "f"), "more": np.ones(1, "f")}, "it sent an unexpected array"),
        ({"w": np.array(["a", "b", "c"])}, "is unreadable as a NumPy array"),
        ({"w": np.full(3, 3e38, "f")}, "a value beyond 1e+18"),
    ],
    ids=["broadcast", "longer", "missing", "extra", "text", "huge"],
)
def test_a_site_whose_arrays_do_not_fit_is_named_and_left_out(api, name, arrays, reason, warnings):
    model = api.run(ga(api, build(api, name)), odd_site(arrays), 1).model
    assert model["w"] == pytest.approx([2 / 3 if name == DP else 1] * 3)
    assert any('"b" is left out' in line and reason in line for line in warnings().splitlines())


def test_the_one_site_that_fits_the_model_outvotes_the_others(api):
    sites = sending(lambda index, *_: {"w": np.full(1 if index else 3, index + 5, "f")})
    assert api.run(ga(api, api.base("FedAvg")), sites, 1).model["w"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", DP])
def test_a_base_that_subtracts_the_model_needs_replies_like_it(api, name):
    sites = sending(lambda *_: {"w": np.ones(1, "f")})
    with pytest.raises(RunError, match=r'At "a", its array "\w" is of shape \(1,\)'):
        api.run(ga(api, build(api, name)), sites)


@every_handover
def test_arrays_are_paired_by_name_and_not_by_position(name):
    def trained(index, number, model):
        arrays = {"w": np.full(3, 1, "f"), "v": np.full(3, 101, "f")}
        return dict(reversed(arrays.items())) if index < 2 else arrays

    sites = Sites(trained=trained, initial={"w": np.zeros(3, "f"), "v": np.full(3, 100, "f")})
    model = MESSAGE.run(ga(MESSAGE, build(MESSAGE, name, norm=3)), sites, 1).model
    assert [*model["w"], *model["v"]] == pytest.approx([1, 1, 1, 101, 101, 101])


def test_a_bare_list_of_arrays_is_paired_by_position():
    sites = Sites((1, 0), trained=lambda i, *_: {"w": np.eye(2, dtype="f")[i]})
    sites.initial, sites.loss = {"0": np.zeros(2, "f")}, lambda *_: 1.0
    assert MESSAGE.run(ga(MESSAGE, build(MESSAGE, DP, sites)), sites, 1).model["w"].sum() == 1


def test_a_users_own_base_is_not_left_to_broadcast(api, warnings):
    run = api.run(ga(api, own_base(api, weighted)), odd_site({"w": np.full(1, 9, "f")}))
    assert run.model["w"] == pytest.approx([1, 1, 1])
    assert '"b" is left out of the round: its array' in warnings()


def test_a_users_own_base_may_take_sites_that_differ_and_the_site_is_named(api, warnings):
    class Subclass(api.flower.FedAvg):
        def aggregate_train(self, *arguments):
            return super().aggregate_train(*arguments)

        def aggregate_fit(self, *arguments):
            return super().aggregate_fit(*arguments)

    with pytest.raises(ValueError, match="broadcast"):
        api.run(ga(api, api.base(Subclass)), odd_site({"w": np.ones(2, "f")}))
    assert re.search(r'"b" differs .* of shape \(2,\)', warnings())
    assert "left out" not in warnings()


class Solver(MESSAGE.flower.FedAvg):
    """Takes sums, and returns a model with one array more than the one that went out."""

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        return to_record({"w": mean["sums"].numpy()[0], "bias": np.ones(1)}), metrics


def summing(**options):
    def loss(index, number, model):
        return 1.0 + (index == 0 and "sums" not in model)

    return Sites(trained=lambda i, *_: {"sums": np.eye(3)[[i, i]]}, loss=loss, **options)


@pytest.mark.parametrize("validate", [False, True])
def test_replies_that_agree_with_each_other_are_the_bases_business(validate, warnings):
    base = MESSAGE.base(Solver)
    strategy, before = MESSAGE.wrap(base, 0.1, decay=False, validate=validate), warnings()
    model = MESSAGE.run(strategy, summing()).model
    assert model["w"] == pytest.approx([1 / 3 + 0.1, 1 / 3 - 0.05, 1 / 3 - 0.05])
    assert (model["w"].dtype, list(model), warnings()) == (np.float32, ["w", "bias"], before)


def test_replies_that_are_no_models_cannot_be_scored():
    with pytest.raises(InputError, match=r"unlike the model that Solver makes .*with_losses"):
        MESSAGE.run(ga(MESSAGE, MESSAGE.base(Solver)), summing(reporting=""))


def test_a_reply_with_part_of_the_model_is_scored_with_the_rest():
    def loss(index, number, model):
        return Sites().loss(index, number, model) * model["frozen"].item()

    class Head(MESSAGE.flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            mean, metrics = super().aggregate_train(server_round, replies)
            return to_record(sites.initial | from_record(mean)), metrics

    sites = Sites(reporting="", loss=loss, trained=lambda i, *_: {"w": np.eye(3, dtype="f")[i]})
    sites.initial["frozen"] = np.full(1, 2, "f")
    MESSAGE.run(strategy := ga(MESSAGE, MESSAGE.base(Head)), sites)
    assert strategy.gaps == pytest.approx({"a": 0.6, "b": 0.2, "c": 0.1})


def differing(reporting):
    """Sites that send a step that is small beside the model."""
    return Sites(
        (1, 0, 0),
        reporting,
        initial={"w": np.full(3, 5, "f")},
        trained=lambda index, *_: {"w": np.eye(3, dtype="f")[index]},
    )


@pytest.mark.parametrize("rate", [1, -0.1], ids=["differences", "gradients"])
def test_differences_need_reported_losses(api, rate):
    def base():
        return own_base(api, lambda steps, counts: 5 + rate * weighted(steps, counts))

    with pytest.raises(InputError, match=r"Own takes differences .*with_losses"):
        api.run(ga(api, base()), differing(""))
    model = api.run(ga(api, base()), differing("abc")).model
    assert (model["w"][0] - 5) / rate == pytest.approx(1 / 3 + 0.1, abs=1e-5)


def test_differences_that_no_trial_can_prove_get_a_warning(api, warnings):
    base = own_base(api, lambda steps, counts: 4.9 + weighted(steps, counts))
    api.run(ga(api, base), differing(""), 4)
    assert warnings().count("look like differences") == 1


def test_a_model_that_shrinks_once_is_not_taken_for_differences(api, warnings):
    run = api.run(ga(api, own_base(api, weighted)), differing(""), 4)
    assert run.model["w"][0] == pytest.approx(1 / 3 + 0.3)
    assert "differences" not in warnings()


@every_handover
@pytest.mark.parametrize("dtype", ["int64", "bool", "float16"])
def test_the_first_models_dtype_does_not_round_what_the_sites_send(api, name, dtype):
    sites = Sites(initial={"w": np.zeros(3, dtype)}, trained=lambda *_: {"w": np.full(3, 0.1, "f")})
    model = api.run(ga(api, build(api, name, sites)), sites, 1).model["w"]
    assert (model.dtype, model) == (np.float32, pytest.approx([0.1] * 3))


@pytest.mark.parametrize("name", SERVER_CLIPPING)
@pytest.mark.parametrize("step", [0, 2e-5])
def test_under_clipping_a_small_step_without_weight_divides_by_no_zero(api, name, step):
    sites = Sites(
        (1, 0),
        initial={"w": np.ones(2, "f")},
        trained=lambda index, number, model: {"w": model["w"] + np.float32(step)},
    )
    sites.fit = lambda i, n, model: (sites.trained(i, n, model), {"accuracy": 1}, [2 - i, 1])
    model = api.run(ga(api, build(api, name, sites), 0.9), sites, 3).model
    assert model["w"] == pytest.approx([1 + 3 * step] * 2, abs=1e-6)


def test_under_clipping_a_counter_can_be_clipped_with_the_rest(api):
    sites = Sites(initial={"w": np.zeros(3, "f"), "batches": np.array([8])})
    model = api.run(ga(api, build(api, DP, norm=0.3)), sites, 1).model
    assert (model["w"], model["batches"].tolist()) == (pytest.approx([0.1] * 3), [8])


@pytest.mark.parametrize("name", ["FedAvg", "FedTrimmedAvg"])
@pytest.mark.parametrize("low", [-np.inf, np.finfo("f").min])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mask_survives_a_weight_of_zero(api, name, low):
    sites = Sites((1, 0, 0), initial={"w": np.zeros(3, "f"), "mask": np.array([0, low], "f")})
    model = api.run(ga(api, build(api, name, sites), 0.9), sites, 3).model
    assert [*model["w"], *model["mask"]] == pytest.approx([1, 0, 0, 0, low])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_model_that_overflows_is_not_sent_out(api, warnings):
    sites = Sites(trained=lambda index, number, _: {"w": np.full(3, 1e10 * (number - 1), "f")})
    options = (
        {"initial_parameters": build(api, "FedAvg").initial_parameters} if api is LEGACY else {}
    )
    base = api.base("FedAvgM", server_learning_rate=1e30, **options)
    assert api.run(ga(api, base), sites).model["w"].tolist() == [0, 0, 0]
    assert "FedAvgM made NaN or infinity of finite updates" in warnings()


def test_a_variance_that_the_server_makes_negative(api, warnings):
    sites = Sites(initial={"w": np.zeros(3, "f"), "bn.running_var": np.array([0.05, 1], "f")})
    sites.trained = lambda i, *_: {
        "w": np.eye(3, dtype="f")[i],
        "bn.running_var": np.full(2, 0.01, "f"),
    }
    variance = api.run(ga(api, build(api, "FedAdam", sites)), sites).model["bn.running_var"]
    assert warnings().count("negative, though no site did") == 1
    # Without names, GA cannot tell a variance from a weight.
    assert variance[0] < 0 if api is LEGACY else variance[0] == np.float32(0.05)
    assert 0 < variance[1] < 1


def zipped(values):
    np.savez(file := io.BytesIO(), values=values)
    return file.getvalue()


def unzipped(data):
    return np.load(io.BytesIO(data))["values"]


def test_a_legacy_base_gets_and_returns_its_own_encoding():
    class Zipping(LEGACY.flower.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            assert {fit.parameters.tensor_type for _, fit in results} == {"npz"}
            models = [unzipped(fit.parameters.tensors[0]) for _, fit in results]
            mean = weighted(models, [fit.num_examples for _, fit in results])
            return Parameters([zipped(mean)], "npz"), {}

    manager, results = SimpleClientManager(), []
    for index, values in enumerate(np.eye(2)):
        manager.register(client := SimpleNamespace(cid=str(index)))
        losses = {"loss-before": 2.0 - index, "loss-after": 1.0}
        fit = FitRes(Status(Code.OK, ""), Parameters([zipped(values)], "npz"), 5, losses)
        results.append((client, fit))

    def run(base):
        strategy, model = ga(LEGACY, base), Parameters([zipped(np.zeros(2))], "npz")
        for number in (1, 2):
            strategy.configure_fit(number, model, manager)
            model, _ = strategy.aggregate_fit(number, results, [])
        return model.tensor_type, unzipped(model.tensors[0])

    assert run(Zipping()) == ("npz", pytest.approx([0.6, 0.4]))
    with pytest.raises(InputError, match="cannot read the sites' arrays"):
        run(LEGACY.base("FedMedian"))


def test_a_base_on_the_message_api_gets_and_returns_its_own_encoding():
    def pack(values):
        return ArrayRecord({"w": Array("float64", (2,), "npz", zipped(values))})

    class Zipping(MESSAGE.flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            models = [unzipped(reply.content["arrays"]["w"].data) for reply in replies]
            return pack(weighted(models, [r.content["m"]["num-examples"] for r in replies])), None

    def app(message, context):
        index = context.node_config["partition-id"]
        metrics = MetricRecord({"num-examples": 5, "loss-before": 2.0 - index, "loss-after": 1.0})
        return Message(
            RecordDict({"arrays": pack(np.eye(2)[index]), "m": metrics}), reply_to=message
        )

    strategy = ga(MESSAGE, MESSAGE.base(Zipping))
    result = strategy.start(LocalGrid(app, 2), pack(np.zeros(2)), 2)
    assert unzipped(result.arrays["w"].data) == pytest.approx([0.6, 0.4])
