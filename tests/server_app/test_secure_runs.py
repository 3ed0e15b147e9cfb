"""Runs under secure aggregation, against the same runs without it."""

import re
import shutil

import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from fedsight.algorithms import fixed_point
from fedsight.config import Settings
from fedsight.core.errors import DivergenceError, InputError
from fedsight.runs.resuming import parse_simulated
from tests.support.images import RESNET, write_classes
from tests.support.in_process import run_in_process

CLOSED_FORM = {"model": RESNET, "image-size": 32}


def both(config, shapes, folder):
    config = config | {"data": shapes}
    plain, _ = run_in_process(config | {"out": folder / "open", "secure-aggregation": False})
    secure, grid = run_in_process(config | {"out": folder / "secure"})
    assert (plain.secure_aggregation, secure.secure_aggregation) == (False, True)
    sent = {name for reply in grid.replies for name in reply.content.array_records}
    assert "masked" in sent
    assert not sent & {"sums", "arrays"}
    return plain, secure


def assert_same(folder, name, tolerance):
    expected, found = (load_file(folder / run / name) for run in ("open", "secure"))
    # This one is rounded so coarsely that the least difference may move a value by a whole step.
    apart = expected.pop("typical.direction") - found["typical.direction"]
    assert apart @ apart < 0.03
    for key, array in expected.items():
        assert found[key].dtype == array.dtype
        assert_allclose(
            found[key], array, atol=tolerance * (1 + abs(1.0 * array).max()), err_msg=key
        )


@pytest.mark.parametrize("method", ["ga", "plain"])
def test_the_closed_form_is_that_of_the_open_sums(shapes, tmp_path, method):
    config = CLOSED_FORM | {"method": method, "base": "discriminant", "rounds": 1}
    plain, secure = both(config, shapes, tmp_path)
    assert_same(tmp_path, "model.safetensors", 1e-5)
    assert secure.per_site["pune"].own_accuracy == plain.per_site["pune"].own_accuracy is not None
    assert secure.forecast == plain.forecast is not None


def test_fine_tuning_under_ga_gives_the_open_runs_weights_and_model(shapes, tiny_model, tmp_path):
    # A steep first head would magnify each rounding, as it does that of another CPU.
    recipe = {
        "model": tiny_model,
        "tune": "full",
        "base": "fedavg",
        "rounds": 3,
        "step-damping": False,
        "head-rounds": 0,
    }
    plain, secure = both(recipe | {"image-size": 32, "average-rounds": 2}, shapes, tmp_path)
    assert secure.weights["lyon"] == pytest.approx(plain.weights["lyon"], abs=0.005)
    assert abs(secure.weights["lyon"][-1] - 1 / 3) > 0.005
    assert_same(tmp_path, "model.safetensors", 1e-3)


def test_the_first_head_and_batchnorms_statistics_are_the_open_runs(shapes, tiny_model, tmp_path):
    recipe = {
        "model": tiny_model,
        "tune": "full",
        "base": "fedavg",
        "rounds": 1,
        "freeze-batchnorm": False,
        "method": "plain",
    }
    plain, secure = both(recipe | {"image-size": 32}, shapes, tmp_path)
    assert secure.forecast == plain.forecast is not None
    # Training magnifies the rounding of the first head, by how much depends on the CPU.
    assert_same(tmp_path, "model.safetensors", 1e-4)


def test_a_masked_closed_form_is_not_called_ga_and_refuses_its_settings(shapes, tmp_path):
    config = CLOSED_FORM | {"data": shapes, "out": tmp_path / "run"}
    run_in_process(config)
    for name in ("report.html", "model-card.txt"):
        text = (tmp_path / "run" / name).read_text()
        assert "equal weights" in text.lower()
        assert not re.search(r"Generalization Adjustment|\bGA\b", text)
    with pytest.raises(InputError, match=r"--step-size has no effect.*--no-secure-aggregation"):
        run_in_process(config | {"step-size": 0.1, "overwrite": True})


@pytest.mark.parametrize(
    ("flags", "masked", "least", "words"),
    [
        ({}, True, 5, "only the totals"),
        ({"base": "scaffold"}, False, 5, "under --base scaffold, so the server sees each site's"),
        ({"method": "fedq"}, False, 5, "each site's own summary"),
        ({"quorum": 1}, False, 5, "under --quorum 1"),
        ({"sites": 4}, False, 1, "Masks are off"),
        ({"data": "lyon"}, False, 1, "Masks are off"),
    ],
)
def test_the_defaults_protect_real_sites(shapes, flags, masked, least, words):
    settings = parse_simulated(flags | {"data": shapes / flags.get("data", "")})
    assert (settings.secure_aggregation, settings.min_class_images) == (masked, least)
    assert words in settings.what_the_server_sees(training_sites=3)


def test_a_small_class_is_withheld_name_and_all(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    write_classes(data / "lyon", 4, ["Okonkwo"])
    for path in sorted(data.glob("pune/ring/*"))[4:]:
        path.unlink()
    result, _ = run_in_process(CLOSED_FORM | {"data": data, "out": tmp_path / "run"})
    pune = result.per_site["pune"]
    assert (result.classes, pune.train_images + pune.validation_images + pune.test_images) == (
        ["disc", "ring", "stripes"],
        20,
    )
    told = capsys.readouterr().out
    assert re.search(r'Site "pune" withholds .*: ring\.', told)
    assert "Okonkwo" in told
    assert not any(b"Okonkwo" in path.read_bytes() for path in (tmp_path / "run").iterdir())


def test_an_update_that_overflows_has_diverged(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(fixed_point, "_LARGEST_STEP", 1e-3)
    config = CLOSED_FORM | {"base": "fedavg", "secure-aggregation": True}
    with pytest.raises(DivergenceError, match="Lower --learning-rate"):
        run_in_process(config | {"data": shapes, "out": tmp_path})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            ({"base": base}, f"--base {base} works on")
            for base in ("scaffold", "fednova", "fedcsa")
        ),
        ({"method": "fedq"}, "--method fedq works on"),
        ({"base": "discriminant", "rounds": 5}, "has one round"),
    ],
)
def test_what_needs_a_single_update_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        Settings.parse({"data": "images", "secure-aggregation": True} | flags)
    assert Settings.parse({"data": "images", "secure-aggregation": True}).rounds == 1
