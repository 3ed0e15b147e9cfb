"""`make gpu-check`: its verdict, its pack, and that no case can hide another."""

import json
import math
import os
import re
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import summarise
from benchmarks.gpu.worker import Job, run_in_turn

ROOT = Path(__file__).parents[2]
# What CONTRIBUTING.md asks the machine to have. The pack must bring the other dependencies.
ON_THE_MACHINE = {
    *("filelock", "httpx", "huggingface-hub", "jinja2", "matplotlib", "numpy", "pillow", "psutil"),
    *("safetensors", "scikit-learn", "scipy", "torch", "torchvision", "transformers"),
}


def sound(job):
    return {"pid": os.getpid()}


def failing(job):
    print("the last words")
    raise ValueError("wrong")


def crashing(job):
    os._exit(1)


def hanging(job):
    threading.Event().wait()


def outcomes_of(*cases, patience=600, deadline=math.inf):
    jobs = [Job(case, str(n), "cpu", True, ROOT, module=__name__) for n, case in enumerate(cases)]
    return list(run_in_turn(jobs, patience, deadline).values())


def test_after_a_failure_or_a_crash_a_new_process_goes_on():
    first, failure, second, crash, third = outcomes_of(
        "sound", "failing", "sound", "crashing", "sound"
    )
    assert len({outcome["pid"] for outcome in (first, second, third)}) == 3
    assert (failure["error"], failure["output"][0]) == ("ValueError: wrong", "the last words")
    assert not failure["passed"]
    assert not crash["passed"]


def test_a_case_that_hangs_or_never_begins_has_failed():
    hung = outcomes_of("hanging", "hanging", patience=0)
    (late,) = outcomes_of("sound", deadline=time.monotonic())
    assert [outcome["error"] for outcome in hung] == ["It did not end in time."] * 2
    assert not late["passed"]


@pytest.mark.parametrize(
    ("device", "is_whole", "passed", "expected"),
    [
        ("cuda", True, True, True),
        ("cuda", True, False, False),
        ("cuda", False, True, False),
        ("cpu", True, True, False),
    ],
)
def test_only_the_whole_check_on_cuda_can_pass_for_cuda(device, is_whole, passed, expected):
    report = summarise({"a": {"passed": True}, "b": {"passed": passed}}, device, is_whole)
    assert report["cuda_passed"] == (report["verdict"] == "CUDA passed.") == expected


def test_the_pack_has_every_dependency_that_the_machine_lacks_in_a_locked_version():
    def names(lines):
        return {re.match(r"[\w-]*", line)[0] for line in lines} - {""}

    packed = names((ROOT / "benchmarks/gpu/pack.txt").read_text().splitlines())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert names(project["dependencies"]) <= packed | ON_THE_MACHINE
    assert packed <= names((ROOT / "locks/flower-1.42.txt").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(("device", "status"), [("cuda", 1), ("cpu", 0)])
def test_without_a_gpu_the_check_fails_and_a_rehearsal_passes(device, status, tmp_path):
    flags = ["--device", device, "--small", "--seconds", "3000", "--out", tmp_path / "check.json"]
    command, hidden = [sys.executable, "-m", "benchmarks.gpu", *flags], {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.call(command, cwd=ROOT, env=os.environ | hidden) == status
    assert not json.loads((tmp_path / "check.json").read_text())["cuda_passed"]
