"""The sites' replies, and a round of them as GA sees it on either of Flower's two APIs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from logging import WARNING
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord
from numpy.typing import NDArray

from fedsight.config.protocol import LOSS_AFTER, LOSS_BEFORE, site_name
from fedsight.core.errors import RunError, did_you_mean
from fedsight.strategies.log import log

Metrics = Mapping[str, Any]

NUMPY = "numpy.ndarray"

AnyReply = TypeVar("AnyReply")


@dataclass(frozen=True)
class Update:
    """What one site sent back. Its `weight` is a count of images until GA replaces it."""

    model: ArrayRecord
    weight: float
    metrics: Metrics
    other_arrays: list[ArrayRecord] = field(default_factory=list)

    @property
    def has_losses(self) -> bool:
        """Whether the site reports its losses, and so need not be asked for them."""
        return LOSS_BEFORE in self.metrics or LOSS_AFTER in self.metrics

    def without_losses(self) -> Self:
        """Return the update without the two losses among its metrics."""
        kept = {k: v for k, v in self.metrics.items() if k not in (LOSS_BEFORE, LOSS_AFTER)}
        return replace(self, metrics=kept)


Updates = Mapping[str, Update]


@dataclass(frozen=True)
class Aggregate:
    """What the base made of a round's updates."""

    model: ArrayRecord | None
    metrics: Metrics | None


class Score(NamedTuple):
    """A model's loss at a site, and on how many examples, if the site says."""

    loss: float
    examples: float | None


class RoundReplies(Protocol):
    """The replies to one round's train messages, and the means to act on them."""

    number: int
    global_model: ArrayRecord
    updates: dict[str, Update]
    # Whether the app's settings for evaluation are known, so that a failure would happen again.
    knows_evaluate_config: bool

    def learn_evaluation(self, base: Any, number: int) -> bool:
        """Note the evaluate messages that a base writes for a round, and tell if it writes any."""

    def evaluate(self, models: Mapping[str, ArrayRecord]) -> dict[str, Score | None]:
        """Send each site a model, and return the losses: None where it was scored on nothing."""

    def aggregate(self, base: Any, updates: Updates) -> Aggregate:
        """Let a base aggregate these updates in place of the ones that came."""


def number_named(key: str, metrics: Metrics, site: str, hint: str) -> float:
    """Return one of a site's metrics, or raise an error that lists those that it sent."""
    value = metrics.get(key)
    if not isinstance(value, int | float):
        guess = "" if key in metrics else did_you_mean(key, metrics)
        raise RunError(
            f'The reply of "{site}" has no number called "{key}", only: '
            f"{', '.join(metrics) or 'nothing'}.{guess} {hint}"
        )
    return value


def values_of(array: Array | None) -> NDArray[Any] | None:
    """Return an array's numbers, or None if it is missing, damaged or in another encoding."""
    if (
        array is None
        or array.stype != NUMPY
        or not array.data.startswith(np.lib.format.MAGIC_PREFIX)
    ):
        return None
    try:
        values = array.numpy()
    except (EOFError, ValueError):
        return None
    return values if values.dtype.kind in "biufc" else None


def numbers_in(model: ArrayRecord) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the arrays that GA can read, with their names."""
    return ((name, v) for name, array in model.items() if (v := values_of(array)) is not None)


def counterpart(model: ArrayRecord, name: str, values: NDArray[Any]) -> NDArray[Any] | None:
    """Return a model's array of the same name and shape, if it has one."""
    other = values_of(model.get(name))
    return other if other is not None and other.shape == values.shape else None


def all_alike(updates: Updates) -> bool:
    """Tell whether all the sites sent the same model, which no weights can change."""
    first, *others = (update.model for update in updates.values())
    return all(model == first for model in others)


def common_items(configs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the settings that all these configs share, and so are meant for no one site."""
    return {k: v for k, v in configs[0].items() if all(other.get(k) == v for other in configs)}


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


def add_once(by_name: dict[str, AnyReply], name: str, reply: AnyReply) -> None:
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
    hint = "Add it to the client's MetricRecord."
    return number_named(key, metrics_of(reply), site_name(reply), hint)
