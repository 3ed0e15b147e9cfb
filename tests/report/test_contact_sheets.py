"""The private page of `fedsight check --out`."""

import base64
import io
import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from fedsight.cli import main
from fedsight.report import contact_sheets
from tests.support.browser import measure_pages
from tests.support.findings import write_findings
from tests.support.images import touch_images, write_classes

SITE, CLASS = "<b>Zürich & co", "<img src=x onerror=alert(1)>"
FILE = '"><script>{{ 7 * 7 }}' + "w" * 80 + ".png"
MEASURE = """
function measure(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const texts = selector => all(selector).map(element => element.textContent.trim());
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    sites: texts("#sites h3"),
    classes: texts("section h2"),
    files: texts("figcaption"),
    warnings: texts(".cautions li"),
    foreign: all("script, link, b, img:not([src^='data:image/jpeg'])").length,
    widths: all("img").map(image => image.naturalWidth && image.width),
  };
}
"""


def page_of(data, out, *flags, status=0):
    assert main(["check", str(data), "--out", str(out), *flags]) == status
    return " ".join(out.read_text().split())


def pictures(page):
    found = re.findall(r"base64,([^\"]+)", page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def write_plain(path, size, colour, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_in_a_browser_the_pictures_fit_and_names_stay_text(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    write_classes(data / SITE, 1, ("disc", "ring", CLASS))
    (data / SITE / CLASS / "000.png").rename(data / SITE / CLASS / FILE)
    page_of(data, tmp_path / "page.html")
    for found in measure_pages(tmp_path, MEASURE, [("page.html", 1200), ("page.html", 360)]):
        assert (found["overflow"], found["foreign"]) == (0, 0)
        assert found["sites"] == [SITE, "lyon", "oslo", "pune"]
        assert found["classes"] == [CLASS, "disc", "ring", "stripes"]
        assert found["files"][0] == FILE
        assert [f'"{CLASS}"' in text and f'"{SITE}"' in text for text in found["warnings"]] == [
            True
        ]
        assert len(found["widths"]) == 3 * 3 * 9 + 3
        assert min(found["widths"]) >= 96


def test_a_name_cannot_turn_the_text_round_or_spoil_its_encoding(tmp_path):
    data = write_classes(tmp_path / "data", 1)
    (data / "disc/000.png").rename(data / "disc" / ("\u202egpj" + os.fsdecode(b"\xff.png")))
    assert r"\u202egpj\udcff.png" in page_of(data, tmp_path / "page.html")


def test_sizes_brightness_and_colours_are_of_all_of_a_sites_images(tmp_path):
    for number in range(21):
        size = (300, 200) if number else (40, 50)
        write_plain(
            tmp_path / f"data/grey/{'ab'[number % 2]}/{number}.png", size, (10 * number,) * 3
        )
    for name in "ab":
        write_plain(tmp_path / f"data/red/{name}/0.png", (64, 32), (200, 0, 10))
    page = page_of(tmp_path / "data", tmp_path / "page.html")
    for text in ("300×200 (95.2%), from 40×50 to 300×200", "100 (10 to 190)", "100, 100, 100"):
        assert text in page
    for text in ("<dd> 64×32 </dd>", "61 (61 to 61)", "200, 0, 10", 'fill="#c8000a"'):
        assert text in page
    first_sheet = [round(picture.mean()) for picture in pictures(page)[:9]]
    assert first_sheet == sorted(first_sheet)
    assert (first_sheet[0], first_sheet[-1]) == pytest.approx((0, 200), abs=1)


def test_the_page_stays_small_and_says_what_it_leaves_out(tmp_path, monkeypatch):
    most = contact_sheets._MOST_PICTURES
    monkeypatch.setattr(contact_sheets, "_MOST_PICTURES", 20)
    monkeypatch.setattr(contact_sheets, "_MOST_SITES", 4)
    generator = np.random.default_rng(0)
    for site, name, number in np.ndindex(5, 3, 3):
        (folder := tmp_path / f"data/site {site}/class {name}").mkdir(parents=True, exist_ok=True)
        noise = generator.integers(2, size=(96, 96, 3), dtype=np.uint8) * 255
        Image.fromarray(noise).save(folder / f"{number}{'&' * 240}.png")
    page = page_of(tmp_path / "data", tmp_path / "page.html")
    assert len(pictures(page)) == 20
    assert len(page) * most / 20 < 15e6
    assert "Not shown: 1 smaller site." in page
    assert "Not shown: 5 more sheets." in page


def test_each_finding_has_its_sheets(tmp_path):
    sheet = write_findings(tmp_path, images=20) / "all.csv"
    page = page_of(sheet, tmp_path / "page.html", "--label-columns", "disc,stripes")
    titles = re.findall(r"<h[23]>([\w ]+?) ?<", page.partition("<section>")[2])
    assert titles[:7] == ["disc", "lyon", "oslo", "stripes", "oslo", "pune", "No Finding"]


def test_it_is_private_and_replaces_only_an_earlier_page(tmp_path):
    data, out = write_classes(tmp_path / "data", 2), tmp_path / "page.html"
    assert len(pictures(page_of(data, out))) == 6
    assert out.stat().st_mode & 0o077 == 0
    (data / "disc/000.png").unlink()
    touch_images(data, "disc/broken.png")
    assert len(pictures(page_of(data, out, status=2))) == 5
    out.write_text("My notes")
    assert page_of(data, out, status=2) == "My notes"
    for wrong in (tmp_path, tmp_path / "none/page.html"):
        assert main(["check", str(data), "--out", str(wrong)]) == 2
