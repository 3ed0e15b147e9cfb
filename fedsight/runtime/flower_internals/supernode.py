"""Running a SuperNode and learning its state, for which Flower has no public interface.

    python -m fedsight.runtime.flower_internals.supernode WORKER FOLDER FLAG...

is `flower-supernode` with our own worker, in a process that ends when the node does. When Flower's
command gives up on the server, a thread keeps it alive for ever, so nothing would restart it.
"""

import math
import os
import re
import ssl
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsight.runtime.flower_internals.workers import pause_after, retry_pulls_sooner, start_worker

# After this long without a heartbeat, the SuperLink drops a node and admits another with its key.
SECONDS_UNTIL_DROPPED = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL

# A SuperNode reports its state only in its log, at the level INFO.
LOG_JOINED = re.compile(r"SuperNode ID: (\d+)")
LOG_LOST_CONTACT = "Connection attempt failed"
LOG_REGAINED_CONTACT = "Connection successful after"
# It drops a message and goes on, so the server would wait until its time limit.
LOG_GAVE_UP = re.compile(r"Failed to (receive|send) message \w+: ")
LOG_REFUSED = f"[code: {ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED.value}]"

_SECONDS_TO_ANSWER = 10
# The second is for a run that the SuperLink has forgotten in a restart.
_NO_SUCH_RUN = (ApiErrorCode.FLEET_RUN_STATUS_NOT_ALLOWED, ApiErrorCode.FLEET_GET_RUN_FAILED)


# Gets httpcore's name for each step of a request, and its details.
Trace = Callable[[str, dict[str, Any]], None]


@dataclass(frozen=True)
class FleetClient:
    """A site's own requests to a SuperLink."""

    address: str
    authority: str
    key: EllipticCurvePrivateKey

    def is_key_accepted(self, trace: Trace) -> bool:
        """Ask whether the SuperLink knows the key. If it does not say, raise `httpx.HTTPError`.

        The Fleet API has no such request. On activating a node, the SuperLink checks the clock,
        then the key, and only then the heartbeat interval. It refuses an interval of 0 at that last
        step, so the node never counts as online.
        """
        request = ActivateNodeRequest(public_key=public_key_to_bytes(self.key.public_key()))
        try:
            with self._connect(_Tracer(trace)) as client:
                client.ActivateNode(request)
        except httpx.HTTPStatusError as error:
            if _code_of(error) == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                return False
            if _code_of(error) != ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
                raise
        return True

    def has_ended(self, node_id: int, run_id: int) -> bool:
        """Tell whether the server says that a run is over, which a SuperNode never asks."""
        try:
            with self._connect() as client:
                client.GetRun(GetRunRequest(node=Node(node_id=node_id), run_id=run_id))
        except httpx.HTTPError as error:
            return isinstance(error, httpx.HTTPStatusError) and _code_of(error) in _NO_SUCH_RUN
        return False

    def deactivate(self, node_id: int) -> None:
        """Try to say that a node has ended. Otherwise its key stays in use for a minute."""
        with suppress(httpx.HTTPError), self._connect() as client:
            client.DeactivateNode(DeactivateNodeRequest(node_id=node_id))

    def _connect(self, *tracers: "_Tracer") -> FleetHttpClient:
        return FleetHttpClient(
            f"https://{self.address}",
            interceptors=[*tracers, NodeAuthHttpInterceptor(self.key, self.key.public_key())],
            verify=ssl.create_default_context(cadata=self.authority),
            timeout=_SECONDS_TO_ANSWER,
        )


@dataclass(frozen=True)
class _Tracer:
    trace: Trace

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.extensions["trace"] = self.trace
        return call_next(context)


def _code_of(error: httpx.HTTPStatusError) -> int | None:
    refusal = FlowerError.from_json(error.response.text)
    return refusal.code if refusal else None


class _Pauses:
    """Stands in for `time` in the SuperNode's loop, whose fixed pauses outlast a quick round.

    It sleeps for 3 s when it has no message, and for less while it waits for the worker.
    """

    def __init__(self) -> None:
        self._last_busy = -math.inf

    def sleep(self, seconds: float) -> None:
        if seconds < 1:
            self._last_busy = time.monotonic()
        time.sleep(pause_after(time.monotonic() - self._last_busy, seconds))

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


if __name__ == "__main__":
    from flwr.supernode import fleet_http_connection, start_client_internal
    from flwr.supernode.cli import flower_supernode

    from fedsight.runtime.flower_internals.repeats import KeyedRequests

    try:
        vars(start_client_internal)["time"] = _Pauses()
        vars(fleet_http_connection)["NodeAuthHttpInterceptor"] = KeyedRequests
        retry_pulls_sooner()
        start_worker()
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
