"""Arrays of real numbers as one vector of integers, which is what secure aggregation can add.

All goes one array at a time, so that a model's integers are the only copy of its size.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsight.core.arrays import Vector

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

    def fractions(self, arrays: Iterable[tuple[str, NDArray[Any]]]) -> Iterator[tuple[str, Vector]]:
        """Yield the values as parts of their limits. One that reaches it is an `OverflowError`."""
        for name, array in arrays:
            part = np.ravel(array) / self.limits[name]
            if not np.abs(part).max(initial=0) < 1:  # This is so for NaN too.
                raise OverflowError(name)
            yield name, part

    def from_integers(
        self, integers: NDArray[np.int32], weight: float, bits: int
    ) -> Iterator[tuple[str, NDArray[np.float64]]]:
        """Undo `to_integers` and `fractions`. Summed integers and weights give a weighted mean."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        for name, digits in _by_name(integers.reshape(self.digits, -1), sizes):
            values = digits[0] * 2.0 ** (1 - bits)
            for place, digit in enumerate(digits[1:], start=2):
                values += digit * 2.0 ** ((1 - bits) * place)
            values /= weight
            values *= self.limits[name]
            yield name, values.reshape(self.shapes[name])


def to_integers(
    fractions: Mapping[str, Vector], weight: float, bits: int, digits: int
) -> NDArray[np.int32]:
    """Write weighted values between −1 and 1 as numbers of so many bits, digit after digit."""
    sizes = {name: len(part) for name, part in fractions.items()}
    integers = np.empty((digits, sum(sizes.values())), np.int32)
    for name, own_digits in _by_name(integers, sizes):
        rest = weight * fractions[name]
        for digit in own_digits:
            rest *= 2 ** (bits - 1)
            digit[:] = rounded = np.rint(rest)
            rest -= rounded
    return integers.ravel()


def _by_name(
    integers: NDArray[np.int32], sizes: Mapping[str, int]
) -> Iterator[tuple[str, NDArray[np.int32]]]:
    """Yield a view of each array's columns."""
    names = sorted(sizes)
    ends = np.cumsum([sizes[name] for name in names])
    return zip(names, np.split(integers, ends[:-1], axis=1), strict=True)
