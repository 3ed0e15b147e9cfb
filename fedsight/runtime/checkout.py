"""The Flower home of a checkout, through which `flwr run . local-sim` works.

    python -m fedsight.runtime.checkout CHECKOUT env | stop
    python -m fedsight.runtime.checkout CHECKOUT superlink ARGUMENT... | simulation ARGUMENT...

env.sh and the Makefile call this. The checkout has a home and ports of its own, because Flower's
local SuperLink outlives a run and hands its folder and environment to all later ones.
"""

import os
import shlex
import sys
import sysconfig
import tomllib
import zlib
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from fedsight.runtime.environment import GUARDS, guarded_environment
from fedsight.runtime.flower_version import has_local_superlink
from fedsight.runtime.watchdog import ProcessFamily

# Below the range from which systems hand out ports to outgoing connections.
_FIRST_PORT, _PORTS = 20_000, 10_000


def shell_exports(checkout: Path) -> str:
    """Prepare the Flower home, and return the commands that point a shell at it."""
    home = _flower_home(checkout)
    (home / "bin").mkdir(parents=True, exist_ok=True)
    # A copy, not a link: Flower writes to this file, and flwr.toml is tracked.
    config, nodes = _connections(checkout)
    (home / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    _write_script(home / "bin" / "flwr", _flwr_with(nodes, config["superlink"].get("default")))

    # `flwr run` starts by name the program that starts Ray, so a wrapper on the PATH can guard it.
    program = "superlink" if has_local_superlink() else "simulation"
    wrapper = home / "bin" / f"flower-{program}"
    start = shlex.join([sys.executable, "-m", __spec__.name, str(checkout), program])
    _write_script(wrapper, f'exec {start} "$@"')

    port = _FIRST_PORT + zlib.crc32(os.fsencode(checkout)) % _PORTS
    variables = {name: value for name, value in GUARDS.items() if name.startswith("FLWR_")} | {
        "FLWR_HOME": str(home),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "PATH": os.pathsep.join((str(wrapper.parent), os.environ["PATH"])),
    }
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def exec_flower(program: str, checkout: Path, arguments: list[str]) -> None:
    """Replace this process with Flower's real program, guarded and working in the checkout."""
    environment = guarded_environment(_flower_home(checkout) / "home", os.environ)
    if program == "superlink":
        _pid_file(checkout).write_text(f"{os.getpid()} {psutil.Process().create_time()}")
    os.chdir(checkout)
    # By its full path, because the wrapper is on the PATH under the same name.
    real = str(Path(sysconfig.get_path("scripts"), f"flower-{program}"))
    os.execve(real, [real, *arguments], environment)


def stop_superlink(checkout: Path) -> str:
    """End the SuperLink that `flwr run` started for this checkout, and all that it started."""
    try:
        pid, started = _pid_file(checkout).read_text().split()
        superlink = psutil.Process(int(pid))
        # The system may have given the id to another process since.
        if abs(superlink.create_time() - float(started)) > 1:
            raise psutil.NoSuchProcess(superlink.pid)
        family = ProcessFamily(superlink.pid)
    except (FileNotFoundError, psutil.NoSuchProcess):
        return "This checkout has no SuperLink running."
    family.kill()
    _pid_file(checkout).unlink()
    return "Stopped this checkout's SuperLink."


def _connections(checkout: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Return flwr.toml as the installed Flower wants it, and the counts of nodes taken out."""
    config, nodes = tomllib.loads((checkout / "flwr.toml").read_text(encoding="utf-8")), {}
    for name, connection in config["superlink"].items():
        if isinstance(connection, dict) and connection.get("address") == ":local:":
            if not has_local_superlink():
                del connection["address"]  # Flower 1.26.1 simulates where there is none.
            elif connection.get("options", {}).keys() == {"num-supernodes"}:
                nodes[name] = int(connection.pop("options")["num-supernodes"])
    return config, nodes


def _flwr_with(nodes: dict[str, int], default: str | None) -> str:
    """Return a `flwr` that passes a connection's nodes by flag, as Flower deprecates `options`."""
    real = shlex.quote(str(Path(sysconfig.get_path("scripts"), "flwr")))
    cases = " ".join(f"{shlex.quote(name)}) nodes={count};;" for name, count in nodes.items())
    return (
        f'[ "$1" = run ] || exec {real} "$@"\n'
        f"shift; nodes={nodes.get(default or '', '')}\n"
        f"for word; do case $word in {cases} esac; done\n"
        'case "$*" in *--federation-config*.toml*) nodes=;; esac\n'  # A file must stand alone.
        f'exec {real} run ${{nodes:+--federation-config num-supernodes=$nodes}} "$@"'
    )


def _write_script(path: Path, body: str) -> None:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def _flower_home(checkout: Path) -> Path:
    return checkout / ".flwr"


def _pid_file(checkout: Path) -> Path:
    return _flower_home(checkout) / "superlink.pid"


if __name__ == "__main__":
    folder, action = Path(sys.argv[1]).resolve(), sys.argv[2]
    if action in ("superlink", "simulation"):
        exec_flower(action, folder, sys.argv[3:])
    else:
        print({"env": shell_exports, "stop": stop_superlink}[action](folder))
