"""Generalization Adjustment (Zhang et al., CVPR 2023) around another strategy."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from logging import INFO, WARNING

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedsight import protocol
from fedsight.errors import InputError, RunError
from fedsight.strategies._adjuster import Adjuster
from fedsight.strategies._bases import counting_examples, setting_of
from fedsight.strategies._gap_weights import GapWeights
from fedsight.strategies._replies import Aggregate, Update, by_site, metrics_of, number_named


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

    Examples
    --------
    >>> from flwr.serverapp.strategy import FedAvg
    >>> strategy = GeneralizationAdjustment(FedAvg(), step_size=0.05)
    """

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
    ) -> None:
        if not isinstance(base, Strategy):
            raise InputError(
                f"The base cannot be {base!r}: pass an instance of a flwr.serverapp.strategy, such "
                "as FedAvg(). For flwr.server.strategy, use LegacyGeneralizationAdjustment."
            )
        super().__init__(base, step_size, num_rounds, decay, min_weight, max_weight)
        self.base = base
        self._evaluation = Evaluation(loss_key)
        self._requests: Requests | None = None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run `num_rounds` rounds from equal weights. The arguments are Flower's."""
        if type(self.base).start is not Strategy.start:
            log(WARNING, "GA runs Flower's rounds, not %s's own start.", type(self.base).__name__)
        self.num_rounds = num_rounds
        self._state = GapWeights()
        self._evaluation.config = evaluate_config or ConfigRecord()
        self._evaluation.timeout = timeout
        result = super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        )
        if not result.arrays:
            raise RunError("No round made a model. The log above has the sites' errors.")
        return result

    def summary(self) -> None:
        """Log the settings, and those of the base."""
        log(INFO, "\t├──> GA over %s, step size %s", type(self.base).__name__, self.step_size)
        self.base.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Let the base configure the round."""
        self._step(server_round)  # Fails, if it must, before any site has spent time training.
        messages = list(self.base.configure_train(server_round, arrays, config, grid))
        contents = {m.metadata.dst_node_id: RecordDict(dict(m.content)) for m in messages}
        self._requests = Requests(grid, arrays, contents)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Adjust the weights by this round's gaps, and let the base aggregate with them."""
        requests, self._requests = self._requests, None
        if requests is None:
            raise InputError("GA has no round to aggregate. Call its configure_train first.")
        round_ = MessageRound(server_round, self.base, requests, list(replies), self._evaluation)
        self._name_the_absent(asked=requests.contents, answered=round_.nodes)
        result = self._adjust_and_aggregate(self.base, round_)
        return result.model, None if result.metrics is None else MetricRecord(dict(result.metrics))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Leave evaluation to the base, and note its settings for GA's own evaluate messages."""
        self._evaluation.config = config
        return self.base.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Leave evaluation to the base."""
        return self.base.aggregate_evaluate(server_round, replies)


@dataclass
class Evaluation:
    """How to ask a client for a loss."""

    loss_key: str
    config: ConfigRecord | None = None
    timeout: float = 3600


@dataclass(frozen=True)
class Requests:
    """What a round's train messages held, by node, and the grid that carried them."""

    grid: Grid
    model: ArrayRecord
    contents: dict[int, RecordDict]


class MessageRound:
    """The `Round` of a list of train replies."""

    def __init__(
        self,
        number: int,
        base: Strategy,
        requests: Requests,
        replies: list[Message],
        evaluation: Evaluation,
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

    def evaluate(self, models: Mapping[str, ArrayRecord]) -> dict[str, float]:
        """Send each site a model, and return its loss at the sites that answer."""
        messages = [self._evaluate_message(self.nodes[site], m) for site, m in models.items()]
        replies = self._requests.grid.send_and_receive(messages, timeout=self._evaluation.timeout)
        site_at = {node: site for site, node in self.nodes.items()}
        losses = {}
        for reply in replies:
            site = site_at.get(reply.metadata.src_node_id, "A lost node")
            if reply.has_error():
                log(WARNING, "%s failed to evaluate: %s", site, reply.error.reason)
            else:
                mend = "Set GA's loss_key to the name of the loss in the client's evaluate reply."
                losses[site] = number_named(
                    self._evaluation.loss_key, metrics_of(reply), site, mend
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
        mend = "Add it to the client's MetricRecord, or set the base's weighted_by_key."
        count = number_named(self._weight_key, metrics_of(reply), site, mend)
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
        """Model the message on the node's train message, whose records the client knows."""
        content = RecordDict(dict(self._requests.contents[node]))
        content[_choose(self._model_key, content.array_records)] = model
        config_key = _choose(self._config_key, content.config_records)
        content[config_key] = ConfigRecord(
            {
                **content.config_records.get(config_key, {}),
                **(self._evaluation.config or {}),
                protocol.SERVER_ROUND: self.number,
            }
        )
        return Message(content, node, MessageType.EVALUATE)


def _choose(preferred: str, names: Iterable[str]) -> str:
    """Return a record's usual name, unless the message has only others of that kind."""
    names = list(names)
    return names[0] if names and preferred not in names else preferred
