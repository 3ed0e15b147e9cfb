"""Quicker ways for a CPU to compute what an encoder does. They change only the rounding.

- **Folding.** A BatchNorm layer that uses its stored statistics scales and shifts each channel, so
  the convolution before it can do that with other weights. The gradients stay the same too.
- **Packing.** PyTorch converts a layer's weights to oneDNN's type and layout in every pass.
  Weights that do not change can be converted once.
- **Attention.** In bf16, PyTorch's fused attention takes twice as long as its two products.
- **GELU.** Its approximation by tanh takes six times as long as the exact function, from which it
  differs by under 0.0005. In bf16, that is a sixteenth of the step between the numbers after 1.

All intercept PyTorch's functions inside a `with` block, so the network itself is left as it is.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedsight.models.encoder import Encoder, in_eval_mode

# The operations that `torch.compile` uses for a frozen model. They are not in PyTorch's public API.
_ONEDNN = torch.ops.mkldnn
_OPERATIONS = (
    *("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported"),
    *("_reorder_convolution_weight", "_convolution_pointwise"),
)
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")
# Beyond this, the matrix of attention takes too much memory.
_MOST_TOKENS = 300

Function = Callable[..., Any]
Block = AbstractContextManager[object]


def can_pack(device: torch.device, arithmetic: torch.dtype) -> bool:
    """Tell whether this machine has the kernels, which are for x86 CPUs."""
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(hasattr(_ONEDNN, name) for name in _OPERATIONS)
        and (
            arithmetic == torch.float32
            or (arithmetic == torch.bfloat16 and _ONEDNN._is_mkldnn_bf16_supported())
        )
    )


def is_packed(encoder: Encoder) -> bool:
    """Tell whether the blocks below apply to an encoder. A site's own code runs as it is."""
    return not encoder.has_own_code and can_pack(encoder.device, encoder.arithmetic)


def folded(network: nn.Module) -> Block:
    """Return a block in which to train a network. Its BatchNorm layers must keep their mode."""
    encoder = _encoder_in(network)
    gains = encoder and (_pairs_in(encoder) or encoder.arithmetic == torch.bfloat16)
    return _Folding(encoder) if encoder and gains else nullcontext()


def packed(network: nn.Module) -> Block:
    """Return a block in which to infer. Threads may share it for as long as no weight changes."""
    encoder = _encoder_in(network)
    return _Packing(encoder) if encoder else nullcontext()


def packed_once(encoder: Encoder) -> Block:
    """Return the same `packed` block each time, for an encoder whose weights never change."""
    if encoder not in _blocks or _blocks[encoder][0] != (encoder.device, encoder.arithmetic):
        _blocks[encoder] = (encoder.device, encoder.arithmetic), packed(encoder)
    return _blocks[encoder][1]


def _encoder_in(network: nn.Module) -> Encoder | None:
    """Return the network's encoder, if it has one that these kernels suit."""
    encoders = (part for part in network.modules() if isinstance(part, Encoder))
    return next(filter(is_packed, encoders), None)


