"""The installed code that turns a file into features. What is cached is keyed by it."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

_LIBRARIES = ("fedsight", "pillow", "pydicom", "timm", "torch", "torchvision", "transformers")


@cache
def library_versions() -> str:
    """Return the libraries' names and versions, without importing them."""
    found = []
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found.append(f"{name}=={version(name)}")
    return " ".join(found)
