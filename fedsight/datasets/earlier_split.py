"""The split that an earlier run listed in its private folder, matched to images by content."""

import csv
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple, get_args

from fedsight.core.csv_output import unescaped
from fedsight.core.errors import InputError
from fedsight.core.names import Split
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.copies import are_copies
from fedsight.datasets.images.decoding import content_digest


class ListedImage(NamedTuple):
    """The columns of split.csv that describe an image. Lists of format 1 have no `sha256`."""

    path: str
    label: str
    site: str
    split: Split
    group: str
    sha256: str = ""


def read_split_list(file: Path) -> list[ListedImage]:
    """Return each image of a split.csv once."""
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as table:
            images = [
                ListedImage._make(unescaped(row[title]) for title in ListedImage._fields)
                for cells in csv.DictReader(table, restval="")
                for row in [{"sha256": ""} | cells]
            ]
        if all(image.split in get_args(Split) for image in images):
            return list(dict.fromkeys(images))
    except (OSError, KeyError, csv.Error):
        pass
    raise InputError(f"Cannot read the split in {file}. Restore the file as the run wrote it.")


def splits_in(listed: Sequence[ListedImage], paths: Sequence[Path]) -> dict[Path, Split]:
    """Return the split of each file that is a listed image, or else a near copy of one.

    A near copy is known only while the listed file is still in its place.
    """
    now = {image: _sha256(Path(image.path)) for image in listed}
    # An earlier release may have parted copies. One that is not told apart by its path was seen.
    by_split = sorted(listed, key=lambda image: -get_args(Split).index(image.split))
    by_content = {image.sha256 or now[image]: image.split for image in by_split}
    intact = {Path(i.path): i.split for i in listed if now[i] and i.sha256 in ("", now[i])}
    by_content.pop("", None)
    found = {p: split for p in paths if (split := intact.get(p) or by_content.get(_sha256(p)))}
    for split in get_args(Split):
        rest = [path for path in paths if path not in found]
        if rest and (originals := [path for path in intact if intact[path] == split]):
            found |= dict.fromkeys(compress(rest, are_copies(rest, originals)), split)
    return found


def with_split_of(run: Path, catalogue: Catalogue) -> Catalogue:
    """Give each image its split in a run. A new one follows its group, or else is for training."""
    images, listed = catalogue.images, read_split_list(_split_list_of(run))
    known = splits_in(listed, images.paths)
    if not known:
        raise InputError(
            f"--split-from {run} lists none of these images. Name a run on the same data."
        )
    groups = dict(zip(images.paths, images.groups.tolist(), strict=True))
    of_group = {groups[path]: split for path, split in known.items()}
    splits = {
        path: known.get(path) or of_group.get(group) or catalogue.splits.get(path, "train")
        for path, group in groups.items()
    }
    then, now = sum(image.split == "test" for image in listed), [*splits.values()].count("test")
    notes = catalogue.notes
    if now != then or now != [*known.values()].count("test"):
        notes += (
            f"The test of --split-from had {then:,} images, and these data give {now:,} that are "
            "not all the same. Compare the two models with `fedsight evaluate` on one set.",
        )
    return replace(catalogue, splits=splits, notes=notes)


def _split_list_of(run: Path) -> Path:
    """Find a run's list: beside it, unless another run left that, or within it in format 1."""
    own, private = _run_id(run), Path(f"{os.path.realpath(run)}.private")
    file = (private if own else run / "private") / "split.csv"
    if not os.access(file, os.R_OK) or own not in (None, _run_id(private)):
        raise InputError(
            f"--split-from needs a finished run and its private folder, which for {run} is "
            f"{private}. If the run was moved or renamed, move that folder too."
        )
    return file


def _run_id(folder: Path) -> object:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / "settings.json").read_bytes())["run_id"]
    return None


def _sha256(path: Path) -> str:
    with suppress(InputError):
        return content_digest(path).hex()
    return ""
