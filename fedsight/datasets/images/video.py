"""MP4, QuickTime and AVI."""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any, BinaryIO

import numpy as np

from fedsight.core.errors import require_extra
from fedsight.datasets.images.reader import (
    CUT_OFF,
    MAX_FRAMES,
    MAX_PIXELS,
    Frames,
    Geometry,
    Reader,
)

# AVIF and HEIC pictures come in the same kind of file, under other brands.
_BRANDS = (b"iso", b"mp4", b"avc", b"M4V", b"qt ", b"3g", b"dash", b"MSNV", b"XAVC")
_AVI = b"RIFF"
_WHOLE_PARTS = (_AVI, b"mdat", b"moov", b"moof")


class VideoReader(Reader):
    """A clip, decoded only from each wanted frame's key frame on. It needs the extra `video`."""

    suffixes = (".mp4", ".m4v", ".mov", ".avi")

    def __init__(self, file: BinaryIO, wanted_side: int | None) -> None:
        require_extra("video", "av", "Reading video")
        self._file, self._is_avi = file, file.read(len(_AVI)) == _AVI
        self._require_whole()
        # The number of the first frame that each key frame leads to.
        self._starts, count = list[int](), 0
        with self._opened() as (stream, packets):
            Geometry(stream.width, stream.height, stream.frames).require_within_limits()
            for packet in islice(packets, 2 * MAX_FRAMES):
                if packet.is_keyframe or not self._starts:
                    self._starts.append(count)
                count += not packet.is_discard
            # The decoder's pixels are made square before the frame is turned upright.
            shape = 1 / float(stream.sample_aspect_ratio or 1)
            size = Geometry(stream.width, stream.height, count, shape).in_square_pixels
        if not count:
            raise ValueError("it has no frames")
        self.geometry, self.pixels_held = Geometry(*size, count), size[0] * size[1]

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Look for the mark of AVI, or for a brand of MP4."""
        is_avi = start.startswith(_AVI) and start.startswith(b"AVI ", 8)
        return is_avi or (start.startswith(b"ftyp", 4) and start.startswith(_BRANDS, 8))

    def frames(self, numbers: Sequence[int]) -> Frames:
        """Decode some frames."""
        width, height = self.geometry.width, self.geometry.height
        for number, frame in self._decoded(numbers):
            if frame is None or frame.is_corrupt:
                raise ValueError(f"its frame {number + 1:,} is damaged")
            pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
            yield number, np.rot90(pixels, round(frame.rotation / 90))

    def _decoded(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Count frames from the key frames, since an AVI file has no times to seek by."""
        key = -1

        def key_frame_of(packet: Any) -> int:
            nonlocal key
            key += packet.is_keyframe or key < 0
            return key

        by_key = groupby(numbers, lambda number: bisect_right(self._starts, number) - 1)
        wanted = {index: list(some) for index, some in by_key}
        with self._opened() as (stream, packets):
            decoder = stream.codec_context
            decoder.options, decoder.thread_count = {"max_pixels": str(MAX_PIXELS)}, 1
            for index, run in groupby(packets, key_frame_of):
                if index not in wanted:
                    continue
                frames = chain.from_iterable(map(decoder.decode, chain(run, [None])))
                position, frame = self._starts[index], None
                for number in wanted[index]:
                    # Frames that lean on another key frame too are missing, so the last may repeat.
                    for frame in islice(frames, number + 1 - position):  # noqa: B007
                        pass
                    position = number + 1
                    yield number, frame
                decoder.flush_buffers()

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        import av

        self._file.seek(0)
        # The format is named, so that no file can pass for a playlist and lead to others.
        kind = "avi" if self._is_avi else "mov"
        with av.open(self._file, "r", kind, metadata_errors="replace") as container:
            if not (stream := container.streams.best("video")) or not stream.codec_context:
                raise ValueError("it has no video that can be decoded")
            yield stream, (packet for packet in container.demux(stream) if packet.size)

    def _require_whole(self) -> None:
        """Compare the file's length with that of its parts. A player shows whatever is there."""
        end, start = self._file.seek(0, io.SEEK_END), 0
        while start + 16 <= end:
            self._file.seek(start)
            header = self._file.read(16)
            if self._is_avi:
                name, length = struct.unpack_from("<4sI", header)
                length += 8 + length % 2
            else:
                length, name, long_length = struct.unpack(">I4sQ", header)
                length = long_length if length == 1 else length
            if length < 8:  # The part runs to the end of the file.
                return
            if (start := start + length) > end + self._is_avi and name in _WHOLE_PARTS:
                raise ValueError(CUT_OFF)
