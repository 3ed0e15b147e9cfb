"""The list of data sources."""

from fedsight.datasets import sources
from fedsight.datasets.sources import reading
from tests.datasets.helpers import read, rows
from tests.support.images import touch_images

BY_PREFIX = """
from fedsight.datasets.catalogue import Entry, Listing


def list_by_prefix(data, settings):
    if not (data / "BY_PREFIX").is_file():
        return None
    files = sorted(data.glob("*.png"))
    return Listing(data, [Entry(path, label=path.stem.partition("-")[0]) for path in files])
"""


def test_a_new_source_takes_one_file_and_one_line(tmp_path, monkeypatch, shapes):
    (tmp_path / "by_prefix.py").write_text(BY_PREFIX)
    monkeypatch.setattr(sources, "__path__", [*sources.__path__, str(tmp_path)])
    monkeypatch.setattr(reading, "SOURCES", ["by_prefix:list_by_prefix", *reading.SOURCES])

    data = touch_images(tmp_path / "data", "BY_PREFIX", "cat-1.png", "dog-1.png")
    assert [row[:2] for row in rows(read(data))] == [("cat-1.png", "cat"), ("dog-1.png", "dog")]
    assert list(read(shapes).sites) == ["lyon", "oslo", "pune"]
