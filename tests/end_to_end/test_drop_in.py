"""The strategies in apps that use no other part of fedsight."""

import re
import shlex
import subprocess

import pytest

from tests.end_to_end.environments import (
    ROOT,
    cached_environment,
    checkout_in,
    pip_install,
    shell,
)
from tests.end_to_end.example_runs import COMMANDS, check_output

pytestmark = pytest.mark.flower

USE_ALONE = """
import importlib.util, runpy, sys
import fedsight.fedq, fedsight.ga, fedsight.strategies

assert fedsight.__file__.startswith(sys.prefix)
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("ray")

sys.path.append(sys.argv[1])
from tests.strategies.federations import APIS, Sites

for api in APIS:
    print(api.run(api.wrap(api.base("FedAvg"), num_rounds=2), Sites()).model["w"].argmax())
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """One checkout for all the examples, which therefore share its SuperLink."""
    with checkout_in(tmp_path_factory.mktemp("examples")) as folder:
        yield folder


# The quick tests run the legacy example on the old Flower.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name == "ga-legacy" else [])
        for name in sorted(path.parent.name for path in ROOT.glob("examples/*/*.toml"))
    ],
)
def test_an_example_learns(name, checkout):
    with shell(checkout, COMMANDS[name], home=checkout.parent) as run:
        assert run.finish() == 0, run.output
        run.descendants.clear()  # Leaves the SuperLink to the next example.
        check_output(name, run.output)


@pytest.mark.slow
def test_the_documented_install_needs_neither_torch_nor_ray(cache):
    guide = (ROOT / "docs/library.md").read_text()
    recipe = re.search(r"^pip install (.*)\npip install --no-deps \S+$", guide, re.M)
    environment = cached_environment(cache, shlex.split(recipe[1]))
    pip_install(environment, "--no-deps", "--force-reinstall", ROOT)
    command = [environment / "bin/python", "-I", "-c", USE_ALONE, ROOT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "0"], done.stderr
