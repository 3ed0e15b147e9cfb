"""Generalization Adjustment (Zhang et al., CVPR 2023) around another strategy.

This module connects GA's round, in ga_round.py, to the messages of `flwr.serverapp`.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedsight.config import protocol
from fedsight.core.errors import InputError, RunError
from fedsight.strategies.ga_round import Adjuster
from fedsight.strategies.log import log
from fedsight.strategies.replies import (
    Aggregate,
    Score,
    Update,
    by_site,
    common_items,
    metrics_of,
    number_named,
)
from fedsight.strategies.reweighting import counting_examples, setting_of

# What a loop of rounds calls.
_HOOKS = (
    "summary",
    "configure_train",
    "aggregate_train",
    "configure_evaluate",
    "aggregate_evaluate",
)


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

    def __init__(
        self,
        base: Strategy,
        step_size: float = 0.05,
        *,
        num_rounds: int | None = None,
        decay: bool = True,
        min_weight: float = 0.0,
        max_weight: float = 1.0,
        loss_key: str = "eval_loss",
        summed_losses: bool | None = None,
        validate: bool = True,
    ) -> None:
        if not isinstance(base, Strategy):
            raise InputError(
                f"The base cannot be {base!r}: pass an instance of a flwr.serverapp.strategy, such "
                "as FedAvg(). For flwr.server.strategy, use LegacyGeneralizationAdjustment."
            )
        super().__init__(
            base, step_size, num_rounds, decay, min_weight, max_weight, validate, summed_losses
        )
        self._evaluation = LossRequest(loss_key)
        self._requests: TrainRequests | None = None
        self._has_aggregated = self._has_model = False
        self._last_round: int | None = None

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the rounds. It takes the arguments of the base's `start`.

        The weights start equal, unless `load_state_dict` has just been called. Then `num_rounds`
        is the number of rounds that are left.

        A base that has a `start` of its own runs it, with all that it saves and logs.
        """
        start, name = self.base.start, type(self.base).__name__
        is_own = type(self.base).start is not Strategy.start
        try:
            settings = _arguments_of(start, args, kwargs)
        except TypeError as error:
            settings, is_own = _arguments_of(super().start, args, kwargs), False
            log(
                WARNING,
                "GA runs Flower's rounds, not %s's own start, which refuses these arguments: %s.",
                name,
                error,
            )
        self._last_round = settings.get("num_rounds")
        self.num_rounds = self._last_round or self.num_rounds
        self._begin_run()
        self._requests, self._has_aggregated, self._has_model = None, False, False
        self._evaluation = LossRequest(
            self._evaluation.loss_key,
            settings.get("evaluate_config") or ConfigRecord(),
            settings.get("timeout", LossRequest.timeout),
        )
        if is_own:
            own = {hook: vars(self.base).get(hook) for hook in _HOOKS}
            with _replacing(self.base, {hook: partial(self._relay, hook, own) for hook in _HOOKS}):
                result = start(*args, **kwargs)
        else:
            result = super().start(*args, **kwargs)

        if self._is_resuming and not self._last_round:
            return result  # The run had no rounds left.
        if is_own and not self._has_aggregated:
            bypassed = f"GA took no part, since {name}'s start never called self.aggregate_train."
            if self._requests:
                raise InputError(f"{bypassed} Move its aggregation into that method.")
            log(WARNING, "%s", bypassed)  # It may have resumed a run that had no rounds left.
        elif not self._has_model:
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
        contents = {m.metadata.dst_node_id: RecordDict(dict(m.content)) for m in messages}
        self._requests = TrainRequests(grid, arrays, contents)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Adjust the weights by this round's gaps, and let the base aggregate with them."""
        requests, self._requests = self._requests, None
        if requests is None:
            raise InputError("GA has no round to aggregate. Call its configure_train first.")
        round_ = MessageRound(server_round, self.base, requests, list(replies), self._evaluation)
        self._warn_of_absent(asked=requests.contents, answered=round_.nodes)
        result = self._run_round(round_)
        self._has_aggregated = True
        self._has_model |= bool(result.model)
        return result.model, None if result.metrics is None else MetricRecord(dict(result.metrics))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Leave evaluation to the base, and note its settings for GA's own evaluate messages."""
        self._evaluation.config = config
        messages = list(self.base.configure_evaluate(server_round, arrays, config, grid))
        if self._traits.configures_evaluation:
            self._evaluation.note(messages, arrays)
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Leave evaluation to the base."""
        return self.base.aggregate_evaluate(server_round, replies)


@dataclass(frozen=True)
class MessageTemplate:
    """An evaluate message, but for the node that it goes to."""

    message_type: str
    content: RecordDict


@dataclass
class LossRequest:
    """How to ask a client for a loss."""

    loss_key: str
    config: ConfigRecord | None = None
    timeout: float = 3600
    # The latest evaluate message that a custom base wrote for each node, and for any other.
    by_node: dict[int, MessageTemplate] = field(default_factory=dict)
    shared: MessageTemplate | None = None

    def note(self, messages: Iterable[Message], model: ArrayRecord) -> bool:
        """Keep the base's evaluate messages as templates, and tell if there were any."""
        latest = {}
        for message in messages:
            # Only the model's place is kept, so that old models do not pile up.
            records = {n: ArrayRecord() if r is model else r for n, r in message.content.items()}
            latest[message.metadata.dst_node_id] = MessageTemplate(
                message.metadata.message_type, RecordDict(records)
            )
        if not latest:
            return False
        self.by_node |= latest
        first, contents = next(iter(latest.values())), [t.content for t in latest.values()]
        configs = {
            name: ConfigRecord(common_items([c.config_records.get(name, {}) for c in contents]))
            for name in first.content.config_records
        }
        self.shared = MessageTemplate(first.message_type, RecordDict({**first.content, **configs}))
        return True


