"""Opening an image file as a person would see it, and telling files apart by their content."""

import hashlib
import io
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import Image, UnidentifiedImageError

from fedsight.core.errors import InputError, MissingExtraError, OutOfMemoryError, first_line
from fedsight.datasets.images.dicom import DicomReader
from fedsight.datasets.images.pictures import PictureReader
from fedsight.datasets.images.reader import MAX_PIXELS, TOO_LARGE, Reader
from fedsight.datasets.images.scales import BY_DEPTH, Rescale

T = TypeVar("T")

# A file goes to the first that recognises it, and else to Pillow.
READERS: tuple[type[Reader], ...] = (DicomReader, PictureReader)
# Raise this whenever a file would give other pixels, or be refused, so that caches forget it.
DECODING_VERSION = 4

_START_BYTES = 256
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


def with_image(
    path: Path,
    use: Callable[[Image.Image], T],
    wanted_side: int | None = None,
    rescale: Rescale = BY_DEPTH,
) -> T:
    """Decode a file as an upright RGB image, and return `use(image)`: a hash or a copy, say.

    An image that is about to be scaled down to `wanted_side` may come smaller, which is quicker.
    Threads take turns at large images until `use` returns, so it must not open another.
    """
    try:
        with ExitStack() as reservation:
            with _explaining_failure(path), _open(path) as file:
                reader = (_reader_of(file) or PictureReader)(file, wanted_side)
                geometry = reader.geometry
                geometry.require_within_limits()
                _require_one_frame(geometry.frames, reader)
                reservation.enter_context(_budget.reserved(min(reader.pixels_held, MAX_PIXELS)))
                image, *others = reader.frames(rescale)
                _require_one_frame(1 + len(others), reader)
            del reader  # It holds the stored pixels.
            if geometry.pixel_shape != 1:
                image = image.resize(geometry.in_square_pixels, Image.Resampling.BICUBIC)
            return use(image if image.mode == "RGB" else image.convert("RGB"))
    except MemoryError:
        # A partner site sends the error to the server, so only its own log names the file.
        logger.error("There is not enough memory to decode %s.", path)
        raise OutOfMemoryError(
            "Memory ran out while an image was decoded. Save the largest images with fewer "
            "pixels, or give fedsight more memory."
        ) from None


def is_recognised(path: Path) -> bool:
    """Tell whether a reader knows a file by its content."""
    with suppress(OSError, ValueError), _open(path) as file:
        return _reader_of(file) is not None
    return False


def _reader_of(file: BinaryIO) -> type[Reader] | None:
    start = file.read(_START_BYTES)
    file.seek(0)
    return next((reader for reader in READERS if reader.recognises(start)), None)


def _require_one_frame(frames: int, reader: Reader) -> None:
    if frames > 1:
        raise ValueError(
            f"it is a {reader.stack} of {frames} frames, and only single ones are read"
        )


def content_digest(path: Path) -> bytes:
    """Return a hash of a file's bytes, which identifies an image wherever it is kept.

    A file is not read again until it changes, since a site checks all its images for each message.
    """
    with _explaining_failure(path):
        status = _require_regular_file(path)
        # A second change within one tick of the file system's clock would leave the same times.
        is_settled = time.time_ns() - status.st_ctime_ns >= _COARSEST_TICK_NS
        state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return (_hash_file_once if is_settled else _hash_file)(os.fspath(path), *state)


def _hash_file(path: str, *_state: int) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


_hash_file_once = lru_cache(_MOST_REMEMBERED_HASHES)(_hash_file)


def file_state(path: Path) -> str | None:
    """Return a text that changes whenever the file does, or None if there is no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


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
        kinds = {stat.S_IFIFO: "pipe", stat.S_IFDIR: "folder", stat.S_IFSOCK: "socket"}
        raise ValueError(f"it is a {kinds.get(stat.S_IFMT(mode), 'device')}, not a file")
    return status
