"""The server: a SuperLink on loopback that knows the sites' keys, behind the proxy."""

import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx

from fedsight.core.errors import InputError, RunError
from fedsight.deployment import credentials, kits, proxy
from fedsight.deployment.control import connect
from fedsight.deployment.credentials import Identity
from fedsight.deployment.kits import SERVER_KIT_VARIABLE, FederationFile, read_members
from fedsight.deployment.service import running_from, say
from fedsight.runtime.environment import LocalPort
from fedsight.runtime.flower_internals import superlink
from fedsight.runtime.flower_internals.superlink import ControlClient, is_routine
from fedsight.runtime.flower_internals.workers import WorkerWatch

_WORKER = "fedsight.server_app.worker"
_POLL_SECONDS = 1
_EXPIRY_WARNING_PERIOD = timedelta(days=30)


def serve(kit: Path, listen: proxy.ListenAddress | None) -> None:
    """Serve until stopped. The port opens last, so a site never finds its key missing."""
    federation = FederationFile.read(kit)
    members = read_members(kit)
    certificate = _Certificate(kit)
    proxy.find_nginx()
    with running_from(kit, "serve") as service, ExitStack() as stack:
        service.log.addFilter(lambda record: not is_routine(record.getMessage()))
        addresses = (listen or proxy.ListenAddress(federation.port)).free_addresses()
        program = superlink.__name__, _WORKER, "--enable-supernode-auth"
        flower = service.start_flower(*program, **{SERVER_KIT_VARIABLE: str(kit)})
        stack.enter_context(flower)
        registry = _KeyRegistry(kit, stack.enter_context(connect(kit)))
        _require(flower.starts(registry.update), "Flower's SuperLink did not start", kit)

        port = LocalPort(kit / kits.FLOWER_SCRATCH)
        nginx = stack.enter_context(proxy.start_proxy(service, addresses, port))
        _require(nginx.starts(lambda: bool(proxy.proxy_pid(kit))), "nginx did not start", kit)
        say(f"Serving {federation.address} for {', '.join(members) or 'no site yet'}.")

        worker = WorkerWatch(kit / kits.LOG)
        while True:
            for line in service.new_lines():
                worker.has_crashed(line)  # A run that fails ends its worker in the same way.
            certificate.check()
            registry.update()
            time.sleep(_POLL_SECONDS)
            _require(flower.is_running, "Flower's SuperLink has stopped", kit)
            _require(nginx.is_running, "nginx has stopped", kit)


def _require(condition: bool, failure: str, kit: Path) -> None:
    if not condition:
        raise RunError(f"{failure}. See {kit / kits.LOG} for why, and start the server again.")


class _KeyRegistry:
    """Keeps the keys that a running SuperLink accepts the same as those in the kit."""

    def __init__(self, kit: Path, client: ControlClient) -> None:
        self._kit, self._client = kit, client
        self._members = read_members(kit)
        self._online: set[str] = set()
        self._problems: set[str] = set()

    def update(self) -> bool:
        """Apply the kit's changes and report on the sites. Tell whether the SuperLink answered."""
        with suppress(httpx.HTTPError):
            self._update()
            return True
        return False

    def _update(self) -> None:
        before, problems = self._members, set()
        try:
            self._members = read_members(self._kit)
        except InputError as error:
            problems.add(f"{error} Until then the sites stay as they were.")
        for name in sorted(before.keys() | self._members.keys()):
            if name not in self._members:
                say(f"{name} is revoked.")
            elif before.get(name) != self._members[name]:
                say(f"{name} may join with its new key.")

        nodes = self._client.nodes()
        name_of = {key: name for name, key in self._members.items()}
        for key, node in nodes.items():
            if key not in name_of and not node.is_unregistered:
                self._client.unregister(node.node_id)
        online = set()
        for key, name in name_of.items():
            if key not in nodes:
                self._client.register(key)
            elif nodes[key].is_online:
                online.add(name)
            elif nodes[key].is_unregistered:
                problems.add(f"{name} has a key that was revoked. Give it a new one.")

        for name in sorted(online ^ self._online):
            change = "has joined" if name in online else "has gone"
            say(f"{name} {change}: {len(online)} of {len(self._members)} sites are connected.")
        for problem in sorted(problems - self._problems):
            say(problem)
        self._online, self._problems = online, problems


class _Certificate:
    """The server's certificate, which may be renewed, or expire, while the server runs."""

    def __init__(self, kit: Path) -> None:
        self._kit, self._file = kit, kit / kits.SERVER_IDENTITY
        self._current = Identity.read(self._file, self._file).certificate
        self._next_warning = datetime.now(UTC)
        if self._current.not_valid_after_utc < datetime.now(UTC):
            raise InputError(self._expiry_warning())

    def check(self) -> None:
        """Have the proxy load a renewed certificate, and warn daily when expiry is near."""
        with suppress(InputError):  # The proxy keeps the one that it has.
            if (latest := Identity.read(self._file, self._file).certificate) != self._current:
                self._current = latest
                proxy.reload_proxy(self._kit)
                say(f"The new certificate is valid until {latest.not_valid_after_utc:%Y-%m-%d}.")
        now = datetime.now(UTC)
        if now >= max(
            self._next_warning, self._current.not_valid_after_utc - _EXPIRY_WARNING_PERIOD
        ):
            say(self._expiry_warning())
            self._next_warning = now + timedelta(days=1)

    def _expiry_warning(self) -> str:
        expiry = self._current.not_valid_after_utc
        verb = "expired" if expiry < datetime.now(UTC) else "expires"
        return (
            f"The server's certificate {verb} on {expiry:%Y-%m-%d}. Renew it with: "
            f"{credentials.renewal_command(self._kit)}"
        )
