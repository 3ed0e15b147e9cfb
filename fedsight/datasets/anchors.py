"""FedQ's anchors: the unlabelled images that every site encodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from PIL import Image

from fedsight.config.defaults import FRAMES
from fedsight.core.errors import InputError
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.images.files import images_under, missing
from fedsight.datasets.images.inspection import find_unreadable, inspect_images
from fedsight.datasets.partition import Draws

_FEWEST = 2
_LARGEST_FRACTION = 0.25
# More than published encoders look at.
_SHORTER_SIDE = 640
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class AnchorOptions:
    """How many anchors to draw at most, and from which folder if not from the training images."""

    count: int
    folder: Path | None = None
    skip_unreadable: bool = False
    frames: int = FRAMES


def choose_anchors(
    options: AnchorOptions, draws: Draws, train: ImageSet, test: ImageSet
) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """Return anchors that are no copies of test images, and the files skipped as unreadable."""
    skipped: dict[Path, str] = {}
    if not (folder := options.folder):
        candidates, count = train.paths, min(options.count, int(_LARGEST_FRACTION * len(train)))
        lack = (
            f"{len(train)} training images leave too few that differ from the test images "
            "to set anchors aside. Add images, or name a folder with --anchors."
        )
    elif folder.is_dir():
        files = list(images_under(folder, cases=options.frames > 0))
        skipped = find_unreadable(files, options.frames) if options.skip_unreadable else {}
        candidates, count = tuple(path for path in files if path not in skipped), options.count
        lack = (
            f"{folder} holds fewer than {_FEWEST} images that are not test images. "
            "Point --anchors at unlabelled images like the sites' own, or leave it out."
        )
    elif folder.exists():
        raise InputError(f"{folder} is a file. Point --anchors at a folder of images.")
    else:
        raise missing(folder, "--anchors")
    if len(anchors := draws.anchors(candidates, count, test)) < _FEWEST:
        raise InputError(lack)
    return anchors, tuple(skipped)


def without_tags(anchors: Sequence[Path], folder: Path, frames: int) -> tuple[Path, ...]:
    """Write a copy of each anchor that has no EXIF, DICOM or other tags, and return the copies.

    That of a clip or a volume is a TIFF stack of the frames that stand for it.
    """
    copies = []
    for number, path in enumerate(anchors):
        image, *others = with_frames(path, _pixels, frames, _SHORTER_SIDE)
        # As PNG, a photograph would grow several times.
        is_photograph = path.suffix.lower() in (".jpg", ".jpeg")
        suffix = ".tif" if others else ".jpg" if is_photograph else ".png"
        copies.append(folder / f"{number:04}{suffix}")
        if others:
            image.save(copies[-1], save_all=True, append_images=others, compression="tiff_lzw")
        else:
            image.save(copies[-1], quality=_JPEG_QUALITY, subsampling=0)
    return tuple(copies)


def as_small_files(anchors: Sequence[Path], frames: int) -> tuple[Path, ...]:
    """Put a copy in the place of each clip and volume, which is too large for a run to store."""
    looks = inspect_images(anchors, frames) if frames else ()
    cases = [
        path
        for path, look in looks
        if not isinstance(look, str) and (look.frames > 1 or path.is_dir())
    ]
    copies = without_tags(cases, Path(mkdtemp(dir=_scratch().name)), frames) if cases else ()
    copy_of = dict(zip(cases, copies, strict=True))
    return tuple(copy_of.get(path, path) for path in anchors)


@cache
def _scratch() -> TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process."""
    return TemporaryDirectory(prefix="fedsight-anchors-")


def _pixels(image: Image.Image) -> Image.Image:
    if (scale := _SHORTER_SIDE / min(image.size)) < 1:
        size = round(scale * image.width), round(scale * image.height)
        image = image.resize(size, Image.Resampling.LANCZOS)
    return Image.frombytes(image.mode, image.size, image.tobytes())
