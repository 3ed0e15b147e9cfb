"""What the user is told while work goes on: lines of text, and progress bars in a terminal.

The apps run in Flower's processes, so their log reaches the command through Flower's log stream.
A mark sets our lines apart there, and carries their data, so that no text is taken for data:

    [fedsight] A line for the user.
    [fedsight:3/10] The name of a task, of which 3 parts in 10 are done
    [fedsight:failed] The last line of a run, which has its outcome in the mark.
"""

import logging
import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedsight.core.errors import FedsightError, InputError, RunError
from fedsight.core.terminal import escaped, unescaping

if TYPE_CHECKING:
    import rich.progress

FLOWER_LOGGER = "flwr"

logger = logging.getLogger("fedsight")


class Outcome(StrEnum):
    """How a run ended."""

    FINISHED = "finished"
    BAD_INPUT = "bad-input"
    FAILED = "failed"


class Step(NamedTuple):
    """How far a task has come."""

    task: str
    done: int
    total: int


@dataclass(frozen=True)
class LogLine:
    """One of fedsight's lines in Flower's stream. A line with a step has no text."""

    text: str
    outcome: Outcome | None = None
    step: Step | None = None

    @property
    def error(self) -> FedsightError | None:
        """The failure that the line reports, if any."""
        return _ERRORS[self.outcome](self.text) if self.outcome in _ERRORS else None


_MARK = re.compile(rf"\[fedsight(?::({'|'.join(Outcome)})|:(\d+)/(\d+))?\] ")
_ERRORS = {Outcome.BAD_INPUT: InputError, Outcome.FAILED: RunError}
_SECONDS_BETWEEN_STEPS = 2


def report_progress(task: str, done: int, total: int) -> None:
    """Move a task's progress bar, if there is a terminal. The bar goes once the task is done."""
    for handler in logger.handlers:
        if isinstance(handler, _FlowerHandler | _TerminalHandler):
            handler.advance(Step(escaped(task), done, total))


def report_success(folder: Path) -> None:
    """Log the last line of a run whose folder is complete."""
    logger.info("Run folder: %s", folder, extra={"outcome": Outcome.FINISHED})


def report_failure(error: FedsightError) -> None:
    """Log why the run ends, in one line that `read_line` turns back into the error."""
    outcome = Outcome.BAD_INPUT if isinstance(error, InputError) else Outcome.FAILED
    logger.error("%s", error, extra={"outcome": outcome})


def log_to_flower() -> None:
    """Send an app's log and progress to the stream that Flower carries to the user."""
    _log_to(_FlowerHandler())


def read_line(line: str) -> LogLine | None:
    """Return what a line of Flower's stream says, or None if it is not ours."""
    if (mark := _MARK.search(line)) is None:
        return None
    (outcome, done, total), text = mark.groups(), line[mark.end() :].rstrip("\n")
    if total:
        return LogLine("", step=Step(text, int(done), int(total)))
    return LogLine(text, Outcome(outcome) if outcome else None)


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    """Send a command's log to standard error, with progress bars if that is a terminal."""
    _log_to(handler := _TerminalHandler())
    try:
        yield
    finally:
        handler.remove_bars()


def log_as_output() -> None:
    """From now on `show` the command's log, as a run's lines are its output."""
    for handler in logger.handlers:
        if isinstance(handler, _TerminalHandler):
            handler.is_output = True


def show(line: str) -> None:
    """Print a line to standard output, above any progress bars."""
    for handler in logger.handlers:
        if isinstance(handler, _TerminalHandler) and handler.bars and sys.stdout.isatty():
            handler.bars.console.out(escaped(line), highlight=False)
            return
    print(line, flush=True)


def _log_to(handler: logging.Handler) -> None:
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _FlowerHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._last_sent: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        lines = self.format(record).splitlines() or [""]
        if outcome := getattr(record, "outcome", None):
            self._write(f"[fedsight:{outcome}]", " ".join(lines))
        else:
            self._write("[fedsight]", *lines)

    def advance(self, step: Step) -> None:
        """Send few enough steps to keep the log readable, and the end of any task that began."""
        now, last = time.monotonic(), self._last_sent.get(step.task, -math.inf)
        if step.done >= step.total:
            if self._last_sent.pop(step.task, None) is None:
                return
        elif now - last < _SECONDS_BETWEEN_STEPS:
            return
        else:
            self._last_sent[step.task] = now
        self._write(f"[fedsight:{step.done}/{step.total}]", " ".join(step.task.splitlines()))

    def _write(self, mark: str, *lines: str) -> None:
        # Flower forwards whatever is written to the stdout of the moment, so none is kept here.
        sys.stdout.write("".join(f"{mark} {escaped(line)}\n" for line in lines))
        sys.stdout.flush()


class _TerminalHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.bars: rich.progress.Progress | None = None
        self.is_output = False

    def emit(self, record: logging.LogRecord) -> None:
        if self.is_output:
            show(self.format(record))
        elif self.bars:
            self.bars.console.out(escaped(self.format(record)), highlight=False)
        else:
            super().emit(record)

    def advance(self, step: Step) -> None:
        """Add, move or remove the task's bar."""
        tasks = {task.description: task.id for task in self.bars.tasks} if self.bars else {}
        if self.bars and step.task in tasks:
            if step.done < step.total:
                self.bars.update(tasks[step.task], completed=step.done, total=step.total)
            elif len(tasks) > 1:
                self.bars.remove_task(tasks[step.task])
            else:
                self.remove_bars()
        elif step.done < step.total and _has_terminal():
            self.bars = self.bars or _start_bars()
            self.bars.add_task(step.task, completed=step.done, total=step.total)

    def remove_bars(self) -> None:
        """Erase the bars, so that anything may write to the terminal again."""
        if self.bars:
            self.bars.stop()
            self.bars = None


def _has_terminal() -> bool:
    # A program that reads our output from a pipe, such as tee, may write across the bars.
    return sys.stderr.isatty() and (sys.stdout.isatty() or sys.stdout.seekable())


def _start_bars() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(file=unescaping(sys.stderr)),
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # One round may take hours.
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    bars.console.show_cursor()  # It would stay hidden if the process were killed.
    return bars
