"""How a simulation's sites share the cores and GPUs of one machine, or of a Ray cluster."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Ray counts resources in parts of this size.
_PARTS_OF_A_GPU = 10_000
# Beyond this, the threads of one process would wait for Python's lock.
_MOST_CORES_FOR_ENCODING = 16
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Machine:
    """What one machine offers. `gpus` is 0 if the run will not use any."""

    cores: int
    gpus: int = 0


@dataclass(frozen=True)
class Allocation:
    """What each working site gets, and how many can work at once."""

    cores: int
    gpus: float
    at_once: int


def share_out(machine: Machine, num_sites: int, at_once: int | None = None) -> Allocation:
    """Give a working site a GPU, or else at least two cores, unless `at_once` says how many."""
    at_once = min(num_sites, at_once or _default_sites_at_once(machine))
    part = _PARTS_OF_A_GPU // math.ceil(at_once / machine.gpus) if machine.gpus else 0
    return Allocation(max(machine.cores // at_once, 1), part / _PARTS_OF_A_GPU, at_once)


def one_site_can_fill(machine: Machine) -> bool:
    """Tell whether a site that only encodes keeps a whole machine busy."""
    return machine.gpus == 1 or (not machine.gpus and machine.cores <= _MOST_CORES_FOR_ENCODING)


def share_cluster(
    nodes: Sequence[Machine], num_sites: int, at_once: int | None = None
) -> Allocation:
    """Share a cluster, or those of its nodes that have GPUs.

    Flower gives every site the same and fills every node. So the only way to fewer sites at once
    is more cores for each, as far as the smallest node allows.
    """
    nodes = [node for node in nodes if node.gpus] or nodes
    smallest = Machine(min(node.cores for node in nodes), min(node.gpus for node in nodes))
    wanted = min(num_sites, at_once or sum(map(_default_sites_at_once, nodes)))
    least = share_out(smallest, wanted, math.ceil(wanted / len(nodes)))

    def workers(cores: int) -> int:
        return sum(
            min(node.cores // cores, int(node.gpus / least.gpus) if least.gpus else node.cores)
            for node in nodes
        )

    choices = range(least.cores, smallest.cores)
    cores = next((count for count in choices if workers(count) <= wanted), smallest.cores)
    return Allocation(cores, least.gpus, workers(cores))


def _default_sites_at_once(machine: Machine) -> int:
    return min(machine.gpus or machine.cores // 2, machine.cores) or 1


def usable_cores() -> int:
    """Return how many cores this process may keep busy, which a container's quota can lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # Without a quota, the file says "max".
        allowed, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores or 1, allowed // period)
    return cores or 1
