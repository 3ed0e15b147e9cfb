"""How the server reaches sites by name, and how it explains a reply that is missing or an error."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fedsight.config import protocol
from fedsight.core.errors import FedsightError, InputError, RunError
from fedsight.runtime.flower_internals.messages import SynchronousGrid, has_crashed, is_unreachable

_POLL_SECONDS = 0.05


class Transport(Protocol):
    """Finds the sites' nodes, and sends messages to them."""

    def connected(self) -> dict[str, int]:
        """Return the node of each site that can be reached now."""

    def exchange(
        self, messages: Mapping[str, Message], timeout: float
    ) -> Iterator[tuple[str, Message]]:
        """Send each site its message, and yield each reply that comes in time, as it comes."""


@dataclass(frozen=True)
class SimulatedTransport:
    """A simulation's `Transport`, whose nodes neither come nor go."""

    grid: Grid
    nodes: Mapping[str, int]

    def connected(self) -> dict[str, int]:
        """Return every site's node."""
        return dict(self.nodes)

    def exchange(
        self, messages: Mapping[str, Message], timeout: float
    ) -> Iterator[tuple[str, Message]]:
        """Send each site its message, and yield each reply that comes in time, as it comes."""
        site_at = {self.nodes[site]: site for site in messages}
        for reply in self._replies_to(list(messages.values()), timeout):
            if reply.metadata.src_node_id in site_at:
                yield site_at[reply.metadata.src_node_id], reply

    def _replies_to(self, messages: list[Message], timeout: float) -> Iterator[Message]:
        if isinstance(self.grid, SynchronousGrid):
            yield from self.grid.send_and_receive(messages, timeout=timeout)
            return
        # Flower's `send_and_receive` would keep every reply in memory until the last had come.
        pending, deadline = set(self.grid.push_messages(messages)), time.monotonic() + timeout
        is_last_poll = False
        while pending and not is_last_poll:
            time.sleep(_POLL_SECONDS)
            is_last_poll = time.monotonic() >= deadline
            for reply in self.grid.pull_messages(set(pending)):
                pending.discard(reply.metadata.reply_to_message_id)
                yield reply


def fault_in(reply: Message | None, who: str, timeout: float) -> FedsightError | None:
    """Return what went wrong if a reply is missing or an error, in words about `who`."""
    if reply is None:
        return RunError(f"{who} did not answer within {timeout:g} seconds (--round-timeout).")
    return _explain(reply.error, who) if reply.has_error() else None


def _explain(error: Error, who: str) -> FedsightError:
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
