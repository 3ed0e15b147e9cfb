"""Images that are decoded and scaled down already, kept in memory for later rounds."""

import threading
from collections.abc import Callable, Hashable
from pathlib import Path

from PIL import Image

from fedsight.datasets.decoding import file_state


class DecodedImages:
    """Keeps the first images that fit, and takes no more.

    Rounds go through all the images in turn, so a cache that dropped its oldest would always have
    dropped the next one.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._kept: dict[Hashable, Image.Image] = {}
        self._lock = threading.Lock()

    def get(self, path: Path, form: Hashable, decode: Callable[[], Image.Image]) -> Image.Image:
        """Return what `decode` makes of a file as it is now. `form` tells its ways apart."""
        key = (path, file_state(path), form)
        if (image := self._kept.get(key)) is None:
            image = decode()
            size = 4 * image.width * image.height
            with self._lock:
                if size <= self._room and key not in self._kept:
                    self._kept[key], self._room = image, self._room - size
        return image
