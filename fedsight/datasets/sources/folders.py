"""Reading folders laid out as site/class/image or class/image, with or without a split level."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedsight.config.groups import Layout
from fedsight.core.errors import InputError, listed
from fedsight.core.names import Split, identity, split_named, split_within, usual_spellings
from fedsight.datasets.catalogue import Entry, Listing
from fedsight.datasets.images.files import Folder, list_folder, list_tree, name_of
from fedsight.datasets.images.series import is_slice
from fedsight.datasets.source import Source
from fedsight.datasets.sources.masks import find_masks
from fedsight.datasets.sources.patients import grouped_by_paths, has_digit, mostly, patient_in
from fedsight.datasets.sources.sheets_in_folders import SHEET_SUFFIXES, compared_with_sheets

_IF_CLASSES_ARE_ON_TOP = "If the top folders are the classes, and not sites, use --layout classes."
NO_SHARED_CLASS = f"No two sites share a class. {_IF_CLASSES_ARE_ON_TOP}"

_LAYOUTS = (
    "Lay the images out as <site>/<class>/<image> or as <class>/<image>, or point --data at a "
    "manifest that labels them."
)
_NO_CLASS_NAMES = {"image", "images", "img", "imgs", "data"}
_UNLIKELY_CLASS = re.compile(
    r"(image|img|mask|label)s?|(19|20)\d\d([-_.]\d\d){0,2}|(batch|study|series|visit).?\d+"
)
_SITE = re.compile(r"(site|client|node|hospital|clinic|cent(re|er)|lab)[\W_]*(\d+|[a-z])")
_NUMBERED = re.compile(r"[^\W\d]{0,3}[\W\d_]+")
# What the archives of PACS, Office-Home, TerraIncognita, Tiny-ImageNet and BUSI unpack into.
_WRAPPERS = {
    *("kfold", "OfficeHomeDataset_10072016", "terra_incognita", "tiny-imagenet-200"),
    "Dataset_BUSI_with_GT",
}
_DEEPEST_NAME = 2  # A site and a class. Folders below those only hold more of the class.
_MOST_SUFFIXES = 12
_SERIES = 5  # Fewer numbered folders, each of one series, could be the classes of every site.


class _PlacedFolder(NamedTuple):
    """A folder's own images, and the names on the way to it apart from the split's."""

    path: Path
    names: tuple[str, ...]
    split: Split | None
    images: list[Path]
    dead_links: list[Path]
    is_series: bool


def list_folders(source: Source) -> Listing | None:
    """Label a folder's images by its layout, without their masks, and find their patients."""
    if not source.data.is_dir():
        return None
    source.refuse(source.table_settings)
    root = unwrapped(source.data) if source.layout == "auto" else source.data
    tree = list_tree(root, cases=source.frames > 0)
    near = [f.path for f in (tree, *tree.subfolders) if SHEET_SUFFIXES & f.passed_over.keys()]
    notes = []
    if masks := find_masks([path for folder in tree.walk() for path in folder.images]):
        notes.append(f"Left out as masks: {len(masks):,} files, such as {min(masks)}.")
        _remove(masks, tree)
        if not tree.images and [identity(f.path.name) for f in tree.subfolders] == ["images"]:
            tree = tree.subfolders[0]
    listing = grouped_by_paths(_labelled(tree, source.layout, source.frames > 0), source)
    listing = replace(listing, notes=(*notes, *listing.notes))
    return compared_with_sheets(listing, near, source)


def _remove(files: set[Path], folder: Folder) -> bool:
    """Take files out of a tree, and the folders that held only those. Tell whether it is empty."""
    was_filled = bool(folder.images or folder.subfolders)
    folder.images = [path for path in folder.images if path not in files]
    folder.subfolders = [below for below in folder.subfolders if not _remove(files, below)]
    return was_filled and not (folder.images or folder.subfolders)


