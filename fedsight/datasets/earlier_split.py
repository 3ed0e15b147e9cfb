"""Keeping the split of an earlier run, whose images are recognised by their content."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple, get_args

from fedsight.core.errors import InputError
from fedsight.core.names import Split
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.copies import are_copies
from fedsight.datasets.images.decoding import content_digest


class ListedImage(NamedTuple):
    """An image as a run lists it. With several `findings`, it has its label for each."""

    path: str
    label: str
    site: str
    split: Split
    group: str
    sha256: str
    findings: Sequence[int] = ()


class EarlierSplit(NamedTuple):
    """A run, and the images that it lists."""

    run: Path
    images: Sequence[ListedImage]


def splits_in(listed: Sequence[ListedImage], paths: Sequence[Path]) -> dict[Path, Split]:
    """Return the split of each file that is a listed image, or else a near copy of one.

    A near copy is known only while the listed file is still in its place.
    """
    # The data may have parted copies. One that is not told apart by its path counts as seen.
    by_split = sorted(listed, key=lambda image: -get_args(Split).index(image.split))
    by_content = {image.sha256: image.split for image in by_split}
    in_place = {(Path(image.path), image.sha256): image.split for image in listed}
    found = {
        path: in_place.get((path, digest), by_content[digest])
        for path in paths
        if (digest := sha256_of(path)) and digest in by_content
    }
    for split in get_args(Split):
        rest = [path for path in paths if path not in found]
        digests = {Path(image.path): image.sha256 for image in listed if image.split == split}
        alike = compress(digests, are_copies(list(digests), rest)) if rest and digests else ()
        if originals := [path for path in alike if sha256_of(path) == digests[path] != ""]:
            found |= dict.fromkeys(compress(rest, are_copies(rest, originals)), split)
    return found


def with_split_of(earlier: EarlierSplit, catalogue: Catalogue) -> Catalogue:
    """Give each image its split in a run. A new one follows its group, or else is for training."""
    (run, listed), images = earlier, catalogue.images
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
            "not all the same. `fedsight compare` scores both models on those that they share.",
        )
    return replace(catalogue, splits=splits, notes=notes)


def sha256_of(path: Path) -> str:
    """Return a file's hash as a run lists it, or "" if it cannot be read."""
    with suppress(InputError):
        return content_digest(path).hex()
    return ""
