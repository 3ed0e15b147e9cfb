import io
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, dcmread, encaps, uid
from pydicom.pixels import apply_color_lut, apply_windowing

from fedsight.core.errors import InputError
from fedsight.datasets.images.files import images_under
from tests.datasets.helpers import open_image, read


def write_dicom(path, pixels, photometric="MONOCHROME2", dtype=np.int16, **tags):
    scan = Dataset()
    scan.SOPClassUID = uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(np.array(pixels, dtype), photometric, 8 * np.dtype(dtype).itemsize)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
    return path


def look_up_table(descriptor=(4, 1, 8), data=(10, 20, 200, 250)):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", list(descriptor))
    table.add_new("LUTData", *(("OW", data) if isinstance(data, bytes) else ("US", list(data))))
    return [table]


def items(**tags):
    item = Dataset()
    item.update(tags)
    return [item]


def bundled(name):
    """Return one of the files that are installed with pydicom. Its own getter may download."""
    return Path(pydicom.__file__).parent / "data" / "test_files" / name


def grey_row(path):
    return np.asarray(open_image(path))[0, :, 0].tolist()


CT = {"RescaleSlope": 2, "RescaleIntercept": -1000}
# By DICOM's formula this window runs from -100 to 155, so a grey level is the value plus 100.
WINDOW = {"WindowCenter": [28, 500], "WindowWidth": [256, 10]}


@pytest.mark.parametrize(
    ("stored", "photometric", "tags", "shown"),
    [
        ([-900, -100, 0, 3000], "MONOCHROME2", WINDOW, [0, 0, 100, 255]),
        ([-900, -100, 0, 3000], "MONOCHROME1", WINDOW, [255, 255, 155, 0]),
        ([0, 460, 500, 560], "MONOCHROME2", WINDOW | CT, [0, 20, 100, 220]),
        ([-50, -40, 0, 100], "MONOCHROME2", WINDOW, [50, 60, 100, 200]),
        ([1000, 1200, 1400, 2000], "MONOCHROME2", {}, [0, 51, 102, 255]),
        ([1000, 1200, 1400, 2000], "MONOCHROME1", {}, [255, 204, 153, 0]),
        ([7, 7, 7, 7], "MONOCHROME2", {}, [0, 0, 0, 0]),
        ([0, 2, 3, 9], "MONOCHROME2", {"VOILUTSequence": look_up_table()}, [10, 20, 200, 250]),
    ],
    ids=["window", "inverted", "rescaled", "inside", "none", "none inverted", "flat", "table"],
)
def test_grey_levels_are_a_viewers(tmp_path, stored, photometric, tags, shown):
    path = write_dicom(tmp_path / "scan.dcm", [stored], photometric, **tags)
    assert np.asarray(open_image(path))[0, :, 0].tolist() == shown


def test_colour_is_kept(tmp_path):
    path = write_dicom(tmp_path / "photo.dcm", [[[200, 30, 10]] * 2], "RGB", np.uint8)
    assert open_image(path).getpixel((0, 0)) == (200, 30, 10)


def test_a_volume_and_a_huge_frame_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"head\.dcm: it is a DICOM volume of 3 frames"):
        open_image(write_dicom(tmp_path / "head.dcm", np.zeros((3, 2, 2))))
    with pytest.raises(InputError, match=r"slide\.dcm: at 10,000 × 10,000, it has more than"):
        open_image(write_dicom(tmp_path / "slide.dcm", [[0]], Rows=10_000, Columns=10_000))


def test_a_scanners_files_need_no_extension(tmp_path):
    for name in ("IM0001", "1.2.840.17", "DICOMDIR", "a.dic", "b.dicm", "CT.1.2.3.MR"):
        write_dicom(tmp_path / name, [[0, 1]])
    (tmp_path / "README").write_text("Scans. " * 50)
    (tmp_path / "counts.bin").write_bytes(np.array([8] + [0] * 99, "<i4").tobytes())
    listed = [path.name for path in images_under(tmp_path)]
    assert listed == ["1.2.840.17", "CT.1.2.3.MR", "IM0001", "a.dic", "b.dicm"]
    assert open_image(tmp_path / "IM0001").size == (2, 1)


def test_without_the_extra_no_scan_is_skipped_as_unreadable(tmp_path, monkeypatch):
    for name in ("ill", "well"):
        write_dicom(tmp_path / name / "1.dcm", [[0, 1]])
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"pip install 'fedsight\[dicom\]'"):
        read(tmp_path, skip_unreadable=True)


RAMP, WHOLE_RANGE = [0, 20, 40, 100], [0, 51, 102, 255]
GROUPS = items(PixelValueTransformationSequence=items(**CT), FrameVOILUTSequence=items(**WINDOW))
OTHER_WINDOW = items(FrameVOILUTSequence=items(WindowCenter=0, WindowWidth=900))
LEVELS = [10, 20, 200, 250]


