"""The environment and the ports with which Flower and Ray keep to this machine."""

import os
import site
import socket
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedsight.core.files import USER_HOME_VARIABLE, absolute, cache_folder

LOOPBACK = "127.0.0.1"

GUARDS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    # Flower would otherwise install every dependency, PyTorch included, anew for each run.
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A Ray of its own, even where the user has a cluster running.
    "RAY_ADDRESS": "local",
    # Sites see the GPU even if the connection reserves none for them.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Ray would merge the progress lines of different sites.
    "RAY_DEDUP_LOGS": "0",
}
# Defaults, which the user's environment overrides.
TUNING = {
    # PyTorch frees each step's large tensors to the system, and huge pages are quicker to get back.
    "THP_MEM_ALLOC_ENABLE": "1",
    # NumPy's and SciPy's idle threads would spin on the cores that the other's need.
    "OPENBLAS_THREAD_TIMEOUT": "12",
}


def guarded_environment(private_home: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a SuperLink or a simulation, and all that it starts.

    Even with its usage statistics off, Ray asks the cloud metadata addresses where it runs,
    unless it finds ~/ray_bootstrap_config.yaml. So that the user's home folder stays as it is,
    these processes get another, which holds that file.
    """
    private_home.mkdir(parents=True, exist_ok=True)
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")

    cache = inherited.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    # What the user's home folder or working folder decides must stay where it is.
    pinned = {
        "XDG_CACHE_HOME": cache,  # Holds the models of Hugging Face and torchvision.
        USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "FEDSIGHT_CACHE": str(cache_folder()),
    }
    for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        if inherited.get(name):
            pinned[name] = str(absolute(Path(inherited[name])))

    if inherited.get("PYTHONPATH"):  # It may hold a site's factory, and the folder will change.
        folders = inherited["PYTHONPATH"].split(os.pathsep)
        pinned["PYTHONPATH"] = os.pathsep.join(str(absolute(Path(f))) for f in folders)

    no_proxy = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    direct = ",".join(filter(None, (LOOPBACK, "localhost", no_proxy)))
    return {
        **TUNING,
        **inherited,
        **pinned,
        **GUARDS,
        "HOME": str(private_home),
        "no_proxy": direct,
        "NO_PROXY": direct,
        # Flower starts its own commands by name, and the virtual environment may not be active.
        "PATH": os.pathsep.join((sysconfig.get_path("scripts"), inherited.get("PATH", os.defpath))),
    }


def scratch_environment(scratch: Path) -> dict[str, str]:
    """Return a guarded environment with both homes in `scratch`, and unbuffered output."""
    return guarded_environment(scratch / "home", os.environ) | {
        "FLWR_HOME": str(scratch / "flwr"),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }


def free_port() -> int:
    """Return a loopback port that nothing uses."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


@dataclass
class LocalPort:
    """The loopback port of a SuperLink or a SuperNode, by the private folder that describes it.

    TLS tells a caller that the port is its program's, and the secret does the reverse.
    """

    folder: Path

    def __post_init__(self) -> None:
        self.number_file = self.folder / "port"
        self.identity_file = self.folder / "server.pem"  # The port's certificate and key.
        self.authority_file = self.folder / "ca.crt"  # The certificate that signed it.
        self.secret_file = self.folder / "secret"

    @cached_property
    def number(self) -> int:
        """The port's number."""
        return int(self.number_file.read_text())

    @property
    def address(self) -> str:
        """The host and the port."""
        return f"{LOOPBACK}:{self.number}"
