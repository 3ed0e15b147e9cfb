"""The sites of a run by name, and the policy for those that fail."""

import logging
import time
from collections.abc import Callable, Collection, Container, Iterable, Mapping

from flwr.app import Message, RecordDict

from fedsight.config import SiteSettings, protocol
from fedsight.config.protocol import Introduction
from fedsight.core.errors import DivergenceError, FedsightError, InputError, RunError, first_line
from fedsight.server_app.transport import Transport, fault_in

# Looks at a site's reply, and raises if it makes no sense.
ReplyCheck = Callable[[Introduction, RecordDict], object]
# Gets a site's name and its valid reply, while others are still to come, and may take records out.
Receiver = Callable[[str, RecordDict], None]

# A stage is what messages and result.json call one exchange, such as "round 3" or one of these.
THE_TEST, THE_THRESHOLD = "the test", "the threshold"

_SECONDS_BETWEEN_LOOKS = 1
_RESUME = "Once that is fixed, --resume goes on with the run in --out."

logger = logging.getLogger(__name__)


class UnusableReplyError(RunError):
    """A site answered properly, but with something that the run cannot use."""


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
        settings: SiteSettings,
        strict: bool = False,
    ) -> None:
        self.sites = dict(sites)
        self.training_sites = [name for name, site in sites.items() if site.trains]
        self.largest_upload = dict.fromkeys(sites, 0)
        self.total_upload = dict.fromkeys(sites, 0)
        self.missed: dict[str, list[str]] = {}
        self._transport = transport
        self._settings = settings
        self._quorum = settings.quorum or (len(self.training_sites) if strict else 0)
        self._nodes = self._connected()
        if settings.quorum and settings.quorum > len(self.training_sites):
            raise InputError(
                f"--quorum is {settings.quorum}, and only {len(self.training_sites)} sites train. "
                "Lower it, or bring more sites."
            )

    @property
    def names(self) -> dict[int, str]:
        """Each connected node's site."""
        return {node_id: name for name, node_id in self._nodes.items()}

    def wait_for_sites(self, also: Collection[str] = ()) -> None:
        """See who is connected, after waiting a while for a quorum and for the sites in `also`."""
        needed = self._settings.quorum or len(self.training_sites)
        deadline = time.monotonic() + self._settings.site_wait
        while True:
            self._nodes = self._connected()
            enough = len(self.get_node_ids()) >= needed and self._nodes.keys() >= set(also)
            if enough or time.monotonic() >= deadline:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)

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
        every fault stops it, except an `UnusableReplyError` if the grid is not `strict`.
        """
        if not faults:
            return
        first = next(iter(faults.values()))
        if self._settings.quorum is None and not isinstance(first, UnusableReplyError):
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
            rule = f"--quorum is {self._quorum}" if self._settings.quorum else "no --quorum is set"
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
        names, timeout = self.names, self._settings.round_timeout
        addressed = {names[message.metadata.dst_node_id]: message for message in messages}
        faults: dict[str, FedsightError] = {
            name: RunError(f'Site "{name}" is not connected.')
            for name in asked
            if name not in addressed
        }
        self.leave_out(faults, stage)  # Before the others work on a round that cannot count.
        replies, found = {}, {name: fault_in(None, f'Site "{name}"', timeout) for name in addressed}
        for name, reply in self._transport.exchange(addressed, timeout):
            fault = fault_in(reply, f'Site "{name}"', timeout)
            found[name], replies[name] = fault or self._check(name, reply, check_reply), reply
            if receive and not found[name]:
                receive(name, reply.content)
        faults = {name: fault for name in sorted(found) if (fault := found[name])}
        self.leave_out(faults, stage)
        return {name: replies[name] for name in sorted(addressed) if name not in faults}

    def _check(self, name: str, reply: Message, check_reply: ReplyCheck) -> RunError | None:
        size = protocol.count_bytes(protocol.without_own(reply.content))
        self.largest_upload[name] = max(self.largest_upload[name], size)
        self.total_upload[name] += size
        try:
            if protocol.site_name(reply) != name:
                raise ValueError(f'it is signed "{protocol.site_name(reply)}"')
            check_reply(self.sites[name], reply.content)
        except Exception as error:  # A malformed reply can make a check fail in any way.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            return RunError(f'Site "{name}" sent a reply that makes no sense: {cause}.')
        return None

    def _connected(self) -> dict[str, int]:
        return {
            name: node for name, node in self._transport.connected().items() if name in self.sites
        }
