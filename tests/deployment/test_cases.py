"""Clips and volumes at real sites."""

import pytest

from tests.deployment.consortium import SITES, Consortium, assert_ends
from tests.support.processes import result_in
from tests.support.volumes import write_cases

pytestmark = [pytest.mark.flower, pytest.mark.slow]


def test_a_masked_run_on_cases_gives_the_simulations_model(tmp_path, tiny_model):
    cases = write_cases(tmp_path / "cases", dict.fromkeys(SITES, 12))
    settings = {"model": tiny_model, "image-size": 32, "tune": "head", "out": tmp_path / "run"}
    with Consortium(tmp_path, cases, tiny_model) as consortium:
        consortium.start_all()
        assert_ends(consortium.submit(settings), 0)
        consortium.assert_same_as_simulated(settings)
    assert result_in(settings["out"])["secure_aggregation"] is True
