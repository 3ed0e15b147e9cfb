"""The server's whole part in a closed-form run, with sites that make up their replies."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from torch import nn

from fedsight.algorithms.linalg import pack_symmetric
from fedsight.config import Settings, protocol
from fedsight.config.protocol import Introduction, TrainReport, TrainRequest
from fedsight.evaluation.review import SiteReview
from fedsight.runs.resuming import ResumeKey
from fedsight.runs.writing import RunWriter, claim
from fedsight.runtime.flower_internals.messages import SynchronousGrid, act_as_node
from fedsight.server_app import checkpoints
from fedsight.server_app.closed_form import find_typical, pool_frozen
from fedsight.server_app.participants import Participants
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.review import review
from fedsight.server_app.rounds import RoundState, run_rounds
from fedsight.server_app.simulated import discover_sites
from fedsight.server_app.sums import OpenSums

_SERVER_NODE = 1


class MadeUpSites(SynchronousGrid):
    """Sites that have two images of every class."""

    def __init__(self, num_classes: int, num_sites: int, width: int) -> None:
        act_as_node(_SERVER_NODE)
        self.names = {_SERVER_NODE + 1 + index: f"site-{index}" for index in range(num_sites)}
        self._generator = np.random.default_rng(0)
        self._means = self._generator.normal(size=(num_classes, width)).astype(np.float32)
        self._covariance = pack_symmetric(np.eye(width, dtype=np.float32))

    def get_node_ids(self) -> list[int]:
        """Return a node for each site."""
        return list(self.names)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Answer the messages one after another."""
        for message in messages:
            content = self._answer(message.metadata.message_type, message.content)
            name = self.names[message.metadata.dst_node_id]
            yield Message(protocol.signed(content, name), reply_to=message)

    def _answer(self, kind: str, request: RecordDict) -> RecordDict:
        images = 2 * len(self._means)
        if kind == MessageType.QUERY:
            names = dict.fromkeys(("device", "precision", "encoder"), "made up")
            counts = {"train_images": images, "validation_images": 1}
            site = Introduction.unpack(names | counts | {"trains": True, "sends_sums": True})
            return RecordDict({protocol.CONFIG: site.pack()})

        noise = self._generator.random(self._means.shape, np.float32)
        bias = request.array_records[protocol.ARRAYS]["head.bias"].numpy()
        head = protocol.to_record({"head.weight": noise, "head.bias": bias})
        if kind == protocol.ASK_REVIEW:
            figures = protocol.to_record(SiteReview(distances=np.ones(4)).arrays())
            return RecordDict({protocol.OWN_HEAD: head, protocol.REVIEW: figures})

        report = TrainReport(
            validation_loss=1,
            validation_images=1,
            validation_correct=1,
            num_examples=images,
            local_steps=1,
            train_loss=1,
            loss_before=1 + self._generator.random(),
            loss_after=1,
            gap_error=0,
        )
        reply = RecordDict({protocol.ARRAYS: head, protocol.METRICS: report.pack()})
        if TrainRequest.unpack(request[protocol.CONFIG]).send_sums:
            sums = {"counts": np.full_like(bias, 2), "sums": 2 * self._means + noise}
            sums["colours"] = np.ones((2, 3))
            reply[protocol.SUMS] = protocol.to_record(sums | {"covariance": self._covariance})
        return reply


class _StoppedError(Exception):
    pass


def serve(num_classes: int, num_sites: int, width: int, folder: Path) -> None:
    """Run GA's rounds, with a stop and a resumption, and the review."""
    sites = MadeUpSites(num_classes, num_sites, width)
    settings = Settings.parse({"data": folder})
    network = nn.ModuleDict({"head": nn.Linear(width, num_classes)})

    def run(writer: RunWriter) -> None:
        site_grid = discover_sites(sites, list(sites.names.values()))
        recipe, sums = Recipe.of(settings, site_grid), OpenSums()
        participants = Participants(site_grid, (), (), None, 0, 0)
        state = RoundState.starting_from(network)
        key = ResumeKey(terms={}, found={})
        if checkpoint := writer.checkpoint_for(key):
            state = checkpoints.resume(checkpoint, state, site_grid, writer)

        def after_round(state: RoundState) -> None:
            writer.record_checkpoint(checkpoints.capture(state, participants, key))
            if state.latest.round == 2:
                raise _StoppedError

        state = run_rounds(site_grid, sums, recipe, state, after_round)
        frozen = pool_frozen(site_grid, sums, recipe, state)
        typical = find_typical(site_grid, sums, recipe, state.model, frozen)
        review(site_grid, recipe, state.model, typical, frozen, has_holdout=False)

    with claim(folder, overwrite=False, resume=True) as writer:
        with suppress(_StoppedError):
            run(writer)
        gc.collect()  # A resumed run has a new process.
        run(writer)
