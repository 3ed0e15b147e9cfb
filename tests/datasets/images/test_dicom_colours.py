"""A colour JPEG in DICOM is shown in its own colours, wherever it shows that the tag is wrong."""

import io

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, encaps, uid

from tests.datasets.helpers import open_image
from tests.datasets.images.test_dicom import write_dicom

COLOUR = (200, 30, 90)
ADOBE_YCBCR = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01"


def jpeg(marker=None, **options):
    """Return a JPEG, with these bytes in place of its JFIF segment."""
    Image.new("RGB", (16, 16), COLOUR).save(file := io.BytesIO(), "JPEG", quality=95, **options)
    data = file.getvalue()
    return data if marker is None else data[:2] + marker + data[20:]


STREAMS = {
    "4:2:2": jpeg(b"", subsampling=1),
    "4:2:0": jpeg(b"", subsampling=2),
    "JFIF": jpeg(subsampling=0),
    "Adobe YCbCr": jpeg(ADOBE_YCBCR, subsampling=0),
    "Adobe YCbCr 4:2:0": jpeg(ADOBE_YCBCR, subsampling=2),
    "Adobe RGB": jpeg(keep_rgb=True),
}


def shown(folder, stream, tag):
    path = write_dicom(folder / "scan.dcm", np.zeros((16, 16, 3)), "RGB", np.uint8)
    scan = dcmread(path)
    scan.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    scan.PixelData, scan.PhotometricInterpretation = encaps.encapsulate([stream]), tag
    scan.save_as(path)
    return open_image(path).getpixel((8, 8))


@pytest.mark.filterwarnings("ignore:.*Photometric Interpretation")
@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL_422"])
@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_the_stream_overrules_the_tag(tmp_path, stream, tag):
    assert shown(tmp_path, stream, tag) == pytest.approx(COLOUR, abs=3)


def test_the_tag_decides_where_the_stream_says_nothing(tmp_path):
    stream = jpeg(b"", subsampling=0)
    as_stored = Image.new("RGB", (1, 1), COLOUR).convert("YCbCr").getpixel((0, 0))
    assert shown(tmp_path, stream, "YBR_FULL") == pytest.approx(COLOUR, abs=3)
    assert shown(tmp_path, stream, "RGB") == pytest.approx(as_stored, abs=3)
