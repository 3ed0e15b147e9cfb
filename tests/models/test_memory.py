import sys

import numpy as np
import pytest
import torch

from fedsight.cli import main
from fedsight.core.cache import Cache
from fedsight.core.errors import InputError, RunError
from fedsight.models.memory import is_out_of_memory, memory_guard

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
