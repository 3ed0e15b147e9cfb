"""Where in an image the evidence for a score lies, by Grad-CAM (Selvaraju et al., 2017).

It needs the last layer that still has a vector for each place, and that the features depend on.
That is a convolutional network's last feature map, the tokens that a transformer pools, or the
input of the last attention that reaches its class token. The backward pass ends at that layer.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from fedsight.core.arrays import Features
from fedsight.core.errors import InputError

# A coarser grid tells too little, so a small image gets its map from an earlier layer.
_WANTED_SIDE = 4
# As a share of the side. Single tokens of a transformer are noisy.
_BLUR = 1 / 14


class _Tap(NamedTuple):
    """A layer's output, and the zeros that were added to it, which take its gradient."""

    layer: nn.Module
    output: Tensor
    zeros: Tensor


def last_spatial_layer(network: nn.Module, image: Tensor) -> nn.Module:
    """Find the layer by following a batch of one image, since no library names it."""
    with _tapped(filter(_may_be_spatial, network.modules()), len(image)) as taps:
        features = network(image)
    # The plain sum of normalised features would be a constant.
    score = (features * torch.linspace(-1, 1, features.shape[1], device=features.device)).sum()
    sides = [_as_grid(tap.output).shape[1] for tap in taps]
    for tap, side in zip(reversed(taps), reversed(sides), strict=True):
        if score.requires_grad and side >= min(_WANTED_SIDE, max(sides)):
            (slope,) = torch.autograd.grad(score, tap.zeros, retain_graph=True, allow_unused=True)
            if slope is not None and _as_grid(slope).any():
                return tap.layer
    raise InputError(
        "This model can have no heat maps, as no gradient reaches a feature map or patches in it."
    )


def grad_cam(
    network: nn.Module, layer: nn.Module, frames: Tensor, score: Callable[[Tensor], Tensor]
) -> Features:
    """Return (f, side, side) maps between 0 and 1, for the (f, 3, size, size) frames of a case.

    `score` turns their (f, d) features into some scores. A place gets the most that it gives to
    any of them, beyond what the case's average place gives, as a share of what the best one gives.
    """
    with _tapped([layer], len(frames)) as taps:
        scores = score(network(frames))
    places = _as_grid(taps[-1].output).float()
    places = places - places.mean(dim=(0, 1, 2))
    side, shift = 2 * places.shape[1], -_pads_as_it_strides(network)
    maps = np.zeros((len(frames), side, side), np.float32)
    for each in scores:
        (slope,) = torch.autograd.grad(each, taps[-1].zeros, retain_graph=True)
        weights = _as_grid(slope).float().mean(dim=(1, 2), keepdim=True)
        halves = (places * weights).sum(dim=3).cpu().numpy().repeat(2, axis=1).repeat(2, axis=2)
        aligned = ndimage.shift(halves, (0, shift, shift), order=0, mode="nearest")
        evidence = ndimage.gaussian_filter(aligned, _BLUR * side, axes=(1, 2))
        if evidence.max() > 0:
            maps = maps.clip(min=evidence / evidence.max())
    return maps


def _pads_as_it_strides(network: nn.Module) -> bool:
    """Tell whether a place is centred on its cell's top left corner, as it is in a ResNet."""
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    stem = next((layer for layer in convolutions if layer.stride[0] > 1), None)
    return stem is not None and stem.padding[0] == stem.kernel_size[0] // 2 > 0


def _may_be_spatial(layer: nn.Module) -> bool:
    """Pass over the single layers inside an attention, whose outputs only look like a grid."""
    is_block = any(True for _ in layer.children())
    return is_block or isinstance(layer, nn.Conv2d) or "Norm" in type(layer).__name__


@contextmanager
def _tapped(layers: Iterable[nn.Module], images: int) -> Iterator[list[_Tap]]:
    """Collect, in their order, those of the layers' outputs that are a square grid of vectors."""
    taps: list[_Tap] = []

    def tap(layer: nn.Module, _: object, output: object) -> Tensor | None:
        if isinstance(output, Tensor) and output.ndim in (3, 4) and output.is_floating_point():
            count, rows, columns = _as_grid(output).shape[:3]
            if count == images and rows == columns > 1:
                zeros = torch.zeros_like(output, requires_grad=True)
                taps.append(_Tap(layer, output.detach(), zeros))
                return output + zeros
        return None

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(tap))
        yield taps


def _as_grid(output: Tensor) -> Tensor:
    """Return feature maps or tokens as (n, h, w, d). Any other tokens come before the patches."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        return output[:, -(side**2) :].reshape(len(output), side, side, -1)
    return output.movedim(1, 3) if output.shape[2] == output.shape[3] else output
