"""What a reader is: it turns a file into frames with their geometry.

To read another format, subclass `Reader` in a new file, and name it in `decoding.READERS`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from PIL import Image

from fedsight.datasets.images.pixels import Pixels
from fedsight.datasets.images.scales import Rescale

MAX_PIXELS, MAX_FRAMES = 80_000_000, 100_000
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"
CUT_OFF = "it is cut off"
# A reader recognises a file by so much of it.
START_BYTES = 1024

_LONGEST_SHAPE = 200

# Each frame with its number, in whichever order is the quickest to read.
Frames = Iterator[tuple[int, Pixels]]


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
        if min(self.width, self.height) < 1:
            raise ValueError("it has no pixels")
        if self.frames > MAX_FRAMES:
            raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")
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
    pixels_held
        How many pixels are in memory while a frame is decoded.
    modality
        DICOM's code for it, such as "CT", if the file tells.
    """

    suffixes: ClassVar[tuple[str, ...]]
    geometry: Geometry
    pixels_held: int
    modality = ""

    @abstractmethod
    def __init__(self, file: BinaryIO, wanted_side: int | None) -> None:
        """Read the header. A picture may be made smaller, if it is wanted only so large."""

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Tell whether a file that begins so is of this format, whatever its name."""
        return False

    @abstractmethod
    def frames(self, numbers: Sequence[int]) -> Frames:
        """Decode these frames, upright: as 8-bit grey or RGB, or as floats that need a scale."""


class StillReader(Reader):
    """A format that also holds still images."""

    @abstractmethod
    def picture(self, rescale: Rescale) -> Image.Image:
        """Decode a still image, upright and in 8-bit grey or RGB. A stack is refused."""


def not_a_still(kind: str) -> ValueError:
    """Return the refusal of a model, or a run, that reads only still images."""
    return ValueError(
        f"it is a {kind}, and only still images are read under --frames 0, "
        "or by a model of version 0.2 or earlier"
    )
