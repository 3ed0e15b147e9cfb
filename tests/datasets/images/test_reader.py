"""A new format is one reader, and gets the limits and the geometry that all formats have."""

import struct

import numpy as np
import pytest
from PIL import Image

from fedsight.core.errors import InputError
from fedsight.datasets.images import decoding
from fedsight.datasets.images.files import images_under
from fedsight.datasets.images.reader import Geometry, Reader

HEADER = struct.Struct("4s3If")


class ToyReader(Reader):
    suffixes = (".toy",)

    def __init__(self, file, wanted_side):
        self.geometry = Geometry(*HEADER.unpack(file.read())[1:])
        self.pixels_held = self.geometry.width * self.geometry.height

    @staticmethod
    def recognises(start):
        return start.startswith(b"TOY!")

    def frames(self, numbers):
        shape = self.geometry.height, self.geometry.width
        return ((number, np.full(shape, 90, np.uint8)) for number in numbers)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "READERS", (ToyReader, *decoding.READERS))

    def write(*geometry):
        (tmp_path / "scan").write_bytes(HEADER.pack(b"TOY!", *geometry))
        return tmp_path / "scan"

    return write


def test_its_files_are_listed_and_shown_in_rgb_with_square_pixels(toy):
    path = toy(4, 3, 1, 2.0)
    assert list(images_under(path.parent, cases=True)) == [path]
    assert decoding.with_frames(path, Image.Image.copy, 4) == [Image.new("RGB", (4, 6), (90,) * 3)]


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [((4, 3, 10**6, 1), "100,000 frames"), ((10**6, 10**6, 1, 1), "more than the limit")],
)
def test_its_files_are_refused_by_their_header(toy, geometry, cause):
    with pytest.raises(InputError, match=cause):
        decoding.with_frames(toy(*geometry), id, 4)
