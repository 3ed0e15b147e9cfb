"""What the operator's commands and the ServerApp tell each other, through the server's kit.

Flower hands a run config to every site, so the server's paths go this way instead. The ServerApp
writes back where its run stands.
"""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fedsight.config import RunConfig
from fedsight.deployment import kits
from fedsight.runs.sharing import LOCAL, without_paths

_SUBMITTED = f"{kits.FLOWER_SCRATCH}/submitted"


class RunStatus(kits.KitFile):
    """What the running run waits for. It writes this for `fedsight status`."""

    FILE_NAME = f"{kits.FLOWER_SCRATCH}/run.toml"
    KIT = "the kit of a running server"

    folder: str
    step: str
    to_connect: tuple[str, ...] = ()
    to_approve: tuple[str, ...] = ()
    to_answer: tuple[str, ...] = ()


def for_the_sites(kit: Path, config: RunConfig) -> RunConfig:
    """Keep a run config in the server's kit, and return it without its paths.

    The new `out` is TICKET/NAME: the ticket finds the kept config, and sites know the run by name.
    """
    ticket = secrets.token_hex(8)
    (kit / _SUBMITTED).mkdir(0o700, parents=True, exist_ok=True)
    kits.write_file(kit / _SUBMITTED / ticket, json.dumps(config).encode())
    lists = {"encoders": str(config["encoders"]).split(",")} if "encoders" in config else {}
    hidden = without_paths(config | lists)
    for key in hidden.keys() & {"model", "encoders"}:
        # A site must still see that a model is a folder or a file, since it then needs a copy.
        names = hidden[key] if key in lists else [hidden[key]]
        hidden[key] = ",".join(
            f"./{PurePosixPath(name).name}" if name.startswith(LOCAL) else name for name in names
        )
    return hidden | {"out": f"{ticket}/{PurePosixPath(str(config['out'])).name}"}


def as_submitted(kit: Path, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undo `for_the_sites`. A run config that came another way stays as it is."""
    kept = kit / _SUBMITTED / PurePosixPath(str(config.get("out", ""))).parent.name
    return json.loads(kept.read_bytes()) if kept.is_file() else config
