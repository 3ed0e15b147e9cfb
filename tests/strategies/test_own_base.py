"""GA over a strategy of the user's own."""

import pickle
import threading

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp.strategy import FedAvg, FedMedian, Krum, MultiKrum, Result, Strategy

from fedsight.config.protocol import to_record
from fedsight.core.errors import InputError
from fedsight.strategies import GeneralizationAdjustment
from tests.strategies.federations import LEGACY, MESSAGE, Sites


def own_base(api, combine):
    """Return a subclass that aggregates models, and by hand its metrics too."""

    def aggregate(base, models, counts, accuracies):
        base.calls += 1
        metrics = {
            "renamed": float(np.average(accuracies, weights=counts)),
            "plain-mean": float(np.mean(accuracies)),
            "images": round(sum(counts)),
        }
        return combine(np.array(models), counts), metrics

    class Own(api.flower.FedAvg):
        calls = 0

        def aggregate_train(self, server_round, replies):
            rows = [
                (c["arrays"].pop("w").numpy(), c["m"]["num-examples"], c["m"]["accuracy"])
                for c in (reply.content for reply in replies)
            ]
            model, metrics = aggregate(self, *zip(*rows, strict=True))
            return to_record({"w": model}), MetricRecord(metrics)

        def aggregate_fit(self, server_round, results, failures):
            rows = [
                (parameters_to_ndarrays(r.parameters)[0], r.num_examples, r.metrics["accuracy"])
                for _, r in results
            ]
            model, metrics = aggregate(self, *zip(*rows, strict=True))
            return ndarrays_to_parameters([model]), metrics

    return api.base(Own)


def weighted(models, counts):
    return np.average(models, axis=0, weights=counts)


class Wrapper(Strategy):
    def __init__(self, inner):
        self.inner = inner

    def configure_train(self, *arguments):
        return self.inner.configure_train(*arguments)

    def aggregate_train(self, *arguments):
        return self.inner.aggregate_train(*arguments)

    def configure_evaluate(self, *arguments):
        return self.inner.configure_evaluate(*arguments)

    def aggregate_evaluate(self, *arguments):
        return self.inner.aggregate_evaluate(*arguments)

    def summary(self):
        pass


def test_a_subclass_follows_the_weights_and_aggregates_once_a_round(api):
    base = own_base(api, weighted)
    run = api.run(api.wrap(base, 0.3, decay=False), Sites((1, 0, 0)))
    assert run.model["w"] == pytest.approx([1 / 3 + 0.3, 1 / 3 - 0.15, 1 / 3 - 0.15])
    assert base.calls == 2


def test_metrics_that_it_averages_by_hand_are_not_distorted(api):
    run = api.run(api.wrap(own_base(api, weighted), 0.3, decay=False), Sites())
    expected = pytest.approx({"renamed": 0.8, "plain-mean": 1 / 3, "images": 100})
    assert [dict(metrics) for metrics in run.metrics.values()] == [expected, expected]


def test_a_metrics_function_is_called_once_a_round_with_the_true_counts(api):
    seen = []

    def note(entries, key=None):
        seen.append([entry[0] if api is LEGACY else entry["m"][key] for entry in entries])
        return {}

    base = api.base("FedAvg", **{api.metrics_hook: note})
    api.run(api.wrap(base, decay=False), Sites())
    assert seen == [[10, 10, 80]] * 2
    assert getattr(base, api.metrics_hook) is note


@pytest.mark.parametrize("noise", [0, 1])
def test_a_subclass_that_ignores_the_weights_is_an_error_in_the_first_round(api, noise):
    base = own_base(api, lambda models, _: np.random.normal(models.mean(0), noise))  # noqa: NPY002
    with pytest.raises(InputError, match="no effect over Own, which made the same model"):
        api.run(api.wrap(base, decay=False), Sites())
    assert base.calls == 1


def test_the_check_waits_for_a_round_in_which_the_models_differ(api, warnings):
    sites = Sites(trained=lambda index, number, _: {"w": np.eye(3)[index] * (number > 1)})
    base = own_base(api, lambda models, _: models.mean(axis=0))
    with pytest.raises(InputError, match="no effect over Own"):
        api.run(api.wrap(base, decay=False), sites)
    assert base.calls == 2
    assert "all sites sent the same model" in warnings()


def test_a_subclass_that_cannot_be_copied_runs_with_a_warning(api, warnings):
    base = own_base(api, weighted)
    base.lock = threading.Lock()
    assert api.run(api.wrap(base, 0.3, decay=False), Sites()).model["w"].argmax() == 0
    assert warnings().count("could not check that Own follows its weights") == 1


def test_without_validation_a_subclass_is_not_copied_and_gets_the_weights_as_they_are(warnings):
    seen = []
    base = own_base(MESSAGE, lambda models, counts: seen.append(counts) or weighted(models, counts))
    MESSAGE.run(GeneralizationAdjustment(base, validate=False), Sites(), rounds=1)
    assert seen == [(1 / 3,) * 3]


