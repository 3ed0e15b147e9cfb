"""Both methods on real images, shrunk to be quick. benchmarks/ measures them at full size."""

import csv

import pytest

from tests.support.images import DINO, RESNET
from tests.support.processes import fedsight_run, result_in

pytestmark = [pytest.mark.flower, pytest.mark.slow]


def test_ga_holds_up_on_sketches_that_it_never_saw(real_data, tmp_path):
    third = sorted((real_data / "pacs").glob("*/*/*"))[::3]
    rows = [("path", "label", "site"), *((p, p.parts[-2], p.parts[-3]) for p in third)]
    with (tmp_path / "pacs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    data = ["--data", tmp_path / "pacs.csv", "--holdout", "sketch", "--image-size", 112]
    recipe = ["--model", DINO, "--base", "fedavg", "--no-step-damping"]
    with fedsight_run(*data, *recipe, "--out", tmp_path / "run") as run:
        assert run.finish() == 0, run.output
    result = result_in(tmp_path / "run")
    assert result["accuracy"] > 0.4  # Always answering "horse" would score 0.21.
    assert max(abs(weights[-1] - 1 / 3) for weights in result["weights"].values()) > 0.02


def test_fedq_beats_staying_alone_on_cifar100(real_data, tmp_path):
    (tmp_path / "data").mkdir()
    for folder in sorted((real_data / "cifar100").iterdir())[::5]:
        (tmp_path / "data" / folder.name).symlink_to(folder)
    data = ["--data", tmp_path / "data", "--image-size", 112, "--out", tmp_path / "run"]
    with fedsight_run(*data, "--method", "fedq", "--encoders", f"{RESNET},{DINO}") as run:
        assert run.finish() == 0, run.output
    result = result_in(tmp_path / "run")
    assert (len(result["classes"]), len(result["sites"])) == (20, 10)
    assert result["accuracy"] > result["alone_accuracy"] + 0.15
