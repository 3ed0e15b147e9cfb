"""The releases' runs can be compared, on the images that they were tested on."""

import pytest

from fedsight.cli import main
from tests.cli.test_compare import figures
from tests.release.test_runs import result_of


@pytest.mark.parametrize("names", [("ga", "frozen"), ("fedq", "fedq")])
def test_the_first_release_kept_no_list_so_its_split_is_drawn_again(stored, command, names):
    runs = [stored / name for name in names]
    expected = [result_of(run)["accuracy"] for run in runs]
    assert figures(command("compare", *runs), "accuracy")[0] == pytest.approx(expected, abs=6e-4)
    next(stored.glob("images/lyon/line/*")).unlink()
    assert main(["compare", *map(str, runs)]) == 2


def test_runs_of_both_releases_are_compared(stored, second, command):
    runs = stored / "ga", second / "tuned"
    expected = [result_of(run)["accuracy"] for run in runs]
    assert figures(command("compare", *runs), "accuracy")[0] == pytest.approx(expected, abs=6e-4)
    adapted = second / "fedq", second / "fedq-adapted", stored / "images/pune"
    assert main(["compare", *map(str, adapted)]) == 2
    assert "not checked" in command("compare", *adapted, "--assume-unseen")
