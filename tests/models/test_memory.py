import sys
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fedsight
from fedsight.cli import main
from fedsight.core.cache import Cache
from fedsight.core.errors import InputError, RunError
from fedsight.models.device import BatchLimit
from fedsight.models.memory import is_out_of_memory, memory_guard
from tests.support.full_gpu import room_for
from tests.support.in_process import run_in_process

MORE_THAN_ANY_MACHINE = 2**58


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_failed_allocation_names_the_settings_to_lower(allocate):
    with pytest.raises(RunError, match="lower --batch-size"), memory_guard():
        allocate(MORE_THAN_ANY_MACHINE)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_each_device_has_its_own_words(error):
    wrapped = InputError("Cannot use the model.")
    wrapped.__cause__ = error
    assert is_out_of_memory(error)
    assert is_out_of_memory(wrapped)


def test_other_errors_pass_unchanged():
    with pytest.raises(RuntimeError, match="size of tensor"), memory_guard():
        torch.ones(2) + torch.ones(3)


def test_a_sites_own_report_keeps_its_words():
    with pytest.raises(RunError, match="lyon"), memory_guard():
        raise RunError('Site "lyon" failed: out of memory.')


def test_no_command_ends_in_a_traceback_for_want_of_memory(monkeypatch, capsys):
    monkeypatch.setattr(Cache, "usage", lambda cache: torch.empty(MORE_THAN_ANY_MACHINE))
    assert main(["cache"]) == 1
    assert "Memory ran out" in capsys.readouterr().err


def test_no_setting_of_a_model_is_blamed_before_one_is_loaded(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(RunError, match="before any model was loaded"), memory_guard():
        bytearray(MORE_THAN_ANY_MACHINE)


def test_a_batch_is_halved_until_it_fits_and_a_failed_try_is_freed_first():
    limit, sizes, tensors = BatchLimit(), [], []

    def network(batch):
        assert not any(tensor() is not None for tensor in tensors)
        sizes.append(len(batch))
        if len(batch) > 4:
            activations = batch.clone()
            tensors.append(weakref.ref(activations))
            raise torch.OutOfMemoryError
        return -batch

    for _ in range(2):
        assert torch.equal(limit.map(network, torch.arange(9)), -torch.arange(9))
    assert sizes == [9, 5, 3, 3, 3, 3, 3, 3]


def test_a_cpu_keeps_its_batches_and_so_its_bits():
    sizes = []
    with pytest.raises(RuntimeError, match="can't allocate"):
        BatchLimit().fit(lambda size: sizes.append(size) or torch.empty(MORE_THAN_ANY_MACHINE), 8)
    assert sizes == [8]


@pytest.mark.parametrize("recipe", [{"tune": "head"}, {"tune": "full", "local-steps": 2}])
def test_a_full_gpu_gives_the_same_model(recipe, shapes, tiny_model, tmp_path, monkeypatch):
    config = {"data": shapes, "holdout": "pune", "model": tiny_model, "image-size": 32}
    config |= {"rounds": 1, "secure-aggregation": False} | recipe

    def confidences(name):
        monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path / f"{name}-cache"))
        run_in_process(config | {"out": tmp_path / name})
        return fedsight.load(tmp_path / name).confidences(sorted(shapes.glob("pune/*/*")))

    expected = confidences("roomy")
    with room_for(3) as refused:
        assert_allclose(confidences("full"), expected, atol=1e-3)
    assert refused
