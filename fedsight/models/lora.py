"""LoRA (Hu et al., 2022): a layer's weight W becomes W + BA, with A and B of a low rank.

The mean of the sites' products BᵢAᵢ is not the product of their means. So A is fixed and the same
everywhere (Sun et al., 2024), and then Σ pᵢBᵢA = (Σ pᵢBᵢ)A for any weights pᵢ, GA's included.
Each site works A out from the layer's name and its pretrained weight, so only B travels.
"""

import copy
import hashlib
import math
import re
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsight.core.errors import InputError
from fedsight.models.device import without_tf32
from fedsight.models.encoder import Encoder

_ADAPTER = "default"


def with_adapters(encoder: Encoder, rank: int) -> Encoder:
    """Return a copy of a frozen encoder that shares its parameters, and has adapters with B = 0."""
    import peft  # It takes seconds to import.

    # In eval mode, torch's own transformer layers would read their weights past the adapters.
    torch.backends.mha.set_fastpath_enabled(False)
    names = _adaptable_layers(encoder)
    if not names:
        raise InputError(
            "--tune lora adapts a model's linear and convolutional layers after the first, and "
            "this one has none. Use --tune full or --tune head."
        )
    adapted = copy.deepcopy(encoder, {id(shared): shared for shared in encoder.parameters()})
    # A pattern, since peft would take a list's names for the endings of other names too.
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, names))
    )
    peft.inject_adapter_in_model(config, adapted.network, _ADAPTER)
    for name in names:
        weight = encoder.network.get_parameter(f"{name}.weight").detach()
        factor = adapted.network.get_parameter(f"{name}.lora_A.{_ADAPTER}.weight")
        factor.requires_grad_(False).copy_(fixed_factor(name, weight, rank))

    # BatchNorm's statistics change under --no-freeze-batchnorm.
    changing = {name for name, values in adapted.named_parameters() if values.requires_grad} | {
        name
        for prefix, layer in adapted.named_modules()
        if isinstance(layer, _BatchNorm)
        for name, _ in layer.named_buffers(prefix)
    }
    adapted.fixed = frozenset(adapted.state_dict()) - changing
    return adapted.eval()


def fixed_factor(name: str, weight: Tensor, rank: int) -> Tensor:
    """Return the (rank, ...) factor A of a layer whose weight has the shape (outputs, ...).

    Its entries are plus or minus the weight's root mean square. A step on B then changes each
    layer in proportion to its size, which differs tenfold between models. The signs come from a
    hash, which no version of a library can change. Stored runs depend on them.
    """
    count = rank * weight[0].numel()
    digest = hashlib.shake_256(name.encode()).digest(math.ceil(count / 8))
    bits = np.unpackbits(np.frombuffer(digest, np.uint8), count=count)
    signs = 2 * torch.from_numpy(bits).float().view(rank, *weight.shape[1:]) - 1
    return signs * weight.square().mean().sqrt().item()


def merge_adapters(encoder: Encoder) -> None:
    """Add each BA to its W and remove the adapters, which leaves the pretrained architecture."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(encoder.network.named_modules()):
        if isinstance(layer, LoraLayer):
            with without_tf32(encoder.device):  # peft multiplies the factors by a convolution.
                layer.merge()
            encoder.network.set_submodule(name, layer.get_base_layer())
    encoder.fixed = frozenset()


@torch.no_grad()
def _adaptable_layers(encoder: Encoder) -> list[str]:
    """Return the plain layers that the network calls. Of others it reads only the weights.

    The layer that takes the pixels is left out. In a vision transformer its gradient outweighs
    all the others together, and training collapses.
    """
    layers = encoder.network.named_modules()
    names: dict[nn.Module, str] = {
        layer: name for name, layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: called.append(own)))
        encoder(encoder.probe_image())
    return [names[layer] for layer in dict.fromkeys(called[1:]) if _is_plain(layer)]


def _is_plain(layer: nn.Module) -> bool:
    """Tell whether W + BA does what the layer and an adapter beside it do. A subclass may not."""
    if type(layer) is nn.Conv2d:
        return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return type(layer) is nn.Linear
