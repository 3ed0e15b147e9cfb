"""The limit: bare passes over tensors that are already on the device, at fedsight's precision.

    python -m benchmarks.speed.passes training WORKERS THREADS
    python -m benchmarks.speed.passes encoding MODEL FOLDER

Each prints images a second. `encoding` takes turns with fedsight's way from files to features.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import torch
from torch import nn

from fedsight.config.groups import SgdSettings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.cache import Cache
from fedsight.models.device import choose_device
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.loading import load_encoder
from fedsight.models.memory import keep_freed_memory
from fedsight.models.spec import EncoderSpec

from .sides import MODEL

_TRAINING_SECONDS = 6
_ENCODING_TURNS = 4
_BATCH_SIZES = (1, 8, 32)
_PATIENCE_SECONDS = 600


def training(workers: int, threads: int) -> dict[str, float]:
    """Train in as many processes as a simulation would, and add up their rates."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        work = partial(_train, threads, manager.Barrier(workers, timeout=_PATIENCE_SECONDS))
        return {"training": sum(pool.map(work, range(workers)))}


def _train(threads: int, together: Barrier, index: int) -> float:
    torch.set_num_threads(threads)
    keep_freed_memory()
    if torch.cuda.is_available():
        torch.cuda.set_device(index % torch.cuda.device_count())
    encoder, images = _prepare(MODEL, SgdSettings().batch_size)
    network = nn.Sequential(encoder, nn.Linear(encoder.width, 7)).to(images.device)
    labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)

    def forward_and_backward() -> None:
        nn.functional.cross_entropy(network(images), labels).backward()
        network.zero_grad()

    _timed(forward_and_backward, 2, images.device)
    together.wait()
    passes, spent = 0, 0.0
    while spent < _TRAINING_SECONDS:
        burst = max(passes // 4, 1)
        passes, spent = passes + burst, spent + _timed(forward_and_backward, burst, images.device)
    return passes * len(images) / spent


def encoding(model: str, folder: Path) -> dict[str, float]:
    """Encode a folder's images into empty caches, and as many in memory at the best batch size."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    paths = paths[: len(paths) // max(_BATCH_SIZES) * max(_BATCH_SIZES)] or paths
    encoder, images = _prepare(model, len(paths))
    encoder.requires_grad_(False)

    @torch.inference_mode()
    def bare(size: int) -> None:
        for batch in images.split(size):
            encoder(batch)

    def ours() -> None:
        with tempfile.TemporaryDirectory() as empty:
            embed(encoder, paths, cache=Cache(Path(empty, "features")))

    ours()
    size = min(_BATCH_SIZES, key=lambda size: _timed(partial(bare, size), 2, images.device))
    sides: dict[str, Callable[[], None]] = {"ours": ours, "limit": partial(bare, size)}
    seconds = dict.fromkeys(sides, 0.0)
    for name in [*sides] * _ENCODING_TURNS:
        seconds[name] += _timed(sides[name], 1, images.device)
    rates = {name: _ENCODING_TURNS * len(paths) / spent for name, spent in seconds.items()}
    return rates | {"images": len(paths), "batch": size}


def _prepare(model: str, batch_size: int) -> tuple[Encoder, torch.Tensor]:
    spec = EncoderSpec(EncoderChoice(encoder=model), precision="auto")
    encoder = load_encoder(spec).place_on(choose_device("auto"))
    side = encoder.preprocessing.size
    images = torch.randn(batch_size, 3, side, side, device=encoder.device)
    return encoder, images.contiguous(memory_format=torch.channels_last)


def _timed(work: Callable[[], object], times: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    kind, first, second = sys.argv[1:]
    if kind == "training":
        print(json.dumps(training(int(first), int(second))))
    else:
        print(json.dumps(encoding(first, Path(second))))
