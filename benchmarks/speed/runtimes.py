"""Other ways to run a frozen encoder on the CPU, with their set-up time and their error.

    python -m benchmarks.speed.runtimes FOLDER MODEL

It needs onnxruntime, openvino and a C++ compiler. The images are in memory, and no cache is warm.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsight.models.cpu_kernels import packed
from fedsight.models.device import as_pixels, map_on_each_core
from fedsight.models.embedding import batch_size_of
from fedsight.models.encoder import Encoder
from fedsight.models.loading import load_by_name

Encode = Callable[[Tensor], Tensor]

_IMAGES, _BATCH, _TURNS, _A_JOB = 24, 8, 3, 3000


def in_batches(encode: Callable[[Tensor], Any]) -> Encode:
    """Return a function that takes any number of images."""
    return torch.inference_mode()(
        lambda images: torch.cat([torch.as_tensor(encode(b)) for b in images.split(_BATCH)])
    )


def ours(encoder: Encoder) -> Encode:
    """Return what `embed` does once the images are read."""
    block, size = packed(encoder), batch_size_of(encoder)

    def encode(batch: Tensor) -> Tensor:
        with torch.inference_mode(), block:
            return encoder.forward(batch)

    return lambda images: torch.cat(list(map_on_each_core(encode, images.split(size))))


def exported(encoder: Encoder, folder: Path) -> tuple[Path, float]:
    """Return an ONNX file of the encoder in fp32, and the seconds that it took."""
    start, precision, path = time.perf_counter(), encoder.precision, folder / "model.onnx"
    encoder.precision = "fp32"
    example = encoder.probe_image().repeat(_BATCH, 1, 1, 1).contiguous()
    torch.onnx.export(encoder, (example,), path, input_names=["x"], dynamo=True, verbose=False)
    encoder.precision = precision
    return path, time.perf_counter() - start


def onnx_runtime(path: Path, in_int8: bool) -> Encode:
    """Return a session in fp32, since ONNX Runtime has no bf16 on a CPU, or in dynamic int8."""
    if in_int8:
        onnx, tools = import_module("onnx"), import_module("onnxruntime.quantization")
        model, path = onnx.load(path), path.with_name("int8.onnx")
        del model.graph.value_info[:]  # The quantiser finds the exporter's shapes at fault.
        tools.quantize_dynamic(model, path, per_channel=True)
    session = import_module("onnxruntime").InferenceSession(path)
    return in_batches(lambda batch: session.run(None, {"x": batch.contiguous().numpy()})[0])


def open_vino(path: Path) -> Encode:
    """Return the model as OpenVINO compiles it, which is in bf16 where the CPU has that."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    model = import_module("openvino").Core().compile_model(path, "CPU")
    return in_batches(lambda batch: model(batch.contiguous().numpy())[0])


def main(folder: Path, model: str, scratch: Path) -> None:
    """Set each way up, time them in turns, and print a table."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(scratch))
    encoder = load_by_name(model).requires_grad_(False).place_on(torch.device("cpu"))
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    frames = map(encoder.preprocessing.read, paths[:: len(paths) // _IMAGES][:_IMAGES])
    images = encoder.preprocessing.normalise(as_pixels(frames, encoder.device))
    exact = in_batches(encoder)(images)
    encoder.precision = "auto"
    path, exporting = exported(encoder, scratch)
    makers: dict[str, tuple[float, Callable[[], Encode]]] = {
        "PyTorch": (0, partial(in_batches, encoder)),
        "fedsight": (0, partial(ours, encoder)),
        "torch.compile": (
            0,
            lambda: in_batches(torch.compile(encoder, options={"freezing": True})),
        ),
        "OpenVINO": (exporting, partial(open_vino, path)),
        "ONNX Runtime": (exporting, partial(onnx_runtime, path, in_int8=False)),
        "ONNX Runtime, int8": (exporting, partial(onnx_runtime, path, in_int8=True)),
    }
    ways, set_up, seconds, errors = {}, {}, dict.fromkeys(makers, 0.0), {}
    for name, (before, make) in makers.items():
        start = time.perf_counter()
        ways[name] = make()
        ways[name](images[:_BATCH])
        set_up[name] = before + time.perf_counter() - start
    for _ in range(_TURNS):
        for name, encode in ways.items():
            start = time.perf_counter()
            features = encode(images)
            seconds[name] += (time.perf_counter() - start) / (_TURNS * len(images))
            errors[name] = ((features - exact).norm(dim=1) / exact.norm(dim=1)).mean()
    print(f"| {model} | Set-up | Images/s | {_A_JOB:,} images | Error |\n|---|---:|---:|---:|---:|")
    for name, each in seconds.items():
        ready = max(set_up[name] - _BATCH * each, 0)
        cells = f"{ready:.0f} s", f"{1 / each:.1f}", f"{ready + _A_JOB * each:.0f} s"
        print(f"| {name} | {' | '.join(cells)} | {errors[name]:.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), sys.argv[2], Path(temporary))
