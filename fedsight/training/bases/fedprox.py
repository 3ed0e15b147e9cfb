"""FedProx (Li et al., 2020): the loss gains (μ/2)‖y − x‖², with x the global model."""

from torch import Tensor

from fedsight.models.classifier import trained_parameters
from fedsight.training.bases.fedavg import LocalRule
from fedsight.training.loop import LocalRound


class Proximal(LocalRule):
    """Pull the local model towards the global one."""

    def __init__(self, local_round: LocalRound) -> None:
        super().__init__(local_round)
        parameters = trained_parameters(self.network)
        self._start = {name: values.detach().clone() for name, values in parameters.items()}

    def backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Add the penalty's gradient, μ(y − x)."""
        loss = super().backward(inputs, labels)
        for name, values, gradient in self.gradients():
            gradient.add_(values - self._start[name], alpha=self.round.recipe.proximal_mu)
        return loss
