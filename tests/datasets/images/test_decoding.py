import io
import os
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedsight.core.errors import InputError, OutOfMemoryError
from fedsight.datasets.images import decoding
from fedsight.datasets.images.decoding import PixelBudget, content_digest, with_frames
from fedsight.datasets.images.pictures import as_seen
from fedsight.models.embedding import library_versions
from tests.datasets.helpers import open_image, read

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def png_chunk(name, data):
    return struct.pack(">I4s", len(data), name) + data + struct.pack(">I", zlib.crc32(name + data))


def deep_png(values):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())


def colour_tiff(values, order="<", deflate=False, planar=False, more_tags=()):
    """Nor can it write separate planes, or a fourth channel that it does not declare."""
    height, width, channels = values.shape
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [plane.astype(values.dtype.newbyteorder(order)).tobytes() for plane in planes]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = [len(strip) for strip in strips]
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 262: [2]}
    tags |= {259: [8 if deflate else 1], 277: [channels], 284: [1 + planar], **dict(more_tags)}
    tags |= {273: 8 + np.cumsum([0, *lengths[:-1]]), 279: lengths}
    body, directory = b"".join(strips), struct.pack(f"{order}H", len(tags))
    for tag, numbers in sorted(tags.items()):
        data = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(data) > 4:
            data, body = struct.pack(f"{order}I", 8 + len(body)), body + data
        directory += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), data)
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + directory + bytes(4)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def seen(tmp_path):
    def decode(content):
        (tmp_path / "image").write_bytes(content)
        return np.asarray(open_image(tmp_path / "image"))

    return decode


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (4, 4), 90), (90, 90, 90)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 255)), (0, 0, 0)),
        (Image.new("RGB", (4, 4), "red").quantize(), (255, 0, 0)),
        (Image.fromarray(np.full((4, 4), 2**15, np.uint16)), (128, 128, 128)),
        (Image.fromarray(np.full((4, 4), 2**11, np.uint16)), (128, 128, 128)),
    ],
    ids=["grey", "clear", "opaque", "palette", "16-bit", "12-bit"],
)
def test_pixels_are_those_that_a_person_sees(tmp_path, image, colour):
    image.save(tmp_path / "image.png")
    assert open_image(tmp_path / "image.png").getpixel((0, 0)) == colour


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), (255, 0, 0)),
        ("cmyk.tif", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
        ("a.webp", Image.new("RGB", (8, 8), (200, 100, 50)), (200, 100, 50)),
        ("a.bmp", Image.new("RGB", (8, 8), (200, 100, 50)), (200, 100, 50)),
        ("one-bit.tif", Image.new("1", (8, 8), 1), (255, 255, 255)),
    ],
)
def test_other_formats_keep_their_colours(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize(
    ("name", "values", "dtype", "options", "shown"),
    [
        ("a.png", [0, 2**14, 65535], "<u2", {}, [0, 64, 255]),
        ("a.tif", [0, 2**14, 65535], "<u2", {}, [0, 64, 255]),
        ("big-endian.tif", [0, 2**14, 65535], ">u2", {}, [0, 64, 255]),
        ("white-is-zero.tif", [0, 2**14, 65535], "<u2", {"tiffinfo": {262: 0}}, [255, 191, 0]),
        ("a.pgm", [0, 2**14, 65535], "<u2", {}, [0, 64, 255]),
        ("signed.tif", [-1000, -600, 1000], "<i4", {}, [0, 51, 255]),
    ],
)
def test_deep_pixels_are_scaled(tmp_path, name, values, dtype, options, shown):
    Image.fromarray(np.array([values], dtype)).save(tmp_path / name, **options)
    assert np.asarray(open_image(tmp_path / name))[0, :, 0].tolist() == shown


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "page"), [(0, 255), (255, 0)])
def test_strokes_on_a_clear_background_stay_visible(tmp_path, mode, ink, page):
    image = Image.fromarray(np.array([[[ink] * 3 + [255], [ink] * 3 + [0]]], np.uint8))
    image.convert(mode).save(tmp_path / "sketch.png")
    assert np.asarray(open_image(tmp_path / "sketch.png"))[0, :, 0].tolist() == [ink, page]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    path = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)  # Decoding it would find that the pixels are missing.
    with pytest.raises(InputError, match=r"huge\.png: .*more than the limit of 80,000,000 pixels"):
        open_image(path)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "image.jpg", exif=exif)
    assert open_image(tmp_path / "image.jpg").size == (4, 8)


@pytest.mark.parametrize("kept_bytes", [0, 10, 200])
def test_a_cut_file_is_named(tmp_path, kept_bytes):
    path = tmp_path / "cut.png"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"Cannot read .*cut\.png: .* Replace the file"):
        open_image(path)


