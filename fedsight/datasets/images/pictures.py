"""The formats that Pillow reads, and the cases in which it alone would refuse or misread them."""

import io
import re
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.ExifTags import Base as Tag

from fedsight.datasets.images.pixels import Pixels, bits_in_use, stretched, top_8_bits
from fedsight.datasets.images.reader import (
    CUT_OFF,
    MAX_FRAMES,
    Frames,
    Geometry,
    StillReader,
    not_a_still,
)
from fedsight.datasets.images.scales import BY_DEPTH, Rescale, sampled
from fedsight.datasets.images.volumes import MAX_VOXELS

T = TypeVar("T")

# The model's own filter still does the last halving, so the decoder's coarser one barely shows.
OVERSAMPLING = 2
# Under an alpha channel that stays below this, nobody could see the picture.
_FAINTEST_ALPHA = 32
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A camera's JPEG may have a second picture too, but that is a preview or a map of depth.
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
# How ImageJ, OME and tifffile describe a stack on its first page.
_STACK_DESCRIPTION = re.compile(r'images=|<OME|"shape"')

# Values of TIFF's tags.
_WHITE_IS_ZERO = 0
_SEPARATE_PLANES = 2
_ALPHA_SAMPLES = {1, 2}
_PREVIEW_OR_MASK = 0b101

# Removing metadata takes a few copies of a file in memory.
_LARGEST_COPY = 2**28
_TIFF_STARTS = (b"II*\0", b"MM\0*")
_TIFF_RESOLUTIONS = (Tag.XResolution, Tag.YResolution)
_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_JPEG_SCAN = 0xDA
# Comments and application segments, but for Adobe's, which says how colours are coded.
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE} - {0xEE}

# Pillow's names for the ways in which a file holds 16-bit colour, such as "RGB;16B".
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA|[RGBA]);16[BLN]")


class PictureReader(StillReader):
    """A file that Pillow reads. A large JPEG is decoded at a half, a quarter or an eighth."""

    suffixes = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff"),
        *(".webp", ".avif", ".bmp", ".gif", ".pgm", ".ppm", ".jp2"),
    )

    def __init__(self, file: BinaryIO, wanted_side: int | None) -> None:
        self._file, self._wanted_side, self._exif = file, wanted_side, b""
        self._despite_metadata(self._open)

    def picture(self, rescale: Rescale) -> Image.Image:
        """Decode the picture, which is the first frame of an animation."""
        if self._stored.format == "TIFF" and len(self._pages) > 1:
            raise not_a_still(f"TIFF stack of {len(self._pages)} frames")

        def decode() -> Image.Image:
            if _has_deep_colour(self._stored):
                return _read_deep_colour(self._file, self._stored, rescale)
            return as_seen(self._stored, rescale)

        return self._despite_metadata(decode)

    def frames(self, numbers: Sequence[int]) -> Frames:
        """Decode some pages or frames, and the last, which shows whether the file is whole."""
        if self._is_broken:
            raise ValueError(CUT_OFF)
        with Image.open(self._file) as stored:
            # An animation's frames build on each other, so all of them are decoded.
            pixels = stored.width * stored.height * len(self._pages)
            if stored.format in _ANIMATIONS and pixels > MAX_VOXELS:
                raise ValueError(f"its frames have more than the limit of {MAX_VOXELS:,} pixels")
            if _has_deep_colour(stored):
                raise ValueError("it is a stack in 16-bit colour; save it in grey or with 8 bits")
            layout = stored.size, stored.mode.startswith(("I", "F"))
            for number in sorted({*numbers, len(self._pages) - 1}):
                stored.seek(self._pages[number])
                is_deep = stored.mode.startswith(("I", "F"))
                if (stored.size, is_deep) != layout:
                    raise ValueError("its pages differ in size or depth; save each by itself")
                values = np.asarray(stored, np.float32) if is_deep else np.asarray(as_seen(stored))
                if is_deep and _is_negative(stored):
                    values = -values
                if number in numbers:
                    yield number, values

    def _open(self) -> None:
        self._stored = stored = Image.open(self._file)
        self._pages, self._is_broken = _pages_of(self._file, stored)
        self.geometry = Geometry(*stored.size, len(self._pages) + self._is_broken)
        if self._exif:
            stored.info["exif"] = self._exif
        whole = stored.width * stored.height
        if self._wanted_side:
            stored.draft(None, (OVERSAMPLING * self._wanted_side,) * 2)
        # A progressive JPEG is held whole while it is decoded, however small the result.
        self.pixels_held = whole if stored.info.get("progressive") else stored.width * stored.height

    def _despite_metadata(self, step: Callable[[], T]) -> T:
        """Take a step again without metadata, as Pillow gives up over one malformed comment."""
        try:
            return step()
        except MemoryError:
            raise
        except Exception:
            if not (parts := _without_metadata(self._file)):
                raise
        self._file, self._exif = io.BytesIO(parts[0]), parts[1]
        self._open()
        return step()


