"""Running cases in another process, so that one which fails, crashes or hangs stops no other."""

import io
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

# Whether a case `passed`, and its `seconds`, with its figures or its `error`.
Outcome = dict[str, Any]

_LINES_OF_OUTPUT = 60


@dataclass(frozen=True)
class Job:
    """A function of `module`, and what it needs. So many `sharers` use the cores at once."""

    case: str
    precision: str
    device: str
    small: bool
    scratch: Path
    sharers: int = 1
    module: str = "benchmarks.gpu.cases"

    @property
    def name(self) -> str:
        """Its key in the report."""
        return f"{self.case} {self.precision}".strip()


def run_in_turn(jobs: Sequence[Job], patience: float, deadline: float) -> dict[str, Outcome]:
    """Return each job's outcome. After a failure CUDA may be unusable, so a new process goes on."""
    outcomes: dict[str, Outcome] = {}
    while len(outcomes) < len(jobs) and time.monotonic() < deadline:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            pid = process.submit(os.getpid).result()
            for job in jobs[len(outcomes) :]:
                start = time.monotonic()
                try:
                    outcome = process.submit(_run, job).result(min(patience, deadline - start))
                except TimeoutError:
                    os.kill(pid, signal.SIGKILL)
                    outcome = {"passed": False, "error": "It did not end in time."}
                except BrokenExecutor:
                    outcome = {"passed": False, "error": "Its process crashed."}
                outcomes[job.name] = outcome | {"seconds": round(time.monotonic() - start, 1)}
                print(f"{job.name}: {outcome.get('error', 'passed')}", flush=True)
                if not outcome["passed"]:
                    break
    not_run = {"passed": False, "error": "No time was left to begin it."}
    return {job.name: outcomes.get(job.name, not_run) for job in jobs}


def _run(job: Job) -> Outcome:
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        try:
            from fedsight.runtime.environment import TUNING
            from fedsight.runtime.resources import usable_cores

            # As the command does, before PyTorch and NumPy read these.
            threads = {"OMP_NUM_THREADS": str(max(usable_cores() // job.sharers, 1))}
            os.environ |= TUNING | dict(os.environ) | threads
            return {"passed": True, **pkgutil.resolve_name(f"{job.module}:{job.case}")(job)}
        except Exception as error:
            traceback.print_exc()
            lines = output.getvalue().splitlines()[-_LINES_OF_OUTPUT:]
            return {"passed": False, "error": f"{type(error).__name__}: {error}", "output": lines}
