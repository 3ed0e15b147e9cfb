"""A site's colours in six numbers, and the change of each channel that gives it another's.

A stronger stain multiplies optical density, which is minus the logarithm of the light that passes,
and another lamp adds to it. The images are matched together, so what tells them apart remains.
"""

from functools import lru_cache

import numpy as np
from pydantic import FiniteFloat

from fedsight.core.arrays import Matrix, Vector

# The gain and the shift of optical density in red, green and blue.
ColourMatch = tuple[tuple[FiniteFloat, FiniteFloat], ...]

# The name of the mean and the spread of each channel, among a site's sums, and their shape.
COLOURS, COLOURS_SHAPE = "colours", (2, 3)

_DENSITY = -np.log(np.arange(1, 257) / 256)
# One image among a hundred moves the numbers by about a tenth of this.
_STEP = 0.01
# A channel that is nearly flat would have its noise blown up.
_MOST_GAIN = 3


def colours_of(histogram: Vector) -> Matrix:
    """Return the (2, 3) colours of pixels, given the counts of each channel's 256 values."""
    counts = histogram.reshape(3, -1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    mean = shares @ _DENSITY
    spread = np.sqrt(np.vecdot(shares, (_DENSITY - mean[:, None]) ** 2))
    return coarse(np.array([mean, spread]))


def coarse(colours: Matrix) -> Matrix:
    """Round colours, so that they tell nothing of one image."""
    rounded: Matrix = (_STEP * np.rint(colours / _STEP)).astype(np.float32)
    return rounded


def difference(own: Matrix, wanted: Matrix) -> float:
    """Return how far apart colours are in the channel that differs most, in wanted spreads."""
    return float(np.max(np.linalg.norm(own - wanted, axis=0) / wanted[1].clip(min=_STEP)))


def match_between(own: Matrix, wanted: Matrix) -> ColourMatch:
    """Return what gives images of these colours the wanted ones."""
    gains = np.clip(wanted[1].clip(min=_STEP) / own[1].clip(min=_STEP), 1 / _MOST_GAIN, _MOST_GAIN)
    shifts = wanted[0] - gains * own[0]
    pairs = np.column_stack([gains, shifts]).astype(np.float64).round(4)
    return tuple(map(tuple, pairs.tolist()))


@lru_cache
def table_of(match: ColourMatch) -> tuple[int, ...]:
    """Return what becomes of each of a channel's 256 values, one channel after another."""
    densities = np.concatenate([gain * _DENSITY + shift for gain, shift in match])
    return tuple(map(round, 256 * np.exp(-densities.clip(0, _DENSITY[0])) - 1))
