"""One run of `ga` or `plain` in this process."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsight import protocol
from fedsight.client_app.handlers import handle
from fedsight.client_app.site import Site
from fedsight.config import Settings
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import Federation
from fedsight.evaluation.review import Review
from fedsight.flower_internals.apps import act_as_node
from fedsight.models.device import choose_device
from fedsight.names import composed
from fedsight.protocol import CONFIG, TrainRequest
from fedsight.seeds import derive_generator
from fedsight.server_app.conclusion import SelectedModel, gather_sums, review, select_and_test
from fedsight.server_app.history import History
from fedsight.server_app.reply_validation import ReplyValidator
from fedsight.server_app.rounds import Rounds
from fedsight.server_app.simulated import discover_sites
from fedsight.server_app.supervised import initial_network, starting_model

_SERVER_NODE = 1
_SHARED_ROUNDS = 2

_FEW_IMAGES = 5


class EarlyReplies:
    """The first rounds' training, for runs that differ only in how the server weights the sites.

    All such runs send the same first round, and GA and equal weights the same second one. A site
    keeps no state, so the same request would get the same reply.
    """

    def __init__(self) -> None:
        self._replies: dict[tuple[str, str], RecordDict] = {}

    def answer(self, site: Site, message: Message) -> RecordDict:
        """Return the site's reply, which is worked out only once if it is an early one."""
        kind, request = message.metadata.message_type, message.content
        if kind != MessageType.TRAIN:
            return handle(site, kind, request)
        asked = TrainRequest.unpack(request[CONFIG])
        if asked.server_round > _SHARED_ROUNDS and not asked.head_only:
            return handle(site, kind, request)
        digest = hashlib.sha256(repr(asked).encode())
        for record in request.array_records.values():
            for array in record.values():
                digest.update(array.data)
        key = (site.data.name, digest.hexdigest())
        if key not in self._replies:
            self._replies[key] = handle(site, kind, request)
        return RecordDict(dict(self._replies[key]))  # A base may take records out of a reply.


class InProcessGrid(Grid):
    """Hands each message to the ClientApp's handlers. A site's error is simply raised."""

    def __init__(self, sites: Sequence[Site], early_replies: EarlyReplies | None = None) -> None:
        act_as_node(_SERVER_NODE)
        self.last_replies: list[Message] = []
        self._early_replies = early_replies or EarlyReplies()
        self._sites = dict(enumerate(sites, start=_SERVER_NODE + 1))

    def get_node_ids(self) -> list[int]:
        """Return a node for each site."""
        return list(self._sites)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Answer the messages one after another."""
        self.last_replies = []
        for message in messages:
            site = self._sites[message.metadata.dst_node_id]
            content = self._early_replies.answer(site, message)
            self.last_replies.append(Message(content, reply_to=message))
        return self.last_replies

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("This grid only sends and receives.")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


@dataclass(frozen=True)
class Trial:
    """A finished run, with the models that the sites trained in its last round."""

    history: History
    verdict: SelectedModel
    local_models: dict[str, ArrayRecord]
    sites: dict[str, Site]
    rounds: Rounds

    def review(self) -> Review:
        """Return the forecast, the members' comparisons and the adapted accuracy."""
        site_grid, model = self.rounds.site_grid, self.verdict.kept.arrays
        expected = ReplyValidator.of(self.history.settings, model)
        sums = self.rounds.sums or gather_sums(site_grid, expected)
        reviewed = review(site_grid, expected, model, sums, has_holdout=True)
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
    site_grid = discover_sites(grid, list(sites))
    history = History(settings, on_record=lambda _: None)
    network = initial_network(settings, len(federation.classes))
    rounds = Rounds(site_grid, settings, network, protocol.TrainRequest(measure_gap=True))
    for finished, incoming in rounds.run(starting_model(site_grid, settings, network)):
        history.add(finished, incoming)
    local_models = {
        protocol.site_name(reply): reply.content.array_records[protocol.ARRAYS]
        for reply in grid.last_replies
        if protocol.site_name(reply) not in (history.latest.figures.left_out or ())
    }
    return Trial(history, select_and_test(site_grid, history), local_models, sites, rounds)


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
