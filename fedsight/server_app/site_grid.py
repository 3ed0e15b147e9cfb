"""The sites of a run by name, and how far the run goes without some of them."""

import logging
import time
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsight import protocol
from fedsight.config import SiteSettings
from fedsight.errors import FedsightError, InputError, RunError, first_line
from fedsight.protocol import Introduction
from fedsight.server_app.transport import Transport, fault_in

if TYPE_CHECKING:
    from fedsight.flower_internals.apps import Run

# Looks at a site's reply, and raises if it makes no sense.
ReplyCheck = Callable[[Introduction, RecordDict], object]

# The occasion that ends a run of any method.
THE_TEST = "the test"

_SECONDS_BETWEEN_LOOKS = 1
_RESUME = "Once that is mended, --resume goes on with the run in --out."

logger = logging.getLogger(__name__)


class SiteGrid(Grid):
    """Flower's grid as a strategy should see it.

    Only the training sites are offered for sampling. Replies come back in the order of their
    sites' names, so that sums do not depend on who was quickest, and each is measured. A site
    that fails is named, and the run goes on only as far as its quorum allows. Where no quorum is
    stated all must answer and, if the roster is `strict`, with something that can be used.
    """

    def __init__(
        self,
        line: Transport,
        sites: Mapping[str, Introduction],
        terms: SiteSettings,
        strict: bool = False,
    ) -> None:
        self.sites = dict(sites)
        self.training_sites = [name for name, site in sites.items() if site.trains]
        self.largest_upload = dict.fromkeys(sites, 0)
        self.total_upload = dict.fromkeys(sites, 0)
        self.missed: dict[str, list[str]] = {}
        self._line = line
        self._terms = terms
        self._quorum = terms.quorum or (len(self.training_sites) if strict else 0)
        self._nodes = self._connected()
        if terms.quorum and terms.quorum > len(self.training_sites):
            raise InputError(
                f"--quorum is {terms.quorum}, and only {len(self.training_sites)} sites train. "
                "Lower it, or bring more sites."
            )

    @property
    def names(self) -> dict[int, str]:
        """Each connected node's site."""
        return {node_id: name for name, node_id in self._nodes.items()}

    def wait_for_sites(self, also: Collection[str] = ()) -> None:
        """See who is connected, after waiting a while for a quorum and for the sites in `also`."""
        needed = self._terms.quorum or len(self.training_sites)
        deadline = time.monotonic() + self._terms.site_wait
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
        self, messages: Iterable[Message], occasion: str, check_reply: ReplyCheck
    ) -> dict[str, Message]:
        """Exchange a strategy's messages with the training sites, and return the sound replies."""
        return self._ask(self.training_sites, messages, occasion, check_reply)

    def ask_everyone(
        self,
        content: RecordDict | Callable[[str], RecordDict],
        kind: str,
        occasion: str,
        check_reply: ReplyCheck,
        but: Container[str] = (),
    ) -> dict[str, Message]:
        """Exchange one message, or one made for it, with every site. Some may only score."""
        asked = [name for name in self.sites if name not in but]
        if not asked:
            return {}
        self.wait_for_sites(also=[name for name in asked if name not in self.training_sites])
        messages = [
            Message(content(name) if callable(content) else content, self._nodes[name], kind)
            for name in asked
            if name in self._nodes
        ]
        return self._ask(asked, messages, occasion, check_reply)

    def go_on_without(self, faults: Mapping[str, FedsightError], occasion: str) -> None:
        """Name the sites that do not count this time, and stop the run if too few are left."""
        for name, fault in faults.items():
            logger.warning("Warning: in %s: %s", occasion, fault)
            self.missed.setdefault(name, []).append(occasion)
        left = sum(occasion not in self.missed.get(name, ()) for name in self.training_sites)
        self.require_quorum(left, occasion, next(map(str, faults.values()), ""))

    def require_quorum(self, left: int, occasion: str, cause: str = "") -> None:
        """Stop the run if too few training sites are left."""
        if left < self._quorum:
            rule = f"--quorum is {self._quorum}" if self._terms.quorum else "no --quorum is set"
            shortfall = (
                f"In {occasion}, only {left} of {len(self.training_sites)} training sites counted, "
                f"and {rule}."
            )
            raise RunError(" ".join(filter(None, (shortfall, cause, _RESUME))))

    def _ask(
        self,
        asked: Collection[str],
        messages: Iterable[Message],
        occasion: str,
        check_reply: ReplyCheck,
    ) -> dict[str, Message]:
        names, timeout = self.names, self._terms.round_timeout
        addressed = {names[message.metadata.dst_node_id]: message for message in messages}
        faults: dict[str, FedsightError] = {
            name: RunError(f'Site "{name}" is not connected.')
            for name in asked
            if name not in addressed
        }
        if faults:  # Before the others spend time on a round that cannot count.
            self._tolerate(faults, occasion)
        replies, faults = self._line.exchange(addressed, timeout), {}
        for name in sorted(addressed):
            fault = fault_in(replies.get(name), f'Site "{name}"', timeout)
            if fault := fault or self._check(name, replies[name], check_reply):
                faults[name] = fault
        if faults:
            self._tolerate(faults, occasion)
        return {name: replies[name] for name in sorted(addressed) if name not in faults}

    def _check(self, name: str, reply: Message, check_reply: ReplyCheck) -> RunError | None:
        size = protocol.count_bytes(reply.content)
        self.largest_upload[name] = max(self.largest_upload[name], size)
        self.total_upload[name] += size
        try:
            if protocol.site_name(reply) != name:
                raise ValueError(f'it is signed "{protocol.site_name(reply)}"')
            check_reply(self.sites[name], reply.content)
        except Exception as error:  # Nonsense can trip a reader in any way.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            return RunError(f'Site "{name}" sent a reply that makes no sense: {cause}.')
        return None

    def _tolerate(self, faults: Mapping[str, FedsightError], occasion: str) -> None:
        if self._terms.quorum is None:
            first = next(iter(faults.values()))
            if isinstance(first, InputError):
                raise first
            raise RunError(f"In {occasion}: {first} {_RESUME} With --quorum, it need not stop.")
        self.go_on_without(faults, occasion)

    def _connected(self) -> dict[str, int]:
        return {name: node for name, node in self._line.connected().items() if name in self.sites}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Pass through to Flower."""
        return self._line.grid.send_and_receive(messages, timeout=timeout)

    def set_run(self, run: "Run") -> None:
        """Pass through to Flower."""
        self._line.grid.set_run(run)

    @property
    def run(self) -> "Run":
        """Pass through to Flower."""
        return self._line.grid.run

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        """Pass through to Flower."""
        return self._line.grid.create_message(*args, **kwargs)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Pass through to Flower."""
        return self._line.grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Pass through to Flower."""
        return self._line.grid.pull_messages(message_ids)
