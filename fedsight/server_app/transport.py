"""Reaching sites by name through Flower's grid, and saying why one gave no usable reply."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedsight.config import protocol
from fedsight.config.protocol import MessageHeader, RecipeInUse, SiteAssignment
from fedsight.core.errors import FedsightError, InputError, RunError, first_line, listed
from fedsight.deployment.kits import read_members
from fedsight.deployment.submissions import RunStatus
from fedsight.runtime.flower_internals.messages import (
    SynchronousGrid,
    has_crashed,
    is_unreachable,
    unreachable_error,
)

# What went wrong at each site that failed.
Faults = dict[str, FedsightError]

_Answer = TypeVar("_Answer")

# The other replies wait at the SuperLink, and not in this process too.
_REPLIES_AT_ONCE = 8
# Flower drops a reply with its message, and one site's broken upload holds up the collecting of
# all replies for three minutes. So messages to partners outlive the time limit.
_SECONDS_TO_SPARE = 600

logger = logging.getLogger(__name__)


class Transport:
    """Exchanges messages with sites whose nodes neither come nor go, as in a simulation.

    Any `recipe` goes with every message.
    """

    poll_seconds = 0.05

    def __init__(
        self, grid: Grid, nodes: Mapping[str, int], recipe: RecipeInUse | None = None
    ) -> None:
        self._grid, self._nodes, self.recipe = grid, dict(nodes), recipe

    def connected(self) -> dict[str, int]:
        """Return the node of each site that can be reached now."""
        return self._nodes

    def wait(
        self, awaited: Callable[[Collection[str]], Collection[str]], seconds: float
    ) -> dict[str, int]:
        """Return `connected` once the time is up, or none is `awaited` with those sites there."""
        deadline, nodes = time.monotonic() + seconds, self.connected()
        if seconds and (missing := awaited(nodes)):
            logger.info("Waiting up to %d seconds for: %s.", seconds, listed(missing))
        while awaited(nodes) and time.monotonic() < deadline:
            time.sleep(self.poll_seconds)
            nodes = self.connected()
        return nodes

    def ask(
        self,
        messages: Mapping[str, Message],
        stage: str,
        timeout: float,
        read: Callable[[str, Message], _Answer],
        receive: Callable[[str, RecordDict], None] | None = None,
    ) -> tuple[dict[str, _Answer], Faults]:
        """Send each site its message, and return the answers and the faults, sorted by site.

        `read` makes an answer of a site's reply, and raises if the reply makes no sense.
        `receive` then gets the reply's records, while other sites are still at work.
        """
        late = f"did not answer within {timeout:g} seconds (--round-timeout)."
        faults: Faults = {site: RunError(f'Site "{site}" {late}') for site in sorted(messages)}
        answers = {}
        for message in messages.values() if self.recipe else ():
            message.content = with_recipe(message.content, self.recipe)
        for site, reply in self.exchange(messages, stage, timeout):
            if reply.has_error():
                faults[site] = explain(reply.error, f'Site "{site}"')
                continue
            try:
                answers[site] = read(site, reply)
            except Exception as error:  # A malformed reply can make a check fail in any way.
                cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
                faults[site] = RunError(f'Site "{site}" sent a reply that makes no sense: {cause}.')
                continue
            del faults[site]
            if receive:
                receive(site, reply.content)
        return {site: answers[site] for site in sorted(answers)}, faults

    def exchange(
        self, messages: Mapping[str, Message], stage: str, timeout: float
    ) -> Iterator[tuple[str, Message]]:
        """Send each site its message, and yield each reply that comes in time, as it comes."""
        if isinstance(self._grid, SynchronousGrid):
            site_at = {message.metadata.dst_node_id: site for site, message in messages.items()}
            for reply in self._grid.send_and_receive(list(messages.values()), timeout=timeout):
                yield site_at[reply.metadata.src_node_id], reply
            return
        # Flower's `send_and_receive` keeps every reply in memory, and sleeps for 3 s between polls.
        deadline, pending = time.monotonic() + timeout, self._push(messages)
        for _ in self._polls(pending, deadline):
            yield from self._pull(pending)

    def _push(self, messages: Mapping[str, Message]) -> dict[str, str]:
        """Return the sites by their messages' ids. Flower takes none for a node that has gone."""
        ids = self._grid.push_messages(list(messages.values()))
        return {id_: site for site, id_ in zip(messages, ids, strict=True) if id_}

    def _polls(self, pending: Collection[str], deadline: float) -> Iterator[None]:
        """Pause and yield while any message is pending, the last time just after the deadline."""
        is_last = False
        while pending and not is_last:
            time.sleep(self.poll_seconds)
            is_last = time.monotonic() >= deadline
            yield

    def _pull(self, pending: dict[str, str]) -> Iterator[tuple[str, Message]]:
        """Yield the replies that have come, and take their messages out of `pending`."""
        ids = list(pending)
        for start in range(0, len(ids), _REPLIES_AT_ONCE):
            for reply in self._grid.pull_messages(ids[start : start + _REPLIES_AT_ONCE]):
                if site := pending.pop(reply.metadata.reply_to_message_id, None):
                    yield site, reply


