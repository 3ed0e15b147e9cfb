"""Running the app in Flower's simulation, through the same commands that a user would type."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import tomli_w

from fedsight import progress
from fedsight.config import RunConfig
from fedsight.errors import FedsightError, InputError, RunError
from fedsight.launch.sharing import Share
from fedsight.launch.superlink import CONNECTION, private_superlink

COMPONENTS = {"serverapp": "fedsight.server_app:app", "clientapp": "fedsight.client_app:app"}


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
            *("flwr", "run", str(_write_app(superlink.scratch, run_config))),
            *(CONNECTION, "--stream"),
            *("--federation-config", federation_config(num_nodes, share, not ray_address)),
        ]
        log: list[str] = []
        failure = _follow(command, superlink.environment, show, log)
    if isinstance(failure, InputError):
        raise failure
    if failure:
        with suppress(OSError):
            failure_log.parent.mkdir(parents=True, exist_ok=True)
            failure_log.write_text("".join(log), encoding="utf-8")
            failure = RunError(f"{failure}\nFlower's log: {failure_log}")
        raise failure


def federation_config(num_nodes: int, share: Share, starts_ray: bool = True) -> str:
    """Return Flower's words for a share. It starts as many workers as Ray has room for."""
    room = f" init-args-num-cpus={share.at_once * share.cores}" if starts_ray else ""
    return (
        f"num-supernodes={num_nodes} client-resources-num-cpus={share.cores} "
        f"client-resources-num-gpus={share.gpus}{room}"
    )


def _write_app(scratch: Path, run_config: RunConfig) -> Path:
    """Write a Flower app that only points at the installed package, so no checkout is needed."""
    project = {
        "project": {"name": "fedsight", "version": version("fedsight")},
        "tool": {
            "flwr": {
                "app": {"publisher": "fedsight", "components": COMPONENTS, "config": run_config}
            }
        },
    }
    folder = scratch / "app"
    folder.mkdir()
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return folder


def _follow(
    command: list[str], environment: dict[str, str], show: Callable[[str], None], log: list[str]
) -> FedsightError | None:
    """Read Flower's stream into `log` until the ServerApp has finished, and return its failure.

    `flwr run --stream` exits with 0 whatever became of the run, so the ServerApp's word decides.
    """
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
            for line in stream.stdout or ():
                log.append(line)
                entry = progress.read_line(line)
                if isinstance(entry, FedsightError):
                    return entry
                if entry is not None:
                    show(entry)
                    if progress.is_success(entry):
                        return None
        finally:
            stream.kill()
    return RunError("Flower stopped before the run had finished.")
