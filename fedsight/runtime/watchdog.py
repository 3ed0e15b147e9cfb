"""Long-running programs that end, with all that they started, when their owner does.

    python -m fedsight.runtime.watchdog SCRATCH_FOLDER COMMAND...

The owner starts the watchdog in a new session, with a pipe as its standard input. The watchdog runs
the command until that ends or the pipe closes, which the system does even when the owner is killed.
Then it ends all that the command started, and deletes the scratch folder.
"""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_POLL_SECONDS = 0.5
_SECONDS_TO_START = 120
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


class SupervisedProcess:
    """A program under a watchdog, for a `with` block.

    Parameters
    ----------
    on_line
        Gets each line that the program prints, in another thread.
    locks
        Open files, which the watchdog holds until it has ended the program and deleted `scratch`.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        scratch: Path,
        environment: Mapping[str, str],
        on_line: Callable[[str], None] = lambda _: None,
        locks: Sequence[int] = (),
    ) -> None:
        self.last_line = ""
        self._watchdog = subprocess.Popen(
            [sys.executable, "-m", __name__, scratch, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            env=environment,
            pass_fds=locks,
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )
        self._family = ProcessFamily(self._watchdog.pid)
        self._reader = threading.Thread(target=self._read, args=[on_line], daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._watchdog:
            assert self._watchdog.stdin
            self._watchdog.stdin.close()  # This makes it clean up and end.
            self._watchdog.wait()
            self._family.kill()  # In case it was the watchdog that somebody killed.
            self._reader.join()

    @property
    def is_running(self) -> bool:
        """Whether the program has yet to end."""
        return self._watchdog.poll() is None

    def starts(self, is_ready: Callable[[], bool]) -> bool:
        """Wait for the program to get ready, and tell whether it did."""
        deadline = time.monotonic() + _SECONDS_TO_START
        while self.is_running and time.monotonic() < deadline:
            if is_ready():
                return True
            time.sleep(0.1)
        return False

    def _read(self, on_line: Callable[[str], None]) -> None:
        for line in self._watchdog.stdout or ():
            if text := _COLOUR_CODE.sub("", line).rstrip():
                self.last_line = text
                on_line(text)


class ProcessFamily:
    """A session leader and its descendants, orphans included.

    Flower's workers open sessions of their own, and Ray's outlive their parents. So the family is
    every process in a session where a descendant has been seen.
    """

    def __init__(self, leader_pid: int) -> None:
        if os.getsid(leader_pid) != leader_pid:
            raise ValueError(f"Process {leader_pid} shares its session with other processes.")
        self._leader = psutil.Process(leader_pid)
        self._sessions = {leader_pid}

    def members(self) -> list[psutil.Process]:
        """Return the living members other than this process, and note their sessions."""
        descendants = set()
        with suppress(psutil.NoSuchProcess):
            descendants = set(self._leader.children(recursive=True))

        session_of = {}
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                session = os.getsid(process.pid)
                belongs = session in self._sessions or process in descendants
                if belongs and process.status() != psutil.STATUS_ZOMBIE:
                    session_of[process] = session
        # A session that has emptied is forgotten, because the system may reuse its id.
        self._sessions = set(session_of.values())
        return [process for process in session_of if process.pid != os.getpid()]

    def kill(self) -> None:
        """End the members, and return once they are gone."""
        while members := self.members():
            for process in members:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)


def watch(scratch: str, command: list[str]) -> None:
    """Run the command for as long as the owner is there."""
    family = ProcessFamily(os.getpid())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while child.poll() is None:
            family.members()
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                break
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        family.kill()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    watch(sys.argv[1], sys.argv[2:])
