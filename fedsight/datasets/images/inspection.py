"""Decoding every image once, and remembering the look of those that could be read."""

import hashlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from fedsight.config.defaults import FRAMES
from fedsight.core.cache import Cache
from fedsight.core.errors import InputError, MissingExtraError
from fedsight.datasets.images.decoding import (
    DECODING_VERSION,
    content_digest,
    file_state,
    with_frames,
)
from fedsight.datasets.images.pixels import Pixels
from fedsight.datasets.images.scales import Scale, Scales, extent_of, scale_for, scale_of_source

_BATCH = 1000
_BATCHES_PER_LOG_LINE = 20
_MOST_THREADS = 8
_HASH_SIDE, _COLOURS_SIDE = 16, 8

logger = logging.getLogger(__name__)


class Look(NamedTuple):
    """Hashes of a file's content and of its pixels, and what near copies have in common.

    `colours` is a tiny RGB picture. A blank image has no perceptual hash, since it shows nothing.
    Only an image that needs a scale has a `lowest` and a `highest` value. A clip or a volume
    looks like its middle frame, but the hash of its pixels covers all its `frames`.
    """

    content: bytes
    pixels: bytes
    area: int
    perceptual_hash: bytes
    colours: bytes
    width: int = 0
    frames: int = 1
    lowest: float | None = None
    highest: float | None = None


_LOOK = TypeAdapter(
    Look,
    config={
        "ser_json_bytes": "base64",
        "val_json_bytes": "base64",
        "ser_json_inf_nan": "constants",
    },
)


def inspect_images(
    paths: Sequence[Path], frames: int = FRAMES
) -> Iterator[tuple[Path, Look | str]]:
    """Yield each file's look, or why it has none. A thread holds one image at a time.

    A file that could be read is not decoded again until it changes, so a simulation's nodes do not
    repeat the work. One that could not is always tried again.
    """
    cache, inspect = Cache.default(), partial(_inspect, frames=frames)
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        for number, start in enumerate(range(0, len(paths), _BATCH), start=1):
            keys = {path: _key(path, frames) for path in paths[start : start + _BATCH]}
            known = cache.get(list(keys.values()))
            new = [path for path, key in keys.items() if key not in known]
            if new and number % _BATCHES_PER_LOG_LINE == 0:
                logger.info("Checking image %s of %s.", f"{start:,}", f"{len(paths):,}")
            # Pillow warns of the sizes that our own limit refuses.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                found = dict(zip(new, threads.map(inspect, new), strict=True))
            looks = {keys[path]: look for path, look in found.items() if isinstance(look, Look)}
            cache.put({key: _LOOK.dump_json(look) for key, look in looks.items()})
            for path, key in keys.items():
                yield path, found.get(path) or _LOOK.validate_json(known[key])


def find_unreadable(paths: Sequence[Path], frames: int = FRAMES) -> dict[Path, str]:
    """Return a message for each file that cannot be decoded."""
    return {path: why for path, why in inspect_images(paths, frames) if isinstance(why, str)}


def measure_scale(paths: Sequence[Path]) -> Scales:
    """Return the one scale of a source's deep images, or none if they are too few."""
    looks = (look for _, look in inspect_images(paths) if isinstance(look, Look))
    return scale_of_source(
        [(k.lowest, k.highest) for k in looks if k.lowest is not None and k.highest is not None]
    )


def _inspect(path: Path, frames: int) -> Look | str:
    extent: list[float] = []

    def measure(planes: Sequence[Pixels]) -> Scale | None:
        extent[:] = found = extent_of(planes)
        return scale_for(found, ())

    try:
        looks = with_frames(path, lambda image: _look(image, extent), frames, None, measure)
        look = looks[len(looks) // 2]
        if len(looks) > 1:
            pixels = hashlib.sha256(b"".join(each.pixels for each in looks)).digest()
            look = look._replace(content=pixels, pixels=pixels, frames=len(looks))
        # Decoders of a JPEG may differ in its pixels, and writers of a PNG in its bytes.
        return (
            look if path.suffix.lower() == ".png" else look._replace(content=content_digest(path))
        )
    except MissingExtraError:
        raise  # Intact images must not be skipped for want of a library.
    except InputError as error:
        return str(error)


def _look(image: Image.Image, extent: list[float]) -> Look:
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    pixels = digest.digest()
    side = 4 * _HASH_SIDE  # What the hash scales an image to, which is quicker in two steps.
    small = image.resize((side, side), Image.Resampling.LANCZOS, reducing_gap=3)
    is_blank = np.asarray(small).std(axis=(0, 1)).max() < 1
    bits = b"" if is_blank else np.packbits(imagehash.phash(small, _HASH_SIDE).hash).tobytes()
    colours = small.reduce(side // _COLOURS_SIDE).tobytes()
    return Look(pixels, pixels, image.width * image.height, bits, colours, image.width, 1, *extent)


def _key(path: Path, frames: int) -> bytes:
    # File names may name patients, so the cache holds only their hashes.
    name = f"{Look._fields} {DECODING_VERSION} {frames} {file_state(path)} {path.absolute()}"
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()
