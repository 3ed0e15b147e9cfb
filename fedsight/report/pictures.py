"""Images as the private pages show them."""

import base64
import io
from pathlib import Path

from PIL import Image

from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.images.scales import Scales, among

_JPEG_QUALITY = 80


def thumbnail(path: Path, side: int, scales: Scales | None = None) -> Image.Image:
    """Return a whole image, upright and at most `side` long, or a case's middle frame."""
    (frame,) = with_frames(path, lambda frame: reduced(frame, side), 1, side, among(scales))
    return frame


def reduced(image: Image.Image, side: int) -> Image.Image:
    """Return a copy that is at most `side` long, without the file's comments or other metadata."""
    copy = image.copy()
    copy.thumbnail((side, side))
    copy.info = {}
    return copy


def data_uri(image: Image.Image) -> str:
    """Return the `src` of a picture that is part of its page."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
