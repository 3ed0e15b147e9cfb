"""Lines for the user, marked so that `fedsight run` can pick them out of Flower's log stream.

A line starts with [fedsight]. The one that ends a run has its outcome in the mark, as in
[fedsight:failed], so that no text can be taken for an outcome.
"""

import logging
import re
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from fedsight.errors import FedsightError, InputError, RunError

logger = logging.getLogger("fedsight")


class Outcome(StrEnum):
    """How a run ended."""

    FINISHED = "finished"
    BAD_INPUT = "bad-input"
    FAILED = "failed"


_MARK = re.compile(rf"\[fedsight(?::({'|'.join(Outcome)}))?\] ")
_ERRORS = {Outcome.BAD_INPUT: InputError, Outcome.FAILED: RunError}


@dataclass(frozen=True)
class LogLine:
    """One of fedsight's lines in Flower's stream. Only a run's last has an outcome."""

    text: str
    outcome: Outcome | None = None

    @property
    def error(self) -> FedsightError | None:
        """The failure that the line reports, if any."""
        return _ERRORS[self.outcome](self.text) if self.outcome in _ERRORS else None


class _MarkedLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        lines = self.format(record).splitlines() or [""]
        if outcome := getattr(record, "outcome", None):
            text = f"[fedsight:{outcome}] {' '.join(lines)}\n"
        else:
            text = "".join(f"[fedsight] {line}\n" for line in lines)
        # Flower forwards whatever is written to the stdout of the moment, so none is kept here.
        sys.stdout.write(text)
        sys.stdout.flush()


def log_to_flower() -> None:
    """Send fedsight's log to the stream that Flower carries to the user."""
    logger.handlers = [_MarkedLines()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def report_success(folder: Path) -> None:
    """Log the last line of a run whose folder is complete."""
    logger.info("Run folder: %s", folder, extra={"outcome": Outcome.FINISHED})


def report_failure(error: FedsightError) -> None:
    """Log why the run ends, in one line that `read_line` turns back into the error."""
    outcome = Outcome.BAD_INPUT if isinstance(error, InputError) else Outcome.FAILED
    logger.error("%s", error, extra={"outcome": outcome})


def read_line(line: str) -> LogLine | None:
    """Return what a line of Flower's stream says, or None if it is not ours."""
    if (mark := _MARK.search(line)) is None:
        return None
    return LogLine(line[mark.end() :].rstrip("\n"), Outcome(mark[1]) if mark[1] else None)
