"""Data sets whose published layout needs a reader of its own.

PACS and DomainNet have list files, <site>_<split>.txt, with "path number" on each line. A class is
named by its folder. The numbers start at 1 in PACS and at 0 in DomainNet, and are only checked
against the folders.
"""

import json
import re
from pathlib import Path
from typing import Any

from fedsight.core.errors import InputError, first_line, listed
from fedsight.core.names import Split, identity, split_named
from fedsight.core.text_files import Text, read_text
from fedsight.datasets.catalogue import Entry, Listing
from fedsight.datasets.images.files import (
    IMAGE_SUFFIXES,
    images_under,
    is_clutter,
    list_folder,
    name_of,
)
from fedsight.datasets.source import Source
from fedsight.datasets.sources.folders import unwrapped
from fedsight.datasets.sources.locating import in_folder_order, locate
from fedsight.datasets.sources.spreadsheets import delimited_rows, encoding_notes

_FILE_NAME = re.compile(r"(?P<site>.+?)_(?P<split>[a-z]+)(_kfold)?\.txt", re.IGNORECASE)
_LINE = re.compile(r"\s*(?P<path>\S.*?)\s+(?P<number>\d+)\s*")
_IMAGE_LINE = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\s+\d+\s*$", re.I | re.M)

_TERRA_IMAGES = "eccv_18_all_images_sm"
_TERRA_ANNOTATIONS = ("eccv_18_annotation_files/[!.]*.json", "caltech_images_*.json")
_TERRA_LOCATIONS = {"38", "43", "46", "100"}
_TERRA_CLASSES = {
    *("bird", "bobcat", "cat", "coyote", "dog"),
    *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
}


def list_from_lists(source: Source) -> Listing | None:
    """List the images that the list files in a folder or one below it name, if there are any."""
    root, encoding = source.data, source.encoding
    if not root.is_dir():
        return None
    lists = _lists_in([root], encoding) or _lists_in(list_folder(root)[1], encoding)
    # One list alone is more likely somebody's note than the definition of the data.
    if sum(map(len, lists.values())) < 2 or not any("train" in own for own in lists.values()):
        return None
    entries = [entry for site, own in lists.items() for entry in _site_entries(site, own, root)]
    texts = (text for own in lists.values() for text in own.values())
    notes = [note for text in texts for note in encoding_notes(text, source)]

    named = {entry.path for entry in entries}
    unlisted = [str(path.relative_to(root)) for path in images_under(root) if path not in named]
    if unlisted:
        notes.append(f"Left out, in no list file: {listed(unlisted, most=3)}.")
    return Listing(root, in_folder_order(entries), tuple(lists), tuple(notes))


def _lists_in(folders: list[Path], encoding: str | None) -> dict[str, dict[Split, Text]]:
    lists: dict[str, dict[Split, Text]] = {}
    for path in sorted(path for folder in folders for path in folder.glob("*_*.[tT][xX][tT]")):
        name = _FILE_NAME.fullmatch(name_of(path))
        if not name or is_clutter(path.name) or not (split := split_named(name["split"])):
            continue
        text = read_text(path, encoding)
        if _IMAGE_LINE.search(text.content.replace("\r", "\n")):  # Otherwise a stray note.
            other = lists.setdefault(name["site"], {}).setdefault(split, text).path
            if other != path:
                raise InputError(f"Both {other} and {path} list one split. Move one of them away.")
    return lists


def _site_entries(site: str, lists: dict[Split, Text], root: Path) -> list[Entry]:
    files = {split: _read_list(text, root) for split, text in lists.items()}
    if "train" in files and set(files["train"]) <= set(files.get("test", ())):
        # PACS's test list is the whole domain, for when it is held out. It sets nothing aside.
        validation = set(files.get("validation", ()))
        files["train"] = [path for path in files.pop("test") if path not in validation]

    entries: dict[Path, Entry] = {}
    for split, paths in files.items():
        for path in paths:
            first = entries.setdefault(path, Entry(path, name_of(path.parent), site, split))
            if first.split and first.split != split:
                raise InputError(
                    f"{path} is in both {lists[first.split].path.name} and "
                    f"{lists[split].path.name}, which inflates the score. Take it out of one."
                )
    return list(entries.values())


