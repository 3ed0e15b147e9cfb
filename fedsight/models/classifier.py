"""The classifier that `ga` and `plain` train."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsight.core.arrays import Arrays
from fedsight.models.encoder import Encoder
from fedsight.models.fourier import Harmoniser
from fedsight.models.lora import with_adapters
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
    Under LoRA, an encoder that has no adapters yet is replaced by a copy with new ones.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if spec.harmonised:
        layers["harmoniser"] = Harmoniser(encoder.preprocessing)
    if spec.lora_rank and not encoder.fixed:
        encoder = with_adapters(encoder.loaded(), spec.lora_rank)
    if not spec.frozen:
        layers["encoder"] = encoder.loaded()
    head = ScaledHead if spec.head == "scaled" else nn.Linear
    layers["head"] = head(encoder.width, num_classes)
    return nn.Sequential(layers).to(encoder.device)


def get_weights(network: nn.Module) -> Arrays:
    """Return a copy of every parameter and buffer that training may change."""
    fixed, tensors = _fixed_names(network), network.state_dict()
    return {name: tensors[name].cpu().numpy().copy() for name in tensors if name not in fixed}


def set_weights(network: nn.Module, weights: Mapping[str, NDArray[Any]]) -> None:
    """Replace all that `get_weights` returns, and leave the network in eval mode."""
    fixed = _fixed_names(network)
    tensors = {name: tensor for name, tensor in network.state_dict().items() if name in fixed}
    network.load_state_dict(tensors | {name: torch.from_numpy(a) for name, a in weights.items()})
    # Some models, such as LeViT, keep what they derived from the old weights until they train.
    network.train().eval()


def trained_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that SGD moves."""
    fixed = _fixed_names(network)
    return {name: values for name, values in network.named_parameters() if name not in fixed}


def _fixed_names(network: nn.Module) -> set[str]:
    encoders = (
        (name, part) for name, part in network.named_children() if isinstance(part, Encoder)
    )
    return {f"{prefix}.{name}" for prefix, encoder in encoders for name in encoder.fixed}
