"""The way from an image to the tensor that a model expects."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from fedsight.datasets.images.decoding import with_image
from fedsight.models.device import send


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
    """

    size: int
    resize: int
    squash: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def at_size(self, size: int | None) -> Self:
        """Return the preprocessing that shows the same view in another number of pixels."""
        if size is None:
            return self
        return replace(self, size=size, resize=round(self.resize * size / self.size))

    def of_whole_image(self) -> Self:
        """Return the preprocessing that cuts nothing off."""
        return replace(self, resize=self.size, squash=True)

    def read(self, path: Path) -> Image.Image:
        """Return the square that the model sees of an image file."""
        return with_image(path, self.frame, self.resize)

    def frame(self, image: Image.Image) -> Image.Image:
        """Return the square that the model sees of an image.

        These are torchvision's Resize and CenterCrop, which take two seconds to import.
        """
        width, height = (
            self.resize if self.squash else self.resize * side // min(image.size)
            for side in image.size
        )
        scaled = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        left, top = (_margin(side - self.size) for side in scaled.size)
        return scaled.crop((left, top, left + self.size, top + self.size))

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
    return send(torch.tensor(values, dtype=like.dtype), like.device).view(-1, 1, 1)
