"""Running a SuperLink that obeys only its owner, and calling its Control API.

    python -m fedsight.runtime.flower_internals.superlink WORKER FOLDER FLAG...

is `flower-superlink` with our own worker, and with a Control API that wants the folder's secret.

That API's only public interface is the `flwr` command, which would cost a new process for each of
the server's checks, and exits with status 0 when a run fails. Here, a request that fails raises
`httpx.HTTPError`.
"""

import hashlib
import hmac
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from flwr.common.constant import Status, SubStatus
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from starlette.types import ASGIApp, Receive, Scope, Send

from fedsight.runtime.environment import LOOPBACK

_ROUTINE_LINE = re.compile(
    r'\[uvicorn\.access\].*" 200$|ControlServicer\.List\w+$|\[Fleet\.GetRun\]'
)
_SECRET_HEADER = "x-fedsight-secret"
# Flower itself wants a node's signature on the first, and a worker's secret or token on the second.
_GUARDED_BY_FLOWER = ("/v1/fleet/", "/v1/runtime/")
_ALL_RUNS = 2**31 - 1


@dataclass(frozen=True)
class RegisteredNode:
    """A node that the SuperLink has on record. Once unregistered, its key is never accepted."""

    node_id: int
    is_online: bool
    is_unregistered: bool


@dataclass(frozen=True)
class SubmittedRun:
    """A run that the SuperLink has on record, and the folder that overrides its `out`."""

    run_id: int
    folder: Path
    is_waiting: bool
    has_ended: bool
    was_stopped: bool


@dataclass(frozen=True)
class ControlClient:
    """The requests that a SuperLink's owner makes. Get one from `connect`."""

    _api: ControlHttpClient

    def answers(self) -> bool:
        """Tell whether the SuperLink is there."""
        with suppress(httpx.HTTPError):
            self._api.ListRuns(control_pb2.ListRunsRequest(limit=1))
            return True
        return False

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

    def start_run(
        self, app: Path, overrides: dict[str, Any], simulation: Mapping[str, Any] | None = None
    ) -> int:
        """Do as `flwr run` with --run-config and --federation-config. Return the run's id."""
        from flwr.cli.build import build_fab_from_disk  # The health check need not load the CLI.

        content = build_fab_from_disk(app)
        request = control_pb2.StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content),
            override_config=user_config_to_proto(overrides),
            override_federation_config=SimulationConfig(**simulation) if simulation else None,
        )
        return self._api.StartRun(request).run_id

    def runs(self) -> list[SubmittedRun]:
        """Return the runs since the SuperLink started, oldest first."""
        runs = self._api.ListRuns(control_pb2.ListRunsRequest(limit=_ALL_RUNS)).run_dict.values()
        return [
            SubmittedRun(
                run.run_id,
                Path(run.override_config["out"].string),
                is_waiting=run.status.status == Status.PENDING,
                has_ended=run.status.status == Status.FINISHED,
                was_stopped=run.status.sub_status == SubStatus.STOPPED,
            )
            for run in sorted(runs, key=lambda run: run.pending_at)
        ]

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
def connect(
    address: str, authority: bytes | None = None, secret: str = ""
) -> Iterator[ControlClient]:
    """Connect to a SuperLink on loopback: over TLS, if given the `authority` in PEM form."""
    # httpx would otherwise send even this to the web proxy that the environment names.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if LOOPBACK not in direct.split(",") and direct != "*":
        os.environ["no_proxy"] = ",".join(filter(None, (LOOPBACK, direct)))
    with ControlHttpClient.from_server_address(
        address, authority is None, authority, interceptors=[_WithSecret(secret)]
    ) as api:
        yield ControlClient(api)


def is_routine(log_line: str) -> bool:
    """Tell whether a line only notes a request that went well. No setting turns those off."""
    return bool(_ROUTINE_LINE.search(log_line))


@dataclass(frozen=True)
class _WithSecret:
    secret: str

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers[_SECRET_HEADER] = self.secret
        return call_next(context)


@dataclass(frozen=True)
class _RequireSecret:
    """ASGI middleware. Flower's open edition takes a run from anyone who reaches its port."""

    app: ASGIApp
    secret: bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not scope["path"].startswith(_GUARDED_BY_FLOWER):
            given = dict(scope["headers"]).get(_SECRET_HEADER.encode(), b"")
            if not hmac.compare_digest(given, self.secret):
                await send({"type": "http.response.start", "status": httpx.codes.UNAUTHORIZED})
                await send({"type": "http.response.body"})
                return
        await self.app(scope, receive, send)


def _serve() -> None:
    from flwr.superlink import main
    from flwr.superlink.cli.flower_superlink import flower_superlink
    from starlette.middleware import Middleware

    from fedsight.runtime.flower_internals.repeats import SameAnswers
    from fedsight.runtime.flower_internals.workers import start_worker

    # Should Flower rename this function, the server fails to start rather than start unguarded.
    flowers_own = main._get_middleware
    guard = Middleware(_RequireSecret, secret=start_worker().secret_file.read_bytes())
    main._get_middleware = lambda: [guard, Middleware(SameAnswers), *flowers_own()]
    flower_superlink()


if __name__ == "__main__":
    _serve()