def test_without_validation_the_models_may_stay_at_the_sites(warnings):
    class Masked(FedAvg):
        def aggregate_train(self, server_round, replies):
            return to_record({"w": [reply.content["m"]["num-examples"] for reply in replies]}), None

    strategy = GeneralizationAdjustment(MESSAGE.base(Masked), 0.1, decay=False, validate=False)
    sites, before = Sites((1, 0), trained=lambda *_: {}), warnings()
    sites.loss = lambda index, _, model: 1.0 + (index == 0 and "w" in model)
    assert MESSAGE.run(strategy, sites).model["w"] == pytest.approx([0.6, 0.4])
    assert warnings() == before


def test_a_wrapper_is_treated_as_the_strategy_inside_it():
    for inner, expected in ((FedAvg, 1 / 3 + 0.3), (FedMedian, 1)):
        strategy = GeneralizationAdjustment(Wrapper(MESSAGE.base(inner)), 0.3, decay=False)
        assert MESSAGE.run(strategy, Sites((1, 0, 0))).model["w"][0] == pytest.approx(expected)
    with pytest.raises(InputError, match="cannot work over Krum"):
        GeneralizationAdjustment(Wrapper(Krum()))


def test_nested_in_another_strategy_it_takes_the_number_of_rounds(warnings):
    inner = GeneralizationAdjustment(MESSAGE.base("FedAvg"), num_rounds=40)
    run = MESSAGE.run(Wrapper(inner), Sites(reporting=""), rounds=41)
    assert run.models[2]["w"] == pytest.approx([0.382083, 0.317083, 0.300833], abs=1e-6)
    assert warnings().count("has gone past num_rounds=40") == 1


def test_a_start_that_refuses_the_arguments_is_not_passed_over():
    class Looping(FedAvg):
        def start(self):
            raise NotImplementedError

    with pytest.raises(InputError, match=r"Looping\.start, which refuses these: too many"):
        MESSAGE.run(GeneralizationAdjustment(MESSAGE.base(Looping)), Sites())


def test_noise_from_a_generator_of_its_own_does_not_pass_for_influence(api, warnings):
    generator = np.random.default_rng(0)
    base = own_base(api, lambda models, _: generator.normal(models.mean(axis=0), 1e-4))
    api.run(api.wrap(base, decay=False), Sites())
    assert "the same updates give it different models" in warnings()


def test_a_subclass_of_multi_krum_is_checked_too():
    class Unweighted(MultiKrum):
        def aggregate_train(self, server_round, replies):
            models = [reply.content["arrays"]["w"].numpy() for reply in replies]
            return to_record({"w": np.mean(models, axis=0)}), MetricRecord()

    base = MESSAGE.base(Unweighted, num_nodes_to_select=3)
    with pytest.raises(InputError, match="no effect over Unweighted"):
        MESSAGE.run(GeneralizationAdjustment(base), Sites())


class Saving(FedAvg):
    """Has a loop of its own, and saves a model and the strategy in each round."""

    def save_to(self, folder):
        self.folder = folder

    def start(self, grid, initial_arrays, num_rounds=40, *, evaluate_fn=None, prefix="round"):
        arrays = initial_arrays
        for number in range(1, 3):
            messages = self.configure_train(number, arrays, ConfigRecord(), grid)
            arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            np.save(self.folder / f"{prefix}-{number}.npy", arrays["w"].numpy())
            (self.folder / "strategy.pickle").write_bytes(pickle.dumps(self))
        return Result(arrays)

    def aggregate_train(self, server_round, replies):
        self.latest = server_round
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("reporting", ["abc", ""])
def test_a_start_of_its_own_runs_with_gas_weights(reporting, tmp_path, warnings):
    strategy = GeneralizationAdjustment(base := Saving())
    strategy.save_to(tmp_path)
    MESSAGE.run(strategy, Sites(reporting=reporting), 40, prefix="model")
    assert np.load(tmp_path / "model-2.npy") == pytest.approx(
        [0.382083, 0.317083, 0.300833], abs=1e-6
    )
    assert pickle.loads((tmp_path / "strategy.pickle").read_bytes()).latest == base.latest == 2
    assert (vars(base).keys() & vars(FedAvg).keys(), warnings()) == (set(), "")


def test_a_start_that_hands_on_to_flowers_runs_with_gas_weights():
    class Noting(FedAvg):
        def start(self, *args, note, **kwargs):
            self.noted = note, super().start(*args, **kwargs)
            return self.noted[1]

    base = MESSAGE.base(Noting)
    run = MESSAGE.run(GeneralizationAdjustment(base), Sites(), 4, note="kept")
    assert run.models[2]["w"][0] == pytest.approx(1 / 3 + 0.75 * 0.05)
    assert base.noted[0] == "kept"


def test_a_start_that_aggregates_by_itself_is_an_error():
    class Inline(FedAvg):
        def start(self, grid, arrays, num_rounds, evaluate_fn):
            replies = grid.send_and_receive(self.configure_train(1, arrays, ConfigRecord(), grid))
            return Result(super().aggregate_train(1, replies)[0])

    with pytest.raises(InputError, match=r"Inline's start never called self\.aggregate_train"):
        MESSAGE.run(GeneralizationAdjustment(Inline()), Sites())
