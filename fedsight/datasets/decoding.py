"""Opening an image file as a person would see it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedsight.datasets.dicom import has_dicom_mark, open_dicom
from fedsight.datasets.extras import MissingExtraError
from fedsight.datasets.pixels import TOO_LARGE, require_within_limit, stretched
from fedsight.errors import InputError, first_line

_WHITE_IS_ZERO = 0
_MOST_HOT_PIXELS = 0.001
# The model's own filter still does the last halving, so the decoder's coarser one barely shows.
_OVERSAMPLING = 2


def open_image(path: Path, wanted_side: int | None = None) -> Image.Image:
    """Return the upright RGB image in a file.

    If it is about to be scaled down to `wanted_side`, a large JPEG is decoded at a half, a quarter
    or an eighth of its size, which is several times quicker.
    """
    try:
        with open_dicom(path) if has_dicom_mark(path) else Image.open(path) as stored:
            require_within_limit(*stored.size)
            if wanted_side:
                stored.draft(None, (_OVERSAMPLING * wanted_side,) * 2)
            return as_seen(stored)
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        raise unreadable(path, error) from None


def as_seen(stored: Image.Image) -> Image.Image:
    """Return an upright copy of an image, in 8-bit RGB."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
        # Pillow honours this tag of a TIFF at 8 bits, but not at 16.
        meaning = getattr(stored, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
        if meaning == _WHITE_IS_ZERO:
            image = ImageOps.invert(image)
    return _to_rgb(image)


def content_digest(path: Path) -> bytes:
    """Return a hash of a file's bytes, which identifies an image wherever it is kept."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise unreadable(path, error) from None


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


def unreadable(path: Path, error: Exception) -> InputError:
    """Return the error for an image file that cannot be used."""
    if isinstance(error, UnidentifiedImageError):
        cause = "it is not an image in a format that fedsight reads"
    elif isinstance(error, Image.DecompressionBombError):
        cause = TOO_LARGE
    else:
        cause = getattr(error, "strerror", None) or first_line(error)
    return InputError(f"Cannot read {path}: {cause}. Replace the file or remove it.")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey pixels. Pillow's own conversion clips at 255, which turns a scan white."""
    pixels = np.asarray(image)
    lowest, highest = float(pixels.min()), float(pixels.max())
    if image.mode == "F" or highest - min(lowest, 0) >= 2**16:
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if lowest < 0:
        return stretched(pixels, lowest, highest)
    # Scanners often keep 12 bits in a 16-bit file, which would otherwise turn black.
    # A few hot pixels or a burnt-in mark do not make it a 16-bit image.
    bits = 12 if np.mean(pixels >= 2**12) <= _MOST_HOT_PIXELS else 16
    return Image.fromarray((pixels >> (bits - 8)).clip(max=255).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    on_white = _on_page(image, "white")
    has_strokes = image.getchannel("A").getbbox() is not None
    vanished = has_strokes and ImageOps.invert(on_white).getbbox() is None
    return _on_page(image, "black") if vanished else on_white


def _on_page(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")
