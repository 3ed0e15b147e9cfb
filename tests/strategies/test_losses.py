"""Clients that report no losses, and so are asked for them."""

import threading

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedsight.core.errors import RunError
from fedsight.ga import with_losses
from tests.strategies.federations import LEGACY, MESSAGE, TARGETS, Sites, quadratic


def ga(api, rounds=2, **options):
    return api.wrap(api.base("FedAvg"), num_rounds=rounds, **options)


@pytest.mark.parametrize("reporting", ["abc", "b", ""])
def test_asking_gives_what_the_rule_gives(api, reporting):
    model, weights, own_losses = np.zeros(3, "f"), np.full(3, 1 / 3), None
    for r in range(5):
        trained = (model + TARGETS) / 2
        if r:
            gaps = np.sum((model - TARGETS) ** 2, axis=1) - own_losses
            weights += (gaps - gaps.mean()) * (1 - r / 5) * 0.05 / max(gaps - gaps.mean())
        own_losses = np.sum((trained - TARGETS) ** 2, axis=1)
        model = (weights @ trained).astype("f")

    strategy = ga(api, rounds=5)
    assert api.run(strategy, quadratic(reporting), 5).model["w"] == pytest.approx(model)
    assert list(strategy.weights.values()) == pytest.approx(weights)


def summing(reporting, batch=1):
    """The largest site has the smallest gap. Each adds up its examples' or its batches' losses."""
    return Sites(
        reporting=reporting,
        size=lambda index: (100, 300, 2000)[index],
        loss=lambda i, n, model: Sites().loss(i, n, model) * (100, 300, 2000)[i] / batch,
    )


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("reporting", ["abc", ""])
def test_losses_that_are_sums_give_the_weights_of_means(api, reporting, batch, warnings):
    by_means, by_sums = ga(api, rounds=4), ga(api, rounds=4)
    api.run(by_means, Sites(reporting=reporting), 4)
    assert "takes them for sums" not in warnings()
    api.run(by_sums, summing(reporting, batch), 4)
    assert by_sums.weights == pytest.approx(by_means.weights)
    assert max(by_sums.weights, key=by_sums.weights.get) == "a"
    assert warnings().count("takes them for sums") == 1


def test_large_means_that_do_not_grow_with_the_sites_stay_means(api):
    strategy = ga(api)
    api.run(strategy, Sites(loss=lambda *arguments: 1000 * Sites().loss(*arguments)))
    assert strategy.gaps == pytest.approx({"a": 300, "b": 100, "c": 50})


def test_an_app_may_say_what_its_losses_are_and_a_checkpoint_remembers_sums(api):
    told, found, resumed = ga(api, summed_losses=False), ga(api, rounds=4), ga(api, rounds=4)
    api.run(told, summing("abc"))
    assert told.gaps == pytest.approx({"a": 30, "b": 30, "c": 100})
    api.run(found, summing("abc"))
    resumed.load_state_dict(found.state_dict())
    assert resumed.state_dict() == found.state_dict() | {"summed_losses": True}


def test_only_sites_that_do_not_report_are_asked(api):
    sites = Sites(reporting="ab")
    api.run(ga(api, rounds=3), sites, 3)
    assert [entry[:2] for entry in sites.evaluations] == [(n, "c") for n in (1, 2, 2, 3, 3)]


def test_the_apps_evaluate_config_reaches_the_client():
    sites = Sites(reporting="ab")
    MESSAGE.run(ga(MESSAGE), sites, evaluate_config=ConfigRecord({"batch": 7}))
    base = LEGACY.base("FedAvg", on_evaluate_config_fn=lambda number: {"batch": 7})
    LEGACY.run(LEGACY.wrap(base, num_rounds=2), sites)
    assert [config["batch"] for *_, config in sites.evaluations] == [7] * 6


def test_the_loss_key_chooses_the_loss(api):
    strategy = ga(api, loss_key="doubled")
    api.run(strategy, Sites(reporting=""))
    assert strategy.gaps == pytest.approx({"a": 0.6, "b": 0.2, "c": 0.1})


def test_a_wrong_loss_key_is_an_error_that_lists_the_keys(api):
    keys = "doubled" if api is LEGACY else "num-examples, eval_loss, doubled"
    with pytest.raises(RunError, match=f'called "val", only: {keys}. Set GA\'s loss_key'):
        api.run(ga(api, loss_key="val"), Sites(reporting=""))


def test_clients_that_cannot_evaluate_are_an_error(api):
    def fail(*_):
        raise ConnectionError

    with pytest.raises(RunError, match="none of a, b, c answered its evaluate message"):
        api.run(ga(api), Sites(reporting="", evaluate=fail))


