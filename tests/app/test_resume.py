"""`--resume`, with the real apps and other node ids after each break."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from fedsight.artifacts.writing import RunWriter
from fedsight.bases import BASES
from fedsight.errors import InputError, RunError
from tests.support.images import write_sites
from tests.support.in_process import run_in_process

STORED = ("model.safetensors", "model.json", "rounds.jsonl", "result.json", "evaluation.json")


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_sites(root, {"lyon": 6, "oslo": 3, "pune": 1})
    return root


@pytest.fixture
def config(few, tmp_path, tiny_model):
    data = {"data": few, "holdout": "pune", "image-size": 40, "device": "cpu"}
    recipe = {"model": tiny_model, "rounds": 3, "head-rounds": 1, "freeze-batchnorm": False}
    return data | recipe | {"batch-size": 8, "out": tmp_path / "run"}


def stored(folder):
    return {name: (folder / name).read_bytes() for name in STORED}


def fail(config, owner, name, call, error=Killed, expected=Killed):
    """Run until a function is called for the given time."""
    function, calls = getattr(owner, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise error
        return function(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, failing)
        with pytest.raises(expected) as raised:
            run_in_process(config, shuffle=call)
    return raised.value


def assert_resumes_as_if_unbroken(config, **changes):
    _, grid = run_in_process(config | {"resume": True, **changes}, shuffle=99)
    unbroken = config["out"].with_name("unbroken")
    run_in_process(config | {"out": unbroken, "resume": False})
    assert stored(config["out"]) == stored(unbroken)
    assert not (config["out"] / "unfinished-run").exists()
    return grid.exchanges.count("train")


@pytest.mark.parametrize("base", BASES)
def test_every_base_ends_bit_for_bit_as_the_unbroken_run(config, base):
    config |= {"base": base, "average-rounds": 2}
    fail(config, RunWriter, "record_checkpoint", call=3)
    assert assert_resumes_as_if_unbroken(config) == 1


def test_fine_tuning_in_bf16_resumes_bit_for_bit_too(config):
    config |= {"precision": "bf16"}
    fail(config, RunWriter, "record_checkpoint", call=3)
    assert assert_resumes_as_if_unbroken(config) == 1
    per_site = json.loads((config["out"] / "result.json").read_text())["per_site"]
    assert {site["precision"] for site in per_site.values()} == {"bf16"}


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (RunWriter, "record_checkpoint", 1),
        (RunWriter, "record_round", 2),
        (RunWriter, "record_model", 1),
        (Path, "rename", 1),
        (Path, "rename", 4),
    ],
)
def test_a_break_at_any_step_keeps_an_earlier_best_round(config, owner, name, call):
    # This overshoots, so that the last round is not the best.
    config |= {"method": "plain", "freeze-encoder": True, "learning-rate": 30, "weight-decay": 0.2}
    fail(config | {"resume": True}, owner, name, call)
    assert_resumes_as_if_unbroken(config)
    assert json.loads((config["out"] / "result.json").read_text())["kept_round"] < 3


def test_a_full_disk_leaves_the_last_checkpoint_whole(config):
    config |= {"freeze-encoder": True}
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert "No space left" in str(fail(config, os, "fsync", 3, full, expected=RunError))
    assert assert_resumes_as_if_unbroken(config) == 1


def test_only_the_same_run_is_resumed_and_a_refusal_loses_nothing(config, few, tmp_path):
    config |= {"freeze-encoder": True}
    fail(config, RunWriter, "record_checkpoint", call=3)
    draft = {path: path.read_bytes() for path in (config["out"] / "unfinished-run").iterdir()}
    moved = shutil.copytree(few, tmp_path / "moved")
    changed = shutil.copytree(few, tmp_path / "changed")
    shutil.copy(changed / "oslo/ring/000.png", changed / "lyon/ring/000.png")
    for changes, message in (
        ({}, "holds an unfinished run. Go on with"),
        ({"resume": True, "rounds": 4}, "unfinished run with --rounds 3"),
        ({"resume": True, "freeze-encoder": False}, "unfinished run with --freeze-encoder"),
        ({"resume": True, "data": changed}, "unfinished run with other images"),
        ({"resume": True, "out": ""}, "Give its folder as --out"),
    ):
        with pytest.raises(InputError, match=message):
            run_in_process(config | changes)
    assert {path: path.read_bytes() for path in draft} == draft
    assert assert_resumes_as_if_unbroken(config, data=moved, overwrite=True) == 1


def test_a_finished_run_is_left_as_it_is(config, few, tmp_path):
    data = shutil.copytree(few, tmp_path / "data")
    config |= {"freeze-encoder": True, "resume": True, "data": data}
    first, _ = run_in_process(config)
    again, grid = run_in_process(config)
    assert (again, grid.exchanges) == (first, [])
    with pytest.raises(InputError, match="holds a finished run with --seed 0"):
        run_in_process(config | {"seed": 1})
    (data / "lyon/ring/000.png").unlink()
    with pytest.raises(InputError, match="holds a finished run with other images"):
        run_in_process(config)


def test_fedq_begins_again_after_a_break_while_its_files_moved(few, tiny_model, tmp_path):
    config = {"method": "fedq", "data": few, "encoders": tiny_model, "out": tmp_path / "run"}
    fail(config | {"image-size": 32}, Path, "rename", 3)
    assert run_in_process(config | {"image-size": 32, "resume": True})[0].method == "fedq"


def test_a_damaged_checkpoint_is_named_and_overwrite_starts_anew(config):
    config |= {"freeze-encoder": True}
    fail(config, RunWriter, "record_checkpoint", call=2)
    checkpoint = config["out"] / "unfinished-run/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        run_in_process(config | {"resume": True})
    assert run_in_process(config | {"overwrite": True})[1].exchanges.count("train") == 3