def test_a_hot_pixel_does_not_darken_a_12_bit_scan(tmp_path):
    pixels = np.full((64, 64), 3000, np.uint16)
    pixels[0, 0] = 4096
    Image.fromarray(pixels).save(tmp_path / "scan.png")
    seen = open_image(tmp_path / "scan.png")
    assert (seen.getpixel((0, 0))[0], seen.getpixel((9, 9))[0]) == (255, 187)


def test_a_sliver_is_refused_before_it_is_scaled_up(tmp_path):
    Image.new("L", (1, 50_000)).save(tmp_path / "sliver.png")
    with pytest.raises(InputError, match="200 times as long as wide"):
        open_image(tmp_path / "sliver.png")


DEEP_FORMATS = {
    "png": deep_png,
    "ppm": lambda values: b"P6 8 6 65535 " + values.astype(">u2").tobytes(),
    "tiff": colour_tiff,
    "big-endian tiff": lambda values: colour_tiff(values, ">"),
    "deflated tiff": lambda values: colour_tiff(values, deflate=True),
    "deflated big-endian tiff": lambda values: colour_tiff(values, ">", deflate=True),
    "planar tiff": lambda values: colour_tiff(values, planar=True),
    "planar big-endian tiff": lambda values: colour_tiff(values, ">", planar=True),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", DEEP_FORMATS)
def test_colour_of_any_depth_in_16_bits_keeps_its_levels(seen, kind, bits):
    values = COLOURS.astype(np.uint16) << (bits - 8)
    assert np.array_equal(seen(DEEP_FORMATS[kind](values)), COLOURS)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("channels", "has_alpha"), [(1, False), (1, True), (3, True)])
def test_so_do_grey_and_alpha(seen, channels, has_alpha, bits):
    levels = np.dstack([COLOURS[..., :channels], *[COLOURS[::-1, :, 0]] * has_alpha])
    expected = seen(saved(Image.fromarray(levels.squeeze()), "PNG"))
    assert np.array_equal(seen(deep_png(levels.astype(np.uint16) << (bits - 8))), expected)


def test_compressed_planes_are_refused_only_if_they_would_be_dark(seen):
    values = COLOURS.astype(np.uint16)
    assert np.array_equal(seen(colour_tiff(values << 8, deflate=True, planar=True)), COLOURS)
    with pytest.raises(InputError, match="save it uncompressed"):
        seen(colour_tiff(values << 4, deflate=True, planar=True))