def test_a_site_that_misses_an_evaluation_keeps_its_update_and_its_weight(api, warnings):
    def loss(index, number, model):
        if (index, number) == (1, 2):
            raise ConnectionError
        return Sites().loss(index, number, model)

    run = api.run(ga(api), Sites(reporting="", loss=loss))
    assert run.model["w"] == pytest.approx([1 / 3 + 0.025, 1 / 3, 1 / 3 - 0.025])
    assert '"b" did not answer an evaluate message' in warnings()


def test_the_helper_takes_numbers_that_flower_would_refuse():
    metrics = with_losses({}, np.float32(0.5), np.array(0.25))
    assert metrics == {"loss-before": 0.5, "loss-after": 0.25}
    assert {type(value) for value in metrics.values()} == {float}


@pytest.mark.parametrize("loss", [0.0, np.nan])
def test_a_site_that_evaluates_on_nothing_keeps_its_update_and_its_weight(api, loss, warnings):
    class WithoutValidation(Sites):
        def evaluate(self, index, number, model, config):
            return loss if index == 1 else self.loss(index, number, model)

        def validation_size(self, index):
            return 0 if index == 1 else 5

    run = api.run(ga(api), WithoutValidation(reporting=""))
    assert run.model["w"] == pytest.approx([1 / 3 + 0.025, 1 / 3, 1 / 3 - 0.025])
    assert warnings().count('"b" evaluated on no examples') == 1


def test_reported_losses_of_zero_get_a_warning(api, warnings):
    api.run(ga(api), Sites(loss=lambda index, *_: float(index != 1)))
    assert warnings().count("reports losses of exactly 0") == 1


def test_training_goes_on_when_the_global_models_loss_is_nan_everywhere(api, warnings):
    sites = Sites(
        trained=lambda index, number, _: {"w": np.eye(3, dtype="f")[index] * number},
        loss=lambda index, number, _: np.nan if number == 2 else 1.0,
    )
    assert api.run(ga(api), sites).model["w"] == pytest.approx([2 / 3] * 3)
    assert "NaN or infinite at every site" in warnings()


def configuring(api, every=1):
    """Return a base that gives each evaluate message a setting that its client needs."""

    class Configuring(api.flower.FedAvg):
        calls = 0

        def configure_evaluate(self, server_round, *arguments):
            self.calls += 1
            requests = (
                [] if server_round % every else super().configure_evaluate(server_round, *arguments)
            )
            for request in requests:
                (request[1].config if api is LEGACY else request.content["config"])["steps"] = 2
            return requests

    return Configuring(fraction_evaluate=0.7)


def needing_steps():
    return Sites(
        reporting="", evaluate=lambda i, n, model, c: c["steps"] * Sites().loss(i, n, model)
    )


@pytest.mark.parametrize("every", [1, 2])
def test_what_the_base_adds_to_the_evaluate_config_is_there_from_the_first_round(api, every):
    strategy = api.wrap(configuring(api, every), num_rounds=2)
    api.run(strategy, needing_steps())
    assert strategy.gaps == pytest.approx({"a": 0.6, "b": 0.2, "c": 0.1})
    assert strategy.base.calls == 2


def test_a_base_that_cannot_be_copied_shows_its_evaluate_config_a_round_later(api):
    def evaluate(index, number, model, config):
        if "steps" not in config:
            raise ConnectionError
        return Sites().loss(index, number, model)

    strategy = api.wrap(configuring(api), num_rounds=3)
    strategy.base.lock = threading.Lock()
    api.run(strategy, Sites(reporting="", evaluate=evaluate), 3)
    assert strategy.gaps == pytest.approx({"a": 0.3, "b": 0.1, "c": 0.05})


def test_each_node_is_asked_as_the_base_asks_it():
    class Personal(MESSAGE.flower.FedAvg):
        def configure_evaluate(self, server_round, arrays, config, grid):
            return [
                Message(
                    RecordDict(
                        {
                            "arrays": arrays,
                            "config": ConfigRecord({"fold": fold, "server-round": 0}),
                        }
                    ),
                    node,
                    "evaluate",
                )
                for fold, node in enumerate(grid.get_node_ids())
            ]

    sites = Sites(reporting="")
    MESSAGE.run(MESSAGE.wrap(Personal()), sites)
    folds = {(name, config["fold"]) for _, name, config in sites.evaluations}
    assert folds == {("a", 0), ("b", 1), ("c", 2)}
