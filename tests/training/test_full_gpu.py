"""A batch that does not fit on the GPU is taken in parts, and gives the same step."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedsight.core.errors import OutOfMemoryError
from fedsight.core.findings import UNKNOWN
from fedsight.evaluation.findings import FindingsTask
from fedsight.models import device
from fedsight.models.memory import memory_guard
from fedsight.training.examples import Examples
from fedsight.training.loop import train
from tests.support.full_gpu import room_for
from tests.training import tiny
from tests.training.test_descent import RULES, needs_cuda, prepared

# So uneven that a mean of the parts' means would be another loss.
CLASSES = torch.tensor([0, 0, 0, 0, 0, 1, 2])
FINDINGS = torch.tensor([[1, 0], [0, UNKNOWN], [0, 1], [UNKNOWN, 0], [0, 0], [1, 1], [0, UNKNOWN]])


def trained(base, labels=CLASSES, precision="fp32"):
    model, task = prepared(base, precision), tiny.TASK
    if labels.ndim == 2:
        model.head, task = nn.Linear(6, 4), FindingsTask(("a", "b"))
    examples = Examples.of_features(tiny.batch(7)[0].numpy(), labels.numpy())
    recipe = tiny.recipe(base, freeze_batchnorm=True, class_weighted=True)
    correction = {name: torch.full(p.shape, 0.05) for name, p in model.named_parameters()}
    outcome = train(model, examples, task, recipe, seed=0, correction=correction)
    return model.state_dict(), outcome.steps, torch.tensor(outcome.loss)


@pytest.mark.parametrize("going", ["forward", "backward"])
@pytest.mark.parametrize("base", [base for base in RULES if base != "rsc"])
def test_every_rule_takes_the_same_steps(base, going):
    expected = trained(base)
    with room_for(2, going) as refused:
        assert_close(trained(base), expected)
    assert refused == [7, 4]


def test_so_it_does_with_unknown_findings():
    expected = trained("fedavg", FINDINGS)
    with room_for(1):
        assert_close(trained("fedavg", FINDINGS), expected)


def test_so_it_does_with_a_scaled_loss():
    expected = trained("fedavg", precision="fp16")
    with room_for(2, "backward"):
        assert_close(trained("fedavg", precision="fp16"), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("base", "frozen", "room", "tried"),
    [("rsc", True, 4, [7]), ("fedavg", False, 4, [7]), ("fedavg", True, 0, [7, 4, 2, 1])],
    ids=["rsc ranks the batch", "BatchNorm averages it", "one image is too much"],
)
def test_otherwise_the_user_is_told_what_to_lower(base, frozen, room, tried):
    model, recipe = tiny.network(base), tiny.recipe(base, freeze_batchnorm=frozen)
    with (
        room_for(room, "backward") as refused,
        pytest.raises(OutOfMemoryError, match="lower --batch-size"),
        memory_guard(),
    ):
        train(model, tiny.examples(7), tiny.TASK, recipe, seed=0)
    assert refused == tried


@needs_cuda
def test_cuda_recovers_when_its_own_allocator_refuses(caplog):
    def trained_within(share):
        torch.manual_seed(0)
        # Each image's map takes 64 MB, several times over.
        layers = nn.Upsample(1024), nn.Conv2d(3, 16, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
        encoder = nn.Sequential(*layers, nn.Flatten())
        model = nn.Sequential(OrderedDict(encoder=encoder, head=nn.Linear(16, 3))).cuda()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(share)
        try:
            train(model, tiny.examples(16), tiny.TASK, tiny.recipe("fedavg"), seed=0)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return model.state_dict()

    device._warn_once.cache_clear()
    expected = trained_within(1.0)
    needed = torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]
    assert_close(trained_within(needed / 2), expected, rtol=0, atol=1e-4)
    assert "the GPU is full" in caplog.text
