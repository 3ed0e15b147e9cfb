"""How a simulation's sites share the cores and GPUs of one machine, or of a Ray cluster."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

# Ray counts resources in parts of this size.
_PARTS_OF_A_GPU = 10_000


@dataclass(frozen=True)
class Machine:
    """What one machine offers. `gpus` is 0 if the run will not use any."""

    cores: int
    gpus: int = 0


@dataclass(frozen=True)
class Share:
    """What each working site gets, and how many work at once on each machine."""

    cores: int
    gpus: float
    at_once: int


def share_out(machines: Sequence[Machine], num_sites: int, at_once: int | None = None) -> Share:
    """Give a working site a GPU, or else at least two cores, unless `at_once` says how many work.

    Flower gives every site the same, so the smallest machine decides.
    """
    machines = [machine for machine in machines if machine.gpus] or machines
    cores, gpus = min(m.cores for m in machines), min(m.gpus for m in machines)
    usual = len(machines) * (min(gpus or cores // 2, cores) or 1)
    on_each = math.ceil(min(num_sites, at_once or usual) / len(machines))
    part = _PARTS_OF_A_GPU // math.ceil(on_each / gpus) if gpus else 0
    return Share(max(cores // on_each, 1), part / _PARTS_OF_A_GPU, on_each)


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
