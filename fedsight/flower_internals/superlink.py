"""The SuperLink's Control API, whose only public interface is the `flwr` command.

That command would cost a new process for each of the server's checks, and it exits with status 0
when a run fails. A request that fails raises `httpx.HTTPError`.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control.control_http_client import ControlHttpClient

_ROUTINE_LINE = re.compile(r'\[uvicorn\.access\].*" 200$|ControlServicer\.ListNodes$')


@dataclass(frozen=True)
class RegisteredNode:
    """A node that the SuperLink has on record. Once unregistered, its key is never accepted."""

    node_id: int
    is_online: bool
    is_unregistered: bool


@dataclass(frozen=True)
class ControlClient:
    """The requests that a server's operator makes. Get one from `connect`."""

    _api: ControlHttpClient

    def nodes(self) -> dict[bytes, RegisteredNode]:
        """Return the nodes by their public keys, in PEM form."""
        return {
            node.public_key: RegisteredNode(
                node.node_id,
                is_online=node.status == NodeStatus.ONLINE,
                is_unregistered=node.status == NodeStatus.UNREGISTERED,
            )
            for node in self._api.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        }

    def register(self, public_key: bytes) -> None:
        """Let the holder of a key connect."""
        self._api.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key))

    def unregister(self, node_id: int) -> None:
        """Disconnect a node, and refuse its key from now on."""
        self._api.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node_id))

    def start_run(self, app_folder: Path) -> int:
        """Bundle an app as `flwr run` does, start it, and return the run's id."""
        from flwr.cli.build import build_fab_from_disk  # The health check need not load the CLI.

        content = build_fab_from_disk(app_folder)
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        return self._api.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id

    def stop_run(self, run_id: int) -> None:
        """Stop a run."""
        self._api.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def stream_log(self, run_id: int) -> Iterator[str]:
        """Yield a run's log in whole lines, which Flower's pieces need not be."""
        request, rest = control_pb2.StreamLogsRequest(run_id=run_id, after_timestamp=0), ""
        for piece in self._api.StreamLogs(request):
            *lines, rest = (rest + piece.log_output).split("\n")
            yield from (f"{line}\n" for line in lines)
        yield rest


@contextmanager
def connect(address: str, authority: str) -> Iterator[ControlClient]:
    """Connect to a SuperLink whose certificate is signed by `authority`, given in PEM form."""
    with ControlHttpClient.from_server_address(
        address, insecure=False, root_certificates=authority.encode(), interceptors=[]
    ) as api:
        yield ControlClient(api)


def is_routine(log_line: str) -> bool:
    """Tell whether a line only notes a request that went well. No setting turns those off."""
    return bool(_ROUTINE_LINE.search(log_line))