@dataclass(frozen=True)
class _Pair:
    """A convolution's weight, and the BatchNorm layer that alone takes its output."""

    weight: Tensor
    norm: nn.BatchNorm2d

    def fold(self, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of one convolution that does the work of both."""
        norm: Any = self.norm
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        shift = -norm.running_mean if bias is None else bias - norm.running_mean
        return self.weight * scale.view(-1, 1, 1, 1), norm.bias + shift * scale


_blocks: WeakKeyDictionary[Encoder, tuple[object, Block]] = WeakKeyDictionary()
_pairs: WeakKeyDictionary[Encoder, list[_Pair]] = WeakKeyDictionary()


def _pairs_in(encoder: Encoder) -> list[_Pair]:
    """Return the pairs whose BatchNorm layer now uses its stored statistics."""
    if encoder not in _pairs:
        _pairs[encoder] = _find_pairs(encoder)
    return [pair for pair in _pairs[encoder] if not pair.norm.training]


def _find_pairs(encoder: Encoder) -> list[_Pair]:
    """Follow an image through the network, since the order of its layers does not tell."""
    norms = {
        id(layer.running_mean): layer
        for layer in encoder.modules()
        if isinstance(layer, nn.BatchNorm2d) and layer.affine and layer.track_running_stats
    }
    if not norms:
        return []
    with torch.no_grad(), in_eval_mode(encoder), _Tracing() as trace:
        encoder.forward(encoder.probe_image())
    uses = Counter(id(tensor) for _, given, _ in trace.calls for tensor in given)
    weights = {id(output): given[1] for f, given, output in trace.calls if f is torch.conv2d}
    pairs = []
    # Without stored statistics, as when a layer standardises its weights, there is one tensor.
    calls = (given for f, given, _ in trace.calls if f is functional.batch_norm and given[1:])
    for maps, mean, *_ in calls:
        weight, norm = weights.get(id(maps)), norms.get(id(mean))
        is_used_once = all(uses[id(tensor)] == 1 for tensor in (maps, mean, weight))
        if norm and isinstance(weight, nn.Parameter) and is_used_once:
            pairs.append(_Pair(weight, norm))
    return pairs


class _Tracing(TorchFunctionMode):
    """Notes each function that computes, with its tensors and its result."""

    def __init__(self) -> None:
        self.calls: list[tuple[Function, list[Tensor], object]] = []

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            self.calls.append((function, tensors, result))
        return result


class _Folding(TorchFunctionMode):
    def __init__(self, encoder: Encoder) -> None:
        self._pairs = {id(pair.weight): pair for pair in _pairs_in(encoder)}
        self._folded_means = {id(pair.norm.running_mean) for pair in self._pairs.values()}

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._in_place_of(function)(*args, **kwargs or {})

    def _in_place_of(self, function: Function) -> Function:
        if function is torch.conv2d:
            return self._conv2d
        if function is functional.scaled_dot_product_attention:
            return _attention
        if function is functional.gelu:
            return _gelu
        return self._batch_norm if function is functional.batch_norm else function

    def _conv2d(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        return torch.conv2d(input, *self._fold(weight, bias), *args, **kwargs)

    def _batch_norm(self, input: Tensor, running_mean: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if id(running_mean) in self._folded_means:
            return input
        return functional.batch_norm(input, running_mean, *args, **kwargs)

    def _fold(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        pair = self._pairs.get(id(weight))
        return pair.fold(bias) if pair else (weight, bias)


class _Packing(_Folding):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._weights = {id(weight): weight for weight in encoder.parameters()}
        self._packed: dict[tuple[int, int, torch.dtype], tuple[Tensor, Tensor | None]] = {}
        self._lock = threading.Lock()
        # The packed convolution's output has this layout, which a few networks cannot take.
        self._is_channels_last = encoder.layout_on(encoder.device) == torch.channels_last

    def _in_place_of(self, function: Function) -> Function:
        if function is torch.conv2d and self._is_channels_last:
            return self._packed_conv2d
        if function is functional.linear:
            return self._linear
        if function is functional.multi_head_attention_forward:
            return _multi_head
        return super()._in_place_of(function)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        def pack(values: Tensor) -> Any:
            return _ONEDNN._reorder_linear_weight(values, input.shape[:-1].numel())

        if input.ndim > 1 and weight.ndim == 2 and (ready := self._pack(input, weight, bias, pack)):
            return _ONEDNN._linear_pointwise(*ready, *_NO_ACTIVATION)
        return functional.linear(input, weight, bias)

    def _packed_conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        geometry = _pair(padding), _pair(stride), _pair(dilation), groups

        def pack(values: Tensor) -> Any:
            return _ONEDNN._reorder_convolution_weight(values, *geometry, input.shape)

        is_usual = input.ndim == 4 and not isinstance(padding, str)
        if is_usual and (ready := self._pack(input, weight, bias, pack)):
            return _ONEDNN._convolution_pointwise(*ready, *geometry, *_NO_ACTIVATION)
        return self._conv2d(input, weight, bias, stride, padding, dilation, groups)

    def _pack(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, pack: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """Return a kernel's three tensors, unless the network computes this layer's weights."""
        # A network may keep some of its layers out of autocast.
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        key = id(weight), id(bias), dtype
        if key not in self._packed:
            is_stored = id(weight) in self._weights and (bias is None or id(bias) in self._weights)
            if not is_stored or dtype not in (torch.float32, torch.bfloat16):
                return None
            with self._lock:
                if key not in self._packed:
                    weight, bias = self._fold(weight, bias)
                    bias = None if bias is None else bias.to(dtype)
                    self._packed[key] = pack(weight.to(dtype)), bias
        return input.to(dtype), *self._packed[key]


def _multi_head(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """Keep PyTorch from copying frozen weights for each token, as it does in SigLIP's pooling."""
    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    return functional.multi_head_attention_forward(*inputs, *args, **options)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """Write attention out, unless it has a mask, dropout or anything else unusual."""
    others = [*args, *(option for name, option in options.items() if name != "scale")]
    is_usual = all(isinstance(option, float | bool | None) and not option for option in others)
    if is_usual and query.dtype == torch.bfloat16 and key.shape[-2] <= _MOST_TOKENS:
        scale = options.get("scale") or query.shape[-1] ** -0.5
        # Softmax ignores what the keys share, and smaller products are rounded less.
        key = key.contiguous() - key.detach().mean(dim=-2, keepdim=True)
        return (query * scale @ key.mT).softmax(dim=-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, *args, **options)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    is_coarse = input.dtype == torch.bfloat16
    return functional.gelu(input, approximate="none" if is_coarse else approximate)
