"""The time and memory of the server, by the number of classes and of sites.

    python -m benchmarks.scale [CLASSESxSITES | CLASSESxSITESxWIDTH ...]

A case with a width is of the closed form, and one without is of FedQ. FedQ's times are also given
as multiples of one dense `scipy.linalg.eigh` of the same size, timed in the same process. Every
site holds every class, which is the most work. Each case has a process of its own.
"""

import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.linalg

from fedsight.algorithms.fedq.options import DEFAULT_READOUT, Disclosure
from fedsight.algorithms.fedq.server import federate
from fedsight.algorithms.fedq.summary import Contribution, contribute

CASES = (
    *("1000x10", "1000x30", "1000x100", "5000x10"),
    *("10x10x2048", "10x100x2048", "10x10x768", "100x10x768", "1000x10x768"),
)
WIDTH, ANCHORS, RANK = 384, 256, 32


def make_contributions(num_classes: int, num_sites: int) -> dict[str, Contribution]:
    """Return the summaries of sites that see noisy copies of the same classes."""
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(num_classes, 48)) @ generator.normal(size=(48, WIDTH))
    anchors = centres[generator.integers(num_classes, size=ANCHORS)]
    contributions = {}
    for site in range(num_sites):
        labels = np.repeat(np.arange(num_classes), generator.integers(1, 4, num_classes))
        contributions[f"site-{site}"] = contribute(
            centres[labels] + generator.normal(scale=4, size=(len(labels), WIDTH)),
            labels,
            anchors,
            classes=[str(label) for label in range(num_classes)],
            anchors_id="",
            rank=RANK,
            readout=DEFAULT_READOUT,
            disclosure=Disclosure(),
        )
    return contributions


def seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the shortest of some timings."""
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return min(timings)


def peak_gigabytes() -> float:
    """Return the most memory that this process has had."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak if sys.platform == "darwin" else peak * 1024) / 1e9


def measure_closed_form(num_classes: int, num_sites: int, width: int) -> None:
    """Print one row of the closed form's table."""
    from benchmarks.closed_form import serve  # It loads torch, which FedQ's server does not need.

    logging.disable(logging.WARNING)
    before = peak_gigabytes()
    with tempfile.TemporaryDirectory() as folder:
        server = serve(num_classes, num_sites, width, Path(folder))
    cells = (f"{server:.1f} s", f"{peak_gigabytes():.2f} GB", f"{peak_gigabytes() - before:.2f} GB")
    print(f"| {num_classes:,} | {num_sites} | {width:,} | {' | '.join(cells)} |", flush=True)


def measure_fedq(num_classes: int, num_sites: int) -> None:
    """Print one row of FedQ's table."""
    contributions = make_contributions(num_classes, num_sites)
    repeats = 3 if num_classes <= 1000 else 1
    server = seconds(lambda: federate(contributions, DEFAULT_READOUT), repeats)
    peak = peak_gigabytes()

    noise = np.random.default_rng(0).normal(size=(num_classes, num_classes))
    symmetric = noise + noise.T
    eigh = seconds(lambda: scipy.linalg.eigh(symmetric), repeats)
    cells = (f"{server:.1f} s", f"{server / eigh:.1f}", f"{peak:.2f} GB")
    print(f"| {num_classes:,} | {num_sites} | {' | '.join(cells)} |", flush=True)


def print_table(columns: list[str], measure: Callable[..., None], cases: list[list[int]]) -> None:
    """Print a row for each case, if there are any."""
    if cases:
        print(f"\n| {' | '.join(columns)} |\n{'|---:' * len(columns)}|", flush=True)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            pool.starmap(measure, cases, chunksize=1)


if __name__ == "__main__":
    cases = [list(map(int, case.split("x"))) for case in sys.argv[1:] or CASES]
    print_table(
        ["Classes", "Sites", "FedQ's server", "× eigh", "Peak memory of the process"],
        measure_fedq,
        [case for case in cases if len(case) == 2],
    )
    print_table(
        ["Classes", "Sites", "Width", "Closed form's server", "Peak memory", "Beyond the imports"],
        measure_closed_form,
        [case for case in cases if len(case) != 2],
    )
