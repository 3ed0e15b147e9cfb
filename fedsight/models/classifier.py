"""The classifier that `ga` and `plain` train."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsight.arrays import Arrays
from fedsight.models.encoder import Encoder
from fedsight.models.fourier import Harmoniser
from fedsight.models.spec import FEATURE_LENGTH, ClassifierSpec


class ScaledHead(nn.Linear):
    """A linear layer on rescaled features. It starts at zero, so it needs no seed."""

    def reset_parameters(self) -> None:
        """Start from a model that prefers no class."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        """Map (n, d) features to (n, C) logits."""
        return super().forward(FEATURE_LENGTH * nn.functional.normalize(input, dim=1))


def trainable_part(encoder: Encoder, num_classes: int, spec: ClassifierSpec) -> nn.Module:
    """Return what the sites train and send.

    That is a `head` on features or, on images, perhaps a `harmoniser`, the `encoder` and a `head`.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if spec.harmonised:
        layers["harmoniser"] = Harmoniser(encoder.preprocessing)
    if not spec.frozen:
        layers["encoder"] = encoder
    head = ScaledHead if spec.head == "scaled" else nn.Linear
    layers["head"] = head(encoder.width, num_classes)
    return nn.Sequential(layers).to(encoder.device)


def get_weights(network: nn.Module) -> Arrays:
    """Return a copy of every parameter and buffer."""
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def set_weights(network: nn.Module, weights: Mapping[str, NDArray[Any]]) -> None:
    """Replace every parameter and buffer, and leave the network in eval mode."""
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    # Some models, such as LeViT, keep what they derived from the old weights until they train.
    network.train().eval()