def _labelled(tree: Folder, layout: Layout, cases: bool) -> Listing:
    root, classes_on_top = tree.path, layout == "classes"
    folders = list(_walk(tree, classes_on_top, cases))
    filled = [folder for folder in folders if folder.images and folder.names]
    loose = [path for folder in folders if not folder.names for path in folder.images]
    if not filled:
        lack = f"{root} holds no {'class folders' if loose else 'images'}."
        raise InputError(" ".join([lack, *_notes_on_unread(tree), _LAYOUTS]))

    notes = [f"Left out, in no class folder: {listed(map(str, loose), most=3)}."] if loose else []
    if dead := [str(link) for f in folders if len(f.names) < 2 for link in f.dead_links]:
        notes.append(f"Left out, as links that lead nowhere: {listed(dead, most=3)}.")
    notes += _notes_on_unread(tree)
    depth = 1 if classes_on_top or not _has_sites(filled, root, layout) else 2
    filled = _each_once(filled, depth)
    if cases:
        filled, slices = _with_series_as_cases(filled, depth)
        notes += slices
    if depth == 1:
        if not classes_on_top and (nested := _only_nested(filled)):
            notes.append(f"Read as classes, with all the folders in them: {listed(nested)}.")
        entries = [Entry(path, f.names[0], "", f.split) for f in filled for path in f.images]
        return Listing(root, entries, notes=tuple(notes))

    if layout == "auto" and all(
        _UNLIKELY_CLASS.fullmatch(identity(folder.names[1])) for folder in filled
    ):
        names = listed(sorted({folder.names[1] for folder in filled}), most=3)
        notes.append(f"The classes are read as {names}. {_IF_CLASSES_ARE_ON_TOP}")
    if suspect := sorted({f.names[0] for f in filled if split_within(f.names[0]) and not f.split}):
        notes.append(f"Read as sites, and trained on, though named like splits: {listed(suspect)}.")
    site_of = usual_spellings(folder.names[0] for folder in folders if folder.names)
    entries = [Entry(p, f.names[1], site_of[f.names[0]], f.split) for f in filled for p in f.images]
    return Listing(root, entries, tuple(dict.fromkeys(site_of.values())), tuple(notes))


def _with_series_as_cases(
    folders: list[_PlacedFolder], depth: int
) -> tuple[list[_PlacedFolder], list[str]]:
    """Make each series below the classes one image of its parent, and warn of any other slices."""
    placed = [
        folder._replace(names=folder.names[:-1], images=[folder.path])
        if folder.is_series and len(folder.names) > depth
        else folder
        for folder in folders
    ]
    loose = [str(f.path) for f in placed if len(f.images) > 1 and any(map(is_slice, f.images[:2]))]
    note = (
        f"Each DICOM slice in {listed(loose, most=3)} is read as an image of its own. To read a "
        "series as one case, give it a folder to itself, inside its class's."
    )
    return placed, [note] if loose else []


def unwrapped(root: Path) -> Path:
    """Return the folder that a known archive made, if that is all there is, or else the root."""
    subfolders = list_folder(root)[1] if root.is_dir() else []
    return subfolders[0] if len(subfolders) == 1 and subfolders[0].name in _WRAPPERS else root


def _walk(
    folder: Folder,
    classes_on_top: bool,
    cases: bool,
    names: tuple[str, ...] = (),
    split: Split | None = None,
) -> Iterator[_PlacedFolder]:
    is_series = cases and folder.is_series
    yield _PlacedFolder(folder.path, names, split, folder.images, folder.dead_links, is_series)
    may_be_classes = classes_on_top and not names
    if (
        not split
        and len(names) <= _DEEPEST_NAME
        and (splits := _split_level(folder.subfolders, may_be_classes))
    ):
        for subfolder, own_split in splits.items():
            yield from _walk(subfolder, classes_on_top, cases, names, own_split)
        return
    for subfolder in folder.subfolders:
        if len(names) < _DEEPEST_NAME:
            _require_utf8(subfolder.path)
        yield from _walk(subfolder, classes_on_top, cases, (*names, name_of(subfolder.path)), split)


def _split_level(folders: list[Folder], may_be_classes: bool) -> dict[Folder, Split]:
    """Return the split of each folder, or nothing if they are sites or classes."""
    if not any(split_named(f.path.name) or split_within(f.path.name) for f in folders):
        return {}
    filled = [folder for folder in folders if any(below.images for below in folder.walk())]
    splits = _named_as_splits(filled)
    others = [folder for folder in filled if folder not in splits]
    if len(splits) == 1:
        ((folder, split),) = splits.items()
        has_own_images = bool(folder.images)
        if not others and not has_own_images:
            return splits
        # Beside other classes, or with images of its own, a "train" is a vehicle.
        if split == "train" or (may_be_classes and has_own_images):
            return {}
        raise InputError(
            f'{folder.path} is named as a split, but there is no "train" beside it, so it would be '
            'trained on. Move the other images into "train" folders. If it is a class, use '
            "--layout classes; if a site, rename it."
        )
    if splits and (others or len(set(splits.values())) < len(splits)):
        stray = f'"{name_of(others[0].path)}" beside ' if others else ""
        names = listed(name_of(folder.path) for folder in splits)
        raise InputError(
            f"{filled[0].path.parent} holds {stray}the split folders {names}. "
            "Keep one folder for each split there, as in <site>/train and <site>/test, and "
            "nothing else. If they are all classes, list the images in a manifest."
        )
    return splits


def _named_as_splits(folders: list[Folder]) -> dict[Folder, Split]:
    """Find "train" and "test", or folders such as seg_train and seg_test."""
    exact = {folder: split for folder in folders if (split := split_named(folder.path.name))}
    if len(exact) > 1:
        return exact
    by_rest: dict[str, dict[Folder, Split]] = {}
    for folder in folders:
        if found := split_within(folder.path.name):
            by_rest.setdefault(found[1], {})[folder] = found[0]
    return next((same for same in by_rest.values() if len(set(same.values())) > 1), exact)


