"""Running a command while noting its time, and what else the machine was doing."""

import re
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass
class Watch:
    """What was seen of a command. Moments are in seconds from its start."""

    seconds: float = 0
    other_cores: float = 0
    lines: list[tuple[float, str]] = field(default_factory=list)
    cpu_seconds: list[tuple[float, float]] = field(default_factory=list)

    def cpu_seconds_at(self, moment: float) -> float:
        """Return the CPU time that the command and all its processes had used by then."""
        moments, used = np.transpose(self.cpu_seconds)
        return float(np.interp(moment, moments, used))

    def moment_of(self, pattern: str) -> float:
        """Return when the first line with this pattern was printed."""
        return next(moment for moment, line in self.lines if re.search(pattern, line))

    def end_of_round(self, number: int) -> float:
        """Return when a round was announced as finished."""
        return self.moment_of(rf"Round {number}/\d+:")

    @property
    def accuracy(self) -> float:
        """The accuracy at the held-out site, as any of the sides prints it."""
        text = "".join(line for _, line in self.lines)
        return float(re.findall(r'(?:Test accuracy|held-out site ".*"): ([\d.]+)', text)[0])


def watch(command: Sequence[str], environment: Mapping[str, str], folder: Path | None) -> Watch:
    """Run a command to its end, in a folder or else in this one."""
    seen, start, busy_before = Watch(), time.monotonic(), _busy_seconds()
    process = psutil.Popen(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )

    def read() -> None:
        seen.lines.extend((time.monotonic() - start, line) for line in process.stdout or ())
        seen.seconds = time.monotonic() - start

    reader = threading.Thread(target=read)
    reader.start()
    cpu_seconds: dict[psutil.Process, float] = {process: 0}
    while reader.is_alive():
        _look(process, cpu_seconds)
        seen.cpu_seconds.append((time.monotonic() - start, sum(cpu_seconds.values())))
        reader.join(_SECONDS_BETWEEN_LOOKS)
    if process.wait():
        raise SystemExit(f"{' '.join(command)} failed:\n{''.join(line for _, line in seen.lines)}")
    others = _busy_seconds() - busy_before - sum(cpu_seconds.values())
    seen.other_cores = max(others, 0) / seen.seconds
    return seen


def _look(leader: psutil.Process, cpu_seconds: dict[psutil.Process, float]) -> None:
    """Note the CPU time of each process of a family."""
    with suppress(psutil.Error):
        for process in leader.children(recursive=True):
            cpu_seconds.setdefault(process, 0)
    for process in cpu_seconds:
        with suppress(psutil.Error):
            cpu_seconds[process] = sum(process.cpu_times()[:2])


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + float(getattr(times, "steal", 0))
