"""What the strategies need of Flower's internals, from Flower 1.26.1 on."""

from flwr.app import MetricRecord, RecordDict
from flwr.common import EvaluateIns, EvaluateRes
from flwr.server.client_proxy import ClientProxy as ClientProxy
from flwr.server.server import evaluate_clients
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

# `ClientProxy` is in the signatures of the legacy `Strategy`, but has no public name.
_Evaluation = tuple[ClientProxy, EvaluateRes]


def average_metrics(replies: list[RecordDict], weight_key: str) -> MetricRecord:
    """Average the replies' metrics as Flower's strategies do by default, with a private helper."""
    return aggregate_metricrecords(replies, weight_key)


def evaluate_at_clients(
    instructions: list[tuple[ClientProxy, EvaluateIns]], timeout: float | None, server_round: int
) -> tuple[list[_Evaluation], list[_Evaluation | BaseException]]:
    """Have legacy clients evaluate in parallel, and return the results and the failures.

    In the legacy API only the `Server` sends messages, so a strategy has no public way to.
    """
    results, failures = evaluate_clients(instructions, None, timeout, group_id=server_round)
    for failure in failures:
        # Flower's threads also catch what tells a strategy that its run was stopped.
        if isinstance(failure, BaseException) and not isinstance(failure, Exception):
            raise failure
    return results, failures
