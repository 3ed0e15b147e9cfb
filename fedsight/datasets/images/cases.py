"""Which frames stand for a clip or a volume, and how their values become 8 bits.

Nothing here depends on the format, so one volume gives the same frames however it is stored.
"""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from fedsight.datasets.images.pixels import Pixels, stretched
from fedsight.datasets.images.reader import Reader
from fedsight.datasets.images.scales import extent_of, sampled

# A case's frames are all held at once, so larger ones are reduced.
LONGEST_SIDE = 1024
# A frame is blank if its values spread this little, as a share of the liveliest frame's.
_BLANK = 0.02
# Red, green and blue show the lungs, soft tissue and bone, in Hounsfield units.
_CT_WINDOWS = ((-1350, 150), (-160, 240), (-500, 1300))
_AIR, _LEAST_AIR = (-1100, -900), 0.05


def frames_of_case(reader: Reader, most: int) -> list[Image.Image]:
    """Return the middle frame of each of `most` equal parts, but for the blank ones."""
    total = reader.geometry.frames
    parts = min(most, total)
    numbers = [(2 * part + 1) * total // (2 * parts) for part in range(parts)]
    read = {number: _reduced(values) for number, values in reader.frames(numbers)}
    spreads = {n: sampled(read[n]).std(axis=(0, 1), dtype=np.float64).max() for n in numbers}
    least = _BLANK * max(spreads.values())
    frames = [read[n] for n in numbers if spreads[n] > least] or [read[numbers[parts // 2]]]

    if frames[0].dtype == np.uint8:
        return [Image.fromarray(frame) for frame in frames]
    some = [sampled(frame) for frame in frames]
    if reader.modality == "CT" or (not reader.modality and _shows_air(some)):
        return [Image.merge("RGB", [stretched(f, *w) for w in _CT_WINDOWS]) for f in frames]
    scale = extent_of(some)
    return [stretched(frame, *scale) for frame in frames]


def _reduced(values: Pixels) -> Pixels:
    """Return a frame that is small enough, with its lowest value wherever it has none."""
    if values.dtype != np.uint8:
        values = values.astype(np.float32)
        known = np.isfinite(values)
        values[~known] = values[known].min() if known.any() else 0
    factor = math.ceil(max(values.shape) / LONGEST_SIDE)
    return np.asarray(Image.fromarray(values).reduce(factor))


def _shows_air(frames: Sequence[Pixels]) -> bool:
    """Tell a CT scan that does not say what it is, by the air around and in the body."""
    shares = [((_AIR[0] < frame) & (frame < _AIR[1])).mean() for frame in frames]
    return bool(np.mean(shares) >= _LEAST_AIR)
