"""A few real steps on a device, against plain PyTorch on the CPU. They need no download."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedsight.config import Precision
from fedsight.config.registry import BASES
from fedsight.core.cache import Cache
from fedsight.datasets.catalogue import ImageSet
from fedsight.evaluation.task import Task
from fedsight.models.classifier import trainable_part
from fedsight.models.device import seeded
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.loading import load_by_name
from fedsight.models.spec import ClassifierSpec
from fedsight.training.examples import Examples
from fedsight.training.loop import LocalTraining, train

# With random weights. It is about the size of the model that is tuned by default.
MODEL, IMAGE_SIZE = "timm/vit_small_patch16_224", 112
# The classes of the made-up images, with the number of blots along a side.
GRAINS = {"coarse": 3, "medium": 10, "fine": 32}

_JPEG_SIDE = 224
_IMAGES_COMPARED, _IMAGES_TIMED_ON_A_GPU = 16, 256
# SGD, since AdamW would turn the rounding of a tiny gradient into a whole step.
_RECIPE = LocalTraining(
    rule=BASES["fedavg"].rule,
    optimiser="sgd",
    learning_rate=0.001,
    momentum=0.9,
    weight_decay=0,
    epochs=1,
    batch_size=8,
    freeze_batchnorm=True,
    class_weighted=False,
    proximal_mu=0,
)


@dataclass(frozen=True)
class Measurement:
    """The relative error of a device's result, and its speed from files."""

    error: float
    images_a_second: float


def write_jpegs(folder: Path, count: int, seed: int = 0) -> ImageSet:
    """Make up images of 224 px, in a folder for each class. Classes differ in grain and colour."""
    generator, labels, paths = np.random.default_rng(seed), np.arange(count) % len(GRAINS), []
    for number, label in enumerate(labels):
        name, grain = list(GRAINS.items())[label]
        blots = generator.integers(0, 160, (grain, grain, 3), np.uint8)
        blots[..., label] += 90
        paths.append(folder / name / f"{number}.jpg")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(blots).resize((_JPEG_SIDE,) * 2, Image.Resampling.BICUBIC)
        image.save(paths[-1], quality=90)
    return ImageSet(tuple(paths), labels, groups=np.arange(count))


def features(encoder: Encoder, images: ImageSet) -> Tensor:
    """Encode files into a cache of their own."""
    with TemporaryDirectory() as empty:
        return torch.from_numpy(embed(encoder, images.paths, cache=Cache(Path(empty, "features"))))


def update(encoder: Encoder, images: ImageSet) -> Tensor:
    """Train an encoder in place for one epoch, and return how its weights have moved."""
    task, spec = Task(tuple(GRAINS)), ClassifierSpec(frozen=False, head="linear")
    with seeded(0):
        network = trainable_part(encoder, len(GRAINS), spec)
        before = _weights(encoder)
        train(network, Examples.of_images(images, encoder.preprocessing), task, _RECIPE, seed=0)
    return _weights(encoder) - before


def measure(
    work: Callable[[Encoder, ImageSet], Tensor], device: torch.device, precision: Precision
) -> Measurement:
    """Compare the `features` or the `update` of a device with the CPU's, and then time it."""
    with seeded(0):
        reference = load_by_name(MODEL, IMAGE_SIZE, blank=True)
    encoder = copy.deepcopy(reference).place_on(device)
    encoder.precision = precision
    reference.has_own_code = True  # Such an encoder gets none of our kernels for the CPU.
    with TemporaryDirectory() as folder:
        count = _IMAGES_COMPARED if device.type == "cpu" else _IMAGES_TIMED_ON_A_GPU
        images = write_jpegs(Path(folder), count)
        few = images.take(np.arange(_IMAGES_COMPARED))
        expected, found = work(reference, few), work(encoder, few)
        start = time.perf_counter()
        work(encoder, images)  # Its result comes to the CPU, so this waits for the device.
        seconds = time.perf_counter() - start
    return Measurement(float((found - expected).norm() / expected.norm()), count / seconds)


def _weights(encoder: Encoder) -> Tensor:
    return torch.cat([weights.detach().flatten() for weights in encoder.parameters()]).cpu()
