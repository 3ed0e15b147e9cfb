"""Exchanging messages with partner sites, which are known by their keys and may come and go."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedsight.config import Settings, protocol
from fedsight.config.protocol import MessageHeader, SiteAssignment
from fedsight.core.errors import InputError, listed
from fedsight.deployment.kits import read_members
from fedsight.deployment.run_status import NOT_APPROVED_IN_TIME, RunStatus, step_of
from fedsight.runtime.flower_internals.messages import unreachable_error

_POLL_SECONDS = 0.25
# The other replies wait at the SuperLink, and not in this process too.
_REPLIES_AT_ONCE = 8
# Flower drops a reply with its message, and one site's broken upload holds up the collecting of
# all replies for three minutes. So messages outlive the time limit.
_SECONDS_TO_SPARE = 600

logger = logging.getLogger(__name__)


@dataclass
class PartnerTransport:
    """A `Transport` that adds a header and the site's assignment to each message."""

    grid: Grid
    settings: Settings
    assignments: dict[str, SiteAssignment] = field(default_factory=dict)
    _keys: dict[str, bytes] = field(default_factory=dict)
    _status: RunStatus | None = None

    def members(self) -> list[str]:
        """Return the sites whose keys the server accepts."""
        return list(self._current_keys())

    def connected(self) -> dict[str, int]:
        """Return the node of each site. Flower has checked that the node holds the key."""
        node_with = {node.public_key: node.node_id for node in self.grid.get_nodes()}
        keys = self._current_keys()
        nodes = {name: node_with[key] for name, key in keys.items() if key in node_with}
        self._report(to_connect=[name for name in self.assignments or keys if name not in nodes])
        return nodes

    def _report(self, step: str | None = None, **waiting: Collection[str]) -> None:
        step = step or (self._status.step if self._status else "the start")
        status = RunStatus.model_validate(
            {"folder": str(self.settings.out), "step": step} | waiting
        )
        if status != self._status:
            self._status = status
            status.write(self.settings.data)

    def _current_keys(self) -> dict[str, bytes]:
        try:
            self._keys = read_members(self.settings.data)
        except InputError:
            if not self._keys:  # Otherwise `serve` reports it, and keeps these keys too.
                raise
        return self._keys

    def wait_for(self, sites: Collection[str], seconds: float) -> dict[str, int]:
        """Return the nodes of these sites, once all are connected or the time is up."""
        deadline, has_logged = time.monotonic() + seconds, False
        while True:
            nodes = self.connected()
            missing = [name for name in sites if name not in nodes]
            if not missing or time.monotonic() >= deadline:
                return {name: nodes[name] for name in sites if name in nodes}
            if not has_logged:
                logger.info("Waiting up to %d seconds for: %s.", seconds, listed(missing))
                has_logged = True
            time.sleep(_POLL_SECONDS)

    def exchange(
        self, messages: Mapping[str, Message], timeout: float
    ) -> Iterator[tuple[str, Message]]:
        """Send each site its message, and yield each reply that comes in time, as it comes.

        Flower's `send_and_receive` sleeps for 3 s between polls, and the error that it returns for
        a lost node does not come from that node.
        """
        deadline = time.monotonic() + timeout
        step = self._step_of(messages.values())
        outgoing: dict[str, Message] = {}

        def send(sites: Collection[str], seconds: float) -> dict[str, str]:
            outgoing.update({s: self._with_header(s, messages[s], seconds) for s in sites})
            ids = self.grid.push_messages([outgoing[site] for site in sites])
            return {id_: site for site, id_ in zip(sites, ids, strict=True) if id_}

        sessions, pending = self._sessions(), send(messages, timeout)
        answered, to_approve, is_last_poll = set[str](), set[str](), False
        while pending and not is_last_poll:
            self._report(
                step,
                to_approve=[site for site in pending.values() if site in to_approve],
                to_answer=[site for site in pending.values() if site not in to_approve],
            )
            time.sleep(_POLL_SECONDS)
            is_last_poll = time.monotonic() >= deadline
            # A node that has restarted has lost its message, and Flower may not have noticed.
            restarted = {node for node, _ in self._sessions() - sessions}
            for reply in self._pull(list(pending)):
                if not (site := pending.pop(reply.metadata.reply_to_message_id, None)):
                    continue
                if reply.has_error() and reply.error.code == protocol.AWAITS_APPROVAL:
                    logger.info('Waiting for the administrator of "%s" to approve the run.', site)
                    to_approve.add(site)
                    pending |= send([site], max(deadline - time.monotonic(), 0))
                else:
                    answered.add(site)
                    yield site, reply
            pending = {
                id_: site
                for id_, site in pending.items()
                if outgoing[site].metadata.dst_node_id not in restarted
            }
        self._report(step)
        for site in to_approve.intersection(pending.values()):
            late = Error(protocol.SITE_FAILED, NOT_APPROVED_IN_TIME)
            yield site, Message(late, reply_to=outgoing[site])
        # Flower also takes no message for a node that has just gone.
        for site in outgoing.keys() - answered - set(pending.values()):
            yield site, Message(unreachable_error(), reply_to=outgoing[site])

    def _pull(self, ids: list[str]) -> Iterator[Message]:
        for start in range(0, len(ids), _REPLIES_AT_ONCE):
            yield from self.grid.pull_messages(ids[start : start + _REPLIES_AT_ONCE])

    def _step_of(self, messages: Iterable[Message]) -> str | None:
        """Name the step. The messages that add up a round's updates stay part of that round."""
        new = (m for m in messages if m.metadata.message_type != protocol.ADD_MASKED)
        return next((step_of(message, self.settings) for message in new), None)

    def _sessions(self) -> set[tuple[int, str]]:
        return {(node.node_id, node.last_activated_at) for node in self.grid.get_nodes()}

    def _with_header(self, site: str, message: Message, timeout: float) -> Message:
        header = MessageHeader(name=site, version=version("fedsight"), seconds=timeout)
        content = RecordDict({**message.content, protocol.HEADER: header.pack()})
        if site in self.assignments:
            content[protocol.ASSIGNMENT] = self.assignments[site].pack()
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        return Message(content, node, kind, ttl=timeout + _SECONDS_TO_SPARE)
