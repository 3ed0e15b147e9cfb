"""A DICOM file, shown as a viewer shows it. Sections cited are those of the standard's PS3.3.

Only the pixels and their layout have to be valid. Any other attribute that is empty or malformed
counts as absent.
"""

import io
import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self

import numpy as np
from PIL import Image

from fedsight.core.errors import require_extra
from fedsight.datasets.images.pixels import (
    LONGEST_PIXEL,
    Pixels,
    bits_in_use,
    rendered,
    stretched,
    strips,
)
from fedsight.datasets.images.reader import CUT_OFF, Frames, Geometry, StillReader, not_a_still
from fedsight.datasets.images.scales import Rescale, sampled
from fedsight.datasets.images.volumes import Volume

if TYPE_CHECKING:
    from pydicom import Dataset

Transform = Callable[[Pixels], Pixels]

_PREAMBLE_BYTES = 128
_MARK = b"DICM"
# A data set begins with the group of the file's own attributes, or with the one that identifies it.
_FIRST_GROUPS = {0x0002, 0x0008}
_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# Each gives a pixel's height and then its width.
_PIXEL_SHAPES = (
    "PixelSpacing",
    "ImagerPixelSpacing",
    "NominalScannedPixelSpacing",
    "PixelAspectRatio",
)
_AXIAL = [1.0, 0, 0, 0, 1, 0]
_UNDEFINED_LENGTH = 2**32 - 1
# Their pictures are shadows of the whole body part, whatever position a file gives them.
_PROJECTIONS = {"CR", "DX", "MG"}


class Place(NamedTuple):
    """Where a slice lies: its three axes, how far it is along the first, and its turn in time."""

    directions: Pixels
    depth: float
    turn: float

    @property
    def facing(self) -> tuple[float, ...]:
        """What parallel slices have in common."""
        return tuple(self.directions.round(1).flat)


