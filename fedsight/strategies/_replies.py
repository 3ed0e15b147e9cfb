"""The sites' replies, and a round of them as GA sees it on either of Flower's two APIs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from logging import WARNING
from typing import Any, Protocol, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord
from flwr.common import log

from fedsight.errors import RunError, did_you_mean
from fedsight.protocol import site_name

Metrics = Mapping[str, Any]

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Update:
    """What one site sent back. Its `weight` is a count of images until GA replaces it."""

    model: ArrayRecord
    weight: float
    metrics: Metrics
    other_arrays: list[ArrayRecord] = field(default_factory=list)

    def is_finite(self, global_model: ArrayRecord) -> bool:
        """Tell whether training made no NaN or infinity. A model may have its own, as masks do."""
        return all(
            _is_finite(array, global_model.get(name))
            for record in (self.model, *self.other_arrays)
            for name, array in record.items()
        )


@dataclass(frozen=True)
class Aggregate:
    """What the base made of a round's updates."""

    model: ArrayRecord | None
    metrics: Metrics | None


class Round(Protocol):
    """The replies to one round's train messages, and the means to act on them."""

    number: int
    global_model: ArrayRecord
    updates: dict[str, Update]
    # Whether the app's settings for evaluation are known, so that a failure would happen again.
    knows_evaluate_config: bool

    def evaluate(self, models: Mapping[str, ArrayRecord]) -> dict[str, float]:
        """Send each site a model, and return its loss at the sites that answer."""

    def aggregate(self, base: Any, updates: Mapping[str, Update]) -> Aggregate:
        """Let a base aggregate these updates in place of the ones that came."""


def number_named(key: str, metrics: Metrics, site: str, mend: str) -> float:
    """Return one of a site's metrics, or raise an error that lists those that it sent."""
    value = metrics.get(key)
    if not isinstance(value, int | float):
        hint = "" if key in metrics else did_you_mean(key, metrics)
        raise RunError(
            f'The reply of "{site}" has no number called "{key}", only: '
            f"{', '.join(metrics) or 'nothing'}.{hint} {mend}"
        )
    return value


def _is_finite(array: Array, original: Array | None) -> bool:
    values = array.numpy()
    if values.dtype.kind not in "fc" or (finite := np.isfinite(values)).all():
        return True
    if original is None or original.shape != array.shape:
        return False
    return bool(np.all(finite | (values == original.numpy())))


def by_site(replies: Iterable[Message]) -> dict[str, Message]:
    """Return the replies that have content, in the order of their sites' names.

    Floating-point sums depend on their order, and replies arrive in any.
    """
    answered: dict[str, Message] = {}
    for reply in sorted(replies, key=site_name):
        name = site_name(reply)
        if reply.has_error():
            log(WARNING, "%s failed and is left out: %s", name, reply.error.reason)
        else:
            add_once(answered, name, reply)
    return answered


def add_once(by_name: dict[str, Reply], name: str, reply: Reply) -> None:
    """File a reply under its site's name, which no other may have taken."""
    if name in by_name:
        raise RunError(f'Two nodes call themselves "{name}". Give each site its own name.')
    by_name[name] = reply


def metrics_of(reply: Message) -> MetricRecord:
    """Return a reply's one MetricRecord, whatever it is called."""
    records = list(reply.content.metric_records.values())
    if len(records) != 1:
        raise RunError(
            f'The reply of "{site_name(reply)}" holds {len(records)} MetricRecords. '
            "Send exactly one."
        )
    return records[0]


def number_in(reply: Message, key: str) -> float:
    """Return one of a reply's metrics."""
    mend = "Add it to the client's MetricRecord."
    return number_named(key, metrics_of(reply), site_name(reply), mend)
