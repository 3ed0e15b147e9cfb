"""Each base's rule at the server, by hand. "w" is a parameter and "mean" a BatchNorm statistic."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedsight.config import protocol
from fedsight.server_app.aggregation import Aggregation
from fedsight.server_app.sums import OpenSums
from fedsight.strategies import GeneralizationAdjustment
from fedsight.training.bases.fedavg import Averaging
from fedsight.training.bases.fedcsa import FedCsa
from fedsight.training.bases.fednova import FedNova
from fedsight.training.bases.scaffold import Scaffold
from tests.support.local_grid import LocalGrid

SITE_AT = {}
START = {"w": np.float32([10]), "mean": np.float32([0]), "count": np.array(0)}
TRAINED = [
    ({"w": np.float32([9]), "mean": np.float32([4]), "count": np.array(1)}, 1, 1),
    ({"w": np.float32([5]), "mean": np.float32([8]), "count": np.array(2)}, 3, 2),
]


def strategy_of(kind, parameters, momentum=0.5, rate=0.1):
    """With momentum ½, one step counts as 1 and two steps as 2.5."""
    recipe = SimpleNamespace(learning_rate_in=lambda _: rate, stage=str)
    return Aggregation(kind(parameters, momentum), OpenSums(), recipe, SITE_AT.get)


def one_round(strategy, model, train, number=1):
    """`train` maps a site's index and its request to its arrays and metrics, or to None."""
    app = ClientApp()

    @app.train()
    def answer(message, context):
        index = context.node_config["partition-id"]
        arrays, metrics = train(index, message.content) or ({}, {})
        records = {"arrays": protocol.to_record(arrays), "metrics": MetricRecord(metrics)}
        return Message(protocol.signed(RecordDict(records), f"site {index}"), reply_to=message)

    grid = LocalGrid(app, 2)
    SITE_AT.update({node: f"site {i}" for i, node in enumerate(grid.get_node_ids())})
    requests = strategy.configure_train(number, protocol.to_record(model), ConfigRecord(), grid)
    replies = [reply for reply in grid.send_and_receive(requests) if reply.content["arrays"]]
    return protocol.from_record(strategy.aggregate_train(number, replies)[0])


def fixed(index, _):
    arrays, images, steps = TRAINED[index]
    return arrays, {"num-examples": images, "local-steps": steps}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Averaging, 6),
        (Scaffold, 6),
        # 10 − (¼·1 + ¾·2.5)(¼·1/1 + ¾·5/2.5)
        (FedNova, 10 - 2.125 * 1.75),
    ],
)
def test_parameters_follow_the_rule_and_buffers_are_only_averaged(kind, expected):
    model = one_round(strategy_of(kind, ["w"]), START, fixed)
    assert model == {"w": pytest.approx([expected]), "mean": [7], "count": 2}
    assert {name: a.dtype for name, a in model.items()} == {n: a.dtype for n, a in START.items()}


def test_fedcsa_weights_each_row_of_the_head_by_its_class():
    def train(index, _):
        value = [0.0, 12][index]
        head = {"head.weight": np.full((4, 2), value), "head.bias": np.full(4, value)}
        counts = [[3, 1, 0, 0], [0, 6, 6, 0]][index]
        metrics = {"num-examples": sum(counts), "class-counts": counts}
        return head | {"mean": np.array([value])}, metrics

    model = one_round(strategy_of(FedCsa, []), train(0, None)[0], train)
    # Class 1: ¼·¼ against ¾·½. No site has class 3.
    rows = [0, 12 * 6 / 7, 12, 9]
    assert model["head.bias"] == pytest.approx(rows)
    assert model["head.weight"] == pytest.approx(np.array([rows, rows]).T)
    assert model["mean"] == [9]


def test_scaffolds_variates_by_hand_with_a_site_absent():
    corrections = []

    def train(index, request):
        sent = protocol.from_record(request.array_records.get("correction", {}))
        corrections.append((index, {name: a.item() for name, a in sent.items()}))
        return None if len(corrections) in (3, 4) and index == 1 else fixed(index, request)

    strategy = strategy_of(Scaffold, ["w"])
    for number in (1, 2, 3):
        one_round(strategy, START, train, number)
    first, second, third = (dict(corrections[start : start + 2]) for start in (0, 2, 4))
    assert first == {0: {}, 1: {}}
    # c₀ = 1/0.1 and c₁ = 5/0.25, so c = ¼·10 + ¾·20 = 17.5.
    assert second == {0: {"w": pytest.approx(7.5)}, 1: {"w": pytest.approx(-2.5)}}
    # Then c₀ = 10 − 17.5 + 10 and c₁ stays, so c = ¼·2.5 + ¾·20 = 15.625.
    assert third == {0: {"w": pytest.approx(13.125)}, 1: {"w": pytest.approx(-4.375)}}


@pytest.mark.parametrize("kind", [FedNova, Scaffold])
@pytest.mark.parametrize("with_ga", [False, True])
def test_the_model_settles_where_the_weights_say_however_the_steps_differ(kind, with_ga):
    """Site i's loss is ½(w − i)², and site 1 takes five times the steps."""
    rate, rounds = (0.004, 250) if kind is FedNova else (0.1, 30)

    def train(index, request):
        w, steps = request["arrays"]["w"].numpy(), [2, 10][index]
        correction = request["correction"]["w"].numpy() if "correction" in request else 0
        for _ in range(steps):
            w = w - rate * (w - index + correction)
        losses = {"loss-before": float(index == 0), "loss-after": 0.0}
        return {"w": w}, {"num-examples": 1, "local-steps": steps, **losses}

    strategy, model = strategy_of(kind, ["w"], 0, rate), {"w": np.array([0.35])}
    if with_ga:  # Site 0's gap is always the larger, until it has the most weight that it may.
        strategy = GeneralizationAdjustment(
            strategy, 0.2, decay=False, max_weight=0.8, validate=False
        )
    for number in range(1, rounds + 1):
        model = one_round(strategy, model, train, number)
    assert model["w"] == pytest.approx([0.2 if with_ga else 0.5], abs=0.012)
