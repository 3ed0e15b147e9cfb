import csv
import io
import shutil

import pytest

from fedsight.cli import main
from tests.support.images import DINO, RESNET
from tests.support.in_process import run_in_process
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def runs(shapes, tmp_path_factory):
    """Each kind of run with its result. The folder has moved, and its data is gone."""
    data = shutil.copytree(shapes, tmp_path_factory.mktemp("gone") / "data")
    tiny = write_tiny_model(tmp_path_factory.mktemp("model"))
    kinds = {
        "frozen": {"model": RESNET, "base": "fedavg", "rounds": 2, "learning-rate": 0.001}
        | {"validation-fraction": 0.3},  # Few images cannot show that it is nearly always right.
        "fine-tuned": {"model": tiny, "tune": "full", "rounds": 1, "local-steps": 2},
        "harmofl": {"model": RESNET, "tune": "full", "base": "harmofl", "rounds": 1},
        "fedq": {"method": "fedq", "encoders": f"{RESNET},{DINO}"},
        "prototype": {"method": "fedq", "encoders": RESNET, "readout": "prototype"},
    }
    made = {}
    for kind, config in kinds.items():
        out = tmp_path_factory.mktemp(kind) / "made"
        common = {"data": data, "holdout": "oslo", "image-size": 32, "out": out}
        result, _ = run_in_process(common | config)
        made[kind] = out.rename(out.with_name("moved")), result
    shutil.rmtree(data)
    return made


@pytest.fixture
def fedsight(capsys):
    """Run a command, and return its status, its output read as CSV, and its errors."""

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return status, list(csv.DictReader(io.StringIO(output.out))), output.err

    return call
