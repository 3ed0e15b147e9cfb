"""The rows of the table. Each function runs its sides in turns, and yields what it found."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import Any

from .sides import MODEL, Bench

Row = tuple[str, str, str]  # The work, its target and what was measured.

ENCODERS = {"ResNet-50": "timm/resnet50.a1_in1k", "ViT-B/16": "google/vit-base-patch16-224"}

_FINE_TUNING_ROUNDS = 2
_FROZEN_ROUNDS = 20
_MANY_SITES_ROUNDS = 5
# Spelled out, so that our side does the stock app's work whatever the defaults are.
_FEDAVG = ("--model", MODEL, "--base", "fedavg")
_FINE_TUNING = (*_FEDAVG, "--no-freeze-encoder")
_FROZEN = (*_FEDAVG, "--freeze-encoder", "--rounds", _FROZEN_ROUNDS)
# Tiny inputs leave the least work to hide the costs that grow with sites or images.
_TINY = ("--image-size", 32)


def fine_tuning(bench: Bench) -> Iterator[Row]:
    """Time rounds after the first, which on every side also waits for Ray and for imports."""
    data, rounds = bench.images(), _FINE_TUNING_ROUNDS
    flags = (*_FINE_TUNING, "--head-rounds", 10, "--holdout", bench.sites[-1], "--rounds", rounds)
    rates, seconds, whole = defaultdict(list), defaultdict(list), defaultdict(list)
    # There and back, so that a steady drift in the machine's speed favours no side.
    for side in ("limit", "stock", "ga", "plain", "limit", "plain", "ga", "stock", "limit"):
        if side == "limit":
            found = bench.passes("training", bench.share.at_once, bench.share.cores)
            for kind, rate in found.items():
                rates[kind].append(rate)
            continue
        if side == "stock":
            seen = bench.stock(data, rounds, frozen=False)
        else:
            seen, result = bench.ours(data, *flags, "--method", side)
        seconds[side].append((seen.end_of_round(rounds) - seen.end_of_round(1)) / (rounds - 1))
        whole[side].append(seen.seconds)

    trained, validated = _count(result, "train_images"), _count(result, "validation_images")
    limit = trained / mean(rates["training"])
    validation = validated / mean(rates["inference"])
    ga, plain, stock = (mean(seconds[side]) for side in ("ga", "plain", "stock"))
    both = {side: " and ".join(f"{s:.1f}" for s in seconds[side]) + " s" for side in seconds}
    work = f"Fine-tuning, a round of {trained:,} training and {validated:,} validation images"
    yield (
        work,
        "85% of the limit",
        f"**{limit / ga:.0%}** under `ga` ({ga:.1f} s), {limit / plain:.0%} under `plain` "
        f"({plain:.1f} s). The limit is {limit:.1f} s, from {min(rates['training']):.1f} to "
        f"{max(rates['training']):.1f} images/s, and validating once adds {validation:.1f} s",
    )
    yield (
        "The same",
        "1.3 × stock in fp32, 2.3 × in bf16",
        f"**{stock / ga:.2f} ×** under `ga`, {stock / plain:.2f} × under `plain`. "
        f"Stock takes {both['stock']}. With the start, our head's rounds and the test, {rounds} "
        f"rounds take {mean(whole['ga']):.0f} s for `ga`, {mean(whole['stock']):.0f} s for stock",
    )
    yield (
        "GA over its base",
        "At most 8% more time",
        f"**{ga / plain - 1:+.1%}**: {both['ga']} against {both['plain']}",
    )


def frozen(bench: Bench) -> Iterator[Row]:
    """Time whole commands. Ours runs cold before and after stock, and then with its cache."""
    data, cache = bench.images(), bench.new_folder()
    flags = (*_FROZEN, "--holdout", bench.sites[-1])
    before, _ = bench.ours(data, *flags)
    stock = bench.stock(data, _FROZEN_ROUNDS, frozen=True)
    after, _ = bench.ours(data, *flags, cache=cache)
    ours, first_time = mean((before.seconds, after.seconds)), _vectors_ever_stored(cache)
    yield (
        f"Frozen encoder, {_FROZEN_ROUNDS} rounds, whole command, {_files_in(data):,} images",
        "10 × stock",
        f"**{stock.seconds / ours:.1f} ×**: {before.seconds:.0f} and {after.seconds:.0f} s "
        f"against {stock.seconds:.0f} s. Ours spends {after.moment_of('is ready'):.0f} s starting",
    )
    again, _ = bench.ours(data, *flags, cache=cache)
    yield (
        "A second run",
        "No image is encoded again",
        f"**{_vectors_ever_stored(cache) - first_time}** encoded, after {first_time:,} in the "
        f"first. It takes {again.seconds:.0f} s",
    )


def encoding(bench: Bench) -> Iterator[Row]:
    """Time the way from files to cached features, once the model is loaded."""
    on_gpu = bench.machine.gpus > 0
    data = bench.images() if on_gpu else bench.images(share=0.03)
    for label, model in ENCODERS.items():
        rates = bench.passes("encoding", model, data)
        yield (
            f"Encoding {rates['images']:,} images with {label}",
            "90% of the limit",
            f"**{rates['ours'] / rates['limit']:.0%}**: {rates['ours']:.1f} against "
            f"{rates['limit']:.1f} images/s",
        )


def many_sites(bench: Bench) -> Iterator[Row]:
    """Partition the same images among 10 sites and among 100, and watch the memory."""
    data, rounds = bench.images(), _MANY_SITES_ROUNDS
    methods = {
        "ga": (*_FINE_TUNING, "--rounds", rounds, "--head-rounds", 0),
        "fedq": ("--encoders", MODEL, "--anchor-count", 64),
    }
    for method, flags in methods.items():
        peaks, counts, told = [], [], []
        for sites in (10, 100):
            partition = ("--sites", sites, "--alpha", 1000)
            seen, result = bench.ours(data, *_TINY, *partition, "--method", method, *flags)
            peaks.append(seen.peak_bytes())
            counts.append(len(result["sites"]))
            ends = [seen.end_of_round(n) for n in range(1, rounds + 1) if method == "ga"]
            by_round = map(seen.peak_bytes, ends, ends[1:]) if ends else peaks[-1:]
            sizes = ", ".join(f"{size / 1e9:.2f}" for size in by_round)
            told.append(f"{counts[-1]} sites: {seen.seconds:.0f} s, {sizes} GB")
        growth = (peaks[1] - peaks[0]) / (counts[1] - counts[0])
        yield (
            f"100 sites against 10, `{method}`" + (f", rounds 2 to {rounds}" if ends else ""),
            "Memory is flat over rounds, and grows only by the updates",
            f"**{growth / 1e6:.1f} MB** more for each site, whose update has "
            f"{result['bytes_per_site'] / 1e6:.2f} MB. {'. '.join(told)}",
        )


def many_images(bench: Bench) -> Iterator[Row]:
    """Run a frozen encoder on the images, and on ten copies of each."""
    flags = (*_TINY, *_FROZEN, "--holdout", bench.sites[-1])
    few, many = bench.images(), bench.images(copies=10)
    small, large = (bench.ours(data, *flags)[0] for data in (few, many))
    added = _files_in(many) - _files_in(few)
    working = [seen.seconds - seen.moment_of("is ready") for seen in (small, large)]
    yield (
        f"{_files_in(many):,} images against {_files_in(few):,}, frozen",
        "At most 11 × the time; memory grows only by the index and the features",
        f"**{large.seconds / small.seconds:.1f} ×** ({large.seconds:.0f} and {small.seconds:.0f} "
        f"s), or {working[1] / working[0]:.1f} × once started. "
        f"**{(large.peak_bytes() - small.peak_bytes()) / added / 1e3:.1f} KB** more for each "
        "image, whose features have 2.0 KB",
    )


def _count(result: Any, key: str) -> int:
    return sum(site.get(key) or 0 for site in result["per_site"].values())


def _files_in(folder: Path) -> int:
    return sum(path.is_file() for path in folder.rglob("*"))


def _vectors_ever_stored(cache: Path) -> int:
    """Count encodings: one that replaces a stored vector gets a new row number too."""
    (path,) = cache.glob("features-*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        return int(database.execute("SELECT max(rowid) FROM features").fetchone()[0])
