"""What the ServerApp logs, as the command reads it back."""

import io
import logging
import re
import sys
from pathlib import Path

import pytest

from fedsight.core import progress
from fedsight.core.errors import InputError, RunError
from fedsight.runtime.app_bundle import follow


def read_back(capsys):
    shown = []
    # As from a pipe, where a carriage return ends a line too.
    failure = follow(io.StringIO(capsys.readouterr().out, newline=None), shown.append, [])
    return shown, failure


@pytest.mark.parametrize(
    "text",
    [
        "Failed: 3 scans",
        "Bad input: a site's name",
        "Run folder: a class's name",
        "[fedsight:failed] quoted",
        "[fedsight:1/2] quoted",
        "two\r[fedsight:finished] lines",
    ],
)
def test_no_text_is_taken_for_the_outcome(capsys, text):
    progress.log_to_flower()
    logging.getLogger("fedsight").warning("%s", text)
    progress.report_success(Path("out"))
    assert read_back(capsys) == ([*text.splitlines(), "Run folder: out"], None)


@pytest.mark.parametrize("kind", [InputError, RunError])
def test_a_failure_keeps_its_kind_and_all_its_lines(capsys, kind):
    progress.log_to_flower()
    progress.report_failure(kind("The cause.\nThe fix."))
    shown, failure = read_back(capsys)
    assert (shown, type(failure), str(failure)) == ([], kind, "The cause. The fix.")


def test_a_stream_without_an_outcome_is_a_failure(capsys):
    print("[fedsight] Run folder: out")
    assert "Flower stopped" in str(read_back(capsys)[1])


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Pipe(io.StringIO):
    def seekable(self):
        return False


@pytest.fixture
def stream(capsys, monkeypatch):
    """Flower's stream of a run that had two rounds."""
    monkeypatch.setenv("TERM", "xterm")
    progress.log_to_flower()
    progress.report_progress("Rounds at [b]:cat:", 0, 2)
    logging.getLogger("fedsight").info("Round 1 at [b]:cat:")
    progress.report_progress("Rounds at [b]:cat:", 2, 2)
    progress.report_success(Path("out"))
    return capsys.readouterr().out.splitlines(keepends=True)


def follow_with(stream, stdout, stderr):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        with progress.logging_to_terminal():
            assert follow(stream, progress.show, []) is None
    return stdout.getvalue(), stderr.getvalue()


def test_a_terminal_shows_a_bar_below_the_lines(stream):
    terminal = Terminal()
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", follow_with(stream, terminal, terminal)[0])
    assert re.search(r"Round 1 at \[b]:cat:\nRounds at \[b]:cat: .* 0/2 -:--:-- left", shown)
    assert shown.endswith("Run folder: out\n")


@pytest.mark.parametrize(
    ("stdout", "stderr", "has_bar"),
    [(io.StringIO, io.StringIO, False), (Pipe, Terminal, False), (io.StringIO, Terminal, True)],
)
def test_a_pipe_or_a_file_gets_plain_lines(stream, stdout, stderr, has_bar):
    output, errors = follow_with(stream, stdout(), stderr())
    assert (output, bool(errors)) == ("Round 1 at [b]:cat:\nRun folder: out\n", has_bar)


def test_a_quick_task_adds_at_most_two_lines_to_the_log(capsys):
    progress.log_to_flower()
    progress.report_progress("Cached", 9, 9)
    for done in range(100):
        progress.report_progress("Encoding", done + 1, 100)
    steps = [progress.read_line(line).step for line in capsys.readouterr().out.splitlines()]
    assert steps == [("Encoding", 1, 100), ("Encoding", 100, 100)]
