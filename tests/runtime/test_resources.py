"""How sites share machines, and what `fedsight run` says of a cluster that is not there."""

import socket
import tempfile

import pytest
from hypothesis import given
from hypothesis.strategies import integers

from fedsight.cli import main
from fedsight.core.errors import InputError
from fedsight.runtime import resources, simulation
from fedsight.runtime.cluster import cluster_environment, survey_cluster
from fedsight.runtime.environment import GUARDS
from fedsight.runtime.resources import Allocation, Machine, share_cluster, share_out
from fedsight.runtime.simulation import federation_config
from fedsight.server_app import in_process


@pytest.mark.parametrize(
    ("machine", "sites", "at_once", "share"),
    [
        (Machine(1), 10, None, Allocation(1, 0, 1)),
        (Machine(2), 10, None, Allocation(2, 0, 1)),
        (Machine(18), 4, None, Allocation(4, 0, 4)),
        (Machine(16), 100, None, Allocation(2, 0, 8)),
        (Machine(16), 100, 1, Allocation(16, 0, 1)),
        (Machine(2), 3, 50, Allocation(1, 0, 3)),
        (Machine(16, 2), 10, None, Allocation(8, 1, 2)),
        (Machine(16, 1), 10, 4, Allocation(4, 0.25, 4)),
        (Machine(16, 2), 10, 5, Allocation(3, 0.3333, 5)),
    ],
)
def test_a_machine_is_shared_among_the_sites(machine, sites, at_once, share):
    assert share_out(machine, sites, at_once) == share


@pytest.mark.parametrize(
    ("cores", "flags", "on_ray"),
    [
        (2, "--tune full", False),
        (8, "--tune auto", False),
        (8, "--tune full", False),
        (8, "--tune full --base fedavg", True),
        (8, "--tune full --base fedavg --sites-at-once 1", False),
        (16, "--tune head", False),
        (17, "--tune head", True),
        (8, "--tune head --sites-at-once 2", True),
        (2, "--quorum 2", True),
        (2, "--round-timeout 60", True),
    ],
)
def test_ray_is_started_only_where_it_helps(cores, flags, on_ray, shapes, tiny_model, monkeypatch):
    started = []
    monkeypatch.setattr("fedsight.cli.preflight.usable_cores", lambda: cores)
    monkeypatch.setattr(simulation, "simulate", lambda *_, **__: started.append(True))
    monkeypatch.setattr(in_process, "simulate_in_process", lambda *_: started.append(False))
    with tempfile.TemporaryDirectory() as out:
        given = ["--data", str(shapes), "--model", str(tiny_model), "--device", "cpu", "--out", out]
        assert main(["run", *given, *flags.split()]) == 0
    assert started == [on_ray]


@pytest.mark.parametrize(
    ("nodes", "at_once", "share"),
    [
        ([Machine(8), Machine(32)], None, Allocation(2, 0, 20)),
        ([Machine(8)], 5, Allocation(2, 0, 4)),
        ([Machine(8), Machine(32)], 10, Allocation(4, 0, 10)),
        ([Machine(8), Machine(8)], 1, Allocation(8, 0, 2)),
        ([Machine(4), Machine(64)], 2, Allocation(4, 0, 17)),
        ([Machine(2), Machine(16, 2), Machine(16, 2)], 8, Allocation(4, 0.5, 8)),
    ],
)
def test_a_cluster_runs_no_more_sites_than_asked_if_its_nodes_allow(nodes, at_once, share):
    assert share_cluster(nodes, 100, at_once) == share


@pytest.mark.parametrize(("quota", "cores"), [("400000", 4), ("50000", 1), ("max", 64)])
def test_a_containers_quota_limits_the_cores(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(resources, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert resources.usable_cores() == cores


@pytest.mark.parametrize(("address", "guarded"), [("127.0.0.1:6379", True), ("head:6379", False)])
def test_ray_is_let_off_loopback_only_for_a_cluster_elsewhere(address, guarded, monkeypatch):
    guard = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    monkeypatch.delenv(guard, raising=False)
    environment = cluster_environment(address, GUARDS)
    assert (guard in environment, environment["RAY_ADDRESS"]) == (guarded, address)


@given(integers(1, 64), integers(1, 8), integers(1, 100))
def test_as_many_sites_as_were_asked_for_fit_on_the_gpus(cores, gpus, at_once):
    share = share_out(Machine(cores, gpus), 100, at_once)
    assert gpus * int(1 / share.gpus) >= share.at_once == at_once


def test_only_a_ray_of_our_own_is_given_a_size():
    on_cluster = {"num_supernodes": 9, "client_resources_num_cpus": 4}
    on_cluster["client_resources_num_gpus"] = 0.5
    assert federation_config(9, Allocation(4, 0.5, 2), starts_ray=False) == on_cluster
    assert federation_config(9, Allocation(4, 0.5, 2)) == on_cluster | {"init_args_num_cpus": 8}


@pytest.mark.parametrize("address", ["auto", "head", "ray://head:10001", ":6379", "head:99999"])
def test_an_address_must_be_a_host_and_a_port(address):
    with pytest.raises(InputError, match="Give the HOST:PORT"):
        survey_cluster(address, use_gpus=False)


def test_a_cluster_that_is_down_is_refused_before_flower_starts(shapes, tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        flags = ["--data", str(shapes), "--out", str(tmp_path / "run"), "--ray-address", address]
        assert main(["run", *flags]) == 2
    assert f"Cannot use the Ray cluster at {address}" in capsys.readouterr().err
