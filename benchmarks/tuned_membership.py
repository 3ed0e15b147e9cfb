"""What `membership.py` measures, for two whole runs of `--tune full`.

One run trains on the members, and one on the reference. DATA is a folder of site/class/image. Give
the same command again to go on after a break.

Usage: python -m benchmarks.tuned_membership DATA OUT [--images N] [--seed N]
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.membership import Images, closeness, from_a_head, highest_auc_of
from benchmarks.new_site import command
from fedsight.algorithms import discriminant
from fedsight.core.arrays import Features, Matrix
from fedsight.runs.model import load_stored_model

# A run needs some images to validate and to test.
KEPT_BACK = 60


def train(run: Path, images: Sequence[Path], spare: Sequence[Path], seed: int) -> None:
    """Tune on exactly these images."""
    splits = {"train": images, "val": spare[:KEPT_BACK], "test": spare[KEPT_BACK:][:KEPT_BACK]}
    with run.with_suffix(".csv").open("w", newline="") as sheet:
        rows = csv.writer(sheet)
        rows.writerow(["path", "label", "site", "split"])
        for split, paths in splits.items():
            rows.writerows([path, path.parts[-2], path.parts[-3], split] for path in paths)
    command(run, "run", "--data", sheet.name, "--tune", "full", "--seed", seed, "--resume")


def scores(run: Path, trained_on: Sequence[Path], known: Sequence[Path]) -> dict[str, Matrix]:
    """Score the known images by the run folder, and by the totals that the sites add up."""
    model = load_stored_model(run, None, "auto")

    def described(paths: Sequence[Path], features: Features) -> Images:
        points = model.head.points(features)
        labels = np.array([model.classes.index(path.parts[-2]) for path in paths])
        _, sites = np.unique([path.parts[-3] for path in paths], return_inverse=True)
        return Images(points, points, labels, sites, len(model.classes))

    # The images stand in for their altered views too, which favours the attack.
    members = described(trained_on, model.features_of(trained_on))
    sums = [
        discriminant.SiteSums.with_views(own.features, own.views, own.labels, own.num_classes)
        for _, own in members.by_site()
    ]
    features = model.features_of(known)
    images = described(known, features)
    folder = from_a_head(model.head.logits(features), images, model.head.typical)
    totals = closeness(discriminant.pool(sums, [1] * len(sums)), images.features, images.labels)
    return {"The run folder": folder, "The totals": np.vstack([folder, totals])}


def main() -> None:
    """Print the highest AUC of each party."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=400, help="How many to train on.")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    paths = sorted(flags.data.resolve().glob("*/*/*"))
    paths = [paths[index] for index in np.random.default_rng(flags.seed).permutation(len(paths))]
    size = min(flags.images, len(paths) * 3 // 10)
    members, others, reference = (paths[i * size : (i + 1) * size] for i in range(3))
    found = []
    for name, images in (("members", members), ("reference", reference)):
        train(flags.out / name, images, paths[3 * size :], flags.seed)
        found.append(scores(flags.out / name, images, members + others))
    for party in found[0]:
        print(f"{party}: {highest_auc_of(found[0][party], found[1][party], size):.3f}")


if __name__ == "__main__":
    main()
