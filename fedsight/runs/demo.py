"""The demo: a run on scikit-learn's digits, with settings small enough for a laptop.

The digits are Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits" (UCI, 1998). They
are divided at random among four sites, which differ only by the styles below. Results on them say
nothing about real sites.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from fedsight.config import Settings
from fedsight.config.defaults import FROZEN
from fedsight.config.registry import method_named
from fedsight.core.errors import InputError
from fedsight.core.files import RUNS, replacing
from fedsight.runs.data import for_its_sites

_COMMON = {"data": RUNS / "digits"}
_RESNET = "timm/resnet18.a1_in1k"
# Digits are small, so few pixels will do. A mirrored or turned one is no digit.
_FROZEN = {"holdout": "sepia", "model": _RESNET, "image-size": 32}
_TUNED = _FROZEN | {"tune": "full", "rounds": 6, "batch-size": 16, "augment": "recolour,blur"}
_FEDQ = {
    "sites": 6,
    "alpha": 0.3,
    "image-size": 56,
    "anchor-count": 128,
    "encoders": f"{_RESNET},facebook/dinov2-small",
}

ABOUT = (
    "The demo's images are real handwritten digits from scikit-learn, divided at random among four "
    "sites. Each site was then given a look of its own: blue ink on white, white chalk on green, "
    "slanted on grey, and blurred sepia."
)

_SIDE = 32
_DARKEST_VALUE = 16
_STYLES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "ink": lambda digit: ImageOps.colorize(digit, black="white", white="navy"),
    "chalk": lambda digit: ImageOps.colorize(digit, black="darkgreen", white="white"),
    "slanted": lambda digit: ImageOps.colorize(
        digit.rotate(-15, Image.Resampling.BILINEAR), black="lightgrey", white="black"
    ),
    "sepia": lambda digit: ImageOps.colorize(
        digit.filter(ImageFilter.GaussianBlur(1)), black="wheat", white="saddlebrown"
    ),
}


def prepare_demo(overrides: Mapping[str, Any]) -> Settings:
    """Write the demo's images unless they are there, and return its settings with these changes."""
    settings = demo_settings(overrides)
    _write_digit_sites(settings.data)
    return for_its_sites(settings)


def demo_settings(overrides: Mapping[str, Any]) -> Settings:
    """Return the demo's settings with these changes."""
    chosen = {key: value for key, value in overrides.items() if value != ""}
    is_frozen = chosen.get("tune") in FROZEN or chosen.get("base") == "discriminant"
    preset = _FROZEN if is_frozen else _TUNED
    if method_named(chosen.get("method")).one_shot:
        preset = _FEDQ
    return Settings.parse(preset | chosen | _COMMON)


def asks_for_demo(run_config: Mapping[str, Any]) -> bool:
    """Tell whether a Flower run names no data, as a bare `flwr run` does."""
    return not run_config.get("data")


def _write_digit_sites(folder: Path) -> None:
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
