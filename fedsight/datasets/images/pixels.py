"""Bringing pixels of any depth down to 8 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# (h, w) grey values or (h, w, 3) colours, of any depth.
Pixels = NDArray[Any]

_SENSOR_DEPTHS = (8, 10, 12, 14)
MOST_HOT_PIXELS = 0.001
# A file that calls its pixels longer than this, for their width, is not believed.
LONGEST_PIXEL = 20
_VALUES_PER_STRIP = 2**20


def strips(values: Pixels) -> list[Pixels]:
    """Return views of a few rows each. Arithmetic on a whole large image would take gigabytes."""
    return np.array_split(values, min(len(values), 1 + values.size // _VALUES_PER_STRIP))


def rendered(values: Pixels, brightness: Callable[[Pixels], Pixels]) -> Image.Image:
    """Return an 8-bit image, given a function from values to between 0 (black) and 1 (white)."""
    levels = (np.rint(255 * brightness(strip).clip(0, 1)) for strip in strips(values))
    return Image.fromarray(np.concatenate([strip.astype(np.uint8) for strip in levels]))


def stretched(values: Pixels, black: float, white: float) -> Image.Image:
    """Return the 8-bit image in which these two values are black and white."""
    return rendered(values, lambda v: (v.astype(np.float32) - black) / ((white - black) or 1))


def bits_in_use(values: Pixels) -> int:
    """Return the depth of the data in 16-bit values.

    Cameras and scanners keep 8 to 14 bits there without saying so, which would otherwise turn
    black. A few hot pixels or a burnt-in mark do not make an image deeper.
    """
    for bits in _SENSOR_DEPTHS:
        above = sum(np.count_nonzero(strip >> bits) for strip in strips(values))
        if above <= MOST_HOT_PIXELS * values.size:
            return bits
    return 16


def top_8_bits(values: Pixels, bits: int) -> Image.Image:
    """Return the 8-bit image of unsigned values of this depth."""
    levels = ((strip >> (bits - 8)).clip(max=255).astype(np.uint8) for strip in strips(values))
    return Image.fromarray(np.concatenate(list(levels)))
