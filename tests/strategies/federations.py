"""Scripted sites, and Flower's own round loops to run them on either API without Ray."""

from dataclasses import dataclass, field

import numpy as np
from flwr.app import Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import strategy as current

from fedsight.config.protocol import from_record, signed, to_record
from fedsight.ga import with_losses
from fedsight.strategies import GeneralizationAdjustment, LegacyGeneralizationAdjustment
from tests.support.local_grid import LocalGrid

NAMES = "abcde"
SIZES = (10, 10, 80, 50, 50)
GAPS = (0.30, 0.10, 0.05)


class Sites:
    """Site i always returns the i-th unit vector, so the global model spells out the weights."""

    def __init__(self, gaps=GAPS, reporting=NAMES, **overrides):
        self.gaps, self.reporting, self.count = gaps, reporting, len(gaps)
        self.initial = {"w": np.zeros(self.count, np.float32)}
        self.evaluations = []
        vars(self).update(overrides)

    def is_there(self, index, number):
        return True

    def trained(self, index, number, model):
        return model | {"w": np.eye(self.count, dtype=np.float32)[index]}

    def loss(self, index, number, model):
        return 1.0 + index + self.gaps[index] * float(model["w"][index] != 1)

    def size(self, index):
        return SIZES[index]

    def validation_size(self, index):
        return self.size(index)

    def fit(self, index, number, model):
        """Return the model, the metrics, and the two losses if the site reports them."""
        if not self.is_there(index, number):
            raise ConnectionError("gone")
        trained = self.trained(index, number, model)
        reports = NAMES[index] in self.reporting
        losses = [self.loss(index, number, m) for m in (model, trained) if reports]
        return trained, {"accuracy": float(index == 2)}, losses

    def evaluate(self, index, number, model, config):
        self.evaluations.append((number, NAMES[index], dict(config)))
        return self.loss(index, number, model)


TARGETS = np.array([[0, 0, 1.0], [0, 1, 0], [4, 4, 0]])


def quadratic(reporting="abc", **overrides):
    """Sites that go half of the way to their targets, so that the gaps change every round."""
    return Sites(
        reporting=reporting,
        trained=lambda index, _, model: {"w": (model["w"] + TARGETS[index]) / 2},
        loss=lambda index, _, model: float(np.sum((model["w"] - TARGETS[index]) ** 2)),
        **overrides,
    )


@dataclass
class Run:
    models: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)

    @property
    def model(self):
        return self.models[max(self.models)]


class MessageApi:
    name = "message"
    flower = current
    wrap = GeneralizationAdjustment
    metrics_hook = "train_metrics_aggr_fn"

    def base(self, kind, **options):
        kind = getattr(current, kind) if isinstance(kind, str) else kind
        return kind(**{"fraction_evaluate": 0} | options)

    def run(self, strategy, sites, rounds=2, **options):
        def app(message, context):
            try:
                return answer(message, context.node_config["partition-id"])
            except ConnectionError as error:
                return Message(Error(0, str(error)), reply_to=message)

        def answer(message, index):
            model, config = from_record(message.content["arrays"]), message.content["config"]
            count = {"num-examples": sites.size(index)}
            if message.metadata.message_type == "evaluate":
                loss = sites.evaluate(index, config["server-round"], model, config)
                count = {"num-examples": sites.validation_size(index)}
                metrics = MetricRecord(count | {"eval_loss": loss, "doubled": 2 * loss})
                return Message(RecordDict({"metrics": metrics}), reply_to=message)
            model, metrics, losses = sites.fit(index, config["server-round"], model)
            content = RecordDict({"arrays": to_record(model), "m": MetricRecord(count | metrics)})
            if losses:
                return with_losses(Message(content, reply_to=message), *losses, site=NAMES[index])
            return Message(signed(content, NAMES[index]), reply_to=message)

        run = Run()
        result = strategy.start(
            LocalGrid(app, sites.count),
            to_record(sites.initial),
            rounds,
            evaluate_fn=lambda number, arrays: run.models.update({number: from_record(arrays)}),
            **options,
        )
        run.metrics = result.train_metrics_clientapp
        return run


class LegacyApi:
    name = "legacy"
    flower = legacy
    wrap = LegacyGeneralizationAdjustment
    metrics_hook = "fit_metrics_aggregation_fn"

    def base(self, kind, **options):
        kind = getattr(legacy, kind) if isinstance(kind, str) else kind
        return kind(**{"fraction_evaluate": 0, self.metrics_hook: mean_accuracy} | options)

    def run(self, strategy, sites, rounds=2):
        manager, run = SimpleClientManager(), Run()
        for index in range(sites.count):
            manager.register(_Proxy(sites, index))

        def record(number, parameters):
            run.models[number] = dict(
                zip(sites.initial, parameters_to_ndarrays(parameters), strict=True)
            )

        strategy.evaluate = record
        history, _ = Server(client_manager=manager, strategy=strategy).fit(rounds, timeout=None)
        for key, values in history.metrics_distributed_fit.items():
            for number, value in values:
                run.metrics.setdefault(number, {})[key] = value
        return run


def mean_accuracy(results):
    return {"accuracy": sum(n * m["accuracy"] for n, m in results) / sum(n for n, _ in results)}


def initial_parameters(sites):
    return ndarrays_to_parameters(list(sites.initial.values()))


class _Client(NumPyClient):
    def __init__(self, sites, index, number):
        self.sites, self.index, self.number = sites, index, number

    def get_parameters(self, config):
        return list(self.sites.initial.values())

    def fit(self, parameters, config):
        model, metrics, losses = self.sites.fit(self.index, self.number, self._named(parameters))
        name = NAMES[self.index]
        metrics = (
            with_losses(metrics, *losses, site=name) if losses else metrics | {"site-name": name}
        )
        return list(model.values()), self.sites.size(self.index), metrics

    def evaluate(self, parameters, config):
        loss = self.sites.evaluate(self.index, self.number, self._named(parameters), config)
        return loss, self.sites.validation_size(self.index), {"doubled": 2 * loss}

    def _named(self, parameters):
        return dict(zip(self.sites.initial, parameters, strict=True))


class _Proxy(ClientProxy):
    def __init__(self, sites, index):
        super().__init__(str(index))
        self.client_in = lambda number: _Client(sites, index, number).to_client()

    def get_parameters(self, ins, timeout, group_id):
        return self.client_in(group_id).get_parameters(ins)

    def fit(self, ins, timeout, group_id):
        return self.client_in(group_id).fit(ins)

    def evaluate(self, ins, timeout, group_id):
        return self.client_in(group_id).evaluate(ins)

    get_properties = reconnect = None


APIS = MESSAGE, LEGACY = MessageApi(), LegacyApi()
