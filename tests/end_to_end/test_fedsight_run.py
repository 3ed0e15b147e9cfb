"""`fedsight run`, through real Flower and Ray, and in its own process."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

from fedsight.config.registry import BASES
from fedsight.runs.checkpoint import read_checkpoint
from fedsight.runs.layout import failure_log
from fedsight.runs.reading import read_rounds
from fedsight.runs.resuming import checkpoint_places
from tests.support.images import DINO, RESNET
from tests.support.in_process import run_in_process
from tests.support.processes import ON_RAY, as_flags, fedsight_run, lose_power, result_in

pytestmark = pytest.mark.flower


@pytest.mark.slow
def test_both_methods_at_once_on_ray_give_what_each_gives_in_one_process(shapes, tmp_path):
    configs = {
        "ga": {"model": RESNET, "holdout": "oslo", "tune": "full", "rounds": 2, "local-steps": 2},
        "fedq": {"sites": 4, "encoders": f"{RESNET},{DINO}"},
    }
    common = {"data": shapes, "image-size": 32, "device": "cpu"}

    def start(method, *flags):
        config = common | configs[method] | {"method": method}
        given = (f"--{key}={value}" for key, value in config.items())
        return fedsight_run(*given, *flags, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})

    with start("ga", "--out=ga", *ON_RAY) as ga, start("fedq", "--out=fedq", *ON_RAY) as fedq:
        for run in (ga, fedq):
            assert run.finish() == 0, run.output
            assert "Starting Flower" in run.output
            assert run.survivors() == []
        assert "Round 1/2" in ga.output
        assert 'Accuracy on the held-out site "oslo"' in ga.output
        assert "Each site alone" in fedq.output

    shared_keys = {"format_version", "method", "classes", "sites", "accuracy", "bytes_per_site"}
    assert result_in(tmp_path / "ga").keys() >= shared_keys | {"weights", "gaps"}
    assert result_in(tmp_path / "ga")["secure_aggregation"] is True
    assert result_in(tmp_path / "fedq").keys() >= shared_keys | {"alone_accuracy"}
    for method, on_ray in ((method, tmp_path / method) for method in configs):
        alone = tmp_path / f"{method}-alone"
        with start(method, "--out", alone, "--sites-at-once", 1) as run:
            assert run.finish() == 0, run.output
            assert "Starting Flower" not in run.output
            assert "INFO" not in run.output
        for key in ("accuracy", "per_site"):
            assert result_in(alone)[key] == result_in(on_ray)[key]
        models = [folder / "model.safetensors" for folder in (alone, on_ray)]
        assert models[0].read_bytes() == models[1].read_bytes()


@pytest.mark.parametrize(
    ("where", "logged"),
    [(ON_RAY, "Starting Flower Simulation"), (("--sites-at-once", 1), "configure_train")],
    ids=["on Ray", "in one process"],
)
def test_a_failed_run_exits_with_1_and_keeps_flowers_log(small, tmp_path, where, logged):
    flags = ["--base=fedavg", "--learning-rate", 1e12, "--out", tmp_path]
    with fedsight_run(*small, *where, *flags) as run:
        assert run.finish() == 1
        assert "diverged. Lower --learning-rate" in run.output
        assert "Traceback" not in run.output
        assert run.survivors() == []
    assert not (tmp_path / "result.json").exists()
    assert logged in failure_log(tmp_path).read_text()


@pytest.mark.slow  # test_installed.py interrupts such a run with Ctrl-C, and resumes it.
def test_a_command_that_is_killed_leaves_nothing_behind(small, tmp_path):
    flags = ["--base=fedavg", "--rounds", 9999, "--out", tmp_path, *ON_RAY]
    with fedsight_run(*small, *flags) as run:
        run.wait_for_text("Round 1/")
        scratch = Path(run.find("raylet/raylet").environ()["RAY_TMPDIR"])
        run.process.kill()
        run.wait_until(lambda: not run.survivors())
        assert not scratch.exists()
    assert not (tmp_path / "result.json").exists()
    assert read_checkpoint(checkpoint_places(tmp_path)[0]).progress.latest.round


def test_a_run_in_one_process_stops_at_ctrl_c_and_keeps_its_checkpoint(small, tmp_path):
    flags = ["--base=fedavg", "--rounds", 9999, "--sites-at-once", 1, "--out", tmp_path]
    with fedsight_run(*small, *flags) as run:
        run.wait_for_text("Round 1/")
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130
        assert "Traceback" not in run.output
    assert read_checkpoint(checkpoint_places(tmp_path)[0]).progress.latest.round


@pytest.mark.slow
@pytest.mark.parametrize("base", ["discriminant", "fedavg", "scaffold"])  # One of each kind.
def test_a_killed_run_resumes_bit_for_bit(shapes, tiny_model, tmp_path, monkeypatch, base):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # For the same sums.
    config = {"data": shapes, "model": tiny_model, "image-size": 32, "device": "cpu"}
    # A round in closed form takes no time, and the run must not end before it is killed.
    config |= {"base": base, "rounds": 60 if BASES[base].closed_form else 12, "head-rounds": 0}
    config |= {"tune": "head" if BASES[base].closed_form else "full"}
    if BASES[base].closed_form:  # Under masks it has a single round.
        config |= {"secure-aggregation": False}
    flags = as_flags(config)
    flags.append(f"--out={tmp_path / 'run'}")
    with fedsight_run(*flags, *ON_RAY) as run:
        run.wait_for_text("Round 2/")
        scratch = run.find("raylet/raylet").environ()["RAY_TMPDIR"]
        lose_power(run)
    shutil.rmtree(scratch)
    with fedsight_run(*flags, "--resume") as run:
        assert run.finish() == 0, run.output
        assert "Resuming after round" in run.output
    run_in_process(config | {"out": tmp_path / "unbroken"})
    models = [tmp_path / name / "model.safetensors" for name in ("run", "unbroken")]
    assert models[0].read_bytes() == models[1].read_bytes()


@pytest.mark.slow
def test_a_run_whose_superlink_dies_fails_and_can_be_resumed(shapes, tmp_path):
    config = {"data": shapes, "model": RESNET, "image-size": 32, "device": "cpu"}
    config |= {"base": "scaffold", "rounds": 60}
    flags = [f"--{key}={value}" for key, value in config.items()]
    with fedsight_run(*flags, "--out", tmp_path / "run", *ON_RAY) as run:
        run.wait_for_text("Round 2/")
        run.find("bin/flower-superlink").kill()
        assert run.finish() == 1
        assert "Flower stopped before the run had finished" in run.output
        assert run.survivors() == []

    with fedsight_run(*flags, "--out", tmp_path / "run", "--resume") as run:
        assert run.finish() == 0, run.output
        assert "Resuming after round" in run.output
        assert "Round 1/" not in run.output
    run_in_process(config | {"out": tmp_path / "unbroken"})
    resumed, unbroken = (read_rounds(tmp_path / name) for name in ("run", "unbroken"))
    losses = [[record.validation_loss for record in rounds] for rounds in (resumed, unbroken)]
    assert_allclose(*losses, rtol=1e-4)
