"""Masks are left out wherever they lie, and what only resembles one is kept."""

from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.datasets.helpers import read
from tests.support.images import draw

CASES = list(product(("benign", "malignant"), range(4)))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def photograph(seed):
    return draw("disc", np.random.default_rng(seed), 128).resize((96, 96))


def disc(radius, **style):
    image = Image.new("L", (96, 96))
    if radius:
        ImageDraw.Draw(image).circle((48, 48), radius, **(style or {"fill": 255}))
    return image


@pytest.mark.parametrize(
    ("image", "mask", "style"),
    [
        ("{c}/{c}{n}.png", "{c}/{c}{n}_mask.png", {"outline": 255}),
        ("{c}/{c}{n}.png", "{c}/{c}{n}_umriss.png", {"fill": 1}),
        ("{c}/{c}{n}.jpg", "{c}/{c}{n}.png", {}),
        ("{c}/{n}_scan.png", "{c}/{n}_tumor.jpg", {}),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png", {}),
        ("images/{c}/{n}.png", "masks/{c}/{n}.png", {}),
        ("{c}/{c}{n}.png", "contours/of_{c}{n}.png", {}),
    ],
)
def test_masks_are_neither_images_nor_classes_nor_sites(tmp_path, image, mask, style):
    images = {save(photograph(n), tmp_path / image.format(c=c, n=n)) for c, n in CASES}
    for c, n in CASES:  # An image without a finding has an empty mask.
        save(disc(10 * n, **style), tmp_path / mask.format(c=c, n=n))
    found = read(tmp_path)
    assert (found.classes, found.sites) == (("benign", "malignant"), {})
    assert set(found.images.paths) == images
    assert found.notes[0].startswith("Left out as masks: 8 files")


@pytest.mark.parametrize(
    "files",
    [
        {"photo/{c}/{n}.png": photograph, "sketch/{c}/{n}.png": lambda n: disc(20, outline=255)},
        {"{c}/{n}.png": photograph, "{c}/{n}_mask.png": photograph},
        {"{c}/{n}.png": lambda n: disc(20 + n), "{c}/{n}_turned.png": lambda n: disc(30 + n)},
        {"photo/{c}/{n}.png": photograph, "print/{c}/{n}.png": lambda n: ImageOps.invert(disc(20))},
    ],
    ids=["drawings", "faces with masks", "silhouettes", "dark shapes on white"],
)
def test_a_name_or_a_look_alone_makes_no_mask(tmp_path, files):
    for (c, n), (pattern, picture) in product(CASES, files.items()):
        save(picture(n), tmp_path / pattern.format(c=c, n=n))
    assert len(read(tmp_path).images) == 16
