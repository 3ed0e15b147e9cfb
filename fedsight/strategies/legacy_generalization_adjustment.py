"""Generalization Adjustment around a strategy of Flower's legacy API, `flwr.server.strategy`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from logging import WARNING
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.strategy import Strategy

from fedsight.config.protocol import ARRAYS, CONFIG
from fedsight.core.errors import InputError
from fedsight.strategies.flower_internals import ClientProxy, evaluate_at_clients
from fedsight.strategies.ga_round import TIMEOUT, Adjuster
from fedsight.strategies.log import log
from fedsight.strategies.replies import (
    NUMPY,
    Aggregate,
    Metrics,
    Request,
    Round,
    Update,
    Updates,
    by_name,
    counterpart,
    number_named,
    numbers_in,
    values_of,
    with_arrays,
)
from fedsight.strategies.reweighting import counting_examples, setting_of

Config = dict[str, Scalar]
Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]

# The legacy API has no records, so a site's name is one of its fit metrics.
SITE_NAME_METRIC = "site-name"


@dataclass(eq=False, repr=False)
class LegacyGeneralizationAdjustment(Adjuster, Strategy):
    """`GeneralizationAdjustment` for the legacy API, with the same parameters but for these.

    Parameters
    ----------
    num_rounds
        The length of the whole run, which a legacy strategy is never told. Needed if `decay` is on.
    loss_key
        One of the metrics of the client's `evaluate`, to use in place of the loss that it returns.
    timeout
        How many seconds GA waits for the answers to its own evaluate messages.

    Examples
    --------
    >>> from flwr.server.strategy import FedAvg
    >>> strategy = LegacyGeneralizationAdjustment(FedAvg(), num_rounds=40)
    """

    base: Strategy
    timeout: float = field(default=TIMEOUT, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.base, Strategy):
            raise InputError(
                f"The base cannot be {self.base!r}: pass an instance of a flwr.server.strategy, "
                "such as FedAvg(). For flwr.serverapp.strategy, use GeneralizationAdjustment."
            )
        super().__post_init__()
        self._step(1)  # Fails if the step cannot be known.
        self._collector.timeout = self.timeout
        self._round: LegacyRound | None = None

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Leave the first model to the base."""
        return self.base.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Let the base configure the round."""
        self._begin_round(server_round)
        instructions = self.base.configure_fit(server_round, parameters, client_manager)
        self._round = LegacyRound(
            self.base, server_round, parameters, client_manager, self._traits.is_custom
        )
        self._round.requests = _contents(instructions)
        return instructions

    def aggregate_fit(
        self, server_round: int, results: Results, failures: Failures
    ) -> tuple[Parameters | None, Config]:
        """Adjust the weights by this round's gaps, and let the base aggregate with them."""
        round_, self._round = self._round, None
        if round_ is None:
            raise InputError("GA has no round to aggregate. Call its configure_fit first.")
        if config_for := setting_of(self.base, "on_evaluate_config_fn"):
            self._collector.config = config_for(server_round)
        round_.receive(results, failures)
        model, metrics = self._run_round(round_)
        return None if model is None else round_.encode(model), dict(metrics or {})

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Leave evaluation to the base, and note its settings for GA's own evaluate messages."""
        instructions = self.base.configure_evaluate(server_round, parameters, client_manager)
        self._collector.note(_templates(instructions))
        return instructions

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Config]:
        """Leave evaluation to the base."""
        return self.base.aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Config] | None:
        """Leave evaluation on the server to the base."""
        return self.base.evaluate(server_round, parameters)


