"""The cases. Each raises if it fails, and otherwise returns its figures."""

import io
import os
import platform
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

import fedsight
from fedsight.cli import main
from fedsight.client_app.specs import classifier_spec, encoder_spec, local_training
from fedsight.config import Device, Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.evaluation.task import Task
from fedsight.models.classifier import trainable_part
from fedsight.models.device import as_pixels, choose_device
from fedsight.models.device import feed as read_batches
from fedsight.models.embedding import batch_size_of
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.runs import layout
from fedsight.runs.reading import read_result
from fedsight.runs.writing import RunWriter
from fedsight.runtime.resources import usable_cores
from fedsight.training import self_test
from fedsight.training.examples import Examples
from fedsight.training.loop import train

from .worker import Job

Figures = dict[str, Any]

_SITES, _HELD_OUT = ("lyon", "oslo", "rome", "pune"), "pune"
_LEAST_ACCURACY = 0.9
# AdamW magnifies any rounding. In bf16 on a CPU, that of the masks comes to a tenth of the steps.
_MOST_DRIFT = 0.25
_TESTS = (
    *("tests/training/test_descent.py", "tests/training/test_full_gpu.py"),
    "tests/models/test_device.py::test_pixels_arrive_on_the_device",
)
# The square that each sees, and the side to which it first scales an image.
_VIEWS = {
    "whole, at 224 px": (224, 224),
    "whole, at 112 px": (112, 112),
    "the centre, with --no-whole-image": (224, 256),
}


def prepare(job: Job) -> Figures:
    """Describe the machine, and write the sites and the default models with random weights."""
    device = _device(job)
    import timm
    import transformers as hf
    from timm.models._hub import save_for_hf

    for seed, site in enumerate(_SITES):
        self_test.write_jpegs(job.scratch / "sites" / site, 60 if job.small else 120, seed)

    def save(name: str, model: Any, processor: Any) -> None:
        model.save_pretrained(job.scratch / name)
        processor.save_pretrained(job.scratch / name)

    torch.manual_seed(0)
    tiny = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    siglip: Any = tiny | {"intermediate_size": 64} if job.small else {}
    dino: Any = tiny if job.small else {"hidden_size": 384, "num_attention_heads": 6}
    cropped: Any = {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}
    save("siglip", hf.SiglipVisionModel(hf.SiglipVisionConfig(**siglip)), hf.SiglipImageProcessor())
    save("dino", hf.Dinov2Model(hf.Dinov2Config(**dino)), hf.BitImageProcessor(**cropped))
    resnet = timm.create_model("test_resnet" if job.small else "resnet18", zero_init_last=False)
    save_for_hf(resnet, str(job.scratch / "resnet"), safe_serialization=True)

    libraries = ("fedsight", "flwr", "torch", "timm", "transformers", "peft", "pillow")
    return {
        "gpu": torch.cuda.get_device_name() if device.type == "cuda" else None,
        "cores": usable_cores(),
        "python": platform.python_version(),
    } | {name: version(name) for name in libraries}


# Is it right?


def doctor(job: Job) -> Figures:
    """Compare features and steps with the CPU's."""
    model = "timm/test_vit" if job.small else self_test.MODEL
    with patch.object(self_test, "MODEL", model), redirect_stdout(output := io.StringIO()):
        status = main(["doctor", "--device", job.device, "--precision", job.precision, "--details"])
    assert status == 0, output.getvalue()
    return {"output": output.getvalue().splitlines()}


def frozen(job: Job) -> Figures:
    """Fit a head on SigLIP, under masks."""
    return _judge(job, _run(job, "run", "--tune", "head", "--model", job.scratch / "siglip"))


def tuning(job: Job, tune: str = "full") -> Figures:
    """Tune DINOv2-small."""
    run = _tune(job, "run", "dino", "--no-secure-aggregation", tune=tune)
    return _judge(job, run) | {"moved": float(_steps(job, run, "dino").norm())}


def lora(job: Job) -> Figures:
    """Tune its adapters."""
    return tuning(job, "lora")


def masks(job: Job) -> Figures:
    """Tune ResNet-18 with masks and without."""
    masked = _tune(job, "masked", "resnet", "--secure-aggregation")
    assert read_result(masked).secure_aggregation, "The run was not masked."
    unmasked = _tune(job, "unmasked", "resnet", "--no-secure-aggregation")
    return _judge(job, masked) | _compare(job, masked, unmasked)


