import numpy as np
import pytest

from fedsight.config import Settings
from fedsight.experiments.ga_trial import measure_surface, principal_plane, run_trial
from fedsight.runs.data import federation_of
from fedsight.training.scoring import evaluate
from tests.support.images import RESNET, write_sites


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
