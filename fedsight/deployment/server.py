"""The server: a SuperLink on loopback that knows the sites' keys, behind the proxy."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx

from fedsight.core.errors import InputError, RunError
from fedsight.deployment import credentials, kits, proxy
from fedsight.deployment.control import ControlFile
from fedsight.deployment.credentials import Identity
from fedsight.deployment.kits import SERVER_KIT_VARIABLE, FederationFile, read_members
from fedsight.deployment.service import Service, WorkerWatch, running_from, say
from fedsight.runtime.flower_internals import superlink
from fedsight.runtime.flower_internals.superlink import ControlClient, is_routine
from fedsight.runtime.watchdog import SupervisedProcess

_WORKER = "fedsight.server_app.worker"
_SECONDS_TO_START = 120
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
        flower, control = _start_superlink(service)
        programs = {"Flower's SuperLink": stack.enter_context(flower)}
        registry = _KeyRegistry(kit, stack.enter_context(control.connect()))
        _wait_until(registry.update, programs, kit)

        nginx = proxy.start_proxy(service, addresses, control.port, control.authority)
        programs["nginx"] = stack.enter_context(nginx)
        _wait_until(lambda: proxy.proxy_pid(kit) is not None, programs, kit)
        kits.write_file(kit / ControlFile.FILE_NAME, control.to_bytes())
        say(f"Serving {federation.address} for {', '.join(members) or 'no site yet'}.")

        worker = WorkerWatch(kit)
        while True:
            for line in flower.new_lines():
                worker.has_crashed(line)  # A run that fails ends its worker in the same way.
            nginx.new_lines()  # The log has them.
            certificate.check()
            registry.update()
            time.sleep(_POLL_SECONDS)
            _require_running(programs, kit)


def _start_superlink(service: Service) -> tuple[SupervisedProcess, ControlFile]:
    """Start it with an authority of its own, by which the proxy and `submit` recognise it."""
    port = service.new_port()
    control = ControlFile(
        port=int(port.address.rpartition(":")[2]),
        authority=port.authority_file.read_text(),
        secret=port.secret_file.read_text(),
    )
    command = [*port.command(superlink.__name__, _WORKER), "--enable-supernode-auth"]
    return service.start(command, port.folder, **{SERVER_KIT_VARIABLE: str(service.kit)}), control


def _wait_until(
    is_ready: Callable[[], bool], programs: dict[str, SupervisedProcess], kit: Path
) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while not is_ready():
        _require_running(programs, kit)
        if time.monotonic() > deadline:
            raise RunError(f"{list(programs)[-1]} did not start. See {kit / kits.LOG}.")
        time.sleep(0.1)


def _require_running(programs: dict[str, SupervisedProcess], kit: Path) -> None:
    for name, program in programs.items():
        if not program.is_running:
            raise RunError(
                f"{name} has stopped. See {kit / kits.LOG} for why, and start the server again."
            )


class _KeyRegistry:
    """Keeps the keys that a running SuperLink accepts the same as those in the kit."""

    def __init__(self, kit: Path, client: ControlClient) -> None:
        self._kit, self._client = kit, client
        self._members = read_members(kit)
        self._online: set[str] = set()
        self._problems: set[str] = set()

    def update(self) -> bool:
        """Apply the kit's changes and report on the sites. Tell whether the SuperLink answered."""
        try:
            self._update()
        except httpx.HTTPError:
            return False
        return True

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