def fedq(job: Job) -> Figures:
    """Fuse the summaries of sites with two different encoders."""
    encoders = f"{job.scratch / 'resnet'},{job.scratch / 'dino'}"
    flags = "--method", "fedq", "--encoders", encoders, "--image-size", _size(job)
    return _judge(job, _run(job, "run", *flags), str(job.scratch / "resnet"))


def resuming(job: Job) -> Figures:
    """Interrupt tuning after its first round, and go on."""
    record, rounds = RunWriter.record_checkpoint, []

    def interrupt(writer: RunWriter, checkpoint: Any) -> None:
        record(writer, checkpoint)
        rounds.append(checkpoint.progress.latest.round)
        if rounds[-1] == 1:
            raise KeyboardInterrupt

    with patch.object(RunWriter, "record_checkpoint", interrupt):
        _tune(job, "resumed", "resnet", status=130)
        resumed = _tune(job, "resumed", "resnet", "--resume")
    assert rounds.count(1) == 1, "The run began again."
    return _judge(job, resumed) | _compare(job, resumed, _tune(job, "unbroken", "resnet"))


def tests(job: Job) -> Figures:
    """Run the suite's tests for this device."""
    import pytest

    counts: Counter[str] = Counter()

    class Counting:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            counts[report.outcome] += report.when == "call" or not report.passed

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # A borrowed machine has plugins of its own.
    flags = ["-q", "--tb=line", "-p", "no:cacheprovider", "-k", job.device, *_TESTS]
    assert pytest.main(flags, [Counting()]) == 0, f"Tests: {dict(counts)}"
    return {"tests": dict(counts)}


def _device(job: Job) -> torch.device:
    return choose_device(cast(Device, job.device))


def _size(job: Job) -> int:
    return 56 if job.small else 112


def _run(job: Job, name: str, *flags: object, status: int = 0) -> Path:
    """Run the command itself, with the sites in turn, which needs no Ray."""
    out = job.scratch / f"{job.case}-{job.precision}-{name}"
    flags += ("--data", job.scratch / "sites", "--holdout", _HELD_OUT, "--out", out)
    flags += ("--device", job.device, "--precision", job.precision, "--sites-at-once", 1)
    ended = main(["run", *map(str, flags)])
    if ended != status and layout.failure_log(out).exists():
        print(layout.failure_log(out).read_text())
    assert ended == status, f"fedsight run ended with status {ended}."
    return out


def _tune(job: Job, name: str, model: str, *more: str, tune: str = "full", status: int = 0) -> Path:
    flags = "--tune", tune, "--model", job.scratch / model, "--image-size", _size(job)
    budget = "--rounds", 2, "--local-steps", 3 if job.small else 10
    return _run(job, name, *flags, *budget, *more, status=status)


def _judge(job: Job, run: Path, encoder: str | None = None) -> Figures:
    """Require that a run computed where it should, has learnt, and predicts as on a CPU."""
    result = read_result(run)
    used = {(site.device, site.precision) for site in result.per_site.values()}
    assert used == {(job.device, job.precision)}, f"The sites computed with {used}."
    assert (result.accuracy or 0) >= _LEAST_ACCURACY, f"The accuracy is {result.accuracy}."
    paths = sorted(job.scratch.glob(f"sites/{_HELD_OUT}/*/?.jpg"))[::3]
    here, on_a_cpu = (
        fedsight.load(run, encoder=encoder, device=device).confidences(paths)
        for device in (cast(Device, job.device), "cpu")
    )
    np.testing.assert_allclose(here, on_a_cpu, atol=0.01, equal_nan=False)
    return {"accuracy": result.accuracy}


def _steps(job: Job, run: Path, model: str) -> Tensor:
    """Return how tuning has moved an encoder. Adapters begin at 0."""
    start = load_by_name(str(job.scratch / model), _size(job)).state_dict(prefix="encoder.")
    stored = load_file(run / "model.safetensors")
    names = sorted(name for name in stored if name.startswith("encoder."))
    steps = torch.cat([(stored[name] - start.get(name, 0)).flatten() for name in names])
    assert 0 < steps.norm() < torch.inf, f"The weights have moved by {steps.norm()}."
    return steps


def _compare(job: Job, run: Path, other: Path) -> Figures:
    steps, expected = _steps(job, run, "resnet"), _steps(job, other, "resnet")
    drift = float((steps - expected).norm() / expected.norm())
    assert drift <= _MOST_DRIFT, f"The steps differ from those of {other.name} by {drift:.0%}."
    return {"drift": drift}


