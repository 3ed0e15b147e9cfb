"""Decoding every image once, and remembering the look of those that could be read."""

import hashlib
import logging
import os
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

from fedsight.core.errors import InputError, MissingExtraError
from fedsight.core.files import cache_folder
from fedsight.datasets.images.decoding import (
    DECODING_VERSION,
    content_digest,
    file_state,
    with_image,
)
from fedsight.datasets.images.pixels import Pixels
from fedsight.datasets.images.scales import Scale, Scales, extent_of, scale_for, scale_of_source

_FILE_NAME = f"looks-v{DECODING_VERSION}.sqlite"
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS sound (file BLOB PRIMARY KEY, state, "
    "content, pixels, area, perceptual_hash, colours, lowest, highest) WITHOUT ROWID"
)
_LOCK_WAIT_SECONDS = 5  # Ctrl-C cannot cut this wait short.
_BATCH = 1000
_BATCHES_PER_LOG_LINE = 20
_MOST_THREADS = 8
_HASH_SIDE, _COLOURS_SIDE = 16, 8

logger = logging.getLogger(__name__)


class Look(NamedTuple):
    """Hashes of a file's content and of its pixels, and what near copies have in common.

    `colours` is a tiny RGB picture. A blank image has no perceptual hash, since it shows nothing.
    Only an image that needs a scale has a `lowest` and a `highest` value.
    """

    content: bytes
    pixels: bytes
    area: int
    perceptual_hash: bytes
    colours: bytes
    lowest: float | None = None
    highest: float | None = None


def inspect_images(paths: Sequence[Path]) -> Iterator[tuple[Path, Look | str]]:
    """Yield each file's look, or why it has none. A thread holds one image at a time.

    A file that could be read is not decoded again until it changes, so a simulation's nodes do not
    repeat the work. One that could not is always tried again.
    """
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        for number, start in enumerate(range(0, len(paths), _BATCH), start=1):
            states = {path: file_state(path) for path in paths[start : start + _BATCH]}
            known = _recall(states)
            new = [path for path in states if path not in known]
            if new and number % _BATCHES_PER_LOG_LINE == 0:
                logger.info("Checking image %s of %s.", f"{start:,}", f"{len(paths):,}")
            # Pillow warns of the sizes that our own limit refuses.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                found = dict(zip(new, threads.map(_inspect, new), strict=True))
            _remember(found, states)
            yield from ((path, known.get(path) or found[path]) for path in states)


def find_unreadable(paths: Sequence[Path]) -> dict[Path, str]:
    """Return a message for each file that cannot be decoded."""
    return {path: result for path, result in inspect_images(paths) if isinstance(result, str)}


def measure_scale(paths: Sequence[Path]) -> Scales:
    """Return the one scale of a source's deep images, or none if they are too few."""
    looks = (look for _, look in inspect_images(paths) if isinstance(look, Look))
    return scale_of_source(
        [(k.lowest, k.highest) for k in looks if k.lowest is not None and k.highest is not None]
    )


def _inspect(path: Path) -> Look | str:
    extent: list[float] = []

    def measure(planes: Sequence[Pixels]) -> Scale | None:
        extent[:] = found = extent_of(planes)
        return scale_for(found, ())

    try:
        # Decoders of a JPEG may differ in its pixels, and writers of a PNG in its bytes.
        content = None if path.suffix.lower() == ".png" else content_digest(path)
        return with_image(path, lambda image: _look(image, content, extent), None, measure)
    except MissingExtraError:
        raise  # Intact images must not be skipped for want of a library.
    except InputError as error:
        return str(error)


def _look(image: Image.Image, content: bytes | None, extent: list[float]) -> Look:
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    pixels = digest.digest()
    side = 4 * _HASH_SIDE  # What the hash scales an image to, which is quicker in two steps.
    small = image.resize((side, side), Image.Resampling.LANCZOS, reducing_gap=3)
    is_blank = np.asarray(small).std(axis=(0, 1)).max() < 1
    bits = b"" if is_blank else np.packbits(imagehash.phash(small, _HASH_SIDE).hash).tobytes()
    colours = small.reduce(side // _COLOURS_SIDE).tobytes()
    return Look(content or pixels, pixels, image.width * image.height, bits, colours, *extent)


def _key(path: Path) -> bytes:
    # File names may name patients, so the cache holds only their hashes.
    return hashlib.sha256(str(path.absolute()).encode(errors="surrogatepass")).digest()


def _recall(states: dict[Path, str | None]) -> dict[Path, Look]:
    known = {}
    query = f"SELECT {', '.join(Look._fields)} FROM sound WHERE file = ? AND state = ?"
    # A cache that cannot be used costs time and nothing else.
    with suppress(OSError, sqlite3.Error), _transaction() as database:
        for path, state in states.items():
            if row := database.execute(query, (_key(path), state)).fetchone():
                known[path] = Look(*row)
    return known


def _remember(results: dict[Path, Look | str], states: dict[Path, str | None]) -> None:
    rows = [
        (_key(path), states[path], *result)
        for path, result in results.items()
        if isinstance(result, Look)
    ]
    with suppress(OSError, sqlite3.Error), _transaction() as database:
        database.executemany(
            "INSERT OR REPLACE INTO sound VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows
        )


@contextmanager
def _transaction() -> Iterator[sqlite3.Connection]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(cache_folder() / _FILE_NAME, _LOCK_WAIT_SECONDS)
    with closing(connection) as database, database:
        database.execute(_SCHEMA)
        yield database
