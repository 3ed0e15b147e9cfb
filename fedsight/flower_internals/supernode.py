"""Running a SuperNode and learning its state, for which Flower has no public interface.

    python -m fedsight.flower_internals.supernode ARGUMENT...

is `flower-supernode`, in a process that ends when the node does. When Flower's own command gives up
on the server, a thread keeps its process alive for ever, so nothing would know to restart it.
"""

import os
import re
import ssl
import traceback

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

# After this long without a heartbeat, the SuperLink drops a node and admits another with its key.
SECONDS_UNTIL_DROPPED = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL

# A SuperNode reports its state only in its log, at the level INFO.
LOG_JOINED = re.compile(r"SuperNode ID: (\d+)")
LOG_LOST_CONTACT = "Connection attempt failed"
LOG_REGAINED_CONTACT = "Connection successful after"
LOG_REFUSED = f"[code: {ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED.value}]"

_SECONDS_TO_ANSWER = 10


def is_key_accepted(address: str, authority: str, key: EllipticCurvePrivateKey) -> bool:
    """Ask a SuperLink whether it knows a key, or raise the `httpx.HTTPError` that prevents it.

    The Fleet API has no such request. On activating a node, the SuperLink checks the clock, then
    the key, and only then the heartbeat interval. It refuses an interval of 0 at that last step,
    so the node never counts as online.
    """
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()))
    try:
        with _connect(address, authority, key) as client:
            client.ActivateNode(request)
    except httpx.HTTPStatusError as error:
        refusal = FlowerError.from_json(error.response.text)
        if refusal and refusal.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
            return False
        if not refusal or refusal.code != ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
            raise
    return True


def deactivate(address: str, authority: str, key: EllipticCurvePrivateKey, node_id: int) -> None:
    """Tell a SuperLink that a node has ended, which a SuperNode that was killed cannot do."""
    with _connect(address, authority, key) as client:
        client.DeactivateNode(DeactivateNodeRequest(node_id=node_id))


def _connect(address: str, authority: str, key: EllipticCurvePrivateKey) -> FleetHttpClient:
    return FleetHttpClient(
        f"https://{address}",
        interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
        verify=ssl.create_default_context(cadata=authority),
        timeout=_SECONDS_TO_ANSWER,
    )


if __name__ == "__main__":
    from flwr.supernode.cli import flower_supernode

    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