class LegacyRound(Round):
    """A round of the legacy API, in which a model's arrays are named by their positions."""

    def __init__(
        self,
        base: Strategy,
        number: int,
        model: Parameters,
        clients: ClientManager,
        is_custom: bool,
    ) -> None:
        self.base, self.number, self.own_config = base, number, {}
        self._clients, self._is_custom = clients, is_custom
        # FedAvgAndroid has an encoding of its own.
        self._to_parameters = setting_of(base, "ndarrays_to_parameters")
        self._to_arrays = self._to_parameters and setting_of(base, "parameters_to_ndarrays")
        self._decoded: list[tuple[ArrayRecord, Parameters]] = []
        self.sent_model = self._decode(model)

    def receive(self, results: Results, failures: Failures) -> None:
        """Read the fit results."""
        self._results, self._failures, self.updates = by_name(results, _site_name), failures, {}
        for site, (client, fit) in self._results.items():
            model, count = self._decode(fit.parameters), fit.num_examples
            self.updates[site] = Update(client.cid, model, count, count, fit.metrics)

    def evaluation_by(self, base: Any, number: int, config: Metrics) -> dict[Hashable, Request]:
        """Return the evaluate messages that a copy of the base writes for a round, by node."""
        model = self.encode(self.sent_model)
        return _templates(base.configure_evaluate(number, model, self._clients))

    def evaluate(
        self, requests: Mapping[str, Request], loss_key: str | None, timeout: float
    ) -> Iterator[tuple[str, float, float]]:
        """Send each site its request. Yield those that answer, with their losses and counts."""
        instructions = []
        for site, (content, _) in requests.items():
            model, config = content.array_records[ARRAYS], cast(Config, dict(content[CONFIG]))
            instructions.append((self._results[site][0], EvaluateIns(self.encode(model), config)))
        results, failures = evaluate_at_clients(instructions, timeout, self.number)
        for failure in failures:
            reason = failure if isinstance(failure, BaseException) else failure[1].status.message
            log(WARNING, "A site failed to evaluate: %s", reason)

        site_at = {update.node: site for site, update in self.updates.items()}
        for client, result in results:
            site, loss = site_at[client.cid], result.loss
            if loss_key and result.num_examples:
                hint = "Set GA's loss_key to one of them, or to None."
                loss = number_named(loss_key, result.metrics, site, hint)
            yield site, loss, result.num_examples

    def aggregate(self, base: Any, updates: Updates) -> Aggregate:
        """Let the base, or a copy of it, aggregate these updates in place of the ones that came."""
        results, counts = [], {}
        for site, update in updates.items():
            client, fit = self._results[site]
            model, metrics = self.encode(self._as_floats(update.model)), dict(fit.metrics)
            # On the server, a float serves as well as a count.
            results.append((client, FitRes(fit.status, model, cast(int, update.weight), metrics)))
            counts[id(metrics)] = fit.num_examples

        def restore(entry: tuple[int, Config]) -> tuple[int, Config]:
            weight, metrics = entry
            return counts.get(id(metrics), weight), metrics

        with counting_examples(base, "fit_metrics_aggregation_fn", restore):
            made, metrics = base.aggregate_fit(self.number, results, list(self._failures))
        return Aggregate(None if made is None else self._decode(made), metrics)

    def encode(self, model: ArrayRecord) -> Parameters:
        """Return a model as the legacy API sends it, and in its own bytes if GA changed nothing."""
        for decoded, parameters in self._decoded:
            if decoded is model:
                return replace(parameters, tensors=list(parameters.tensors))
        if self._to_arrays:
            return cast(Parameters, self._to_parameters(model.to_numpy_ndarrays()))
        return Parameters([array.data for array in model.values()], NUMPY)

    def _decode(self, parameters: Parameters) -> ArrayRecord:
        """Name the tensors by their positions. Those that GA cannot read keep their bytes."""
        arrays = [_as_array(tensor) for tensor in parameters.tensors]
        if self._to_arrays:
            with suppress(ValueError):
                arrays = [Array(np.asarray(a, order="C")) for a in self._to_arrays(parameters)]
        model = ArrayRecord({str(position): array for position, array in enumerate(arrays)})
        self._decoded.append((model, parameters))
        return model

    def _as_floats(self, model: ArrayRecord) -> ArrayRecord:
        """Widen integers, before which FedAvg would round each weight to 0.

        Those that the global model does not have may be the code of a custom base.
        """
        floats = {}
        for name, values in numbers_in(model):
            if values.dtype.kind in "iub":
                former = counterpart(self.sent_model, name, values)
                if not self._is_custom or (former is not None and former.dtype.kind in "iub"):
                    floats[name] = values.astype(np.float64)
        return with_arrays(model, floats)


def _contents(
    instructions: Sequence[tuple[ClientProxy, FitIns | EvaluateIns]],
) -> dict[Hashable, RecordDict]:
    """Return the configs as the Message API would carry them, by node."""
    return {c.cid: RecordDict({CONFIG: ConfigRecord(dict(ins.config))}) for c, ins in instructions}


def _templates(instructions: list[tuple[ClientProxy, EvaluateIns]]) -> dict[Hashable, Request]:
    return {node: Request(content) for node, content in _contents(instructions).items()}


def _site_name(result: tuple[ClientProxy, FitRes]) -> str:
    client, fit = result
    return str(fit.metrics.get(SITE_NAME_METRIC, f"node {client.cid}"))


def _as_array(tensor: bytes) -> Array:
    unread = Array(dtype="", shape=(), stype=NUMPY, data=tensor)
    values = values_of(unread)
    if values is None:
        return unread
    return Array(dtype=str(values.dtype), shape=values.shape, stype=NUMPY, data=tensor)
