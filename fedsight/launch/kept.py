"""The owner's side of a keeper: a long-running program that ends when its owner does."""

import logging
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from fedsight.launch.process_family import ProcessFamily


class Kept:
    """A program under a keeper, for a `with` block. All that it prints goes to `log`.

    The keeper holds the open file `lock` until it has ended the program and deleted `scratch`.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        scratch: Path,
        environment: Mapping[str, str],
        lock: int,
        log: logging.Handler,
    ) -> None:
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
        self.last_line = ""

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
        return self._keeper.poll() is None

    def new_lines(self, seconds: float = 0) -> list[str]:
        """Return what was printed since the last call, waiting this long if that is nothing."""
        lines = []
        with suppress(Empty):
            lines.append(self._lines.get(timeout=seconds))
            while True:
                lines.append(self._lines.get_nowait())
        return lines

    def _read(self, log: logging.Handler) -> None:
        for line in self._keeper.stdout or ():
            if text := line.rstrip():
                log.handle(logging.makeLogRecord({"msg": text}))
                self._lines.put(text)
                self.last_line = text
