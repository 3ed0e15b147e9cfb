"""Arrays of real numbers as one vector of integers, which is what secure aggregation can add."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsight.core.arrays import Arrays, Integers, Vector

# No round of SGD that is still learning moves a tensor by this many times its largest value.
_LARGEST_STEP = 64
# For a counter, such as BatchNorm's of its batches.
_LARGEST_COUNT = 2**24
_LARGEST_STATISTIC = 2**20
_AMPLITUDE = "harmoniser.amplitude"


@dataclass(frozen=True)
class Layout:
    """The shape of each array, and the size that its values may not reach.

    A value takes as many integers as there are `digits`, and each one adds to its precision.
    """

    shapes: Mapping[str, tuple[int, ...]]
    limits: Mapping[str, float]
    digits: int = 1

    @classmethod
    def of_an_update(cls, model: Mapping[str, NDArray[Any]]) -> Self:
        """Return the layout for the change of a model in one round."""
        limits = {
            name: _LARGEST_STEP * (1 + float(np.abs(array).max(initial=0)))
            if array.dtype.kind == "f"
            else _LARGEST_COUNT
            for name, array in model.items()
        }
        # HarmoFL's mean amplitude starts at 0, and is at most an image's number of pixels.
        if (amplitude := model.get(_AMPLITUDE)) is not None:
            limits[_AMPLITUDE] = 2 * amplitude.shape[-1] * amplitude.shape[-2]
        return cls({name: array.shape for name, array in model.items()}, limits)

    @classmethod
    def of_statistics(cls, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        """Return the layout for sums of features, whose scale the server cannot know."""
        return cls(shapes, dict.fromkeys(shapes, _LARGEST_STATISTIC), digits=2)

    @property
    def length(self) -> int:
        """The number of integers."""
        return self.digits * sum(map(math.prod, self.shapes.values()))

    def flatten(self, arrays: Mapping[str, NDArray[Any]]) -> Vector:
        """Return the values as parts of their limits. One that reaches it is an `OverflowError`."""
        parts = {name: np.ravel(arrays[name]) / self.limits[name] for name in sorted(self.shapes)}
        for name, part in parts.items():
            if not np.abs(part).max(initial=0) < 1:  # This is so for NaN too.
                raise OverflowError(name)
        return np.concatenate(list(parts.values()))

    def unflatten(self, vector: Vector) -> Arrays:
        """Undo `flatten`."""
        names = sorted(self.shapes)
        parts = np.split(vector, np.cumsum([math.prod(self.shapes[name]) for name in names])[:-1])
        return {
            name: self.limits[name] * part.reshape(self.shapes[name])
            for name, part in zip(names, parts, strict=True)
        }


def to_integers(vector: Vector, bits: int, digits: int) -> Integers:
    """Write values between −1 and 1 as signed numbers of so many bits, one digit after another."""
    rest, parts = vector.astype(np.float64), []
    for _ in range(digits):
        rest *= 2 ** (bits - 1)
        parts.append(np.rint(rest))
        rest -= parts[-1]
    return np.concatenate(parts).astype(np.int64)


def from_integers(integers: Integers, bits: int, digits: int) -> Vector:
    """Undo `to_integers`. A sum of such integers gives the sum of the values."""
    values: Vector = 2.0 ** (-(bits - 1) * np.arange(1, digits + 1)) @ integers.reshape(digits, -1)
    return values