def as_seen(stored: Image.Image, rescale: Rescale = BY_DEPTH) -> Image.Image:
    """Return an upright copy of an image, in 8-bit RGB."""
    stored.load()  # This turns a TIFF upright already, and may find a PNG's EXIF.
    is_deep = stored.mode.startswith(("I", "F"))
    image = _deep_grey_to_8_bits(stored, rescale) if is_deep else stored
    return _turned(_to_rgb(image), _turn_of(stored))


def _tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _pages_of(file: BinaryIO, stored: Image.Image) -> tuple[list[int], bool]:
    """Return the numbers of a file's frames, and whether it lacks some.

    A TIFF's thumbnails and masks are none, and neither are a pyramid's smaller levels.
    """
    found = [0]
    if stored.format in _ANIMATIONS:
        is_animated = False
        with suppress(Exception):  # What follows a still picture need not make sense.
            if is_animated := getattr(stored, "is_animated", False):
                with Image.open(file) as frames:
                    return list(range(min(getattr(frames, "n_frames", 1), MAX_FRAMES + 1))), False
        return found, is_animated
    if stored.format == "TIFF" and getattr(stored, "is_animated", False):
        try:
            with Image.open(file) as pages:
                for number in range(1, MAX_FRAMES + 1):
                    pages.seek(number)
                    is_aside = _tiff_tags(pages).get(Tag.NewSubfileType, 0) & _PREVIEW_OR_MASK
                    is_smaller = pages.width < stored.width and pages.height < stored.height
                    found += [] if is_aside or is_smaller else [number]
        except EOFError:
            pass
        except Exception:  # Unless it is a stack, this is a part of the file that is not needed.
            description = str(_tiff_tags(stored).get(Tag.ImageDescription))
            return found, len(found) > 1 or bool(_STACK_DESCRIPTION.search(description))
    return found, False


def _turn_of(stored: Image.Image) -> Image.Transpose | None:
    """Return the turn that EXIF asks for. Pillow's own function also parses every other tag."""
    with suppress(Exception):  # EXIF that cannot be parsed says nothing.
        return _TO_UPRIGHT.get(stored.getexif().get(Tag.Orientation, 1))
    return None