@dataclass(frozen=True)
class TrainRequests:
    """What a round's train messages held, by node, and the grid that carried them."""

    grid: Grid
    model: ArrayRecord
    contents: dict[int, RecordDict]


class MessageRound:
    """The `RoundReplies` of a list of train replies."""

    def __init__(
        self,
        number: int,
        base: Strategy,
        requests: TrainRequests,
        replies: list[Message],
        evaluation: LossRequest,
    ) -> None:
        self.number = number
        self.global_model = requests.model
        self.knows_evaluate_config = evaluation.config is not None or number > 1
        self._requests = requests
        self._evaluation = evaluation
        self._weight_key = setting_of(base, "weighted_by_key", protocol.NUM_EXAMPLES)
        self._model_key = setting_of(base, "arrayrecord_key", protocol.ARRAYS)
        self._config_key = setting_of(base, "configrecord_key", protocol.CONFIG)
        self._failures = [reply for reply in replies if reply.has_error()]
        self._replies = by_site(replies)
        self.nodes = {site: reply.metadata.src_node_id for site, reply in self._replies.items()}
        self.updates = {site: self._read(site, reply) for site, reply in self._replies.items()}

    def learn_evaluation(self, base: Strategy, number: int) -> bool:
        """Note the evaluate messages that a base writes for a round, and tell if it writes any."""
        config, grid = ConfigRecord(dict(self._evaluation.config or {})), self._requests.grid
        messages = base.configure_evaluate(number, self.global_model, config, grid)
        return self._evaluation.note(messages, self.global_model)

    def evaluate(self, models: Mapping[str, ArrayRecord]) -> dict[str, Score | None]:
        """Send each site a model, and return the losses: None where it was scored on nothing."""
        messages = [self._evaluate_message(self.nodes[site], m) for site, m in models.items()]
        replies = self._requests.grid.send_and_receive(messages, timeout=self._evaluation.timeout)
        site_at = {node: site for site, node in self.nodes.items()}
        losses: dict[str, Score | None] = {}
        for reply in replies:
            site = site_at.get(reply.metadata.src_node_id, "A lost node")
            if reply.has_error():
                log(WARNING, "%s failed to evaluate: %s", site, reply.error.reason)
                continue
            metrics = metrics_of(reply)
            counts = [metrics.get(key) for key in (protocol.NUM_EXAMPLES, self._weight_key)]
            if 0 in counts:
                losses[site] = None
            else:
                hint = "Set GA's loss_key to the name of the loss in the client's evaluate reply."
                losses[site] = Score(
                    number_named(self._evaluation.loss_key, metrics, site, hint),
                    next((count for count in counts if isinstance(count, int | float)), None),
                )
        return losses

    def aggregate(self, base: Strategy, updates: Mapping[str, Update]) -> Aggregate:
        """Let a base aggregate these updates in place of the ones that came."""
        replies = {site: self._rewritten(site, update) for site, update in updates.items()}
        true_metrics = {
            id(metrics_of(reply)): MetricRecord(
                {**metrics_of(reply), self._weight_key: self.updates[site].weight}
            )
            for site, reply in replies.items()
        }

        def restore(content: RecordDict) -> RecordDict:
            return RecordDict({name: true_metrics.get(id(r), r) for name, r in content.items()})

        with counting_examples(base, "train_metrics_aggr_fn", restore):
            # The base sees the failures too: whether to go on after one is its decision.
            return Aggregate(
                *base.aggregate_train(self.number, [*replies.values(), *self._failures])
            )

    def _read(self, site: str, reply: Message) -> Update:
        records = dict(reply.content.array_records)
        if not records:
            raise RunError(f'The train reply of "{site}" holds no ArrayRecord. Send the model.')
        model = records.pop(_choose(self._model_key, records))
        hint = "Add it to the client's MetricRecord, or set the base's weighted_by_key."
        count = number_named(self._weight_key, metrics_of(reply), site, hint)
        return Update(model, count, metrics_of(reply), list(records.values()))

    def _rewritten(self, site: str, update: Update) -> Message:
        """Return a copy of a reply, whose records the base may empty. The arrays are shared."""
        reply = copy.copy(self._replies[site])
        arrays = dict(reply.content.array_records)
        arrays[_choose(self._model_key, arrays)] = update.model
        (metrics_key,) = reply.content.metric_records
        reply.content = RecordDict(
            {
                **reply.content,
                **{name: ArrayRecord(dict(record)) for name, record in arrays.items()},
                metrics_key: MetricRecord({**update.metrics, self._weight_key: update.weight}),
            }
        )
        return reply

    def _evaluate_message(self, node: int, model: ArrayRecord) -> Message:
        """Write the message as the base would, or else like the node's train message."""
        evaluation, train = self._evaluation, self._requests.contents[node]
        template = evaluation.by_node.get(node, evaluation.shared)
        written = template.content if template else RecordDict()
        content = RecordDict({**train.config_records, **written} if template else dict(train))
        places = [name for name, record in written.array_records.items() if not record]
        content[_choose(self._model_key, places or content.array_records)] = model
        config_key = _choose(self._config_key, written.config_records or train.config_records)
        content[config_key] = ConfigRecord(
            {
                **train.config_records.get(config_key, {}),
                **(evaluation.config or {}),
                **written.config_records.get(config_key, {}),
                protocol.SERVER_ROUND: self.number,
            }
        )
        return Message(content, node, template.message_type if template else MessageType.EVALUATE)


def _choose(preferred: str, names: Iterable[str]) -> str:
    """Return a record's usual name, unless the message has only others of that kind."""
    names = list(names)
    return names[0] if names and preferred not in names else preferred


def _arguments_of(
    start: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call of `start` by name, or raise TypeError if they do not fit."""
    signature = inspect.signature(start)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
        return bound.arguments
    # What `*args` and `**kwargs` take in is on its way to Flower's `start`.
    _, *flowers = inspect.signature(Strategy.start).parameters.values()
    passed_on = {p.name: p.default for p in flowers if p.default is not p.empty}
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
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
