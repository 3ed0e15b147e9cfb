"""Arrays that wait in a file, so that only those in use take memory."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsight.core.errors import RunError


class Place(NamedTuple):
    """Where an array's bytes begin in a file, and how to read them."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ArrayFile:
    """An existing file to read, or a temporary one that has no name and ends with the process.

    It stays open for as long as any of its arrays can be read, even if the file is replaced.
    """

    def __init__(self, path: Path | None = None) -> None:
        # Without a buffer, a write that has failed is not tried again when the file is closed.
        with _explaining_write_errors() if path is None else nullcontext():
            self._file = FileIO(path) if path else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, arrays: Mapping[str, NDArray[Any]]) -> "StoredArrays":
        """Append arrays to the temporary file, and return the means to read them."""
        places = {}
        with _explaining_write_errors():
            for name, array in arrays.items():
                places[name] = Place(self._file.seek(0, os.SEEK_END), array.dtype, array.shape)
                rest = bytes_of(array)
                while rest:  # A disk that is filling up takes only a part.
                    rest = rest[self._file.write(rest) :]
        return StoredArrays(self, places)

    def read(self, place: Place) -> NDArray[Any]:
        """Return a new copy of an array. A memory map would stay in the process's memory."""
        self._file.seek(place.offset)
        return np.fromfile(self._file, place.dtype, math.prod(place.shape)).reshape(place.shape)


@dataclass(frozen=True, eq=False)
class StoredArrays(Mapping[str, NDArray[Any]]):
    """Named arrays, each of which is read from the file whenever it is asked for."""

    file: ArrayFile
    places: Mapping[str, Place]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.file.read(self.places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def bytes_of(array: NDArray[Any]) -> memoryview:
    """Return an array's values row by row, without a copy if they lie so already."""
    return np.ravel(array).view(np.uint8).data


@contextmanager
def _explaining_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot keep the sites' sums in a temporary file: {error.strerror}. Free some space "
            f"in {tempfile.tempdir or 'the temporary folder'}, or set TMPDIR to another folder."
        ) from None
