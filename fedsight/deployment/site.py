"""A site: Flower's SuperNode, restarted whenever it ends, with its state in plain words."""

import math
import sys
import time
from contextlib import suppress
from pathlib import Path

import tomli_w

from fedsight import progress
from fedsight.deployment import kits
from fedsight.deployment.connection_check import Cause, ConnectionCheck, ConnectionProblem
from fedsight.deployment.service import SUPEREXEC, Service, running_from, say
from fedsight.errors import InputError, RunError
from fedsight.flower_internals import supernode
from fedsight.launch.environment import LOOPBACK, free_port
from fedsight.launch.watchdog import SupervisedProcess
from fedsight.site_file import FILE_NAME as SITE_FILE

_SECONDS_BETWEEN_TRIES = 3
# A running server takes a moment to learn of a new key.
_SECONDS_FOR_A_NEW_KEY = 5
_MOST_FAILED_STARTS = 5

_KEY_IN_USE = ConnectionProblem(
    Cause.KEY_IN_USE,
    "Another node is connected with this site's key, and a site has one node. Stop `fedsight "
    "join` wherever else this kit was copied. If you know of no copy, the key is stolen: ask the "
    "server's operator to revoke it.",
)


def join(kit: Path, connection: ConnectionCheck) -> None:
    """Take part until stopped, or until the server refuses this site."""
    with running_from(kit, "join") as service:
        _Supervisor(service, connection).run()


class _Supervisor:
    """Checks the connection and runs a SuperNode, over and over."""

    def __init__(self, service: Service, connection: ConnectionCheck) -> None:
        self._service, self._connection = service, connection
        self._failed_starts = 0
        self._waiting: tuple[Cause, float] | None = None
        # These two describe the SuperNode that is running.
        self._node_id: int | None = None
        self._was_refused = False

    def run(self) -> None:
        while True:
            if problem := self._connection.find_problem() or self._run_supernode():
                self._wait_or_give_up(problem)
            time.sleep(_SECONDS_BETWEEN_TRIES)
            # The fix for a problem is often a new file in the kit, which may be half written.
            with suppress(InputError):
                self._connection = ConnectionCheck(self._service.kit)

    def _wait_or_give_up(self, problem: ConnectionProblem) -> None:
        """Report a problem once, and give up when waiting cannot solve it."""
        # Nobody watches a site that has worked before, so it waits for a renewal.
        has_joined = (self._service.kit / kits.HAS_JOINED).exists()
        seconds_to_wait = {
            Cause.UNREACHABLE: math.inf,
            Cause.UNTRUSTED: math.inf if has_joined else 0,
            Cause.CLOCK: math.inf,  # A machine that has just started may not have set it yet.
            Cause.UNKNOWN_KEY: _SECONDS_FOR_A_NEW_KEY,
            Cause.KEY_IN_USE: supernode.SECONDS_UNTIL_DROPPED + 2 * _SECONDS_BETWEEN_TRIES,
        }[problem.cause]
        if self._waiting is None or self._waiting[0] != problem.cause:
            self._waiting = problem.cause, time.monotonic()
            if seconds_to_wait == math.inf:
                say(problem.message)
            elif problem.cause == Cause.KEY_IN_USE:
                say(
                    "The server has a node with this site's key already. If that is this site "
                    "before a crash, the server will drop it within a minute. Waiting."
                )
        if time.monotonic() - self._waiting[1] >= seconds_to_wait:
            raise InputError(problem.message)

    def _run_supernode(self) -> ConnectionProblem | None:
        """Run one SuperNode to its end."""
        self._node_id, self._was_refused = None, False
        try:
            with self._start_supernode() as process:
                while process.is_running:
                    self._read_log(process.new_lines(0.5))
            self._read_log(process.new_lines())
        finally:
            if self._node_id is not None:
                self._connection.deactivate(self._node_id)

        if self._node_id is not None:
            say("The connection has ended. Joining again.")
            return None
        if problem := self._connection.find_problem():
            return problem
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
            *(sys.executable, "-m", supernode.__name__),
            *("--superlink", self._connection.address),
            *("--root-certificates", kit / kits.CA_CERTIFICATE),
            *("--auth-supernode-private-key", kit / kits.SITE_KEY),
            *("--host", LOOPBACK, "--port", str(free_port()), "--node-config", node_config),
            # A node that the server has dropped must ask again, since its key may be in use.
            *("--max-wait-time", str(supernode.SECONDS_UNTIL_DROPPED)),
        ]
        return self._service.start(command, scratch, SUPEREXEC)

    def _read_log(self, lines: list[str]) -> None:
        marker = self._service.kit / kits.CONNECTED
        for line in lines:
            if (entry := progress.read_line(line)) and entry.text:
                say(entry.text)
            # The marker's folder goes with the SuperNode, perhaps before its last lines are read.
            with suppress(FileNotFoundError):
                if joined := supernode.LOG_JOINED.search(line):
                    self._node_id, self._waiting, self._failed_starts = int(joined[1]), None, 0
                    (self._service.kit / kits.HAS_JOINED).touch()
                    marker.touch()
                    say(f"Connected to {self._connection.address}. Waiting for runs.")
                elif supernode.LOG_LOST_CONTACT in line:
                    marker.unlink()
                    say("Lost contact with the server. Trying again.")
                elif (
                    supernode.LOG_REGAINED_CONTACT in line
                    and self._node_id is not None
                    and not marker.exists()
                ):
                    marker.touch()
                    say("In contact with the server again.")
                elif supernode.LOG_REFUSED in line:
                    self._was_refused = True
