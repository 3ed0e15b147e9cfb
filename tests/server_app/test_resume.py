"""`--resume`, with the real apps and other node ids after each break."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from fedsight.config.registry import BASES
from fedsight.core.errors import InputError, RunError
from fedsight.runs import migrations, resuming
from fedsight.runs.reading import find_private
from fedsight.runs.resuming import parse_resumed, parse_run_config, parse_simulated
from fedsight.runs.writing import RunWriter
from tests.support.images import write_classes, write_sites
from tests.support.in_process import run_in_process

FROZEN = {"tune": "head", "base": "fedavg", "head-rounds": "", "freeze-batchnorm": ""}
TINY = {"min-class-images": 1}
STORED = (
    *("model.safetensors", "model.json", "rounds.jsonl", "result.json", "evaluation.json"),
    "own-heads.safetensors",
)


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_sites(root, {"lyon": 6, "oslo": 3, "pune": 1})
    return root


@pytest.fixture
def config(few, tmp_path, tiny_model):
    data = {"data": few, "holdout": "pune", "image-size": 40, "device": "cpu"} | TINY
    recipe = {"model": tiny_model, "tune": "full", "base": "fedavg", "rounds": 3}
    recipe |= {"head-rounds": 1, "freeze-batchnorm": False}
    return data | recipe | {"batch-size": 8, "out": tmp_path / "run"}


def stored(folder):
    return {name: (find_private(folder, name) or folder / name).read_bytes() for name in STORED}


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
    assert not list(config["out"].parent.glob("*/unfinished-run"))
    return grid.exchanges.count("train")


@pytest.mark.parametrize("base", BASES)
def test_every_base_ends_bit_for_bit_as_the_unbroken_run(config, base):
    config |= {"base": base, "local-steps" if BASES[base].refits_head else "average-rounds": 2}
    if BASES[base].closed_form:
        config |= FROZEN | {"base": base, "batch-size": "", "secure-aggregation": False}
    fail(config, RunWriter, "record_checkpoint", call=3)
    assert assert_resumes_as_if_unbroken(config) == 1


@pytest.mark.parametrize(
    "recipe",
    [FROZEN | {"base": "", "rounds": "", "batch-size": ""}, {"head-rounds": ""}],
    ids=["closed form", "tuning"],
)
def test_masked_sums_are_added_once_and_the_forecast_outlasts_a_break(config, recipe):
    config |= recipe
    fail(config, RunWriter, "finish", call=1)
    result, grid = run_in_process(config | {"resume": True})
    assert result.secure_aggregation
    assert list(result.forecast.by_site) == ["lyon", "oslo"]
    # Only the tuned model's means are asked for again.
    assert grid.exchanges.count("query.sums") == (config["tune"] == "full")
    assert_resumes_as_if_unbroken(config)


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
        (RunWriter, "finish", 1),
        (Path, "rename", 1),
        (Path, "rename", 4),
        (Path, "rename", 7),
    ],
)
def test_a_break_at_any_step_keeps_an_earlier_best_round(config, owner, name, call):
    # This overshoots, so that the last round is not the best.
    config |= FROZEN | {"method": "plain", "learning-rate": 30, "weight-decay": 0.2}
    config["secure-aggregation"] = False  # Under masks, such steps count as divergence.
    fail(config | {"resume": True}, owner, name, call)
    assert_resumes_as_if_unbroken(config)
    assert json.loads((config["out"] / "result.json").read_text())["kept_round"] < 3


def test_a_full_disk_leaves_the_last_checkpoint_whole(config):
    config |= FROZEN
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    # The settings are written first, in each folder, and then a checkpoint in each round.
    assert "No space left" in str(fail(config, os, "fsync", 5, full, expected=RunError))
    assert assert_resumes_as_if_unbroken(config) == 1


def test_only_the_same_run_is_resumed_and_a_refusal_loses_nothing(config, few, tmp_path):
    config |= FROZEN
    fail(config, RunWriter, "record_checkpoint", call=3)
    draft = {path: path.read_bytes() for path in tmp_path.glob("*/unfinished-run/*")}
    moved = shutil.copytree(few, tmp_path / "moved")
    changed = shutil.copytree(few, tmp_path / "changed")
    shutil.copy(changed / "oslo/ring/000.png", changed / "lyon/ring/000.png")
    for changes, message in (
        ({}, "holds an unfinished run. Go on with"),
        ({"resume": True, "rounds": 4}, "unfinished run with --rounds 3"),
        ({"resume": True, "tune": "full"}, "unfinished run with --tune head"),
        ({"resume": True, "data": changed}, "unfinished run with other images"),
        ({"resume": True, "out": ""}, "Give its folder as --out"),
    ):
        with pytest.raises(InputError, match=message):
            run_in_process(config | changes)
    assert {path: path.read_bytes() for path in draft} == draft
    assert assert_resumes_as_if_unbroken(config, data=moved, overwrite=True) == 1


def test_a_finished_run_is_left_as_it_is(config, few, tmp_path):
    data = shutil.copytree(few, tmp_path / "data")
    config |= FROZEN | {"resume": True, "data": data}
    first, _ = run_in_process(config)
    again, grid = run_in_process(config)
    assert (again, grid.exchanges) == (first, [])
    with pytest.raises(InputError, match="holds a finished run with --seed 0"):
        run_in_process(config | {"seed": 1})
    (data / "lyon/ring/000.png").unlink()
    with pytest.raises(InputError, match="holds a finished run with other images"):
        run_in_process(config)


def test_fedq_begins_again_after_a_break_while_its_files_moved(few, tiny_model, tmp_path):
    config = {"method": "fedq", "data": few, "encoders": tiny_model, "out": tmp_path / "run"} | TINY
    fail(config | {"image-size": 32}, Path, "rename", 3)
    assert run_in_process(config | {"image-size": 32, "resume": True})[0].method == "fedq"


def test_a_damaged_checkpoint_is_named_and_overwrite_starts_anew(config):
    config |= FROZEN
    fail(config, RunWriter, "record_checkpoint", call=2)
    checkpoint = config["out"].with_suffix(".private") / "unfinished-run/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        run_in_process(config | {"resume": True})
    assert run_in_process(config | {"overwrite": True})[1].exchanges.count("train") == 3


@pytest.mark.parametrize("part", ["arrays", "figures"])
def test_a_checkpoint_that_still_parses_is_known_by_its_checksum(config, part):
    config |= FROZEN
    fail(config, RunWriter, "record_checkpoint", call=2)
    checkpoint = config["out"].with_suffix(".private") / "unfinished-run/checkpoint.safetensors"
    content = checkpoint.read_bytes()
    zeroed, edited = content[:-400] + bytes(400), content.replace(b'round\\":1', b'round\\":2')
    checkpoint.write_bytes(zeroed if part == "arrays" else edited)
    assert checkpoint.read_bytes() != content
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        run_in_process(config | {"resume": True})


def test_the_folder_alone_is_enough_to_resume(config):
    config |= FROZEN | {"overwrite": True}
    fail(config, RunWriter, "record_checkpoint", call=3)
    alone = {"out": config["out"], "resume": True}
    result, grid = run_in_process(alone)
    assert grid.exchanges.count("train") == 1
    assert result == run_in_process(config | {"out": config["out"].with_name("unbroken")})[0]
    again, grid = run_in_process(alone)  # The first command's --overwrite is not inherited.
    assert (again, grid.exchanges) == (result, [])
    assert parse_resumed(alone | {"overwrite": True, "data": config["data"]}).holdout is None


def test_a_run_config_that_lacks_stored_settings_is_told_which(config):
    config |= FROZEN
    fail(config, RunWriter, "record_checkpoint", call=2)
    whole = config | {"resume": True}
    assert parse_run_config(whole) == parse_simulated(whole)
    with pytest.raises(InputError, match='Add them as holdout="pune" rounds=3, or'):
        parse_run_config(whole | {"rounds": "", "holdout": ""})


def test_a_setting_that_a_stored_run_lacks_takes_its_value_from_the_table(config, monkeypatch):
    config |= FROZEN | {"momentum": 0.5, "resume": True}
    result, _ = run_in_process(config)
    path = config["out"] / "settings.json"
    document = json.loads(path.read_text())
    del document["settings"]["momentum"], config["momentum"]
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="run that does not record its --momentum"):
        run_in_process(config)

    monkeypatch.setitem(migrations.ADDED_SETTINGS, "momentum", 0.5)
    monkeypatch.setitem(migrations.ADDED_SETTINGS, "rank", 7)  # Of another method.
    assert parse_resumed(config).momentum == 0.5
    assert run_in_process(config)[0] == result
    with pytest.raises(InputError, match=r"finished run with --momentum 0\.5"):
        run_in_process(config | {"momentum": 0.9})


def test_a_term_that_only_one_side_has_is_a_difference():
    fewer = resuming.ResumeKey(terms={}, found={resuming.DATA: "a"})
    more = resuming.ResumeKey(terms={}, found={resuming.DATA: "a", resuming.MODEL: "b"})
    expected = "with other weights in --model or --weights"
    assert fewer.difference_from(more) == more.difference_from(fewer) == expected


def during_round_2(monkeypatch, action):
    record = RunWriter.record_round
    monkeypatch.setattr(
        RunWriter, "record_round", lambda w, r: (r.round == 1 and action(), record(w, r))
    )


@pytest.mark.parametrize("name", ["oslo/ring/000.png", "pune/ring/000.png", "oslo/ring/new.png"])
def test_an_image_that_changes_stops_the_run_until_it_is_put_back(config, few, tmp_path, name):
    data = shutil.copytree(few, tmp_path / "data")
    config |= FROZEN | {"data": data}
    with pytest.MonkeyPatch.context() as patch:
        during_round_2(patch, lambda: shutil.copy(few / "lyon/disc/000.png", data / name))
        with pytest.raises(InputError, match=f"changed during the run: .*{Path(name).parent}"):
            run_in_process(config)
    assert assert_resumes_as_if_unbroken(config | {"data": few}) == 2


def test_an_image_that_is_only_touched_stops_nothing(config, few, tmp_path, monkeypatch):
    data = shutil.copytree(few, tmp_path / "data")
    during_round_2(monkeypatch, (data / "oslo/ring/000.png").touch)
    _, grid = run_in_process(config | FROZEN | {"data": data})
    assert grid.exchanges.count("train") == 3


def test_fedq_stores_no_run_whose_anchors_changed(few, tiny_model, tmp_path, monkeypatch):
    anchors = write_classes(tmp_path / "public", 2)
    record = RunWriter.finish

    def replace_one(writer, *arguments):
        shutil.copy(*sorted(anchors.rglob("*.png"))[:2])
        return record(writer, *arguments)

    monkeypatch.setattr(RunWriter, "finish", replace_one)
    config = {"method": "fedq", "data": few, "encoders": tiny_model, "image-size": 32} | TINY
    with pytest.raises(InputError, match=r"changed during the run: .*public"):
        run_in_process(config | {"anchors": anchors, "out": tmp_path / "run"})
    assert not (tmp_path / "run/result.json").exists()
