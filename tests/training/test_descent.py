"""Loss scaling under each rule, and steps that never wait for the device."""

import itertools
import math
import pkgutil
import warnings
from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from fedsight.config import Augmentation
from fedsight.config.registry import BASES
from fedsight.datasets.catalogue import ImageSet
from fedsight.training import loop
from fedsight.training.examples import Examples
from fedsight.training.loop import LocalRound, train
from tests.training import tiny

# The first base that has each rule.
RULES = list({base.rule: name for name, base in reversed(BASES.items())}.values())
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def prepared(base, precision, device="cpu"):
    model = tiny.network(base).to(device)
    model.encoder.precision = precision
    return model


def run(model, base, **changes):
    correction = {name: torch.full(p.shape, 0.05) for name, p in model.named_parameters()}
    recipe = tiny.recipe(base, proximal_mu=3, **changes)
    return train(model, tiny.examples(), tiny.TASK, recipe, seed=0, correction=correction)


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
    assert ratio == pytest.approx(loop.FIRST_SCALE, rel=0.05)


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
    monkeypatch.setattr(loop, "FIRST_SCALE", 2.0**30)
    model, expected = prepared("fedavg", "fp16"), prepared("fedavg", "fp32")
    effort, exact = (run(m, "fedavg", local_epochs=1) for m in (model, expected))
    assert effort.steps == 1
    assert effort.loss == pytest.approx(exact.loss, rel=0.01)
    assert_close(parameters(model), parameters(expected), rtol=0, atol=2e-4)


def test_gradients_that_overflow_at_every_scale_are_reported_as_divergence():
    model = prepared("fedavg", "fp16")
    overflow(model, lambda _: True)
    assert math.isnan(run(model, "fedavg").loss)


def test_a_batch_that_overflows_going_forward_is_not_divergence():
    def loss_when(bad_passes):
        model, passes = prepared("fedavg", "fp16"), itertools.count()
        model.encoder.register_forward_hook(
            lambda _, __, out: out * (math.inf if next(passes) in bad_passes else 1)
        )
        return run(model, "fedavg").loss

    two_sound_steps = run(prepared("fedavg", "fp16"), "fedavg", local_epochs=2)
    assert loss_when({1}) == pytest.approx(two_sound_steps.loss, rel=1e-3)
    assert math.isnan(loss_when({1, 2}))


def test_steps_are_not_counted_once_the_scale_has_fallen_to_nothing(monkeypatch):
    monkeypatch.setattr(loop, "FIRST_SCALE", 2.0**-148)
    model = prepared("fedavg", "fp16")
    overflow(model, lambda _: True)
    assert run(model, "fedavg", local_epochs=6).steps == 0


@pytest.fixture
def images(shapes):
    files = ImageSet(tuple(sorted(shapes.rglob("*.png"))[:6]), np.arange(6) % 3)
    return Examples.of_images(files, tiny.PREPROCESSING, get_args(Augmentation))


@pytest.mark.parametrize("base", RULES)
def test_no_rule_reads_a_value_between_the_files_and_the_gradients(base, images, monkeypatch):
    """Tensors on the meta device have no values, so any reading of one raises."""
    model, recipe, meta = prepared(base, "fp32", "meta"), tiny.recipe(base), torch.device("meta")
    correction = {name: torch.zeros(p.shape) for name, p in model.named_parameters()}
    local_round = LocalRound(model, cross_entropy, recipe, correction, loop.Descent(model, recipe))
    with monkeypatch.context() as patch:  # A rule may look at the model once, as its round begins.
        patch.setattr(torch.Tensor, "__bool__", lambda _: base == "rsc")
        rule = pkgutil.resolve_name(BASES[base].rule)(local_round)
    ((inputs, labels),) = images.batches(6, meta, shuffle=True)
    rule.backward(rule.prepare(inputs), labels)
    assert model.head.bias.grad.is_meta


class Readings(TorchFunctionMode):
    """Counts the calls that bring a value to the host."""

    names = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "nonzero")
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += function.__name__ in self.names
        return function(*arguments, **(options or {}))


def test_neither_the_loop_nor_loss_scaling_reads_a_value_in_a_step():
    def readings(steps):
        model = prepared("fedavg", "fp16")
        with Readings() as seen:
            run(model, "fedavg", local_epochs=steps, class_weighted=True)
        return seen.count

    assert readings(3) == readings(1) > 0


@needs_cuda
@pytest.mark.parametrize("base", RULES)
def test_no_step_waits_for_cuda(base, images):
    def waits(steps):
        model = prepared(base, "fp16", "cuda")
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(model, images, tiny.TASK, tiny.recipe(base, local_epochs=steps), seed=0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA" in str(warning.message) for warning in caught)

    waits(1)  # CUDA's libraries set themselves up.
    assert waits(5) == waits(1) > 0
