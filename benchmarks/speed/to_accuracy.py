"""The CPU time in which fedsight and other frameworks reach an accuracy at a held-out site.

fedsight is timed over whole commands, with masks, its test and its report. The others follow
stock/stock_app/recipe.py, and are timed to the end of each round, with no test. Every time counts
from the start of the command, over all its processes. `python -m benchmarks.speed --help` says
how to install the peers. Give the same command again to go on after a break.
"""

import argparse
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from fedsight.models.device import choose_device
from fedsight.models.hub import model_folder
from fedsight.runtime.resources import Machine, usable_cores

from .sides import MODEL, Bench
from .stock.stock_app.recipe import HEAD_ROUNDS, SIZE, TUNING_ROUNDS
from .watching import Watch

Points = list[tuple[float, float]]  # CPU seconds, and the accuracy at the held-out site.

TARGETS = (0.35, 0.45, 0.55)
_FEWEST_IN_A_CLASS, _MOST_IN_A_CLASS = 10, 75
_OUR_ROUNDS = (2, TUNING_ROUNDS)
_STYLES = {
    "fedsight, frozen": ("#0072B2", "D"),
    "fedsight, tuned": ("#0072B2", "o"),
    "Stock Flower": ("#E69F00", ".-"),
    "FL4Health": ("#CC79A7", ".-"),
    "NVIDIA FLARE": ("#009E73", ".-"),
}


def sample(data: Path, root: Path) -> Path:
    """Copy the first images of each class that every site has enough of."""
    files = {folder: sorted(folder.iterdir()) for folder in data.glob("*/*/")}
    rare = {folder.name for folder, paths in files.items() if len(paths) < _FEWEST_IN_A_CLASS}
    for folder, paths in files.items():
        if folder.name not in rare:
            target = root / folder.relative_to(data)
            target.mkdir(parents=True)
            for path in paths[:_MOST_IN_A_CLASS]:
                shutil.copy(path, target)
    return root


def sides(bench: Bench) -> dict[str, Callable[[], Points]]:
    """Return the way to measure each side."""
    data, rounds = bench.source, HEAD_ROUNDS + TUNING_ROUNDS

    def ours(*flags: object) -> tuple[float, float]:
        common = ("--model", MODEL, "--image-size", SIZE, "--holdout", bench.holdout)
        seen, result = bench.ours(data, *common, "--secure-aggregation", *flags)
        return seen.cpu_seconds_at(seen.seconds), result["accuracy"]

    def tuned() -> Points:
        flags = ("--tune", "full", "--augment", "flip,rotate,zoom,recolour,blur")  # The recipe's.
        return [ours(*flags, "--rounds", count) for count in _OUR_ROUNDS]

    def peer(name: str) -> Points:
        return _by_round(bench.peer(name, data, rounds, "recipe"))

    return {
        "fedsight, frozen": lambda: [ours("--tune", "head")],
        "fedsight, tuned": tuned,
        "Stock Flower": lambda: _by_round(bench.stock(data, rounds, task="recipe", bf16=True)),
        "FL4Health": partial(peer, "fl4health"),
        "NVIDIA FLARE": partial(peer, "nvflare"),
    }


def _by_round(seen: Watch) -> Points:
    scores = re.findall(r"Held out, round (\d+): ([\d.]+)", "".join(text for _, text in seen.lines))
    return [(seen.cpu_seconds_at(seen.end_of_round(int(n))), float(score)) for n, score in scores]


def time_to(target: float, points: Points) -> float:
    """Return the first time at which the accuracy was reached, or infinity."""
    return min((seconds for seconds, accuracy in points if accuracy >= target), default=math.inf)


def plot(measured: Mapping[str, Points], holdout: str) -> Figure:
    """Draw a mark for each of our commands, and a line through each other side's rounds."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for target in TARGETS:
        axes.axhline(target, color="0.75", linewidth=0.8, linestyle=":")
    for name, points in measured.items():
        colour, style = _STYLES[name]
        axes.plot(*zip(*points, strict=True), style, color=colour, label=name, markersize=8)
    axes.set(xlabel="CPU seconds from the start", ylabel=f"Accuracy at {holdout}", xlim=0)
    axes.set_title("One seed. The dotted lines are the targets.", loc="left", fontsize="medium")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    """Measure the sides that OUT lacks, print a row for each, and draw them."""
    parser = argparse.ArgumentParser(f"python -m {__package__}.to_accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of site/class/image.")
    parser.add_argument("holdout", help="One of its sites.")
    parser.add_argument("peers", type=Path, help="Holds the environments fl4health and nvflare.")
    parser.add_argument("out", type=Path, help="A folder for the figures and the plot.")
    given = parser.parse_args()
    if not (given.data / given.holdout).is_dir():
        parser.error(f"{given.data} has no site named {given.holdout}")
    if choose_device("auto").type != "cpu":
        parser.error("this compares CPU time, so hide the GPU, as with CUDA_VISIBLE_DEVICES=")
    model_folder(MODEL)  # No side is timed while it downloads.
    given.out.mkdir(parents=True, exist_ok=True)
    stored = given.out / f"{given.holdout}.json"
    measured: dict[str, Points] = json.loads(stored.read_text()) if stored.exists() else {}

    print("CPU seconds to", *TARGETS, sep="\t")
    with tempfile.TemporaryDirectory(prefix="fedsight-speed-") as scratch:
        data, machine = sample(given.data, Path(scratch, "data")), Machine(usable_cores(), 0)
        bench = Bench(data, 1, machine, Path(scratch), given.peers, given.holdout)
        for name, measure in sides(bench).items():
            measured[name] = measured.get(name) or measure()
            stored.write_text(json.dumps(measured))
            times = (f"{time_to(target, measured[name]):.0f}" for target in TARGETS)
            print(name, *times, sep="\t", flush=True)
    plot(measured, given.holdout).savefig(stored.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main()
