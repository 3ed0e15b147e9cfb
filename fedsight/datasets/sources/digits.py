"""Artificial sites for the demo: scikit-learn's digits, dealt out and drawn in four styles.

The digits are Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits" (UCI, 1998).
The sites differ only by the styles below, so results on them say nothing about real sites.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from fedsight.errors import InputError
from fedsight.outputs import replacing

_SIDE = 32
_DARKEST_VALUE = 16

Style = Callable[[Image.Image], Image.Image]

_STYLES: dict[str, Style] = {
    "ink": lambda digit: ImageOps.colorize(digit, black="white", white="navy"),
    "chalk": lambda digit: ImageOps.colorize(digit, black="darkgreen", white="white"),
    "slanted": lambda digit: ImageOps.colorize(
        digit.rotate(-15, Image.Resampling.BILINEAR), black="lightgrey", white="black"
    ),
    "sepia": lambda digit: ImageOps.colorize(
        digit.filter(ImageFilter.GaussianBlur(1)), black="wheat", white="saddlebrown"
    ),
}


def write_digit_sites(folder: Path) -> None:
    """Write <site>/<digit>/<number>.png under a folder, unless it exists."""
    if folder.exists():
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears whole or not at all, also when two demos start at once.
        with replacing(folder) as draft:
            _draw_sites(draft)
    except OSError as error:
        if not folder.exists():
            raise InputError(
                f"Cannot write the demo's images to {folder}: {error.strerror}. "
                "Start the demo from a folder that you can write to."
            ) from None


def _draw_sites(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    sites = np.random.default_rng(0).choice(list(_STYLES), len(digits.target))
    for number, (ink, label, site) in enumerate(
        zip(digits.images, digits.target, sites, strict=True)
    ):
        grey = Image.fromarray((ink * 255 / _DARKEST_VALUE).astype(np.uint8))
        path = folder / site / str(label) / f"{number:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        _STYLES[site](grey.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)).save(path)
