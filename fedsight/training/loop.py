"""A site's round of training."""

import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.sgd import sgd

from fedsight.evaluation.task import Task
from fedsight.models.classifier import trained_parameters
from fedsight.models.cpu_kernels import folded
from fedsight.models.device import without_tf32
from fedsight.models.encoder import Encoder
from fedsight.models.memory import keep_freed_memory
from fedsight.models.spec import FEATURE_LENGTH
from fedsight.training.examples import Examples
from fedsight.training.scoring import device_of

# A site keeps no state, so the scale starts anew in each round. From PyTorch's 65,536 a small
# site would spend all its steps on coming down.
FIRST_SCALE = 1024.0
# Under a `Budget`. The head's rate is for features of `FEATURE_LENGTH`.
_HEAD_LEARNING_RATE, _LABEL_SMOOTHING, _LONGEST_GRADIENT = 0.003 / FEATURE_LENGTH, 0.1, 1.0
_WARM_UP, _COOL_DOWN, _LAST_RATE, _FIRST_STEPS = 0.075, 0.3, 0.02, 3
_COLOUR_CHANNELS = 3


@dataclass(frozen=True)
class Budget:
    """A fixed number of steps in each of some rounds, on balanced draws, in place of epochs.

    If the learning rate `is_relative`, it is a share of the typical size of the encoder's weights.
    """

    steps: int
    server_round: int
    rounds: int
    is_relative: bool

    def share_of_rate(self, step: int) -> float:
        """Warm up as the run begins, and cool down as it ends. `step` counts from 1 in a round.

        Each round begins gently too, because AdamW starts it knowing nothing of the gradients.
        """
        done = ((self.server_round - 1) * self.steps + step) / (self.rounds * self.steps)
        over_the_run = min(done / _WARM_UP, 1, (1 - done) / _COOL_DOWN + _LAST_RATE)
        return over_the_run * min(step / _FIRST_STEPS, 1)


@dataclass(frozen=True)
class LocalTraining:
    """How a site trains in one round. `rule` names the base's `LocalRule`, as module:name."""

    rule: str
    optimiser: Literal["sgd", "adamw"]
    learning_rate: float
    momentum: float
    weight_decay: float
    epochs: int
    batch_size: int
    freeze_batchnorm: bool
    class_weighted: bool
    proximal_mu: float
    budget: Budget | None = None


class _HeadSgd:
    """`torch.optim.SGD`, whose import of the compiler takes longer than training a head does."""

    def __init__(self, head: list[nn.Parameter], recipe: LocalTraining) -> None:
        self._head: list[Tensor] = list(head)
        self._momenta: list[Tensor | None] = [None] * len(head)
        self._recipe = recipe

    @torch.no_grad()
    def step(self) -> None:
        gradients = [cast(Tensor, parameter.grad) for parameter in self._head]
        sgd(
            *(self._head, gradients, self._momenta),
            fused=True,
            weight_decay=self._recipe.weight_decay,
            momentum=self._recipe.momentum,
            lr=self._recipe.learning_rate,
            dampening=0,
            nesterov=False,
            maximize=False,
        )

    def zero_grad(self) -> None:
        for parameter in self._head:
            parameter.grad = None


def _optimiser(network: nn.Module, recipe: LocalTraining) -> Any:
    parameters = list(trained_parameters(network).values())
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "adamw":
        betas = recipe.momentum, 0.999
        groups = _groups(network, rate, recipe.budget) if recipe.budget else parameters
        return torch.optim.AdamW(groups, rate, betas, weight_decay=decay, fused=True)
    if not hasattr(network, "encoder"):
        return _HeadSgd(parameters, recipe)
    optimiser = torch.optim.SGD(parameters, rate, recipe.momentum, weight_decay=decay, fused=True)
    # Fused SGD would leave these uninitialised if its first step were skipped.
    for parameter in parameters if recipe.momentum else ():
        optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def _groups(network: nn.Module, rate: float, budget: Budget) -> list[dict[str, Any]]:
    """Return the encoder's weights that move and the head's, each with its highest rate."""
    trained = trained_parameters(network)
    head = [trained.pop(name) for name in list(trained) if name.startswith("head.")]
    weights = list(filter(_is_inner_matrix, trained.values())) or list(trained.values())
    if budget.is_relative:
        sizes = [w.detach().square().mean().sqrt() for w in weights if w.ndim > 1]
        rate *= float(torch.stack(sizes).median())
    return [{"params": weights, "peak": rate}, {"params": head, "peak": _HEAD_LEARNING_RATE}]


def _is_inner_matrix(weights: Tensor) -> bool:
    """Tell the matrices and kernels from the tokens, the norms and the layer that takes the pixels.

    A few steps of AdamW on those others can collapse a vision transformer's features.
    """
    return weights.ndim in (2, 4) and len(weights) > 1 and weights.shape[1] > _COLOUR_CHANNELS


