"""A folder that is one DICOM series, and so one case.

Its files must be slices of one scan: they share their series and patient, and each has a place in
space. Radiographs have none, so they stay single images whatever their series.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fedsight.core.errors import MissingExtraError, first_line
from fedsight.datasets.images.dicom import DicomReader, Place
from fedsight.datasets.images.pixels import Pixels
from fedsight.datasets.images.reader import START_BYTES, Frames, Reader

# So many of each are remembered, since the data is listed several times.
_MOST_SERIES, _MOST_FILES = 2**11, 2**18


class _SliceError(ValueError):
    """One file of a series cannot be read."""


class Series(NamedTuple):
    """The names of a folder's slices with their places, and what is wrong with any other file."""

    names: Sequence[str]
    places: Sequence[Place]
    patient: str
    damage: str


class SeriesReader(Reader):
    """A folder of slices. It needs the extra `dicom`."""

    suffixes = ()

    def __init__(self, folder: Path) -> None:
        if not (series := series_in(folder)):
            raise ValueError("it is a folder, and not one DICOM series")
        if series.damage:
            raise ValueError(series.damage)
        self._files = [folder / name for name in series.names]
        with _slice(self._files[0]) as first:
            self._volume = first.stacked(series.places, self._values)
        self.geometry, self.modality = self._volume.geometry, first.modality
        self.pixels_held = first.pixels_held

    def frames(self, numbers: Sequence[int]) -> Frames:
        """Decode some slices."""
        return self._volume.frames(numbers)

    def _values(self, index: int) -> Pixels:
        with _slice(self._files[index]) as reader:
            return reader.values(0)


def files_in(folder: Path) -> list[Path]:
    """Return a folder's regular files and its dead links, but for hidden ones."""
    paths = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return [path for path in paths if path.is_file() or not path.exists()]


def folder_state(folder: Path) -> tuple[int, int]:
    """Return the total size of a folder's files, and when it or any of them last changed."""
    files = [path.stat() for path in folder.iterdir() if path.is_file()]
    return sum(file.st_size for file in files), max(s.st_ctime_ns for s in (folder.stat(), *files))


def is_dicom(path: Path) -> bool:
    """Tell whether a file is named as DICOM, or begins so. The index of a disc does not count."""
    if path.suffix.lower() in DicomReader.suffixes:
        return True
    with suppress(OSError), path.open("rb") as file:
        return path.name != "DICOMDIR" and DicomReader.recognises(file.read(START_BYTES))
    return False


def is_slice(path: Path) -> bool:
    """Tell whether a file is one slice of some volume."""
    if path.is_file() and is_dicom(path):
        with suppress(_SliceError), _slice(path) as reader:
            return reader.geometry.frames == 1 and reader.place(0) is not None
    return False


def patient_of(case: Path) -> tuple[str, bool]:
    """Return the patient's ID in DICOM, or else "", and whether this is a clip or a volume."""
    with suppress(OSError):  # It is named later, with the other unreadable files.
        if case.is_dir():
            return series.patient if (series := series_in(case)) else "", True
        if case.is_file() and is_dicom(case):
            return _patient_in(case, case.stat().st_ctime_ns)
    return "", False


@lru_cache(_MOST_FILES)
def _patient_in(file: Path, _state: object) -> tuple[str, bool]:
    with suppress(_SliceError), _slice(file) as reader:
        return reader.text("PatientID"), reader.geometry.frames > 1
    return "", False


def series_in(folder: Path) -> Series | None:
    """Return the series that a folder's DICOM files make, if they make one."""
    return _series_in(folder, folder_state(folder))


@lru_cache(_MOST_SERIES)
def _series_in(folder: Path, _state: object) -> Series | None:
    slices: list[tuple[str, Place, object]] = []
    scans, failures = set(), []
    for path in filter(is_dicom, files_in(folder)):
        try:
            with _slice(path) as reader:
                reader.require_whole()
        except _SliceError as error:
            failures.append((path, str(error)))
            continue
        scans.add((reader.text("SeriesInstanceUID"), reader.text("PatientID")))
        if len(scans) > 1 or reader.geometry.frames > 1 or not (place := reader.place(0)):
            return None
        layout = reader.geometry.width, reader.geometry.height, place.facing
        slices.append((path.name, place, layout))
        modality, kind = reader.modality, reader.text("SOPClassUID")
    if len(slices) < 2:
        return None

    # A scanner may file an overview picture with the slices.
    ((usual, count),) = Counter(layout for *_, layout in slices).most_common(1)
    names, places, _ = zip(*(each for each in slices if each[2] == usual), strict=True)
    ((series, patient),) = scans
    is_still = len({place.depth for place in places}) == 1 and modality != "MR"  # MR may be a cine.
    if not series or is_still or 2 * count <= len(slices):
        return None
    damage = (text for path, text in failures if DicomReader.kind_of(path) in ("", kind))
    return Series(names, places, patient, next(damage, ""))


@contextmanager
def _slice(path: Path) -> Iterator[DicomReader]:
    try:
        with path.open("rb") as file:
            yield DicomReader(file, None)
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise _SliceError(f"its slice {path.name} is unreadable, as {cause}") from None
