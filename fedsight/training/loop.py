"""A site's round of SGD."""

import math
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsight.bases import BASES
from fedsight.config import TrainingSettings
from fedsight.training.descent import Descent
from fedsight.training.examples import Examples
from fedsight.training.rules.plain import LocalRound, LocalRule, batchnorm_layers
from fedsight.training.scoring import device_of


@dataclass(frozen=True)
class Effort:
    """The steps that a round took and did not skip, and its mean loss along the way."""

    steps: int
    loss: float


def train(
    network: nn.Module,
    examples: Examples,
    recipe: TrainingSettings,
    seed: int,
    server_round: int = 1,
    correction: Mapping[str, Tensor] | None = None,
) -> Effort:
    """Train in place, by the base's rule. `correction` is what the server sent for that rule."""
    device = device_of(network)
    descent = Descent(network, recipe, server_round)
    network.train()
    if recipe.freeze_batchnorm:
        for layer in batchnorm_layers(network):
            layer.eval()
    weights = _class_weights(examples.labels, network).to(device) if recipe.class_weighted else None
    rule: LocalRule = pkgutil.resolve_name(BASES[recipe.base].rule)(
        LocalRound(network, nn.CrossEntropyLoss(weights), recipe, correction or {}, descent)
    )
    # The global generator, because dropout draws from it as well as shuffling and augmentation.
    torch.manual_seed(seed)

    epochs, losses, sizes = 0, [], []
    with _allowing_single_values(network):
        while epochs < recipe.local_epochs or descent.is_finding_its_scale:
            for inputs, labels in examples.batches(recipe.batch_size, device, shuffle=True):
                losses.append(rule.backward(rule.prepare(inputs), labels))
                sizes.append(len(labels))
                descent.step()
            epochs += 1
    return Effort(
        descent.steps, _mean_loss(torch.stack(losses).cpu(), torch.tensor(sizes), descent)
    )


@contextmanager
def _allowing_single_values(network: nn.Module) -> Iterator[None]:
    """Have a live BatchNorm layer use its running statistics where a batch has no variance.

    That is so for one image, in the layers where it has shrunk to one value for each channel.
    """
    paused: list[nn.Module] = []

    def pause(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            paused.append(layer.eval())

    def resume(*_: object) -> None:
        while paused:
            paused.pop().train()

    with ExitStack() as hooks:
        for layer in batchnorm_layers(network):
            if layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(pause))
                hooks.enter_context(layer.register_forward_hook(resume, always_call=True))
        yield


def _mean_loss(losses: Tensor, sizes: Tensor, descent: Descent) -> float:
    """Return NaN, which tells the server of divergence, unless fp16 skipped only a few batches."""
    sound = losses.isfinite()
    if not descent.steps or (~sound).sum() > (len(losses) // 2 if descent.may_skip else 0):
        return math.nan
    return float((losses * sizes)[sound].sum() / sizes[sound].sum())


def _class_weights(labels: Tensor, network: nn.Module) -> Tensor:
    num_classes = len(network.get_parameter("head.bias"))
    return 1 / labels.bincount(minlength=num_classes).clamp(min=1)
