"""What `auto` means on simulated hardware, and the way from files to frames on a device."""

import platform
import time
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from torchvision.transforms import InterpolationMode, functional

from fedsight.core.errors import InputError
from fedsight.models.device import (
    AUTO_VARIABLE,
    arithmetic,
    as_pixels,
    choose_device,
    feed,
    read_in_threads,
    seeded,
    unless_emulated,
    without_tf32,
)
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.training.examples import DecodedImages
from tests.datasets.helpers import open_image

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))

sides = strategies.integers(5, 60)


@pytest.fixture
def hardware(monkeypatch):
    def describe(cpu_has_bf16=False, generation=(6, 1)):
        monkeypatch.delenv(AUTO_VARIABLE)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpu_has_bf16)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: generation)

    return describe


@pytest.mark.parametrize(
    ("device", "described", "expected"),
    [
        (CPU, {}, torch.float32),
        (CPU, {"cpu_has_bf16": True}, torch.bfloat16),
        (CUDA, {"cpu_has_bf16": True}, torch.float32),
        (CUDA, {"generation": (7, 5)}, torch.float16),
        (CUDA, {"generation": (8, 0)}, torch.bfloat16),
        (MPS, {"cpu_has_bf16": True}, torch.float32),
    ],
)
def test_auto_is_16_bits_only_in_hardware(hardware, device, described, expected):
    hardware(**described)
    assert arithmetic("auto", device) == expected
    assert arithmetic("bf16", device) == torch.bfloat16


def test_fp16_is_refused_where_the_loss_cannot_be_scaled():
    with pytest.raises(InputError, match="which MPS lacks"):
        arithmetic("fp16", MPS)


def test_this_machine_can_be_asked(monkeypatch):
    monkeypatch.delenv(AUTO_VARIABLE)
    assert arithmetic("auto", CPU) in (torch.float32, torch.bfloat16)


def test_a_machine_may_say_what_auto_means(monkeypatch):
    monkeypatch.setenv(AUTO_VARIABLE, "bf16")
    assert (arithmetic("auto", CPU), arithmetic("fp32", CPU)) == (torch.bfloat16, torch.float32)
    monkeypatch.setenv(AUTO_VARIABLE, "half")
    with pytest.raises(InputError, match='FEDSIGHT_AUTO_PRECISION cannot be "half"'):
        arithmetic("auto", CPU)


