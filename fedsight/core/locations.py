"""Where fedsight writes when it is not told."""

import os
from pathlib import Path

import platformdirs

RUNS = Path("runs")
# Flower's processes run with a private HOME, and find the user's own in this variable.
USER_HOME_VARIABLE = "FEDSIGHT_USER_HOME"


def absolute(path: Path) -> Path:
    """Return a path that means the same from any folder, with ~ as the user's home."""
    if path.parts[:1] == ("~",) and USER_HOME_VARIABLE in os.environ:
        return Path(os.environ[USER_HOME_VARIABLE], *path.parts[1:])
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (leaves an unknown ~name alone)


def cache_folder() -> Path:
    """Return the folder for files that can be deleted at any time."""
    chosen = os.environ.get("FEDSIGHT_CACHE")
    return absolute(Path(chosen)) if chosen else platformdirs.user_cache_path("fedsight")
