"""Flower 1.26.1: the oldest that the strategies support, in an environment of its own."""

import subprocess
from pathlib import Path

import pytest

from fedsight.runtime.environment import GUARDS
from tests.end_to_end.environments import (
    ROOT,
    cached_environment,
    checkout_in,
    lend_packages,
    shell,
)
from tests.end_to_end.example_runs import COMMANDS, check_output
from tests.support.images import RESNET
from tests.support.processes import result_in

pytestmark = pytest.mark.flower

OLDEST = "1.26.1"


@pytest.fixture(scope="module")
def environment(pytestconfig):
    folder = cached_environment(pytestconfig.cache, [f"flwr[simulation]=={OLDEST}"])
    lend_packages(folder)
    ask = [folder / "bin/python", "-c", "import flwr; print(flwr.__version__)"]
    assert subprocess.check_output(ask, text=True).strip() == OLDEST
    return folder


@pytest.fixture
def checkout(environment, tmp_path):
    # Should the guard under test ever fail, Ray must still not ask the metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with checkout_in(tmp_path, environment) as folder:
        yield folder


def test_the_strategies_and_the_masks_pass_their_tests(environment):
    command = [environment / "bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["tests/strategies", "tests/algorithms/test_fixed_point.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_an_example_learns(checkout, tmp_path):
    command = COMMANDS["ga-legacy"] + " --run-config report-losses=true"
    with shell(checkout, command, home=tmp_path) as run:
        assert run.finish() == 0, run.output
        check_output("ga-legacy", run.output)


def test_the_federation_flag_runs_the_app_under_the_guards(checkout, shapes, tmp_path):
    recipe = f'model="{RESNET}" image-size=32 base="fedavg" rounds=2'
    config = f'data="{shapes}" {recipe} out="~/run"'
    command = f"flwr run . --federation local-sim --run-config '{config}'"
    with shell(checkout, command, home=tmp_path) as run:
        run.wait_for_text("Round 1/2")
        variables = run.find("gcs_server").environ()
        assert variables.items() >= GUARDS.items()
        assert Path(variables["HOME"]).is_relative_to(checkout)
        assert Path(variables["HOME"], "ray_bootstrap_config.yaml").is_file()
        assert run.finish() == 0, run.output
    assert set(result_in(tmp_path / "run")["weights"]) == {"lyon", "oslo", "pune"}
    assert result_in(tmp_path / "run")["secure_aggregation"] is True


def test_fedsight_run_says_that_it_needs_a_current_flower(checkout, shapes, tmp_path):
    command = f"python -m fedsight run --data '{shapes}' --model {RESNET} --image-size 32"
    with shell(checkout, command, home=tmp_path) as run:
        assert run.finish() == 2, run.output
        assert f"needs Flower 1.42, and this is {OLDEST}" in run.output
        assert "Traceback" not in run.output
