"""What adapting without labels gains or loses at a site with one common class.

Each site is held out in turn. The model adapts to a sample of its images in which one class has a
given share, and is scored on all its images, weighted to the same shares.

Usage: python -m benchmarks.adapting DATA [--seeds N]
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from benchmarks.membership import MOST_VIEWS, Images, encode
from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import FEWEST_TO_ADAPT, find_shift
from fedsight.config import Settings
from fedsight.core.arrays import Integers, Vector
from fedsight.models.spec import ClassifierSpec

SHARES = (0.5, 0.7, 0.85, 0.95)
TRAINING_SHARE, MOST_IMAGES, FEWEST_OF_A_CLASS = 0.85, 150, 10


def mixes(counts: Integers) -> Iterator[tuple[str, Vector]]:
    """Yield the site's own class shares, even ones, and those with each class as the common one."""
    usable = counts >= FEWEST_OF_A_CLASS
    yield "As it is", counts / counts.sum()
    yield "Even", usable / usable.sum()
    for share in SHARES:
        for common in np.flatnonzero(usable):
            others = usable * (1 - share) / (usable.sum() - 1)
            yield f"{share:.0%}", np.where(np.arange(len(counts)) == common, share, others)


def gains(images: Images, seed: int) -> Iterator[tuple[str, float]]:
    """Yield each mix with the change in accuracy, for each held-out site."""
    images = images[np.random.default_rng(seed).permutation(len(images.labels))]
    place, sums = ClassifierSpec(frozen=True).head_input, {}
    for site, own in images.by_site():
        own = own[: int(TRAINING_SHARE * len(own.labels))]
        points = place(own.features)
        changes = (place(own.views) - points)[:MOST_VIEWS]
        sums[site] = discriminant.SiteSums.of(points, own.labels, own.num_classes, changes)
    for site in sums:
        others = [own for other, own in sums.items() if other != site]
        classes = discriminant.pool(others, [1] * len(others))
        head, own = discriminant.as_head(classes), images[np.flatnonzero(images.sites == site)]
        typical = discriminant.typical_of(head, classes.means, classes.held)
        logits = discriminant.logits(head, place(own.features))
        counts = np.bincount(own.labels, minlength=own.num_classes)
        for name, shares in mixes(counts):
            size = min(MOST_IMAGES, np.min(counts[shares > 0] / shares[shares > 0]))
            if size < FEWEST_TO_ADAPT:
                continue
            by_class = enumerate(np.ceil(size * shares).astype(int))
            sample = np.concatenate([np.flatnonzero(own.labels == c)[:n] for c, n in by_class])
            shift = find_shift(logits[sample], own.features[sample], typical)
            adapted = logits - shift.offset if shift else logits
            change = 1.0 * (adapted.argmax(axis=1) == own.labels)
            change -= logits.argmax(axis=1) == own.labels
            yield name, float(change @ (shares[own.labels] / counts[own.labels]))


def table(images: Images, seeds: int) -> Iterator[str]:
    """Yield a Markdown table of the mean change, its spread over the seeds, and the worst case."""
    found: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(seeds)])
    for seed in range(seeds):
        for name, gain in gains(images, seed):
            found[name][seed].append(gain)
    means = [list(map(np.mean, by_seed)) for by_seed in found.values()]
    yield f"| | {' | '.join(found)} |"
    yield f"|---|{'---:|' * len(found)}"
    yield f"| Mean | {' | '.join(f'{np.mean(m):+.3f} ± {np.std(m, ddof=1):.3f}' for m in means)} |"
    yield f"| Worst | {' | '.join(f'{np.min(by_seed):+.2f}' for by_seed in found.values())} |"


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Images at three sites or more.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default="")
    flags = parser.parse_args()
    images = encode(Settings.parse({"data": flags.data, "model": flags.model}))
    print(*table(images, flags.seeds), sep="\n")


if __name__ == "__main__":
    main()
