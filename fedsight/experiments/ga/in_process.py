"""A Flower grid whose sites are called in this process."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedsight.client_app.handlers import handle
from fedsight.client_app.site import Site
from fedsight.protocol import CONFIG, TrainRequest

_SERVER_NODE = 1
_SHARED_ROUNDS = 2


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
        # Flower builds no message outside a task.
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = _SERVER_NODE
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
