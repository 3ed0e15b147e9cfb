"""The sides as commands, each with an empty cache, and the images that they get."""

import json
import math
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsight.runtime.environment import TUNING
from fedsight.runtime.resources import Allocation, Machine, share_out
from fedsight.runtime.simulation import federation_config

from .watching import Watch, watch

HERE = Path(__file__).resolve().parent
# What the stock app trains, and so what every side does.
MODEL = "timm/resnet18.a1_in1k"
# With fewer, a class could not be split into training and validation images.
_FEWEST_IN_A_CLASS = 3


@dataclass
class Bench:
    """Runs the sides on images from `source`, within `scratch`. The last site is held out."""

    source: Path
    scale: float
    machine: Machine
    scratch: Path
    peers: Path | None = None
    holdout: str | None = None
    watches: list[Watch] = field(default_factory=list)

    @property
    def sites(self) -> list[str]:
        """The names of all the sites, with any `holdout` last."""
        names = (path.name for path in self.source.iterdir() if path.is_dir())
        return sorted(names, key=lambda name: (name == self.holdout, name))

    @property
    def share(self) -> Allocation:
        """What fedsight gives a site by default. The other sides get the same."""
        return share_out(self.machine, len(self.sites) - 1)

    def images(self, share: float = 1) -> Path:
        """Return a new folder with some of each class."""
        root = self.new_folder()
        for folder in filter(Path.is_dir, self.source.glob("*/*")):
            target = root / folder.relative_to(self.source)
            target.mkdir(parents=True)
            files = sorted(folder.iterdir())
            count = max(math.ceil(len(files) * self.scale * share), _FEWEST_IN_A_CLASS)
            for path in files[:count]:
                shutil.copy(path, target)
        return root

    def new_folder(self) -> Path:
        """Return an empty folder."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def ours(self, data: Path, *flags: object) -> tuple[Watch, Any]:
        """Run `fedsight run`, with masks only if `flags` ask for them. Return its result too."""
        out = self.new_folder() / "run"
        arguments = ["run", "--data", data, "--out", out, "--no-secure-aggregation", *flags]
        cache = {"FEDSIGHT_CACHE": str(self.new_folder())}
        seen = self.python(["-m", "fedsight", *arguments], cache)
        return seen, json.loads((out / "result.json").read_text())

    def stock(self, data: Path, rounds: int, **config: object) -> Watch:
        """Run the stock app with more of its run config, and PyTorch's own memory settings."""
        config |= {"data": str(data), "holdout": self.sites[-1], "rounds": rounds}
        arguments = [
            *("-m", f"{__package__}.run_stock"),
            *map(json.dumps, (config, federation_config(len(self.sites) - 1, self.share))),
        ]
        return self.python(arguments, {"THP_MEM_ALLOC_ENABLE": "0"})

    def peer(self, name: str, data: Path, rounds: int, mode: str = "frozen") -> Watch:
        """Train a head, or follow the recipe, with a peer in its own environment."""
        python = Path(self.peers or "", name, "bin/python").absolute()
        command = [python, HERE / f"peers/{name}_app.py", data, self.sites[-1], rounds, mode]
        variables = {"PYTHONPATH": str(HERE / "stock"), "HF_HUB_OFFLINE": "1"}
        return self._watch(command, variables, self.new_folder())

    def passes(self, *arguments: object) -> dict[str, float]:
        """Time bare passes, with fedsight's memory settings."""
        seen = self.python(["-m", f"{__package__}.passes", *arguments], TUNING)
        return dict(json.loads(next(line for _, line in seen.lines if line.startswith("{"))))

    def python(self, arguments: list[Any], variables: dict[str, str]) -> Watch:
        """Run this Python."""
        return self._watch([sys.executable, *arguments], variables, None)

    def _watch(self, command: list[Any], variables: dict[str, str], folder: Path | None) -> Watch:
        seen = watch(list(map(str, command)), os.environ | variables, folder)
        self.watches.append(seen)
        shown = " ".join(str(word) for word in command[1:] if str(self.scratch) not in str(word))
        print(
            f"{seen.seconds:6.1f} s, {seen.other_cores:.2f} other cores: {shown}", file=sys.stderr
        )
        return seen
