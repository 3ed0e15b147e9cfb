"""However a command ends, it prints one line, and nothing that a terminal would obey."""

import errno
import io
import logging
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from fedsight.cli import main
from fedsight.cli.ending import status_of
from fedsight.core import progress
from fedsight.core.files import explaining_write_errors
from fedsight.core.tables import write_csv
from fedsight.core.terminal import escaping_output
from fedsight.strategies.log import log
from tests.support.images import write_sites

NAME = "\x1b[2J\x9b\r\u202e\udcffx"
SPELLED = r"\x1b[2J\x9b\r\u202e\udcffx"

# Ctrl-C comes while the command imports its parser, at a place that the test chooses.
INTERRUPTED = """
import atexit, signal, sys, time
from fedsight.cli import main

def plainly():
    signal.raise_signal(signal.SIGINT)

def in_a_library_that_blames_something_else():
    try:
        plainly()
    except BaseException:
        raise ImportError("The installation is broken.") from None

def in_a_finaliser():
    type("Garbage", (), {"__del__": lambda _: plainly()})()
    while True:
        time.sleep(0.01)

def while_python_exits():
    atexit.register(plainly)

place = globals()[sys.argv.pop()]
def audit(event, details):
    if event == "import" and details[0] == "fedsight.cli.entry":
        place()

sys.addaudithook(audit)
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("place", "ending"),
    [
        ("plainly", (130, "fedsight: interrupted.\n")),
        ("in_a_library_that_blames_something_else", (130, "fedsight: interrupted.\n")),
        ("in_a_finaliser", (130, "fedsight: interrupted.\n")),
        ("while_python_exits", (0, "")),
    ],
)
def test_ctrl_c_leaves_no_traceback(place, ending):
    command = [sys.executable, "-c", INTERRUPTED, "cache", place]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == ending


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("argument", ["cache", "--version"])
def test_output_to_a_full_disk_is_a_failure(argument):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "fedsight", argument]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"No space left" in done.stderr


def test_a_full_disk_has_status_1_whoever_reports_it(capsys):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "out.csv")

    def plainly():
        raise full

    def as_a_wrong_flag():
        with explaining_write_errors(Path("out.csv")):
            plainly()

    def in_a_librarys_words():
        raise RuntimeError(f"Error while serializing: {full.strerror} (os error 28)")

    for command in (plainly, as_a_wrong_flag, in_a_librarys_words):
        assert status_of(command, owns_process=False) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert "No space left" in line


def test_a_file_that_cannot_be_used_is_named_and_a_bug_is_not_hidden(tmp_path, capsys):
    assert status_of(tmp_path.read_text, owns_process=False) == 2
    assert f"Cannot use {tmp_path}: Is a directory" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        status_of(lambda: 1 / 0, owns_process=False)


def test_no_name_of_a_file_class_or_site_controls_the_terminal(tmp_path, capsys):
    write_sites(tmp_path, {"lyon": 2, "\x1b[2Jsite": 2})
    for site in list(tmp_path.iterdir()):
        folder = (site / "disc").rename(site / "\x1b]0;class\x07")
    (folder / f"{NAME}.png").write_bytes(b"damaged")
    assert main(["check", str(tmp_path)]) == 2
    assert main(["check", str(tmp_path / NAME)]) == 2
    output, errors = capsys.readouterr()
    assert (SPELLED in output, SPELLED in errors) == (True, True)
    assert (output + errors).replace("\n", "").isprintable()


def test_nor_does_one_in_flowers_log(capsys, caplog):
    progress.log_to_flower()
    logging.getLogger("fedsight").warning("\x1b[2J")
    assert capsys.readouterr().out == "[fedsight] \\x1b[2J\n"
    log(logging.WARNING, '"%s" is left out.', NAME)
    assert f'"{SPELLED}" is left out.' in caplog.text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_rows_keep_their_names_exactly_unless_they_go_to_a_terminal(is_terminal):
    class Stream(io.TextIOWrapper):
        def isatty(self):
            return is_terminal

    with redirect_stdout(stream := Stream(io.BytesIO(), "utf-8")), escaping_output():
        write_csv(sys.stdout, [[NAME]])
    expected = SPELLED.encode() if is_terminal else NAME.encode(errors="surrogateescape")
    assert stream.buffer.getvalue() == b'"' + expected + b'"\n'


def test_a_librarys_download_bar_may_redraw_its_line(capsys):
    with escaping_output():
        for part in ("\r10%", "\x1b[A", f"\r{NAME}"):
            sys.stderr.write(part)
    assert capsys.readouterr().err == f"\r10%\x1b[A\r{SPELLED}"
