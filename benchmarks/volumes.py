"""Ways to pool a case's frames, compared by cross-validation. No test image is read.

python benchmarks/volumes.py MANIFEST CELLS MODEL [IMAGE_SIZE]

MANIFEST lists volumes, with their patients and a test split. CELLS has a folder for each class of
blood cells. Of those, stacks are composed in which only one or two of 16 frames tell the class.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import StratifiedGroupKFold

from fedsight.algorithms.discriminant import SiteSums, as_head, pool
from fedsight.config.defaults import FRAMES
from fedsight.config.site_file import EncoderChoice
from fedsight.core.arrays import Matrix
from fedsight.datasets.catalogue import Indices
from fedsight.datasets.source import Source
from fedsight.datasets.sources.reading import read_data
from fedsight.models.device import as_pixels
from fedsight.models.embedding import embed
from fedsight.models.loading import load_encoder
from fedsight.models.spec import ClassifierSpec, EncoderSpec

POOLINGS: dict[str, Callable[[Matrix], Matrix]] = {
    "middle frame": lambda frames: frames[len(frames) // 2],
    "mean": lambda frames: frames.mean(0),
    "mean plus maximum": lambda frames: frames.mean(0) + frames.max(0),
    "mean beside maximum": lambda frames: np.r_[frames.mean(0), frames.max(0)],
}
REPEATS, STACKS = 2, 600


def compare(title: str, cases: Sequence[Matrix], labels: Indices, groups: Indices) -> None:
    """Print the closed-form head's accuracy under each pooling, over five folds of groups."""
    for name, pooling in POOLINGS.items():
        points = ClassifierSpec(frozen=True).head_input(np.stack(list(map(pooling, cases))))
        right = 0
        for seed in range(REPEATS):
            folds = StratifiedGroupKFold(shuffle=True, random_state=seed)
            for train, held in folds.split(points, labels, groups):
                sums = SiteSums.of(points[train], labels[train], labels.max() + 1, points[:0])
                head = as_head(pool([sums], [1]))
                logits = points[held] @ head["head.weight"].T + head["head.bias"]
                right += (logits.argmax(1) == labels[held]).sum()
        print(f"{title}, {name}: {right / REPEATS / len(labels):.3f} of {len(labels)}", flush=True)


@torch.inference_mode()
def main(manifest: str, cells: str, model: str, size: str = "224") -> None:
    """Compare the poolings on both sets."""
    encoder = load_encoder(
        EncoderSpec(EncoderChoice(encoder=model), int(size), True, frames=FRAMES)
    )
    view, catalogue = encoder.preprocessing, read_data(Source(Path(manifest)))
    volumes = catalogue.part(catalogue.images, "train")
    pixels = (as_pixels(view.read(path), encoder.device) for path in volumes.paths)
    cases = [encoder(view.normalise(frames)).numpy() for frames in pixels]
    compare("Volumes", cases, volumes.labels, volumes.groups)

    generator = np.random.default_rng(0)
    images = read_data(Source(Path(cells), "classes")).images
    images = images.take(generator.permutation(len(images))[:STACKS])
    features = embed(encoder, images.paths)
    common = np.bincount(images.labels).argmax()
    stacks: list[Matrix] = []
    labels, groups = [], []
    for number in range(STACKS):
        # The stacks of a group share cells, and those of two groups share none.
        group, label = number % 5, generator.choice(np.unique(images.labels))
        is_own = np.arange(len(images)) % 5 == group
        usual, odd = (features[is_own & (images.labels == each)] for each in (common, label))
        count = generator.integers(1, 3)
        stack = np.r_[generator.choice(odd, count), generator.choice(usual, FRAMES - count)]
        stacks.append(stack[generator.permutation(FRAMES)])
        labels.append(label)
        groups.append(group)
    compare("Composed stacks", stacks, np.array(labels), np.array(groups))


if __name__ == "__main__":
    main(*sys.argv[1:])
