"""Compare LoRA with a head alone, and GA with equal weights, on a sample that suits a CPU.

    python benchmarks/tuning.py DATA search|lora [--minutes N]

DATA holds pacs/ and blood-cells/. Each run is added to tuning.csv, beside this file, and those that
are there are not repeated. The search, which chooses LoRA's defaults, sees no test image.
"""

import argparse
import csv
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from fedsight.config import Settings
from fedsight.core.seeds import derive_generator
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import Federation
from fedsight.datasets.partition import sample_in_proportion
from fedsight.experiments.ga.trial import ReplyCache, run_trial, without_test_images
from fedsight.runs.data import federation_of

SCORES = Path(__file__).with_name("tuning.csv")
COLUMNS = (
    *("study", "data", "holdout", "seed", "recipe"),
    *("validation accuracy", "validation loss", "held-out accuracy", "largest upload"),
)
SITES = {
    "blood-cells": ("barcelona", "bccd", "cellavision", "jiangxi"),
    "pacs": ("art_painting", "cartoon", "photo", "sketch"),
}
# The most images that a site keeps of each split.
TRAIN, VALIDATION, TEST = 96, 24, 200
SEEDS = 1

COMMON = "model=facebook/dinov2-small image-size=84 validation-fraction=0.25 device=cpu"
AUGMENT = {"blood-cells": "flip,rotate,zoom,stain", "pacs": "flip"}
HEAD, LORA, EQUAL = "tune=head", "tune=lora rounds=4", "step-size=0"


@dataclass(frozen=True)
class Fold:
    """Recipes that are compared on the same images."""

    data: str
    holdout: str
    seed: int
    recipes: tuple[str, ...]


def folds_of(study: str) -> Iterator[Fold]:
    """Yield a study's folds, a seed at a time."""
    if study == "search":
        rates = tuple(f"tune=lora rounds=3 learning-rate={rate}" for rate in (0.0003, 0.001))
        yield from (Fold(data, sites[2], 0, rates) for data, sites in SITES.items())
        return
    for seed, data in product(range(SEEDS), SITES):
        recipes = (HEAD, LORA, f"{LORA} {EQUAL}") if data == "blood-cells" else (HEAD, LORA)
        yield from (Fold(data, site, seed, recipes) for site in SITES[data])


def sample_of(federation: Federation, seed: int) -> Federation:
    """Return the federation with fewer images, in their classes' proportions."""

    def some(images: ImageSet, most: int, site: str) -> ImageSet:
        if len(images) <= most:
            return images
        generator = derive_generator(seed, "sample", site)
        share = (most + 0.5) / len(images)
        return images.take(sample_in_proportion(images.labels, share, generator))

    sites = (
        replace(
            site,
            train=some(site.train, TRAIN, site.name),
            validation=some(site.validation, VALIDATION, site.name),
            test=some(site.test, TEST, site.name),
        )
        for site in federation.sites
    )
    return replace(federation, sites=tuple(sites))


def score(root: Path, study: str, fold: Fold, recipe: str, cache: ReplyCache) -> list[object]:
    """Return the last four columns."""
    augment = "none" if HEAD in recipe else AUGMENT[fold.data]
    changes = dict(pair.split("=") for pair in f"{COMMON} augment={augment} {recipe}".split())
    place = {"data": root / fold.data, "holdout": fold.holdout, "seed": fold.seed}
    settings = Settings.parse(place | changes)
    federation = sample_of(federation_of(settings), fold.seed)
    trial = run_trial(
        settings, without_test_images(federation) if study == "search" else federation, cache
    )
    validation, accuracy = trial.selected.kept.validation, trial.selected.accuracy
    figures = (validation.accuracy, validation.loss, accuracy)
    upload = trial.largest_upload
    return [*("" if figure is None else round(figure, 4) for figure in figures), upload]


def run_study(root: Path, study: str, minutes: float) -> None:
    """Score the folds that are not in the file, and begin none once the time is up."""
    deadline = time.monotonic() + 60 * minutes
    if not SCORES.exists():
        SCORES.write_text(",".join(COLUMNS) + "\n")
    done = {tuple(row[:5]) for row in csv.reader(SCORES.read_text().splitlines())}
    for fold in folds_of(study):
        if time.monotonic() > deadline:
            return
        # GA and equal weights begin with the same two rounds.
        caches: dict[str, ReplyCache] = {}
        for recipe in fold.recipes:
            key = (study, fold.data, fold.holdout, str(fold.seed), recipe)
            if key not in done:
                cache = caches.setdefault(recipe.removesuffix(f" {EQUAL}"), ReplyCache())
                row = (*key, *score(root, study, fold, recipe, cache))
                print(*row, sep=" | ", flush=True)
                with SCORES.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="LoRA against a head alone.")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("study", choices=("search", "lora"))
    parser.add_argument("--minutes", type=float, default=math.inf)
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    run_study(arguments.data, arguments.study, arguments.minutes)
