"""Running the app in Flower's simulation, through the same commands that a user would type."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from fedsight.config import RunConfig
from fedsight.errors import FedsightError
from fedsight.launch.pointer_app import follow, with_log, write_app
from fedsight.launch.sharing import Share
from fedsight.launch.superlink import CONNECTION, private_superlink


def simulate(
    run_config: RunConfig,
    num_nodes: int,
    share: Share,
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
        failure = _follow(command, superlink.environment, show, log)
    if failure:
        raise with_log(failure, log, failure_log)


def federation_config(num_nodes: int, share: Share, starts_ray: bool = True) -> str:
    """Return Flower's words for a share. It starts as many workers as Ray has room for."""
    room = f" init-args-num-cpus={share.at_once * share.cores}" if starts_ray else ""
    return (
        f"num-supernodes={num_nodes} client-resources-num-cpus={share.cores} "
        f"client-resources-num-gpus={share.gpus}{room}"
    )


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
