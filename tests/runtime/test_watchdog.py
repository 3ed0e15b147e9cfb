"""A supervised program ends with all that it started. tests/end_to_end does this with Flower."""

import os

import psutil

from fedsight.runtime.watchdog import SupervisedProcess


def test_an_orphan_and_the_scratch_folder_go_with_the_block(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command, lines = ["sh", "-c", "(sleep 600 & echo $!); sleep 600"], []
    with SupervisedProcess(command, scratch, os.environ, lines.append) as program:
        assert program.starts(lambda: bool(lines))
        orphan = psutil.Process(int(lines[0]))
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
    assert not scratch.exists()


def test_a_program_that_ends_before_it_is_ready_leaves_its_last_line(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with SupervisedProcess(["printf", r"one\n\033[31mtwo\n"], scratch, os.environ) as program:
        assert not program.starts(lambda: False)
    assert program.last_line == "two"