def voi(*table):
    return {"VOILUTSequence": look_up_table(*table)}


GREY_CASES = {
    "empty rescale": (RAMP, {"RescaleSlope": None, "RescaleIntercept": None}, WHOLE_RANGE),
    "empty window": (RAMP, {"WindowCenter": None, "WindowWidth": 10}, WHOLE_RANGE),
    "empty table": (RAMP, voi((), b""), WHOLE_RANGE),
    "empty items": (RAMP, {"VOILUTSequence": items(), "ModalityLUTSequence": items()}, WHOLE_RANGE),
    "empty function": (RAMP, WINDOW | {"VOILUTFunction": ""}, [100, 120, 140, 200]),
    "empty layout": (RAMP, {"NumberOfFrames": None, "BitsStored": None}, WHOLE_RANGE),
    "cut table": (RAMP, voi((9, 0, 8), [1, 2]), WHOLE_RANGE),
    "no width": (RAMP, {"WindowCenter": 0, "WindowWidth": 0}, WHOLE_RANGE),
    "no slope": (RAMP, {"RescaleSlope": 0, "RescaleIntercept": 0}, WHOLE_RANGE),
    "window beside the values": (RAMP, {"WindowCenter": 900, "WindowWidth": 9}, WHOLE_RANGE),
    "intercept alone": (RAMP, WINDOW | {"RescaleIntercept": -100}, [0, 20, 40, 100]),
    "shared groups": ([0, 460, 560], {"SharedFunctionalGroupsSequence": GROUPS}, [0, 20, 220]),
    "the frame's own groups": (
        [0, 460, 560],
        {
            "PerFrameFunctionalGroupsSequence": GROUPS,
            "SharedFunctionalGroupsSequence": OTHER_WINDOW,
        },
        [0, 20, 220],
    ),
    "bytes as entries": ([0, 2, 3, 9], voi((4, 1, 8), bytes(LEVELS)), LEVELS),
    "words as entries": ([0, 2, 3, 9], voi((4, 1, 8), np.array(LEVELS, "<u2").tobytes()), LEVELS),
    "8 bits called 16": ([0, 2, 3, 9], voi((4, 1, 16)), LEVELS),
    "16 bits called 8": ([0, 2, 3, 9], voi((4, 1, 8), [257 * v for v in LEVELS]), LEVELS),
    "long table": ([0, 300, 1023], voi((1024, 0, 8), [v // 4 for v in range(1024)]), [0, 75, 255]),
    "negative first input": ([-9, -1, 0, 9], voi((4, 2**16 - 2, 8)), LEVELS),
    "modality table": ([0, 2], WINDOW | {"ModalityLUTSequence": look_up_table()}, [110, 120]),
    "inverse": (RAMP, {"PresentationLUTShape": "INVERSE"}, [255, 204, 153, 0]),
    "inverse said twice": (
        RAMP,
        {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
        [255, 204, 153, 0],
    ),
}


@pytest.mark.parametrize(("stored", "tags", "shown"), GREY_CASES.values(), ids=GREY_CASES)
def test_each_attribute_is_honoured_or_ignored_if_invalid(tmp_path, stored, tags, shown):
    assert grey_row(write_dicom(tmp_path / "scan.dcm", [stored], **tags)) == shown


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_are_pydicoms(tmp_path, function):
    tags = {"WindowCenter": 100, "WindowWidth": 40, "VOILUTFunction": function}
    path = write_dicom(tmp_path / "scan.dcm", [range(200)], dtype=np.uint8, **tags)
    expected = apply_windowing(np.arange(200), dcmread(path))
    assert grey_row(path) == pytest.approx(expected, abs=0.501)


@pytest.mark.parametrize(
    ("photometric", "stored", "padding", "shown"),
    [
        ("MONOCHROME2", [-2000, *RAMP], [("SS", -2000)], [0, *WHOLE_RANGE]),
        ("MONOCHROME2", [-2000, *RAMP], [("US", 63536)], [0, *WHOLE_RANGE]),
        ("MONOCHROME2", [3050, *RAMP], [("SS", 3000), ("SS", 3100)], [0, *WHOLE_RANGE]),
        ("MONOCHROME1", [-2000, *RAMP], [("SS", -2000)], [0, 255, 204, 153, 0]),
        ("MONOCHROME2", [5, 5], [("SS", 5)], [0, 0]),
    ],
    ids=["value", "unsigned", "range", "inverted", "nothing else"],
)
def test_padding_is_black_and_no_part_of_the_range(tmp_path, photometric, stored, padding, shown):
    scan = dcmread(path := write_dicom(tmp_path / "scan.dcm", [stored], photometric))
    for keyword, value in zip(("Value", "RangeLimit"), padding, strict=False):
        scan.add_new(f"PixelPadding{keyword}", *value)
    scan.save_as(path)
    assert grey_row(path) == shown


@pytest.mark.parametrize(
    ("tags", "size"),
    [
        ({"PixelSpacing": [0.4, 0.2]}, (4, 8)),
        ({"ImagerPixelSpacing": [0.1, 0.3]}, (12, 4)),
        ({"PixelAspectRatio": [3, 2], "PixelSpacing": [0, 0]}, (4, 6)),
        ({"PixelAspectRatio": [1, 100_000]}, (4, 4)),
        (
            {
                "SharedFunctionalGroupsSequence": items(
                    PixelMeasuresSequence=items(PixelSpacing=[2, 1])
                )
            },
            (4, 8),
        ),
    ],
)
def test_pixels_are_made_square(tmp_path, tags, size):
    assert open_image(write_dicom(tmp_path / "scan.dcm", np.eye(4), **tags)).size == size


@pytest.mark.parametrize("bits_stored", [12, 16])
def test_12_bit_colour_keeps_its_levels(tmp_path, bits_stored):
    tags = {"BitsStored": bits_stored, "PlanarConfiguration": None}
    path = write_dicom(tmp_path / "photo.dcm", [[[4095, 819, 0]] * 2], "RGB", np.uint16, **tags)
    assert open_image(path).getpixel((0, 0)) == (255, 51, 0)


def test_a_palette_is_pydicoms():
    scan = dcmread(path := bundled("examples_palette.dcm"))
    assert abs(open_image(path) - apply_color_lut(scan.pixel_array, scan) / 257).max() <= 0.5


@pytest.mark.parametrize("form", ["no preamble", "no mark", "implicit", "explicit", "big-endian"])
def test_a_file_needs_no_preamble(tmp_path, form):
    path = write_dicom(tmp_path / "IM1", [RAMP], dtype=np.uint8)
    if form.startswith("no "):
        path.write_bytes(path.read_bytes()[128 if form == "no preamble" else 132 :])
    else:
        scan = Dataset()
        scan.update({element.keyword: element.value for element in dcmread(path)})
        scan.save_as(path, implicit_vr=form == "implicit", little_endian=form != "big-endian")
    assert list(images_under(tmp_path)) == [path]
    assert grey_row(path) == WHOLE_RANGE


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_large_scan_is_put_together_from_its_strips(tmp_path, syntax):
    stored = np.repeat(np.arange(1021), 1100).reshape(1021, 1100)
    scan = dcmread(path := write_dicom(tmp_path / "scan.dcm", stored))
    scan.file_meta.TransferSyntaxUID = syntax
    scan.save_as(path)
    assert abs(np.asarray(open_image(path))[..., 0] - stored / 4).max() <= 0.5


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"),
        ("MR_small_jp2klossless.dcm", "MR_small.dcm"),
        ("MR_small_RLE.dcm", "MR_small.dcm"),
        ("MR_small_bigendian.dcm", "MR_small.dcm"),
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm"),
    ],
)
def test_lossless_compression_changes_nothing(name, plain):
    assert open_image(bundled(name)) == open_image(bundled(plain))


def test_12_bit_jpeg_looks_like_its_jpeg_2000_twin():
    one, other = (np.ravel(open_image(bundled(n))) for n in ("JPGExtended.dcm", "JPEG2000.dcm"))
    assert np.corrcoef(one, other)[0, 1] > 0.95


def test_a_file_that_crashes_the_decoder_is_only_unreadable(tmp_path):
    scan = dcmread(intact := bundled("MR_small_jpeg_ls_lossless.dcm"))
    scan.Rows *= 2
    scan.save_as(tmp_path / "tall.dcm")
    with pytest.raises(InputError, match=r'tall\.dcm: its "JPEG-LS Lossless .* are damaged'):
        open_image(tmp_path / "tall.dcm")
    assert open_image(intact).size == (64, 64)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_volume_that_does_not_say_so_is_refused(tmp_path):
    with pytest.raises(InputError, match="volume of 3 frames"):
        open_image(write_dicom(tmp_path / "head.dcm", np.zeros((3, 2, 2)), NumberOfFrames=None))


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


def shown_jpeg(folder, stream, tag):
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
    assert shown_jpeg(tmp_path, stream, tag) == pytest.approx(COLOUR, abs=3)


def test_the_tag_decides_where_the_stream_says_nothing(tmp_path):
    stream = jpeg(b"", subsampling=0)
    as_stored = Image.new("RGB", (1, 1), COLOUR).convert("YCbCr").getpixel((0, 0))
    assert shown_jpeg(tmp_path, stream, "YBR_FULL") == pytest.approx(COLOUR, abs=3)
    assert shown_jpeg(tmp_path, stream, "RGB") == pytest.approx(as_stored, abs=3)