def _read_list(text: Text, root: Path) -> list[Path]:
    source, lines = text.path, []
    for line, written in enumerate(text.content.splitlines(), start=1):
        if match := _LINE.fullmatch(written):
            lines.append((line, match["path"], int(match["number"])))
        elif written.strip():
            raise InputError(
                f'{source}, line {line}: "{written.strip()}" is not a path and a number. '
                "Correct the line, or delete it."
            )
    files = locate([path for _, path, _ in lines], source, root)
    number_of: dict[str, int] = {}
    folder_of: dict[int, str] = {}
    for (line, _, number), file in zip(lines, files, strict=True):
        folder = identity(file.parent.name)
        expected = number_of.setdefault(folder, number), folder_of.setdefault(number, folder)
        if expected != (number, folder):
            raise InputError(
                f'{source}, line {line}: the label {number} and the folder "{file.parent.name}" '
                "are paired differently on an earlier line. Correct the label, or use a manifest."
            )
    return files


def list_tiny_imagenet(source: Source) -> Listing | None:
    """List Tiny-ImageNet, if this is it. Its test images have no labels, so `val` is the test."""
    root = unwrapped(source.data)
    annotations = root / "val" / "val_annotations.txt"
    if not annotations.is_file() or not (root / "train").is_dir():
        return None
    rows = delimited_rows(read_text(annotations), "\t")
    label_of = {cells[0]: cells[1] for _, cells in rows if len(cells) > 1}
    entries = [
        Entry(path, name_of(folder), split="train")
        for folder in list_folder(root / "train")[1]
        for path in images_under(folder)
    ]
    for path in images_under(root / "val"):
        if path.name not in label_of:
            raise InputError(f"{annotations} has no label for {path}. Restore it from the archive.")
        entries.append(Entry(path, label_of[path.name], split="test"))
    return Listing(root, entries)


def list_terra_incognita(source: Source) -> Listing | None:
    """List DomainBed's part of Caltech Camera Traps, if this is it. A burst is a group."""
    root = unwrapped(source.data)
    if not (root / _TERRA_IMAGES).is_dir():
        return None
    files = {path.name: path for path in images_under(root / _TERRA_IMAGES)}
    found: dict[Path, set[Entry]] = {}
    for file in (path for pattern in _TERRA_ANNOTATIONS for path in root.glob(pattern)):
        try:
            entries = _camera_trap_entries(json.loads(file.read_bytes()), files)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"Cannot read the annotations {file}: {first_line(error)}. "
                "Restore them from the archive."
            ) from None
        for entry in entries:
            found.setdefault(entry.path, set()).add(entry)
    if not found:
        raise InputError(
            f"{root} has no annotations for the images in {_TERRA_IMAGES}. "
            "Unpack eccv_18_annotations.tar.gz there."
        )
    entries = [entry for own in found.values() if len(own) == 1 for entry in own]
    mixed = len(found) - len(entries)
    notes = (f"Images left out because they show two species: {mixed}.",) if mixed else ()
    sites = tuple(sorted({entry.site for entry in entries}))
    return Listing(root, in_folder_order(entries), sites, notes)


def _camera_trap_entries(document: Any, files: dict[str, Path]) -> list[Entry]:
    species = {category["id"]: category["name"] for category in document["categories"]}
    images = {
        image["id"]: image
        for image in document["images"]
        if str(image["location"]) in _TERRA_LOCATIONS and image["file_name"] in files
    }
    return [
        Entry(
            files[image["file_name"]], label, f"location_{image['location']}", None, image["seq_id"]
        )
        for annotation in document["annotations"]
        if (image := images.get(annotation["image_id"]))
        and (label := species[annotation["category_id"]]) in _TERRA_CLASSES
    ]
