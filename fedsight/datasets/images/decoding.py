"""Opening a case as a person would see it, and telling cases apart by their content.

A case is a file, or a folder that is one DICOM series. A still image is a case of one frame.
"""

import hashlib
import io
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import Image, UnidentifiedImageError

from fedsight.core.errors import InputError, MissingExtraError, OutOfMemoryError, first_line
from fedsight.datasets.images.cases import LONGEST_SIDE, frames_of_case
from fedsight.datasets.images.dicom import DicomReader
from fedsight.datasets.images.nifti import NiftiReader
from fedsight.datasets.images.pictures import PictureReader
from fedsight.datasets.images.reader import (
    MAX_PIXELS,
    START_BYTES,
    TOO_LARGE,
    Geometry,
    Reader,
    StillReader,
    not_a_still,
)
from fedsight.datasets.images.scales import BY_DEPTH, Rescale
from fedsight.datasets.images.series import SeriesReader, files_in, folder_state, is_dicom
from fedsight.datasets.images.video import VideoReader

T = TypeVar("T")

# A file goes to the first that recognises it, and else to Pillow.
READERS: tuple[type[Reader], ...] = (DicomReader, NiftiReader, VideoReader, PictureReader)
# Raise this whenever a file would give other pixels, or be refused, so that caches forget it.
DECODING_VERSION = 5

_COARSEST_TICK_NS = 2 * 10**9  # FAT's.
_MOST_REMEMBERED_HASHES = 2**18  # About 130 MB.

logger = logging.getLogger(__name__)

# glibc keeps freed blocks of up to 32 MB for the thread that had them. In Pillow's usual 16 MB
# blocks, each thread would hold on to the memory of the largest image that it ever decoded.
if "PILLOW_BLOCK_SIZE" not in os.environ:
    Image.core.set_block_size(2**26)  # type: ignore[attr-defined]


class PixelBudget:
    """Bounds the pixels that all threads hold at once, so memory does not grow with the cores."""

    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._changed = threading.Condition()

    @contextmanager
    def reserved(self, pixels: int) -> Iterator[None]:
        """Wait until this many pixels are free, and hold them."""
        with self._changed:
            self._changed.wait_for(lambda: pixels <= self._free)
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify_all()


_budget = PixelBudget(MAX_PIXELS)


def with_frames(
    path: Path,
    use: Callable[[Image.Image], T],
    most: int,
    wanted_side: int | None = None,
    rescale: Rescale = BY_DEPTH,
) -> list[T]:
    """Decode a case as upright RGB frames, and return `use(frame)` of each: a hash or a copy, say.

    A clip or a volume gives at `most` so many. With 0, only still images are read.
    An image that is about to be scaled down to `wanted_side` may come smaller, which is quicker.
    Threads take turns at large images until `use` returns, so it must not open another.
    """
    try:
        with ExitStack() as reservation:
            with _explaining_failure(path), _opened(path, wanted_side) as reader:
                geometry = reader.geometry
                geometry.require_within_limits()
                kept = (min(most, geometry.frames) - 1) * min(reader.pixels_held, LONGEST_SIDE**2)
                pixels = min(reader.pixels_held + max(kept, 0), MAX_PIXELS)
                reservation.enter_context(_budget.reserved(pixels))
                if isinstance(reader, StillReader) and (geometry.frames == 1 or not most):
                    frames = [reader.picture(rescale)]
                elif most:
                    frames = frames_of_case(reader, most)
                else:
                    raise not_a_still("clip or a volume")
            del reader  # It holds the stored pixels.
            return [use(_in_square_rgb(frame, geometry.pixel_shape)) for frame in frames]
    except MemoryError:
        # A partner site sends the error to the server, so only its own log names the file.
        logger.error("There is not enough memory to decode %s.", path)
        raise OutOfMemoryError(
            "Memory ran out while an image was decoded. Save the largest images with fewer "
            "pixels, or give fedsight more memory."
        ) from None


