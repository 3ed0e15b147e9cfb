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
# A source's black and white, and the least spread of its images. A flatter one is from elsewhere.
SourceScale = tuple[float, float, float]
Scales = tuple[SourceScale, ...]
# A reader gives this an image's planes. Without an answer, it goes by the depth in use.
Rescale = Callable[[Sequence[Pixels]], Scale | None]

# So many images reach each end of a source's scale, which therefore tells of no single one.
_IMAGES_AT_EACH_END = 5
_STEPS = 4
# Sources share a scale if that costs none of them more than two of its 8 bits.
_MOST_WIDENING = 4
_LEAST_OVERLAP = 0.6
# Other ways to store the same picture, as a factor and an offset, in the order that they are tried.
_DEEPER, _SIGN = 2**4, 2**15
_STORAGES = ((1, 0), (1, _SIGN), (1, -_SIGN), (1 / _DEEPER, 0), (1 / _DEEPER, _SIGN), (_DEEPER, 0))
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
    if low >= high:
        return ()
    scale, flat = _rounded((low, high)), sorted(map(_width, extents))[_IMAGES_AT_EACH_END - 1]
    least = 2.0 ** math.floor(math.log2(flat / 2)) if flat else 0.0
    return ((*scale, min(least, _span(scale) / _DEEPER)),)


def shared(scales: Iterable[SourceScale]) -> Scales:
    """Join the sources' scales that are alike, so that one value looks the same at all of them."""
    groups: dict[SourceScale, SourceScale] = {}  # From each group's narrowest to its whole.
    for scale in sorted(set(scales), key=lambda scale: (_width(scale), scale)):
        for narrowest, (black, white, least) in groups.items():
            joined = min(black, scale[0]), max(white, scale[1]), min(least, scale[2])
            if _width(joined) <= _MOST_WIDENING * _width(narrowest):
                groups[narrowest] = joined
                break
        else:
            groups[scale] = scale
    return tuple(sorted(groups.values(), key=_width))


def scale_for(extent: Scale, scales: Scales) -> Scale | None:
    """Return an image's scale. If none suits it, it goes by its depth, unless that is all grey."""
    return _suiting(extent, scales) or (
        _rounded(extent) if 0 < _OFFSET * _width(extent) < extent[0] else None
    )


def for_new_source(measured: SourceScale, scales: Scales) -> SourceScale:
    """Return a new source's scale. One of the model's comes first, as its head learnt on those."""
    black, white, least = measured
    alike = tuple((low, high, (high - low) / _MOST_WIDENING) for low, high, _ in scales)
    return (*(_suiting((black, white), alike) or (black, white)), least)


def _suiting(extent: Scale, scales: Scales) -> Scale | None:
    """Return the scale that covers most of an extent, and of equals the narrowest.

    If none covers enough of it, or it is too flat for those that do, they are moved to another way
    of storing values. That keeps the differences in brightness within a new source.
    """
    spread = _width(extent)

    def overlap(scale: Scale) -> float:
        return min(extent[1], scale[1]) - max(extent[0], scale[0])

    for factor, offset in _STORAGES:
        moved = [
            (factor * black + offset, factor * white + offset)
            for black, white, least in scales
            if not 0 < spread < max(factor * least, white - black if factor > 1 else 0)
        ]
        if moved and overlap(best := max(moved, key=overlap)) >= _LEAST_OVERLAP * spread:
            return best
    return None


def among(scales: Scales | None) -> Rescale:
    """Return the rule of a model with these scales. With None, each image goes by its depth."""
    return lambda planes: None if scales is None else scale_for(extent_of(planes), scales)


BY_DEPTH = among(None)


def _rounded(extent: Scale) -> Scale:
    """Widen an extent to round numbers, in steps of a quarter to a half of its width."""
    step = _span(extent) / _STEPS
    return step * math.floor(extent[0] / step), step * math.ceil(extent[1] / step)


def _span(extent: Scale) -> float:
    """Return the least power of two that holds an extent's width."""
    return 2.0 ** math.ceil(math.log2(_width(extent)))


def _width(scale: Scale | SourceScale) -> float:
    return scale[1] - scale[0]
