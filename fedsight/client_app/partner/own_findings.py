"""What a site finds out in a run and does not send: its own head, and warnings about its data.

They wait beside the site's file until its copy of the run arrives, which may be after a restart.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ConfigDict

from fedsight.artifacts import layout
from fedsight.artifacts.formats import Caution, RunResult, Versioned
from fedsight.artifacts.outputs import write_whole

FOLDER = "own-heads"


class OwnFindings(Versioned):
    """`head` is the content of a file of own heads. A held-out site has none."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    head: bytes | None
    cautions: list[Caution]

    def store(self, home: Path, class_means: NDArray[Any]) -> None:
        """Keep them for the run that has these class means."""
        path = _path(home, class_means)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write_whole(path, self.model_dump_json().encode())


def with_own_findings(home: Path, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files of the site's copy of a run, with all that the site kept for it."""
    if layout.STATISTICS not in files:
        return dict(files)
    path = _path(home, safetensors.numpy.load(files[layout.STATISTICS])["means"])
    if not path.exists():  # The site missed that part of the run.
        return dict(files)
    own = OwnFindings.model_validate_json(path.read_bytes())
    result = RunResult.model_validate_json(files[layout.RESULT])
    result.cautions = [*(result.cautions or ()), *own.cautions]
    added = {layout.RESULT: f"{result.model_dump_json(indent=2)}\n".encode()}
    return {**files, **added, **({layout.OWN_HEADS: own.head} if own.head else {})}


def _path(home: Path, class_means: NDArray[Any]) -> Path:
    return home / FOLDER / f"{hashlib.sha256(class_means.tobytes()).hexdigest()[:32]}.json"
