"""A pretrained network, seen as a map from images to feature vectors.

An `Encoder` holds the network and the `Preprocessing` that it was trained with. A
`FeatureMapView` cuts a convolutional one in two, at its last pooling.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor, nn

from fedsight.algorithms.colours import ColourMatch, table_of
from fedsight.config import Precision
from fedsight.config.site_file import Pooling
from fedsight.core.errors import InputError
from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.images.scales import Scales, among
from fedsight.models.device import BatchLimit, arithmetic, to_device, without_tf32

Extract = Callable[[nn.Module, Tensor], Tensor]

_WIDEST_CHANNEL_BLOCK = 16  # oneDNN's with AVX-512. With AVX2 it is 8.


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, and normalise.

    Attributes
    ----------
    size
        Side of the square that the model sees.
    resize
        What the image's shorter side is scaled to before the crop.
    squash
        Scale the longer side to `resize` too, giving up the aspect ratio.
    interpolation
        The name of one of Pillow's resampling filters, in lower case.
    mean, std
        For each channel, of pixel values between 0 and 1.
    scales
        What brings deep images to 8 bits. It comes from the data, and is not in the fingerprint.
    frames
        The most that stand for a clip or a volume. That is not in the fingerprint either.
    colour_match
        What gives a new site's images the training sites' colours. Nor is it in the fingerprint.
    """

    size: int
    resize: int
    squash: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    scales: Scales | None = field(default=None, repr=False)
    frames: int = field(default=0, repr=False)
    colour_match: ColourMatch | None = field(default=None, repr=False)

    def at_size(self, size: int | None) -> Self:
        """Return the preprocessing that shows the same view in another number of pixels."""
        if size is None:
            return self
        return replace(self, size=size, resize=round(self.resize * size / self.size))

    def of_whole_image(self) -> Self:
        """Return the preprocessing that cuts nothing off."""
        return replace(self, resize=self.size, squash=True)

    def read(self, path: Path) -> list[Image.Image]:
        """Return the squares that the model sees of a case. A still image has one."""
        return with_frames(path, self.frame, self.frames, self.resize, among(self.scales))

    def frame(self, image: Image.Image) -> Image.Image:
        """Return the square that the model sees of an image.

        These are torchvision's Resize and CenterCrop, which take two seconds to import.
        """
        width, height = self._scaled(image.size)
        if image.size == (width, height) == (self.size, self.size):
            return self.recolour(image)
        # The width first, as in the ONNX file. Left to itself, Pillow may choose the other order.
        method = Image.Resampling[self.interpolation.upper()]
        left, top = _margin(width - self.size), _margin(height - self.size)
        # Each column is then scaled by itself, so those outside the square can go at once.
        wide = image.resize((width, image.height), method)
        columns = wide.crop((left, 0, left + self.size, image.height))
        tall = columns.resize((self.size, height), method)
        return self.recolour(tall.crop((0, top, self.size, top + self.size)))

    def box_in(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of the `frame` in an image of this size."""
        (left, right), (top, bottom) = (
            [round((_margin(scaled - self.size) + end) * side / scaled) for end in (0, self.size)]
            for side, scaled in zip(size, self._scaled(size), strict=True)
        )
        return left, top, right, bottom

    def _scaled(self, size: tuple[int, int]) -> list[int]:
        return [self.resize if self.squash else self.resize * side // min(size) for side in size]

    def recolour(self, frame: Image.Image) -> Image.Image:
        """Apply the match of colours, if there is one."""
        return frame.point(table_of(self.colour_match)) if self.colour_match else frame

    def normalise(self, pixels: Tensor) -> Tensor:
        """Map (n, 3, h, w) values between 0 and 1 to the model's input."""
        return (pixels - _by_channel(self.mean, pixels)) / _by_channel(self.std, pixels)

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """Undo `normalise`."""
        return inputs * _by_channel(self.std, inputs) + _by_channel(self.mean, inputs)


def _margin(spare: int) -> int:
    """Return where a centred crop begins. Below 0 it adds a black border."""
    return round(spare / 2) if spare >= 0 else -(-spare // 2)


def _by_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return to_device(torch.tensor(values, dtype=like.dtype), like.device).view(-1, 1, 1)


def check_pooling(pooling: Pooling | None, has_class_token: bool) -> None:
    """Refuse to pool a class token that the model lacks."""
    if pooling not in (None, "mean") and not has_class_token:
        raise InputError('This model has no class token. Set pooling to "mean", or leave it out.')


def pool_tokens(tokens: Tensor, pooling: Pooling, extra_tokens: int) -> Tensor:
    """Return the features of (n, t, d) tokens. The patches follow the class token and registers."""
    if tokens.ndim != 3:
        raise InputError("This model gives a feature map, not tokens to pool. Leave pooling out.")
    patches = tokens[:, extra_tokens:]
    if pooling == "class+centre":
        side = math.isqrt(patches.shape[1])
        middle = slice(side // 4, side - side // 4)
        patches = patches.unflatten(1, (side, side))[:, middle, middle].flatten(1, 2)
    parts = [tokens[:, 0] if p == "class" else patches.mean(dim=1) for p in pooling.split("+")]
    return torch.cat(parts, dim=1)


def pool_frames(features: Tensor) -> Tensor:
    """Return the (..., d) features of cases, from the (..., f, d) of their frames."""
    return features.mean(dim=-2)


@dataclass(frozen=True)
class Correction:
    """What version 0.1 did wrong with a model, and how it used it. Its stored runs need that."""

    fault: str
    preprocessing: Preprocessing
    extract: Extract


class Encoder(nn.Module):
    """A network without its classification layer, with the preprocessing that it was trained on.

    Parameters
    ----------
    network
        Holds the weights.
    preprocessing
        Makes the network's input.
    extract
        Calls the network on a batch and returns features of shape (n, d).
    width
        That d, if it is known. Otherwise the network is tried on an image.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        extract: Extract = nn.Module.__call__,
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing
        self.precision: Precision = "fp32"
        self.batch_limit = BatchLimit()  # For encoding. Training needs more memory.
        self._extract = extract
        self.eval()
        # Whatever else decides the features, such as a factory's code or a choice of pooling.
        self.code_id = ""
        self.correction: Correction | None = None
        # Not in the fingerprint, which must survive a library's rewriting of the model's files.
        self.config_id = ""
        self.revision: str | None = None  # Its commit, if it came from the Hub.
        # The tensors that LoRA leaves as they are. They are neither sent nor stored.
        self.fixed: frozenset[str] = frozenset()
        # A factory's code may compile itself, or keep results where two threads would mix them.
        self.has_own_code = False
        self._supports_channels_last = True
        self._overruns_onednn = any(map(_overruns_onednn, network.modules()))
        self.width = width or self._measure_width()

    def _measure_width(self) -> int:
        """Return the width, and find out whether the network supports the quicker memory layout."""
        try:
            self._set_layout(torch.channels_last)
            _, width = self.probe().shape
        except RuntimeError:  # As from a `view` of a feature map.
            self._supports_channels_last = False
        self._set_layout(torch.contiguous_format)
        if not self._supports_channels_last:
            _, width = self.probe().shape
        return width

    def _set_layout(self, layout: torch.memory_format) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=layout)

    def layout_on(self, device: torch.device) -> torch.memory_format:
        """Return the quickest safe layout. MPS has had faults in channels-last backward passes."""
        has_fault = device.type == "mps" or (device.type == "cpu" and self._overruns_onednn)
        is_safe = self._supports_channels_last and not has_fault
        return torch.channels_last if is_safe else torch.contiguous_format

    def probe_image(self) -> Tensor:
        """Return a fixed batch of one image."""
        size = self.preprocessing.size
        image = torch.linspace(-1, 1, 3 * size * size, device=self.device).view(1, 3, size, size)
        return image.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Return the features of a fixed image, after checking that it always gets the same."""
        image = self.probe_image()
        first, second = self(image), self(image)
        if not first.isfinite().all():
            raise ValueError("its features are NaN or infinite")
        if not torch.allclose(first, second, atol=1e-5):
            raise ValueError("it gives an image different features each time")
        features: Tensor = first
        return features

    def forward(self, images: Tensor) -> Tensor:
        """Map a batch of shape (n, 3, size, size) to features of shape (n, width).

        A batch of cases with f frames each has the shape (n, f, 3, size, size).
        """
        if images.ndim == 5:
            return pool_frames(self(images.flatten(0, 1)).unflatten(0, images.shape[:2]))
        if self.layout_on(images.device) == torch.contiguous_format:
            images = images.contiguous()
        kind, dtype = images.device.type, arithmetic(self.precision, images.device)
        with without_tf32(images.device) if dtype == torch.float32 else torch.autocast(kind, dtype):
            return self._extract(self.network, images).float()

    def loaded(self) -> "Encoder":
        """Return the encoder with its weights. warm.py has a kind that begins without them."""
        return self

    def place_on(self, device: torch.device) -> Self:
        """Move the weights, into the layout in which convolutions are quickest."""
        self._set_layout(self.layout_on(device))
        return self.to(device)

    @property
    def arithmetic(self) -> torch.dtype:
        """What `precision` comes to where the encoder is now."""
        return arithmetic(self.precision, self.device)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(chain(self.parameters(), self.buffers()), torch.empty(0)).device

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the preprocessing and `code_id`, as they are when first asked."""
        digest = hashlib.sha256(f"{self.preprocessing!r}{self.code_id}".encode())
        # Values alone are hashed: libraries rename their tensors between versions.
        for part in sorted(map(_hash_tensor, self.network.state_dict().values())):
            digest.update(part)
        return digest.hexdigest()


def _overruns_onednn(layer: nn.Module) -> bool:
    """Tell whether the layer's channels-last backward pass corrupts memory, as RepVGG's first does.

    See https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < _WIDEST_CHANNEL_BLOCK
    )


def _hash_tensor(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.cpu().contiguous().numpy().data).digest()


class FeatureMapView:
    """`features(maps(images))` equals `encoder(images)`, which is checked."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._pools = [m for m in encoder.modules() if isinstance(m, nn.AdaptiveAvgPool2d)]
        # AlexNet and VGG go on with dense layers.
        self._rest: nn.Module = getattr(encoder.network, "classifier", nn.Identity())
        if not self._pools or not self._halves_make_the_whole():
            raise InputError(
                "--base rsc needs a convolutional model whose last feature map is averaged into "
                "its features, such as a ResNet. Choose such a --model, or another base."
            )

    def maps(self, images: Tensor) -> Tensor:
        """Return the (n, c, h, w) input of the last pooling."""
        seen: list[Tensor] = []
        with self._pools[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self._encoder(images)
        return seen[-1].float()

    def features(self, maps: Tensor, steady: bool = False) -> Tensor:
        """Return the (n, width) features of feature maps; if `steady`, without dropout."""
        with in_eval_mode(self._rest) if steady else nullcontext():
            features: Tensor = self._rest(self._pools[-1](maps).flatten(1))
        return features

    @torch.no_grad()
    def _halves_make_the_whole(self) -> bool:
        image = self._encoder.probe_image()
        try:
            with in_eval_mode(self._encoder):
                whole, joined = self._encoder(image), self.features(self.maps(image))
        except (IndexError, RuntimeError):
            return False
        # Loose enough for bf16.
        return whole.shape == joined.shape and bool((whole - joined).norm() <= 0.05 * whole.norm())


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Switch a module to eval mode for a while, and then give each layer its own mode back."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
