"""fedsight's way of tuning in plain PyTorch, for the other frameworks. It stands in for `task`.

The first rounds train the head on features that are computed once. The others tune the encoder,
with fedsight's steps, rates and class balance, and its flip, rotate, zoom, recolour and blur.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from .task import MODEL, VALIDATION_FRACTION, accuracy

SIZE = 96
HEAD_ROUNDS, TUNING_ROUNDS = 2, 5
_HEAD_STEPS, _STEPS, _BATCH_SIZE = 100, 15, 8
_FEATURE_LENGTH = 8


class Classifier(nn.Module):
    """A linear head on an encoder's features, which are scaled to one length."""

    def __init__(self, classes: int, pretrained: bool, bf16: bool) -> None:
        super().__init__()
        self.encoder = timm.create_model(MODEL, pretrained=pretrained, num_classes=0)
        self.encoder.to(memory_format=torch.channels_last)
        self.head = nn.Linear(cast(int, self.encoder.num_features), classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self._bf16 = bf16 and torch.cpu._is_avx512_bf16_supported()
        self._normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def encode(self, pixels: Tensor) -> Tensor:
        """Return the features of images with values between 0 and 1."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            features = self.encoder(self._normalise(pixels))
        return _FEATURE_LENGTH * functional.normalize(features.float())

    def forward(self, pixels: Tensor) -> Any:
        """Return the logits."""
        return self.head(self.encode(pixels))


@cache
def build_model(
    folder: Path, frozen: bool, pretrained: bool, bf16: bool = True
) -> tuple[nn.Module, nn.Module]:
    """Return a classifier for a folder's classes, and the part of it that is sent."""
    model = Classifier(sum(path.is_dir() for path in folder.iterdir()), pretrained, bf16)
    return model, model.head if frozen else model


@cache
def load_data(folder: Path, split: str) -> DataLoader[Any]:
    """Decode a site's "train" or "validation" images, or "all" of them, and keep them."""
    resize = transforms.Resize((SIZE, SIZE), transforms.InterpolationMode.BICUBIC)
    images = ImageFolder(folder, transforms.Compose([resize, transforms.ToTensor()]))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).tolist()
    cut = round(VALIDATION_FRACTION * len(images))
    chosen = {"train": order[cut:], "validation": order[:cut], "all": order}[split]
    pixels, labels = zip(*(images[index] for index in chosen), strict=True)
    return DataLoader(TensorDataset(torch.stack(pixels), torch.tensor(labels)), 32)


def train(model: Classifier, loader: Any, number: int) -> float:
    """Do a site's part of the round with this number, from 1, and return the last loss."""
    model.eval()  # Keeps BatchNorm's statistics.
    pixels, labels = loader.dataset.tensors
    balance = 1 / (labels.bincount(minlength=model.head.out_features) + 10)
    torch.manual_seed(number * len(labels))
    if number <= HEAD_ROUNDS:
        return _train_head(model.head, _features(model, loader), labels, balance)
    draws = torch.multinomial(balance[labels], _STEPS * _BATCH_SIZE, replacement=True)
    batches = ((augment(pixels[batch]), labels[batch]) for batch in draws.split(_BATCH_SIZE))
    return _tune(model, batches, steps_before=(number - HEAD_ROUNDS - 1) * _STEPS)


@cache
@torch.no_grad()
def _features(model: Classifier, loader: DataLoader[Any]) -> Tensor:
    return torch.cat([model.encode(pixels) for pixels, _ in loader])


def _train_head(head: nn.Linear, features: Tensor, labels: Tensor, balance: Tensor) -> float:
    optimiser = torch.optim.AdamW(head.parameters(), 0.01, weight_decay=0.01, fused=True)
    for _ in range(_HEAD_STEPS):
        optimiser.zero_grad()
        loss = functional.cross_entropy(head(features), labels, balance, label_smoothing=0.1)
        loss.backward()
        optimiser.step()
    return loss.item()


def _tune(model: Classifier, batches: Iterable[tuple[Tensor, Tensor]], steps_before: int) -> float:
    weights = [weight.detach() for weight in model.encoder.parameters() if weight.ndim > 1]
    typical = torch.stack([weight.square().mean().sqrt() for weight in weights]).median().item()
    groups = [
        {"params": model.encoder.parameters(), "peak": 0.002 * typical},
        {"params": model.head.parameters(), "peak": 0.003 / _FEATURE_LENGTH},
    ]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    for step, (pixels, labels) in enumerate(batches, 1):
        done = (steps_before + step) / (TUNING_ROUNDS * _STEPS)
        share = min(done / 0.075, 1, (1 - done) / 0.3 + 0.02) * min(step / 3, 1)
        for group in optimiser.param_groups:
            group["lr"] = share * group["peak"]
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(pixels), labels, label_smoothing=0.1)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimiser.step()
    return loss.item()


def augment(pixels: Tensor) -> Tensor:
    """Flip, turn, zoom, recolour and blur a batch."""
    count = len(pixels)
    pixels = torch.where(torch.rand(count, 1, 1, 1) < 0.5, pixels.flip(-1), pixels)

    angles = math.tau * torch.rand(count)
    zooms = torch.empty(count).uniform_(math.log(0.4), math.log(1.5)).exp()
    cos, sin, zero = angles.cos() / zooms, angles.sin() / zooms, torch.zeros(count)
    to_source = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(count, 2, 3)
    grid = functional.affine_grid(to_source, list(pixels.shape), align_corners=False)
    pixels = functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)

    mix = (torch.eye(3) + 0.19 * torch.randn(count, 3, 3)) * (0.29 * torch.randn(count, 3, 1)).exp()
    density = torch.einsum("nij,njhw->nihw", mix, -pixels.clamp(0.5 / 255, 1).log())
    pixels = (-density - 0.16 * torch.randn(count, 3, 1, 1)).exp().clamp(max=1)

    blurred = functional.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
    return torch.where(torch.rand(count, 1, 1, 1) < 0.4, blurred, pixels)


def score_rounds(model: nn.Module, states: Iterable[Mapping[str, Tensor]], folder: Path) -> None:
    """Test each round's weights. This follows the last round, so it adds to no round's time."""
    for number, state in enumerate(states, 1):
        model.load_state_dict(state)
        score = accuracy(model, load_data(folder, "all"))
        print(f"Held out, round {number}: {score:.3f}", flush=True)
