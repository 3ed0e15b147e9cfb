"""What the cache knows a frozen encoder's features by, apart from the encoder and the image."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import numpy as np
from numpy.typing import NDArray

from fedsight.datasets.images.decoding import DECODING_VERSION

_LIBRARIES = (
    *("fedsight", "pillow", "pydicom", "python-gdcm", "nibabel", "av"),
    *("timm", "torch", "torchvision", "transformers"),
)

Features = NDArray[np.float32]


@cache
def library_versions() -> str:
    """Return the libraries' versions without importing them, after that of our own decoding."""
    found = [f"decoding=={DECODING_VERSION}"]
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found.append(f"{name}=={version(name)}")
    return " ".join(found)
