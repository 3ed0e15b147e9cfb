import re

import numpy as np
import pytest

from fedsight.config import Settings
from fedsight.experiments.ga.plan import Cell, Plan
from fedsight.experiments.ga.report import write_report
from fedsight.experiments.ga.sweep import measure_surface, principal_plane
from fedsight.experiments.ga.trial import run_trial, without_test_images
from fedsight.runs.data import federation_of
from fedsight.runs.formats import RoundRecord
from fedsight.training.scoring import evaluate
from tests.support.images import RESNET, write_sites


def report_on(ga_accuracy, folder):
    """Two sites by two seeds. Equal weights score .5 at "a" and .7 at "b"; plain, .1 less."""
    plan = Plan(Settings.parse({"data": "images"}), ["fedavg"], ["a", "b"], 2, ["bases"])
    table = {"plain": [[0.4, 0.6]] * 2, "equal": [[0.5, 0.7]] * 2, "GA 0.05": ga_accuracy}
    cells = {}
    for key in plan.runs():
        name, gaps = key.weighting.name, {"x": 0.1, "y": 0.2 if key.weighting.step_size else 0.5}
        figures = dict.fromkeys(["train_loss", "validation_loss", "validation_accuracy"], 0)
        cells[key] = Cell(
            base=key.base,
            weighting=name,
            holdout=key.holdout,
            seed=key.seed,
            accuracy=table[name][key.seed]["ab".index(key.holdout)],
            rounds=[RoundRecord(round=1, weights={"x": 0.5, "y": 0.5}, gaps=gaps, **figures)],
        )
    return re.sub(" +", " ", write_report(plan, cells, folder))  # Without the padding of cells.


def test_the_table_by_hand(tmp_path):
    report = report_on([[0.5, 0.72], [0.56, 0.7]], tmp_path)
    row = "0.530 ± 0.042 | 0.710 ± 0.014 | 0.620 ± 0.014 | 0.530 ± 0.042 | 0.1500 ± 0.0000 | 0.0500"
    assert f"| fedavg, GA 0.05 | {row}" in report
    # The seeds gain .01 and .03 over equal weights: .02 ± 12.706 · .01.
    assert "| +0.120 (-0.007 to +0.247) | +0.020 (-0.107 to +0.147) | -0.1500 |" in report
    assert "**GA's effect is within noise.**" in report


@pytest.mark.parametrize(("change", "headline"), [(0.02, "GA helped"), (-0.02, "GA did harm")])
def test_ga_is_credited_only_with_what_it_adds_to_equal_weights(tmp_path, change, headline):
    accuracy = np.array([[0.5, 0.7], [0.501, 0.7]]) + change
    assert f"**{headline}.**" in report_on(accuracy.tolist(), tmp_path)


def test_the_plane_holds_three_models_around_their_mean_and_a_line_holds_two():
    models = np.random.default_rng(0).normal(size=(3, 50))
    offsets = models - np.array([0.2, 0.3, 0.5]) @ models
    plane = principal_plane(offsets)
    assert np.allclose(plane @ plane.T, np.eye(2))
    assert np.allclose(offsets @ plane.T @ plane, offsets)
    assert np.allclose(abs(principal_plane(np.array([[3.0, 4], [-6, -8]]))), [[0.6, 0.8], [0, 0]])


@pytest.fixture
def settings(tmp_path):
    write_sites(tmp_path, {"a": 5, "b": 4, "c": 3, "d": 2})
    recipe = {"model": RESNET, "image-size": 32, "rounds": 2, "base": "fedavg"}
    return Settings.parse({"data": tmp_path, "holdout": "d", **recipe})


def test_the_surface_passes_through_each_local_models_own_loss(settings):
    from scipy.interpolate import RectBivariateSpline

    trial = run_trial(settings, federation_of(settings))
    surface, site = measure_surface(trial, "d"), trial.sites["d"]
    height = RectBivariateSpline(surface.y, surface.x, surface.loss)
    places = surface.local_models | {"global": (0, 0)}
    for name, model in (trial.local_models | {"global": trial.last_model}).items():
        loss = evaluate(
            site.network(model), site.examples(site.data.test, "test"), site.task, 16
        ).loss
        assert height(*places[name][::-1]).item() == pytest.approx(loss, abs=1e-4)
    assert np.ptp(surface.loss) > 1e-2


def test_a_search_for_settings_cannot_score_the_held_out_site(settings):
    trial = run_trial(settings, without_test_images(federation_of(settings)))
    assert list(trial.sites) == ["a", "b", "c"]
    assert trial.selected.accuracy is None


def test_seeds_that_happen_to_agree_prove_nothing(tmp_path):
    assert "It takes more seeds" in report_on([[0.51, 0.7], [0.5, 0.71]], tmp_path)
