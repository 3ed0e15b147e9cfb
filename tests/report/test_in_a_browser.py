"""The page as headless Chromium lays it out."""

import pytest

from fedsight.evaluation.figures import Shortfall, Subgroup
from tests.report.runs import AWKWARD_NAMES, names, write_run
from tests.support.browser import measure_pages

MEASURE = """
function measure(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  all("details .scroll").forEach(view => view.scrollTo(1e5, 1e5));
  const box = element => element.getBoundingClientRect();
  const outside = (a, b) =>
    a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
  const labels = all("svg text");
  const cells = id => all(`#${id} tbody th`).map(th => th.textContent.trim());
  const zoom = text => Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b);
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    clipped: labels.filter(t => outside(box(t), box(t.ownerSVGElement))).map(t => t.textContent),
    smallest: Math.min(...labels.map(t => parseFloat(getComputedStyle(t).fontSize) * zoom(t))),
    lost: all("details .columns text:last-of-type, details .rows g:last-of-type text")
      .filter(t => outside(box(t), box(t.closest(".scroll")))).length,
    sites: cells("uploads"),
    classes: cells("classes"),
    titles: all("svg title").map(title => title.textContent),
    foreign: all("img, script, link, main b").length,
    addresses: all("[href], [src]").map(e => (e.getAttribute("href") ?? e.src).slice(0, 14)),
    subgroups: all(".forests > :first-child th").map(th => th.firstChild.textContent.trim()),
    squeezed: all(".forest th, .forest td").filter(c => c.scrollWidth > c.clientWidth + 4).length,
    plots: Math.min(...all(".forest svg").map(svg => box(svg).width)),
    lines: all("#rounds polyline").length,
    branches: all("#geometry .beside .dendrogram path").length,
  };
}
"""
SIZES = {
    "ga": (7, 7),
    "fedq": (7, 7),
    "ga-large": (200, 50),
    "fedq-medium": (40, 12),
    "fedq-large": (200, 50),
}
WIDTHS = (1200, 400)
WORSE = Shortfall(figure="accuracy", about=None, value=0.1, others=0.9)
WEAK = Subgroup(
    images=12_345, groups=9, accuracy=0.1, accuracy_interval=(0.001, 0.999), worse=[WORSE]
)
SUBGROUPS = {AWKWARD_NAMES[0]: dict.fromkeys(AWKWARD_NAMES, WEAK)}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    root, frames = tmp_path_factory.mktemp("pages"), {}
    for name, (classes, sites) in SIZES.items():
        method = name.split("-")[0]
        lists = names("class", classes), names("site", sites)
        page = write_run(root / name, method, *lists, subgroups=SUBGROUPS)
        assert page.stat().st_size < 600_000
        for width in WIDTHS:
            frames[name, width] = f"{name}/report.html", width
    return dict(zip(frames, measure_pages(root, MEASURE, frames.values()), strict=True))


@pytest.mark.parametrize("name", SIZES)
def test_everything_is_shown_and_names_stay_text(layouts, name):
    layout, (classes, sites) = layouts[name, WIDTHS[0]], SIZES[name]
    assert layout["sites"] == names("site", sites)
    assert sorted(layout["classes"]) == sorted(names("class", classes))
    assert layout["subgroups"] == [*SUBGROUPS, *AWKWARD_NAMES]
    assert set(layout["titles"]) >= set(names("class", classes))
    assert (layout["foreign"], layout["lost"]) == (0, 0)
    assert set(layout["addresses"]) <= {"data:image/png"}
    expected = (2 + 2 * sites, 0) if name.startswith("ga") else (0, classes - 1)
    assert (layout["lines"], layout["branches"]) == expected


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", SIZES)
def test_the_page_stays_readable(layouts, name, width):
    layout = layouts[name, width]
    assert (layout["overflow"], layout["clipped"], layout["squeezed"]) == (0, [], 0)
    assert layout["plots"] > 100
    assert layout["smallest"] >= 8