# Is it quick? These figures are reported, and fail no case.


def feed(job: Job) -> Figures:
    """Count the JPEGs that go from files to batches on the device, a second and a CPU second."""
    device, count = _device(job), 128 if job.small else 512
    paths = self_test.write_jpegs(job.scratch / "feed", count).paths

    def load(view: Preprocessing) -> None:
        readers = [partial(view.read, path) for path in paths]
        for cases in read_batches((readers[n : n + 8] for n in range(0, count, 8)), device):
            as_pixels(chain(*cases), device)

    def decode() -> None:
        for path in paths:
            Image.open(path).load()

    alone = round(count / _seconds(decode, device, time.process_time))
    figures = {"Pillow's decoding alone": {"a_cpu_second": alone}}
    for name, (size, resize) in _VIEWS.items():
        work = partial(load, Preprocessing(size, resize, False, "bicubic", (0,) * 3, (1,) * 3))
        threads, rate = torch.get_num_threads(), count / _seconds(work, device)
        torch.set_num_threads(1)
        of_one_core = count / _seconds(work, device, time.process_time)
        torch.set_num_threads(threads)
        figures[name] = {"a_second": round(rate), "a_cpu_second": round(of_one_core)}
    return figures


def encoding_speed(job: Job) -> Figures:
    """Encode files with SigLIP, against passes over tensors that are on the device already."""
    encoder, _ = _load(job, "siglip", tune="head")
    images = self_test.write_jpegs(job.scratch / "encoding", 64 if job.small else 1024)
    inputs = _inputs(encoder, len(images))

    @torch.inference_mode()
    def bare(size: int) -> None:
        for batch in inputs.split(size):
            encoder(batch)

    best = min(_seconds(partial(bare, n), encoder.device) for n in (batch_size_of(encoder), 128))
    ours = _seconds(partial(self_test.features, encoder, images), encoder.device)
    return _rates(len(images), ours, best)


def training_speed(job: Job) -> Figures:
    """Take the default steps on DINOv2-small, against AdamW on one fixed batch.

    As in a run's later rounds, the images have been decoded before.
    """
    steps = 8 if job.small else 40
    encoder, settings = _load(job, "dino", tune="full", image_size=_size(job), local_steps=steps)
    images = self_test.write_jpegs(job.scratch / "training", steps * settings.batch_size)
    task = Task(tuple(self_test.GRAINS))
    network = trainable_part(encoder, len(task.classes), classifier_spec(settings))
    examples = Examples.of_images(images, encoder.preprocessing, settings.augment)
    inputs = _inputs(encoder, settings.batch_size)
    labels = examples.labels[: len(inputs)].to(encoder.device)

    def bare() -> None:
        optimiser = torch.optim.AdamW(network.train().parameters(), 1e-5, fused=True)
        scaler = torch.amp.GradScaler(job.device, 1024, enabled=job.precision == "fp16")
        for _ in range(steps):
            scaler.scale(torch.nn.functional.cross_entropy(network(inputs), labels)).backward()
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()

    ours = partial(train, network, examples, task, local_training(settings), seed=0)
    return _rates(len(images), _seconds(ours, encoder.device), _seconds(bare, encoder.device))


def _load(job: Job, model: str, **recipe: Any) -> tuple[Encoder, Settings]:
    settings = Settings.parse({"data": job.scratch / "sites", "precision": job.precision} | recipe)
    spec = encoder_spec(settings, EncoderChoice(encoder=str(job.scratch / model)))
    return load_encoder(spec).place_on(_device(job)), settings


def _inputs(encoder: Encoder, count: int) -> Tensor:
    side = encoder.preprocessing.size
    return torch.randn(count, side, side, 3, device=encoder.device).permute(0, 3, 1, 2)


def _seconds(
    work: Callable[[], object], device: torch.device, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the best of three turns, the first of which also warms up."""
    turns = []
    for _ in range(3):
        start = clock()
        work()
        torch.get_device_module(device).synchronize()
        turns.append(clock() - start)
    return min(turns)


def _rates(count: int, ours: float, bare: float) -> Figures:
    rates = {"images_a_second": round(count / ours), "bare": round(count / bare)}
    return rates | {"share_of_bare": round(bare / ours, 2)}
