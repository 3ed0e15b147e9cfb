"""What a model has seen: `--split-from`, `adapt` beside a test split, and `evaluate`."""

import shutil

import pytest
from PIL import Image

from fedsight.core.errors import InputError
from fedsight.runs.reading import read_result
from tests.datasets.helpers import SPLITS, paths, plan, sizes
from tests.support.images import CLASSES, RESNET, write_classes, write_sites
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


@pytest.mark.parametrize("names", [CLASSES, ("a", "b", "c")], ids=["labels", "no labels"])
def test_adapt_passes_over_a_test_folder(run, fedsight, tmp_path, names):
    write_classes(tmp_path / "new/train", 10, names)
    write_classes(tmp_path / "new/Test set", 3, names)
    assert fedsight("adapt", run, tmp_path / "new", "--out", tmp_path / "out")[0] == 0
    used = read_result(tmp_path / "out").adaptation
    assert (used.images, used.labelled) == (30, names == CLASSES)


@pytest.mark.parametrize("folder", ["", "images"])
def test_adapt_reads_a_folder_by_the_column_that_is_named(run, fedsight, tmp_path, folder):
    files = sorted(write_classes(tmp_path / "new" / folder, per_class=11).rglob("*.png"))
    rows = "".join(f"{path},{path.parent.name}\n" for path in files[1:])
    (tmp_path / "new/sheet.csv").write_text(f"path,dx\n{rows}")
    flags = ("--label-column", "dx", "--out", tmp_path / "out")
    assert fedsight("adapt", run, tmp_path / "new", *flags)[0] == 0
    used = read_result(tmp_path / "out").adaptation
    assert (used.images, used.labelled) == (32, True)


def sides(federation):
    return {path.name: split for split in SPLITS for path in paths(federation, split)}


def renamed(shapes, folder):
    """Copy the data, with each file under a name of its own."""
    for path in shutil.copytree(shapes, folder).rglob("*.png"):
        path.rename(path.with_name("-".join(path.parts[-3:])))
    return folder


@pytest.mark.parametrize("method", [{}, {"method": "fedq", "readout": "none"}])
def test_split_from_keeps_a_split_under_any_seed_and_names(run, shapes, tmp_path, method):
    root = renamed(shapes, tmp_path / "moved")
    before = sides(plan(root))
    for site in ("lyon", "rome"):
        for path in write_classes(tmp_path / f"new-{site}", per_class=8).rglob("*.png"):
            (folder := root / site / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.rename(folder / f"new-{site}-{folder.name}-{path.name}")
    federation = plan(root, split_from=run, seed=5, **method)
    after = sides(federation)
    assert {name: after[name] for name in before} == before
    assert "test" not in {after[name] for name in after.keys() - before}
    assert federation.notes == ()


def test_split_from_says_when_the_test_is_no_longer_the_same(run, shapes, tmp_path):
    root = renamed(shapes, tmp_path / "moved")
    paths(plan(root), "test")[0].unlink()
    assert "not all the same" in plan(root, split_from=run).notes[0]


def test_split_from_refuses_what_it_cannot_keep(run, shapes, tmp_path):
    other = write_sites(tmp_path / "other", {"a": 8, "b": 8})
    with pytest.raises(InputError, match="lists none of these images"):
        plan(other, split_from=run)
    with pytest.raises(InputError, match="needs a finished run and its private folder"):
        plan(shapes, split_from=shutil.copytree(run, tmp_path / "shared"))
    shutil.copytree(run.with_suffix(".private"), tmp_path / "shared.private")
    (tmp_path / "shared.private/split.csv").write_text("path\n1.png\n")
    with pytest.raises(InputError, match="Cannot read the split"):
        plan(shapes, split_from=tmp_path / "shared")


def test_split_from_reads_a_list_of_format_1(shapes, tmp_path):
    federation = plan(shapes, split_by="order")
    rows = "".join(f"{p},x,y,{split},\n" for split in SPLITS for p in paths(federation, split))
    (tmp_path / "private").mkdir()
    (tmp_path / "private/split.csv").write_text(f"path,label,site,split,group\n{rows}")
    kept = plan(shapes, split_from=tmp_path)
    assert [paths(kept, split) for split in SPLITS] == [paths(federation, s) for s in SPLITS]


def test_evaluate_counts_the_images_that_the_model_has_seen(run, shapes, fedsight, tmp_path):
    def seen(model, data):
        assert fedsight("evaluate", model, data, "--out", tmp_path / "out", "--overwrite")[0] == 0
        result = read_result(tmp_path / "out")
        assert ("test-copies" in {c.kind for c in result.cautions}) == bool(result.test_copies)
        return result.test_copies

    trained = sum(sizes(plan(shapes))["pune"][:2])
    for path in (root := renamed(shapes, tmp_path / "moved")).glob("pune/ring/*"):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    assert seen(run, root / "pune") == trained

    new = write_classes(tmp_path / "new", per_class=5)
    assert seen(run, new) == 0
    assert fedsight("adapt", run, new, "--out", tmp_path / "adapted")[0] == 0
    assert seen(tmp_path / "adapted", new) == 15
    assert fedsight("adapt", tmp_path / "adapted", new, "--out", tmp_path / "twice")[0] == 0
    assert [read_result(tmp_path / name).test_copies for name in ("adapted", "twice")] == [0, 15]
    assert seen(tmp_path / "adapted", root / "pune") == trained