def test_deep_colour_is_turned_upright_once(seen):
    values, exif = COLOURS.astype(np.uint16) << 4, Image.Exif()
    exif[274] = 6
    png = deep_png(values)
    png = png[:33] + png_chunk(b"eXIf", exif.tobytes()[6:]) + png[33:]
    for content in (png, colour_tiff(values, deflate=True, more_tags={274: [6]})):
        assert np.array_equal(seen(content), np.rot90(COLOURS, -1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("tags", [{}, {338: [0]}], ids=["undeclared", "unspecified"])
def test_a_tiffs_fourth_channel_is_not_alpha_unless_it_says_so(seen, tags, dtype):
    values = np.dstack([COLOURS, COLOURS[::-1, :, 0]]).astype(dtype)
    assert np.array_equal(seen(colour_tiff(values, more_tags=tags)), COLOURS)
    assert seen(colour_tiff(values, more_tags={338: [2]})).mean() > COLOURS.mean() + 30


@pytest.mark.parametrize("highest", [0, 1])
def test_alpha_that_would_hide_the_whole_picture_is_ignored(seen, highest):
    values = np.dstack([COLOURS, highest * np.eye(6, 8, dtype=np.uint8)])
    assert np.array_equal(seen(saved(Image.fromarray(values), "PNG")), COLOURS)


def test_true_alpha_is_composed_on_white(seen):
    grey, alpha = np.indices((256, 256), np.uint8)
    image = Image.fromarray(np.dstack([grey, grey, grey, alpha]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert np.array_equal(seen(saved(image, "PNG")), expected.convert("RGB"))


@pytest.mark.parametrize(
    ("others", "is_stack"),
    [([(8, 6)], True), ([(4, 3), (8, 6)], True), ([(16, 12)], True), ([(4, 3), (2, 1)], False)],
    ids=["stack", "stack with thumbnails", "thumbnail first", "pyramid"],
)
def test_a_tiff_stack_is_refused_but_not_a_pyramid(seen, others, is_stack):
    pages = [Image.new("RGB", size) for size in others]
    content = saved(Image.fromarray(COLOURS), "TIFF", save_all=True, append_images=pages)
    if is_stack:
        with pytest.raises(InputError, match="image: it is a TIFF stack"):
            seen(content)
    else:
        assert np.array_equal(seen(content), COLOURS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_pillows(seen, kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = saved(Image.fromarray(COLOURS), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(seen(content), expected)
    assert np.array_equal(as_seen(as_seen(Image.open(io.BytesIO(content)))), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "position", "metadata"),
    [
        ("JPEG", 2, b""),
        ("JPEG", 2, b"\xff\xe0\0\x07JFIF\0"),
        ("JPEG", 2, b"\xff\xe2\0\x0eICC_PROFILE\0"),
        ("PNG", 33, png_chunk(b"tEXt", b"Author\0A")[:-4] + bytes(4)),
        ("PNG", 33, png_chunk(b"pHYs", b"\0")),
        ("PNG", -12, png_chunk(b"zTXt", b"Notes\0\0" + zlib.compress(bytes(2**21)))),
    ],
    ids=["resolution", "cut JFIF", "cut profile", "checksum", "cut pHYs", "long text"],
)
def test_malformed_metadata_changes_nothing(seen, kind, position, metadata):
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", 282, 2, 3, 0x3237)
    image, exif = Image.fromarray(COLOURS), b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4)
    content = saved(image, kind, exif=exif)
    content = content[:position] + metadata + content[position:]
    assert np.array_equal(seen(content), np.rot90(seen(saved(image, kind)), -1))
    with pytest.raises(InputError):
        seen(content[: content.rindex(b"IDAT" if kind == "PNG" else b"\xff\xda") + 20])


def test_exif_that_cannot_be_parsed_says_nothing(seen):
    content = saved(Image.fromarray(COLOURS), "PNG", exif=b"Exif\0\0not a directory")
    assert np.array_equal(seen(content), COLOURS)


def test_a_pipe_is_refused_without_being_opened(tmp_path):
    for name in ("cat/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir()
        Image.fromarray(COLOURS).save(tmp_path / name)
    os.mkfifo(pipe := tmp_path / "cat/x.png")
    os.mkfifo(tmp_path / "cat/IM0001")
    (tmp_path / "all.csv").write_text("path,label\ncat/1.png,a\ndog/2.png,b\ncat/x.png,a\n")
    for reader in (open_image, content_digest):
        with pytest.raises(InputError, match=r"x\.png: it is a pipe, not a file"):
            reader(pipe)
    for data in (tmp_path, tmp_path / "all.csv"):
        assert read(data, skip_unreadable=True).skipped == (pipe,)


def test_a_pipe_that_the_shell_hands_over_is_read():
    outlet, inlet = os.pipe()
    with os.fdopen(inlet, "wb") as file:
        file.write(saved(Image.fromarray(COLOURS), "PNG"))
    with os.fdopen(outlet):
        assert np.array_equal(open_image(Path(f"/dev/fd/{outlet}")), COLOURS)


def test_threads_hold_as_many_images_as_fit_the_budget(tmp_path, monkeypatch):
    Image.new("L", (10, 10)).save(tmp_path / "a.png")
    monkeypatch.setattr(decoding, "_budget", PixelBudget(250))
    pair, held = threading.Barrier(2, timeout=60), []

    def use(image):
        held.append(image)
        pair.wait()
        count = len(held)
        pair.wait()
        held.pop()
        return count

    with ThreadPoolExecutor(8) as threads:
        assert (
            list(threads.map(with_frames, [tmp_path / "a.png"] * 16, [use] * 16, [1] * 16))
            == [[2]] * 16
        )


def test_want_of_memory_is_not_the_files_fault_and_only_the_log_names_it(tmp_path, caplog):
    Image.new("L", (4, 4)).save(tmp_path / "patient.png")
    with pytest.raises(OutOfMemoryError, match="fewer pixels") as failure:
        with_frames(tmp_path / "patient.png", lambda image: bytearray(2**58), 1)
    assert "patient.png" in caplog.text
    assert "patient.png" not in str(failure.value)


def test_cached_features_are_keyed_by_the_way_of_decoding():
    assert f"decoding=={decoding.DECODING_VERSION}" in library_versions().split()


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiffs_malformed_resolution_changes_nothing(seen, compression):
    options = {"compression": compression, "resolution": 72, "resolution_unit": 3}
    content = saved(Image.fromarray(COLOURS), "TIFF", **options)
    as_number, as_text = struct.pack("<HHI", 282, 5, 1), struct.pack("<HHI", 282, 2, 8)
    assert as_number in content
    assert np.array_equal(seen(content.replace(as_number, as_text)), COLOURS)
