"""A Ray cluster that the user has started, in place of a Ray of the run's own.

    python -m fedsight.launch.cluster

prints the resources of each node of the cluster at RAY_ADDRESS.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from fedsight.errors import InputError, first_line
from fedsight.launch.environment import guarded_environment
from fedsight.launch.sharing import Machine

_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 60
_MARK = "nodes: "
# A run's own Ray is kept to loopback and to a scratch folder. A cluster's is the user's affair.
_THE_USERS_OWN = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_TMPDIR")


def joining(address: str, environment: dict[str, str]) -> dict[str, str]:
    """Change a guarded environment so that Ray joins the cluster whose head is at `address`."""
    joined = {name: value for name, value in environment.items() if name not in _THE_USERS_OWN}
    joined |= {name: os.environ[name] for name in _THE_USERS_OWN if name in os.environ}
    if (token := Path.home() / ".ray" / "auth_token").is_file():  # The environment moves HOME.
        joined.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    return joined | {"RAY_ADDRESS": address}


def survey_cluster(address: str, use_gpus: bool) -> list[Machine]:
    """Return the nodes that can play sites. Ray is asked in a process that can be given up on."""
    _require_listening(address)
    with tempfile.TemporaryDirectory(prefix="fedsight-") as home:
        try:
            asked = subprocess.run(
                [sys.executable, "-m", __name__],
                env=joining(address, guarded_environment(Path(home), os.environ)),
                capture_output=True,
                errors="replace",
                timeout=_SECONDS_TO_ANSWER,
            )
        except subprocess.TimeoutExpired:
            raise _unusable(address, "it does not answer as Ray's head would") from None
    answers = [line for line in asked.stdout.splitlines() if line.startswith(_MARK)]
    if not answers:
        raise _unusable(address, asked.stderr.strip().rpartition("\n")[2].rstrip("."))
    machines = [
        Machine(int(node["CPU"]), int(node.get("GPU", 0)) if use_gpus else 0)
        for node in json.loads(answers[0].removeprefix(_MARK))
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


if __name__ == "__main__":
    import ray

    ray.init()
    print(_MARK + json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))  # type: ignore[no-untyped-call]
