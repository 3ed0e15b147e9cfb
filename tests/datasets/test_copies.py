"""Copies of one picture are one group, and an image's side follows from its content."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fedsight.core.errors import InputError
from fedsight.datasets.checking import count_test_copies
from fedsight.datasets.copies import are_copies, with_copies_joined
from tests.datasets.helpers import paths, plan, read

COPIES = {
    "same.png": lambda image, path: image.save(path),
    "format.bmp": lambda image, path: image.save(path),
    "saved.jpg": lambda image, path: image.save(path, quality=60),
    "small.jpg": lambda image, path: image.resize((60, 66)).save(path, quality=80),
}


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize((96, 96), Image.Resampling.BICUBIC).save(path)


@pytest.fixture
def root(tmp_path):
    """Three sites, each with 20 pictures of each of two classes."""
    generator = np.random.default_rng(0)
    for n in range(120):
        path = tmp_path / "data" / "abc"[n % 3] / ("cat", "dog")[n % 2] / f"{n}.png"
        save(generator.integers(0, 255, (16, 16, 3)), path)
    return tmp_path / "data"


def copy(path, kind, folder=None):
    new = (folder or path.parent) / f"{path.stem}-{kind}"
    with Image.open(path) as image:
        COPIES[kind](image, new)
    return new


def sides(federation):
    """Return the splits in which each picture is."""
    found = {}
    for split in ("train", "validation", "test"):
        for path in paths(federation, split):
            found.setdefault(path.stem.partition("-")[0], set()).add(split)
    return found


@pytest.mark.parametrize("layout", [{}, {"sites": 3}, {"method": "fedq", "readout": "none"}])
def test_copies_are_on_one_side_at_any_site(root, layout):
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        elsewhere = root / "abc"[number % 3] / path.parent.name
        copy(path, list(COPIES)[number % 4], elsewhere)
    federation = plan(root, **layout)
    assert [len(splits) for splits in sides(federation).values()] == [1] * 120
    assert count_test_copies(federation) == 0


def test_new_names_and_smaller_copies_move_nothing(root):
    before = sides(plan(root))
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        copy(path, "small.jpg")
        path.rename(path.with_stem(f"{path.stem}-{-number}"))
    assert sides(plan(root)) == before


def test_a_copy_joins_two_patients_and_a_blank_image_does_not(root):
    first, second, third = sorted((root / "a/cat").iterdir())[:3]
    for name in "xy":
        save(np.zeros((4, 4)), root / f"{name}.png")
    rows = [(first, 1), (copy(first, "saved.jpg"), 2), (second, 2), ("x.png", 2), ("y.png", 3)]
    lines = [f"{path},cat,{patient}" for path, patient in rows] + [f"{third},dog,3"]
    (root / "sheet.csv").write_text("\n".join(["path,label,group", *lines]))
    images = with_copies_joined(read(root / "sheet.csv")).images
    apart = images.where(images.groups != images.groups[images.paths.index(first)])
    assert set(apart.paths) == {root / "y.png", third}


def test_the_held_out_site_is_not_tested_on_what_others_train_on(root):
    own = set((root / "c").rglob("*.png"))
    copy(next((root / "a/cat").iterdir()), "small.jpg", root / "c/cat")
    federation = plan(root, holdout="c")
    assert set(paths(federation, "test")) == own
    assert "leaves out 1 of the held-out site's images" in federation.notes[0]
    shutil.copytree(root / "a", root / "d")
    with pytest.raises(InputError, match='copies of all the images of "d"'):
        plan(root, holdout="d")


def test_copies_in_the_datas_own_splits_stay_and_are_counted(root):
    for site in "ab":
        shutil.move(root / site, root.parent / "given" / site / "train")
    (tests := root.parent / "given/a/test/cat").mkdir(parents=True)
    tested = copy(next(root.parent.glob("given/a/train/cat/*")), "saved.jpg", tests)
    shutil.move(root / "c", root.parent / "given/c")
    follower = copy(tested, "small.jpg", root.parent / "given/c/cat")
    federation = plan(root.parent / "given")
    assert {tested, follower} <= set(paths(federation, "test"))
    assert count_test_copies(federation) == 2


@pytest.mark.parametrize(
    "draw",
    [
        lambda noise, number: np.full((8, 8, 3), 100 + number),
        lambda noise, number: 255 * noise,
        lambda noise, number: 100 * noise + 150 * (np.arange(96) < 24)[:, None],
    ],
    ids=["flat", "noise", "noise with a mark"],
)
def test_made_up_images_are_not_joined(tmp_path, draw):
    generator = np.random.default_rng(0)
    files = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(files):
        save(draw(generator.random((96, 96, 3)), number), path)
    assert not are_copies(files[:20], files[20:]).any()


def test_one_pattern_in_two_colours_is_two_pictures(tmp_path):
    pattern = np.random.default_rng(0).random((16, 16, 1))
    save(pattern * [255, 0, 0], tmp_path / "red.png")
    save(pattern * [0, 0, 255], tmp_path / "blue.png")
    assert not are_copies([tmp_path / "red.png"], [tmp_path / "blue.png"]).any()


def test_a_class_of_look_alikes_is_still_split_with_a_warning(root):
    generator = np.random.default_rng(0)
    pattern = generator.integers(0, 250, (16, 16, 3))
    for path in root.glob("*/cat/*"):
        save(pattern + generator.integers(0, 3, pattern.shape), path)
    federation = plan(root)
    assert "cat" in {path.parent.name for path in paths(federation, "test")}
    assert "look the same" in federation.notes[0]


@pytest.mark.slow
def test_real_lesions_are_not_joined_and_their_copies_are(real_data, tmp_path):
    images = with_copies_joined(read(real_data / "skin")).images
    assert len(set(images.groups)) == len(images)
    copies = [copy(path, "small.jpg", tmp_path) for path in images.paths[::10]]
    assert are_copies(copies, images.paths).all()
