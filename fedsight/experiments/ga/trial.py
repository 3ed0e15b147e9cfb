"""One run of `ga` or `plain` in this process."""

from dataclasses import dataclass, replace

import numpy as np
from flwr.app import ArrayRecord

from fedsight import protocol
from fedsight.client_app.site import Site
from fedsight.config import Settings
from fedsight.datasets.federation import Federation
from fedsight.datasets.image_set import ImageSet
from fedsight.datasets.names import composed
from fedsight.evaluation.review import Review
from fedsight.experiments.ga.in_process import EarlyReplies, InProcessGrid
from fedsight.models.device import choose_device
from fedsight.seeds import derive_generator
from fedsight.server_app.conclusion import Verdict, judge
from fedsight.server_app.history import History
from fedsight.server_app.review import gather_sums, review
from fedsight.server_app.rounds import Rounds
from fedsight.server_app.simulated import call_roll
from fedsight.server_app.supervised import initial_network, starting_model
from fedsight.server_app.vetting import Expectations

_FEW_IMAGES = 5


@dataclass(frozen=True)
class Trial:
    """A finished run, with the models that the sites trained in its last round."""

    history: History
    verdict: Verdict
    local_models: dict[str, ArrayRecord]
    sites: dict[str, Site]
    rounds: Rounds

    def review(self) -> Review:
        """Return the forecast, the members' comparisons and the adapted accuracy."""
        roster, model = self.rounds.roster, self.verdict.kept.arrays
        expected = Expectations.of(self.history.settings, model)
        sums = self.rounds.sums or gather_sums(roster, expected)
        reviewed = review(roster, expected, model, sums, has_holdout=True)
        return reviewed.figures if reviewed else Review.of({})


def run_trial(
    settings: Settings, federation: Federation, early_replies: EarlyReplies | None = None
) -> Trial:
    """Do what `fedsight run` does, but measure the gaps under `plain` too, and store nothing."""
    device = choose_device(settings.device)
    sites = {
        data.name: Site(settings, federation.classes, data, (), device) for data in federation.sites
    }
    grid = InProcessGrid(list(sites.values()), early_replies)
    roster = call_roll(grid, list(sites))
    history = History(settings, on_record=lambda _: None)
    network = initial_network(settings, len(federation.classes))
    rounds = Rounds(roster, settings, network, protocol.TrainRequest(measure_gap=True))
    for finished, incoming in rounds.run(starting_model(roster, settings, network)):
        history.add(finished, incoming)
    local_models = {
        protocol.site_name(reply): reply.content.array_records[protocol.ARRAYS]
        for reply in grid.last_replies
        if protocol.site_name(reply) not in (history.latest.figures.left_out or ())
    }
    return Trial(history, judge(roster, history), local_models, sites, rounds)


def with_small_member(federation: Federation, name: str, seed: int) -> Federation:
    """Let the held-out site train on a few images of each class, and keep the rest as its test."""
    (site,) = (site for site in federation.sites if site.name == composed(name))
    images = site.test
    order = derive_generator(seed, "joining", name).permutation(len(images))
    few = [order[images.labels[order] == label][:_FEW_IMAGES] for label in np.unique(images.labels)]
    trains = np.isin(np.arange(len(images)), np.concatenate(few))
    # The other images of those groups would be too easy a test.
    apart = ~np.isin(images.groups, images.groups[trains])
    member = replace(site, train=images.where(trains), test=images.where(apart))
    return replace(federation, sites=tuple(member if s is site else s for s in federation.sites))


def without_test_images(federation: Federation) -> Federation:
    """Return the federation in which to choose settings: no site can score a test image."""
    sites = (replace(site, test=ImageSet()) for site in federation.sites if site.train)
    return replace(federation, sites=tuple(sites))
