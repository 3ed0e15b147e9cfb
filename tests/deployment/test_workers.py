"""A site's worker at Flower's real Runtime API, with tasks that our own server never causes."""

import sys
from pathlib import Path

import pytest

from fedsight.core.errors import RunError
from fedsight.runtime.flower_internals.workers import LOG_CRASHED, LOG_READY, WorkerWatch
from tests.deployment.consortium import assert_ends
from tests.deployment.network import Network, can_make_networks
from tests.support.processes import Watched
from tests.support.requirements import skip_unless


@pytest.mark.flower
@pytest.mark.parametrize(
    ("arguments", "reply"),
    [
        (["flwr-agentapp"], "This site runs only its own fedsight."),
        (["flwr-clientapp", "crash"], "The worker ended without a reply."),
    ],
)
def test_another_kind_of_task_and_a_crash_each_get_one_reply(tmp_path, arguments, reply):
    skip_unless(can_make_networks(), "needs root and iproute2, to make network namespaces")
    command = [sys.executable, Path(__file__).with_name("lone_node.py"), tmp_path, *arguments]
    direct = ["env", "no_proxy=*", "FLWR_TELEMETRY_ENABLED=0"]
    with Network() as network, Watched(*network.server.enter, *direct, *command) as node:
        assert_ends(node, 0)
        assert node.output.count(reply) == 1
        assert "The app was called" not in node.output


def test_only_a_worker_that_never_gets_ready_is_given_up(tmp_path):
    watch = WorkerWatch(tmp_path)
    for _ in range(10):
        assert not watch.has_crashed(LOG_READY)
        assert watch.has_crashed(f"{LOG_CRASHED} -9")
    with pytest.raises(RunError, match="The worker does not start"):
        list(map(watch.has_crashed, [f"{LOG_CRASHED} 1"] * 10))
