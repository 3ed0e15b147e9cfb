"""Sending a run to the server on this machine, and following it to its end."""

import hashlib
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import httpx
from flwr.cli.build import build_fab_from_disk
from flwr.proto.control_pb2 import StartRunRequest, StopRunRequest, StreamLogsRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control.control_http_client import ControlHttpClient

from fedsight.artifacts import layout
from fedsight.config import RunConfig
from fedsight.deployment.control import Control
from fedsight.deployment.service import raising_when_ended
from fedsight.errors import FedsightError, RunError, first_line
from fedsight.launch.app_bundle import follow, with_log, write_app


def submit(kit: Path, run_config: RunConfig, folder: Path, show: Callable[[str], None]) -> None:
    """Run to the end, passing each line of progress to `show`. If this is ended, so is the run."""
    start_server = f"fedsight serve {shlex.quote(str(kit))}"
    resume = f"the same command and --resume --out {shlex.quote(str(folder))}"
    if (control := Control.find(kit)) is None:
        raise RunError(f"No server is running from {kit}. Start it with: {start_server}")

    log: list[str] = []
    failure: FedsightError | None
    try:
        with raising_when_ended(KeyboardInterrupt), control.connect() as client:
            run_id = _start(client, run_config | {"out": str(folder)})
            try:
                show("The server has the run.")
                failure = follow(_stream(client, run_id), show, log)
            except (KeyboardInterrupt, OSError):  # The latter is a pipe or a terminal that is gone.
                with suppress(httpx.HTTPError):
                    client.StopRun(StopRunRequest(run_id=run_id))
                with suppress(OSError):
                    show(f"The run is stopped. Go on with {resume}")
                raise
    except httpx.TransportError:
        failure = RunError(
            f"The server stopped during the run. Start it with `{start_server}`, and go on with "
            f"{resume}"
        )
    except httpx.HTTPStatusError as error:
        failure = RunError(f"Flower refused the run: {first_line(error)}. Restart the server.")
    if failure:
        raise with_log(failure, log, folder / layout.DRAFT / layout.FLOWER_LOG)


def _start(client: ControlHttpClient, run_config: RunConfig) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        content = build_fab_from_disk(write_app(Path(scratch), run_config))
    fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
    return client.StartRun(StartRunRequest(fab=fab)).run_id


def _stream(client: ControlHttpClient, run_id: int) -> Iterator[str]:
    """Yield whole lines, which Flower's pieces need not be."""
    rest = ""
    for piece in client.StreamLogs(StreamLogsRequest(run_id=run_id, after_timestamp=0)):
        *lines, rest = (rest + piece.log_output).split("\n")
        yield from (f"{line}\n" for line in lines)
    yield rest