def test_a_stored_precision_is_not_emulated(hardware):
    hardware(cpu_has_bf16=True, generation=(7, 0))
    stored = ("auto", "fp32", "bf16", "fp16")
    assert [unless_emulated(name, CPU) for name in stored] == ["auto", "fp32", "bf16", "fp32"]
    assert [unless_emulated(name, CUDA) for name in stored] == ["fp32", "fp32", "fp32", "fp16"]


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, True, CUDA), (False, True, MPS), (False, False, CPU)]
)
def test_auto_takes_the_best_device_and_a_missing_one_is_refused(
    gpu, monkeypatch, cuda, mps, chosen
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert (choose_device("auto"), choose_device("cpu")) == (chosen, CPU)
    if not cuda:
        with pytest.raises(InputError, match="finds no CUDA device"):
            choose_device("cuda")


NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging"


@pytest.fixture
def failing(gpu, monkeypatch):
    """Have a GPU fail, under the default wheel of a PyTorch that has two."""

    def fail(message, generation=(6, 1)):
        wheels = {"12.6": {"x86_64": {60, 75, 90}}, "13.0": {"x86_64": {75, 90, 120}}}
        monkeypatch.setattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", wheels, raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(platform, "machine", lambda: "x86_64")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch, "ones", kernel := Mock(side_effect=RuntimeError(message)))
        gpu.generation = generation
        return kernel

    return fail


@pytest.mark.parametrize(
    ("message", "generation", "advice"),
    [
        (NO_KERNEL, (6, 1), r"6\.1\. Run `pip install torch==[\d.]+\+cu126 torchvision.*/cu126`"),
        (NO_KERNEL, (3, 7), r"3\.7\. Install a build that was"),
        ("CUDA driver version is insufficient", (9, 0), "CUDA 13.0 or newer.*update the driver"),
    ],
)
def test_a_gpu_that_cannot_compute_is_refused_with_the_fix(failing, message, generation, advice):
    failing(message, generation)
    with pytest.raises(InputError, match=advice):
        choose_device("cuda")


def test_auto_tries_such_a_gpu_once_and_warns_once(failing, caplog):
    kernel = failing(NO_KERNEL)
    assert choose_device("cpu") == CPU
    assert not kernel.called
    assert choose_device("auto") == choose_device("auto") == CPU
    assert kernel.call_count == caplog.text.count("on the CPU") == 1
    assert "whl/cu126" in caplog.text


def test_a_full_gpu_is_not_taken_for_a_broken_one(failing):
    kernel = failing("CUDA error: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        choose_device("auto")
    kernel.side_effect = None
    assert choose_device("auto") == CUDA


def test_a_build_without_cuda_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(InputError, match="built without CUDA"):
        choose_device("cuda")


def test_a_gpus_generator_is_seeded_and_put_back_unless_its_driver_fails(monkeypatch):
    generator = torch.Generator().manual_seed(7)
    stand_ins = {
        "device_count": lambda: 1,
        "init": (init := Mock()),
        "default_generators": (generator,),
        "get_rng_state": lambda _: generator.get_state(),
        "set_rng_state": lambda state, _: generator.set_state(state),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with seeded(3):
        assert generator.initial_seed() == 3
    init.side_effect = RuntimeError("The driver is too old")
    with seeded(3):
        assert (torch.initial_seed(), generator.initial_seed()) == (3, 7)


@pytest.mark.parametrize("usual", [True, False])
def test_tf32_is_off_until_the_last_user_leaves_and_then_as_it_was(usual, monkeypatch):
    cudnn, first_thread = torch.backends.cudnn, ExitStack()
    monkeypatch.setattr(cudnn, "allow_tf32", usual)
    first_thread.enter_context(without_tf32(CUDA))
    with without_tf32(CUDA):
        first_thread.close()
        assert not cudnn.allow_tf32
        assert cudnn.conv.fp32_precision != "tf32"
    assert cudnn.allow_tf32 == usual


def test_a_programs_own_choice_by_the_newer_switch_stands(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    with without_tf32(CUDA):
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def preprocessing(size, resize, squash=False, interpolation="bicubic"):
    return Preprocessing(size, resize, squash, interpolation, (0.0,) * 3, (1.0,) * 3)


@given(
    sides,
    sides,
    sides,
    sides,
    strategies.booleans(),
    strategies.sampled_from(["bilinear", "bicubic"]),
)
def test_a_frame_is_torchvisions_resize_and_centre_crop(width, height, size, resize, squash, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(1, 256, (height, width, 3), np.uint8))
    resized = functional.resize(image, [resize] * (1 + squash), InterpolationMode(mode))
    if height > width:  # Pillow may take the height first there, and the ONNX file never does.
        wide = functional.resize(image, [height, resized.width], InterpolationMode(mode))
        resized = functional.resize(wide, [resized.height, resized.width], InterpolationMode(mode))
    framed = preprocessing(size, resize, squash, mode).frame(image)
    assert framed.tobytes() == functional.center_crop(resized, size).tobytes()


def test_a_large_jpeg_is_decoded_smaller_and_looks_the_same(tmp_path):
    exif, path = Image.Exif(), tmp_path / "photo.jpg"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(load_sample_image("china.jpg")[:424]).save(path, exif=exif)
    assert open_image(path).size == open_image(path, 107).size == (424, 640)
    assert open_image(path, 106).size == (212, 320)
    assert open_image(path, 48).size == (106, 160)

    small = preprocessing(48, 48)
    difference = np.asarray(small.read(path)[0], float) - np.asarray(small.frame(open_image(path)))
    assert abs(difference).mean() < 1


@pytest.mark.parametrize("ahead", [0, 2, 9])
def test_batches_come_in_order_while_later_ones_are_begun(ahead):
    begun = []

    def batches():
        for number in range(5):
            begun.append(number)
            yield [lambda value=(number, place): value for place in range(3)]

    seen = [(batch, len(begun)) for batch in read_in_threads(batches(), ahead)]
    assert seen == [([(n, 0), (n, 1), (n, 2)], min(n + 1 + ahead, 5)) for n in range(5)]


@pytest.mark.parametrize("kind", ["cpu", "cuda", "mps"])
def test_pixels_arrive_on_the_device(kind):
    if not torch.get_device_module(kind).is_available():
        pytest.skip(f"needs a {kind.upper()} device")
    device = torch.device(kind)
    batches = [[lambda red=red: Image.new("RGB", (2, 2), (red, 0, 255))] for red in range(20)]
    pixels = torch.cat([as_pixels(b, device) for b in feed(batches, device)])
    assert pixels.device.type == kind
    assert (255 * pixels[:, :, 0, 0]).round().tolist() == [[red, 0, 255] for red in range(20)]


def test_a_failure_does_not_wait_for_the_batches_ahead():
    read = []
    slow = [lambda: read.append(time.sleep(0.01))] * 500
    with pytest.raises(ZeroDivisionError):
        next(read_in_threads([[lambda: 1 / 0], slow, slow], ahead=2))
    assert len(read) < 1000


def test_rounds_over_more_images_than_fit_still_find_those_that_do(tmp_path):
    images, decodings = DecodedImages(max_bytes=3 * 4 * 8 * 8), []
    for name in "abcde" * 3:
        images.get(
            tmp_path / name, (), lambda n=name: decodings.append(n) or [Image.new("L", (8, 8))]
        )
    assert "".join(decodings) == "abcde" + "de" * 2


class Viewing(torch.nn.Conv2d):
    def forward(self, images):
        return super().forward(images).view(len(images), -1)


def test_channels_last_is_used_only_where_it_is_safe():
    cpu, frames = torch.device("cpu"), [Image.new("RGB", (6, 6), "red")] * 2
    viewing = Encoder(Viewing(3, 2, 3), preprocessing(6, 6)).place_on(cpu)
    assert viewing(as_pixels(frames, cpu)).shape == (2, viewing.width) == (2, 32)

    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten())
    usual = Encoder(layers, preprocessing(6, 6)).place_on(cpu)
    assert not layers[0].weight.is_contiguous()
    assert usual.layout_on(torch.device("mps")) == torch.contiguous_format


@pytest.mark.parametrize(
    ("kernel", "stride", "layout"),
    [(1, 2, torch.contiguous_format), (1, 1, torch.channels_last), (3, 2, torch.channels_last)],
)
def test_a_layer_whose_gradient_onednn_gets_wrong_is_kept_from_it(kernel, stride, layout):
    cpu = torch.device("cpu")
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 48, kernel, stride), torch.nn.Flatten())
    encoder = Encoder(layers, preprocessing(32, 32)).place_on(cpu)
    assert encoder.layout_on(cpu) == layout
    assert encoder.layout_on(torch.device("cuda")) == torch.channels_last

    encoder(torch.ones(16, 32, 32, 3).permute(0, 3, 1, 2)).sum().backward()
    places = 16 * ((32 - kernel) // stride + 1) ** 2
    assert (layers[0].weight.grad == places).all()
