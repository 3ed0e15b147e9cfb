"""A site: Flower's SuperNode, restarted whenever it ends, with its state in plain words."""

import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedsight.core import progress
from fedsight.core.errors import InputError, RunError
from fedsight.deployment import kits
from fedsight.deployment.connection_check import Cause, ConnectionCheck, ConnectionProblem
from fedsight.deployment.service import Service, running_from, say
from fedsight.runtime.flower_internals import supernode
from fedsight.runtime.flower_internals.workers import WorkerWatch
from fedsight.runtime.watchdog import SupervisedProcess

_WORKER = "fedsight.client_app.partner.worker"
_LOG_RUN = re.compile(rf"{kits.LOG_RUN} (\d+) (.*)")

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


@dataclass
class _Run:
    """The run that a site takes part in."""

    id: int
    name: str
    has_model: bool = False


class _Supervisor:
    """Checks the connection and runs a SuperNode, over and over."""

    def __init__(self, service: Service, connection: ConnectionCheck) -> None:
        self._service, self._connection = service, connection
        self._failed_starts = 0
        self._waiting: tuple[Cause, float] | None = None
        self._worker = WorkerWatch(service.kit / kits.LOG)
        self._run: _Run | None = None
        # These three describe the SuperNode that is running.
        self._node_id: int | None = None
        self._was_refused = self._has_given_up = False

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
            Cause.UNTRUSTED: math.inf if has_joined else 0,
            Cause.UNKNOWN_KEY: _SECONDS_FOR_A_NEW_KEY,
            Cause.KEY_IN_USE: supernode.SECONDS_UNTIL_DROPPED + 2 * _SECONDS_BETWEEN_TRIES,
        }.get(problem.cause, math.inf)  # Such as a network or a clock that is not yet up.
        if self._waiting is None or self._waiting[0] != problem.cause:
            self._waiting = problem.cause, time.monotonic()
            if seconds_to_wait == math.inf:
                say(f"{problem.message} Trying until it answers.")
            elif problem.cause == Cause.KEY_IN_USE:
                say(
                    "The server has a node with this site's key already. If that is this site "
                    "before a crash, the server will drop it within a minute. Waiting."
                )
        if time.monotonic() - self._waiting[1] >= seconds_to_wait:
            raise InputError(problem.message)

    def _run_supernode(self) -> ConnectionProblem | None:
        """Run one SuperNode until it ends or drops a message. Leaving is what tells the server."""
        self._node_id, self._was_refused, self._has_given_up = None, False, False
        fleet, next_look = self._connection.fleet, 0.0
        try:
            with self._start_supernode() as process:
                while process.is_running and not self._has_given_up:
                    self._read_log(seconds=0.5)
                    if self._run and self._node_id and time.monotonic() >= next_look:
                        if fleet.has_ended(self._node_id, run_id := self._run.id):
                            self._read_log()
                            self._end_run(run_id)
                        next_look = time.monotonic() + _SECONDS_BETWEEN_TRIES
            self._read_log()
        finally:
            if self._node_id is not None:
                fleet.deactivate(self._node_id)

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
        kit = self._service.kit
        return self._service.start_flower(
            *(supernode.__name__, _WORKER),
            *("--superlink", self._connection.address),
            *("--root-certificates", kit / kits.CA_CERTIFICATE),
            *("--auth-supernode-private-key", kit / kits.SITE_KEY),
            # A node that the server has dropped must ask again, since its key may be in use.
            *("--max-wait-time", str(supernode.SECONDS_UNTIL_DROPPED)),
        )

    def _end_run(self, run_id: int) -> None:
        if self._run is None or self._run.id != run_id:
            return
        with suppress(FileNotFoundError):  # The SuperNode has ended too.
            kits.end_marker(self._service.kit, run_id).touch()
        if not self._run.has_model:
            say(
                f"Run {self._run.name} has ended without a model for this site: it failed, or was "
                "stopped. The operator may resume it."
            )
        self._run = None

    def _read_log(self, seconds: float = 0) -> None:
        # The worker's lines come first, since they may quote a name that reads like Flower's lines.
        for line in self._service.new_lines(seconds):
            if answering := _LOG_RUN.fullmatch(line):
                self._follow_run(_Run(int(answering[1]), answering[2]))
            elif entry := progress.read_line(line):
                if entry.text:
                    say(entry.text)
                if self._run and entry.outcome is progress.Outcome.FINISHED:
                    self._run.has_model = True
            elif self._worker.has_crashed(line):
                say("The worker has crashed, as happens when memory runs out. Starting another.")
            else:
                # The marker's folder goes with the SuperNode, perhaps before its last lines come.
                with suppress(FileNotFoundError):
                    self._follow_node(line, self._service.kit / kits.CONNECTED)

    def _follow_run(self, run: _Run) -> None:
        if self._run and self._run.id != run.id:
            self._end_run(self._run.id)
        if not self._run and not kits.end_marker(self._service.kit, run.id).exists():
            self._run = run

    def _follow_node(self, line: str, marker: Path) -> None:
        if joined := supernode.LOG_JOINED.search(line):
            self._node_id, self._waiting, self._failed_starts = int(joined[1]), None, 0
            (self._service.kit / kits.HAS_JOINED).touch()
            marker.touch()
            say(f"Connected to {self._connection.address}. Waiting for runs.")
        elif supernode.LOG_LOST_CONTACT in line:
            marker.unlink()
            say("Lost contact with the server. Trying again.")
        elif supernode.LOG_REGAINED_CONTACT in line and self._node_id and not marker.exists():
            marker.touch()
            say("In contact with the server again.")
        elif supernode.LOG_REFUSED in line:
            self._was_refused = True
        elif supernode.LOG_GAVE_UP.search(line):
            self._has_given_up = True
