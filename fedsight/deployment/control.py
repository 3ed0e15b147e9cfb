"""Finding the server that runs from a kit on this machine, and submitting a run to it."""

import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self

import httpx

from fedsight.artifacts import layout
from fedsight.config import RunConfig
from fedsight.deployment import kits
from fedsight.deployment.kits import KitFile
from fedsight.deployment.service import raise_on_termination
from fedsight.errors import FedsightError, RunError, first_line
from fedsight.flower_internals import superlink
from fedsight.launch.app_bundle import follow, with_log, write_app
from fedsight.launch.environment import LOOPBACK


class ControlFile(KitFile):
    """How to reach the SuperLink that runs from a kit. The file goes when the SuperLink does."""

    FILE_NAME = f"{kits.FLOWER_SCRATCH}/control.toml"
    KIT = "the kit of a running server"

    port: int
    authority: str

    @classmethod
    def find(cls, kit: Path) -> Self | None:
        """Return a kit's file, if its server is running and answers."""
        if not os.path.exists(kit / cls.FILE_NAME):  # noqa: PTH110 (never raises)
            return None
        control = cls.read(kit)
        try:
            with control.connect() as client:
                client.nodes()
        except httpx.HTTPError:
            return None
        return control

    def connect(self) -> AbstractContextManager[superlink.ControlClient]:
        """Return a client that talks to this SuperLink, and to nothing else on its port."""
        # httpx would otherwise send even this to the web proxy that the environment names.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if LOOPBACK not in direct.split(",") and direct != "*":
            os.environ["no_proxy"] = ",".join(filter(None, (LOOPBACK, direct)))
        return superlink.connect(f"{LOOPBACK}:{self.port}", self.authority)


def submit(kit: Path, run_config: RunConfig, folder: Path, show: Callable[[str], None]) -> None:
    """Run to the end, passing each line of progress to `show`. If this is ended, so is the run."""
    start_server = f"fedsight serve {shlex.quote(str(kit))}"
    resume = f"the same command and --resume --out {shlex.quote(str(folder))}"
    if (control := ControlFile.find(kit)) is None:
        raise RunError(f"No server is running from {kit}. Start it with: {start_server}")

    log: list[str] = []
    failure: FedsightError | None
    try:
        with raise_on_termination(KeyboardInterrupt), control.connect() as client:
            with tempfile.TemporaryDirectory() as scratch:
                app = write_app(Path(scratch), run_config | {"out": str(folder)})
                run_id = client.start_run(app)
            try:
                show("The server has started the run.")
                failure = follow(client.stream_log(run_id), show, log)
            except (KeyboardInterrupt, OSError):  # The latter is a pipe or a terminal that is gone.
                with suppress(httpx.HTTPError):
                    client.stop_run(run_id)
                with suppress(OSError):
                    show(f"The run is stopped. Continue it with {resume}")
                raise
    except httpx.TransportError:
        failure = RunError(
            f"The server stopped during the run. Start it with `{start_server}`, and continue with "
            f"{resume}"
        )
    except httpx.HTTPStatusError as error:
        failure = RunError(f"Flower refused the run: {first_line(error)}. Restart the server.")
    if failure:
        raise with_log(failure, log, folder / layout.DRAFT / layout.FLOWER_LOG)
