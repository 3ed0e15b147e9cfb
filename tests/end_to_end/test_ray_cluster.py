"""`fedsight run --ray-address`, on two Ray nodes that share this machine."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from fedsight.launch.environment import guarded_environment
from fedsight.launch.superlink import _free_port
from fedsight.models.feature_cache import FeatureCache
from tests.support.in_process import run_in_process
from tests.support.processes import Watched, fedsight_run, result_in

pytestmark = [pytest.mark.flower, pytest.mark.slow]

RAY = Path(sys.executable).with_name("ray")
NODES = ("head", "worker")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Yield the head's address. Each node has one core, and a feature cache of its own."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on loopback.
    environment = guarded_environment(tmp_path / "home", os.environ) | {"PYTHONUNBUFFERED": "1"}
    del environment["RAY_ADDRESS"]
    port = _free_port()
    with ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        roles = {
            "head": ["--head", f"--port={port}", f"--temp-dir={short}", "--include-dashboard=no"],
            "worker": [f"--address=127.0.0.1:{port}"],
        }
        nodes = []
        for name in NODES:
            command = [RAY, "start", "--block", "--num-cpus=1", "--num-gpus=0", *roles[name]]
            own = environment | {"FEDSIGHT_CACHE": str(tmp_path / name)}
            nodes.append(stack.enter_context(Watched(*command, env=own)))
            nodes[-1].wait_for_text("Ray runtime started")
        yield f"127.0.0.1:{port}", nodes
        for node in nodes:
            node.descendants.update(node.process.children(recursive=True))


def test_sites_run_on_both_nodes_and_leave_the_cluster_running(cluster, shapes, tmp_path):
    address, nodes = cluster
    config = {"data": shapes, "image-size": 32, "rounds": 3, "device": "cpu"}
    flags = [f"--{key}={value}" for key, value in config.items()]
    out = tmp_path / "run"
    with fedsight_run(*flags, "--freeze-encoder", "--ray-address", address, "--out", out) as run:
        assert run.finish() == 0, run.output
        assert "nodes: 2; cores: 2" in run.output
        assert run.survivors() == []

    for name in NODES:
        (path,) = (tmp_path / name).glob("features-*")
        assert FeatureCache(path).usage()[0] > 0
    assert all(node.process.poll() is None for node in nodes)
    alone, _ = run_in_process(config | {"freeze-encoder": True, "out": tmp_path / "alone"})
    assert result_in(out)["accuracy"] == alone.accuracy
    for site, weights in result_in(out)["weights"].items():
        assert weights == pytest.approx(alone.weights[site], abs=1e-3)
