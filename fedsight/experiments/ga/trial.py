"""One run of `ga` or `plain` in this process, with the app's own rounds and site handlers."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from fedsight.algorithms.ga import GaState, Losses
from fedsight.client_app.handlers import handle
from fedsight.client_app.site import Site
from fedsight.config import Settings, protocol
from fedsight.config.protocol import CONFIG, TrainRequest
from fedsight.core.names import identity
from fedsight.core.seeds import derive_generator
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import Federation
from fedsight.evaluation.review import Review
from fedsight.models.device import choose_device
from fedsight.runs.data import scales_of
from fedsight.runs.formats import RoundRecord
from fedsight.server_app.closed_form import find_typical, fit_first_head, pool_frozen
from fedsight.server_app.ga import initial_state
from fedsight.server_app.in_process import InProcessGrid
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.review import review
from fedsight.server_app.rounds import RoundState, run_rounds
from fedsight.server_app.selection import Selected, select_model
from fedsight.server_app.simulated import discover_sites
from fedsight.server_app.sums import OpenSums
from fedsight.strategies.replies import number_named

_SHARED_ROUNDS = 2

_FEW_IMAGES = 5


@dataclass(frozen=True)
class Trial:
    """A finished run, with its last model and those that the sites trained in its last round.

    `review` returns the forecast, the members' comparisons and the adapted accuracy.
    """

    records: list[RoundRecord]
    selected: Selected
    last_model: ArrayRecord
    local_models: dict[str, ArrayRecord]
    sites: dict[str, Site]
    largest_upload: int
    review: Callable[[], Review]


def run_trial(
    settings: Settings, federation: Federation, reply_cache: "ReplyCache | None" = None
) -> Trial:
    """Do what `fedsight run` does, but measure the gaps under `plain` too, and store nothing."""
    device, scales = choose_device(settings.device), scales_of(federation.sources, settings)
    sites = {
        data.name: Site(settings, federation.classes, data, (), device, scales=scales)
        for data in federation.sites
    }
    reply_cache, last_replies = reply_cache or ReplyCache(), {}

    def answer(site: Site, message: Message) -> Message:
        last_replies[site.data.name] = content = reply_cache.answer(site, message)
        return Message(content, reply_to=message)

    grid = InProcessGrid([partial(answer, site) for site in sites.values()])
    site_grid = discover_sites(grid, list(sites))
    task, sums = settings.task_for(federation.classes), OpenSums()
    recipe = replace(Recipe.of(settings, site_grid), measure_gap=True)
    # `plain` has no GA to measure its gaps, so the rule does that alone, and moves no weights.
    observer, plain_gaps = GaState(), {}

    def counted_replies(state: RoundState) -> dict[str, RecordDict]:
        left_out = state.latest.left_out or ()
        return {s: last_replies[s] for s in site_grid.training_sites if s not in left_out}

    def observe_gaps(state: RoundState) -> None:
        observer.measure_gaps(_losses_in(counted_replies(state)))
        plain_gaps[state.latest.round] = observer.gaps

    state = initial_state(settings, task)
    if recipe.head:
        state = fit_first_head(site_grid, sums, recipe.head, state)
    state = run_rounds(site_grid, sums, recipe, state, None if settings.uses_ga else observe_gaps)
    local_models = {s: r.array_records[protocol.ARRAYS] for s, r in counted_replies(state).items()}
    selected = select_model(site_grid, task, recipe, state, in_detail=False)
    records = [
        record.model_copy(update={"gaps": plain_gaps.get(record.round, record.gaps)})
        for record in selected.records
    ]

    def review_the_model() -> Review:
        model, frozen = selected.kept.arrays, pool_frozen(site_grid, sums, recipe, state)
        typical = find_typical(site_grid, sums, recipe, model, frozen)
        return review(site_grid, recipe, model, typical, frozen, has_holdout=True).figures

    upload = max(site_grid.largest_upload.values())
    return Trial(records, selected, state.model, local_models, sites, upload, review_the_model)


def _losses_in(replies: Mapping[str, RecordDict]) -> Losses:
    metrics = {site: reply[protocol.METRICS] for site, reply in replies.items()}
    before, after = (
        {site: number_named(key, record, site, "") for site, record in metrics.items()}
        for key in (protocol.LOSS_BEFORE, protocol.LOSS_AFTER)
    )
    return Losses(before, after)


class ReplyCache:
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
        # Sums are quick to make again, and would hold a d × d matrix in memory for each site.
        if asked.send_sums or (asked.server_round > _SHARED_ROUNDS and not asked.head_only):
            return handle(site, kind, request)
        digest = hashlib.sha256(repr(asked).encode())
        for record in request.array_records.values():
            for array in record.values():
                digest.update(array.data)
        key = (site.data.name, digest.hexdigest())
        if key not in self._replies:
            self._replies[key] = handle(site, kind, request)
        return RecordDict(dict(self._replies[key]))  # A base may take records out of a reply.


def with_small_member(federation: Federation, name: str, seed: int) -> Federation:
    """Let the held-out site train on a few images of each class, and keep the rest as its test."""
    (site,) = (site for site in federation.sites if identity(site.name) == identity(name))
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
