"""The sites of a run by name, and the policy for those that fail."""

import copy
import logging
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from flwr.app import Message, RecordDict
from flwr.common import DEFAULT_TTL

from fedsight.config import protocol
from fedsight.config.protocol import Introduction
from fedsight.core.errors import DivergenceError, FedsightError, InputError, RunError
from fedsight.server_app.transport import Transport

# Looks at a site's reply, and raises if it makes no sense.
ReplyCheck = Callable[[Introduction, RecordDict], object]
# Gets a site's name and its valid reply, while others are still to come, and may take records out.
Receiver = Callable[[str, RecordDict], None]

# A stage is what messages and result.json call one exchange, such as "round 3" or one of these.
THE_TEST, THE_THRESHOLD = "the test", "the threshold"

_RESUME = "Once that is fixed, --resume goes on with the run in --out."

logger = logging.getLogger(__name__)


class UnusableReplyError(RunError):
    """A site answered properly, but with something that the run cannot use."""


@dataclass(frozen=True)
class FaultPolicy:
    """How many training sites must answer, and how many seconds they get to answer and to connect.

    Without a quorum all must, but only a `strict` run stops at a reply that it cannot use.
    """

    quorum: int | None = None
    round_timeout: float = DEFAULT_TTL
    site_wait: float = 0
    strict: bool = False


class SiteGrid:
    """Flower's grid, with sites in place of nodes.

    Only the training sites are offered for sampling. Replies come back in the order of their
    sites' names, so that sums do not depend on who was quickest, and their bytes are counted.
    Every fault goes through `leave_out`, which decides whether the run continues.

    Attributes
    ----------
    missed
        The stages that each site was left out of.
    """

    def __init__(
        self,
        transport: Transport,
        sites: Mapping[str, Introduction],
        policy: FaultPolicy,
    ) -> None:
        self.sites = dict(sites)
        self.training_sites = [name for name, site in sites.items() if site.trains]
        self.largest_upload = dict.fromkeys(sites, 0)
        self.total_upload = dict.fromkeys(sites, 0)
        self.missed: dict[str, list[str]] = {}
        self._transport = transport
        self._policy = policy
        self._quorum = policy.quorum or (len(self.training_sites) if policy.strict else 0)
        self._nodes = self._of_the_run(transport.connected())
        if policy.quorum and policy.quorum > len(self.training_sites):
            raise InputError(
                f"--quorum is {policy.quorum}, and only {len(self.training_sites)} sites train. "
                "Lower it, or bring more sites."
            )

    @property
    def names(self) -> dict[int, str]:
        """Each connected node's site."""
        return {node_id: name for name, node_id in self._nodes.items()}

    def without(self, site: str) -> Self:
        """Return a view of the grid in which one site does not train."""
        others = copy.copy(self)
        others.training_sites = [name for name in self.training_sites if name != site]
        others._quorum = min(self._quorum, len(others.training_sites))
        return others

    def after(self, earlier: Self) -> Self:
        """Go on with the records of the same sites' grid under another recipe."""
        self.largest_upload, self.total_upload = earlier.largest_upload, earlier.total_upload
        self.missed = earlier.missed
        return self

    def wait_for_sites(self, also: Collection[str] = ()) -> None:
        """See who is connected, after waiting a while for a quorum and for the sites in `also`."""
        needed = self._policy.quorum or len(self.training_sites)

        def awaited(present: Collection[str]) -> list[str]:
            away = [name for name in self.training_sites if name not in present]
            has_quorum = len(self.training_sites) - len(away) >= needed
            return ([] if has_quorum else away) + [name for name in also if name not in present]

        self._nodes = self._of_the_run(self._transport.wait(awaited, self._policy.site_wait))

    def get_node_ids(self) -> list[int]:
        """Return the connected nodes of the sites that have training images."""
        return [self._nodes[name] for name in self.training_sites if name in self._nodes]

    def ask_trainers(
        self,
        messages: Iterable[Message],
        stage: str,
        check_reply: ReplyCheck,
        receive: Receiver | None = None,
    ) -> dict[str, Message]:
        """Exchange a strategy's messages with the training sites, and return the valid replies."""
        return self._ask(self.training_sites, messages, stage, check_reply, receive)

    def ask_everyone(
        self,
        content: RecordDict | Callable[[str], RecordDict],
        kind: str,
        stage: str,
        check_reply: ReplyCheck,
        but: Container[str] = (),
        receive: Receiver | None = None,
    ) -> dict[str, Message]:
        """Send each site the same content, or its own, and return the valid replies."""
        asked = [name for name in self.sites if name not in but]
        if not asked:
            return {}
        self.wait_for_sites(also=[name for name in asked if name not in self.training_sites])
        messages = [
            Message(content(name) if callable(content) else content, self._nodes[name], kind)
            for name in asked
            if name in self._nodes
        ]
        return self._ask(asked, messages, stage, check_reply, receive)

    def leave_out(self, faults: Mapping[str, FedsightError], stage: str) -> None:
        """Continue without some sites for one stage, or stop the run.

        With a quorum, the run continues while that many training sites are left. Without one,
        every fault stops it, except an `UnusableReplyError` if the policy is not `strict`.
        """
        if not faults:
            return
        first = next(iter(faults.values()))
        if self._policy.quorum is None and not isinstance(first, UnusableReplyError):
            if isinstance(first, InputError | DivergenceError):  # These have their own advice.
                raise first
            raise RunError(f"In {stage}: {first} {_RESUME} With --quorum, it need not stop.")
        for name, fault in faults.items():
            logger.warning("Warning: in %s: %s", stage, fault)
            self.missed.setdefault(name, []).append(stage)
        left = sum(stage not in self.missed.get(name, ()) for name in self.training_sites)
        self.require_quorum(left, stage, str(first))

    def require_quorum(self, left: int, stage: str, cause: str = "") -> None:
        """Stop the run if too few training sites are left."""
        if left < self._quorum:
            rule = f"--quorum is {self._quorum}" if self._policy.quorum else "no --quorum is set"
            shortfall = (
                f"In {stage}, only {left} of {len(self.training_sites)} training sites counted, "
                f"and {rule}."
            )
            raise RunError(" ".join(filter(None, (shortfall, cause, _RESUME))))

    def _ask(
        self,
        asked: Collection[str],
        messages: Iterable[Message],
        stage: str,
        check_reply: ReplyCheck,
        receive: Receiver | None,
    ) -> dict[str, Message]:
        names, timeout = self.names, self._policy.round_timeout
        addressed = {names[message.metadata.dst_node_id]: message for message in messages}
        faults: dict[str, FedsightError] = {
            name: RunError(f'Site "{name}" is not connected.')
            for name in asked
            if name not in addressed
        }
        self.leave_out(faults, stage)  # Before the others work on a round that cannot count.

        def read(name: str, reply: Message) -> Message:
            size = protocol.count_bytes(protocol.without_own(reply.content))
            self.largest_upload[name] = max(self.largest_upload[name], size)
            self.total_upload[name] += size
            if protocol.site_name(reply) != name:
                raise ValueError(f'it is signed "{protocol.site_name(reply)}"')
            check_reply(self.sites[name], reply.content)
            return reply

        replies, faults = self._transport.ask(addressed, stage, timeout, read, receive)
        self.leave_out(faults, stage)
        return replies

    def _of_the_run(self, nodes: Mapping[str, int]) -> dict[str, int]:
        return {name: node for name, node in nodes.items() if name in self.sites}
