"""`fedsight run` keeps to this machine by itself, for a user who has set nothing."""

import ipaddress
import os
import subprocess
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from tests.support.processes import FEDSIGHT, ON_RAY, Watched
from tests.support.requirements import skip_unless

pytestmark = pytest.mark.flower

SANDBOX = Path(__file__).parents[3] / "shared/tools/loopback-only"
SANDBOX_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Loaded by every Python process of the run, to record each host that it looks up or connects to.
RECORDER = """
import os, sys

def record(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0]:
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "hosts.txt"), "a") as hosts:
        print(host.decode() if isinstance(host, bytes) else host, file=hosts)

sys.addaudithook(record)
"""


def listening_addresses(pid):
    """Return where anything listens in a process's network namespace."""
    for table in ("tcp", "tcp6"):
        for row in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_ = row.split()
            if state == "0A":
                raw = bytes.fromhex(local.partition(":")[0])
                words = b"".join(raw[start : start + 4][::-1] for start in range(0, len(raw), 4))
                address = ipaddress.ip_address(words)
                yield getattr(address, "ipv4_mapped", None) or address


@pytest.fixture
def start(small, tmp_path):
    """Start a run in the sandbox but without its variables. Afterwards, home must be empty."""
    sandbox_environment = os.environ | {"HOME": str(tmp_path)}
    skip_unless(
        SANDBOX.exists()
        and subprocess.call(["bash", SANDBOX, "true"], env=sandbox_environment) == 0,
        "needs a network namespace that has only loopback",
    )
    home, recorder = tmp_path / "home", tmp_path / "recorder"
    home.mkdir()
    recorder.mkdir()
    (recorder / "sitecustomize.py").write_text(RECORDER)
    as_a_user = [
        *("env", *(f"--unset={name}" for name in SANDBOX_VARIABLES)),
        *(f"HOME={home}", f"HF_HOME={HF_HOME}", f"PYTHONPATH={recorder}"),
    ]
    command = [FEDSIGHT, "run", *small, "--out", tmp_path / "run"]
    yield partial(Watched, "bash", SANDBOX, *as_a_user, *command, env=sandbox_environment)
    assert list(home.iterdir()) == []


def test_a_run_in_one_process_contacts_nothing(start, tmp_path):
    with start("--sites-at-once", 1) as run:
        assert run.finish() == 0, run.output
    assert not (tmp_path / "recorder/hosts.txt").exists()


def test_a_run_on_ray_contacts_only_loopback(start, tmp_path):
    with start("--base=fedavg", "--rounds", 20, *ON_RAY) as run:
        run.wait_for_text("Round 1/")
        for name in ("gcs_server", "raylet/raylet", "dashboard/dashboard.py"):
            environment = run.find(name).environ()
            assert environment.items() >= SANDBOX_VARIABLES.items(), name
            assert environment["HOME"] != str(tmp_path / "home")
            assert Path(environment["HOME"], "ray_bootstrap_config.yaml").is_file()
        listening = set(listening_addresses(run.find("gcs_server").pid))
        assert run.finish() == 0, run.output

    assert {address.is_loopback for address in listening} == {True}
    contacted = set((tmp_path / "recorder/hosts.txt").read_text().split())
    assert "127.0.0.1" in contacted
    assert contacted <= {"127.0.0.1", "::1", "localhost"}
