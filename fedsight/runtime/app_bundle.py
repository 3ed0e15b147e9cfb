"""Writing the app that is sent to Flower, and following the log of its run."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import tomli_w

from fedsight.config import RunConfig
from fedsight.core import progress
from fedsight.core.errors import FedsightError, InputError, RunError, is_disk_full

COMPONENTS = {"serverapp": "fedsight.server_app:app", "clientapp": "fedsight.client_app:app"}
FLOWER_STOPPED = "Flower stopped before the run had finished."


@contextmanager
def app_folder(run_config: RunConfig) -> Iterator[Path]:
    """Write a Flower app that only points at the installed package, so no checkout is needed."""
    app = {"publisher": "fedsight", "components": COMPONENTS, "config": run_config}
    project = {"name": "fedsight", "version": version("fedsight")}
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "app")).mkdir()
        (folder / "pyproject.toml").write_text(text, encoding="utf-8")
        yield folder


def follow(
    stream: Iterable[str], show: Callable[[str], None], log: list[str]
) -> FedsightError | None:
    """Read Flower's stream into `log` until the ServerApp has finished, and return its failure.

    The stream ends in the same way whether or not the run failed, so the ServerApp logs which.
    """
    for line in stream:
        log.append(line)
        if entry := progress.read_line(line):
            if entry.error:
                return entry.error
            if entry.step:
                progress.report_progress(*entry.step)
                continue
            show(entry.text)
            if entry.outcome is progress.Outcome.FINISHED:
                return None
    return RunError(FLOWER_STOPPED)


def with_log(failure: FedsightError, log: list[str], path: Path) -> FedsightError:
    """Save Flower's log of a run that failed on good input, and return the error to raise."""
    if not isinstance(failure, InputError) and not is_disk_full(failure):
        with suppress(OSError):
            path.parents[1].mkdir(0o700, parents=True, exist_ok=True)  # The private folder.
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(log), encoding="utf-8")
            return RunError(f"{failure}\nFlower's log: {path}")
    return failure
