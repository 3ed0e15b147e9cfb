"""Data sets whose published layout needs a reader of its own."""

import json
from pathlib import Path
from typing import Any

from fedsight.datasets.files import images_under, list_folder, name_of
from fedsight.datasets.listing import Entry, Listing
from fedsight.datasets.locating import in_folder_order
from fedsight.datasets.tables import delimited_rows
from fedsight.datasets.text_files import read_text
from fedsight.errors import InputError, first_line

# What the archives of PACS, Office-Home, TerraIncognita and Tiny-ImageNet unpack into.
_WRAPPERS = {"kfold", "OfficeHomeDataset_10072016", "terra_incognita", "tiny-imagenet-200"}

_TERRA_IMAGES = "eccv_18_all_images_sm"
_TERRA_ANNOTATIONS = ("eccv_18_annotation_files/[!.]*.json", "caltech_images_*.json")
_TERRA_LOCATIONS = {"38", "43", "46", "100"}
_TERRA_CLASSES = {
    *("bird", "bobcat", "cat", "coyote", "dog"),
    *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
}


def unwrapped(root: Path) -> Path:
    """Return the folder that a known archive made, if that is all there is, or else the root."""
    subfolders = list_folder(root)[1]
    return subfolders[0] if len(subfolders) == 1 and subfolders[0].name in _WRAPPERS else root


def list_tiny_imagenet(root: Path) -> Listing | None:
    """List Tiny-ImageNet, if this is it. Its test images have no labels, so `val` is the test."""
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


def list_terra_incognita(root: Path) -> Listing | None:
    """List DomainBed's part of Caltech Camera Traps, if this is it. A burst is a group."""
    if not (root / _TERRA_IMAGES).is_dir():
        return None
    files = {path.name: path for path in images_under(root / _TERRA_IMAGES)}
    found: dict[Path, set[Entry]] = {}
    for source in (path for pattern in _TERRA_ANNOTATIONS for path in root.glob(pattern)):
        try:
            entries = _camera_trap_entries(json.loads(source.read_bytes()), files)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"Cannot read the annotations {source}: {first_line(error)}. "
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
    return Listing(root, in_folder_order(entries), notes=notes)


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
