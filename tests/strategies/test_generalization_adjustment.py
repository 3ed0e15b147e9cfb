import flwr
import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower

from fedsight.config.protocol import from_record, to_record
from fedsight.core.errors import InputError, RunError
from fedsight.strategies import GeneralizationAdjustment
from tests.support.local_grid import LocalGrid

NAMES = ("a", "b", "c")
SIZES = (10, 10, 80)
GAPS = (0.30, 0.10, 0.05)
INITIAL = {"w": np.zeros(3, np.float32), "batches": np.array(0), "half": np.zeros(1, np.float16)}


def scripted_sites(edit=lambda index, metrics: None, names=NAMES, failing=()):
    """Site i always returns the i-th unit vector, so the global model spells out the weights."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        index = context.node_config["partition-id"]
        if index in failing:
            return Message(Error(0, "broken"), reply_to=message)
        arrays = {"w": np.eye(3, dtype=np.float32)[index], "batches": np.array(7 + index)}
        metrics = {
            "num-examples": SIZES[index],
            "loss-before": 1 + index + GAPS[index],
            "loss-after": 1.0 + index,
            "accuracy": float(index == 2),
        }
        edit(index, metrics)
        content = RecordDict(
            {"arrays": to_record(INITIAL | arrays), "metrics": MetricRecord(metrics)}
        )
        if names:
            content["site"] = ConfigRecord({"name": names[index]})
        return Message(content, reply_to=message)

    return app


def run(app=None, rounds=2, shuffle=0, base=flower.FedAvg):
    strategy = GeneralizationAdjustment(base(fraction_evaluate=0))
    grid = LocalGrid(app or scripted_sites(), 3, shuffle=shuffle)
    models = {}
    result = strategy.start(
        grid,
        to_record(INITIAL),
        rounds,
        evaluate_fn=lambda number, arrays: models.update({number: from_record(arrays)}),
    )
    return strategy, result, models, grid


def test_worked_example_through_start():
    strategy, _, models, grid = run(rounds=40)
    assert models[1]["w"] == pytest.approx([1 / 3] * 3)
    # Flower's round 2 is the paper's round 1, and its weights apply to that same round's models.
    assert models[2]["w"] == pytest.approx([0.382083, 0.317083, 0.300833], abs=1e-6)
    assert strategy.gaps == pytest.approx(dict(zip(NAMES, GAPS, strict=True)))
    assert list(strategy.weights.values()) == pytest.approx(models[40]["w"], abs=1e-6)
    assert grid.exchanges == ["train"] * 40


def test_the_gap_uses_the_local_loss_of_the_round_before():
    calls = []

    def improve(index, metrics):
        calls.append(index)
        metrics["loss-after"] -= 0.5 * (index == 0) * calls.count(index)

    assert run(scripted_sites(improve))[0].gaps["a"] == pytest.approx(0.30 + 0.5)


@pytest.mark.parametrize("base", [flower.FedAvg, flower.FedAdam, flower.FedAvgM])
def test_every_array_keeps_its_dtype_and_shape(base):
    if base is flower.FedAdam and flwr.__version__ == "1.26.1":
        pytest.skip("this FedAdam fails on an array without dimensions, with or without GA")
    model = run(base=base)[2][2]
    assert {name: (a.dtype, a.shape) for name, a in model.items()} == {
        name: (a.dtype, a.shape) for name, a in INITIAL.items()
    }


def test_an_integer_is_rounded_and_not_truncated():
    assert run()[2][2]["batches"] == 8  # The weighted mean is 7.96.


def test_the_order_of_replies_changes_no_bit():
    def noisy(message, context, call_next):
        reply = call_next(message, context)
        noise = np.random.default_rng(context.node_config["partition-id"]).normal(size=500)
        reply.content["arrays"].update(to_record({"w": noise.astype(np.float32)}))
        return reply

    def app(message, context):
        return noisy(message, context, scripted_sites())

    assert len({run(app, shuffle=shuffle)[2][2]["w"].tobytes() for shuffle in range(8)}) == 1


def test_metrics_stay_weighted_by_the_number_of_images():
    assert run()[1].train_metrics_clientapp[2]["accuracy"] == pytest.approx(0.8)


def test_sites_without_names_are_told_apart_by_node():
    strategy, _, models, grid = run(scripted_sites(names=None))
    assert set(strategy.weights) == {f"node {node_id}" for node_id in grid.get_node_ids()}
    assert models[2]["w"][0] == pytest.approx(1 / 3 + 0.025)


def test_a_second_start_begins_from_equal_weights():
    strategy, first, _, grid = run()
    assert strategy.start(grid, to_record(INITIAL), 2).arrays == first.arrays


def test_a_run_in_which_every_site_fails_is_an_error():
    with pytest.raises(RunError, match="No round made a model"):
        run(scripted_sites(failing=[0, 1, 2]))


def test_a_missing_loss_is_an_error_that_lists_what_came():
    with pytest.raises(RunError, match='"a" has no number called "loss-after", only: num-examples'):
        run(scripted_sites(lambda index, metrics: metrics.pop("loss-after")))


def test_two_nodes_may_not_share_a_name():
    with pytest.raises(RunError, match='Two nodes call themselves "a"'):
        run(scripted_sites(names=("a", "a", "c")))


@pytest.mark.parametrize("base", [flower.FedAvg, None])
def test_a_base_that_is_no_strategy_is_refused(base):
    with pytest.raises(InputError, match="pass an instance"):
        GeneralizationAdjustment(base)


@pytest.mark.parametrize("step_size", [-0.1, 1, float("nan")])
def test_a_step_size_out_of_range_is_refused(step_size):
    with pytest.raises(InputError, match="step_size cannot be"):
        GeneralizationAdjustment(flower.FedAvg(), step_size)
