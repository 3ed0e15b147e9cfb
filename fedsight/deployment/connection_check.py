"""Asking the server whether it would admit a site, and saying why not.

A SuperNode that is refused ends with much the same message whatever the cause, so this asks first.
"""

import socket
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

import httpx

from fedsight.core.errors import InputError, first_line
from fedsight.deployment import kits
from fedsight.deployment.credentials import (
    fingerprint,
    public_line,
    read_certificate,
    read_private_key,
)
from fedsight.deployment.kits import ServerAddress
from fedsight.runtime.flower_internals import supernode

# OpenSSL's reasons for not trusting a certificate.
_NOT_YET_VALID, _EXPIRED, _OTHER_HOST, _OTHER_IP_ADDRESS = 9, 10, 62, 64
_PROXY_FORM = "Set HTTPS_PROXY to http://HOST:PORT, or to http://USER:PASSWORD@HOST:PORT."

_Error = TypeVar("_Error", bound=BaseException)


class Cause(Enum):
    """Why a site cannot connect."""

    NAME = auto()
    PROXY = auto()
    PORT = auto()
    HANDSHAKE = auto()
    SERVER = auto()
    UNTRUSTED = auto()
    CLOCK = auto()
    UNKNOWN_KEY = auto()
    KEY_IN_USE = auto()


@dataclass(frozen=True)
class ConnectionProblem:
    """A cause, and what the site's administrator can do about it."""

    cause: Cause
    message: str


@dataclass
class _Attempt:
    """How far a request came. httpx chooses the proxy, so only this shows whether it used one."""

    first_hop: tuple[str, int] | None = None
    events: list[str] = field(default_factory=list)

    def note(self, event: str, details: dict[str, Any]) -> None:
        self.events.append(event)
        if event == "connection.connect_tcp.started":
            self.first_hop = details["host"], details["port"]


class ConnectionCheck:
    """Checks the connection to the server, with the address and the keys in a site's kit.

    If it `hides_hosts`, its messages say HOST for the server's and the proxy's names.
    """

    def __init__(self, kit: Path, hides_hosts: bool = False) -> None:
        self._kit, self._hides_hosts = kit, hides_hosts
        self._server = ServerAddress.read(kit)
        self.address = self._server.address
        self._shown_address = f"HOST:{self._server.port}" if hides_hosts else self.address
        read_certificate(kit / kits.CA_CERTIFICATE)
        authority = kits.read_file(kit / kits.CA_CERTIFICATE).decode(errors="ignore")
        if not (kit / kits.SITE_KEY).exists():
            raise InputError(
                f"{kit} has no {kits.SITE_KEY}. Put there, under that name, the private half of "
                f"the key that you sent to the server's operator. {kits.GUIDE} says more."
            )
        self._key = read_private_key(kit / kits.SITE_KEY)
        self.fleet = supernode.FleetClient(self.address, authority, self._key)
        _require_usable_proxy()

    def find_problem(self) -> ConnectionProblem | None:
        """Return what would keep a SuperNode out, other than a second one with its key."""
        attempt = _Attempt()
        try:
            is_accepted = self.fleet.is_key_accepted(attempt.note)
        except httpx.HTTPStatusError as error:
            return self._explain_status(error.response)
        except httpx.HTTPError as error:
            return self._explain_failure(error, attempt)
        return None if is_accepted else self._unknown_key()

    def _explain_failure(self, error: httpx.HTTPError, attempt: _Attempt) -> ConnectionProblem:
        host, port = attempt.first_hop or (self._server.host, self._server.port)
        is_direct = port == self._server.port and host.lower() == self._server.host.lower()
        host = "HOST" if self._hides_hosts else host
        handshake = "connection.start_tls" if is_direct else "proxy.start_tls"
        reason = first_line(error) if str(error) else "no answer in time"
        if f"{handshake}.complete" in attempt.events:
            return self._no_answer(reason)
        if f"{handshake}.started" in attempt.events:
            if distrust := _find_cause(error, ssl.SSLCertVerificationError):
                return self._explain_tls_error(distrust)
            return self._unreachable(
                Cause.HANDSHAKE,
                f"the port is open, but the TLS handshake failed ({reason}). Check the port in "
                f"{ServerAddress.FILE_NAME}, and that your network lets TLS 1.3 through unchanged.",
            )
        if not is_direct:
            return self._explain_proxy_error(error, f"the proxy {host}:{port}", reason)
        by_proxy = "If this network reaches the internet only through a proxy, set HTTPS_PROXY."
        if _find_cause(error, socket.gaierror):
            return self._unreachable(
                Cause.NAME,
                f'the name "{host}" cannot be looked up ({reason}). Check the host in '
                f"{ServerAddress.FILE_NAME}. {by_proxy}",
            )
        return self._unreachable(
            Cause.PORT,
            f"port {port} takes no connection ({reason}). If the server is running, check that "
            f"your firewall lets this machine connect to that port. {by_proxy}",
        )

    def _explain_proxy_error(
        self, error: httpx.HTTPError, proxy: str, reason: str
    ) -> ConnectionProblem:
        if not isinstance(error, httpx.ProxyError):
            problem = f"{proxy} does not answer as a proxy ({reason}). {_PROXY_FORM}"
        elif reason.startswith(("401", "407")):
            problem = f"{proxy} wants a valid user name and password ({reason}). {_PROXY_FORM}"
        elif reason.startswith("4"):
            problem = (
                f"{proxy} refuses the connection ({reason}). Ask its administrator to allow "
                f"CONNECT to {self._shown_address}. Many proxies allow only port 443."
            )
        else:
            problem = (
                f"{proxy} cannot reach it ({reason}). Check the host and the port in "
                f"{ServerAddress.FILE_NAME}, and that the server is running."
            )
        return self._unreachable(Cause.PROXY, problem)

    def _unknown_key(self) -> ConnectionProblem:
        return ConnectionProblem(
            Cause.UNKNOWN_KEY,
            f"The server at {self._shown_address} does not accept this site's key: it was revoked, "
            f"or never registered. Its fingerprint is "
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
        return self._no_answer(f"HTTP status {response.status_code}")

    def _explain_tls_error(self, error: ssl.SSLCertVerificationError) -> ConnectionProblem:
        subject = f"The certificate of the server at {self._shown_address}"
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

    def _no_answer(self, reason: str) -> ConnectionProblem:
        return self._unreachable(
            Cause.SERVER, f"TLS works, but Flower does not answer ({reason}). Tell the operator."
        )

    def _unreachable(self, cause: Cause, problem: str) -> ConnectionProblem:
        return ConnectionProblem(
            cause, f"Cannot reach the server at {self._shown_address}: {problem}"
        )


def _require_usable_proxy() -> None:
    try:
        httpx.Client(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).close()
    except (ImportError, ValueError, httpx.InvalidURL):  # Their messages may quote a password.
        raise InputError(
            "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY or NO_PROXY has a value that cannot be used, such "
            f"as a SOCKS proxy. Unset those that you do not need. {_PROXY_FORM} In a password, "
            "write special characters as in a URL, such as %23 for #."
        ) from None


def _find_cause(error: BaseException | None, kind: type[_Error]) -> _Error | None:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error
