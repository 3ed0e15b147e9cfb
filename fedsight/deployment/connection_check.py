"""Asking the server whether it would admit a site, and saying why not.

A SuperNode that is refused ends with much the same message whatever the cause, so this asks first.
"""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from pathlib import Path

import httpx

from fedsight.deployment import kits
from fedsight.deployment.credentials import (
    fingerprint,
    public_line,
    read_certificate,
    read_private_key,
)
from fedsight.deployment.kits import ServerAddress
from fedsight.errors import InputError, first_line
from fedsight.flower_internals import supernode

# OpenSSL's reasons for not trusting a certificate.
_NOT_YET_VALID, _EXPIRED, _OTHER_HOST, _OTHER_IP_ADDRESS = 9, 10, 62, 64


class Cause(Enum):
    """Why a site cannot connect."""

    UNREACHABLE = auto()
    UNTRUSTED = auto()
    CLOCK = auto()
    UNKNOWN_KEY = auto()
    KEY_IN_USE = auto()


@dataclass(frozen=True)
class ConnectionProblem:
    """A cause, and what the site's administrator can do about it."""

    cause: Cause
    message: str


class ConnectionCheck:
    """Checks the connection to the server, with the address and the keys in a site's kit."""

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

    def find_problem(self) -> ConnectionProblem | None:
        """Return what would keep a SuperNode out, other than a second one with its key."""
        try:
            is_accepted = supernode.is_key_accepted(self.address, self._authority, self._key)
        except httpx.HTTPStatusError as error:
            return self._explain_status(error.response)
        except httpx.HTTPError as error:
            if tls_error := _find_tls_error(error):
                return self._explain_tls_error(tls_error)
            return self._unreachable(first_line(error))
        return None if is_accepted else self._unknown_key()

    def deactivate(self, node_id: int) -> None:
        """Say that a SuperNode has ended. Otherwise its key stays in use for a minute."""
        with suppress(httpx.HTTPError):
            supernode.deactivate(self.address, self._authority, self._key, node_id)

    def _unknown_key(self) -> ConnectionProblem:
        return ConnectionProblem(
            Cause.UNKNOWN_KEY,
            f"The server at {self.address} does not accept this site's key: it was revoked, or "
            f"never registered. Its fingerprint is "
            f"{fingerprint(public_line(self._key.public_key()))}. Ask the server's "
            "operator to compare that with `fedsight provision`'s list, or for a new key.",
        )

    def _explain_status(self, response: httpx.Response) -> ConnectionProblem:
        if response.status_code == httpx.codes.UNAUTHORIZED and "date" in response.headers:
            theirs = parsedate_to_datetime(response.headers["date"])
            ahead = (datetime.now(UTC) - theirs).total_seconds()
            return ConnectionProblem(
                Cause.CLOCK,
                f"This machine's clock is {abs(ahead):.0f} seconds "
                f"{'ahead of' if ahead > 0 else 'behind'} the server's, so the server refuses its "
                "signature. Set whichever is wrong, as with `timedatectl set-ntp true`.",
            )
        return self._unreachable(f"HTTP status {response.status_code}")

    def _explain_tls_error(self, error: ssl.SSLCertVerificationError) -> ConnectionProblem:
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
        return ConnectionProblem(Cause.UNTRUSTED, message)

    def _unreachable(self, reason: str) -> ConnectionProblem:
        return ConnectionProblem(
            Cause.UNREACHABLE,
            f"Cannot reach the server at {self.address} ({reason}). Trying until it answers. If "
            "it is running, check that your firewall lets this machine connect to that port.",
        )


def _find_tls_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error
