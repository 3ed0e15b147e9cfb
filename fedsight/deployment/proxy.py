"""nginx, which shows the network the routes that a site needs and no others.

The SuperLink's own port also serves the operator and the server's worker, so it stays on loopback.
"""

import errno
import ipaddress
import os
import shutil
import signal
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Self

from fedsight.core.errors import InputError
from fedsight.deployment import kits
from fedsight.deployment.service import Service
from fedsight.runtime.environment import LocalPort
from fedsight.runtime.watchdog import SupervisedProcess

# All of Flower's Fleet API but register-node and unregister-node.
OPEN_ROUTES = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)

_PID_FILE = "nginx.pid"
# Each route is matched whole and forwarded under a fixed path, so no spelling reaches another.
_ROUTE = Template("location = /v1/fleet/$route { proxy_pass https://superlink/v1/fleet/$route; }")
_CONFIGURATION = Template("""\
daemon off;
pid $pid_file;
error_log stderr warn;
events { worker_connections 1024; }

http {
    access_log off;
    server_tokens off;
    # The defaults are folders that only root can write to.
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;

    upstream superlink {
        server $superlink;
        keepalive 16;
        keepalive_timeout 4s;  # The SuperLink closes an idle connection after 5.
    }

    server {
        $listen
        ssl_certificate ../$identity;
        ssl_certificate_key ../$identity;
        ssl_protocols TLSv1.3;

        # Flower sends arrays in pieces of 5 MiB. Nothing that passes is written to disk.
        client_max_body_size 8m;
        proxy_request_buffering off;
        proxy_max_temp_file_size 0;
        proxy_http_version 1.1;
        proxy_set_header Connection "";

        # Only this start's SuperLink, which authenticates nodes, has a certificate from this
        # authority. Whatever else might take its port gets no request.
        proxy_ssl_verify on;
        proxy_ssl_trusted_certificate ../$superlink_ca;
        proxy_ssl_name localhost;

        $routes
        location / { return 403; }
    }
}
""")


@dataclass(frozen=True)
class ListenAddress:
    """Where the proxy listens: a port, on one IP address or on all."""

    port: int
    address: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read PORT or ADDRESS:PORT."""
        address, colon, port = text.rpartition(":")
        with suppress(ValueError):
            if 0 < int(port) < 2**16:
                host = str(ipaddress.ip_address(address.strip("[]"))) if colon else None
                return cls(int(port), host)
        raise InputError(f'--listen cannot be "{text}". Write it as 8443 or as 10.0.0.5:8443.')

    def free_addresses(self) -> list[str]:
        """Return the addresses as nginx writes them, or say why it could not listen there."""
        addresses = []
        for address in [self.address] if self.address else ["0.0.0.0", "::"]:
            is_v6 = ":" in address
            try:
                with socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind((address, self.port))
            except OSError as error:
                if is_v6 and not self.address and error.errno != errno.EADDRINUSE:
                    continue  # This machine has no IPv6.
                raise InputError(
                    f"Cannot listen on port {self.port}: {error.strerror}. Choose another with "
                    "`fedsight provision --port`, or forward it to one that you give as --listen."
                ) from None
            addresses.append(f"[{address}]:{self.port}" if is_v6 else f"{address}:{self.port}")
        return addresses


def find_nginx() -> str:
    """Return the program, which Debian keeps off an ordinary user's PATH."""
    if nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin:/usr/local/sbin"):
        return str(Path(nginx).absolute())
    raise InputError(
        "The server needs nginx, which keeps sites from submitting runs. Install it with "
        "`apt install nginx`, or without root with `conda install -c conda-forge nginx`."
    )


def start_proxy(service: Service, addresses: list[str], superlink: LocalPort) -> SupervisedProcess:
    """Start nginx in front of the SuperLink."""
    scratch = service.new_scratch(kits.PROXY_SCRATCH)
    configuration = _CONFIGURATION.substitute(
        pid_file=_PID_FILE,
        listen=" ".join(f"listen {address} ssl;" for address in addresses),
        identity=kits.SERVER_IDENTITY,
        superlink=superlink.address,
        superlink_ca=superlink.authority_file.relative_to(service.kit),
        routes="\n        ".join(_ROUTE.substitute(route=route) for route in OPEN_ROUTES),
    )
    (scratch / "nginx.conf").write_text(configuration)
    return service.start([find_nginx(), "-p", scratch, "-c", scratch / "nginx.conf"], scratch)


def proxy_pid(kit: Path) -> int | None:
    """Return nginx's process id, which it writes once it listens."""
    with suppress(FileNotFoundError, ValueError):
        return int((kit / kits.PROXY_SCRATCH / _PID_FILE).read_text())
    return None


def reload_proxy(kit: Path) -> None:
    """Have nginx read the certificate again, without dropping a request."""
    if pid := proxy_pid(kit):
        os.kill(pid, signal.SIGHUP)
