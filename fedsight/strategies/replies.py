"""The sites' replies, and a round of them in the terms that Flower's two APIs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from logging import WARNING
from typing import Any, NamedTuple, Self, TypeVar

from flwr.app import Array, ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray

from fedsight.config.protocol import LOSS_AFTER, LOSS_BEFORE, site_name, to_record
from fedsight.core.arrays import Arrays
from fedsight.core.errors import RunError, did_you_mean
from fedsight.strategies.log import log

NUMPY = "numpy.ndarray"

Metrics = Mapping[str, Any]
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Update:
    """What one site sent back. Its `weight` is its count of `examples` until GA replaces it."""

    node: Hashable
    model: ArrayRecord
    examples: float
    weight: float
    metrics: Metrics
    other_arrays: Sequence[ArrayRecord] = ()

    @property
    def has_losses(self) -> bool:
        """Whether the site reports its losses, and so need not be asked for them."""
        return LOSS_BEFORE in self.metrics or LOSS_AFTER in self.metrics

    def without_losses(self) -> Self:
        """Return the update without the two losses among its metrics."""
        kept = {k: v for k, v in self.metrics.items() if k not in (LOSS_BEFORE, LOSS_AFTER)}
        return replace(self, metrics=kept)


Updates = Mapping[str, Update]


class Aggregate(NamedTuple):
    """What the base made of a round's updates."""

    model: ArrayRecord | None
    metrics: Metrics | None


class Request(NamedTuple):
    """An evaluate message, but for the node that it goes to."""

    content: RecordDict
    message_type: str = MessageType.EVALUATE


class Round(ABC):
    """One round's messages. Each of Flower's two APIs has a subclass that reads and sends them.

    Attributes
    ----------
    number
        The round's number, as the loop that calls GA counts.
    sent_model, requests
        The global model, and what the train message to each node held.
    own_config
        What GA adds to the config of its own evaluate messages.
    updates
        The replies that have come, in the order of their sites' names.
    """

    base: Any
    number: int
    sent_model: ArrayRecord
    requests: dict[Hashable, RecordDict]
    own_config: Metrics
    updates: dict[str, Update]

    @abstractmethod
    def evaluation_by(self, base: Any, number: int, config: Metrics) -> dict[Hashable, Request]:
        """Return the evaluate messages that a copy of the base writes for a round, by node."""

    @abstractmethod
    def evaluate(
        self, requests: Mapping[str, Request], loss_key: str | None, timeout: float
    ) -> Iterator[tuple[str, float, float]]:
        """Send each site its request. Yield those that answer, with their losses and counts."""

    @abstractmethod
    def aggregate(self, base: Any, updates: Updates) -> Aggregate:
        """Let the base, or a copy of it, aggregate these updates in place of the ones that came."""

    @cached_property
    def model(self) -> ArrayRecord:
        """The global model, renamed if it is a bare list of the arrays that all sites name."""
        model, replies = self.sent_model, [update.model for update in self.updates.values()]
        names = list(replies[0]) if replies else []
        if not replies or model.keys() & names or any(list(reply) != names for reply in replies):
            return model
        is_bare = all(map(str.isdigit, model)) or all(map(str.isdigit, names))
        if not is_bare or [*shapes_of(replies[0]).values()] != [*shapes_of(model).values()]:
            return model
        return ArrayRecord(dict(zip(names, model.values(), strict=True)))


def by_name(replies: Iterable[Reply], name_of: Callable[[Reply], str]) -> dict[str, Reply]:
    """Return replies in the order of their sites' names, since a sum of floats depends on it."""
    named: dict[str, Reply] = {}
    for reply in sorted(replies, key=name_of):
        if (name := name_of(reply)) in named:
            raise RunError(f'Two nodes call themselves "{name}". Give each site its own name.')
        named[name] = reply
    return named


def by_site(replies: Iterable[Message]) -> dict[str, Message]:
    """Return the replies that have content `by_name`, and log the others."""
    replies = list(replies)
    for reply in filter(Message.has_error, replies):
        log(WARNING, "%s failed and is left out: %s", site_name(reply), reply.error.reason)
    return by_name(filter(Message.has_content, replies), site_name)


def metrics_of(reply: Message) -> MetricRecord:
    """Return a reply's one MetricRecord, whatever it is called."""
    records = list(reply.content.metric_records.values())
    if len(records) != 1:
        raise RunError(
            f'The reply of "{site_name(reply)}" holds {len(records)} MetricRecords. '
            "Send exactly one."
        )
    return records[0]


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


def record_name(usual: str, names: Iterable[str]) -> str:
    """Return a record's usual name, unless the message has only others of that kind."""
    names = list(names)
    return names[0] if names and usual not in names else usual


def values_of(array: Array | None) -> NDArray[Any] | None:
    """Return an array's numbers, or None if it is missing, damaged or in another encoding."""
    if array is None or array.stype != NUMPY or not array.data.startswith(MAGIC_PREFIX):
        return None
    try:
        values = array.numpy()
    except (EOFError, ValueError):
        return None
    return values if values.dtype.kind in "biufc" else None


def numbers_in(model: ArrayRecord) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the arrays that GA can read, with their names."""
    return ((name, v) for name, array in model.items() if (v := values_of(array)) is not None)


def shapes_of(model: ArrayRecord) -> dict[str, tuple[int, ...] | None]:
    """Return the shapes that the arrays really have, and None for one that GA cannot read."""
    return dict.fromkeys(model) | {name: values.shape for name, values in numbers_in(model)}


def counterpart(model: ArrayRecord, name: str, values: NDArray[Any]) -> NDArray[Any] | None:
    """Return a model's array of the same name and shape, if it has one."""
    other = values_of(model.get(name))
    return other if other is not None and other.shape == values.shape else None


def with_arrays(model: ArrayRecord, arrays: Arrays) -> ArrayRecord:
    """Return a model with some arrays replaced, or the very same record if there are none."""
    return ArrayRecord({**model, **to_record(arrays)}) if arrays else model


def all_alike(updates: Updates) -> bool:
    """Tell whether all the sites sent the same model, which no weights can change."""
    first, *others = (update.model for update in updates.values())
    return all(model == first for model in others)
