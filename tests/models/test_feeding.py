"""From files to frames on a device."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from torchvision.transforms import InterpolationMode, functional

from fedsight.models.device import feed, read_in_threads
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.training.examples import DecodedImages
from tests.datasets.helpers import open_image

sides = strategies.integers(5, 60)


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
    difference = np.asarray(small.read(path), float) - np.asarray(small.frame(open_image(path)))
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
    batches = [[lambda red=red: Image.new("RGB", (2, 2), (red, 0, 255))] for red in range(20)]
    pixels = torch.cat(list(feed(batches, torch.device(kind))))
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
            tmp_path / name, (), lambda n=name: decodings.append(n) or Image.new("L", (8, 8))
        )
    assert "".join(decodings) == "abcde" + "de" * 2


class Viewing(torch.nn.Conv2d):
    def forward(self, images):
        return super().forward(images).view(len(images), -1)


def test_channels_last_is_used_only_where_it_is_safe():
    cpu, frames = torch.device("cpu"), [lambda: Image.new("RGB", (6, 6), "red")] * 2
    viewing = Encoder(Viewing(3, 2, 3), preprocessing(6, 6)).place_on(cpu)
    assert viewing(*feed([frames], cpu)).shape == (2, viewing.width) == (2, 32)

    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten())
    usual = Encoder(layers, preprocessing(6, 6)).place_on(cpu)
    assert not layers[0].weight.is_contiguous()
    assert usual.layout_on(torch.device("mps")) == torch.contiguous_format
