"""Random changes to training images, by the names that the `augment` setting uses.

The strengths of crop, flip, jitter and greyscale are those of the code that came with GA's paper.
The other changes imitate how laboratories differ. Images differ in size until they are
cropped, so that is done to each alone. The rest is done to a whole batch, on its device.
"""

import math
from collections.abc import Collection
from functools import reduce

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from fedsight.config import Augmentation
from fedsight.models.device import to_device

_SMALLEST_CROP_AREA = 0.7
_WIDEST_CROP = 4 / 3
_CROP_ATTEMPTS = 10
_JITTER = 0.4
_FLIP_PROBABILITY = 0.5
_GREYSCALE_PROBABILITY = 0.1
_ZOOMS: dict[Augmentation, tuple[float, float]] = {"zoom": (0.4, 1.5), "rescale": (0.45, 2.2)}
# `rescale` starts from so many times the model's side, so that magnifying shows real detail.
RESCALE_DETAIL = 2
_STAIN_MIX, _STAIN_SHIFT = 0.2, 0.2
# One gain for the amount of stain, and one for each channel.
_STAIN_GAIN, _CHANNEL_GAIN = 1.5, 1.2
# The spreads of `draw_colours`, and the part of them that a tint has.
_COLOUR_MIX, _COLOUR_GAIN, _COLOUR_SHIFT, _TINT = 0.19, 0.29, 0.16, 0.3
_BLUR_PROBABILITY = 0.4
# Black has no finite optical density. Half a level still rounds to black.
_DARKEST = 0.5 / 255


def side_for_cropping(size: int) -> float:
    """Return the shorter side beyond which no random crop of `size` pixels shows more detail."""
    return size / math.sqrt(_SMALLEST_CROP_AREA / _WIDEST_CROP)


def crop_box(width: int, height: int, chance: np.random.Generator) -> tuple[int, int, int, int]:
    """Draw a crop's left, top, right and bottom, as torchvision's RandomResizedCrop does."""
    for _ in range(_CROP_ATTEMPTS):
        area = width * height * chance.uniform(_SMALLEST_CROP_AREA, 1)
        shape = _WIDEST_CROP ** chance.uniform(-1, 1)
        across, down = round(math.sqrt(area * shape)), round(math.sqrt(area / shape))
        if across <= width and down <= height:
            left, top = chance.integers([width - across + 1, height - down + 1]).tolist()
            break
    else:
        across = min(width, round(height * _WIDEST_CROP))
        down = min(height, round(width * _WIDEST_CROP))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def random_crop(image: Image.Image, size: int, seed: int) -> Image.Image:
    """Return a square of `size` pixels that shows most of an image."""
    box = crop_box(*image.size, np.random.default_rng(seed))
    return image.crop(box).resize((size, size), Image.Resampling.BILINEAR)


def augment_batch(pixels: Tensor, names: Collection[Augmentation]) -> Tensor:
    """Change (n, 3, h, w) values between 0 and 1, each image by its own draws.

    With `rescale`, they come out smaller by `RESCALE_DETAIL`.
    """

    def draw() -> Tensor:
        return to_device(torch.rand(len(pixels), 1, 1, 1), pixels.device)

    # Only the chosen changes draw, so a seed's pixels do not depend on which others exist.
    if "flip" in names:
        pixels = torch.where(draw() < _FLIP_PROBABILITY, pixels.flip(-1), pixels)
    if {"rotate", *_ZOOMS}.intersection(names):
        pixels = warp(pixels, *draw_warp(len(pixels), names))
    if "rescale" in names:
        pixels = avg_pool2d(pixels, RESCALE_DETAIL)
    if "stain" in names:
        pixels = restain(pixels, *draw_stain(len(pixels)))
    if "recolour" in names or "tint" in names:
        pixels = restain(pixels, *draw_colours(len(pixels), 1 if "recolour" in names else _TINT))
    if "blur" in names:
        blurred = avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
        pixels = torch.where(draw() < _BLUR_PROBABILITY, blurred, pixels)
    if "jitter" in names:
        for index in torch.randperm(len(COLOUR_CHANGES)).tolist():
            pixels = COLOUR_CHANGES[index](pixels, _JITTER * (2 * draw() - 1))
    if "greyscale" in names:
        pixels = torch.where(draw() < _GREYSCALE_PROBABILITY, _grey(pixels), pixels)
    return pixels


