"""Generalization Adjustment (Zhang et al., CVPR 2023) around another strategy.

This module connects GA's round, in ga_round.py, to the messages of `flwr.serverapp`.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedsight.config import protocol
from fedsight.core.errors import InputError, RunError
from fedsight.strategies.ga_round import TIMEOUT, Adjuster
from fedsight.strategies.log import log
from fedsight.strategies.replies import (
    Aggregate,
    Metrics,
    Request,
    Round,
    Update,
    Updates,
    by_site,
    metrics_of,
    number_named,
    record_name,
)
from fedsight.strategies.reweighting import counting_examples, setting_of

# What a loop of rounds calls.
_HOOKS = Strategy.__abstractmethods__


@dataclass(eq=False, repr=False)
class GeneralizationAdjustment(Adjuster, Strategy):
    """Re-weight the sites each round, towards those that the global model serves worst.

    A site's gap is the global model's loss on its images, less the loss of the model that it
    trained the round before. GA asks for the two in ordinary evaluate messages, unless the train
    reply has them already: see `fedsight.ga.with_losses`, which can also name the site.

    Parameters
    ----------
    base
        Samples the nodes, and aggregates with GA's weights in place of the counts of examples.
        One in which more weight would not mean more influence is refused.
    step_size
        The most weight that a site gains in a round.
    num_rounds
        The length of the run. Needed only where something other than `start` drives the rounds.
    decay
        Whether the step falls linearly over the run, as in the paper.
    min_weight, max_weight
        A floor and a cap on each site's weight. The weights of all sites sum to 1.
    loss_key
        The name of the loss in the client's evaluate reply.
    summed_losses
        Whether the clients report sums over their examples, which GA then divides by the counts.
        By default it tells from the first losses.
    validate
        Whether GA checks the replies, the aggregated model, and that the base follows the weights.
        Turn it off only if your app has made these checks itself.

    Examples
    --------
    >>> from flwr.serverapp.strategy import FedAvg
    >>> strategy = GeneralizationAdjustment(FedAvg(), step_size=0.05)
    >>> strategy.state_dict()  # For a checkpoint. `load_state_dict` takes it back.
    {'weights': {}, 'gaps': {}, 'local_losses': {}, 'round': 0}
    """

    base: Strategy
    loss_key: str = field(default="eval_loss", kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.base, Strategy):
            raise InputError(
                f"The base cannot be {self.base!r}: pass an instance of a flwr.serverapp.strategy, "
                "such as FedAvg(). For flwr.server.strategy, use LegacyGeneralizationAdjustment."
            )
        super().__post_init__()
        self._round: MessageRound | None = None
        self._made_model: list[bool] = []  # One entry for each round since `start`.
        self._last_round: int | None = None

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the rounds. It takes the arguments of the base's `start`.

        The weights start equal, unless `load_state_dict` has just been called. Then `num_rounds`
        is the number of rounds that are left.

        A base that has a `start` of its own runs it, with all that it saves and logs.
        """
        start, arguments = self.base.start, _arguments_of(self.base.start, args, kwargs)
        self._round, self._made_model, self._last_round = None, [], arguments.get("num_rounds")
        self.num_rounds = self._last_round or self.num_rounds
        self._begin_run()
        self._collector.config = arguments.get("evaluate_config") or {}
        self._collector.timeout = arguments.get("timeout", TIMEOUT)

        is_own = type(self.base).start is not Strategy.start
        if is_own:
            own = {hook: vars(self.base).get(hook) for hook in _HOOKS}
            with _replacing(self.base, {hook: partial(self._relay, hook, own) for hook in _HOOKS}):
                result = start(*args, **kwargs)
        else:
            result = super().start(*args, **kwargs)

        if self._is_resuming and not self._last_round:
            return result  # The run had no rounds left.
        if is_own and not self._made_model:
            name = type(self.base).__name__
            bypassed = f"GA took no part, since {name}'s start never called self.aggregate_train."
            if self._round:
                raise InputError(f"{bypassed} Move its aggregation into that method.")
            log(WARNING, bypassed)  # It may have resumed a run that had no rounds left.
        elif not any(self._made_model):
            raise RunError("No round made a model. The log above has the sites' errors.")
        return result

    def _relay(self, hook: str, own: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call from the base's `start`. GA's own calls meanwhile reach the base."""
        with _replacing(self.base, own):
            return getattr(self, hook)(*args, **kwargs)

    def summary(self) -> None:
        """Log the settings, and those of the base."""
        log(INFO, "\t├──> GA over %s, step size %s", type(self.base).__name__, self.step_size)
        self.base.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Let the base configure the round."""
        self._begin_round(server_round, self._last_round)
        messages = list(self.base.configure_train(server_round, arrays, config, grid))
        self._round = MessageRound(self.base, server_round, arrays, messages, grid)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Adjust the weights by this round's gaps, and let the base aggregate with them."""
        round_, self._round = self._round, None
        if round_ is None:
            raise InputError("GA has no round to aggregate. Call its configure_train first.")
        round_.receive(list(replies))
        model, metrics = self._run_round(round_)
        self._made_model.append(bool(model))
        return model, None if metrics is None else MetricRecord(dict(metrics))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Leave evaluation to the base, and note its settings for GA's own evaluate messages."""
        messages = list(self.base.configure_evaluate(server_round, arrays, config, grid))
        self._collector.config = config
        self._collector.note(_templates(messages, arrays))
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Leave evaluation to the base."""
        return self.base.aggregate_evaluate(server_round, replies)


class MessageRound(Round):
    """A round of `flwr.serverapp`'s messages."""

    def __init__(
        self, base: Strategy, number: int, model: ArrayRecord, messages: list[Message], grid: Grid
    ) -> None:
        self.base, self.number, self.sent_model, self._grid = base, number, model, grid
        self.requests = {m.metadata.dst_node_id: RecordDict(dict(m.content)) for m in messages}
        self.own_config = {protocol.SERVER_ROUND: number}
        self._weight_key = setting_of(base, "weighted_by_key", protocol.NUM_EXAMPLES)
        self._model_key = setting_of(base, "arrayrecord_key", protocol.ARRAYS)

    def receive(self, replies: list[Message]) -> None:
        """Read the train replies."""
        self._failures = [reply for reply in replies if reply.has_error()]
        self._replies, self.updates = by_site(replies), {}
        for site, reply in self._replies.items():
            records, metrics = dict(reply.content.array_records), metrics_of(reply)
            if not records:
                raise RunError(f'The train reply of "{site}" holds no ArrayRecord. Send the model.')
            model = records.pop(record_name(self._model_key, records))
            hint = "Add it to the client's MetricRecord, or set the base's weighted_by_key."
            node, count = (
                reply.metadata.src_node_id,
                number_named(self._weight_key, metrics, site, hint),
            )
            self.updates[site] = Update(node, model, count, count, metrics, [*records.values()])

    def evaluation_by(self, base: Any, number: int, config: Metrics) -> dict[Hashable, Request]:
        """Return the evaluate messages that a copy of the base writes for a round, by node."""
        model, config = self.sent_model, ConfigRecord(dict(config))
        return _templates(base.configure_evaluate(number, model, config, self._grid), model)

    def evaluate(
        self, requests: Mapping[str, Request], loss_key: str | None, timeout: float
    ) -> Iterator[tuple[str, float, float]]:
        """Send each site its request. Yield those that answer, with their losses and counts."""
        site_at = {self._replies[site].metadata.src_node_id: site for site in requests}
        messages = [
            Message(requests[site].content, node, requests[site].message_type)
            for node, site in site_at.items()
        ]
        for reply in self._grid.send_and_receive(messages, timeout=timeout):
            site = site_at.get(reply.metadata.src_node_id, "A lost node")
            if reply.has_error():
                log(WARNING, "%s failed to evaluate: %s", site, reply.error.reason)
                continue
            metrics = metrics_of(reply)
            counts = [metrics.get(key) for key in (protocol.NUM_EXAMPLES, self._weight_key)]
            if 0 in counts:
                yield site, 0, 0
                continue
            hint = "Set GA's loss_key to the name of the loss in the client's evaluate reply."
            given = (count for count in counts if isinstance(count, int | float))
            count = next(given, self.updates[site].examples)
            yield site, number_named(str(loss_key), metrics, site, hint), count

    def aggregate(self, base: Any, updates: Updates) -> Aggregate:
        """Let the base, or a copy of it, aggregate these updates in place of the ones that came."""
        replies, counted = [], {}
        for site, update in updates.items():
            # The base may empty the records of this copy. The arrays themselves are shared.
            reply = copy.copy(self._replies[site])
            arrays = dict(reply.content.array_records)
            arrays[record_name(self._model_key, arrays)] = update.model
            records = {name: ArrayRecord(dict(record)) for name, record in arrays.items()}
            (metrics_key,) = reply.content.metric_records
            metrics = MetricRecord({**update.metrics, self._weight_key: update.weight})
            reply.content = RecordDict({**reply.content, **records, metrics_key: metrics})
            replies.append(reply)
            counted[id(metrics)] = MetricRecord({**metrics, self._weight_key: update.examples})

        def restore(content: RecordDict) -> RecordDict:
            return RecordDict({name: counted.get(id(r), r) for name, r in content.items()})

        with counting_examples(base, "train_metrics_aggr_fn", restore):
            # The base sees the failures too: whether to go on after one is its decision.
            return Aggregate(*base.aggregate_train(self.number, [*replies, *self._failures]))


def _templates(messages: Iterable[Message], model: ArrayRecord) -> dict[Hashable, Request]:
    """Return evaluate messages with only the model's place, so that old models do not pile up."""
    return {
        message.metadata.dst_node_id: Request(
            RecordDict({n: ArrayRecord() if r is model else r for n, r in message.content.items()}),
            message.metadata.message_type,
        )
        for message in messages
    }


def _arguments_of(
    start: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call of `start` by name."""
    signature = inspect.signature(start)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"GA's start takes the arguments of {start.__qualname__}, which refuses these: {error}."
        ) from None
    bound.apply_defaults()
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if not kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        return bound.arguments
    # What `*args` and `**kwargs` take in is on its way to Flower's `start`.
    _, *flowers = inspect.signature(Strategy.start).parameters.values()
    passed_on = {p.name: p.default for p in flowers if p.default is not p.empty}
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        passed_on |= {p.name: value for p, value in zip(flowers, args, strict=False)}
    return {**passed_on, **kwargs, **bound.arguments}


@contextmanager
def _replacing(base: Strategy, methods: Mapping[str, Any]) -> Iterator[None]:
    """While this lasts, one strategy has these methods. None stands for that of its class."""

    def install(attributes: Mapping[str, Any]) -> None:
        for name, method in attributes.items():
            vars(base).pop(name, None)
            if method is not None:
                vars(base)[name] = method

    former = {name: vars(base).get(name) for name in methods}
    install(methods)
    try:
        yield
    finally:
        install(former)
