"""How sites share machines, and what `fedsight run` says of a cluster that is not there."""

import socket

import pytest
from hypothesis import given
from hypothesis.strategies import integers

from fedsight.cli import main
from fedsight.errors import InputError
from fedsight.launch.cluster import survey_cluster
from fedsight.launch.sharing import Machine, Share, share_out
from fedsight.launch.simulation import federation_config


@pytest.mark.parametrize(
    ("machines", "sites", "at_once", "share"),
    [
        ([Machine(1)], 10, None, Share(1, 0, 1)),
        ([Machine(2)], 10, None, Share(2, 0, 1)),
        ([Machine(18)], 4, None, Share(4, 0, 4)),
        ([Machine(16)], 100, None, Share(2, 0, 8)),
        ([Machine(16)], 100, 1, Share(16, 0, 1)),
        ([Machine(2)], 3, 50, Share(1, 0, 3)),
        ([Machine(16, 2)], 10, None, Share(8, 1, 2)),
        ([Machine(16, 1)], 10, 4, Share(4, 0.25, 4)),
        ([Machine(16, 2)], 10, 5, Share(3, 0.3333, 5)),
        ([Machine(8), Machine(32)], 4, None, Share(4, 0, 2)),
        ([Machine(2), Machine(16, 2), Machine(16, 2)], 10, 8, Share(4, 0.5, 4)),
    ],
)
def test_machines_are_shared_among_the_sites(machines, sites, at_once, share):
    assert share_out(machines, sites, at_once) == share


@given(integers(1, 64), integers(1, 8), integers(1, 100))
def test_as_many_sites_as_were_asked_for_fit_on_the_gpus(cores, gpus, at_once):
    share = share_out([Machine(cores, gpus)], 100, at_once)
    assert gpus * int(1 / share.gpus) >= share.at_once == at_once


def test_only_a_ray_of_our_own_is_given_a_size():
    on_cluster = "num-supernodes=9 client-resources-num-cpus=4 client-resources-num-gpus=0.5"
    assert federation_config(9, Share(4, 0.5, 2), starts_ray=False) == on_cluster
    assert federation_config(9, Share(4, 0.5, 2)) == f"{on_cluster} init-args-num-cpus=8"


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