def _has_sites(folders: list[_PlacedFolder], root: Path, layout: Layout) -> bool:
    """Tell sites from classes that have folders in them, and refuse what could be either."""
    shallow = [folder for folder in folders if len(folder.names) == 1]
    deep = [folder for folder in folders if len(folder.names) > 1]
    if layout == "sites":
        if shallow:
            raise InputError(f"{shallow[0].images[0]} is in no class folder of a site. {_LAYOUTS}")
        return True
    pairs = {(identity(folder.names[0]), identity(folder.names[1])) for folder in deep}
    holders = Counter(sub for _, sub in pairs)
    if not deep or mostly(map(patient_in, holders)):
        return False
    # Sites share their classes, but a class of a site is seldom one series and seldom numbered.
    tops = {top for top, _ in pairs}
    may_be_series = not all(map(_SITE.fullmatch, tops)) and mostly(
        folder.is_series and len(folder.names) == 2 for folder in deep
    )
    are_numbered = may_be_series and mostly(map(has_digit, holders))
    if may_be_series and (_are_seldom_shared(holders) or are_numbered * len(holders) >= _SERIES):
        return False
    if not shallow:
        if holders.keys() <= _NO_CLASS_NAMES:
            return False
        if are_numbered or _may_be_patients(holders, tops):
            raise InputError(
                f"In {root}, folders such as {deep[0].path.relative_to(root)} may be the patients "
                "of a class, or the classes of a site. Set --layout to classes if the top folders "
                "are the classes, or else to sites."
            )
        return True

    with_images = {identity(folder.names[0]) for folder in shallow}
    recurring = [name for name, count in holders.items() if count > 1]
    signs_of_sites = (
        len(_only_nested(folders)) >= len(with_images),
        any(sub in with_images and sub != top for top, sub in pairs),
        len(recurring) > 1 and _count(deep) > _count(shallow),
    )
    if any(signs_of_sites):
        raise InputError(
            f"{root} mixes two layouts: it holds both {shallow[0].images[0].relative_to(root)} and "
            f"{deep[0].images[0].relative_to(root)}, so its folders may be classes or sites. "
            f"{_LAYOUTS} {_IF_CLASSES_ARE_ON_TOP}"
        )
    return False


def _may_be_patients(holders: Counter[str], tops: set[str]) -> bool:
    """Tell whether the second level may be patients. `holders` counts each name's top folders.

    Sites share their classes. Classes share few patients, unless each numbers its own.
    """
    if len(tops) < 2 or all(map(_SITE.fullmatch, tops)):
        return False
    if _are_seldom_shared(holders):
        return len(holders) > 2 * len(tops) or all(map(has_digit, holders))
    return len(holders) > 10 * len(tops) and mostly(map(_NUMBERED.fullmatch, holders))


def _are_seldom_shared(holders: Counter[str]) -> bool:
    return 4 * sum(count > 1 for count in holders.values()) <= len(holders)


def _notes_on_unread(tree: Folder) -> Iterator[str]:
    """Count the files that are not images, and name the links that were not followed."""
    suffixes: Counter[str] = Counter()
    for folder in tree.walk():
        suffixes.update(folder.passed_over)
    if suffixes:
        kinds = sorted(suffixes, key=lambda suffix: (-suffixes[suffix], suffix))
        counts = [f"{suffixes[s]:,} {s or 'without a suffix'}" for s in kinds[:_MOST_SUFFIXES]]
        if rest := sum(suffixes[suffix] for suffix in kinds[_MOST_SUFFIXES:]):
            counts.append(f"{rest:,} with other suffixes")
        yield f"Files passed over, as they are not named as images: {', '.join(counts)}."
    if repeats := [str(link) for folder in tree.walk() for link in folder.repeats]:
        yield f"Left out, as links to folders that are read already: {listed(repeats, most=3)}."


def _each_once(folders: list[_PlacedFolder], depth: int) -> list[_PlacedFolder]:
    """Leave out a folder that a link shows a second time within one class."""
    unique: dict[object, _PlacedFolder] = {}
    for folder in folders:
        unique.setdefault((folder.names[:depth], folder.split, folder.path.resolve()), folder)
    return list(unique.values())


def _only_nested(folders: list[_PlacedFolder]) -> list[str]:
    """Return the top folders that have no image of their own."""
    with_images = {identity(folder.names[0]) for folder in folders if len(folder.names) == 1}
    return sorted({f.names[0] for f in folders if identity(f.names[0]) not in with_images})


def _count(folders: list[_PlacedFolder]) -> int:
    return sum(len(folder.images) for folder in folders)


def _require_utf8(folder: Path) -> None:
    if os.fsencode(folder.name).decode(errors="replace") != folder.name:
        raise InputError(f"The name of the folder {str(folder)!a} is not UTF-8. Rename it.")
