"""Turning the way in which a command ends into one line and an exit status.

This is loaded before Ctrl-C can be handled, so it imports little.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from fedsight.core.errors import FedsightError, explained, is_disk_full
from fedsight.core.terminal import escaped

_EXIT_ON_SIGNAL = 128
_SECONDS_UNTIL_REPEAT = 0.05


def status_of(command: Callable[[], None], owns_process: bool) -> int:
    """Run a command, say why it failed if it did, and return its exit status."""
    interrupt, usual = _Interrupt(), signal.getsignal(signal.SIGINT)
    if is_handled := owns_process and usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt.handle)
        sys.unraisablehook = interrupt.repeat_if_swallowed
    try:
        try:
            command()
        finally:
            interrupt.is_too_late = True
        sys.stdout.flush()
    except BaseException as error:
        # A library may have turned the interruption into any other error.
        return _report(KeyboardInterrupt() if interrupt.has_come else error)
    finally:
        if is_handled:
            signal.signal(signal.SIGINT, usual)
    return 0


def _report(error: BaseException) -> int:
    try:
        sys.stdout.flush()
    except OSError as unwritten:  # Python would complain again when it flushes at exit.
        error = unwritten if isinstance(error, SystemExit) else error  # As after --help.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):  # The reader has gone, as `head` does.
        return _EXIT_ON_SIGNAL + signal.SIGPIPE
    if isinstance(error, KeyboardInterrupt):
        line, status = "interrupted.", _EXIT_ON_SIGNAL + signal.SIGINT
    elif failure := explained(error):
        line = str(failure)
        status = FedsightError.exit_status if is_disk_full(error) else failure.exit_status
    else:
        raise error
    with suppress(OSError):
        print(f"fedsight: {escaped(line)}", file=sys.stderr, flush=True)
    return status


class _Interrupt:
    """Raises `KeyboardInterrupt` at Ctrl-C, but only where that can end the command cleanly."""

    has_come = is_too_late = False

    def handle(self, _: int, frame: FrameType | None) -> None:
        if not self.is_too_late:
            self.has_come = True
            raise KeyboardInterrupt

    def repeat_if_swallowed(self, lost: "sys.UnraisableHookArgs") -> None:
        """Interrupt again if the signal came in a finaliser, and let it pass while Python exits."""
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            if not self.has_come:  # Objects that were left half made may fail to clean up.
                sys.__unraisablehook__(lost)
        elif not self.is_too_late:
            threading.Timer(_SECONDS_UNTIL_REPEAT, os.kill, [os.getpid(), signal.SIGINT]).start()
