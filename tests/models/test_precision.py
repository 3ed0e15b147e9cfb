"""What `auto` means on hardware that this machine may lack, so its description is made up."""

import pytest
import torch

from fedsight.errors import InputError
from fedsight.models.device import AUTO_VARIABLE, arithmetic, choose_device, unless_emulated

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))


@pytest.fixture
def hardware(monkeypatch):
    def describe(cpu_has_bf16=False, generation=(6, 1)):
        monkeypatch.delenv(AUTO_VARIABLE)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpu_has_bf16)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: generation)

    return describe


@pytest.mark.parametrize(
    ("device", "described", "expected"),
    [
        (CPU, {}, torch.float32),
        (CPU, {"cpu_has_bf16": True}, torch.bfloat16),
        (CUDA, {"cpu_has_bf16": True}, torch.float32),
        (CUDA, {"generation": (7, 5)}, torch.float16),
        (CUDA, {"generation": (8, 0)}, torch.bfloat16),
        (MPS, {"cpu_has_bf16": True}, torch.float32),
    ],
)
def test_auto_is_16_bits_only_in_hardware(hardware, device, described, expected):
    hardware(**described)
    assert arithmetic("auto", device) == expected
    assert arithmetic("bf16", device) == torch.bfloat16


def test_fp16_is_refused_where_the_loss_cannot_be_scaled():
    with pytest.raises(InputError, match="which MPS lacks"):
        arithmetic("fp16", MPS)


def test_this_machine_can_be_asked(monkeypatch):
    monkeypatch.delenv(AUTO_VARIABLE)
    assert arithmetic("auto", CPU) in (torch.float32, torch.bfloat16)


def test_a_machine_may_say_what_auto_means(monkeypatch):
    monkeypatch.setenv(AUTO_VARIABLE, "bf16")
    assert (arithmetic("auto", CPU), arithmetic("fp32", CPU)) == (torch.bfloat16, torch.float32)
    monkeypatch.setenv(AUTO_VARIABLE, "half")
    with pytest.raises(InputError, match='FEDSIGHT_AUTO_PRECISION cannot be "half"'):
        arithmetic("auto", CPU)


def test_a_stored_precision_is_not_emulated(hardware):
    hardware(cpu_has_bf16=True, generation=(7, 0))
    stored = ("auto", "fp32", "bf16", "fp16")
    assert [unless_emulated(name, CPU) for name in stored] == ["auto", "fp32", "bf16", "fp32"]
    assert [unless_emulated(name, CUDA) for name in stored] == ["fp32", "fp32", "fp32", "fp16"]


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, True, CUDA), (False, True, MPS), (False, False, CPU)]
)
def test_auto_takes_the_best_device_and_a_missing_one_is_refused(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert (choose_device("auto"), choose_device("cpu")) == (chosen, CPU)
    if not cuda:
        with pytest.raises(InputError, match="finds no CUDA device"):
            choose_device("cuda")
