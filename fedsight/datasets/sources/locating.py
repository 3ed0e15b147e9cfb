"""Finding the files that a list names, though it may have been written on another system."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from fedsight.core.errors import InputError
from fedsight.core.names import composed, identity
from fedsight.datasets.catalogue import Entry
from fedsight.datasets.images.files import list_folder, stem_of

_PROBES = 50
_LEVELS_BELOW = 2

Index = dict[str, list[Path]]


def locate(
    written: Sequence[str], source: Path, root: Path | None = None, option: str | None = None
) -> list[Path]:
    """Return the file for each path, which begins at `root` or in any folders of one level near it.

    The default root is the folder of `source`, and `option` is the setting that gives another.
    A file that is missing keeps its path, and is named later with the other unreadable ones.
    """
    start = root or source.parent
    if not start.is_dir():
        raise InputError(f"{start} is not a folder. Set {option} to the folder of the images.")
    fix = (
        f"Set {option} to the folder at which they start" if option else f"Write them from {start}"
    )
    index = cache(_index)
    paths = [text.replace("\\", "/") for text in written]
    probes = paths[:: max(1, len(paths) // _PROBES)]
    for folders, cut in _attempts(start, _shared_folders(paths) if root and option else []):
        search = _searcher(folders, index)
        if any(search(path[cut:]) for path in probes):
            found = [search(path[cut:]) for path in paths]
            for text, files in zip(written, found, strict=True):
                if len(files) > 1:
                    raise InputError(
                        f'"{text}" in {source} could be {files[0]} or {files[1]}. {fix}, or write '
                        "each path in full."
                    )
            usual = next(at for at in folders if any(_find(at / p[cut:], index) for p in probes))
            return [(own or [usual / p[cut:]])[0] for p, own in zip(paths, found, strict=True)]
    raise InputError(
        f'Cannot find the images that {source} lists, such as "{written[0]}", in or near {start}. '
        f"{fix}."
    )


def in_folder_order(entries: list[Entry]) -> list[Entry]:
    """Sort entries as their folders would list them, so that the order of rows changes nothing."""
    parts = cache(lambda folder: Path(composed(folder)).parts)

    def position(entry: Entry) -> tuple[tuple[str, ...], str]:
        folder, name = os.path.split(entry.path)
        return parts(folder), composed(name)

    return sorted(entries, key=position)


def _shared_folders(paths: list[str]) -> list[int]:
    """Return the length of each leading folder that all paths share: 3 and 9 for D:/scans/."""
    shared = os.path.commonprefix(paths)  # noqa: RUF071 (only its whole folders are used)
    return [position for position, char in enumerate(shared, start=1) if char == "/"]


def _attempts(start: Path, cuts: list[int]) -> Iterator[tuple[list[Path], int]]:
    """Yield folders at which the paths may start, and how much to cut from the front of each.

    A root that the user gave takes the place of the folder where the images once were.
    """
    level = [start]
    is_absolute = cuts[:1] == [1]
    for cut in (*cuts, 0) if is_absolute else (0, *cuts):
        yield level, cut
    yield [start.resolve().parent], 0
    for _ in range(_LEVELS_BELOW):
        level = [below for folder in level for below in _contents(folder)[1]]
        yield level, 0


def _searcher(folders: list[Path], index: Callable[[Path], Index]) -> Callable[[str], list[Path]]:
    """Return a function that finds a path below any of these folders, without trying them all."""
    if len(folders) == 1:
        return lambda path: _find(folders[0] / path, index)
    holders: Index = {}
    for folder in folders:
        for name in index(folder):
            holders.setdefault(name, []).append(folder)

    def search(path: str) -> list[Path]:
        first = identity(path.removeprefix("./").partition("/")[0])
        return [file for folder in holders.get(first, ()) for file in _find(folder / path, index)]

    return search


def _find(path: Path, index: Callable[[Path], Index]) -> list[Path]:
    """Return the path, or those that differ from it in case, accents or a missing extension."""
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return [path]
    folders = _find(path.parent, index) if path.parent != path else []
    matches = [match for at in folders for match in index(at).get(identity(path.name), [])]
    # Where two differ only in case, the accents may still tell them apart.
    return [match for match in matches if composed(match.name) == composed(path.name)] or matches


def _index(folder: Path) -> Index:
    images, subfolders = _contents(folder)
    index: Index = {}
    for path in (*images, *subfolders):
        index.setdefault(identity(path.name), []).append(path)
    for path in images:
        if path.suffix:
            index.setdefault(identity(stem_of(path)), []).append(path)
    return index


def _contents(folder: Path) -> tuple[list[Path], list[Path]]:
    try:
        return list_folder(folder)
    except InputError:  # A search may pass folders that are not the user's to read.
        return [], []
