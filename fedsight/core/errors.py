"""Failures that are shown to the user as a message, without a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable
from importlib.util import find_spec


class FedsightError(Exception):
    """A failure whose message names the cause and how to fix it."""

    exit_status = 1


class InputError(FedsightError, ValueError):
    """A setting, a file or a name that the user gave is wrong."""

    exit_status = 2


class MissingExtraError(InputError):
    """The data may be valid, but the library that reads it is not installed."""


class RefusalError(InputError):
    """A partner site will not do as asked. The message names no image, so it may leave the site."""


class RunError(FedsightError, RuntimeError):
    """A run began and could not finish."""


class OutOfMemoryError(RunError):
    """The memory of a GPU or of the machine ran out."""


class DivergenceError(RunError):
    """Training has produced NaN or infinity."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}: training diverged. Lower --learning-rate. If the sites compute in fp16, "
            "try --precision fp32."
        )


class UntestedError(RunError):
    """The sites that hold the test images have all failed."""

    def __init__(self) -> None:
        super().__init__(
            "No site that has test images scored the model. Once one is back, --resume goes on "
            "with the run in --out."
        )


def is_disk_full(error: BaseException | None) -> bool:
    """Tell whether a full disk lies behind an error. Some libraries pass on only its words."""
    if error is None:
        return False
    signs = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")
    return any(sign in str(error) for sign in signs) or is_disk_full(error.__context__)


def explained(error: BaseException) -> FedsightError | None:
    """Return an error as the user is told of it, or None if only a bug can have caused it."""
    if isinstance(error, FedsightError):
        return error
    path = getattr(error, "filename", None)
    if is_disk_full(error):
        where = f"at {path}" if path else "for the output, or in the temporary folder"
        return RunError(f"No space left on the disk {where}. Free some, and try again.")
    if isinstance(error, OSError) and error.strerror and path:
        return InputError(f"Cannot use {path}: {error.strerror}. Fix that, and try again.")
    return None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known name, or "" if none is close."""
    by_folded_name = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded_name, n=1)
    return f' Did you mean "{by_folded_name[close[0]]}"?' if close else ""


def listed(names: Iterable[str], most: int = 8) -> str:
    """Join names with commas, counting those that would make the line too long."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def first_line(error: BaseException) -> str:
    """Return the gist of another library's exception, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Say what to install, unless a module is there."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"{purpose} needs {module}. Install it with: pip install 'fedsight[{extra}]'"
        )
