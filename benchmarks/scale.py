"""The time and memory of FedQ's server, by the number of classes and of sites.

    python benchmarks/scale.py [CLASSESxSITES ...]

Times are given as multiples of one dense `scipy.linalg.eigh` of the same size, timed in the same
process. Every site holds every class, which is the most work. Each case has a process of its own.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import scipy.linalg

from fedsight.quotient.options import DEFAULT_READOUT, Disclosure
from fedsight.quotient.server import federate
from fedsight.quotient.summary import Contribution, contribute

CASES = ("1000x10", "1000x30", "1000x100", "5000x10")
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


def measure(case: str) -> None:
    """Print one row of the table."""
    num_classes, num_sites = map(int, case.split("x"))
    contributions = make_contributions(num_classes, num_sites)
    repeats = 3 if num_classes <= 1000 else 1
    server = seconds(lambda: federate(contributions, DEFAULT_READOUT), repeats)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024

    noise = np.random.default_rng(0).normal(size=(num_classes, num_classes))
    symmetric = noise + noise.T
    eigh = seconds(lambda: scipy.linalg.eigh(symmetric), repeats)
    cells = (f"{server:.1f} s", f"{server / eigh:.1f}", f"{peak_bytes / 1e9:.2f} GB")
    print(f"| {num_classes:,} | {num_sites} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print("| Classes | Sites | Server | × eigh | Peak memory of the process |")
    print("|---:|---:|---:|---:|---:|", flush=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.map(measure, sys.argv[1:] or CASES, chunksize=1)