class PartnerTransport(Transport):
    """Exchanges messages with the sites of a server's kit, which may come and go.

    It also tells `fedsight status` whom the run in `folder` waits for.

    Attributes
    ----------
    assignments
        Each site's part in the run, which goes with every message to it.
    """

    poll_seconds = 0.25

    def __init__(self, grid: Grid, kit: Path, folder: Path | None, rounds: int) -> None:
        super().__init__(grid, {})
        self.assignments: dict[str, SiteAssignment] = {}
        self._kit, self.rounds, self._keys = kit, rounds, read_members(kit)
        self._status = RunStatus(folder=str(folder), step="the start")

    def members(self) -> dict[str, bytes]:
        """Return the sites that the server accepts, with their keys."""
        with suppress(InputError):  # `serve` reports a damaged list, and keeps these keys too.
            self._keys = read_members(self._kit)
        return self._keys

    def connected(self) -> dict[str, int]:
        """Return the node of each site. Flower has checked that the node holds the site's key."""
        node_with = {node.public_key: node.node_id for node in self._grid.get_nodes()}
        keys = self.members()
        nodes = {name: node_with[key] for name, key in keys.items() if key in node_with}
        away = [name for name in self.assignments or keys if name not in nodes]
        self._report(self._status.step, to_connect=away)
        return nodes

    def exchange(
        self, messages: Mapping[str, Message], stage: str, timeout: float
    ) -> Iterator[tuple[str, Message]]:
        """Also wait for a site's approval, and give up at once on a site that has restarted."""
        deadline, sessions = time.monotonic() + timeout, self._sessions()
        step = f"{stage} of {self.rounds}" if stage.startswith("round") else stage

        def send(sites: Collection[str], seconds: float) -> dict[str, str]:
            return self._push({s: self._with_header(s, messages[s], step, seconds) for s in sites})

        pending, answered, to_approve = send(messages, timeout), set[str](), set[str]()
        for _ in self._polls(pending, deadline):
            self._report(
                step,
                to_approve=[site for site in pending.values() if site in to_approve],
                to_answer=[site for site in pending.values() if site not in to_approve],
            )
            # A node that has restarted has lost its message, and Flower may not have noticed.
            restarted = {node for node, _ in self._sessions() - sessions}
            for site, reply in self._pull(pending):
                if reply.has_error() and reply.error.code == protocol.AWAITS_APPROVAL:
                    logger.info('Waiting for the administrator of "%s" to approve the run.', site)
                    to_approve.add(site)
                    pending |= send([site], max(deadline - time.monotonic(), 0))
                else:
                    answered.add(site)
                    yield site, reply
            for id_, site in list(pending.items()):
                if messages[site].metadata.dst_node_id in restarted:
                    del pending[id_]
        self._report(step)
        for site in messages.keys() - answered:
            if site not in pending.values():
                yield site, Message(unreachable_error(), reply_to=messages[site])
            elif site in to_approve:
                late = Error(protocol.SITE_FAILED, protocol.NOT_APPROVED_IN_TIME)
                yield site, Message(late, reply_to=messages[site])

    def _sessions(self) -> set[tuple[int, str]]:
        return {(node.node_id, node.last_activated_at) for node in self._grid.get_nodes()}

    def _with_header(self, site: str, message: Message, step: str, seconds: float) -> Message:
        header = MessageHeader(name=site, version=version("fedsight"), step=step, seconds=seconds)
        content = RecordDict({**message.content, protocol.HEADER: header.pack()})
        if site in self.assignments:
            content[protocol.ASSIGNMENT] = self.assignments[site].pack()
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        return Message(content, node, kind, ttl=seconds + _SECONDS_TO_SPARE)

    def _report(self, step: str, **waiting: Collection[str]) -> None:
        status = RunStatus.model_validate({"folder": self._status.folder, "step": step} | waiting)
        if status != self._status:
            self._status = status
            with suppress(OSError, ValueError):  # The run matters more.
                status.write(self._kit)


def with_recipe(content: RecordDict, recipe: RecipeInUse | None) -> RecordDict:
    """Return a message's records, with the candidate that it is about."""
    return RecordDict({**content, protocol.RECIPE: recipe.pack()}) if recipe else content


def explain(error: Error, who: str) -> FedsightError:
    """Return what an error in a reply means, in words about `who`."""
    reason = error.reason or ""
    if error.code == protocol.BAD_INPUT:
        return InputError(f"{who}: {reason}")
    if error.code == protocol.SITE_FAILED:
        return RunError(f"{who} failed: {reason}")
    if is_unreachable(error):
        return RunError(f"{who} lost its connection, or has stopped.")
    if has_crashed(error):
        return RunError(
            f"{who} lost its process, as happens when memory runs out. "
            "Try a smaller --batch-size or --image-size."
        )
    # Flower's own reasons are whole tracebacks, which its log has too.
    last_line = reason.strip().rpartition("\n")[2]
    return RunError(f"{who} could not run the app: {last_line.rstrip('.')}.")
