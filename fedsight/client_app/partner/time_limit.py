"""Giving up when the server has, since a SuperNode takes no message until the last is answered."""

import faulthandler
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_SECONDS_BEFORE_FORCE = 10


class TimeIsUp(BaseException):
    """Not an `Exception`, so that no library takes it for a failure of its own."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeIsUp` after so long. Where Python cannot, as in a hung driver, end the process."""
    if seconds <= 0:
        raise TimeIsUp
    if threading.current_thread() is not threading.main_thread():  # No signal reaches this one.
        yield
        return

    def give_up(*_: object) -> NoReturn:
        raise TimeIsUp

    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(
        seconds + _SECONDS_BEFORE_FORCE, file=sys.__stderr__ or sys.stderr, exit=True
    )
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGALRM, before)
