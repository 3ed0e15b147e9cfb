"""What every image format shares: the limits on its size, and the way down to 8 bits."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# (h, w) grey values or (h, w, 3) colours, of any depth.
Pixels = NDArray[Any]
# A reader calls this with a number of pixels before it decodes them. It waits until they fit.
Reserve = Callable[[int], None]

MAX_PIXELS = 80_000_000
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"

_LONGEST_SHAPE = 200
_SENSOR_DEPTHS = (8, 10, 12, 14)
MOST_HOT_PIXELS = 0.001
_VALUES_PER_STRIP = 2**20

# glibc keeps freed blocks of up to 32 MB for the thread that had them. In Pillow's usual 16 MB
# blocks, each thread would hold on to the memory of the largest image that it ever decoded.
if "PILLOW_BLOCK_SIZE" not in os.environ:
    Image.core.set_block_size(2**26)  # type: ignore[attr-defined]


def require_within_limit(width: int, height: int) -> None:
    """Refuse an image by the size in its header."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"at {width:,} × {height:,}, {TOO_LARGE}")
    # Scaling the short side up would make the long one vast.
    if max(width, height) > _LONGEST_SHAPE * min(width, height):
        raise ValueError(
            f"at {width:,} × {height:,}, it is over {_LONGEST_SHAPE} times as long as wide"
        )


class PixelBudget:
    """Bounds the pixels that all threads hold at once, so memory does not grow with the cores."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._changed = threading.Condition()

    @contextmanager
    def reserved(self, pixels: int) -> Iterator[None]:
        """Wait until this many pixels are free, and hold them."""
        pixels = min(pixels, self._total)
        with self._changed:
            self._changed.wait_for(lambda: pixels <= self._free)
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify_all()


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
