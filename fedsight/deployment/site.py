"""A site: Flower's SuperNode, started again whenever it ends, and told of in plain words."""

import math
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import tomli_w
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE
from flwr.supercore.error import ApiErrorCode

from fedsight import progress
from fedsight.deployment import kits
from fedsight.deployment.connection_check import Cause, ConnectionCheck, Obstacle
from fedsight.deployment.service import LOOPBACK, SUPEREXEC, Service, free_port, running_from, say
from fedsight.errors import InputError, RunError
from fedsight.launch.watchdog import SupervisedProcess
from fedsight.site_file import FILE_NAME as SITE_FILE

# This file is in the kit for as long as the SuperNode is in contact with the server.
CONNECTED = f"{kits.FLOWER_SCRATCH}/connected"

# After this much silence the server gives a node up, and admits another with its key.
_SECONDS_OF_SILENCE = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL
_SECONDS_BETWEEN_TRIES = 3
# A running server takes a moment to learn of a new key.
_SECONDS_FOR_A_NEW_KEY = 5
_MOST_FAILED_STARTS = 5

_JOINED = re.compile(r"SuperNode ID: (\d+)")
_LOST, _FOUND = "Connection attempt failed", "Connection successful after"
_REFUSED = f"[code: {ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED.value}]"

_KEY_IN_USE = Obstacle(
    Cause.KEY_IN_USE,
    "Another node is connected with this site's key, and a site has one node. Stop `fedsight "
    "join` wherever else this kit was copied. If you know of no copy, the key is stolen: ask the "
    "server's operator to revoke it.",
)


def join(kit: Path, entrance: ConnectionCheck) -> None:
    """Take part until stopped, or until the server refuses this site."""
    with running_from(kit, "join") as service:
        _Supervisor(service, entrance).run()


class _Supervisor:
    def __init__(self, service: Service, entrance: ConnectionCheck) -> None:
        self._service, self._entrance = service, entrance
        self._failed_starts = 0
        self._waiting: tuple[Cause, float] | None = None
        # Of the SuperNode that is running.
        self._node_id: int | None = None
        self._was_refused = False

    def run(self) -> None:
        while True:
            if obstacle := self._entrance.knock() or self._run_supernode():
                self._bear(obstacle)
            time.sleep(_SECONDS_BETWEEN_TRIES)
            # The mend for an obstacle is often a new file in the kit, which may be half written.
            with suppress(InputError):
                self._entrance = ConnectionCheck(self._service.kit)

    def _bear(self, obstacle: Obstacle) -> None:
        """Tell of an obstacle once, and give up when waiting cannot remove it."""
        # Nobody watches a site that has worked before, so it waits for a renewal.
        has_joined = (self._service.kit / kits.HAS_JOINED).exists()
        patience = {
            Cause.UNREACHABLE: math.inf,
            Cause.UNTRUSTED: math.inf if has_joined else 0,
            Cause.CLOCK: math.inf,  # A machine that has just started may not have set it yet.
            Cause.UNKNOWN_KEY: _SECONDS_FOR_A_NEW_KEY,
            Cause.KEY_IN_USE: _SECONDS_OF_SILENCE + 2 * _SECONDS_BETWEEN_TRIES,
        }[obstacle.cause]
        if self._waiting is None or self._waiting[0] != obstacle.cause:
            self._waiting = obstacle.cause, time.monotonic()
            if patience == math.inf:
                say(obstacle.message)
            elif obstacle.cause == Cause.KEY_IN_USE:
                say(
                    "The server has a node with this site's key already. If that is this site "
                    "before a crash, the server will give it up within a minute. Waiting."
                )
        if time.monotonic() - self._waiting[1] >= patience:
            raise InputError(obstacle.message)

    def _run_supernode(self) -> Obstacle | None:
        """Run one SuperNode to its end."""
        self._node_id, self._was_refused = None, False
        try:
            with self._start_supernode() as supernode:
                while supernode.is_running:
                    self._read(supernode.new_lines(0.5))
            self._read(supernode.new_lines())
        finally:
            if self._node_id is not None:
                self._entrance.sign_off(self._node_id)

        if self._node_id is not None:
            say("The connection has ended. Joining again.")
            return None
        if obstacle := self._entrance.knock():
            return obstacle
        if self._was_refused:
            return _KEY_IN_USE
        self._failed_starts += 1
        if self._failed_starts >= _MOST_FAILED_STARTS:
            log = self._service.kit / kits.LOG
            raise RunError(f"Flower's SuperNode does not start. See {log} for why.")
        return None

    def _start_supernode(self) -> SupervisedProcess:
        kit, scratch = self._service.kit, self._service.new_scratch(kits.FLOWER_SCRATCH)
        # As a file, because Flower's key=value form cannot carry every path.
        node_config = scratch / "node-config.toml"
        node_config.write_text(tomli_w.dumps({"site-file": str(kit / SITE_FILE)}), encoding="utf-8")
        command: list[str | Path] = [
            *(sys.executable, "-m", f"{__package__}.supernode"),
            *("--superlink", self._entrance.address),
            *("--root-certificates", kit / kits.CA_CERTIFICATE),
            *("--auth-supernode-private-key", kit / kits.SITE_KEY),
            *("--host", LOOPBACK, "--port", str(free_port()), "--node-config", node_config),
            # A node that the server has given up must ask again, since its key may be in use.
            *("--max-wait-time", str(_SECONDS_OF_SILENCE)),
        ]
        return self._service.start(command, scratch, SUPEREXEC)

    def _read(self, lines: list[str]) -> None:
        marker = self._service.kit / CONNECTED
        for line in lines:
            if (entry := progress.read_line(line)) and entry.text:
                say(entry.text)
            # The marker's folder goes with the SuperNode, perhaps before its last lines are read.
            with suppress(FileNotFoundError):
                if joined := _JOINED.search(line):
                    self._node_id, self._waiting, self._failed_starts = int(joined[1]), None, 0
                    (self._service.kit / kits.HAS_JOINED).touch()
                    marker.touch()
                    say(f"Connected to {self._entrance.address}. Waiting for runs.")
                elif _LOST in line:
                    marker.unlink()
                    say("Lost contact with the server. Trying again.")
                elif _FOUND in line and self._node_id is not None and not marker.exists():
                    marker.touch()
                    say("In contact with the server again.")
                elif _REFUSED in line:
                    self._was_refused = True
