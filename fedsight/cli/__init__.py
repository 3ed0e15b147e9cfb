"""The `fedsight` command."""

import atexit
import gc
import os
from collections.abc import Sequence

from fedsight.cli.ending import status_of

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 for success, 2 for bad input and 1 for a failed run."""
    return status_of(lambda: _start(argv), owns_process=argv is None)


def _start(argv: Sequence[str] | None) -> None:
    from fedsight.runtime.environment import TUNING

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name, value in TUNING.items():
        os.environ.setdefault(name, value)
    # The libraries' imports make a million lasting objects. Searching them all for garbage, again
    # and again and then at exit, would take a quarter of a short command's time.
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)

    from fedsight.cli.entry import execute  # Only now, since NumPy reads the variables as it loads.

    execute(argv)
