"""The owner's side of a keeper: a long-running program that ends when its owner does."""

import logging
import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import psutil

from fedsight.launch.process_family import ProcessFamily

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Kept:
    """A program under a keeper, for a `with` block. All that it prints goes to `log`.

    The keeper holds the open file `lock` until it has ended the program and deleted `scratch`.
    If `needs` names a child of the program, the program counts as ended once that child has.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        scratch: Path,
        environment: Mapping[str, str],
        lock: int,
        log: logging.Handler,
        needs: str = "",
    ) -> None:
        self._needs = needs
        self._needed: psutil.Process | None = None
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", "fedsight.launch.keeper", scratch, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            env=environment,
            pass_fds=[lock],
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )
        self._family = ProcessFamily(self._keeper.pid)
        self._lines: SimpleQueue[str] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[log], daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.terminate()
        self._keeper.wait()
        self._family.kill()  # In case it was the keeper that somebody killed.
        self._reader.join()
        self._keeper.__exit__(None, None, None)

    @property
    def is_running(self) -> bool:
        """Whether the program has yet to end."""
        return self._keeper.poll() is None and not self._has_lost_needed_child()

    def new_lines(self, seconds: float = 0) -> list[str]:
        """Return what was printed since the last call, waiting this long if that is nothing."""
        lines = []
        with suppress(Empty):
            lines.append(self._lines.get(timeout=seconds))
            while True:
                lines.append(self._lines.get_nowait())
        return lines

    def _has_lost_needed_child(self) -> bool:
        if self._needs and self._needed is None:
            for process in self._family.members():
                with suppress(psutil.Error):
                    if any(Path(word).name == self._needs for word in process.cmdline()[:2]):
                        self._needed = process
        try:
            return self._needed is not None and self._needed.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _read(self, log: logging.Handler) -> None:
        for line in self._keeper.stdout or ():
            if text := _COLOUR.sub("", line).rstrip():
                log.handle(logging.makeLogRecord({"msg": text}))
                self._lines.put(text)
