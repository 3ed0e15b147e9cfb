"""The gallery of mistakes, from real runs, and as headless Chromium shows it."""

import csv
import os
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedsight.core.terminal import escaped
from fedsight.report import gallery
from fedsight.report.pictures import data_uri
from fedsight.runs.reading import read_result
from tests.report.runs import text_of
from tests.support.browser import measure_pages
from tests.support.images import RESNET, write_sites
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

RECIPE = {"model": RESNET, "tune": "head", "image-size": 32}
ODD_SITE, ODD_CLASS = '<b>"oslo"&', "<style>{{ 7 * 7 }}"
ODD_FILES = (
    "<img src=x onerror=alert(1)>.png",
    '"><script>{% raw %}\u202egnp.png',
    os.fsdecode(b"\xff" + b"long" * 55 + b".png"),
)
MEASURE = """
function measure(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const shown = () => all("#mistakes figure").filter(figure => figure.offsetWidth).map(figure =>
    [...figure.querySelectorAll(".label, .answer, .site, .file")].map(part => part.textContent));
  const under = select => [...select.options].reverse().map(option => {
    option.selected = true;
    return [option.textContent, shown()];
  });
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    foreign: all("script, link, main b, main style, img:not([src^='data:image/jpeg'])").length,
    decoded: all("img").every(image => image.naturalWidth),
    narrowest: Math.min(...all("img").map(image => image.width)),
    filters: all("select").map(under),
  };
}
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Sites at which some images lie in another class's folder, and have "wrong" in their names."""
    root = write_sites(tmp_path_factory.mktemp("data"), {"lyon": 20, ODD_SITE: 20, "pune": 10})
    for site in root.iterdir():
        (site / "stripes").rename(site / ODD_CLASS)
        for number, name in enumerate(ODD_FILES):
            true, given = ("disc", "ring") if number else (ODD_CLASS, "disc")
            (site / true / f"{number:03}.png").rename(site / given / f"wrong{name}")
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("gallery") / "run"
    run_in_process(RECIPE | {"data": data, "test-fraction": 0.4, "out": out})
    return out


def page_of(run):
    return (run.with_suffix(".private") / "mistakes.html").read_text()


def cells(run, section, kind):
    (part,) = re.findall(rf'(?s)<section id="{section}">.*?</section>', page_of(run)) or [""]
    return list(map(unescape, re.findall(rf'class="{kind}\b[^>]*>([^<]*)<', part)))


