"""Plain SGD, and the three steps of it that another rule may replace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsight.config import TrainingSettings
from fedsight.training.descent import Descent


@dataclass(frozen=True)
class LocalRound:
    """What a rule works with. The network holds the global model as the round begins."""

    network: nn.Module
    criterion: nn.Module
    recipe: TrainingSettings
    correction: Mapping[str, Tensor]
    descent: Descent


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


def batchnorm_layers(network: nn.Module) -> list[_BatchNorm]:
    """Return the layers that keep statistics of their batches."""
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]
