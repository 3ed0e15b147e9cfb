"""Recognising the images that an earlier run listed."""

import shutil

from PIL import Image

from fedsight.datasets import earlier_split
from fedsight.datasets.earlier_split import ListedImage, sha256_of, splits_in


def listed(paths, split):
    return [ListedImage(str(path), "ring", "lyon", split, "", sha256_of(path)) for path in paths]


def test_a_copy_is_known_anywhere_and_a_near_copy_while_its_original_is_there(shapes, tmp_path):
    seen, tested, new = sorted(shutil.copytree(shapes / "lyon/ring", tmp_path / "old").iterdir())[
        :3
    ]
    images = listed([seen], "train") + listed([tested], "test")
    copy, converted = shutil.copy(seen, tmp_path / "copy.png"), tmp_path / "converted.bmp"
    Image.open(tested).save(converted)
    assert splits_in(images, [copy, converted, new]) == {copy: "train", converted: "test"}

    seen.unlink()
    shutil.copy(new, tested)
    assert splits_in(images, [copy, converted, new]) == {copy: "train"}


def test_listed_files_that_resemble_none_are_not_read_again(shapes, monkeypatch):
    new, *others = sorted(shapes.glob("lyon/ring/*.png"))
    images, hashed = listed(others, "train"), []
    monkeypatch.setattr(earlier_split, "sha256_of", lambda p: hashed.append(p) or sha256_of(p))
    assert splits_in(images, [new]) == {}
    assert hashed == [new]
