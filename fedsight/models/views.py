"""Other views of a site's images, which show how an encoder takes what it has not been shown.

The feature cache knows a view by its function's name, so a view that changes needs a new name.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

# Takes the square that a model sees, and a seed that follows from the image's content.
View = Callable[[Image.Image, int], Image.Image]

_NARROWEST_CROP = 0.5
_STAIN_MIX, _STAIN_GAIN, _STAIN_SHIFT = 0.2, 0.4, 0.15
_WIDEST_BLUR = 0.01  # As a share of the image's side.


def altered_view(frame: Image.Image, seed: int) -> Image.Image:
    """Return the image as another site might have taken it: closer, recoloured and less sharp.

    How its features move shows which of their directions tell of the camera, not of the class.
    """
    chance, side = np.random.default_rng(seed), frame.width
    crop = side * chance.uniform(_NARROWEST_CROP, 1)
    left, top = chance.uniform(0, side - crop, 2)
    view = frame.resize(frame.size, Image.Resampling.BICUBIC, (left, top, left + crop, top + crop))

    # Stains add up in optical density, which is minus the logarithm of the light that passes.
    density = -np.log((np.asarray(view) + 1.0) / 256)
    mix = np.eye(3) + chance.uniform(-_STAIN_MIX, _STAIN_MIX, (3, 3))
    gain = np.exp(chance.uniform(-_STAIN_GAIN, _STAIN_GAIN))
    density = gain * density @ mix + chance.uniform(-_STAIN_SHIFT, _STAIN_SHIFT, 3)
    view = Image.fromarray((256 * np.exp(-density) - 1).clip(0, 255).round().astype(np.uint8))
    return view.filter(ImageFilter.GaussianBlur(side * chance.uniform(0, _WIDEST_BLUR)))


def blank_view(frame: Image.Image, seed: int) -> Image.Image:
    """Return a white page, which is as far from the training images as a wrong image is."""
    return Image.new("RGB", frame.size, "white")
