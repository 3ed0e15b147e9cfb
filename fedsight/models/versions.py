"""The installed code that turns a file into features. What is cached is keyed by it."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from fedsight.datasets.decoding import DECODING_VERSION

_LIBRARIES = (
    *("fedsight", "pillow", "pydicom", "python-gdcm"),
    *("timm", "torch", "torchvision", "transformers"),
)


@cache
def library_versions() -> str:
    """Return the libraries' versions without importing them, after that of our own decoding."""
    found = [f"decoding=={DECODING_VERSION}"]
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found.append(f"{name}=={version(name)}")
    return " ".join(found)
