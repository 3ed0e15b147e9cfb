"""Whole runs on data that brings splits, groups or copies."""

import shutil

import pytest
from PIL import Image

from tests.support.images import RESNET
from tests.support.in_process import run_in_process

METHODS = {
    "ga": {"model": RESNET, "base": "fedavg", "rounds": 2},
    "fedq": {"encoders": RESNET},
}


@pytest.mark.parametrize("method", METHODS)
def test_a_site_that_only_tests_gives_the_accuracy(shapes, tmp_path, method):
    splits = {"lyon": "train", "oslo": "train", "pune": "test"}
    rows = [
        f"{path};{path.parent.name};{site};{split};{site}{path.stem}\n"
        for site, split in splits.items()
        for path in shapes.glob(f"{site}/*/*.png")
    ]
    manifest = tmp_path / "labels.csv"
    manifest.write_text("".join(["path;label;site;split;group\n", *rows, "gone;ring;lyon;train;"]))
    config = {"data": manifest, "skip-unreadable": True, "image-size": 32, "out": tmp_path / "run"}
    result, _ = run_in_process(config | {"method": method} | METHODS[method])
    assert result.sites == ["lyon", "oslo"]
    assert {site.test_images for site in result.per_site.values()} - {0} == {30}
    assert result.accuracy > 0.6


@pytest.mark.parametrize("validated", ["", "001"])
def test_fedq_calibrates_grouped_data_with_or_without_validation_images(
    shapes, tmp_path, validated
):
    splits = {"000": "test", validated: "val"}
    rows = [
        f"{path},{path.parent.name},{site},{splits.get(path.stem, 'train')},{site}{path.stem}\n"
        for site in ("lyon", "oslo")
        for path in shapes.glob(f"{site}/*/*.png")
    ]
    (tmp_path / "labels.csv").write_text("".join(["path,label,site,split,group\n", *rows]))
    config = {"data": tmp_path / "labels.csv", "image-size": 32, "out": tmp_path / "run"}
    result, _ = run_in_process(config | {"method": "fedq", "anchor-count": 6} | METHODS["fedq"])
    assert result.calibrated


def test_the_report_counts_test_images_that_were_trained_on(shapes, tmp_path):
    data = tmp_path / "data"
    for site in ("lyon", "oslo"):
        shutil.copytree(shapes / site, data / site / "train")
    shutil.copytree(shapes / "pune", data / "oslo/test")
    Image.open(data / "lyon/train/ring/000.png").save(data / "oslo/test/ring/copy.bmp")
    config = {"data": data, "image-size": 32, "out": tmp_path / "run"}
    assert run_in_process(config | METHODS["ga"])[0].test_copies == 1
    assert "The test has 1 image that the model has" in (tmp_path / "run/report.html").read_text()
