"""FedQ (Roy, Bhattacharjee and Howlader, 2026): one summary from each site, in one round."""

import time
from collections.abc import Callable, Iterable
from logging import INFO, WARNING
from typing import get_args

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedsight.algorithms.fedq.options import DEFAULT_RANK, DEFAULT_READOUT, Readout
from fedsight.algorithms.fedq.server import Findings, federate
from fedsight.config import protocol
from fedsight.core.errors import InputError
from fedsight.strategies.flower_internals import average_metrics
from fedsight.strategies.log import log
from fedsight.strategies.replies import by_site, metrics_of, number_named


class QuotientOneShot(Strategy):
    """Build one classifier from sites whose frozen encoders differ.

    The train exchange collects one summary from each site: see `fedsight.fedq.summary_reply`.
    The evaluate exchange delivers the model, for `fedsight.fedq.QuotientClassifier`. A site may
    answer it with metrics that include `num-examples`, or with nothing.

    Parameters
    ----------
    readout
        How an image is classified: "prototype", "moments" or "transport". With "none" the model
        is only the `geometry` of the classes.
    rank
        How many eigenpairs of its class Gram matrix a site sends.
    min_available_nodes
        How many nodes to wait for. One that connects later has missed the only round.
    keep_sites
        The names of sites that are never left out as outliers.

    Attributes
    ----------
    findings
        Which sites were `refused` and why, which were left out as `outliers`, what is odd about
        the `suspects`, and each site's `reliability` and anchor `coverage`.
    site_metrics
        What each site reported on the finished model.

    Examples
    --------
    >>> strategy = QuotientOneShot(readout="transport", min_available_nodes=10)
    """

    def __init__(
        self,
        *,
        readout: Readout = DEFAULT_READOUT,
        rank: int = DEFAULT_RANK,
        min_available_nodes: int = 2,
        keep_sites: Iterable[str] = (),
    ) -> None:
        if readout not in get_args(Readout):
            raise InputError(f'readout cannot be "{readout}": choose among {get_args(Readout)}.')
        for name, value in (("rank", rank), ("min_available_nodes", min_available_nodes)):
            if value < 1:
                raise InputError(f"{name} cannot be {value}: it must be at least 1.")
        self.readout = readout
        self.rank = rank
        self.min_available_nodes = min_available_nodes
        self.keep_sites = {keep_sites} if isinstance(keep_sites, str) else set(keep_sites)
        self.findings = Findings()
        self.site_metrics: dict[str, MetricRecord] = {}
        self._refused_nodes: set[int] = set()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 1,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run the one round. The arguments are Flower's, but no initial arrays are needed."""
        if num_rounds != 1:
            raise InputError(f"FedQ takes one round, not {num_rounds}. Leave num_rounds out.")

        def evaluate_once_built(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
            return evaluate_fn(server_round, arrays) if evaluate_fn and server_round else None

        return super().start(
            grid, ArrayRecord(), 1, timeout, train_config, evaluate_config, evaluate_once_built
        )

    def summary(self) -> None:
        """Log the settings."""
        log(INFO, "\t└──> FedQ, read-out %s, rank %d", self.readout, self.rank)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask every node for its summary."""
        while (connected := len(list(grid.get_node_ids()))) < self.min_available_nodes:
            log(INFO, "Waiting for nodes: %d of %d connected", connected, self.min_available_nodes)
            time.sleep(1)
        request = protocol.SummaryRequest(rank=self.rank, readout=self.readout).pack()
        content = RecordDict({protocol.CONFIG: ConfigRecord({**config, **request})})
        return [Message(content, node_id, MessageType.TRAIN) for node_id in grid.get_node_ids()]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Build the model from the summaries that can be used."""
        answers = by_site(replies)
        model, self.findings = federate(
            {site: protocol.unpack_contribution(reply.content) for site, reply in answers.items()},
            self.readout,
            self.keep_sites,
        )
        for warning in self.findings.warnings():
            log(WARNING, "%s", warning)
        self._refused_nodes = {answers[site].metadata.src_node_id for site in self.findings.refused}
        used = len(answers) - len(self.findings.refused) - len(self.findings.outliers)
        return protocol.to_record(model), MetricRecord({"sites-used": used})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Deliver the model, but not to a refused site, whose classes or anchors may not fit it."""
        content = RecordDict({protocol.ARRAYS: arrays, protocol.CONFIG: config})
        return [
            Message(content, node_id, MessageType.EVALUATE)
            for node_id in grid.get_node_ids()
            if node_id not in self._refused_nodes
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Average the sites' metrics by their numbers of test images."""
        hint = "Add it to the client's MetricRecord."
        scored = {
            site: reply
            for site, reply in by_site(replies).items()
            if reply.content.metric_records
            and number_named(protocol.NUM_EXAMPLES, metrics_of(reply), site, hint) > 0
        }
        self.site_metrics = {site: metrics_of(reply) for site, reply in scored.items()}
        if not scored:
            return None
        return average_metrics([r.content for r in scored.values()], protocol.NUM_EXAMPLES)
