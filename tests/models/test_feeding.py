"""From files to frames on a device."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from torchvision.transforms import InterpolationMode, functional

from fedsight.datasets.decoding import open_image
from fedsight.models.feeding import feed, read_in_threads
from fedsight.models.preprocessing import Preprocessing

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
