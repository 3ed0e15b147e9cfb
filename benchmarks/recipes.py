"""Score candidate recipes on the training sites' validation images, and on nothing else.

    python benchmarks/recipes.py PACS frozen|fine-tuned|size

Each score is added to recipes.csv, beside this file. Those that are there are not repeated.
"""

import argparse
import csv
import logging
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from fedsight.config import Settings
from fedsight.experiments.ga.trial import run_trial, without_test_images
from fedsight.runs.data import federation_of

SCORES = Path(__file__).with_name("recipes.csv")
COLUMNS = ("search", "candidate", "holdout", "seed", "validation accuracy", "validation loss")

# Spelled out, so that a candidate means the same after the defaults have changed.
REFERENCE = (
    "validation-fraction=0.3 learning-rate=0.01 learning-rate-drop=1 freeze-batchnorm=true "
    "augment=flip head-rounds=0 whole-image=false average-rounds=1 gap-images=validation "
    "base=fedavg tune=full step-damping=false"
)


@dataclass(frozen=True)
class Search:
    """Candidates as changes to a common recipe, and the folds in which each is scored."""

    common: str
    candidates: tuple[str, ...]
    holdouts: tuple[str, ...] = ("sketch",)
    seeds: int = 1


SEARCHES = {
    "frozen": Search(
        "model=facebook/dinov2-small tune=head rounds=20",
        (
            "",
            "learning-rate=0.003",
            "learning-rate=0.03",
            "learning-rate=0.1",
            "learning-rate-drop=0.75",
            "average-rounds=5",
            "gap-images=training",
            "learning-rate=0.03 average-rounds=5",
            "learning-rate=0.03 learning-rate-drop=0.75",
            "learning-rate=0.03 rounds=40",
            "learning-rate=0.03 weight-decay=0.005",
            "whole-image=true",
            "whole-image=true learning-rate=0.03",
        ),
        holdouts=("art_painting", "cartoon", "photo", "sketch"),
        seeds=2,
    ),
    "fine-tuned": Search(
        "model=timm/resnet18.a1_in1k image-size=64 rounds=4",
        (
            "",
            "head-rounds=10",
            "head-rounds=10 freeze-batchnorm=false",
            "head-rounds=10 learning-rate=0.003",
            "head-rounds=10 whole-image=true",
            "head-rounds=10 augment=crop,flip",
            "head-rounds=10 augment=crop,flip,jitter,greyscale",
            "head-rounds=10 augment=none",
            "head-rounds=10 average-rounds=2",
            "head-rounds=10 learning-rate-drop=0.75",
            "head-rounds=10 gap-images=training",
        ),
    ),
    # More pixels against more rounds, at about the same cost.
    "size": Search(
        "model=timm/resnet18.a1_in1k head-rounds=10 learning-rate-drop=0.75",
        (
            "image-size=96 rounds=8",
            "image-size=128 rounds=4",
            "image-size=160 rounds=3 learning-rate-drop=0.6",
        ),
    ),
}


def score(data: Path, recipe: str, holdout: str, seed: int) -> tuple[float, float]:
    """Return the kept model's validation accuracy and loss."""
    changes = dict(pair.split("=") for pair in f"{REFERENCE} {recipe}".split())
    settings = Settings.parse({"data": data, "holdout": holdout, "seed": seed, **changes})
    kept = run_trial(settings, without_test_images(federation_of(settings))).selected.kept
    return round(kept.validation.accuracy, 4), round(kept.validation.loss, 4)


def run_search(data: Path, name: str) -> None:
    """Score each of a search's candidates in each fold."""
    search = SEARCHES[name]
    if not SCORES.exists():
        SCORES.write_text(",".join(COLUMNS) + "\n")
    for candidate, holdout, seed in product(
        search.candidates, search.holdouts, range(search.seeds)
    ):
        key = (name, candidate or "reference", holdout, str(seed))
        if key not in {tuple(row[:4]) for row in csv.reader(SCORES.read_text().splitlines())}:
            row = (*key, *score(data, f"{search.common} {candidate}", holdout, seed))
            print(*row, sep=" | ", flush=True)
            with SCORES.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Validation scores of candidate recipes on PACS.")
    parser.add_argument("data", type=Path, metavar="PACS")
    parser.add_argument("search", choices=SEARCHES)
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    run_search(arguments.data, arguments.search)
