"""FedQ's anchors as they go to partner sites: their pixels, without the tags of their files."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from fedsight.datasets.images.decoding import with_image

# More than published encoders look at.
_SHORTER_SIDE = 640
_JPEG_QUALITY = 95


def without_tags(anchors: Sequence[Path], folder: Path) -> tuple[Path, ...]:
    """Write a copy of each anchor that has no EXIF, DICOM or other tags, and return the copies."""
    copies = []
    for number, path in enumerate(anchors):
        image = with_image(path, _pixels, _SHORTER_SIDE)
        # As PNG, a photograph would grow several times.
        is_photograph = path.suffix.lower() in (".jpg", ".jpeg")
        copies.append(folder / f"{number:04}{'.jpg' if is_photograph else '.png'}")
        image.save(copies[-1], quality=_JPEG_QUALITY, subsampling=0)
    return tuple(copies)


def _pixels(image: Image.Image) -> Image.Image:
    if (scale := _SHORTER_SIDE / min(image.size)) < 1:
        size = round(scale * image.width), round(scale * image.height)
        image = image.resize(size, Image.Resampling.LANCZOS)
    return Image.frombytes(image.mode, image.size, image.tobytes())
