import pytest
from flwr.app import Error, Message, RecordDict

from fedsight.client_app import app
from fedsight.core.errors import InputError, RunError
from fedsight.server_app.simulated import discover_sites
from tests.support.images import RESNET
from tests.support.local_grid import LocalGrid

SITES = ["lyon", "oslo", "pune"]


class SlowGrid(LocalGrid):
    """Shows one more node each time that it is asked, and none at first."""

    looks = 0

    def get_node_ids(self):
        self.looks += 1
        return super().get_node_ids()[: self.looks - 1]


def test_discovery_waits_for_every_site(shapes):
    grid = SlowGrid(app, 3, {"data": str(shapes), "model": RESNET})
    assert sorted(discover_sites(grid, SITES).get_node_ids()) == sorted(grid.contexts)


def test_only_training_sites_are_offered_to_a_strategy(shapes):
    grid = LocalGrid(app, 5, {"data": str(shapes), "model": RESNET, "holdout": "pune"})
    assert discover_sites(grid, SITES).get_node_ids() == list(grid.contexts)[:2]


def test_too_few_nodes_are_an_error_that_gives_the_option(shapes):
    with pytest.raises(InputError, match="--federation-config num-supernodes=3"):
        discover_sites(LocalGrid(app, 2, {"data": str(shapes), "model": RESNET}), SITES, patience=0)


def test_a_site_that_crashes_is_named(shapes):
    grid = LocalGrid(app, 3, {"data": str(shapes), "model": RESNET})
    site_grid = discover_sites(grid, SITES)
    with pytest.raises(RunError, match='Site "lyon" failed: KeyError'):
        site_grid.ask_everyone(RecordDict(), "train", "round 1", check_reply=print)

    grid.client_app = lambda message, _: Message(Error(0, "ActorDiedError"), reply_to=message)
    with pytest.raises(RunError, match='Site "lyon" lost its process'):
        site_grid.ask_everyone(RecordDict(), "train", "round 1", check_reply=print)
