"""A Ray cluster that the user has started, in place of a Ray of the run's own.

    python -m fedsight.runtime.cluster

prints the resources of each node of the cluster at RAY_ADDRESS, and whether any are in use.
"""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from fedsight.core.errors import InputError, first_line
from fedsight.runtime.environment import guarded_environment
from fedsight.runtime.resources import Machine

_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 60
_SECONDS_TO_BECOME_IDLE = 10
_REPORT_PREFIX = "report: "
# A run's own Ray is kept to loopback and to a scratch folder. The user configures a cluster.
_LOOPBACK_GUARD, _SCRATCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_TMPDIR"


def cluster_environment(address: str, environment: dict[str, str]) -> dict[str, str]:
    """Change a guarded environment so that Ray joins the cluster whose head is at `address`."""
    on_loopback = address.rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]")
    lifted = (_SCRATCH,) if on_loopback else (_SCRATCH, _LOOPBACK_GUARD)
    joined = {name: value for name, value in environment.items() if name not in lifted}
    joined |= {name: os.environ[name] for name in lifted if name in os.environ}
    if (token := Path.home() / ".ray" / "auth_token").is_file():  # The environment moves HOME.
        joined.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    return joined | {"RAY_ADDRESS": address}


def survey_cluster(address: str, use_gpus: bool) -> list[Machine]:
    """Return the nodes that can run sites. Ray is asked in a subprocess, since it may hang."""
    _require_listening(address)
    with tempfile.TemporaryDirectory(prefix="fedsight-") as home:
        try:
            process = subprocess.run(
                [sys.executable, "-m", __name__],
                env=cluster_environment(address, guarded_environment(Path(home), os.environ)),
                capture_output=True,
                errors="replace",
                timeout=_SECONDS_TO_ANSWER,
            )
        except subprocess.TimeoutExpired:
            raise _unusable(address, "it does not answer as Ray's head would") from None
    answers = [line for line in process.stdout.splitlines() if line.startswith(_REPORT_PREFIX)]
    if not answers:
        raise _unusable(address, process.stderr.strip().rpartition("\n")[2].rstrip("."))
    report = json.loads(answers[0].removeprefix(_REPORT_PREFIX))
    if report["busy"]:
        raise InputError(
            f"Another job is using the Ray cluster at {address}. Flower takes all of a cluster, "
            "and would wait for it. Try again when `ray status` shows nothing in use."
        )
    machines = [
        Machine(int(node["CPU"]), int(node.get("GPU", 0)) if use_gpus else 0)
        for node in report["nodes"]
        if node.get("CPU", 0) >= 1
    ]
    if not machines:
        raise _unusable(address, "none of its nodes offers a CPU")
    return machines


def _require_listening(address: str) -> None:
    """Fail at once where Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise InputError(
            f'--ray-address cannot be "{address}". Give the HOST:PORT that `ray start --head` '
            "printed, such as 10.0.0.5:6379."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        raise _unusable(address, first_line(error)) from None


def _unusable(address: str, cause: str) -> InputError:
    return InputError(
        f"Cannot use the Ray cluster at {address}: {cause}. Check it with `ray status`, and run "
        "this command on one of its nodes."
    )


def _report() -> dict[str, object]:
    ray: Any = importlib.import_module("ray")  # Slow to import, and mostly without types.
    ray.init()

    def is_busy() -> bool:
        free, total = ray.available_resources(), ray.cluster_resources()
        return any(free.get(kind, 0) < total.get(kind, 0) for kind in ("CPU", "GPU"))

    # The workers of a run that has just ended take a moment to go.
    deadline = time.monotonic() + _SECONDS_TO_BECOME_IDLE
    while (busy := is_busy()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return {"busy": busy, "nodes": [node["Resources"] for node in ray.nodes() if node["Alive"]]}


if __name__ == "__main__":
    print(_REPORT_PREFIX + json.dumps(_report()))
