"""SGD's steps, with the loss scaling that fp16 needs. Nothing in a step waits for the device."""

import torch
from torch import Tensor, nn

from fedsight.config import TrainingSettings
from fedsight.models.encoder import Encoder
from fedsight.training.scoring import device_of

# A site keeps no state, so the scale starts anew in each round. From PyTorch's 65,536 a small
# site would spend all its steps on coming down.
FIRST_SCALE = 1024.0


class Descent:
    """Takes one round's steps. Under fp16, one whose gradients overflow is skipped."""

    def __init__(self, network: nn.Module, recipe: TrainingSettings, server_round: int = 1) -> None:
        self._optimiser = torch.optim.SGD(
            network.parameters(),
            lr=recipe.learning_rate_in(server_round),
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self._optimiser.zero_grad()
        # Fused SGD would leave these uninitialised if its first step were skipped.
        for parameter in network.parameters() if recipe.momentum else ():
            self._optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

        device = device_of(network)
        encoders = (module for module in network.modules() if isinstance(module, Encoder))
        self.may_skip = any(encoder.arithmetic == torch.float16 for encoder in encoders)
        self._scaler = torch.amp.GradScaler(device.type, FIRST_SCALE, enabled=self.may_skip)
        self._one = torch.ones((), device=device)
        self._steps = torch.zeros((), dtype=torch.int64, device=device)

    def backward(self, loss: Tensor) -> None:
        """Leave a multiple of the loss's gradient in the parameters."""
        self._scaler.scale(loss).backward()

    def unscale(self) -> None:
        """Make it the gradient itself. This is done once for each step."""
        self._scaler.unscale_(self._optimiser)

    def step(self) -> None:
        """Move the parameters along their gradients, and clear those."""
        scale = self._scaler.scale(self._one)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        # A skipped step halves the scale, until that is 0.
        self._steps += (self._scaler.scale(self._one) >= scale) & (scale > 0)
        self._optimiser.zero_grad()

    @property
    def steps(self) -> int:
        """Those that were not skipped. Reading this waits for the device."""
        return int(self._steps)

    @property
    def is_finding_its_scale(self) -> bool:
        """Whether every step so far was skipped, and a lower scale is yet to be tried."""
        return self.steps == 0 and self.may_skip and self._scaler.get_scale() >= 1
