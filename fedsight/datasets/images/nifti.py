"""NIfTI-1 and NIfTI-2, plain or packed with gzip."""

import gzip
import io
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, cast

import numpy as np

from fedsight.core.errors import require_extra
from fedsight.datasets.images.pixels import Pixels
from fedsight.datasets.images.reader import CUT_OFF, Frames, Reader
from fedsight.datasets.images.volumes import Volume

_GZIP, _GZIP_WINDOW = b"\x1f\x8b", 31
_MARK_1, _MARK_2 = (b"n+1\0", 344), (b"n+2\0", 4)
_HEADER_BYTES = 348
# NIfTI's axes lead right and forward, where DICOM's lead left and back.
_TO_DICOM = np.array([-1, -1, 1])


class NiftiReader(Reader):
    """A NIfTI file. It needs the extra `nifti`. Any axes beyond the third count as time."""

    suffixes = (".nii", ".nii.gz")

    def __init__(self, file: BinaryIO, wanted_side: int | None) -> None:
        require_extra("nifti", "nibabel", "Reading NIfTI")
        from nibabel.nifti1 import Nifti1Image
        from nibabel.nifti2 import Nifti2Image

        is_packed = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        self._stream = cast(Any, gzip.GzipFile(fileobj=file) if is_packed else file)
        kind = Nifti2Image if self._stream.read(_HEADER_BYTES).startswith(*_MARK_2) else Nifti1Image
        self._stream.seek(0)
        image: Any = kind.from_stream(self._stream)
        if image.get_data_dtype().kind not in "iuf":
            raise ValueError("its voxels are colours or complex numbers; save it as grey values")
        columns, rows, planes = (*image.shape, 1, 1)[:3]
        self._voxels = image.dataobj.reshape((columns, rows, planes, -1))
        self._volume = Volume(
            (planes, rows, columns),
            image.affine[:3, 2::-1].T * _TO_DICOM,
            image.header["pixdim"][3:0:-1].tolist(),
            self._plane,
            times=self._voxels.shape[3],
        )
        self.geometry, self.pixels_held = self._volume.geometry, columns * rows

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Look for the mark of either version."""
        with suppress(zlib.error):
            start = zlib.decompressobj(_GZIP_WINDOW).decompress(start, _HEADER_BYTES)
        return start.startswith(*_MARK_1) or start.startswith(*_MARK_2)

    def frames(self, numbers: Sequence[int]) -> Frames:
        """Decode some slices, and check that the file is whole."""
        end = self._voxels.offset + self._voxels.dtype.itemsize * np.prod(self._voxels.shape)
        is_packed = isinstance(self._stream, gzip.GzipFile)
        if not is_packed and self._stream.seek(0, io.SEEK_END) < end:
            raise ValueError(CUT_OFF)
        try:
            yield from self._volume.frames(numbers)
            self._stream.seek(end - 1)
            if not self._stream.read(2):  # Past the last byte, gzip compares its checksum.
                raise EOFError
        except EOFError:
            raise ValueError(CUT_OFF) from None

    def _plane(self, number: int, time: int) -> Pixels:
        return np.asarray(self._voxels[:, :, number, time], np.float32).T
