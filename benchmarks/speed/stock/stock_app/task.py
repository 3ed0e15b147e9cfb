"""The model, the data and the two loops. A step does the same work as one of fedsight's."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

MODEL = "resnet18.a1_in1k"
BATCH_SIZE = 16
VALIDATION_FRACTION = 0.15


def device() -> torch.device:
    """Return the accelerator, if there is one."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def build_model(
    folder: Path, frozen: bool, pretrained: bool, bf16: bool = False
) -> tuple[nn.Module, nn.Module]:
    """Return a classifier for a folder's classes, and the part of it that is trained and sent."""
    num_classes = sum(path.is_dir() for path in folder.iterdir())
    model = timm.create_model(MODEL, pretrained=pretrained, num_classes=num_classes)
    if bf16:
        model.forward = torch.autocast(device().type, torch.bfloat16)(model.forward)
    trained = model.get_submodule("fc") if frozen else model
    model.requires_grad_(False)
    trained.requires_grad_(True)
    return model.to(device()), trained


def load_data(folder: Path, split: str) -> DataLoader[Any]:
    """Return a site's "train" or "validation" images, or "all" of them."""
    training = split == "train"
    steps = [
        transforms.Resize(235, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        *([transforms.RandomHorizontalFlip()] if training else []),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    images = ImageFolder(folder, transforms.Compose(steps))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).tolist()
    cut = round(VALIDATION_FRACTION * len(images))
    chosen = {"train": order[cut:], "validation": order[:cut], "all": order}[split]
    # On a CPU, workers would only take the cores from the network.
    on_gpu = device().type == "cuda"
    workers = min(torch.get_num_threads(), 8) if on_gpu else 0
    return DataLoader(
        Subset(images, chosen), BATCH_SIZE, shuffle=training, num_workers=workers, pin_memory=on_gpu
    )


def train(model: nn.Module, loader: DataLoader[Any], number: int) -> float:
    """Train for one epoch, whatever the round's number, and return the mean loss."""
    model.eval()  # Keeps BatchNorm's statistics, as fedsight does, which is also the quicker way.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.SGD(trained, lr=0.001, momentum=0.9, weight_decay=5e-4)
    total = 0.0
    for images, labels in loader:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device())), labels.to(device()))
        loss.backward()
        optimiser.step()
        total += loss.item()
    return total / len(loader)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader[Any]) -> float:
    """Return the share of right answers."""
    model.eval()
    right = torch.cat([model(x.to(device())).argmax(dim=1).cpu() == y for x, y in loader])
    return right.float().mean().item()
