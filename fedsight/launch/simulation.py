"""Running the app in Flower's simulation, through the same commands that a user would type."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from fedsight.config import RunConfig
from fedsight.errors import FedsightError
from fedsight.launch.pointer_app import follow, with_log, write_app
from fedsight.launch.superlink import CONNECTION, private_superlink


def simulate(
    run_config: RunConfig,
    num_nodes: int,
    num_gpus: int,
    show: Callable[[str], None],
    failure_log: Path,
) -> None:
    """Run to the end, passing each line of progress to `show`.

    If the run fails, this raises its error and saves Flower's whole log as `failure_log`.
    """
    with private_superlink() as superlink:
        command = [
            *(
                "flwr",
                "run",
                str(write_app(superlink.scratch, run_config)),
                CONNECTION,
                "--stream",
            ),
            *("--federation-config", federation_config(num_nodes, _usable_cores(), num_gpus)),
        ]
        log: list[str] = []
        failure = _follow(command, superlink.environment, show, log)
    if failure:
        raise with_log(failure, log, failure_log)


def federation_config(num_nodes: int, cores: int, gpus: int) -> str:
    """Share the machine: a GPU for each working site, or else at least two cores."""
    at_once = min(num_nodes, gpus or cores // 2, cores) or 1
    cores_each = cores // at_once
    return (
        f"num-supernodes={num_nodes} init-args-num-cpus={at_once * cores_each} "
        f"client-resources-num-cpus={cores_each} client-resources-num-gpus={float(gpus > 0)}"
    )


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _follow(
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
