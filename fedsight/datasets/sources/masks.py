"""Telling segmentation masks from the images that they belong to.

A mask is named after an image, and has a few flat tones where that image has many. Only files
that are named after another are opened, and of those that are named alike only a few at first.
"""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from heapq import nlargest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedsight.core.errors import InputError
from fedsight.core.names import identity
from fedsight.datasets.images.decoding import file_state, with_frames
from fedsight.datasets.images.files import stem_of

_WORD = re.compile(r"[^\W\d_]+|\d+")
_MASK_WORD = re.compile(r"\w*mask\w*|seg(ment\w*|s)?|gt|\w*truth|label\w*|anno\w*|manual|rois?")
_LONGEST_AFFIX = 3
_PROBES = 3
_NEAREST = 10
_MOST_TONES = 16
_JPEG_NOISE = 32

Words = tuple[str, ...]


class _Look(NamedTuple):
    """An image's size, whether it has a few flat tones, and whether those are areas on black."""

    size: tuple[int, int]
    is_flat: bool
    is_solid: bool = False


def find_masks(paths: Sequence[Path]) -> set[Path]:
    """Return the files that are masks of others among them, in whatever folder they lie."""
    names = {path: _words(stem_of(path)) for path in paths}
    named: dict[Words, list[Path]] = {}
    for path, words in names.items():
        named.setdefault(words, []).append(path)
        if len(words) > 1:  # As 21_training.tif, whose mask is 21_manual1.gif.
            for rest, word in ((words[:-1], words[-1]), (words[1:], words[0])):
                if word.isalpha():
                    named.setdefault(rest, []).append(path)

    families: dict[tuple[Words, Words, str], list[tuple[Path, Words]]] = {}
    for path, words in names.items():
        for name, affix in _shortened(words):
            if any(other != path for other in named.get(name, ())):
                place = tuple(part for part in path.parent.parts if not re.search(r"\d", part))
                families.setdefault((place, affix, path.suffix), []).append((path, name))

    masks: set[Path] = set()
    for members in families.values():
        probes = members[:: -(-len(members) // _PROBES)]
        if any(_is_mask(path, named[name]) for path, name in probes):
            masks.update(path for path, _ in members if (look := _look_at(path)) and look.is_flat)
    return masks


def _words(text: str) -> Words:
    return tuple(_WORD.findall(identity(text)))


def _shortened(words: Words) -> Iterator[tuple[Words, Words]]:
    """Yield the names that an image may have if these words name its mask, and what is added."""
    yield words, ()
    for count in range(1, min(_LONGEST_AFFIX + 1, len(words))):
        for name, affix in ((words[:-count], words[-count:]), (words[count:], words[:count])):
            if "".join(affix).strip(string.hexdigits):  # Not just more of a number or a hash.
                yield name, affix


def _is_mask(path: Path, namesakes: list[Path]) -> bool:
    if not (look := _look_at(path)) or not look.is_flat:
        return False
    words = set(_words(str(path)))
    others = (other for other in namesakes if other != path)
    for image in nlargest(_NEAREST, others, lambda other: len({*other.parts} & {*path.parts})):
        if (seen := _look_at(image)) and not seen.is_flat:
            is_called_one = any(map(_MASK_WORD.fullmatch, words - set(_words(str(image)))))
            # A drawing or a silhouette may share its number with a photograph in another folder.
            if is_called_one or (look.size == seen.size and look.is_solid):
                return True
    return False


def _look_at(path: Path) -> _Look | None:
    return _look(path, file_state(path))


@lru_cache(maxsize=2**18)
def _look(path: Path, _state: str | None) -> _Look | None:
    with suppress(InputError):  # It is named later, with the other unreadable files.
        return with_frames(path, _describe, most=1)[0]
    return None


def _describe(image: Image.Image) -> _Look:
    tones = np.asarray(image.convert("L"))
    if image.getcolors(_MOST_TONES) is None:
        # Black and white, blurred by a JPEG or by scaling, has grey only along its edges.
        dark, light = (tones < _JPEG_NOISE).sum(), (tones > 255 - _JPEG_NOISE).sum()
        if 2 * (tones.size - dark - light) >= min(dark, light):
            return _Look(image.size, is_flat=False)
        tones = tones // 128
    marked = tones.size - np.bincount(tones.ravel()).max()
    edges = sum(np.count_nonzero(np.diff(tones, axis=axis)) for axis in (0, 1))
    return _Look(
        image.size, is_flat=True, is_solid=bool(marked > 2 * edges and not tones[[0, -1]].all())
    )