def _turned(copy: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    copy.info = {}  # With its EXIF, it could be turned a second time.
    return copy if turn is None else copy.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data or _has_other_fourth_channel(image):
        return image.convert("RGB")
    return _on_page(image if image.mode == "RGBA" else image.convert("RGBA"))


def _has_other_fourth_channel(image: Image.Image) -> bool:
    """Tell whether what Pillow takes for alpha is, say, infrared: a TIFF has to declare alpha."""
    if image.mode != "RGBA" or not (tags := _tiff_tags(image)):
        return False
    return _ALPHA_SAMPLES.isdisjoint(tags.get(Tag.ExtraSamples, ()))


def _on_page(image: Image.Image) -> Image.Image:
    """Return an RGBA image on white, or in whichever way keeps it from vanishing."""
    *colours, (_, most_opaque) = np.array(image.getextrema())
    if most_opaque < _FAINTEST_ALPHA and any(low < high for low, high in colours):
        return image.convert("RGB")  # The channel is padding, or a mask of small numbers.
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    if most_opaque and np.min(page.getextrema()) == 255:
        page.paste("black", (0, 0, *page.size))
        page.paste(image, mask=image)
    return page


def _deep_grey_to_8_bits(image: Image.Image, rescale: Rescale) -> Image.Image:
    """Scale deep grey pixels. Pillow's own conversion clips at 255, which turns a scan white."""
    pixels, tags = np.asarray(image), _tiff_tags(image)
    lowest, highest = float(pixels.min()), float(pixels.max())
    if image.mode == "F" or highest - min(lowest, 0) >= 2**16:
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if scale := rescale([sampled(pixels)]):
        grey = stretched(pixels, *scale)
    elif lowest < 0:
        grey = stretched(pixels, lowest, highest)
    else:
        is_packed = tags.get(Tag.BitsPerSample) == (12,)
        grey = top_8_bits(pixels, 12 if is_packed else bits_in_use(pixels))
    return ImageOps.invert(grey) if _is_negative(image) else grey


def _is_negative(deep: Image.Image) -> bool:
    """Read a tag of a TIFF that Pillow honours at 8 bits, but not at 16."""
    return bool(_tiff_tags(deep).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO)


def _has_deep_colour(stored: ImageFile.ImageFile) -> bool:
    if stored.mode not in ("RGB", "RGBA") or stored.format not in ("PNG", "TIFF", "PPM"):
        return False
    return bool(stored.tile and _DEEP_COLOUR.fullmatch(_layout(stored, stored.tile[0])[1]))


def _layout(stored: ImageFile.ImageFile, tile: Any) -> tuple[str, str, list[Any]]:
    """Return the decoder for a part of a file, the layout of its bytes, and other arguments."""
    layout, *others = [tile.args] if isinstance(tile.args, str) else tile.args
    if tile.codec_name == "ppm" and others == [2**16 - 1]:
        return "raw", f"{layout};16B", []
    tags = _tiff_tags(stored)
    if len(layout) == 1 and 16 in tags.get(Tag.BitsPerSample, ()):
        # Pillow would take each byte of an uncompressed TIFF's separate planes for a pixel.
        layout += ";16L" if getattr(tags, "prefix", None) == b"II" else ";16B"
    return tile.codec_name, layout, others


def _read_deep_colour(file: BinaryIO, stored: ImageFile.ImageFile, rescale: Rescale) -> Image.Image:
    """Scale 16-bit colour, of which Pillow keeps only the high bytes. Those may all be near 0."""
    planes, turn = _deep_planes(file, stored)
    alpha = planes.pop() if stored.mode == "RGBA" else None
    bits = max(map(bits_in_use, planes))
    if bits < 14 and _hides_low_bytes(stored):
        raise ValueError(
            "its compressed colour planes use few of their 16 bits, and would lose their detail; "
            "save it uncompressed or with 8 bits"
        )
    scale = rescale([sampled(plane) for plane in planes[:3]])
    channels = (planes.pop(0) for _ in range(3))
    image = Image.merge(
        "RGB", [stretched(c, *scale) if scale else top_8_bits(c, bits) for c in channels]
    )
    if alpha is not None and not _has_other_fourth_channel(stored):
        image.putalpha(top_8_bits(alpha, bits_in_use(alpha)))
    return _turned(_to_rgb(image), turn)


def _deep_planes(
    file: BinaryIO, stored: ImageFile.ImageFile
) -> tuple[list[Pixels], Image.Transpose | None]:
    """Return each channel's 16-bit values, and the turn that makes them upright."""
    high = _one_byte_of_each(file, low=False)
    high.info |= stored.info
    turn = _turn_of(high) if stored.format == "PNG" else None  # A TIFF is upright already.
    planes = [np.asarray(high.getchannel(band), np.uint16) << 8 for band in high.getbands()]
    del high
    if not _hides_low_bytes(stored):
        low = _one_byte_of_each(file, low=True)
        bands = "GGGA" if _layout(stored, stored.tile[0])[1] == "LA;16B" else low.getbands()
        for plane, band in zip(planes, bands, strict=True):
            plane |= np.asarray(low.getchannel(band))
    return planes, turn


def _hides_low_bytes(stored: ImageFile.ImageFile) -> bool:
    """Tell whether Pillow unpacks a file in its own way, whatever layout it is told."""
    is_planar = _tiff_tags(stored).get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
    return is_planar and stored.tile[0].codec_name == "libtiff"


def _one_byte_of_each(file: BinaryIO, low: bool) -> Image.Image:
    """Decode each value's high byte. Told the opposite byte order, Pillow gives the low one."""
    with Image.open(file) as stored:
        for position, tile in enumerate(stored.tile):
            decoder, layout, others = _layout(stored, tile)
            is_big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
            layout = layout[:-1] + ("B" if is_big_endian != low else "L")
            if layout == "LA;16L":  # Pillow lacks it. As RGBA, the low bytes land in G and A.
                layout = "RGBA"
            stored.tile[position] = tile._replace(codec_name=decoder, args=(layout, *others))
        stored.load()
        return stored


def _without_metadata(file: BinaryIO) -> tuple[bytes, bytes] | None:
    """Return a file with only what its pixels need, and its EXIF. None if nothing would change."""
    if file.seek(0, io.SEEK_END) > _LARGEST_COPY:
        return None
    file.seek(0)
    content = file.read()
    if content.startswith(_TIFF_STARTS):
        parts = [("pixels", _tiff_without_resolution(content))]
    elif content.startswith(_PNG_START):
        parts = list(_png_parts(content))
    elif content.startswith(_JPEG_START):
        parts = list(_jpeg_parts(content))
    else:
        return None
    bare = b"".join(part for kind, part in parts if kind == "pixels")
    exif = next((part for kind, part in parts if kind == "exif"), b"")
    return (bare, exif) if bare != content else None


def _tiff_without_resolution(content: bytes) -> bytes:
    """Empty the only descriptive tags that Pillow computes with."""
    order, edited = "<" if content.startswith(b"II") else ">", bytearray(content)
    with suppress(struct.error):
        (directory,) = struct.unpack_from(f"{order}I", content, 4)
        (entries,) = struct.unpack_from(f"{order}H", content, directory)
        for start in range(directory + 2, directory + 2 + 12 * entries, 12):
            if struct.unpack_from(f"{order}H", content, start)[0] in _TIFF_RESOLUTIONS:
                struct.pack_into("I", edited, start + 4, 0)  # The number of its values.
    return bytes(edited)


def _png_parts(content: bytes) -> Iterator[tuple[str, bytes]]:
    yield "pixels", _PNG_START
    start = len(_PNG_START)
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        if not name.isalpha():
            return
        end = start + 12 + length
        if name in _PNG_PIXEL_CHUNKS:
            yield "pixels", content[start:end]
        elif name == b"eXIf":
            yield "exif", content[start + 8 : end - 4]
        start = end


def _jpeg_parts(content: bytes) -> Iterator[tuple[str, bytes]]:
    yield "pixels", _JPEG_START
    start = len(_JPEG_START)
    while start + 4 <= len(content):
        lead, marker, length = struct.unpack_from(">BBH", content, start)
        if lead != 0xFF or marker == _JPEG_SCAN:
            break
        end = start + 2 + length
        if marker not in _JPEG_METADATA:
            yield "pixels", content[start:end]
        elif content.startswith(b"Exif\0\0", start + 4):
            yield "exif", content[start + 4 : end]
        start = end
    yield "pixels", content[start:]
