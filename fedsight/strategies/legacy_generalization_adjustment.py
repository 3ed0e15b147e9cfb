"""Generalization Adjustment around a strategy of Flower's legacy API, `flwr.server.strategy`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from logging import WARNING
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
)
from flwr.server import ClientManager
from flwr.server.strategy import Strategy

from fedsight.config import protocol
from fedsight.core.errors import InputError
from fedsight.strategies.flower_internals import ClientProxy, evaluate_at_clients
from fedsight.strategies.ga_round import Adjuster
from fedsight.strategies.log import log
from fedsight.strategies.replies import (
    NUMPY,
    Aggregate,
    Score,
    Update,
    add_once,
    common_items,
    counterpart,
    number_named,
    numbers_in,
    values_of,
)
from fedsight.strategies.reweighting import BaseTraits, counting_examples, setting_of

Config = dict[str, Scalar]
Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]

# The legacy API has no records, so a site's name is one of its fit metrics.
SITE_NAME_METRIC = "site-name"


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

    def __init__(
        self,
        base: Strategy,
        step_size: float = 0.05,
        *,
        num_rounds: int | None = None,
        decay: bool = True,
        min_weight: float = 0.0,
        max_weight: float = 1.0,
        loss_key: str | None = None,
        timeout: float = 3600,
        summed_losses: bool | None = None,
        validate: bool = True,
    ) -> None:
        if not isinstance(base, Strategy):
            raise InputError(
                f"The base cannot be {base!r}: pass an instance of a flwr.server.strategy, such "
                "as FedAvg(). For flwr.serverapp.strategy, use GeneralizationAdjustment."
            )
        super().__init__(
            base, step_size, num_rounds, decay, min_weight, max_weight, validate, summed_losses
        )
        self._step(1)  # Fails if the step cannot be known.
        self._evaluation = LegacyLossRequest(loss_key, timeout)
        self._requests: FitRequests | None = None

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Leave the first model to the base."""
        return self.base.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Let the base configure the round."""
        self._begin_round(server_round)
        instructions = self.base.configure_fit(server_round, parameters, client_manager)
        configs = {client.cid: dict(ins.config) for client, ins in instructions}
        self._requests = FitRequests(parameters, configs, client_manager)
        return instructions

    def aggregate_fit(
        self, server_round: int, results: Results, failures: Failures
    ) -> tuple[Parameters | None, Config]:
        """Adjust the weights by this round's gaps, and let the base aggregate with them."""
        requests, self._requests = self._requests, None
        if requests is None:
            raise InputError("GA has no round to aggregate. Call its configure_fit first.")
        if config_for := setting_of(self.base, "on_evaluate_config_fn"):
            self._evaluation.config = config_for(server_round)
        outcome = (results, failures)
        round_ = LegacyRound(
            server_round, self.base, requests, outcome, self._evaluation, self._traits
        )
        answered = {site: client.cid for site, client in round_.clients.items()}
        self._warn_of_absent(asked=requests.configs, answered=answered)
        result = self._run_round(round_)
        model = None if result.model is None else round_.encode(result.model)
        return model, dict(result.metrics or {})

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Leave evaluation to the base, and note its settings for GA's own evaluate messages."""
        instructions = self.base.configure_evaluate(server_round, parameters, client_manager)
        if self._traits.configures_evaluation:
            self._evaluation.note(instructions)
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


@dataclass
class LegacyLossRequest:
    """How to ask a client for a loss."""

    loss_key: str | None
    timeout: float
    config: Config | None = None
    # The latest config that a custom base wrote for each client, and for any other.
    by_client: dict[str, Config] = field(default_factory=dict)
    shared: Config = field(default_factory=dict)

    def note(self, instructions: list[tuple[ClientProxy, EvaluateIns]]) -> bool:
        """Keep the base's configs for GA's own evaluate messages, and tell if there were any."""
        if latest := {client.cid: dict(ins.config) for client, ins in instructions}:
            self.by_client |= latest
            self.shared = common_items(list(latest.values()))
        return bool(latest)

    def config_for(self, cid: str) -> Config:
        """Return what the base would ask of a client."""
        return (self.config or {}) | self.by_client.get(cid, self.shared)


@dataclass(frozen=True)
class FitRequests:
    """A round's global model, and the fit config of each client."""

    model: Parameters
    configs: dict[str, Config]
    clients: ClientManager


