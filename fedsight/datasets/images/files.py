"""Listing image files, in an order that is the same on every machine."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedsight.config.site_file import FILE_NAME as SITE_FILE_NAME
from fedsight.core.errors import InputError, did_you_mean
from fedsight.core.names import composed
from fedsight.datasets.images.decoding import READERS, reader_for
from fedsight.datasets.images.reader import StillReader
from fedsight.datasets.images.series import is_dicom, series_in

IMAGE_SUFFIXES = tuple(suffix for reader in READERS for suffix in reader.suffixes)
# Images that cannot be decoded. They are listed all the same, to be refused and not to vanish.
_REFUSED_SUFFIXES = {".heic", ".heif", ".jxl"}
_CLUTTER = {
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    "DICOMDIR",
}
_MOST_LEVELS = 100
_MOST_ROUTES = 1000


@dataclass(eq=False)
class Folder:
    """A folder as it was listed, with all that is below it.

    Attributes
    ----------
    passed_over
        How many of its files are not images, by suffix.
    dead_links
        Its links that lead nowhere and may have been folders, as on a drive that is not there.
    repeats
        Its links that were not followed, because their folders are read nearer to the top.
    """

    path: Path
    images: list[Path] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    passed_over: Counter[str] = field(default_factory=Counter)
    dead_links: list[Path] = field(default_factory=list)
    repeats: list[Path] = field(default_factory=list)

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and those below it, each before its own subfolders."""
        yield self
        for subfolder in self.subfolders:
            yield from subfolder.walk()

    @property
    def is_series(self) -> bool:
        """Whether all its images are the slices of one DICOM series."""
        if len(self.images) < 2 or any(f.images for below in self.subfolders for f in below.walk()):
            return False
        is_all_dicom = all(path.is_file() and is_dicom(path) for path in self.images)
        return is_all_dicom and series_in(self.path) is not None


def name_of(path: Path) -> str:
    """Return a file's name with its accents composed."""
    return composed(path.name)


def stem_of(path: Path) -> str:
    """Return a file's name without its suffix, which for .nii.gz has two parts."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def is_clutter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or a system's own."""
    return name.startswith(".") or name in _CLUTTER


def missing(path: Path, flag: str) -> InputError:
    """Return the error for a path that does not exist, with the nearest one that does."""
    siblings = _entries(path.parent) if path.parent.is_dir() else []
    hint = did_you_mean(path.name, (composed(entry.name) for entry in siblings))
    return InputError(f"{path} does not exist.{hint} Check the path after {flag}.")


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the images and the subfolders directly in a folder, without clutter and loops."""
    subfolders = _fill(listed := Folder(folder), cases=True)
    return listed.images, subfolders


def list_tree(
    root: Path, on_error: Callable[[InputError], None] | None = None, cases: bool = False
) -> Folder:
    """List a folder and all below it. With `on_error`, go on past one that cannot be listed.

    The levels are listed from the top down, and a link is not followed to a folder that an earlier
    level had. Folders that link to each other are thus read once each. Without `cases`, the
    formats that hold only clips and volumes are passed over.
    """
    tree = Folder(root)
    waiting = deque([(tree, os.path.realpath(root), 0)])
    first_level = {os.path.realpath(root): 0}
    routes: Counter[str] = Counter()
    while waiting:
        folder, location, level = waiting.popleft()
        try:
            if level > _MOST_LEVELS:
                raise InputError(
                    f"{folder.path.parents[_MOST_LEVELS - 3]} holds folders that are nested beyond "
                    f"the limit of {_MOST_LEVELS} levels. Move their images up, or move them away."
                )
            subfolders = _fill(folder, cases)
        except InputError as error:
            if on_error is None:
                raise
            on_error(error)
            continue
        for path in subfolders:
            is_link = path.is_symlink()
            target = os.path.realpath(path) if is_link else str(Path(location, path.name))
            if first_level.setdefault(target, level + 1) <= level and is_link:
                folder.repeats.append(path)
                continue
            routes[target] += 1
            if routes[target] > _MOST_ROUTES:
                raise InputError(
                    f"Links lead to {target} by more than the limit of {_MOST_ROUTES:,} "
                    f"routes, such as {path}. Remove some of the links."
                )
            folder.subfolders.append(Folder(path))
            waiting.append((folder.subfolders[-1], target, level + 1))
    return tree


def images_under(
    folder: Path, on_error: Callable[[InputError], None] | None = None, cases: bool = False
) -> Iterator[Path]:
    """Yield the images at any depth. With `cases`, a folder that is one series is one of them."""
    for below in list_tree(folder, on_error, cases).walk():
        yield from [below.path] if cases and below.is_series else below.images


def _fill(folder: Folder, cases: bool) -> list[Path]:
    """Note a folder's own files, and return its subfolders."""
    subfolders = []
    for entry in _entries(folder.path):
        path = folder.path / entry.name
        # Path's own methods raise where a link cannot be reached.
        if entry.is_symlink() and os.path.isdir(path):  # noqa: PTH112
            if not _leads_back(path):
                subfolders.append(path)
        elif entry.is_dir(follow_symlinks=False):
            subfolders.append(path)
        # Scanners name their files in any way, such as IM0001 or CT.1.2.3.MR.
        elif (suffix := path.suffix.lower()) in _REFUSED_SUFFIXES or (
            (reader := reader_for(path)) and (cases or issubclass(reader, StillReader))
        ):
            folder.images.append(path)
        elif entry.is_symlink() and not suffix and not os.path.exists(path):  # noqa: PTH110
            folder.dead_links.append(path)
        elif entry.name != SITE_FILE_NAME:
            folder.passed_over[suffix] += 1
    return subfolders


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_clutter(entry.name)]
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away."
        ) from None
    return sorted(visible, key=lambda entry: (composed(entry.name), entry.name))


def _leads_back(link: Path) -> bool:
    """Tell whether a link points at a folder that holds it."""
    target = link.resolve()
    route = Path(os.path.normpath(link.absolute())).parents
    return any(folder.resolve().is_relative_to(target) for folder in route)
