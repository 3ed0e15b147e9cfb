"""`fedsight run`, through real Flower and Ray."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose

from fedsight.artifacts.checkpoint import read_checkpoint
from fedsight.artifacts.reading import read_rounds
from fedsight.registry import BASES
from tests.support.images import DINO, RESNET
from tests.support.in_process import run_in_process
from tests.support.processes import fedsight_run, lose_power, result_in

pytestmark = pytest.mark.flower


def test_both_methods_at_once_give_what_each_gives_alone(shapes, tmp_path):
    configs = {
        "ga": {"model": RESNET, "holdout": "oslo", "rounds": 2},
        "fedq": {"sites": 4, "encoders": f"{RESNET},{DINO}"},
    }
    common = {"data": shapes, "image-size": 32, "device": "cpu"}

    def start(method):
        config = common | configs[method] | {"method": method, "out": method}
        return fedsight_run(*(f"--{key}={value}" for key, value in config.items()), cwd=tmp_path)

    with start("ga") as ga, start("fedq") as fedq:
        for run in (ga, fedq):
            assert run.finish() == 0, run.output
            assert run.survivors() == []
        assert "Round 1/2" in ga.output
        assert 'Accuracy on the held-out site "oslo"' in ga.output
        assert "Each site alone" in fedq.output

    shared_keys = {"format_version", "method", "classes", "sites", "accuracy", "bytes_per_site"}
    assert result_in(tmp_path / "ga").keys() >= shared_keys | {"weights", "gaps"}
    assert result_in(tmp_path / "fedq").keys() >= shared_keys | {"local_only_accuracy"}
    for method, config in configs.items():
        alone = tmp_path / f"{method}-alone"
        expected, _ = run_in_process(common | config | {"method": method, "out": alone})
        assert result_in(tmp_path / method)["accuracy"] == expected.accuracy
        through_ray = safetensors.numpy.load_file(tmp_path / method / "model.safetensors")
        # Not bit for bit: Ray may give a site fewer threads than this process has.
        for name, array in safetensors.numpy.load_file(alone / "model.safetensors").items():
            assert_allclose(through_ray[name], array, atol=1e-3, strict=True)


def test_sites_on_ray_keep_their_secrets_between_the_stages_of_a_secure_sum(small, tmp_path):
    with fedsight_run(*small, "--secure-aggregation", "--rounds", 1, "--out", tmp_path) as run:
        assert run.finish() == 0, run.output
    assert result_in(tmp_path)["missed"] == {}


def test_a_failed_run_exits_with_1_and_keeps_flowers_log(small, tmp_path):
    with fedsight_run(*small, "--learning-rate", 1e12, "--out", tmp_path) as run:
        assert run.finish() == 1
        assert "diverged. Lower --learning-rate" in run.output
        assert "Traceback" not in run.output
        assert run.survivors() == []
    assert not (tmp_path / "result.json").exists()
    assert "Starting Flower Simulation" in (tmp_path / "unfinished-run/flower.log").read_text()


@pytest.mark.parametrize(
    "ending",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)],
    ids=["ctrl-c", "kill"],
)
def test_an_interrupted_run_leaves_nothing_behind(small, tmp_path, ending):
    with fedsight_run(*small, "--freeze-encoder", "--rounds", 9999, "--out", tmp_path) as run:
        run.wait_for_text("Round 1/")
        scratch = Path(run.find("raylet/raylet").environ()["RAY_TMPDIR"])
        assert scratch.exists()

        if ending == signal.SIGINT:
            os.killpg(run.process.pid, ending)  # A terminal signals the whole group.
            assert run.finish() == 130
            assert "Traceback" not in run.output
        else:
            run.process.send_signal(ending)
            run.wait_until(lambda: not run.survivors())
        assert run.survivors() == []
        assert not scratch.exists()
    assert not (tmp_path / "result.json").exists()
    assert read_checkpoint(tmp_path / "unfinished-run/checkpoint.safetensors").progress.latest.round


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES)
def test_a_killed_run_resumes_bit_for_bit(shapes, tiny_model, tmp_path, monkeypatch, base):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # For the same sums.
    config = {"data": shapes, "model": tiny_model, "image-size": 32, "device": "cpu"}
    # A round in closed form takes no time, and the run must not end before it is killed.
    config |= {"base": base, "rounds": 60 if BASES[base].closed_form else 12, "head-rounds": 0}
    flags = [f"--{key}={value}" for key, value in config.items()]
    flags.append(f"--out={tmp_path / 'run'}")
    with fedsight_run(*flags) as run:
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
    flags = [*(f"--{key}={value}" for key, value in config.items()), "--freeze-encoder"]
    with fedsight_run(*flags, "--out", tmp_path / "run") as run:
        run.wait_for_text("Round 2/")
        run.find("bin/flower-superlink").kill()
        assert run.finish() == 1
        assert "Flower stopped before the run had finished" in run.output
        assert run.survivors() == []

    with fedsight_run(*flags, "--out", tmp_path / "run", "--resume") as run:
        assert run.finish() == 0, run.output
        assert "Resuming after round" in run.output
        assert "Round 1/" not in run.output
    run_in_process(config | {"freeze-encoder": True, "out": tmp_path / "unbroken"})
    resumed, unbroken = (read_rounds(tmp_path / name) for name in ("run", "unbroken"))
    losses = [[record.validation_loss for record in rounds] for rounds in (resumed, unbroken)]
    assert_allclose(*losses, rtol=1e-4)
