"""`predict --heat-maps`, on images in which only a planted mark tells the class."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fedsight.config.defaults import MODELS
from fedsight.runs.heat_maps import Explainer
from fedsight.runs.model import load_stored_model
from tests.support.images import DINO, RESNET
from tests.support.in_process import run_in_process
from tests.support.volumes import write_clip

WIDTH, HEIGHT, RADIUS = 180, 120, 11
PLACES = [(60, 32), (120, 35), (62, 88), (118, 85)]
CROPPING = {"model": RESNET, "tune": "head", "image-size": 128, "whole-image": False}


def picture(seed, *marks):
    """Return a mottled image with discs, each given as its centre and its colour."""
    coarse = np.random.default_rng(seed).integers(120, 200, (6, 9, 3), np.uint8)
    image = Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    for centre, colour in marks:
        ImageDraw.Draw(image).circle(centre, RADIUS, fill=colour)
    return image


def heat_of(path):
    pixels = np.asarray(Image.open(path), int)
    return pixels[..., 0] - pixels[..., 2]


def peak_of(path):
    rows, columns = np.nonzero((heat := heat_of(path)) >= 0.9 * heat.max())
    return np.array([columns.mean(), rows.mean()])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("marks")
    places = np.random.default_rng(0).integers((55, 25), (125, 95), (48, 2)).tolist()
    for number, place in enumerate(places):
        folder = root / ("plain", "marked")[number % 2]
        folder.mkdir(exist_ok=True)
        picture(number, *[(place, "black")] * (number % 2)).save(folder / f"{number}.png")
    return root


def train(data, out, **config):
    run_in_process({"data": data, "sites": 2, "alpha": 100, "out": out} | config)
    return out


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("marks") / "run", **CROPPING)


@pytest.fixture
def maps_of(fedsight, tmp_path):
    """Return the rows of `predict` for some images, which it saves under the names given."""

    def predict(run, images):
        for name, image in images.items():
            (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / "new" / name, exif=image.getexif())
        status, rows, errors = fedsight(
            "predict", run, tmp_path / "new", "--heat-maps", tmp_path / "maps"
        )
        assert status == 0, errors
        return rows

    return predict


def assert_finds_the_marks(run, maps_of):
    images = {f"{n}.png": picture(100 + n, (place, "black")) for n, place in enumerate(PLACES)}
    for row, place in zip(maps_of(run, images), PLACES, strict=True):
        assert row["label"] == "marked"
        assert Image.open(row["heat_map"]).size == (WIDTH, HEIGHT)
        assert np.linalg.norm(peak_of(row["heat_map"]) - place) < 1.5 * RADIUS


def test_a_convolutional_network_finds_the_mark(run, maps_of):
    assert_finds_the_marks(run, maps_of)


@pytest.mark.parametrize(
    "config",
    [
        {"method": "fedq", "encoders": RESNET, "anchor-count": 10, "image-size": 192},
        {"model": DINO, "tune": "lora", "rounds": 1, "local-steps": 1, "image-size": 84},
        pytest.param({"model": MODELS["head"], "tune": "head"}, marks=pytest.mark.slow),
    ],
    ids=["fedq", "a tuned transformer", "pooling by attention"],
)
def test_the_other_models_find_it_too(data, config, maps_of, tmp_path):
    assert_finds_the_marks(train(data, tmp_path / "run", **config), maps_of)


def test_the_map_changes_when_the_head_is_randomised(run, tmp_path):
    picture(100, (PLACES[0], "black")).save(path := tmp_path / "marked.png")
    model = load_stored_model(run, None, "cpu")

    def evidence():
        return Explainer(model).cached_evidence(path, model.classes.index("marked")).ravel()

    trained, likenesses = evidence(), []
    torch.manual_seed(0)
    for _ in range(12):
        model.head.layer.weight.normal_()
        likenesses.append(np.corrcoef(trained, evidence())[0, 1])
    assert np.mean(likenesses) < 0.5


def test_a_map_is_upright_and_dark_where_the_image_was_cut(run, maps_of):
    upright = picture(100, (PLACES[1], "black"))
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    stored.getexif()[0x0112] = 6
    first, second = maps_of(run, {"a.png": upright, "b.png": stored})
    drawn = np.asarray(Image.open(first["heat_map"]))
    assert (drawn == np.asarray(Image.open(second["heat_map"]))).all()

    # The model sees the middle 114 pixels of each side.
    is_dark = drawn.max(axis=2) < 0.5 * np.asarray(upright.convert("L"))
    assert np.flatnonzero(~is_dark[HEIGHT // 2])[[0, -1]] == pytest.approx([33, 146], abs=1)
    assert np.flatnonzero(~is_dark[:, WIDTH // 2])[[0, -1]] == pytest.approx([3, 116], abs=1)


def test_images_of_one_name_each_get_a_file(run, maps_of, tmp_path):
    names = ["a/x.jpg", "a/x.png", "a_x-2.png", "b/x.png", f"{'é' * 120}/{'é' * 120}.png"]
    rows = maps_of(run, {name: picture(0) for name in names})
    files = [Path(row["heat_map"]) for row in rows]
    assert sorted(files) == sorted((tmp_path / "maps").iterdir())
    assert len(files) == len(names)
    assert {"a_x.png", "a_x-2.png", "b_x.png"} < {file.name for file in files}


def test_a_clip_gets_its_frames_side_by_side(run, fedsight, tmp_path):
    frames = [picture(0, *[(PLACES[3], "black")] * (number != 2)) for number in range(3)]
    clip = write_clip(tmp_path / "clip.dcm", np.stack(frames))
    _, (row,), _ = fedsight("predict", run, clip, "--heat-maps", tmp_path / "maps")
    heat = heat_of(row["heat_map"])
    assert (row["label"], heat.shape) == ("marked", (2 * HEIGHT, 2 * WIDTH))
    x, y = PLACES[3]
    assert min(heat[y, x], heat[y, x + WIDTH]) > 5 * heat[y + HEIGHT, x]


def test_each_finding_that_is_present_shows(maps_of, tmp_path):
    colours, lines = ("black", "yellow"), ["path,black,yellow"]
    for number in range(64):
        has, places = (number % 2, number // 2 % 2), np.roll(PLACES, number // 4, axis=0).tolist()
        marks = [(places[n], colour) for n, colour in enumerate(colours) if has[n]]
        picture(number, *marks).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,{has[0]},{has[1]}")
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    config = CROPPING | {"label-columns": "black,yellow", "validation-fraction": 0.3}
    run = train(tmp_path / "sheet.csv", tmp_path / "run", **config)
    marks = (PLACES[0], "black"), (PLACES[3], "yellow")
    both, none = maps_of(run, {"both.png": picture(100, *marks), "none.png": picture(100)})
    assert (both["label"], none["label"]) == ("black|yellow", "No Finding")
    heat = heat_of(both["heat_map"])
    assert min(heat[y, x] for (x, y), _ in marks) > 0.6 * heat.max()
    assert not heat_of(none["heat_map"]).any()


@pytest.mark.parametrize("kind", ["fine-tuned", "harmofl", "fedq", "prototype"])
def test_every_kind_of_model_has_maps_and_a_gallery(runs, kind, shapes, fedsight, tmp_path):
    (run, _), data = runs[kind], shutil.copytree(shapes / "pune", tmp_path / "data")
    (data / "disc/000.png").rename(data / "ring/disc.png")
    (data / "ring/000.png").rename(data / "disc/ring.png")
    images = sorted(data.glob("*/001.png"))
    _, plain, _ = fedsight("predict", run, *images)
    _, rows, _ = fedsight("predict", run, *images, "--heat-maps", tmp_path / "maps")
    assert all(heat_of(row.pop("heat_map")).any() for row in rows)
    assert rows == plain != []
    assert fedsight("evaluate", run, data, "--out", tmp_path / "scores")[0] == 0
    assert "Its heat map" in (tmp_path / "scores.private/mistakes.html").read_text()


@pytest.mark.parametrize(
    ("place", "message"),
    [("data", "it holds files"), ("file", "Not a directory"), ("run", "lies in the run folder")],
)
def test_a_place_that_would_lose_or_leak_images_is_refused(run, data, fedsight, place, message):
    folder = {"data": data / "plain", "file": data / "plain/0.png", "run": run / "maps"}[place]
    status, rows, errors = fedsight("predict", run, data / "plain", "--heat-maps", folder)
    assert (status, rows) == (2, [])
    assert message in errors
