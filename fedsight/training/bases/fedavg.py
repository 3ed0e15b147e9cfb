"""FedAvg (McMahan et al., 2017): SGD at the sites, and a weighted mean at the server.

Every other base subclasses `LocalRule`, `Averaging` or both, and replaces a step or two. It takes
one file in this folder and one line in registry.py. A base must weight each site by the `weight` of
its update, because that is where GA puts its own.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray
from torch import Tensor

from fedsight.config import TrainingSettings, protocol
from fedsight.core.arrays import Arrays
from fedsight.training.loop import LocalRound


class LocalRule:
    """Turns a batch into gradients. One is made for each round, and the loop takes the steps."""

    def __init__(self, local_round: LocalRound) -> None:
        self.round = local_round
        self.network = local_round.network

    def prepare(self, inputs: Tensor) -> Tensor:
        """See each batch once, and return what to train on."""
        return inputs

    def logits(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the logits that the loss is taken of."""
        logits: Tensor = self.network(inputs)
        return logits

    def backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Leave the step's gradients in the parameters, and return the batch's loss."""
        loss = self.scaled_backward(inputs, labels)
        self.round.descent.unscale()
        return loss

    def scaled_backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Leave gradients that have the right direction, but under fp16 not the right length."""
        loss: Tensor = self.round.criterion(self.logits(inputs, labels), labels)
        self.round.descent.backward(loss)
        return loss.detach()

    def gradients(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name, the values and the gradient of each parameter that the loss reached."""
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None:
                yield name, parameter.detach(), parameter.grad


@dataclass(frozen=True)
class SiteUpdate:
    """A site's trained model. `weight` is its number of images, or what GA put in its place."""

    site: str
    node_id: int
    weight: float
    model: ArrayRecord
    metrics: MetricRecord

    def number(self, key: str) -> float:
        """Return one of the reply's metrics."""
        return float(np.asarray(self.metrics[key]))


@dataclass(frozen=True)
class SiteState:
    """What a base remembers of a site: its last weight, and arrays of the base's own."""

    weight: float
    arrays: Mapping[str, NDArray[Any]]


class Averaging(FedAvg):
    """x ← Σ pᵢyᵢ, where pᵢ are the updates' weights, normalised.

    Parameters
    ----------
    recipe
        How the sites train.
    parameter_names
        The arrays that SGD moves. The others are buffers, which every base only averages.
    """

    def __init__(self, recipe: TrainingSettings, parameter_names: Collection[str]) -> None:
        # The app waits for the sites, so Flower must not.
        super().__init__(min_train_nodes=0, min_available_nodes=0)
        self.recipe = recipe
        self.parameter_names = parameter_names
        self.global_model = ArrayRecord()
        # Checkpoints hold this, so it is all that a base may keep from round to round.
        self.sites: dict[str, SiteState] = {}
        self.site_of_node: dict[int, str] = {}
        self.shares: dict[str, float] = {}  # The pᵢ of the latest round.
        # Those of an interrupted run, since Flower's `start` always counts from 1.
        self.rounds_before = 0

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the global model, and remember it."""
        self.global_model = arrays
        return super().configure_train(self.rounds_before + server_round, arrays, config, grid)

    def receive(self, site: str, reply: RecordDict) -> None:
        """See a valid reply as it arrives, and take out what should not wait in memory."""

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average every array, and then let the base replace some."""
        replies = [reply for reply in replies if reply.has_content()]
        averaged, metrics = super().aggregate_train(server_round, replies)
        if averaged is None:
            return None, None
        updates = [self._read(reply) for reply in replies]
        total = sum(update.weight for update in updates)
        self.shares = {update.site: update.weight / total for update in updates}
        self.site_of_node |= {update.node_id: update.site for update in updates}
        averaged.update(protocol.to_record(self.refine(self.rounds_before + server_round, updates)))
        return protocol.restore_dtypes(averaged, self.global_model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send nothing, because the next round's train replies validate the model."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """Do nothing, since there are no replies."""

    def refine(self, server_round: int, updates: Sequence[SiteUpdate]) -> Arrays:
        """Return the arrays that this base does not simply average."""
        return {}

    def drift(self, update: SiteUpdate, name: str) -> NDArray[Any]:
        """Return (x − yᵢ)/nᵢ for one parameter, with nᵢ the site's effective number of steps."""
        moved = self.global_model[name].numpy() - update.model[name].numpy()
        return np.asarray(moved / self.effective_steps(update))

    def effective_steps(self, update: SiteUpdate) -> float:
        """Return how many learning rates far a constant gradient would have moved the site."""
        steps, momentum = update.number(protocol.LOCAL_STEPS), self.recipe.momentum
        return float(steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)

    def _read(self, reply: Message) -> SiteUpdate:
        metrics = reply.content.metric_records[protocol.METRICS]
        return SiteUpdate(
            protocol.site_name(reply),
            reply.metadata.src_node_id,
            float(np.asarray(metrics[self.weighted_by_key])),
            reply.content.array_records[protocol.ARRAYS],
            metrics,
        )


def weighted_mean(arrays: Iterable[NDArray[Any]], weights: Collection[float]) -> NDArray[Any]:
    """Average arrays as they come, so that only one of them need be in memory."""
    total = sum(weights)
    return np.asarray(sum(a * (w / total) for a, w in zip(arrays, weights, strict=True)))