def rows_of(run):
    with (run.with_suffix(".private") / "split.csv").open(errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def mistakes_of(run):
    wrong = (row for row in rows_of(run) if row["prediction"] not in ("", row["label"]))
    return sorted(wrong, key=lambda row: -float(row["confidence"]))


def assert_shows_the_mistakes(run):
    wrong = mistakes_of(run)
    assert cells(run, "mistakes", "answer") == [row["prediction"] for row in wrong]
    for file, row in zip(cells(run, "mistakes", "file"), wrong, strict=True):
        assert escaped(row["path"]).endswith(file)
    assert page_of(run).count("Its heat map") == min(len(wrong), gallery.MOST_HEAT_MAPS)
    return len(wrong)


def test_the_page_has_the_lists_mistakes_in_order_and_is_private(run):
    assert assert_shows_the_mistakes(run) > 2
    tested = sum(row["split"] == "test" for row in rows_of(run))
    assert f"wrong on {len(mistakes_of(run))} of {tested} test" in text_of(page_of(run), "h1")
    assert (run.with_suffix(".private") / "mistakes.html").stat().st_mode & 0o077 == 0


def test_the_wrong_training_labels_come_first(run):
    planted = [row for row in rows_of(run) if row["split"] == "train" and "/wrong" in row["path"]]
    assert len(planted) > 2
    assert all("wrong" in file for file in cells(run, "doubts", "file")[: len(planted)])


@pytest.mark.parametrize(
    "config",
    [
        {"tune": "full", "base": "fedavg", "rounds": 1},
        {"tune": "lora", "rounds": 1, "local-steps": 1},
        {"method": "fedq", "anchor-count": 8},
    ],
    ids=["full", "lora", "fedq with two encoders"],
)
def test_each_kind_of_run_has_one(data, tiny_model, tmp_path, config):
    models = {"encoders": f"{RESNET},{tiny_model}"} if "method" in config else {"model": tiny_model}
    common = {"data": data, "test-fraction": 0.4, "image-size": 32, "out": tmp_path / "run"}
    run_in_process(common | models | config)
    assert assert_shows_the_mistakes(tmp_path / "run") > 0
    assert cells(tmp_path / "run", "doubts", "file")


@pytest.mark.parametrize("method", ["ga", "fedq"])
def test_a_partner_site_has_its_own_and_the_server_none(data, tiny_model, tmp_path, method):
    for site in ("lyon", "pune"):
        shutil.copytree(data / site, tmp_path / "data" / site)
    limits = {"min_class_images": 1, "encoder": tiny_model}
    partners = Partners(tmp_path / "kits", tmp_path / "data", **limits)
    config = {"model": tiny_model, "tune": "head"}
    if method == "fedq":
        config = {"method": "fedq", "encoders": tiny_model, "anchors": data / ODD_SITE / "disc"}
    config |= {"image-size": 32, "test-fraction": 0.4, "min-class-images": 1}
    partners.submit(config | {"out": tmp_path / "run"})
    copies = {site: partners.copies_at(site)[0] for site in partners.names}
    assert sum(map(assert_shows_the_mistakes, copies.values())) > 0
    for site, copy in copies.items():
        assert set(cells(copy, "mistakes", "site") + cells(copy, "doubts", "site")) <= {site}
    assert not list(tmp_path.glob("run*/mistakes.html"))


def test_a_repeated_run_takes_its_heat_maps_from_the_cache(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsight.runs.heat_maps.last_spatial_layer", lambda *_: 1 / 0)
    run_in_process(RECIPE | {"data": data, "test-fraction": 0.4, "out": tmp_path / "run"})
    assert page_of(tmp_path / "run") == page_of(run)


def test_a_failure_costs_the_maps_or_the_page_but_never_the_run(
    data, tmp_path, monkeypatch, capsys
):
    config = RECIPE | {"data": data, "holdout": "pune", "out": tmp_path / "run", "overwrite": True}
    monkeypatch.setattr(gallery, "Explainer", lambda _: 1 / 0)
    monkeypatch.setattr(gallery, "doubtful_labels", lambda *_: 1 / 0)
    run_in_process(config)
    output = capsys.readouterr().out
    assert "the gallery of mistakes has no heat maps" in output
    assert "the training labels were not cross-validated" in output
    assert len(cells(config["out"], "mistakes", "file")) == len(mistakes_of(config["out"])) > 0

    monkeypatch.setattr(gallery, "thumbnail", lambda *_: 1 / 0)
    run_in_process(config)
    assert "the run is stored, but its gallery of mistakes is not" in capsys.readouterr().out
    assert read_result(config["out"]).accuracy > 0.5
    assert not (tmp_path / "run.private/mistakes.html").exists()  # Not the earlier run's either.


def test_the_fullest_page_is_under_20_mb_and_leaves_no_site_out(run, tmp_path, monkeypatch):
    side, info = gallery.SIDE, gallery.read_info(run)
    noise = Image.fromarray(255 * np.random.default_rng(0).integers(0, 2, (side, side, 3), "uint8"))
    long = "\u202e'" * 2000
    images = [
        gallery.ListedImage(f"/{n}/{long}", "", f"{long}{n // 4999}", "test", "", "")
        for n in range(5000)
    ]
    wrong = [
        gallery.Mistake(image, f"{n % 300}{long}", long, 1 - n / 5000, 0)
        for n, image in enumerate(images)
    ]
    monkeypatch.setattr(gallery, "mistakes_in", lambda *_: wrong)
    monkeypatch.setattr(gallery, "thumbnail", lambda *_: noise)
    monkeypatch.setattr(gallery, "Explainer", lambda _: None)
    monkeypatch.setattr(gallery, "_with_heat_map", lambda *_: [data_uri(noise)] * 2)
    (tmp_path / "run.private").mkdir()
    gallery._write(tmp_path / "run", info, [images[0]._replace(split="train")], [], str, wrong, 1)
    page = page_of(tmp_path / "run")
    assert page.count("<figure") == gallery.MOST_MISTAKES + gallery.MOST_DOUBTS
    assert len(page.encode()) < 20e6

    alike = [mistake._replace(label="") for mistake in wrong]
    assert gallery._chosen(alike, 10) == [*alike[:9], alike[-1]]


def test_in_a_browser_it_fits_filters_and_keeps_names_as_text(run, data):
    expected = [
        [row["label"], row["prediction"], row["site"], escaped(str(file))]
        for row in mistakes_of(run)
        for file in [Path(row["path"]).relative_to(data)]
    ]
    assert {ODD_SITE, ODD_CLASS} <= {cell for row in expected for cell in row}
    pages = [("run.private/mistakes.html", width) for width in (1200, 400, 340)]
    for layout in measure_pages(run.parent, MEASURE, pages):
        assert (layout["overflow"], layout["foreign"], layout["decoded"]) == (0, 0, True)
        assert layout["narrowest"] >= 120
        by_site, by_pair = map(dict, layout["filters"])
        assert by_site.pop("All") == by_pair.pop("All") == expected
        assert min(len(by_site), len(by_pair)) > 1
        for site, shown in by_site.items():
            assert shown == [row for row in expected if row[2] == site]
        for pair, shown in by_pair.items():
            assert shown == [row for row in expected if f"{row[0]}, taken for {row[1]}" == pair]
