"""A run's figures are those of the stored model, whatever precision it computed in."""

import csv

import numpy as np
import pytest

import fedsight
from fedsight.client_app.site import Site
from tests.support.in_process import run_in_process


@pytest.mark.parametrize("recipe", ["head", "full", "fedq"])
def test_a_run_in_16_bits_lists_what_the_stored_model_answers(shapes, tiny_model, tmp_path, recipe):
    config = {"model": tiny_model, "tune": recipe, "rounds": 1}
    if recipe == "fedq":
        config = {"method": "fedq", "encoders": tiny_model}
    config |= {"data": shapes, "image-size": 32, "precision": "bf16", "out": tmp_path / "run"}
    result, _ = run_in_process(config)
    with (tmp_path / "run.private/split.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    model, paths = fedsight.load(tmp_path / "run"), [row["path"] for row in rows]
    answers = model.predict(paths)
    assert answers == [row["prediction"] for row in rows]
    assert result.accuracy == pytest.approx(np.mean([r["label"] == r["prediction"] for r in rows]))
    own = model.confidences(paths)[np.arange(len(rows)), list(map(model.classes.index, answers))]
    assert own == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)


@pytest.mark.parametrize(("changes", "again"), [({}, False), ({"positive": "ring"}, True)])
def test_only_a_threshold_has_the_validation_images_encoded_again_in_32_bits(
    shapes, tiny_model, tmp_path, monkeypatch, changes, again
):
    roles, embed = set(), Site.embed

    def noted(site, paths, role, *view):
        if paths and site.encoder_spec.precision == "fp32":
            roles.add(role)
        return embed(site, paths, role, *view)

    monkeypatch.setattr(Site, "embed", noted)
    config = {"model": tiny_model, "image-size": 32, "precision": "bf16", "holdout": "oslo"}
    run_in_process(config | changes | {"data": shapes, "out": tmp_path / "run"})
    assert roles == {"test images", *["validation images"] * again}
