"""Which values of a deep image become black and white.

A scale for each image would erase differences in brightness. So each source gets one, and a model
keeps those of its sources. An image's scale then follows from that list and the image alone, and
is the same in training as in predicting, wherever the image comes from.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedsight.datasets.images.pixels import MOST_HOT_PIXELS, Pixels

# The values that are black and white. An image's extent, its lowest and highest, has this form too.
Scale = tuple[float, float]
Scales = tuple[Scale, ...]
# A reader gives this an image's planes. Without an answer, it goes by the depth in use.
Rescale = Callable[[Sequence[Pixels]], Scale | None]

# So many images reach each end of a source's scale, which therefore tells of no single one.
_IMAGES_AT_EACH_END = 5
_STEPS = 4
# Sources share a scale if that costs none of them more than two of its 8 bits.
_MOST_WIDENING = 4
_LEAST_OVERLAP = 0.25
# Values that lie this many times their spread above 0 have an offset, as CT often has 32,768.
_OFFSET = 6
_SAMPLED_SIDE = 512


def sampled(values: Pixels) -> Pixels:
    """Return a view of evenly spread pixels, which are enough to find an image's extent."""
    return values[:: 1 + len(values) // _SAMPLED_SIDE, :: 1 + values.shape[1] // _SAMPLED_SIDE]


def extent_of(planes: Sequence[Pixels]) -> Scale:
    """Return an image's lowest and highest value, apart from a few dead or hot pixels."""
    values = np.concatenate([plane.ravel() for plane in planes]).astype(np.float64)
    low, high = np.quantile(values, [MOST_HOT_PIXELS, 1 - MOST_HOT_PIXELS], method="nearest")
    return float(low), float(high)


def scale_of_source(extents: Sequence[Scale]) -> Scales:
    """Return the one scale of a source's deep images, or none if they are too few."""
    if len(extents) < _IMAGES_AT_EACH_END:
        return ()
    lows, highs = map(sorted, zip(*extents, strict=True))
    low, high = lows[_IMAGES_AT_EACH_END - 1], highs[-_IMAGES_AT_EACH_END]
    return (_rounded((low, high)),) if low < high else ()


def shared(scales: Iterable[Scale]) -> Scales:
    """Join the sources' scales that are alike, so that one value looks the same at all of them."""
    groups: dict[Scale, Scale] = {}  # From the narrowest of each group to the scale of all.
    for scale in sorted(set(scales), key=lambda scale: (_width(scale), scale)):
        for narrowest, (black, white) in groups.items():
            joined = min(black, scale[0]), max(white, scale[1])
            if _width(joined) <= _MOST_WIDENING * _width(narrowest):
                groups[narrowest] = joined
                break
        else:
            groups[scale] = scale
    return tuple(sorted(groups.values(), key=_width))


def scale_for(extent: Scale, scales: Scales) -> Scale | None:
    """Return the scale that covers most of an image's extent, and of equals the narrowest.

    If none suits it, it goes by its depth, unless that would turn it all grey.
    """
    low, high = extent

    def overlap(scale: Scale) -> float:
        return min(high, scale[1]) - max(low, scale[0])

    if scales and overlap(best := max(scales, key=overlap)) >= _LEAST_OVERLAP * _width(extent):
        return best
    return _rounded(extent) if 0 < _OFFSET * _width(extent) < low else None


def among(scales: Scales | None) -> Rescale:
    """Return the rule of a model with these scales. With None, each image goes by its depth."""
    return lambda planes: None if scales is None else scale_for(extent_of(planes), scales)


BY_DEPTH = among(None)


def _rounded(extent: Scale) -> Scale:
    """Widen an extent to round numbers, in steps of a quarter to a half of its width."""
    step = 2.0 ** math.ceil(math.log2(_width(extent))) / _STEPS
    return step * math.floor(extent[0] / step), step * math.ceil(extent[1] / step)


def _width(scale: Scale) -> float:
    return scale[1] - scale[0]
