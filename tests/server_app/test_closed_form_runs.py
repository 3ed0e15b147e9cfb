"""The closed form, the forecast and the members' heads, with the real apps and a real model."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fedsight
from fedsight.config import protocol
from tests.support.images import RESNET, write_classes
from tests.support.in_process import run_in_process

OPEN = {"secure-aggregation": False}


@pytest.fixture
def config(shapes, tmp_path):
    recipe = {"model": RESNET, "image-size": 32, "device": "cpu"}
    return recipe | {"data": shapes, "out": tmp_path / "run", "overwrite": True}


def stored(config, name="model.safetensors"):
    return (config["out"] / name).read_bytes()


def warnings_of(config):
    return (config["out"].with_suffix(".private") / "warnings.txt").read_text()


def senders_of_sums(grid):
    return sorted(protocol.site_name(r) for r in grid.replies if protocol.SUMS in r.content)


def with_two_classes_swapped(shapes, site, folder):
    data = shutil.copytree(shapes, folder)
    if site == "pune":  # With a look of its own, one head could serve it and the others too.
        shutil.rmtree(data / site)
        write_classes(data / site, 10, looks_like="oslo")
    for old, new in (("disc", "spare"), ("ring", "disc"), ("spare", "ring")):
        (data / site / old).rename(data / site / new)
    return data


def test_the_head_takes_one_exchange(config):
    result, grid = run_in_process(config | OPEN | {"method": "plain", "holdout": "oslo"})
    assert grid.exchanges == ["query", "train", "evaluate", "evaluate", "evaluate.review"]
    assert result.accuracy > 0.9
    sums_bytes = 4 * (512 * 513 // 2 + 3 * 513)
    assert sums_bytes < result.bytes_per_site < sums_bytes + 10_000


def test_ga_weighs_the_same_sums_anew(config, shapes, tmp_path):
    config |= OPEN | {"data": with_two_classes_swapped(shapes, "pune", tmp_path / "data")}
    damped, _ = run_in_process(config)
    result, grid = run_in_process(config | {"step-damping": False})
    assert senders_of_sums(grid) == ["lyon", "oslo", "pune"]
    # No head serves two sites that look alike and label apart, so one of them gains.
    worst = max(("oslo", "pune"), key=lambda site: result.weights[site][1])
    assert result.weights[worst][:2] == pytest.approx([1 / 3, 1 / 3 + 0.05 * 4 / 5])
    assert 1 / 3 < damped.weights[worst][1] < result.weights[worst][1]
    rounds = [json.loads(line) for line in stored(config, "rounds.jsonl").splitlines()]
    assert len({record["validation_loss"] for record in rounds}) > 1


def test_a_member_whose_labels_differ_is_served_by_its_own_head(config, shapes, tmp_path):
    data = with_two_classes_swapped(shapes, "pune", tmp_path / "data")
    result, _ = run_in_process(config | {"data": data, "method": "plain"})
    pune = result.per_site["pune"]
    assert pune.kept_back_images == pune.test_images
    assert pune.shared_accuracy == pune.accuracy
    assert pune.accuracy < (pune.by_class["stripes"].images + 2) / pune.test_images
    assert pune.own_accuracy == pune.alone_accuracy == 1
    assert result.forecast.by_site["pune"] == result.forecast.low < 0.5

    rings = sorted((data / "pune/disc").iterdir())
    assert set(fedsight.load(config["out"], site="pune").predict(rings)) == {"disc"}
    assert set(fedsight.load(config["out"], site="oslo").predict(rings)) == {"ring"}
    with pytest.raises(ValueError, match=r'only for lyon, oslo, pune\. Did you mean "pune"'):
        fedsight.load(config["out"], site="puna")


def test_the_forecast_at_a_site_is_the_accuracy_of_a_run_that_holds_it_out(
    config, shapes, tmp_path
):
    data = with_two_classes_swapped(shapes, "pune", tmp_path / "data")
    write_classes(data / "york", per_class=4)
    config |= {"data": data, "method": "plain"}
    forecast = run_in_process(config | {"holdout": "york"})[0].forecast
    assert list(forecast.by_site) == ["lyon", "oslo", "pune"]
    assert not forecast.stand_in
    shutil.rmtree(data / "york")
    for site in ("oslo", "pune"):
        assert run_in_process(config | {"holdout": site})[0].accuracy == forecast.by_site[site]


def test_the_held_out_labels_choose_nothing(config, shapes, tmp_path):
    config |= {"holdout": "oslo"}
    names = ("model.safetensors", "model.json")
    honest, _ = run_in_process(config)
    files = [stored(config, name) for name in names]
    assert honest.per_site["lyon"].kept_back_images == honest.per_site["lyon"].validation_images
    assert honest.adapted_accuracy > 0.9

    data = with_two_classes_swapped(shapes, "oslo", tmp_path / "data")
    misled, _ = run_in_process(config | {"data": data})
    assert [stored(config, name) for name in names] == files
    assert misled.forecast == honest.forecast
    assert misled.adapted_accuracy < 0.5
    kinds = [caution.kind for caution in misled.cautions]
    assert {"far-below-validation", "confident-and-wrong"} <= set(kinds)
    assert "far-below-validation" not in [caution.kind for caution in honest.cautions]


def test_fine_tuning_starts_from_one_exchange_and_names_its_forecast_a_stand_in(config):
    config |= {"tune": "full", "rounds": 1, "learning-rate": 1e-9, "holdout": "oslo"}
    result, grid = run_in_process(config)
    assert grid.exchanges.count("train") == 2
    assert result.accuracy > 0.9  # At that learning rate, the first head did it all.
    assert result.forecast.stand_in
    assert result.per_site["lyon"].own_accuracy > 0.8
    page = (config["out"] / "report.html").read_text()
    assert "stands in" in page
    assert "rough forecast for another site" not in page


def test_sites_with_one_image_or_one_class_and_a_class_that_only_the_test_has(config, tmp_path):
    data = tmp_path / "data"
    write_classes(data / "lyon", 10, ["disc", "ring"])
    write_classes(data / "oslo", 8, ["ring"])
    write_classes(data / "tiny", 1, ["disc"])
    write_classes(data / "pune", 5)
    result, _ = run_in_process(config | {"data": data, "holdout": "pune", "min-class-images": 1})
    assert all(np.isfinite(t).all() for t in safetensors.numpy.load(stored(config)).values())
    assert result.accuracy == pytest.approx(2 / 3, abs=0.07)
    assert result.per_site["tiny"].own_accuracy is None
    assert result.adapted_accuracy is None  # There are too few images for that.
    assert '"stripes" has test images but no training image' in warnings_of(config)


def test_warnings_about_the_data_stay_private_and_the_report_points_to_them(
    config, shapes, tmp_path
):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "lyon/ring/000.png", data / "loose.png")
    run_in_process(config | {"data": data, "method": "plain"})
    page = (config["out"] / "report.html").read_text()
    assert "loose.png" in warnings_of(config)
    assert "loose.png" not in page
    assert "warnings.txt" in page
    assert str(tmp_path) not in page


def test_sites_partitioned_from_one_pool_say_nothing_of_a_real_one(config, shapes):
    result, _ = run_in_process(config | {"data": shapes / "lyon", "method": "plain"})
    assert result.forecast.dealt
    assert "This run does not show that" in (config["out"] / "report.html").read_text()
