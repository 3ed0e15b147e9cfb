"""A class or a site keeps its name from a source through a run to its later uses."""

import csv
import shutil
from pathlib import Path

import pytest

from fedsight.config import Settings
from fedsight.runs.reading import find_private, read_result
from fedsight.runs.watch import identify_data
from tests.support.images import RESNET, touch_images
from tests.support.in_process import run_in_process

# The source swaps disc and ring, and then the run swaps ring and stripes.
FINAL = {"disc": "stripes", "ring": "disc", "stripes": "ring"}


def listed(run):
    with find_private(run, "split.csv").open() as file:
        return {(Path(row["path"]).parent.name, row["label"]) for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    for number, site in enumerate(("lyon", "oslo", "pune"), start=7):
        shutil.copytree(shapes / site, root / f"images/{number}")
    source = '[[source]]\ndata = "images"\nrename-classes = { disc = "ring", ring = "disc" }\n'
    (root / "sources.toml").write_text(source)
    run_in_process(
        {"data": root / "sources.toml", "rename-classes": "ring=stripes,stripes=ring"}
        | {"model": RESNET, "image-size": 32, "holdout": "8.0", "out": root / "run"}
    )
    return root / "run"


def test_a_swap_is_made_once_in_the_run_and_once_in_evaluating(fedsight, run, tmp_path):
    assert listed(run) == set(FINAL.items())
    for data in (run.with_name("sources.toml"), find_private(run, "split.csv")):
        assert fedsight("evaluate", run, data, "--out", tmp_path / data.stem)[0] == 0
        assert listed(tmp_path / data.stem) == set(FINAL.items())
    assert read_result(tmp_path / "split").accuracy == read_result(run).accuracy


def test_a_renaming_that_is_asked_for_applies_to_a_split_list_too(fedsight, run, tmp_path):
    flags = ("--rename-classes", "disc=ring,ring=disc", "--out", tmp_path / "scores")
    assert fedsight("evaluate", run, find_private(run, "split.csv"), *flags)[0] == 0
    assert listed(tmp_path / "scores") == {
        ("disc", "stripes"),
        ("ring", "ring"),
        ("stripes", "disc"),
    }


def test_a_flag_finds_a_site_under_any_spelling(fedsight, run):
    assert read_result(run).sites == ["7", "9"]
    image = run.with_name("images") / "7/disc/000.png"
    first, second = (fedsight("predict", run, image, "--site", site)[:2] for site in ("7", "7.0"))
    assert (first[0], first) == (0, second)


def test_the_names_of_patients_are_part_of_the_data_where_they_decide_the_split(tmp_path):
    touch_images(tmp_path, "cat/patient1/1.png", "cat/patient1/2.png", "dog/patient2/3.png")
    settings = [Settings.parse({"data": tmp_path, "split-by": by}) for by in ("order", "content")]
    by_order, by_content = map(identify_data, settings)
    (tmp_path / "dog/patient2").rename(tmp_path / "dog/patient3")
    assert identify_data(settings[0]) == by_order
    assert identify_data(settings[1]) != by_content
