"""Runs under secure aggregation, against the same runs without it."""

import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from fedsight import fixed_point
from fedsight.config import Settings
from fedsight.errors import InputError
from tests.support.images import RESNET
from tests.support.in_process import run_in_process

CLOSED_FORM = {"model": RESNET, "image-size": 32}


def both(config, shapes, folder):
    config = config | {"data": shapes}
    plain, _ = run_in_process(config | {"out": folder / "open"})
    secure, grid = run_in_process(config | {"out": folder / "secure", "secure-aggregation": True})
    sent = {name for reply in grid.replies for name in reply.content.array_records}
    assert "masked" in sent
    assert not sent & {"sums", "arrays"}
    return plain, secure


def assert_same(folder, name, tolerance):
    expected, found = (load_file(folder / run / name) for run in ("open", "secure"))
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
    assert_same(tmp_path, "statistics.safetensors", 1e-6)
    assert secure.per_site["pune"].own_accuracy == plain.per_site["pune"].own_accuracy is not None
    assert plain.forecast
    assert not secure.forecast


def test_fine_tuning_under_ga_gives_the_open_runs_weights_and_model(shapes, tiny_model, tmp_path):
    # A steep first head would magnify each rounding, as it does that of another CPU.
    recipe = {
        "model": tiny_model,
        "tune": "full",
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
        "rounds": 1,
        "freeze-batchnorm": False,
        "method": "plain",
    }
    both(recipe | {"image-size": 32}, shapes, tmp_path)
    # Training magnifies the rounding of the first head, by how much depends on the CPU.
    assert_same(tmp_path, "model.safetensors", 1e-4)
    assert_same(tmp_path, "statistics.safetensors", 1e-4)


def test_an_overflow_is_an_error(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(fixed_point, "_LARGEST_STEP", 1e-3)
    config = CLOSED_FORM | {"base": "fedavg", "secure-aggregation": True}
    with pytest.raises(InputError, match=r'"head.\w+" overflow the range'):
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
