"""How a command line is read, explained and completed."""

import os
import subprocess
import sys

import pytest

from fedsight.cli import main
from fedsight.cli.entry import build_commands
from fedsight.cli.flags import EVERYDAY
from fedsight.config import key_of

COMMANDS = build_commands().commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_for_itself_and_all_its_arguments(name, capsys):
    assert main([name, "-h"]) == 0
    assert f"fedsight {name}" in capsys.readouterr().out
    assert all(each.help for each in (COMMANDS[name], *COMMANDS[name].params))


def test_help_begins_with_the_everyday_commands_and_flags(capsys):
    main(["--help"])
    text = capsys.readouterr().out
    assert text.index("Train on this machine") < text.index("Use a model") < text.index("FedQ")
    main(["run", "--help"])
    first_panel = capsys.readouterr().out.partition(" The run ─")[0]
    assert all(key_of(name) in first_panel for name in EVERYDAY)
    assert "step-size" not in first_panel


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "Missing command. See `fedsight --help`."),
        ("predcit", "Did you mean 'predict'?"),
        ("predict runs/a", "See `fedsight predict --help`."),
        ("run --sites-at-once 0", "--sites-at-once"),
        ("run --split-by order", "No such option"),
        ("check images --encoding=", "--encoding is empty"),
        ("export runs/a --encoder a/b --site-file site.toml", "Leave one of them out"),
        ("summarise runs/a --data images --out file", "Give --encoder or --site-file"),
        ("geometry runs/a", "Ask one question"),
        ("geometry runs/a --nearest 1 --clusters 2", "Ask one question"),
        ("update runs/a --add --out new", "--add needs a value"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(line, expected, capsys):
    assert main(line.split()) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert expected in errors


def test_a_flag_with_a_list_takes_the_words_up_to_the_next_flag():
    words = ["old", "--remove", "a", "b", "c", "--out", "new", "--remove", "d"]
    given = COMMANDS["update"].make_context("update", words).params
    assert (given["run"], given["remove"], given["out"]) == ("old", ("a", "b", "c", "d"), "new")


@pytest.mark.parametrize(
    ("line", "expected"),
    [("pre", "predict"), ("run --hold", "--holdout"), ("run --tune l", "lora")],
)
def test_a_shell_completes_commands_flags_and_choices(line, expected):
    asked = {"COMP_WORDS": f"fedsight {line}", "COMP_CWORD": str(len(line.split()))}
    environment = os.environ | asked | {"_FEDSIGHT_COMPLETE": "complete_bash"}
    answer = subprocess.check_output([sys.executable, "-m", "fedsight"], env=environment, text=True)
    assert answer.split() == [expected]
