"""`fedsight run --ray-address`, on two Ray nodes that share this machine."""

import os
import re
import sqlite3
import sys
import tempfile
from contextlib import closing

import pytest

from fedsight.core.errors import InputError
from fedsight.runtime.cluster import cluster_environment, survey_cluster
from fedsight.runtime.environment import guarded_environment
from fedsight.runtime.watchdog import ProcessFamily
from tests.support.images import RESNET
from tests.support.in_process import run_in_process
from tests.support.processes import Watched, fedsight_run, result_in

pytestmark = [pytest.mark.flower, pytest.mark.slow]

# Two raylets, each with a core and a feature cache of its own. `ray start` would add a second
# node only if Ray were let off loopback.
TWO_NODES = """
import os, signal, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for cache in sys.argv[1:]:
    os.environ["FEDSIGHT_CACHE"] = cache
    cluster.add_node(num_cpus=1, num_gpus=0, include_dashboard=False)
print(f"Listening at {cluster.address} now.", flush=True)
signal.pause()
"""
ANOTHER_JOB = """
import ray, signal

ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
print("It holds a core.", flush=True)
signal.pause()
"""


@pytest.fixture
def caches(tmp_path):
    return [tmp_path / "head", tmp_path / "worker"]


@pytest.fixture
def cluster(caches, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        environment = guarded_environment(tmp_path / "home", os.environ) | {"RAY_TMPDIR": short}
        with Watched(sys.executable, "-c", TWO_NODES, *caches, env=environment) as nodes:
            try:
                nodes.wait_for_text(" now.")
                yield nodes
            finally:
                ProcessFamily(nodes.process.pid).kill()


def test_sites_run_on_both_nodes_and_leave_the_cluster_running(cluster, caches, shapes, tmp_path):
    address = re.search(r"Listening at (\S+)", cluster.output)[1]
    config = {"data": shapes, "model": RESNET, "image-size": 32, "rounds": 3, "device": "cpu"}
    flags = [f"--{key}={value}" for key, value in config.items()]
    out = tmp_path / "run"
    with fedsight_run(*flags, "--base=fedavg", "--ray-address", address, "--out", out) as run:
        assert run.finish() == 0, run.output
        assert "Ray nodes: 2. Sites at once: 2." in run.output
        assert run.survivors() == []

    for cache in caches:
        (path,) = cache.glob("features-*")
        with closing(sqlite3.connect(path)) as database:  # Only features are this long.
            assert database.execute("SELECT 1 FROM features WHERE length(vector) > 2048").fetchone()
    assert len(survey_cluster(address, use_gpus=False)) == 2
    alone, _ = run_in_process(config | {"base": "fedavg", "out": tmp_path / "alone"})
    assert result_in(out)["accuracy"] == alone.accuracy
    for site, weights in result_in(out)["weights"].items():
        assert weights == pytest.approx(alone.weights[site], abs=1e-3)


def test_a_cluster_that_is_in_use_is_refused(cluster, tmp_path):
    address = re.search(r"Listening at (\S+)", cluster.output)[1]
    environment = cluster_environment(address, guarded_environment(tmp_path / "home", os.environ))
    with Watched(sys.executable, "-c", ANOTHER_JOB, env=environment) as job:
        job.wait_for_text("It holds a core.")
        with pytest.raises(InputError, match="Another job is using the Ray cluster"):
            survey_cluster(address, use_gpus=False)
