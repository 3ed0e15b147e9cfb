"""What the server and a site have in common, as commands that run until they are stopped."""

import fcntl
import logging
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from logging.handlers import RotatingFileHandler
from pathlib import Path
from queue import Empty, SimpleQueue

from fedsight.core.errors import InputError, RunError
from fedsight.core.terminal import printable
from fedsight.deployment import credentials, kits
from fedsight.runtime.environment import LOOPBACK, LocalPort, free_port, scratch_environment
from fedsight.runtime.watchdog import SupervisedProcess

_LOG_BYTES = 20_000_000
# The watchdogs of a command that was killed hold its lock until they have cleaned up.
_SECONDS_FOR_LOCK = 3


@dataclass(frozen=True)
class Service:
    """A kit that this command has locked, and its log. Get one from `running_from`."""

    kit: Path
    lock: int
    log: logging.Handler
    _lines: SimpleQueue[str] = field(default_factory=SimpleQueue)

    def new_scratch(self, name: str) -> Path:
        """Make an empty folder in the kit, for a watchdog to delete."""
        scratch = self.kit / name
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        return scratch

    def new_port(self) -> LocalPort:
        """Choose a loopback port for Flower, with an authority and a secret for this start only."""
        port = LocalPort(self.new_scratch(kits.FLOWER_SCRATCH))
        authority = credentials.new_authority()
        life = credentials.AUTHORITY_LIFE
        identity = credentials.new_server(authority, LOOPBACK, "localhost", life=life)
        kits.write_file(port.number_file, str(free_port()).encode())
        kits.write_file(port.authority_file, authority.certificate_pem())
        kits.write_file(port.identity_file, identity.pem())
        kits.write_file(port.secret_file, secrets.token_hex().encode())
        return port

    def start_flower(
        self, program: str, worker: str, *flags: str | Path, **variables: str
    ) -> SupervisedProcess:
        """Start the module `program` on a new port. It keeps the module `worker` running."""
        folder = self.new_port().folder
        command: list[str | Path] = [sys.executable, "-m", program, worker, folder, *flags]
        # The lines that report a node's state are logged at this level.
        return self.start(command, folder, FLWR_LOG_LEVEL="INFO", **variables)

    def start(
        self, command: Sequence[str | Path], scratch: Path, **variables: str
    ) -> SupervisedProcess:
        """Start a program that sends no telemetry, installs nothing and ends with this command."""
        environment = scratch_environment(scratch) | variables
        return SupervisedProcess(command, scratch, environment, self._note, [self.lock])

    def new_lines(self, seconds: float = 0) -> Iterator[str]:
        """Yield what the programs have printed, waiting this long if that is nothing yet."""
        with suppress(Empty):
            yield self._lines.get(timeout=seconds)
            while True:
                yield self._lines.get_nowait()

    def _note(self, line: str) -> None:
        self.log.handle(logging.makeLogRecord({"msg": line}))
        self._lines.put(line)


class _LogHandler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Lose a line on a full disk, rather than print a traceback for each."""


class _Terminated(BaseException):
    pass


@contextmanager
def running_from(kit: Path, command: str) -> Iterator[Service]:
    """Lock a kit and open its log. Within the block, SIGTERM and SIGHUP are a clean stop."""
    with ExitStack() as stack:
        with suppress(OSError):  # E-mail and zip files do not keep a kit private.
            kit.chmod(0o700)
        try:
            lock = stack.enter_context((kit / kits.LOCK).open("ab")).fileno()
            log = _LogHandler(kit / kits.LOG, maxBytes=_LOG_BYTES, backupCount=2, encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"Cannot write to {kit}: {error.strerror}. Run this as the user who owns the kit."
            ) from None
        stack.enter_context(closing(log))
        log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        deadline = time.monotonic() + _SECONDS_FOR_LOCK
        while not _try_to_lock(lock):
            if time.monotonic() > deadline:
                raise InputError(f"`fedsight {command}` is running from {kit} already. Use that.")
            time.sleep(0.1)

        # After a power cut, what is left there would tell the health check that all is well.
        shutil.rmtree(kit / kits.FLOWER_SCRATCH, ignore_errors=True)
        try:
            with raise_on_termination(_Terminated):
                yield Service(kit, lock, log)
        except _Terminated:
            with suppress(OSError):  # The terminal may be gone.
                say("Stopped.")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RunError(
                f"Cannot continue in {kit}: {error.strerror}. Fix that, and start again."
            ) from None


@contextmanager
def raise_on_termination(stop: type[BaseException]) -> Iterator[None]:
    """Raise `stop` at the first SIGTERM or SIGHUP. One that is ignored, as by nohup, stays so."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def handle(*_: object) -> None:
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)
        raise stop

    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def is_in_use(kit: Path) -> bool:
    """Tell whether a command is running from a kit."""
    with suppress(FileNotFoundError), (kit / kits.LOCK).open("rb") as file:
        return not _try_to_lock(file.fileno())
    return False


def say(text: str) -> None:
    """Print a line with the time, since these commands run for days."""
    # A site's log quotes the server, whose text must not control the terminal.
    lines = "\n".join(map(printable, text.split("\n")))
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {lines}", flush=True)


def _try_to_lock(descriptor: int) -> bool:
    # Not filelock: it unlocks on the way out, and this must last while a watchdog has the file.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
