"""The time and memory that it takes to list and divide many images.

    python benchmarks/indexing.py [FILES ...]

The files are tiny pictures of noise, in 10 sites of 100 classes. The manifest lists the same files,
with a group for every five. Each case has a process of its own, and the first fills the cache.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fedsight.config import Settings
from fedsight.runs.data import federation_of

CASES = (50_000,)
SITES, CLASSES, GROUP_SIZE = 10, 100, 5
MANIFEST = "manifest.csv"


def write_files(root: Path, count: int) -> None:
    """Write site/class/image, and a manifest of it."""
    generator = np.random.default_rng(0)
    with (root / MANIFEST).open("w") as manifest:
        manifest.write("path,label,site,group\n")
        for number in range(count):
            site, label = divmod(number * SITES * CLASSES // count, CLASSES)
            path = Path(f"site-{site}", f"class-{label}", f"{number:08}.bmp")
            (root / path.parent).mkdir(parents=True, exist_ok=True)
            Image.frombytes("RGB", (8, 8), generator.bytes(192)).save(root / path)
            manifest.write(f"{path},class-{label},site-{site},{number // GROUP_SIZE}\n")


def peak_bytes() -> int:
    """Return the most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def measure(kind: str, data: Path, count: int, cache: Path) -> None:
    """Print one row of the table."""
    os.environ["FEDSIGHT_CACHE"] = str(cache)
    settings = Settings.parse({"data": data})
    before, start = peak_bytes(), time.process_time()
    federation = federation_of(settings)
    seconds, memory = time.process_time() - start, peak_bytes() - before
    planned = sum(len(s.train) + len(s.validation) + len(s.test) for s in federation.sites)
    if planned != count:
        raise RuntimeError(f"The plan holds {planned} of {count} files.")
    print(f"| {kind} | {count:,} | {seconds:.1f} s | {memory / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    print("| Data | Files | CPU time | Added memory |")
    print("|---|---:|---:|---:|", flush=True)
    for files in map(int, sys.argv[1:] or CASES):
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            (root := Path(folder, "data")).mkdir()
            write_files(root, files)
            kinds = {"Folders, first run": root, "Folders": root, "Manifest": root / MANIFEST}
            cases = [(kind, data, files, Path(folder, "cache")) for kind, data in kinds.items()]
            pool.starmap(measure, cases, chunksize=1)
