"""Finding the server that runs from a kit on this machine, and steering its runs."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import httpx

from fedsight.config import RunConfig
from fedsight.core.errors import InputError, RunError, first_line, listed
from fedsight.core.files import absolute
from fedsight.deployment import kits
from fedsight.deployment.kits import read_members
from fedsight.deployment.proxy import proxy_pid
from fedsight.deployment.service import raise_on_termination
from fedsight.deployment.submissions import RunStatus, as_submitted, for_the_sites
from fedsight.runs import layout
from fedsight.runtime.app_bundle import app_folder, follow, with_log
from fedsight.runtime.environment import LocalPort
from fedsight.runtime.flower_internals import superlink
from fedsight.runtime.flower_internals.superlink import ControlClient, SubmittedRun

_SECONDS_BETWEEN_LOOKS = 0.5


def connect(kit: Path) -> AbstractContextManager[ControlClient]:
    """Return a client that talks to a kit's SuperLink, and to nothing else on its port."""
    port = LocalPort(kit / kits.FLOWER_SCRATCH)
    authority, secret = port.authority_file.read_bytes(), port.secret_file.read_text()
    return superlink.connect(port.address, authority, secret)


def is_serving(kit: Path) -> bool:
    """Tell whether a server runs from a kit, has opened its port, and answers."""
    with suppress(OSError), connect(kit) as client:
        return bool(proxy_pid(kit)) and client.answers()
    return False


def submit(kit: Path, run_config: RunConfig, folder: Path, show: Callable[[str], None]) -> None:
    """Run to the end, passing each line of progress to `show`. If this is ended, so is the run."""
    resume = f"the same command and --resume --out {shlex.quote(str(folder))}"
    log: list[str] = []
    with raise_on_termination(KeyboardInterrupt), _connected(kit) as client:
        config = for_the_sites(kit, run_config | {"out": str(folder)})
        with app_folder(config) as app:
            # The SuperLink lists only the settings that override the bundle's.
            run_id = client.start_run(app, {"out": config["out"]})
        try:
            if _wait_for_turn(client, run_id, kit, show):
                show(f"The server has started the run {folder.name}.")
            failure = follow(client.stream_log(run_id), show, log)
            if failure and any(run.was_stopped for run in client.runs() if run.run_id == run_id):
                raise RunError(f"The run was cancelled. Continue it with {resume}")
        except (KeyboardInterrupt, OSError):  # The latter is a pipe or a terminal that is gone.
            with suppress(httpx.HTTPError):
                client.stop_run(run_id)
            with suppress(OSError):
                show(f"The run is stopped. Continue it with {resume}")
            raise
        except httpx.TransportError:
            failure = RunError(
                f"The server stopped during the run. Start it with `{_command('serve', kit)}`, "
                f"and continue with {resume}"
            )
    if failure:
        raise with_log(failure, log, layout.failure_log(folder))


def status(kit: Path) -> list[str]:
    """Return lines that say which sites are connected, and where each run stands."""
    members = read_members(kit)
    with _connected(kit) as client:
        nodes, runs = client.nodes(), _unfinished(client, kit)
    online = [name for name, key in members.items() if key in nodes and nodes[key].is_online]
    lines = [f"Connected: {', '.join(online) or 'no site'}."]
    if away := [name for name in members if name not in online]:
        lines.append(f"Not connected: {', '.join(away)}.")
    for position, run in enumerate(runs):
        name = f"{run.folder.name} ({run.folder})"
        if position:
            lines.append(f"Waiting: {name}, for {runs[position - 1].folder.name} to end.")
        else:
            lines += [f"Running: {name}.", *(f"  {line}" for line in _progress_of(run, kit))]
    return lines if runs else [*lines, "No run is running or waiting."]


def cancel(kit: Path, name: str | None) -> str:
    """Stop the run with this name or folder, or else the running one. Return what to say."""
    with _connected(kit) as client:
        runs = _unfinished(client, kit)
        if not runs:
            raise InputError("No run is running or waiting, so there is nothing to cancel.")
        run = runs[0] if name is None else _run_named(name, runs)
        client.stop_run(run.run_id)
    if run.is_waiting:
        return f"The run {run.folder.name} is cancelled. It had not begun."
    resume = _command("submit", kit, "--resume", "--out", run.folder)
    return f"The run {run.folder.name} is cancelled. Continue it with: {resume}"


def _command(name: str, *arguments: str | Path) -> str:
    return shlex.join(["fedsight", name, *map(str, arguments)])


@contextmanager
def _connected(kit: Path) -> Iterator[ControlClient]:
    if not is_serving(kit):
        raise RunError(f"No server is running from {kit}. Start it with: {_command('serve', kit)}")
    try:
        with connect(kit) as client:
            yield client
    except httpx.HTTPError as error:
        raise RunError(f"The server did not do as asked: {first_line(error)}. Try again.") from None


def _unfinished(client: ControlClient, kit: Path) -> list[SubmittedRun]:
    return [
        replace(run, folder=Path(as_submitted(kit, {"out": run.folder})["out"]))
        for run in client.runs()
        if not run.has_ended
    ]


def _run_named(name: str, runs: Sequence[SubmittedRun]) -> SubmittedRun:
    folder = absolute(Path(name))
    found = [r for r in runs if r.folder == folder] or [r for r in runs if r.folder.name == name]
    if len({run.folder for run in found}) != 1:
        problem = "Several runs are" if found else "No running or waiting run is"
        folders = listed(str(run.folder) for run in found or runs)
        raise InputError(f'{problem} named "{name}". Give one of these folders: {folders}.')
    return found[-1]  # Of a run that was submitted twice, the spare one.


def _wait_for_turn(
    client: ControlClient, run_id: int, kit: Path, show: Callable[[str], None]
) -> bool:
    """Say what the run waits for, and tell whether its turn has come."""
    last_ahead: list[str] = []
    while True:
        names = {run.run_id: run.folder.name for run in _unfinished(client, kit)}
        ahead = [names[other] for other in takewhile(lambda other: other != run_id, names)]
        if run_id not in names or not ahead:
            return run_id in names
        if ahead != last_ahead:
            show(
                f"Waiting for {listed(ahead)} to end, as the server conducts one run at a time. "
                f"See: {_command('status', kit)}"
            )
        last_ahead = ahead
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _progress_of(run: SubmittedRun, kit: Path) -> Iterator[str]:
    now = RunStatus.find(kit)
    if now is None or run.is_waiting or now.folder != str(run.folder):
        yield "It is starting."
        return
    yield f"It is at {now.step}."
    for sites, action in (
        (now.to_connect, "{} to connect"),
        (now.to_approve, "the administrator's approval at {}"),
        (now.to_answer, "{} to answer"),
    ):
        if sites:
            yield f"It waits for {action.format(', '.join(sites))}."
