"""Loss scaling under each rule, and steps that never wait for the device."""

import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fedsight.bases import BASES
from fedsight.training import descent
from fedsight.training.loop import train
from tests.training import tiny

RULES = ["fedavg", "fedprox", "scaffold", "fedsam", "harmofl", "rsc", "amplitude-mix"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def prepared(base, precision, device="cpu"):
    model = tiny.network(base).to(device)
    model.encoder.precision = precision
    return model


def run(model, base, **changes):
    correction = {name: torch.full(p.shape, 0.05) for name, p in model.named_parameters()}
    recipe = tiny.recipe(base, proximal_mu=3, **changes)
    return train(model, tiny.examples(), recipe, seed=0, correction=correction)


def parameters(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def overflow(model, when):
    """Make the gradient infinite in some backward passes, counted from 0."""
    passes = iter(range(1000))
    model.head.bias.register_hook(lambda grad: grad + (math.inf if when(next(passes)) else 0))


def test_every_rule_is_covered_here():
    assert {BASES[base].rule for base in RULES} == {base.rule for base in BASES.values()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
@pytest.mark.parametrize("base", RULES)
def test_16_bits_take_the_steps_of_32(base, precision, tolerance, device):
    exact, reduced = prepared(base, "fp32"), prepared(base, precision, device)
    start = parameters(exact)
    run(exact, base)
    assert run(reduced, base).steps == 3
    error = (parameters(reduced) - parameters(exact)).norm()
    assert 0 < error < tolerance * (parameters(exact) - start).norm()


def test_fp16_scales_the_loss_and_bf16_does_not():
    def first_gradient(precision):
        model, seen = prepared("fedavg", precision), []
        model.head.bias.register_hook(lambda grad: seen.append(grad.norm().item()))
        run(model, "fedavg")
        return seen[0]

    ratio = first_gradient("fp16") / first_gradient("bf16")
    assert ratio == pytest.approx(descent.FIRST_SCALE, rel=0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("base", "bad_pass"),
    [
        *((base, index) for base in ("fedavg", "fedprox", "scaffold") for index in (0, 1)),
        *((base, index) for base in ("fedsam", "harmofl") for index in (0, 1, 2)),
    ],
)
def test_a_step_that_overflows_leaves_no_trace_and_is_not_counted(base, bad_pass, device):
    model, expected = prepared(base, "fp16", device), prepared(base, "fp16", device)
    overflow(model, lambda index: index == bad_pass)
    assert run(model, base).steps == run(expected, base, local_epochs=2).steps == 2
    assert_close(parameters(model), parameters(expected), rtol=0, atol=2e-4)


def test_a_small_site_goes_on_until_a_step_fits_the_scale(monkeypatch):
    monkeypatch.setattr(descent, "FIRST_SCALE", 2.0**30)
    model, expected = prepared("fedavg", "fp16"), prepared("fedavg", "fp32")
    effort, exact = (run(m, "fedavg", local_epochs=1) for m in (model, expected))
    assert effort.steps == 1
    assert effort.loss == pytest.approx(exact.loss, rel=0.01)
    assert_close(parameters(model), parameters(expected), rtol=0, atol=2e-4)


def test_gradients_that_overflow_at_every_scale_are_reported_as_divergence():
    model = prepared("fedavg", "fp16")
    overflow(model, lambda _: True)
    assert math.isnan(run(model, "fedavg").loss)


class Readings(TorchDispatchMode):
    """Counts the operations whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.calls[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **(options or {}))

    @property
    def count(self):
        waiting = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount")
        return sum(self.calls[name] for name in waiting)


@pytest.mark.parametrize("base", RULES)
def test_no_step_reads_a_value_back(base):
    def readings(steps):
        model = prepared(base, "fp16")
        with Readings() as seen:
            run(model, base, local_epochs=steps, class_weighted=True)
        return seen.count

    coins = 2 if base == "rsc" else 0  # It tosses one in each step, on the CPU.
    assert readings(3) - coins == readings(1) > 0


@needs_cuda
@pytest.mark.parametrize("base", RULES)
def test_no_step_waits_for_cuda(base, recwarn):
    def waits(steps):
        model = prepared(base, "fp16", "cuda")
        recwarn.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run(model, base, local_epochs=steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA" in str(warning.message) for warning in recwarn)

    waits(1)  # CUDA's libraries set themselves up.
    assert waits(5) == waits(1) > 0
