"""What a model has seen: `--split-from`, `adapt` beside a test split, and `evaluate`."""

import shutil

import pytest

from fedsight.artifacts.reading import read_result
from tests.support.images import RESNET, write_classes
from tests.support.in_process import run_in_process

RECIPE = {"model": RESNET, "image-size": 32}


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("seen") / "run"
    run_in_process(RECIPE | {"data": shapes, "out": out})
    return out


def test_adapt_fits_on_no_test_image_nor_on_a_copy_of_one(run, fedsight, tmp_path):
    files = sorted(write_classes(tmp_path / "new", per_class=10).rglob("*.png"))
    splits = {path: "test" if number % 2 else "train" for number, path in enumerate(files)}
    splits[shutil.copy(files[1], files[1].with_stem("copy"))] = "train"
    rows = "".join(f"{path},{path.parent.name},{split}\n" for path, split in splits.items())
    (tmp_path / "sheet.csv").write_text(f"path,label,split\n{rows}")
    assert fedsight("adapt", run, tmp_path / "sheet.csv", "--out", tmp_path / "out")[0] == 0
    assert read_result(tmp_path / "out").adaptation.images == 15

    (tmp_path / "sheet.csv").write_text(f"path,label,split\n{rows.replace(',train', ',test')}")
    status, _, errors = fedsight("adapt", run, tmp_path / "sheet.csv", "--out", tmp_path / "no")
    assert (status, "are in its test split" in errors) == (2, True)


def test_adapt_without_labels_passes_over_a_test_folder(run, fedsight, tmp_path):
    write_classes(tmp_path / "new/train", per_class=10)
    write_classes(tmp_path / "new/Test set", per_class=3)
    assert fedsight("adapt", run, tmp_path / "new", "--out", tmp_path / "out")[0] == 0
    assert read_result(tmp_path / "out").adaptation.images == 30
