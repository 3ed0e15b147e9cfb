"""Cutting a volume into slices that face the same way, in whatever order its voxels are stored."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from fedsight.datasets.images.pixels import LONGEST_PIXEL, Pixels
from fedsight.datasets.images.reader import Frames, Geometry

MAX_VOXELS = 2_000_000_000

# From DICOM's axes, which lead left, back and up, to down, back and left. Whichever is cut, the
# other two are then the rows and the columns of the radiologist's view.
_TO_VIEW = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
_THICK, _FEW = 1.9, 3
# Each slice begins this much later in time, or evenly spread frames might all be of one time.
_STAGGER = (math.sqrt(5) - 1) / 2


class Volume:
    """Stored planes in space, and perhaps in time.

    Parameters
    ----------
    shape
        The numbers of planes, rows and columns.
    directions, spacing
        Where each of those three leads in DICOM's axes, and the length of a step along it.
    read
        Decodes a plane, given its number and its time.
    times
        How many frames each plane has.
    """

    def __init__(
        self,
        shape: Sequence[int],
        directions: ArrayLike,
        spacing: Sequence[float],
        read: Callable[[int, int], Pixels],
        times: int = 1,
    ) -> None:
        if math.prod(shape) * times > MAX_VOXELS:
            raise ValueError(f"it has more than the limit of {MAX_VOXELS:,} voxels")
        self._shape, self._read, self._times = shape, read, times
        # Rounded, since formats keep these with different precision.
        steps = np.asarray(directions) @ _TO_VIEW
        steps = (steps / np.linalg.norm(steps, axis=1, keepdims=True).clip(min=1e-12)).round(3)
        _, view_axes = linear_sum_assignment(-np.abs(steps))
        self._is_reversed = steps[range(3), view_axes] < 0
        self._cut = 0 if times > 1 else _axis_to_cut(shape, spacing, int(view_axes.argmin()))
        self._kept = [axis for axis in range(3) if axis != self._cut]
        down, across = sorted(self._kept, key=view_axes.__getitem__)
        self._is_transposed = down > across

        ratio = round(spacing[down] / spacing[across], 3) if spacing[across] else 1
        pixel_shape = ratio if 1 / LONGEST_PIXEL <= ratio <= LONGEST_PIXEL else 1
        self.geometry = Geometry(shape[across], shape[down], shape[self._cut] * times, pixel_shape)
        Geometry(shape[2], shape[1]).require_within_limits()

    def frames(self, numbers: Sequence[int]) -> Frames:
        """Yield slices. The planes are read in their stored order, which a packed file needs."""
        last = self._shape[self._cut] - 1
        places = sorted(
            (time, last - position if self._is_reversed[self._cut] else position, number)
            for number in numbers
            for position in [number // self._times]
            for time in [(number + int(position * self._times * _STAGGER)) % self._times]
        )
        if self._cut == 0:
            for time, position, number in places:
                yield number, self._turned(self._read(position, time))
            return
        positions, axis = [position for _, position, _ in places], self._cut - 1
        lines = [self._read(plane, 0).take(positions, axis) for plane in range(self._shape[0])]
        for index, (*_, number) in enumerate(places):
            yield number, self._turned(np.stack([line.take(index, axis) for line in lines]))

    def _turned(self, values: Pixels) -> Pixels:
        values = np.flip(values, tuple(np.flatnonzero(self._is_reversed[self._kept]).tolist()))
        return values.swapaxes(0, 1) if self._is_transposed else values


def _axis_to_cut(shape: Sequence[int], spacing: Sequence[float], axial: int) -> int:
    """Keep slices that are few or thick as they were scanned, and cut any other volume axially."""
    fewest, next_fewest, _ = np.argsort(shape, kind="stable").tolist()
    _, next_thickest, thickest = np.argsort(spacing, kind="stable").tolist()
    if shape[fewest] > 1 and spacing[thickest] > _THICK * spacing[next_thickest]:
        return int(thickest)
    return int(fewest) if _FEW * shape[fewest] <= shape[next_fewest] else axial
