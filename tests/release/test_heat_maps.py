"""The releases' models get heat maps and a gallery."""

import pytest


@pytest.mark.parametrize(
    "run",
    [
        *("ga", "frozen", "fedq"),
        *(f"stored-c20170e/{name}" for name in ("weights", "tuned", "fedq-transport")),
    ],
)
def test_a_stored_model_explains_its_answers(stored, second, command, run):
    images = stored / "images/pune"
    first, other, *_ = sorted(path for path in images.iterdir() if path.is_dir())
    moved = min(first.iterdir()).rename(other / "moved.png")
    command("predict", stored / run, moved, "--heat-maps", stored / "maps")
    assert [path.name for path in (stored / "maps").iterdir()] == ["moved.png"]
    command("evaluate", stored / run, images, "--out", stored / "scores")
    assert "Its heat map" in (stored / "scores.private/mistakes.html").read_text()
