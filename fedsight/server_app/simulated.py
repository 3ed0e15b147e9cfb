"""A simulation's sites: planned from the data, and found by asking Flower's nodes who they are."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from flwr.app import Message, MessageType, RecordDict
from flwr.common import DEFAULT_TTL
from flwr.serverapp import Grid

from fedsight.config import Settings, protocol
from fedsight.config.protocol import Introduction, RecipeInUse
from fedsight.core.errors import InputError, RunError, listed
from fedsight.datasets.anchors import as_small_files
from fedsight.datasets.checking import count_test_copies, data_warnings, require_readable
from fedsight.datasets.federation import Federation
from fedsight.runs.data import federation_of, scales_of, subgroups_of
from fedsight.runs.ownership import files_of_encoder, refuse_inputs_in
from fedsight.runs.watch import identify_data
from fedsight.server_app.participants import Participants, SiteRegistrations
from fedsight.server_app.site_grid import FaultPolicy, SiteGrid
from fedsight.server_app.transport import Transport, explain, with_recipe

_SECONDS_TO_WAIT_FOR_A_NODE = 30
_SECONDS_BETWEEN_LOOKS = 0.2

logger = logging.getLogger(__name__)


@dataclass
class Simulation:
    """The `SiteSource` of a run whose server can see all the images."""

    grid: Grid
    settings: Settings

    @cached_property
    def data_id(self) -> str:
        """A hash of the images."""
        return identify_data(self.settings)

    def gather(self, earlier: SiteRegistrations) -> Participants:
        """Check the images, and wait for a node for each site."""
        federation = federation_of(self.settings)
        if out := self.settings.out:
            encoders = map(files_of_encoder, {site.encoder for site in federation.sites})
            refuse_inputs_in(out, chain(federation.anchors, *encoders))
        _describe(federation, self.settings)
        require_readable(federation, self.settings.frames)
        policy = FaultPolicy(self.settings.quorum, self.settings.round_timeout)
        site_grid = discover_sites(self.grid, [site.name for site in federation.sites], policy)
        devices = sorted(
            {f"{site.device} in {site.precision}" for site in site_grid.sites.values()}
        )
        logger.info("Every site is ready, on %s.", ", ".join(devices))
        return Participants(
            site_grid,
            federation.classes,
            as_small_files(federation.anchors, self.settings.frames),
            self.settings.holdout,
            len(federation.skipped),
            count_test_copies(federation),
            federation.empty_sites,
            # A result counts these two in keys of its own.
            warnings=tuple(data_warnings(replace(federation, skipped=(), empty_sites=()))),
            federation=federation,
            scales=scales_of(federation.sources, self.settings),
            subgroups=subgroups_of(self.settings, federation),
        )

    def switch(self, sites: Participants, recipe: RecipeInUse) -> Participants:
        """Ask the nodes again who they are, since a candidate may have another encoder."""
        federation = federation_of(self.settings.as_candidate(recipe.candidate, recipe.is_trial))
        policy = FaultPolicy(self.settings.quorum, self.settings.round_timeout)
        site_grid = discover_sites(self.grid, list(sites.site_grid.sites), policy, recipe=recipe)
        return replace(sites, site_grid=site_grid.after(sites.site_grid), federation=federation)


def discover_sites(
    grid: Grid,
    expected: Sequence[str],
    policy: FaultPolicy | None = None,
    patience: float = _SECONDS_TO_WAIT_FOR_A_NODE,
    recipe: RecipeInUse | None = None,
) -> SiteGrid:
    """Ask each node who it is as it appears, until every expected site has answered.

    Flower often starts the ServerApp before its nodes are visible.
    """
    asked: set[int] = set()
    answers: dict[str, Message] = {}
    deadline = time.monotonic() + patience
    while missing := [name for name in expected if name not in answers]:
        if arrivals := set(grid.get_node_ids()) - asked:
            answers |= _ask_for_introductions(grid, arrivals, recipe)
            asked |= arrivals
            deadline = time.monotonic() + patience
        elif time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        else:
            raise InputError(
                f"The run needs {len(expected)} nodes and Flower has {len(asked)}, so "
                f'"{missing[0]}" has none. Give flwr run the option '
                f"--federation-config num-supernodes={len(expected)}."
            )
    return SiteGrid(
        Transport(grid, {name: answers[name].metadata.src_node_id for name in expected}, recipe),
        {name: Introduction.unpack(answers[name].content[protocol.CONFIG]) for name in expected},
        policy or FaultPolicy(),
    )


def _ask_for_introductions(
    grid: Grid, nodes: set[int], recipe: RecipeInUse | None
) -> dict[str, Message]:
    queries = {
        str(node): Message(with_recipe(RecordDict(), recipe), node, MessageType.QUERY)
        for node in nodes
    }
    replies = dict(Transport(grid, {}).exchange(queries, "the first check", DEFAULT_TTL))
    for reply in map(replies.get, queries):
        if reply is None or reply.has_error():
            raise explain(reply.error, "A site") if reply else RunError("A site did not answer.")
    return {protocol.site_name(reply): reply for reply in replies.values()}


def _describe(federation: Federation, settings: Settings) -> None:
    training_images = sum(len(site.train) for site in federation.sites)
    logger.info("%d training images from %s", training_images, settings.data)
    for line in federation.columns:
        logger.info("%s", line)
    labels = "findings" if federation.has_findings else "classes"
    for kind, names in (("sites", federation.training_sites), (labels, federation.classes)):
        logger.info("%d %s: %s", len(names), kind, listed(names))
    for doubt in data_warnings(federation):
        logger.warning("Warning: %s", doubt)
    if settings.secure_aggregation or not federation.partitioned:
        logger.info("%s", settings.what_the_server_sees(len(federation.training_sites)))
    if federation.anchors:
        source = f"from {settings.anchors}" if settings.anchors else "set aside from the data"
        logger.info("%d anchors, %s.", len(federation.anchors), source)
    if settings.epsilon is not None and settings.anchors is None:
        logger.warning(
            "Warning: --epsilon does not protect the anchors, which are taken from the data and "
            "shape the model. Name public images with --anchors."
        )
