"""The default run's accuracy at a site that took no part: as it is, adapted, and with 25 labels.

Each site of DATA, a folder of site/class/image, is held out in turn. Give the same command again
to go on after a break. Any further flags go to `fedsight run`.

Usage: python -m benchmarks.new_site DATA OUT [--seeds N] [FLAG...]
"""

import argparse
import shutil
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from fedsight import cli
from fedsight.runs.formats import RunResult
from fedsight.runs.reading import read_result

LABELS, MOST_SCORED = 25, 300
COLUMNS = ("accuracy", "balanced", "adapted", "25 labels", "own less alone", "tuned")


def command(folder: Path, *words: object) -> RunResult:
    """Run a fedsight command that writes this folder, unless it has finished already."""
    if not (folder / "result.json").exists():
        with (
            folder.with_suffix(".log").open("a") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            if status := cli.main([*map(str, words), "--out", str(folder)]):
                raise SystemExit(f"Exit status {status}. See {log.name}.")
    return read_result(folder)


def with_labels(run: Path, site: Path, seed: int) -> float | None:
    """Adapt to a few images of the site, drawn at random, and score some of its others."""
    paths = sorted(site.glob("*/*"))
    order = np.random.default_rng(seed).permutation(len(paths))
    labelled, scored = (run.with_name(f"{run.name}-{part}-images") for part in ("few", "other"))
    for folder, part in ((labelled, order[:LABELS]), (scored, order[LABELS:][:MOST_SCORED])):
        for path in (paths[index] for index in part):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / path.parent.name)
    adapted = run.with_name(f"{run.name}-adapted")
    command(adapted, "adapt", run, labelled)
    return command(run.with_name(f"{run.name}-scored"), "evaluate", adapted, scored).accuracy


def measure(site: Path, seed: int, out: Path, flags: Sequence[str]) -> list[float | None]:
    """Return the `COLUMNS` of one run."""
    run = out / f"{site.name}-{seed}"
    fold = ("--data", site.parent, "--holdout", site.name, "--seed", seed, "--resume")
    result = command(run, "run", *fold, *flags)
    gains = [member.gain.value for member in result.per_site.values() if member.gain]
    return [
        result.accuracy,
        result.balanced_accuracy,
        result.adapted_accuracy,
        with_labels(run, site, seed),
        float(np.mean(gains)),
        float(result.choice.candidate != "frozen") if result.choice else None,
    ]


def main() -> None:
    """Print a row for each run, and the mean over the sites with its spread over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    own, flags = parser.parse_known_args()
    own.out.mkdir(parents=True, exist_ok=True)
    sites = sorted(path for path in own.data.iterdir() if path.is_dir())
    figures = np.empty((own.seeds, len(sites), len(COLUMNS)))
    print("site, seed", *COLUMNS, sep="\t")
    for seed, index in np.ndindex(own.seeds, len(sites)):
        figures[seed, index] = np.array(measure(sites[index], seed, own.out, flags), float)
        print(f"{sites[index].name}, {seed}", *figures[seed, index].round(3), sep="\t", flush=True)
    by_seed = figures.mean(axis=1)
    print("mean", *by_seed.mean(axis=0).round(3), sep="\t")
    if own.seeds > 1:
        print("deviation", *by_seed.std(axis=0, ddof=1).round(3), sep="\t")


if __name__ == "__main__":
    main()
