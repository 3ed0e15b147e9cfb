"""FedSAM (Qu et al., 2022): step from y with the gradient at y + ρ·g/‖g‖."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedsight.training.bases.fedavg import LocalRule
from fedsight.training.loop import batchnorm_layers


class SharpnessAware(LocalRule):
    """Descend from the worst point nearby, and so towards flat minima."""

    radius = 0.1

    def backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Climb, take the gradient there, and come back.

        The climb needs only a direction. If that has overflowed, the second gradient is NaN too,
        so the step is skipped.
        """
        loss = self.scaled_backward(inputs, labels)
        _, values, gradients = zip(*self.gradients(), strict=True)
        norm = nn.utils.get_total_norm(gradients).clamp(min=torch.finfo(loss.dtype).tiny)
        start = [value.clone() for value in values]
        for value, gradient in zip(values, gradients, strict=True):
            value.addcdiv_(gradient, norm, value=self.radius)

        self.network.zero_grad()
        with _statistics_left_alone(self.network):
            super().backward(inputs, labels)
        for value, original in zip(values, start, strict=True):
            value.copy_(original)
        return loss


@contextmanager
def _statistics_left_alone(network: nn.Module) -> Iterator[None]:
    """Keep BatchNorm from counting a batch twice."""
    layers = [layer for layer in batchnorm_layers(network) if layer.track_running_stats]
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True
