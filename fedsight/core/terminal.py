"""Keeping text from controlling the terminal. Names of files, classes and sites can be anything."""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# Control characters but the tab and the line feed, changes of writing direction, and bytes that
# were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A library's download bar begins a write by returning to its line, or only moves up to it.
_MOVE_OF_A_BAR = re.compile(r"\r|(\x1b\[A)+\Z|")


def escaped(text: str) -> str:
    """Return text in which all that a terminal would obey is spelled out, as Python spells it."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    """Return another party's text as one line, with nothing in it that a terminal would obey."""
    return re.sub(rf"[\t\n]|{_CONTROL.pattern}", "\N{REPLACEMENT CHARACTER}", text)


@contextmanager
def escaping_output() -> Iterator[None]:
    """Have all that this process prints meanwhile `escaped`, whoever prints it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    output, errors = (cast(TextIO, _Escaping(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(output), redirect_stderr(errors):
        yield


def unescaping(stream: TextIO) -> TextIO:
    """Return a stream that takes text as it is, for fedsight's own progress bars."""
    return stream.target if isinstance(stream, _Escaping) else stream


def for_data(stream: TextIO) -> TextIO:
    """Return the stream for rows of data. A file or a program gets each name byte for byte."""
    if not isinstance(stream, _Escaping) or stream.isatty():
        return stream
    if isinstance(stream.target, io.TextIOWrapper):
        stream.target.reconfigure(errors="surrogateescape")
    return stream.target


class _Escaping:
    def __init__(self, target: TextIO) -> None:
        self.target = target

    def write(self, text: str) -> int:
        start = move.end() if (move := _MOVE_OF_A_BAR.match(text)) else 0
        self.target.write(text[:start] + escaped(text[start:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)
