"""Running the app in Flower's simulation, through the same commands that a user would type."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import tomli_w

from fedsight.config import RunConfig
from fedsight.core.errors import FedsightError, RunError
from fedsight.runtime.app_bundle import follow, with_log, write_app
from fedsight.runtime.cluster import cluster_environment
from fedsight.runtime.environment import LOOPBACK, free_port, scratch_environment
from fedsight.runtime.flower_version import require_current_flower
from fedsight.runtime.resources import Allocation
from fedsight.runtime.watchdog import under_watchdog

CONNECTION = "simulation"

_SECONDS_TO_START = 120
# Ray adds about 70 characters to reach its sockets, whose paths may have 103.
_LONGEST_SCRATCH_PARENT = 14


def simulate(
    run_config: RunConfig,
    num_nodes: int,
    share: Allocation,
    show: Callable[[str], None],
    failure_log: Path,
    ray_address: str | None = None,
) -> None:
    """Run to the end, passing each line of progress to `show`.

    If the run fails, this raises its error and saves Flower's whole log as `failure_log`.
    """
    with private_superlink(ray_address) as superlink:
        command = [
            *("flwr", "run", str(write_app(superlink.scratch, run_config)), CONNECTION, "--stream"),
            *("--federation-config", federation_config(num_nodes, share, not ray_address)),
        ]
        log: list[str] = []
        failure = _follow_command(command, superlink.environment, show, log)
    if failure:
        raise with_log(failure, log, failure_log)


def federation_config(num_nodes: int, share: Allocation, starts_ray: bool = True) -> str:
    """Return the value of --federation-config. Flower starts as many workers as Ray can fit."""
    room = f" init-args-num-cpus={share.at_once * share.cores}" if starts_ray else ""
    return (
        f"num-supernodes={num_nodes} client-resources-num-cpus={share.cores} "
        f"client-resources-num-gpus={share.gpus}{room}"
    )


def _follow_command(
    command: list[str], environment: dict[str, str], show: Callable[[str], None], log: list[str]
) -> FedsightError | None:
    """Run `flwr run --stream`, whose status says nothing, and return the run's failure."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as stream:
        try:
            return follow(stream.stdout or (), show, log)
        finally:
            stream.kill()


@dataclass(frozen=True)
class SuperLink:
    """A running SuperLink, which `flwr` reaches as `CONNECTION` in this environment."""

    scratch: Path
    environment: dict[str, str]


@contextmanager
def private_superlink(ray_address: str | None = None) -> Iterator[SuperLink]:
    """Start a SuperLink with a port, a Flower home and, unless given one, a Ray of its own."""
    require_current_flower("This command")
    scratch, port = _make_scratch_folder(), free_port()
    environment = _prepare_environment(scratch, port)
    if ray_address:
        environment = cluster_environment(ray_address, environment)
    command = f"flower-superlink --insecure --simulation --host {LOOPBACK} --port {port}"
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        watchdog = subprocess.Popen(
            under_watchdog(command.split(), scratch),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            env=environment,
            start_new_session=True,
        )
        try:
            _wait_until_listening(watchdog, port, output)
            yield SuperLink(scratch, environment)
        finally:
            watchdog.communicate()  # Closing the pipe makes it clean up and end.


def _make_scratch_folder() -> Path:
    is_short = len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT
    return Path(tempfile.mkdtemp(prefix="fedsight-", dir=None if is_short else "/tmp"))


def _prepare_environment(scratch: Path, port: int) -> dict[str, str]:
    environment = scratch_environment(scratch)
    flower_home = Path(environment["FLWR_HOME"])
    flower_home.mkdir()
    connections = {CONNECTION: {"address": f"{LOOPBACK}:{port}", "insecure": True}}
    (flower_home / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
    return environment | {
        "RAY_TMPDIR": str(scratch),
        # `fedsight run` has fetched the models already, so no site needs the network.
        "HF_HUB_OFFLINE": "1",
    }


def _wait_until_listening(watchdog: subprocess.Popen[bytes], port: int, output: IO[str]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while watchdog.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.05)
    output.seek(0)
    last_line = output.read().strip().rpartition("\n")[2]
    raise RunError(f"Flower's SuperLink did not start ({last_line}). Reinstall flwr[simulation].")
