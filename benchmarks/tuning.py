"""Compare LoRA with a head alone, on a sample that suits a CPU.

    python -m benchmarks.tuning DATA [--augment flip,rotate,zoom,stain]

Each site is held out in turn. docs/results.md uses that augmentation for the blood cells.
"""

import argparse
import logging
from dataclasses import replace
from statistics import fmean

from fedsight.config import Settings
from fedsight.core.seeds import derive_generator
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import Federation
from fedsight.datasets.partition import sample_in_proportion
from fedsight.experiments.ga_trial import run_trial
from fedsight.runs.data import catalogue_of, federation_of

# The most images that a site keeps of each split.
TRAIN, VALIDATION, TEST = 96, 24, 200
COMMON = {"model": "facebook/dinov2-small", "image-size": 84, "validation-fraction": 0.25}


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


def main() -> None:
    """Print each recipe's accuracy at each held-out site, and their mean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Images at three sites or more.")
    parser.add_argument("--augment", default="flip")
    flags = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    common = Settings.parse({"data": flags.data, **COMMON})
    lora = common.changed(tune="lora", base="fedavg", rounds=4, augment=flags.augment)
    for name, recipe in {"The head alone": common, "LoRA": lora}.items():
        scores = []
        for site in catalogue_of(common).sites:
            settings = recipe.changed(holdout=site)
            trial = run_trial(settings, sample_of(federation_of(settings), settings.seed))
            scores.append(trial.selected.accuracy or 0)
            print(f"{name}, {site} held out: {scores[-1]:.3f}", flush=True)
        print(f"{name}, mean: {fmean(scores):.3f}")


if __name__ == "__main__":
    main()