class Descent:
    """Takes one round's steps. Under fp16, one whose gradients overflow is skipped."""

    def __init__(self, network: nn.Module, recipe: LocalTraining) -> None:
        self._optimiser = _optimiser(network, recipe)
        network.zero_grad()
        # Under a `Budget` some parameters stay as they are, and need no gradient.
        groups = self._optimiser.param_groups if recipe.budget else []
        self._moving = [parameter for group in groups for parameter in group["params"]]

        device = device_of(network)
        encoders = (module for module in network.modules() if isinstance(module, Encoder))
        self.may_skip = any(encoder.arithmetic == torch.float16 for encoder in encoders)
        self._scaler = torch.amp.GradScaler(device.type, FIRST_SCALE, enabled=self.may_skip)
        self._one = torch.ones((), device=device)
        self._steps = torch.zeros((), dtype=torch.int64, device=device)

    def backward(self, loss: Tensor) -> None:
        """Leave a multiple of the loss's gradient in the parameters."""
        self._scaler.scale(loss).backward(inputs=self._moving or None)

    def unscale(self) -> None:
        """Make it the gradient itself. This is done once for each step."""
        self._scaler.unscale_(self._optimiser)

    def restrain(self, share_of_rate: float) -> None:
        """Shorten the gradient if it is long, and set the rate of a `Budget`'s next step."""
        nn.utils.clip_grad_norm_(self._moving, _LONGEST_GRADIENT)
        for group in self._optimiser.param_groups:
            group["lr"] = share_of_rate * group["peak"]

    def step(self) -> None:
        """Move the parameters along their gradients, and clear those."""
        scale = self._scaler.scale(self._one)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        # A skipped step halves the scale, until that is 0.
        self._steps += (self._scaler.scale(self._one) >= scale) & (scale > 0)
        self._optimiser.zero_grad()

    @property
    def steps(self) -> int:
        """Those that were not skipped. Reading this waits for the device."""
        return int(self._steps)

    @property
    def is_finding_its_scale(self) -> bool:
        """Whether every step so far was skipped, and a lower scale is yet to be tried."""
        return self.steps == 0 and self.may_skip and self._scaler.get_scale() >= 1


@dataclass(frozen=True)
class TrainingOutcome:
    """The steps that a round took and did not skip, and its mean loss along the way."""

    steps: int
    loss: float


def train(
    network: nn.Module,
    examples: Examples,
    task: Task,
    recipe: LocalTraining,
    seed: int,
    correction: Mapping[str, Tensor] | None = None,
) -> TrainingOutcome:
    """Train in place, by the base's rule. `correction` is what the server sent for that rule."""
    keep_freed_memory()
    device = device_of(network)
    descent = Descent(network, recipe)
    network.train()
    if recipe.freeze_batchnorm:
        for layer in batchnorm_layers(network):
            layer.eval()
    weights = task.balancing_weights(examples.labels).to(device) if recipe.class_weighted else None
    budget = recipe.budget
    criterion = partial(task.loss, weights=weights, smoothing=_LABEL_SMOOTHING if budget else 0)
    rule = pkgutil.resolve_name(recipe.rule)(
        LocalRound(network, criterion, recipe, correction or {}, descent)
    )
    # The global generator, because dropout draws from it as well as shuffling and augmentation.
    torch.manual_seed(seed)

    epochs, losses, sizes = 0, [], []
    with _allowing_single_values(network), without_tf32(device), folded(network):
        while epochs < recipe.epochs or descent.is_finding_its_scale:
            for step, (inputs, labels) in enumerate(_batches(examples, task, recipe, device), 1):
                losses.append(rule.backward(rule.prepare(inputs), labels))
                sizes.append(len(labels))
                if budget:
                    descent.restrain(budget.share_of_rate(step))
                descent.step()
            epochs += 1
    return TrainingOutcome(
        descent.steps, _mean_loss(torch.stack(losses).cpu(), torch.tensor(sizes), descent)
    )


def _batches(
    examples: Examples, task: Task, recipe: LocalTraining, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    if recipe.budget:
        weights = task.draw_weights(examples.labels)
        return examples.draws(weights, recipe.budget.steps, recipe.batch_size, device)
    return examples.batches(recipe.batch_size, device, shuffle=True)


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


def batchnorm_layers(network: nn.Module) -> list[_BatchNorm]:
    """Return the layers that keep statistics of their batches."""
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


@dataclass(frozen=True)
class LocalRound:
    """What a rule works with. The network holds the global model as the round begins."""

    network: nn.Module
    criterion: Callable[[Tensor, Tensor], Tensor]
    recipe: LocalTraining
    correction: Mapping[str, Tensor]
    descent: Descent
