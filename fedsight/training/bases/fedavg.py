"""FedAvg (McMahan et al., 2017): SGD at the sites, and a weighted mean at the server.

Every other base subclasses `LocalRule`, `Averaging` or both, and replaces a step or two. It takes
one file in this folder and one line in registry.py. A base must weight each site by the `weight` of
its update, because that is where GA puts its own.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedsight.config import protocol
from fedsight.core.arrays import Arrays
from fedsight.models.device import BatchLimit
from fedsight.training.loop import LocalRound, batchnorm_layers


class LocalRule:
    """Turns a batch into gradients. One is made for each round, and the loop takes the steps."""

    # Whether `logits` compares a batch's images, so that the batch cannot be taken in parts.
    needs_whole_batch = False

    def __init__(self, local_round: LocalRound) -> None:
        self.round = local_round
        self.network = local_round.network
        has_batch_statistics = any(layer.training for layer in batchnorm_layers(self.network))
        self._limit = None if self.needs_whole_batch or has_batch_statistics else BatchLimit()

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
        accumulate = partial(self._accumulate, inputs, labels)
        return self._limit.fit(accumulate, len(labels)) if self._limit else accumulate(len(labels))

    def _accumulate(self, inputs: Tensor, labels: Tensor, size: int) -> Tensor:
        """Add up the whole batch's gradient from parts of `size` images, and return its loss."""
        criterion, count = self.round.criterion, len(labels)
        if size == count:
            loss = criterion(self.logits(inputs, labels), labels)
            self.round.descent.backward(loss)
            return loss.detach()
        self.network.zero_grad()  # A try that ran out of memory may have left some.
        parts = []
        for start in range(0, count, size):
            logits = self.logits(inputs[start : start + size], labels[start : start + size])
            # With constants for the other images, a part has its own weight in the batch's mean.
            among_all = pad(logits, (0, 0, start, count - start - len(logits)))
            self.round.descent.backward(criterion(among_all, labels))
            parts.append(logits.detach())
        return criterion(torch.cat(parts), labels)

    def gradients(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name, the values and the gradient of each parameter that the loss reached."""
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None:
                yield name, parameter.detach(), parameter.grad


@dataclass(frozen=True)
class SiteUpdate:
    """A site's trained model. `weight` is its number of images, or what GA put in its place."""

    site: str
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


class Averaging:
    """x ← Σ pᵢyᵢ, where pᵢ are the updates' weights, normalised. The server takes that mean.

    Parameters
    ----------
    parameter_names
        The arrays that SGD moves. The others are buffers, which every base only averages.
    momentum
        That of the sites' SGD.
    """

    def __init__(self, parameter_names: Collection[str], momentum: float) -> None:
        self.parameter_names = parameter_names
        self.momentum = momentum
        # Checkpoints hold this, so it is all that a base may keep from round to round.
        self.sites: dict[str, SiteState] = {}

    def corrections(self, sites: Iterable[str]) -> Iterator[Arrays]:
        """Yield what each of these sites gets with the model, for its `LocalRule`."""
        return ({} for _ in sites)

    def refine(
        self, model: ArrayRecord, updates: Sequence[SiteUpdate], learning_rate: float
    ) -> Arrays:
        """Return the arrays that this base does not simply average, after a round from `model`."""
        return {}

    def drift(self, model: ArrayRecord, update: SiteUpdate, name: str) -> NDArray[Any]:
        """Return (x − yᵢ)/nᵢ for one parameter, with nᵢ the site's effective number of steps."""
        moved = model[name].numpy() - update.model[name].numpy()
        return np.asarray(moved / self.effective_steps(update))

    def effective_steps(self, update: SiteUpdate) -> float:
        """Return how many learning rates far a constant gradient would have moved the site."""
        steps, momentum = update.number(protocol.LOCAL_STEPS), self.momentum
        return float(steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


def weighted_mean(arrays: Iterable[NDArray[Any]], weights: Collection[float]) -> NDArray[Any]:
    """Average arrays as they come, so that only one of them need be in memory."""
    total = sum(weights)
    return np.asarray(sum(a * (w / total) for a, w in zip(arrays, weights, strict=True)))