class DicomReader(StillReader):
    """A DICOM file. It needs the extra `dicom`."""

    suffixes = (".dcm", ".dicom")

    def __init__(self, file: BinaryIO, wanted_side: int | None) -> None:
        require_extra("dicom", "pydicom", "Reading DICOM")
        self._scan = scan = _read_attributes(file)
        if not any(keyword in scan for keyword in _PIXEL_DATA):
            raise ValueError("it is a DICOM file without an image")
        for keyword in ("Rows", "Columns", "BitsAllocated"):
            if _number(scan, keyword, 0) < 1:
                raise ValueError(
                    f"its pixels cannot be laid out without a valid {keyword} attribute"
                )
        self._count = frames = max(int(_number(scan, "NumberOfFrames", 1)), 1)
        self.geometry = Geometry(scan.Columns, scan.Rows, frames, _pixel_shape(scan))
        self.pixels_held = max(math.prod(self.geometry.in_square_pixels), scan.Columns * scan.Rows)
        self.modality = self.text("Modality").replace("OT", "")  # "Other" tells nothing.
        self._file, self._per_frame = file, _items(scan, "PerFrameFunctionalGroupsSequence")
        self._keyword = next(keyword for keyword in _PIXEL_DATA if keyword in scan)
        self._pixel_data: Any = scan.get_item(self._keyword, keep_deferred=True)
        self._volume = None
        if frames > 1 and len(self._per_frame) == frames:
            places = [place for number in range(frames) if (place := self.place(number))]
            if len(places) == frames and len({place.facing for place in places}) == 1:
                self._volume = self.stacked(places, self.values)
                self.geometry = self._volume.geometry

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Look for DICOM's mark or, as older archives lack it, for two attributes in order."""
        if start.startswith(_MARK, _PREAMBLE_BYTES):
            return True
        start = start.removeprefix(_MARK)
        for order in "<>":
            with suppress(struct.error):
                group, element, kind, length = struct.unpack_from(f"{order}HH2sH", start)
                if not (kind.isalpha() and kind.isupper()):
                    (length,) = struct.unpack_from(f"{order}I", start, 4)
                elif kind == b"OB":
                    length = 4 + struct.unpack_from(f"{order}I", start, 8)[0]
                second = struct.unpack_from(f"{order}HH", start, 8 + length)
                if {group, second[0]} <= _FIRST_GROUPS and second > (group, element):
                    return True
        return False

    @staticmethod
    def kind_of(path: Path) -> str:
        """Return the SOP class in the header of a file that may be damaged, or else ""."""
        from pydicom.filereader import read_file_meta_info

        with suppress(Exception):
            kind = read_file_meta_info(path).MediaStorageSOPClassUID
            return str(kind) if kind.type == "SOP Class" else ""
        return ""

    def picture(self, rescale: Rescale) -> Image.Image:
        """Decode the one frame. There may be more than the header says."""
        from fedsight.datasets.images.dicom_codecs import stored_values

        if self.geometry.frames > 1:
            raise not_a_still(f"DICOM volume of {self.geometry.frames} frames")
        _complete_layout(scan := self._scan)
        stored = stored_values(scan)
        if stored.ndim > (3 if scan.SamplesPerPixel > 1 else 2):
            raise ValueError(
                f"it is a DICOM volume of {len(stored)} frames that claims to have one"
            )
        return _shown(stored, scan, rescale)

    def frames(self, numbers: Sequence[int]) -> Frames:
        """Decode some slices of a volume by their places, or some frames of a clip."""
        self.require_whole()
        if self._volume:
            return self._volume.frames(numbers)
        return ((number, self.values(number)) for number in numbers)

    def text(self, keyword: str) -> str:
        """Return an attribute as text, which is empty if it is absent."""
        return str(_value(self._scan, keyword) or "").strip()

    def place(self, number: int) -> Place | None:
        """Return where a stored frame lies, if it is a slice."""
        scan = self._at(number)

        def numbers(group: str, keyword: str, count: int) -> list[float]:
            found = (_numbers(holder, keyword) for holder in _holders(scan, group))
            return next((each for each in found if len(each) == count), [])

        orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6) or _AXIAL
        across, down = np.reshape(orientation, (2, 3))
        normal = np.cross(across, down)
        position = numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        depths = [normal @ position] if position else _numbers(scan, "SliceLocation")
        if not depths or self.modality in _PROJECTIONS:
            return None
        turn = _number(scan, "InstanceNumber", 0)
        return Place(np.array([normal, down, across]), round(float(depths[0]), 2), turn)

    def stacked(self, places: Sequence[Place], read: Callable[[int], Pixels]) -> Volume:
        """Return the volume of slices like this one. Several at each place are its times."""
        order = sorted(range(len(places)), key=lambda index: places[index][1:])
        depths, counts = np.unique([place.depth for place in places], return_counts=True)
        times = int(counts[0]) if np.ptp(counts) == 0 else 1
        is_regular = len(depths) > 1 and len(depths) * times == len(places)
        gap = float(np.median(np.diff(depths))) if is_regular else math.inf
        scan = self._scan
        sizes = (_numbers(h, "PixelSpacing") for h in _holders(scan, "PixelMeasuresSequence"))
        width = next((size[1] for size in sizes if len(size) == 2 and size[1] > 0), 1)
        return Volume(
            (len(places) // times, scan.Rows, scan.Columns),
            places[order[0]].directions,
            (gap, width * _pixel_shape(scan), width),
            lambda plane, time: read(order[plane * times + time]),
            times,
        )

    def values(self, number: int) -> Pixels:
        """Decode one stored frame of a case. Grey slices come in the modality's units.

        Their windows are not applied, since those may differ from slice to slice.
        """
        scan, stored = self._at(number), self._stored(number)
        is_grey = scan.SamplesPerPixel == 1 and scan.PhotometricInterpretation != "PALETTE COLOR"
        if not is_grey or (scan.BitsStored <= 8 and not self.place(number)):
            return np.asarray(_shown(stored, scan, lambda _: (0, 2**scan.BitsStored - 1)))
        padding = _padding_test(scan, stored.dtype)(stored)
        units = _modality_transform(scan)(np.where(padding, 0, stored)).astype(np.float32)
        return np.where(padding, np.nan, -units if _is_inverse(scan) else units)

    def require_whole(self) -> None:
        """Refuse pixels that end before they should, without reading them."""
        source, length = self._at_the_pixels(), self._pixel_data.length
        if length != _UNDEFINED_LENGTH and source.tell() + length > source.seek(0, io.SEEK_END):
            raise ValueError(CUT_OFF)

    def _at(self, number: int) -> "Dataset":
        """Return the data set with only one frame's own attributes."""
        if len(self._per_frame) > max(number, 1):
            self._scan.PerFrameFunctionalGroupsSequence = [self._per_frame[number]]
        return self._scan

    def _stored(self, number: int) -> Pixels:
        """Read only one frame's bytes, and decode them as if they were the whole file's."""
        from pydicom.encaps import encapsulate, get_frame
        from pydicom.pixels.utils import get_expected_length

        from fedsight.datasets.images.dicom_codecs import stored_values

        _complete_layout(scan := self._scan)
        source = self._at_the_pixels()
        if self._pixel_data.length == _UNDEFINED_LENGTH:
            content = encapsulate([get_frame(source, number, number_of_frames=self._count)])
        else:
            length = get_expected_length(scan)
            if length * self._count > self._pixel_data.length:
                raise ValueError(CUT_OFF)
            source.seek(number * length, io.SEEK_CUR)
            content = source.read(length)
        scan.add_new(self._keyword, self._pixel_data.VR or "OW", content)
        return stored_values(scan)

    def _at_the_pixels(self) -> BinaryIO:
        if self._pixel_data.value is not None:
            return io.BytesIO(self._pixel_data.value)
        source: BinaryIO = getattr(self._scan, "buffer", None) or self._file  # If it was deflated.
        source.seek(self._pixel_data.value_tell)
        return source


def _shown(stored: Pixels, scan: "Dataset", rescale: Rescale) -> Image.Image:
    if scan.SamplesPerPixel > 1:
        bits = bits_in_use(stored) if scan.BitsStored == 16 else scan.BitsStored
        scale = rescale([sampled(stored)]) if scan.BitsStored > 8 else None
        return stretched(stored, *(scale or (0, 2**bits - 1)))
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return _from_palette(stored, scan)
    return _from_grey(stored, scan, rescale)


def _read_attributes(file: BinaryIO) -> "Dataset":
    """Read a file but for its pixels, which may be many."""
    from pydicom import dcmread, uid

    header = file.read(_PREAMBLE_BYTES + len(_MARK))
    if header.startswith(_MARK) and not header.startswith(_MARK, _PREAMBLE_BYTES):
        file = io.BytesIO(bytes(_PREAMBLE_BYTES) + header + file.read())
    file.seek(0)
    scan = dcmread(file, defer_size="64 KB", force=True)
    if not _value(scan.file_meta, "TransferSyntaxUID"):
        is_implicit, is_little_endian = scan.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        scan.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return scan


def _complete_layout(scan: "Dataset") -> None:
    """Give the usual value to each attribute that the decoders need and that a file may lack."""
    samples = _number(scan, "SamplesPerPixel", 1)
    usual = {
        "NumberOfFrames": 1,
        "SamplesPerPixel": 1,
        "PlanarConfiguration": 0,
        "PixelRepresentation": 0,
        "BitsStored": _value(scan, "BitsAllocated"),
        "PhotometricInterpretation": "RGB" if samples > 1 else "MONOCHROME2",
    }
    for keyword, value in usual.items():
        if keyword == "NumberOfFrames" or _value(scan, keyword) is None:
            scan.pop(keyword, None)
            setattr(scan, keyword, value)
    scan.pop("ExtendedOffsetTable", None)  # One frame needs no table of where each begins.


def _value(holder: "Dataset", keyword: str) -> Any:
    """Return an attribute's value, or None if it is absent, empty or malformed."""
    with suppress(Exception):  # pydicom parses a value when it is first asked for.
        if not holder[keyword].is_empty:
            return holder[keyword].value
    return None


def _numbers(holder: "Dataset", keyword: str) -> list[float]:
    with suppress(TypeError, ValueError):
        numbers = np.array(_value(holder, keyword), float, ndmin=1)
        if np.isfinite(numbers).all():
            return list(numbers.tolist())
    return []


def _number(holder: "Dataset", keyword: str, default: float) -> float:
    return next(iter(_numbers(holder, keyword)), default)


def _items(holder: "Dataset", keyword: str) -> list["Dataset"]:
    value = _value(holder, keyword)
    return list(value) if value is not None and holder[keyword].VR == "SQ" else []


def _holders(scan: "Dataset", functional_group: str) -> list["Dataset"]:
    """Return where a frame's attributes may be, the most specific place first (C.7.6.16)."""
    groups = (
        *_items(scan, "PerFrameFunctionalGroupsSequence")[:1],
        *_items(scan, "SharedFunctionalGroupsSequence"),
    )
    return [*(item for group in groups for item in _items(group, functional_group)), scan]


def _pixel_shape(scan: "Dataset") -> float:
    """Return a pixel's height over its width."""
    holders = _holders(scan, "PixelMeasuresSequence")
    shapes = (_numbers(holder, keyword) for holder in holders for keyword in _PIXEL_SHAPES)
    ratios = (shape[0] / shape[1] for shape in shapes if len(shape) == 2 and min(shape) > 0)
    return next((r for r in ratios if 1 / LONGEST_PIXEL <= r <= LONGEST_PIXEL), 1)


@dataclass(frozen=True)
class _LookUpTable:
    """A look-up table (C.11.1.1). pydicom's own wraps around if it has many 8-bit entries."""

    first: int
    entries: Pixels
    bits: int

    @classmethod
    def read(cls, scan: "Dataset", holder: "Dataset", prefix: str = "LUT") -> Self | None:
        """Return the table in a data set or an item, if it has a whole one."""
        descriptor, data = _numbers(holder, f"{prefix}Descriptor"), _value(holder, f"{prefix}Data")
        if len(descriptor) != 3 or data is None:
            return None
        length, first, bits = (int(number) % 2**16 for number in descriptor)
        length = length or 2**16
        if isinstance(data, bytes):
            order = "<" if scan.file_meta.TransferSyntaxUID.is_little_endian else ">"
            entries = np.frombuffer(data + bytes(len(data) % 2), f"{order}u2")
        else:
            entries = np.array(_numbers(holder, f"{prefix}Data")).astype(np.int64) % 2**16
        if len(entries) == (length + 1) // 2:  # Two 8-bit entries to a word.
            entries = entries.astype("<u2").view(np.uint8)
        if len(entries) < length:
            return None
        # A file need not say that the first input has a sign. It has one if the inputs do.
        holders = _holders(scan, "PixelValueTransformationSequence")
        if scan.PixelRepresentation or any(_number(h, "RescaleIntercept", 0) < 0 for h in holders):
            first = (first + 2**15) % 2**16 - 2**15
        return cls(first, entries[:length], bits)

    def __call__(self, values: Pixels) -> Pixels:
        positions = np.rint(values.astype(np.float64) - self.first).clip(0, len(self.entries) - 1)
        looked_up: Pixels = self.entries[positions.astype(np.intp)]
        return looked_up

    @property
    def white(self) -> int:
        """The highest level of the declared depth, or of the entries' own if they belie it."""
        used = int(self.entries.max()).bit_length()
        is_plausible = used <= self.bits <= min(used + 3, 16)
        return (1 << (self.bits if is_plausible else max(used, 8))) - 1


def _from_palette(stored: Pixels, scan: "Dataset") -> Image.Image:
    from pydicom.pixels.processing import apply_color_lut

    prefixes = (f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue"))
    tables = [table for prefix in prefixes if (table := _LookUpTable.read(scan, scan, prefix))]
    if len(tables) == 3:
        white = max(table.white for table in tables)
        return rendered(stored, lambda v: np.stack([table(v) for table in tables], -1) / white)
    colours = apply_color_lut(stored, scan)[..., :3]  # It expands segmented tables.
    return stretched(colours, 0, np.iinfo(colours.dtype).max)


def _from_grey(stored: Pixels, scan: "Dataset", rescale: Rescale) -> Image.Image:
    """Apply the modality's transform, then the window, then the presentation's shape (C.11)."""
    to_units, is_padding = _modality_transform(scan), _padding_test(scan, stored.dtype)
    lowest, highest = math.inf, -math.inf
    for strip in strips(stored):
        if (values := to_units(strip[~is_padding(strip)])).size:
            lowest, highest = min(lowest, float(values.min())), max(highest, float(values.max()))
    if lowest > highest:
        lowest = highest = 0
    if not (window := _voi_transform(scan, lowest, highest)):
        some = sampled(stored)
        values = to_units(some[~is_padding(some)])
        window = _ramp(*((rescale([values]) if values.size else None) or (lowest, highest)))
    is_inverse = _is_inverse(scan)

    def brightness(strip: Pixels) -> Pixels:
        padding = is_padding(strip)
        shown = window(to_units(np.where(padding, 0, strip)))
        return np.where(padding, 0, 1 - shown if is_inverse else shown)

    return rendered(stored, brightness)


def _is_inverse(scan: "Dataset") -> bool:
    """Tell whether high values are dark. A file may say so twice, and mean it once (C.8.11.3)."""
    return bool(
        scan.PhotometricInterpretation == "MONOCHROME1"
        or _value(scan, "PresentationLUTShape") == "INVERSE"
    )


def _padding_test(scan: "Dataset", dtype: np.dtype[Any]) -> Transform:
    """Return a test for the stored values that lie outside the image proper (C.7.5.1.1.2)."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(f"{dtype.kind}{dtype.itemsize}", "")
    ends = np.array(_numbers(scan, f"{prefix}PixelPaddingValue")[:1])
    if ends.size:
        ends = np.append(ends, _numbers(scan, f"{prefix}PixelPaddingRangeLimit"))
    if dtype.kind == "i":  # -2000 is often written as the unsigned 63536.
        ends = (ends + 2**15) % 2**16 - 2**15
    low, high = ends.min(initial=math.inf), ends.max(initial=-math.inf)
    return lambda values: ~np.isfinite(values) | ((values >= low) & (values <= high))


def _modality_transform(scan: "Dataset") -> Transform:
    """Return the way from stored values to the modality's units, such as Hounsfield's (C.11.1)."""
    slope, intercept = 1.0, 0.0
    for holder in _holders(scan, "PixelValueTransformationSequence"):
        for item in _items(holder, "ModalityLUTSequence"):
            if table := _LookUpTable.read(scan, item):
                return table
        if _numbers(holder, "RescaleSlope") or _numbers(holder, "RescaleIntercept"):
            slope = _number(holder, "RescaleSlope", 1) or 1
            intercept = _number(holder, "RescaleIntercept", 0)
            break
    return lambda values: slope * values.astype(np.float64) + intercept


def _voi_transform(scan: "Dataset", lowest: float, highest: float) -> Transform | None:
    """Return the first table or window that does not show all these values alike (C.11.2)."""
    for holder in _holders(scan, "FrameVOILUTSequence"):
        tables = (_LookUpTable.read(scan, item) for item in _items(holder, "VOILUTSequence"))
        centres, widths = _numbers(holder, "WindowCenter"), _numbers(holder, "WindowWidth")
        function = str(_value(holder, "VOILUTFunction")).upper()
        for transform in (
            *(_as_brightness(table) for table in tables if table),
            *(_window(c, w, function) for c, w in zip(centres, widths, strict=False) if w > 0),
        ):
            shown = transform(np.linspace(lowest, highest, 256)).clip(0, 1)
            if lowest == highest or np.ptp(np.rint(255 * shown)):
                return transform
    return None


def _as_brightness(table: _LookUpTable) -> Transform:
    white = table.white
    return lambda values: table(values) / white


def _window(centre: float, width: float, function: str) -> Transform:
    if function == "SIGMOID":
        # 1 / (1 + exp(-4 (x - c) / w)), in a form that cannot overflow.
        return lambda values: (1 + np.tanh(2 * (values - centre) / width)) / 2
    # LINEAR counts whole numbers, so it is not defined for a width below 1.
    if function == "LINEAR_EXACT" or width < 1:
        return _ramp(centre - width / 2, centre + width / 2)
    return _ramp(centre - width / 2, centre + width / 2 - 1)


def _ramp(black: float, white: float) -> Transform:
    if black == white:
        return lambda values: (values > black).astype(np.float64)
    return lambda values: (values - black) / (white - black)