def draw_warp(count: int, names: Collection[Augmentation]) -> tuple[Tensor, Tensor]:
    """Draw (n,) angles and (n,) zooms. A zoom's logarithm is uniform, as scales multiply."""
    angles = math.tau * torch.rand(count) if "rotate" in names else torch.zeros(count)
    zooms = (_log_uniform(*limits, count) for name, limits in _ZOOMS.items() if name in names)
    return angles, reduce(torch.mul, zooms, torch.ones(count))


def warp(pixels: Tensor, angles: Tensor, zooms: Tensor) -> Tensor:
    """Turn square images anticlockwise by radians, and magnify them, about their centres.

    Beyond its edges an image is mirrored, since blank corners would give the change away.
    """
    cos, sin, zero = angles.cos() / zooms, angles.sin() / zooms, torch.zeros_like(zooms)
    to_source = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = affine_grid(to_device(to_source, pixels.device), list(pixels.shape), align_corners=False)
    warped = grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    return warped.clamp(0, 1).contiguous(memory_format=torch.channels_last)


def draw_stain(count: int) -> tuple[Tensor, Tensor]:
    """Draw (n, 3, 3) matrices that mix and scale the channels, and (n, 3) shifts."""
    mix = torch.empty(count, 3, 3).uniform_(-_STAIN_MIX, _STAIN_MIX)
    # A channel gives up what it takes from the others, so mixing alone leaves grey as it is.
    mix += torch.diag_embed(1 - mix.sum(dim=2))
    gain = _log_uniform(1 / _STAIN_GAIN, _STAIN_GAIN, count, 1, 1)
    channel_gains = _log_uniform(1 / _CHANNEL_GAIN, _CHANNEL_GAIN, count, 3, 1)
    return gain * channel_gains * mix, torch.empty(count, 3).uniform_(-_STAIN_SHIFT, _STAIN_SHIFT)


def draw_colours(count: int, strength: float) -> tuple[Tensor, Tensor]:
    """Draw as `draw_stain` does, but so that grey too takes a colour, as under another camera."""
    mix = torch.eye(3) + strength * _COLOUR_MIX * torch.randn(count, 3, 3)
    gains = (strength * _COLOUR_GAIN * torch.randn(count, 3, 1)).exp()
    return gains * mix, strength * _COLOUR_SHIFT * torch.randn(count, 3)


def restain(pixels: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    """Map each pixel's optical density d = -log(pixel), in which stains add up, to M d + s."""
    density = -pixels.permute(0, 2, 3, 1).clamp(min=_DARKEST).log()
    mixed = torch.einsum("nij,nhwj->nhwi", to_device(matrices, pixels.device), density)
    shifted = mixed + to_device(shifts, pixels.device)[:, None, None]
    return (-shifted).exp().clamp(max=1).contiguous().permute(0, 3, 1, 2)


def _log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(math.log(low), math.log(high)).exp()


def _brightness(pixels: Tensor, change: Tensor) -> Tensor:
    return (pixels * (1 + change)).clamp(0, 1)


def _contrast(pixels: Tensor, change: Tensor) -> Tensor:
    return (pixels + change * (pixels - _grey(pixels).mean((2, 3), keepdim=True))).clamp(0, 1)


def _saturation(pixels: Tensor, change: Tensor) -> Tensor:
    return (pixels + change * (pixels - _grey(pixels))).clamp(0, 1)


def _hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Turn each pixel about the colour wheel, which has red at 0, green at 2 and blue at 4."""
    red, green, blue = pixels.split(1, dim=1)
    high = red.maximum(green).maximum(blue)
    span = high - red.minimum(green).minimum(blue)
    beyond_red = torch.where(high == green, blue - red + 2 * span, red - green + 4 * span)
    hue = torch.where(high == red, green - blue, beyond_red) / span.clamp(min=1e-12) + 6 * turns
    # A channel is at its highest within 1 of its own hue, and at its lowest from 2 away.
    distances = (((hue - own + 3) % 6 - 3).abs() for own in (0, 2, 4))
    channels = [(high - span * (distance - 1).clamp(0, 1))[:, 0] for distance in distances]
    return torch.stack(channels, dim=-1).permute(0, 3, 1, 2)


def _grey(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, dim=1)
    luma: Tensor = 0.299 * red + 0.587 * green + 0.114 * blue
    return luma


COLOUR_CHANGES = (_brightness, _contrast, _saturation, _hue)