class LegacyRound:
    """The `RoundReplies` of a list of fit results."""

    def __init__(
        self,
        number: int,
        base: Strategy,
        requests: FitRequests,
        outcome: tuple[Results, Failures],
        evaluation: LegacyLossRequest,
        traits: BaseTraits,
    ) -> None:
        self.number = number
        self.knows_evaluate_config = evaluation.config is not None or number > 1
        self._is_custom = traits.is_custom
        self._requests = requests
        self._evaluation = evaluation
        # FedAvgAndroid has an encoding of its own.
        self._to_parameters = setting_of(base, "ndarrays_to_parameters")
        self._to_arrays = self._to_parameters and setting_of(base, "parameters_to_ndarrays")
        self._decoded: list[tuple[ArrayRecord, Parameters]] = []
        results, self._failures = outcome
        self._results: dict[str, tuple[ClientProxy, FitRes]] = {}
        for result in sorted(results, key=_site_name):
            add_once(self._results, _site_name(result), result)
        self.clients = {site: client for site, (client, _) in self._results.items()}
        self.global_model = self._decode(requests.model)
        self.updates = {
            site: Update(self._decode(fit.parameters), fit.num_examples, fit.metrics)
            for site, (_, fit) in self._results.items()
        }

    def learn_evaluation(self, base: Strategy, number: int) -> bool:
        """Note the evaluate messages that a base writes for a round, and tell if it writes any."""
        return self._evaluation.note(
            base.configure_evaluate(number, self._requests.model, self._requests.clients)
        )

    def evaluate(self, models: Mapping[str, ArrayRecord]) -> dict[str, Score | None]:
        """Send each site a model, and return the losses: None where it was scored on nothing."""
        instructions = []
        for site, model in models.items():
            client = self.clients[site]
            config = self._requests.configs[client.cid] | self._evaluation.config_for(client.cid)
            instructions.append((client, EvaluateIns(self.encode(model), config)))
        results, failures = evaluate_at_clients(instructions, self._evaluation.timeout, self.number)
        for failure in failures:
            reason = failure if isinstance(failure, BaseException) else failure[1].status.message
            log(WARNING, "A site failed to evaluate: %s", reason)

        site_at = {client.cid: site for site, client in self.clients.items()}
        key, hint = self._evaluation.loss_key, "Set GA's loss_key to one of them, or to None."
        losses: dict[str, Score | None] = {}
        for client, result in results:
            site = site_at[client.cid]
            if result.num_examples == 0:
                losses[site] = None
            else:
                loss = number_named(key, result.metrics, site, hint) if key else result.loss
                losses[site] = Score(loss, result.num_examples)
        return losses

    def aggregate(self, base: Strategy, updates: Mapping[str, Update]) -> Aggregate:
        """Let a base aggregate these updates in place of the ones that came."""
        results, counts = [], {}
        for site, update in updates.items():
            client, fit = self._results[site]
            rewritten = replace(
                fit,
                parameters=self.encode(self._as_floats(update.model)),
                num_examples=cast(int, update.weight),  # On the server a float serves as well.
                metrics=dict(fit.metrics),
            )
            results.append((client, rewritten))
            counts[id(rewritten.metrics)] = fit.num_examples

        def restore(entry: tuple[int, Config]) -> tuple[int, Config]:
            weight, metrics = entry
            return counts.get(id(metrics), weight), metrics

        with counting_examples(base, "fit_metrics_aggregation_fn", restore):
            model, metrics = base.aggregate_fit(self.number, results, list(self._failures))
        return Aggregate(None if model is None else self._decode(model), metrics)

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
                former = counterpart(self.global_model, name, values)
                if not self._is_custom or (former is not None and former.dtype.kind in "iub"):
                    floats[name] = values.astype(np.float64)
        return ArrayRecord({**model, **protocol.to_record(floats)}) if floats else model


def _site_name(result: tuple[ClientProxy, FitRes]) -> str:
    client, fit = result
    return str(fit.metrics.get(SITE_NAME_METRIC, f"node {client.cid}"))


def _as_array(tensor: bytes) -> Array:
    unread = Array(dtype="", shape=(), stype=NUMPY, data=tensor)
    values = values_of(unread)
    if values is None:
        return unread
    return Array(dtype=str(values.dtype), shape=values.shape, stype=NUMPY, data=tensor)
