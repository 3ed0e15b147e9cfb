"""A model's answers on some examples."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedsight.core.arrays import Features
from fedsight.evaluation.task import Task
from fedsight.models.cpu_kernels import packed
from fedsight.models.device import BatchLimit
from fedsight.training.examples import Examples


@dataclass(frozen=True)
class Answers:
    """(n, C) logits and the n true labels, on the CPU."""

    logits: Tensor
    labels: Tensor
    task: Task

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def loss(self) -> float:
        """The mean loss, or 0 without examples."""
        total = self.task.loss(self.logits.double(), self.labels, reduction="sum")
        return total.item() / max(len(self), 1)

    @property
    def losses(self) -> Tensor:
        """Each example's loss."""
        return self.task.loss(self.logits.double(), self.labels, reduction="none")

    @property
    def correct(self) -> float:
        """See `Task.count_correct`."""
        return self.task.count_correct(self.logits.numpy(), self.labels.numpy())

    @property
    def right_labels(self) -> Tensor:
        """The labels of the examples that were classified correctly."""
        return self.labels[torch.from_numpy(self.task.answers(self.logits.numpy())) == self.labels]

    def by_class(self, labels: Tensor) -> list[int]:
        """Count some of the labels."""
        return labels.bincount(minlength=self.logits.shape[1]).tolist()


@torch.no_grad()
def evaluate(network: nn.Module, examples: Examples, task: Task, batch_size: int) -> Answers:
    """Classify in eval mode."""
    network.eval()
    none = torch.empty(0, len(network.get_parameter("head.bias")))
    batches, limit = examples.batches(batch_size, device_of(network)), BatchLimit()
    with packed(network):
        logits = [limit.map(network, inputs) for inputs, _ in batches]
    return Answers(torch.cat(logits).cpu() if logits else none, examples.labels, task)


@torch.no_grad()
def features_of(network: nn.Module, examples: Examples, batch_size: int) -> Features:
    """Return the (n, d) features that a fine-tuned network gives its head."""
    *body, head = network.eval().children()
    encode = partial(BatchLimit().map, nn.Sequential(*body))
    with packed(network):
        batches = [encode(inputs) for inputs, _ in examples.batches(batch_size, device_of(network))]
    none = torch.empty(0, head.get_parameter("weight").shape[1])
    return (torch.cat(batches).cpu() if batches else none).numpy()


def device_of(network: nn.Module) -> torch.device:
    """Return where a network's weights are."""
    return next(network.parameters()).device
