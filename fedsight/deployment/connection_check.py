"""Asking the server whether it would admit a site, and saying why not.

A SuperNode that is refused ends with much the same words whatever the cause, so this asks first.
"""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from pathlib import Path

import httpx
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsight.deployment import kits
from fedsight.deployment.credentials import (
    fingerprint,
    public_line,
    read_certificate,
    read_private_key,
)
from fedsight.deployment.kits import ServerAddress
from fedsight.errors import InputError, first_line

# OpenSSL's reasons for not trusting a certificate.
_NOT_YET_VALID, _EXPIRED, _OTHER_HOST, _OTHER_IP_ADDRESS = 9, 10, 62, 64
_SECONDS_TO_ANSWER = 10


class Cause(Enum):
    """Why a site is not in."""

    UNREACHABLE = auto()
    UNTRUSTED = auto()
    CLOCK = auto()
    UNKNOWN_KEY = auto()
    KEY_IN_USE = auto()


@dataclass(frozen=True)
class Obstacle:
    """A cause, and what the site's administrator can do about it."""

    cause: Cause
    message: str


class ConnectionCheck:
    """The server, as the holder of a site's kit meets it."""

    def __init__(self, kit: Path) -> None:
        self._kit = kit
        self.address = ServerAddress.read(kit).address
        read_certificate(kit / kits.CA_CERTIFICATE)
        self._authority = kits.read_file(kit / kits.CA_CERTIFICATE).decode(errors="ignore")
        if not (kit / kits.SITE_KEY).exists():
            raise InputError(
                f"{kit} has no {kits.SITE_KEY}. Put there, under that name, the private half of "
                f"the key that you sent to the server's operator. {kits.GUIDE} says more."
            )
        self._key = read_private_key(kit / kits.SITE_KEY)

    def knock(self) -> Obstacle | None:
        """Return what would keep a SuperNode out, other than a second one with its key."""
        # The SuperLink checks the clock, then the key, and only then the heartbeat's interval. One
        # of 0 is refused at that last step, so the node is never taken to be online.
        public_key = public_key_to_bytes(self._key.public_key())
        try:
            with self._connect() as client:
                client.ActivateNode(ActivateNodeRequest(public_key=public_key))
        except httpx.HTTPStatusError as error:
            return self._explain_answer(error.response)
        except httpx.HTTPError as error:
            if distrust := _find_distrust(error):
                return self._explain_distrust(distrust)
            return self._unreachable(first_line(error))
        return None

    def sign_off(self, node_id: int) -> None:
        """Say that a SuperNode has ended, which frees its key a minute sooner than silence."""
        with suppress(httpx.HTTPError), self._connect() as client:
            client.DeactivateNode(DeactivateNodeRequest(node_id=node_id))

    def _connect(self) -> FleetHttpClient:
        return FleetHttpClient(
            f"https://{self.address}",
            interceptors=[NodeAuthHttpInterceptor(self._key, self._key.public_key())],
            verify=ssl.create_default_context(cadata=self._authority),
            timeout=_SECONDS_TO_ANSWER,
        )

    def _explain_answer(self, response: httpx.Response) -> Obstacle | None:
        error = FlowerError.from_json(response.text)
        if error and error.code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
            return None
        if error and error.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
            return Obstacle(
                Cause.UNKNOWN_KEY,
                f"The server at {self.address} does not accept this site's key: it was revoked, or "
                f"never registered. Its fingerprint is "
                f"{fingerprint(public_line(self._key.public_key()))}. Ask the server's "
                "operator to compare that with `fedsight provision`'s list, or for a new key.",
            )
        if response.status_code == httpx.codes.UNAUTHORIZED and "date" in response.headers:
            theirs = parsedate_to_datetime(response.headers["date"])
            ahead = (datetime.now(UTC) - theirs).total_seconds()
            return Obstacle(
                Cause.CLOCK,
                f"This machine's clock is {abs(ahead):.0f} seconds "
                f"{'ahead of' if ahead > 0 else 'behind'} the server's, so the server refuses its "
                "signature. Set whichever is wrong, as with `timedatectl set-ntp true`.",
            )
        return self._unreachable(f"HTTP status {response.status_code}")

    def _explain_distrust(self, error: ssl.SSLCertVerificationError) -> Obstacle:
        subject = f"The certificate of the server at {self.address}"
        clock = f"This machine's clock says {datetime.now(UTC):%Y-%m-%d %H:%M} UTC."
        if error.verify_code == _EXPIRED:
            message = (
                f"{subject} has expired. {clock} If that is right, ask the server's operator to "
                "run `fedsight provision --renew`."
            )
        elif error.verify_code == _NOT_YET_VALID:
            message = f"{subject} is not valid yet. {clock} Set it right."
        elif error.verify_code in (_OTHER_HOST, _OTHER_IP_ADDRESS):
            message = (
                f"{subject} is for another host name. Ask the server's operator for the address, "
                f"and put it in {self._kit / ServerAddress.FILE_NAME}."
            )
        else:
            message = (
                f"{subject} is not signed by {self._kit / kits.CA_CERTIFICATE}. If the kit is old "
                "or another federation's, ask the server's operator for yours. If your network "
                "inspects TLS, have it make an exception for this address."
            )
        return Obstacle(Cause.UNTRUSTED, message)

    def _unreachable(self, reason: str) -> Obstacle:
        return Obstacle(
            Cause.UNREACHABLE,
            f"Cannot reach the server at {self.address} ({reason}). Trying until it answers. If "
            "it is running, check that your firewall lets this machine connect to that port.",
        )


def _find_distrust(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error
