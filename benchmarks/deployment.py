"""Time runs at partner sites, with a server and the sites on 127.0.0.1.

    python benchmarks/deployment.py DATA [--only RUN ...] [--release CHECKOUT] [--rounds 20]

DATA has a folder of class folders for each site. CHECKOUT, if it is given, repeats the frozen run.
A site's CPU time is that of `fedsight join` and all its processes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import psutil

from fedsight.core.tables import format_table
from fedsight.runtime.environment import LOOPBACK, free_port

FEDSIGHT = [sys.executable, "-m", "fedsight"]
FROZEN = ["--model", "facebook/dinov2-small", "--tune", "head", "--base", "fedavg"]
FINE_TUNED = [
    "--model",
    "timm/resnet18.a1_in1k",
    "--tune=full",
    "--image-size",
    "96",
    "--head-rounds",
    "0",
]
OPEN = "--no-secure-aggregation"
RUNS = {
    "default": [],
    "default-open": [OPEN],
    "frozen": FROZEN,
    "fine-tuned": FINE_TUNED,
    "fine-tuned-open": [*FINE_TUNED, OPEN],
}
COLUMNS = (
    *("run", "accuracy", "rounds", "seconds", "site's CPU seconds"),
    *("seconds a round", "site's CPU seconds a round", "site's MB, first and last round"),
)
# Below this share of a core, the workers have finished starting.
IDLE = 0.15


class Sample(NamedTuple):
    """The time, and the mean of the sites' CPU seconds so far and of their resident megabytes."""

    time: float
    cpu: float
    megabytes: float


def sample(sites: Sequence[psutil.Process]) -> Sample:
    """Measure the sites, with those of their processes that have ended."""
    cpu, memory = 0.0, 0
    for site in sites:
        for process in (site, *site.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
    return Sample(time.monotonic(), cpu / len(sites), memory / len(sites) / 1e6)


class Federation(NamedTuple):
    """A running server and its sites."""

    folder: Path
    environment: dict[str, str]
    sites: list[psutil.Process]

    def run(self, flags: Sequence[str], to_the_end: bool = True) -> list[Sample]:
        """Return samples from before a run, after each of its rounds, and after it."""
        while True:
            before = sample(self.sites)
            time.sleep(3)
            if sample(self.sites).cpu - before.cpu < 3 * IDLE:
                break
        samples, lines = [sample(self.sites)], []
        with subprocess.Popen(
            [*FEDSIGHT, "submit", "kits/server", "--out", "run", "--overwrite", *flags],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            text=True,
        ) as submit:
            for line in submit.stdout or ():
                lines.append(line)
                if counted := re.match(r"Round (\d+)/(\d+)", line):
                    samples.append(sample(self.sites))
                    if counted[1] == counted[2] and not to_the_end:
                        submit.terminate()
                        submit.wait()
                        return [*samples, samples[-1]]
        if submit.returncode:
            sys.exit("".join(lines))
        return [*samples, sample(self.sites)]


@contextmanager
def federation(checkout: Path, data: Path) -> Iterator[Federation]:
    """Start a server and a site for each folder of `data`, from a checkout's code."""
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    names = sorted(path.name for path in data.iterdir())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*arguments: str) -> subprocess.Popen[bytes]:
            command = [*FEDSIGHT, *arguments]
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=quiet)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        address = ("--host", LOOPBACK, "--port", str(free_port()))
        start("provision", "kits", *address, "--sites", ",".join(names)).wait()
        start("serve", "kits/server")
        kits = [folder / "kits/sites" / name for name in names]
        for kit in kits:
            (kit / "images").symlink_to((data / kit.name).absolute())
            with (kit / "site.toml").open("a") as file:
                file.write("secure-aggregation = false\n")  # So that it allows the open runs too.
        sites = [start("join", str(kit)) for kit in kits]
        while not all((kit / ".joined").exists() for kit in kits):
            if any(site.poll() is not None for site in sites):
                sys.exit("A site did not start.")
            time.sleep(1)
        yield Federation(folder, environment, [psutil.Process(site.pid) for site in sites])


def describe(name: str, samples: Sequence[Sample], run_folder: Path | None) -> tuple[str, ...]:
    """Return a row of the table. The first round may load or encode, so it is not timed."""
    start, *rounds, end = samples
    result = json.loads((run_folder / "result.json").read_text()) if run_folder else None
    whole = (f"{end.time - start.time:.1f}", f"{end.cpu - start.cpu:.1f}")
    each = ("", "", "")
    if steps := list(pairwise(rounds)):
        each = (
            f"{mean(after.time - before.time for before, after in steps):.2f}",
            f"{mean(after.cpu - before.cpu for before, after in steps):.2f}",
            f"{rounds[0].megabytes:.0f}, {rounds[-1].megabytes:.0f}",
        )
    return (name, f"{result['accuracy']:.4f}" if result else "", str(len(rounds)), *whole, *each)


def main() -> None:
    """Print a table with a row for each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--release", type=Path, help="A checkout to compare with.")
    parser.add_argument("--rounds", default="20", help="Of the runs by SGD; at least 2.")
    parser.add_argument("--cached", action="store_true", help="Skip the runs that fill the cache.")
    parser.add_argument("--no-test", action="store_true", help="Stop runs by SGD after the rounds.")
    arguments = parser.parse_args()
    sides = [
        (Path(__file__).parents[1], {name: RUNS[name] for name in arguments.only}),
        (arguments.release, {"frozen, release": FROZEN} if arguments.release else {}),
    ]

    rows: list[tuple[str, ...]] = [COLUMNS]
    for checkout, runs in (side for side in sides if side[1]):
        with federation(checkout, arguments.data) as running:
            for name, flags in runs.items():
                by_sgd = "--model" in flags
                if not arguments.cached:
                    running.run([*flags, *["--rounds", "1"] * by_sgd])
                is_whole = not (by_sgd and arguments.no_test)
                samples = running.run([*flags, *["--rounds", arguments.rounds] * by_sgd], is_whole)
                rows.append(describe(name, samples, running.folder / "run" if is_whole else None))
                print(*rows[-1], sep=" | ", file=sys.stderr)
    print(*format_table(rows), sep="\n")


if __name__ == "__main__":
    main()
