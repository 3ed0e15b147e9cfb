"""The list of the kinds of source."""

from fedsight.datasets.catalogue import Entry, Listing
from fedsight.datasets.sources import reading
from tests.datasets.helpers import read, rows
from tests.support.images import touch_images


def list_by_prefix(source):
    if not (source.data / "BY_PREFIX").is_file():
        return None
    files = sorted(source.data.glob("*.png"))
    return Listing(source.data, [Entry(path, path.stem.partition("-")[0]) for path in files])


def test_a_new_kind_takes_one_function_and_one_line(tmp_path, monkeypatch, shapes):
    monkeypatch.setattr(reading, "KINDS", [list_by_prefix, *reading.KINDS])
    data = touch_images(tmp_path / "data", "BY_PREFIX", "cat-1.png", "dog-1.png")
    assert [row[:2] for row in rows(read(data))] == [("cat-1.png", "cat"), ("dog-1.png", "dog")]
    assert list(read(shapes).sites) == ["lyon", "oslo", "pune"]
