"""Opening an image file as a person would see it."""

import hashlib
import io
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import Image, UnidentifiedImageError

from fedsight.core.errors import (
    InputError,
    MissingExtraError,
    OutOfMemoryError,
    first_line,
    require_extra,
)
from fedsight.datasets.images.dicom import begins_as_dicom, read_dicom
from fedsight.datasets.images.pictures import read_picture
from fedsight.datasets.images.pixels import MAX_PIXELS, TOO_LARGE, PixelBudget
from fedsight.datasets.images.scales import BY_DEPTH, Rescale

T = TypeVar("T")

# Raise this whenever a file would give other pixels, or be refused, so that caches forget it.
DECODING_VERSION = 4

_COARSEST_TICK_NS = 2 * 10**9  # FAT's.
_MOST_REMEMBERED_HASHES = 2**18  # About 130 MB.

_budget = PixelBudget(MAX_PIXELS)

logger = logging.getLogger(__name__)


def with_image(
    path: Path,
    use: Callable[[Image.Image], T],
    wanted_side: int | None = None,
    rescale: Rescale = BY_DEPTH,
) -> T:
    """Decode a file as an upright RGB image, and return `use(image)`: a hash or a copy, say.

    If it is about to be scaled down to `wanted_side`, a large JPEG is decoded at a half, a quarter
    or an eighth of its size, which is several times quicker.

    Threads take turns at large images until `use` returns, so it must not open another.
    """
    with ExitStack() as reservation:

        def reserve(pixels: int) -> None:
            reservation.close()  # A reader's second attempt must not wait for its first.
            reservation.enter_context(_budget.reserved(pixels))

        try:
            with _explaining_failure(path), _open(path) as file:
                if begins_as_dicom(file):
                    require_extra("dicom", "pydicom", f"Reading {path}")
                    image = read_dicom(file, reserve, rescale)
                else:
                    image = read_picture(file, reserve, wanted_side, rescale)
            return use(image)
        except MemoryError:
            # A partner site sends the error to the server, so only its own log names the file.
            logger.error("There is not enough memory to decode %s.", path)
            raise OutOfMemoryError(
                "Memory ran out while an image was decoded. Save the largest images with fewer "
                "pixels, or give fedsight more memory."
            ) from None


def content_digest(path: Path) -> bytes:
    """Return a hash of a file's bytes, which identifies an image wherever it is kept.

    A file is not read again until it changes, since a site checks all its images for each message.
    """
    with _explaining_failure(path):
        status = _require_regular_file(path)
        times = (status.st_mtime_ns, status.st_ctime_ns)
        # A second change within one tick of the file system's clock would leave the same times.
        if time.time_ns() - status.st_ctime_ns < _COARSEST_TICK_NS:
            return _hash_file(path)
        return _hash_file_once(os.fspath(path), status.st_ino, status.st_size, *times)


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@lru_cache(maxsize=_MOST_REMEMBERED_HASHES)
def _hash_file_once(path: str, *_state: int) -> bytes:
    return _hash_file(Path(path))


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


def _unreadable(path: Path, error: Exception) -> InputError:
    """Return the error for an image file that cannot be used."""
    if isinstance(error, UnidentifiedImageError):
        cause = "it is not an image in a format that fedsight reads"
    elif isinstance(error, Image.DecompressionBombError):
        cause = TOO_LARGE
    else:
        cause = getattr(error, "strerror", None) or first_line(error)
    return InputError(f"Cannot read {path}: {cause}. Replace the file or remove it.")


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (MissingExtraError, MemoryError):
        raise  # The file may be intact, so it must not be skipped as unreadable.
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        raise _unreadable(path, error) from None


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
