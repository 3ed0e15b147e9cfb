"""What the ServerApp logs, as the command reads it back."""

import io
import logging
from pathlib import Path

import pytest

from fedsight import progress
from fedsight.errors import InputError, RunError
from fedsight.launch.app_bundle import follow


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