def _in_square_rgb(frame: Image.Image, pixel_shape: float) -> Image.Image:
    if pixel_shape != 1:
        size = Geometry(*frame.size, pixel_shape=pixel_shape).in_square_pixels
        frame = frame.resize(size, Image.Resampling.BICUBIC)
    return frame if frame.mode == "RGB" else frame.convert("RGB")


def reader_for(path: Path) -> type[Reader] | None:
    """Return the reader that knows a file by its name, or else by its content."""
    name = path.name.lower()
    if named := next((reader for reader in READERS if name.endswith(reader.suffixes)), None):
        return named
    with suppress(OSError, ValueError), _open(path) as file:
        return _reader_of(file)
    return None


@contextmanager
def _opened(path: Path, wanted_side: int | None) -> Iterator[Reader]:
    if path.is_dir():
        yield SeriesReader(path)
        return
    with _open(path) as file:
        yield (_reader_of(file) or PictureReader)(file, wanted_side)


def _reader_of(file: BinaryIO) -> type[Reader] | None:
    start = file.read(START_BYTES)
    file.seek(0)
    return next((reader for reader in READERS if reader.recognises(start)), None)


def content_digest(path: Path) -> bytes:
    """Return a hash of a case's bytes, which identifies it wherever it is kept.

    A file is not read again until it changes, since a site checks all its images for each message.
    """
    with _explaining_failure(path):
        state: tuple[int, ...]
        if path.is_dir():
            state = folder_state(path)
        else:
            status = _require_regular_file(path)
            state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        # A second change within one tick of the file system's clock would leave the same times.
        is_settled = time.time_ns() - state[-1] >= _COARSEST_TICK_NS
        return (_hash_file_once if is_settled else _hash_file)(os.fspath(path), *state)


def _hash_file(path: str, *_state: int) -> bytes:
    if Path(path).is_dir():  # Its slices' names do not count.
        slices = map(os.fspath, filter(is_dicom, files_in(Path(path))))
        return hashlib.sha256(b"".join(sorted(map(_hash_file, slices)))).digest()
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


_hash_file_once = lru_cache(_MOST_REMEMBERED_HASHES)(_hash_file)


def file_state(path: Path) -> str | None:
    """Return a text that changes whenever a file or a folder's files do, or None if it is gone."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return str(folder_state(path))
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def first_by_content(paths: Sequence[Path], count: int) -> list[int]:
    """Return the positions of a sample that does not depend on the images' names or order.

    Another split takes mostly the same images, whose results are then in the cache.
    """
    return sorted(range(len(paths)), key=lambda position: content_digest(paths[position]))[:count]


def identify_images(paths: Iterable[Path]) -> str:
    """Return a hash of files' contents in their order, which their names do not change."""
    return hashlib.sha256(b"".join(map(content_digest, paths))).hexdigest()


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (MissingExtraError, MemoryError):
        raise  # The file may be intact, so it must not be skipped as unreadable.
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not an image in a format that fedsight reads"
        elif isinstance(error, Image.DecompressionBombError):
            cause = TOO_LARGE
        else:
            cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {cause}. Replace the file or remove it.") from None


def _open(path: Path) -> BinaryIO:
    # The shell's own pipes, as in `predict RUN /dev/stdin`, have a writer and so an end.
    if (path == Path("/dev/stdin") or path.parent == Path("/dev/fd")) and path.is_fifo():
        return io.BytesIO(path.read_bytes())
    _require_regular_file(path)
    return path.open("rb")


def _require_regular_file(path: Path) -> os.stat_result:
    """Refuse what may block when it is opened, or never end when it is read."""
    status = path.stat()
    if not stat.S_ISREG(mode := status.st_mode):
        kinds = {stat.S_IFIFO: "pipe", stat.S_IFSOCK: "socket"}
        raise ValueError(f"it is a {kinds.get(stat.S_IFMT(mode), 'device')}, not a file")
    return status
