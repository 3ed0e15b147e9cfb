"""What the releases offered and stored. `make_stored.py` says how the examples were made."""

import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w

from fedsight.cli import main
from fedsight.client_app import app as client_app
from fedsight.runs.resuming import parse_run_config
from fedsight.server_app.main import run
from tests.release.relocation import PLACEHOLDER, relocate
from tests.support.local_grid import LocalGrid


@pytest.fixture
def stored(tmp_path):
    """A copy of the release's files, as if it had written them here."""
    root = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    relocate(root, PLACEHOLDER, root)
    return root


@pytest.fixture
def second(stored):
    """A copy of the second release's files, which use the first's images and model."""
    name = "stored-c20170e"
    folder = shutil.copytree(Path(__file__).with_name(name), stored / name)
    relocate(folder, PLACEHOLDER, stored)
    return folder


@pytest.fixture
def command(capsys, monkeypatch):
    """Run a command that must succeed, with its simulation in this process; return its output."""

    def simulate(run_config, num_nodes, **_):
        run(LocalGrid(client_app, num_nodes, run_config), parse_run_config(run_config))

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    monkeypatch.setattr("fedsight.runtime.simulation.simulate", simulate)
    return call


@pytest.fixture
def upgrade_site():
    """Move a stored site's file into place, with the changelog's step for an unfinished run."""

    def move(old, new):
        keys = {"secure-aggregation": False, "min-class-images": 1} | tomllib.loads(old.read_text())
        new.write_text(tomli_w.dumps(keys))

    return move
