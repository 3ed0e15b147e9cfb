"""The stages on their own, without a run folder."""

import pytest

from fedsight.client_app import app
from fedsight.config import Settings
from fedsight.server_app.closed_form import fit_first_head, pool_frozen, pool_tuned
from fedsight.server_app.first_model import initial_state
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.rounds import run_rounds
from fedsight.server_app.simulated import discover_sites
from fedsight.server_app.sums import MaskedSums, OpenSums
from tests.support.local_grid import LocalGrid

SITES = ["lyon", "oslo", "pune"]


@pytest.fixture
def begin(shapes, tiny_model):
    def begin(masked, **flags):
        config = {"data": shapes, "model": tiny_model, "image-size": 24, "tune": "full", **flags}
        settings = Settings.parse(config | {"secure-aggregation": masked, "rounds": 3})
        grid = LocalGrid(app, len(SITES), settings.to_run_config())
        sites = discover_sites(grid, SITES)
        sums, recipe = MaskedSums(sites, None) if masked else OpenSums(), Recipe.of(settings, sites)
        start = initial_state(settings, settings.task_for(["disc", "ring", "stripes"]))
        return grid, (sites, sums, recipe), fit_first_head(sites, sums, recipe.head, start)

    return begin


def test_the_state_after_a_round_is_all_that_the_later_rounds_need(begin):
    _, among, start = begin(masked=False, base="scaffold")
    states = []
    last = run_rounds(*among, start, states.append)
    assert [state.latest.round for state in (start, *states)] == [0, 1, 2, 3]

    again = run_rounds(*among, states[0])
    assert (again.model, again.records, again.latest) == (last.model, last.records, last.latest)


def test_masked_sums_on_the_frozen_encoder_are_not_added_again(begin):
    grid, among, start = begin(masked=True)
    exchanges = len(grid.exchanges)
    assert pool_frozen(*among, start).shares == pytest.approx(dict.fromkeys(SITES, 1 / 3))
    assert len(grid.exchanges) == exchanges


@pytest.mark.parametrize(
    ("earlier", "now"), [(SITES[:2], SITES[:2]), ([*SITES, "gone"], None), ([], None)]
)
def test_a_second_masked_sum_is_over_just_the_sites_of_the_first(begin, earlier, now):
    grid, among, start = begin(masked=True)
    first = start.pooled._replace(shares=dict.fromkeys(earlier, 0.5))
    grid.exchanges.clear()
    second = pool_tuned(*among, start.model, first)
    assert (second and list(second.shares)) == now
    assert ("train.masked" in grid.exchanges) == bool(now)
