"""Compare frozen encoders by their accuracy at a held-out site, and by their cost.

    python benchmarks/encoders.py DATA [MODEL ...]

DATA holds pacs/ and blood-cells/. Every encoder gets the same sample of each site's images.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from statistics import mean, stdev

import torch

from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.seeds import derive_generator
from fedsight.datasets.federation import plan_federation
from fedsight.experiments.ga.trial import run_trial
from fedsight.models.embedding import batch_size_of, encode_batch
from fedsight.models.loading import load_encoder
from fedsight.models.spec import EncoderSpec

MODELS = (
    *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"),
    *("facebook/dinov2-small", "facebook/dinov2-base"),
    *("google/vit-base-patch16-224", "google/siglip-base-patch16-224"),
)
IMAGES_PER_SITE, SEEDS = 80, 3


def link_sample(data: Path, sample: Path) -> None:
    """Fill a folder with links to some of each site's images."""
    for site in sorted(filter(Path.is_dir, data.iterdir())):
        images = sorted(site.glob("*/*"))
        for index in derive_generator(0, site.name).permutation(len(images))[:IMAGES_PER_SITE]:
            link = sample / images[index].relative_to(data)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(images[index].resolve())


def held_out_accuracy(data: Path, model: str, seed: int) -> float:
    """Return the mean over the sites of the default recipe's accuracy without that site."""
    accuracies = []
    for site in sorted(data.iterdir()):
        recipe = {"model": model, "tune": "head", "seed": seed, "device": "cpu"}
        settings = Settings.parse({"data": data, "holdout": site.name, **recipe})
        accuracies.append(run_trial(settings, plan_federation(settings)).selected.accuracy or 0)
    return mean(accuracies)


def cost(model: str) -> str:
    """Return the size of the weights, and one core's time for an image in the best of 3 batches."""
    spec = EncoderSpec(EncoderChoice(encoder=model), precision="auto")
    encoder = load_encoder(spec).place_on(torch.device("cpu"))
    size, threads, seconds = encoder.preprocessing.size, torch.get_num_threads(), []
    torch.set_num_threads(1)
    for pixels in torch.rand(3, batch_size_of(encoder), 3, size, size):
        start = time.process_time()
        encode_batch(encoder, pixels)
        seconds.append((time.process_time() - start) / len(pixels))
    torch.set_num_threads(threads)
    megabytes = sum(values.nbytes for values in encoder.parameters()) / 1e6
    return f"{megabytes:.0f} MB | {1000 * min(seconds):.0f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Accuracy and cost of frozen encoders.")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("models", nargs="*", metavar="MODEL", default=MODELS)
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        samples = [Path(scratch, name) for name in ("pacs", "blood-cells")]
        for sample in samples:
            link_sample(arguments.data / sample.name, sample)
        for name in arguments.models:
            runs = [[held_out_accuracy(s, name, seed) for seed in range(SEEDS)] for s in samples]
            figures = (f"{mean(each):.3f} ± {stdev(each):.3f}" for each in runs)
            print(name, *figures, cost(name), sep=" | ", flush=True)
