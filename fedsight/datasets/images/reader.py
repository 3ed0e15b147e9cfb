"""What a reader is: it turns a file into frames with their geometry.

To read another format, subclass `Reader` in a new file, and name it in `decoding.READERS`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from PIL import Image

from fedsight.datasets.images.scales import Rescale

MAX_PIXELS = 80_000_000
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"

_LONGEST_SHAPE = 200


@dataclass(frozen=True)
class Geometry:
    """A frame's size as it is stored, the number of frames, and a pixel's height over its width."""

    width: int
    height: int
    frames: int = 1
    pixel_shape: float = 1.0

    @property
    def in_square_pixels(self) -> tuple[int, int]:
        """The size with the coarser axis stretched, as far as the limit on pixels allows."""
        width = round(self.width * max(1, 1 / self.pixel_shape))
        height = round(self.height * max(1, self.pixel_shape))
        fit = min(1, math.sqrt(MAX_PIXELS / (width * height)))
        return int(width * fit), int(height * fit)

    def require_within_limits(self) -> None:
        """Refuse an image by its header, before any memory is spent on it."""
        for width, height in ((self.width, self.height), self.in_square_pixels):
            if width * height > MAX_PIXELS:
                raise ValueError(f"at {width:,} × {height:,}, {TOO_LARGE}")
            # Scaling the short side up would make the long one vast.
            if max(width, height) > _LONGEST_SHAPE * min(width, height):
                raise ValueError(
                    f"at {width:,} × {height:,}, it is over {_LONGEST_SHAPE} times as long as wide"
                )


class Reader(ABC):
    """One open file. Any exception that it raises says why the file cannot be read.

    Attributes
    ----------
    suffixes
        A file with one of these is listed as an image.
    stack
        What a message calls a file of several frames.
    pixels_held
        How many pixels are in memory while a frame is decoded.
    """

    suffixes: ClassVar[tuple[str, ...]]
    stack: ClassVar[str]
    geometry: Geometry
    pixels_held: int

    @abstractmethod
    def __init__(self, file: BinaryIO, wanted_side: int | None) -> None:
        """Read the header. The frames may be made smaller, if they are wanted only so large."""

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Tell whether a file that begins so is of this format, whatever its name."""
        return False

    @abstractmethod
    def frames(self, rescale: Rescale) -> list[Image.Image]:
        """Decode the frames, upright and in 8-bit grey or RGB."""
