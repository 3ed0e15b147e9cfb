"""docs/reference.md agrees with the declarations of the commands, settings and stored files."""

import re
from pathlib import Path

import pytest

from fedsight.cli.entry import build_commands
from fedsight.cli.flags import default_of
from fedsight.config import GROUPS, Settings, key_of
from fedsight.config.registry import BASES
from fedsight.runs import layout
from fedsight.runs.formats import Evaluation, RunResult

PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()


def table_of(title):
    rows = [
        f"| `{key_of(name)}` | {default_of(field)} | {field.description} |"
        for name in GROUPS[title]
        for field in [Settings.model_fields[name]]
    ]
    # The manual links to the bases, so that a new one needs no change to it.
    table = "\n".join(rows).replace(", ".join(BASES), "one of [the bases](training.md#bases)")
    return f"| **{title}** | | |\n{table}\n"


def first_column(heading):
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(.+?)`", " ".join(cells)))


def test_the_table_of_settings_is_the_declared_one():
    assert f"|---|\n{''.join(map(table_of, GROUPS))}\n" in PAGE


def test_every_command_is_listed():
    assert first_column("Commands") == set(build_commands().commands)


def test_every_file_of_a_run_is_listed():
    assert first_column("`RUN/`") == set(layout.RUN_FILES)


@pytest.mark.parametrize(
    ("heading", "document"), [("`result.json`", RunResult), ("`evaluation.json`", Evaluation)]
)
def test_every_stored_key_is_listed(heading, document):
    assert first_column(heading) == document.model_fields.keys() - {"format_version"}
