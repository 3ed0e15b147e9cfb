"""Running the app in Flower's simulation, on a SuperLink and a Ray that end with the command."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from fedsight.config import RunConfig
from fedsight.core.errors import RunError
from fedsight.runtime.app_bundle import FLOWER_STOPPED, app_folder, follow, with_log
from fedsight.runtime.cluster import cluster_environment
from fedsight.runtime.environment import LOOPBACK, free_port, scratch_environment
from fedsight.runtime.flower_version import require_current_flower
from fedsight.runtime.resources import Allocation
from fedsight.runtime.watchdog import SupervisedProcess

if TYPE_CHECKING:
    from fedsight.runtime.flower_internals.superlink import ControlClient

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
    federation = federation_config(num_nodes, share, starts_ray=not ray_address)
    log: list[str] = []
    with private_superlink(ray_address) as client, app_folder(run_config) as app:
        try:
            failure = follow(client.stream_log(client.start_run(app, {}, federation)), show, log)
        except httpx.HTTPError as error:
            log.append(repr(error))
            failure = RunError(FLOWER_STOPPED)
    if failure:
        raise with_log(failure, log, failure_log)


def federation_config(
    num_nodes: int, share: Allocation, starts_ray: bool = True
) -> dict[str, float]:
    """Return the size of Flower's simulation. It starts as many workers as Ray can fit."""
    return {
        "num_supernodes": num_nodes,
        "client_resources_num_cpus": share.cores,
        "client_resources_num_gpus": share.gpus,
    } | ({"init_args_num_cpus": share.at_once * share.cores} if starts_ray else {})


@contextmanager
def private_superlink(ray_address: str | None = None) -> Iterator["ControlClient"]:
    """Start a SuperLink with a port, a Flower home and, unless given one, a Ray of its own."""
    require_current_flower("This command")
    from fedsight.runtime.flower_internals.superlink import connect

    is_short = len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT
    scratch = Path(tempfile.mkdtemp(prefix="fedsight-", dir=None if is_short else "/tmp"))
    # `fedsight run` has fetched the models already, so no site needs the network.
    environment = scratch_environment(scratch) | {"RAY_TMPDIR": str(scratch), "HF_HUB_OFFLINE": "1"}
    if ray_address:
        environment = cluster_environment(ray_address, environment)
    port = free_port()
    command = f"flower-superlink --insecure --simulation --host {LOOPBACK} --port {port}".split()
    with (
        SupervisedProcess(command, scratch, environment) as superlink,
        connect(f"{LOOPBACK}:{port}") as client,
    ):
        if superlink.starts(client.answers):
            yield client
            return
    raise RunError(
        f"Flower's SuperLink did not start ({superlink.last_line}). Reinstall flwr[simulation]."
    )
