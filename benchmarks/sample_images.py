"""Write a seeded sample of a data set as image folders, for the tables of docs/results.md.

    python benchmarks/sample_images.py SOURCE OUT --per-class 430
    python benchmarks/sample_images.py SOURCE OUT --every 2

SOURCE is a folder of class folders, or holds the training files of MNIST or Fashion-MNIST.
With --every it may have any layout, which the sample keeps.
"""

import argparse
import gzip
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from fedsight.core.seeds import derive_generator
from fedsight.datasets.images.files import images_under, list_folder

IDX_IMAGES, IDX_LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def choose(available: int, wanted: int, class_name: str) -> list[int]:
    """Return the positions of one class's sample."""
    return sorted(derive_generator(0, class_name).permutation(available)[:wanted].tolist())


def sample_idx(source: Path, out: Path, per_class: int) -> None:
    """Write 28 px PNG files, in folders named by the label's number."""
    images = np.frombuffer(gzip.decompress((source / IDX_IMAGES).read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((source / IDX_LABELS).read_bytes()), np.uint8, offset=8)
    for name in map(str, np.unique(labels)):
        members = images.reshape(-1, 28, 28)[labels == int(name)]
        (out / name).mkdir(parents=True)
        for index in choose(len(members), per_class, name):
            Image.fromarray(members[index]).save(out / name / f"{index:05}.png")


def sample_folders(source: Path, out: Path, per_class: int) -> None:
    """Copy files from each class folder."""
    for folder in list_folder(source)[1]:
        members = list(images_under(folder))
        (out / folder.name).mkdir(parents=True)
        for index in choose(len(members), per_class, folder.name):
            shutil.copy(members[index], out / folder.name)


def thin_out(source: Path, out: Path, step: int) -> None:
    """Copy every so many files, which keeps the proportions of sites and classes."""
    for path in list(images_under(source))[::step]:
        copy = out / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a seeded sample as image folders.")
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--per-class", type=int)
    size.add_argument("--every", type=int)
    arguments = parser.parse_args()
    sample = sample_idx if (arguments.source / IDX_IMAGES).exists() else sample_folders
    if arguments.every:
        thin_out(arguments.source, arguments.out, arguments.every)
    else:
        sample(arguments.source, arguments.out, arguments.per_class)
