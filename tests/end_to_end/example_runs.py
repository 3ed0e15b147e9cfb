"""Running the apps in examples/ by the commands that their README gives."""

import re

import pytest

from tests.end_to_end.environments import ROOT

README = (ROOT / "examples/README.md").read_text()
COMMANDS = {
    name: command for command, name in re.findall(r"^(flwr run examples/(\S+) .*)$", README, re.M)
}


def check_output(name, output):
    def last(label):
        lines = re.findall(rf"{label}: ([\d. ]+)$", output, re.M)
        assert lines, output
        return [float(number) for number in lines[-1].split()]

    assert "`options.`" not in output
    # A FedQ site holds half of the classes, so alone it could not pass a half.
    assert last("Accuracy")[0] > 0.7
    if name != "fedq":
        weights = last("Weights")
        assert len(weights) == 4
        assert sum(weights) == pytest.approx(1, abs=0.003)
        assert max(weights) - min(weights) > 0.005
