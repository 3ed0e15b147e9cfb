"""Measure several findings on mosaics of real images, against a pooled logistic regression.

    python -m benchmarks.findings DATA OUT [--seed 0] [more flags of `fedsight run`]

DATA is <site>/<class>/<image>. A mosaic has four of one site's images, and their classes are its
findings. OUT gets the mosaics, and a sheet and a run for each way of labelling them.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score

from fedsight.cli import main as fedsight
from fedsight.core.seeds import derive_generator
from fedsight.runs.model import load_stored_model
from fedsight.runs.reading import read_result

Row = dict[str, Any]

TILE = 64
# Each site's mosaics. Its images are divided in the same proportions, so no two splits share one.
SPLITS = {"train": 300, "val": 50, "test": 150}
# The chance that a tile is of the class after the last tile's, which makes findings go together.
FOLLOWS = 0.3


def compose(site: Path, classes: list[str], out: Path, seed: int) -> Iterator[Row]:
    """Write a site's mosaics, and yield their rows. Class k is k times as rare as the first."""
    generator, shares = derive_generator(seed, site.name), np.array([*SPLITS.values()])
    files = sorted(site.glob("*/*"))
    split_of = generator.choice([*SPLITS], len(files), p=shares / shares.sum())
    for split, count in SPLITS.items():
        own = [file for file, drawn in zip(files, split_of, strict=True) if drawn == split]
        pools = [[file for file in own if file.parent.name == name] for name in classes]
        chances = np.array([bool(pool) / rank for rank, pool in enumerate(pools, 1)])
        for number in range(count):
            mosaic, drawn = Image.new("RGB", (2 * TILE, 2 * TILE)), list[int]()
            for corner in generator.permutation(4).tolist():
                label = generator.choice(len(classes), p=chances / chances.sum())
                after = (drawn[-1] + 1) % len(classes) if drawn else label
                drawn.append(after if pools[after] and generator.random() < FOLLOWS else label)
                with Image.open(generator.choice(np.array(pools[drawn[-1]]))) as image:
                    tile = image.convert("RGB").resize((TILE, TILE))
                mosaic.paste(tile, (corner % 2 * TILE, corner // 2 * TILE))
            mosaic.save(out / (name := f"{site.name}-{split}-{number}.png"))
            found = {finding: int(label in drawn) for label, finding in enumerate(classes)}
            yield {"path": name, "site": site.name, "split": split, **found}


def with_half(rows: list[Row], classes: list[str], splits: list[str]) -> list[Row]:
    """Leave each site every other finding in some splits. Neighbours get different halves."""
    sites = dict.fromkeys(row["site"] for row in rows)
    blanks = {
        site: dict.fromkeys(classes[number % 2 :: 2], "") for number, site in enumerate(sites)
    }
    return [row | blanks[row["site"]] if row["split"] in splits else row for row in rows]


def pooled_regression(run: Path, rows: list[Row], classes: list[str]) -> float:
    """Return the macro AUROC of a regression on all the sites' features, with a tuned penalty."""
    model, splits = load_stored_model(run, None, "auto"), np.array([row["split"] for row in rows])
    points = model.head.points(model.features_of([run.parent / row["path"] for row in rows]))
    train, test, areas = splits == "train", splits == "test", []
    for labels in np.array([[row[name] for row in rows] for name in classes]):
        regression = LogisticRegressionCV(Cs=np.logspace(-2, 2, 5), cv=3, scoring="roc_auc")
        regression.set_params(max_iter=1000).fit(points[train], labels[train])
        areas.append(roc_auc_score(labels[test], regression.decision_function(points[test])))
    return fmean(areas)


def main() -> None:
    """Print each run's macro AUROC, and each site's with its own head and alone."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    flags, more = parser.parse_known_args()
    sites = sorted(path for path in flags.data.iterdir() if path.is_dir())
    classes = sorted({path.name for site in sites for path in site.iterdir()})
    flags.out.mkdir(parents=True)
    whole = [row for site in sites for row in compose(site, classes, flags.out, flags.seed)]
    sheets = {
        "all": whole,
        "half-tested-on-all": with_half(whole, classes, ["train", "val"]),
        "half": with_half(whole, classes, [*SPLITS]),
    }
    lines = []
    for name, sheet in sheets.items():
        with (data := flags.out / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(sheet[0]), *(row.values() for row in sheet)])
        call = ["--data", data, "--out", flags.out / name, "--label-columns", ",".join(classes)]
        if fedsight(["run", "--tune", "head", *map(str, call), *more]):
            raise SystemExit(1)
        result = read_result(flags.out / name)
        lines.append(f"{name}: {result.macro_auroc:.3f}")
        lines += [
            f"  {site}: alone {own.alone_accuracy:.3f}, own head {own.own_accuracy:.3f}, {own.gain}"
            for site, own in result.per_site.items()
        ]
    pooled = pooled_regression(flags.out / "all", whole, classes)
    print(*lines, f"Pooled logistic regression: {pooled:.3f}", sep="\n")


if __name__ == "__main__":
    main()
