"""The rows of the table. Each function runs its sides in turns, and yields what it found."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from fedsight.models.device import choose_device, name_of_arithmetic

from .sides import HERE, MODEL, Bench
from .watching import Watch

Row = tuple[str, str]  # The work, and what was measured.

ENCODERS = {"ResNet-50": "timm/resnet50.a1_in1k", "SigLIP": "google/siglip-base-patch16-224"}
PEERS = ("fl4health", "nvflare")

_FINE_TUNING_ROUNDS = 2
_FROZEN_ROUNDS = 20
_MANY_SITES_ROUNDS = 5
# Spelled out, so that our side does the stock app's work whatever the defaults are.
_FEDAVG = ("--model", MODEL, "--base", "fedavg")
_FINE_TUNING = (*_FEDAVG, "--tune", "full")
_FROZEN = (*_FEDAVG, "--tune", "head", "--rounds", _FROZEN_ROUNDS)
# Tiny inputs leave the least work to hide the costs that grow with sites or images.
_TINY = ("--image-size", 32)


def second_run(bench: Bench) -> Iterator[Row]:
    """Time whole commands whose features are all in the cache."""
    data = bench.images()
    closed_form = ("--model", MODEL, "--tune", "head")
    sides = {name: (_FROZEN, released) for name, released in bench.versions.items()}
    caches = {released: bench.new_folder() for released in bench.versions.values()}
    seconds = defaultdict(list)
    for name, (flags, released) in [*sides.items(), ("closed form", (closed_form, False))] * 4:
        holdout = ("--holdout", bench.sites[-1])
        seen, _ = bench.ours(data, *flags, *holdout, cache=caches[released], released=released)
        seconds[name].append(seen.seconds)
    work = f"An SGD head on frozen ResNet-18, {_files_in(data):,} images"
    yield f"{work}, first run", _compare({name: seconds[name][:1] for name in sides})
    yield f"{work}, later runs", _compare({name: each[1:] for name, each in seconds.items()})


def predict(bench: Bench) -> Iterator[Row]:
    """Time the whole command on one image, with the default encoder."""
    data, runs = bench.images(share=0), {}
    for name, released in bench.versions.items():
        flags = ("--model", ENCODERS["SigLIP"], "--tune", "head", "--base", "fedavg", "--rounds", 1)
        runs[name] = bench.ours(data, *flags, released=released)[1]["out"]
    image, seconds = min(data.glob("*/*/*")), defaultdict(list)
    for _ in range(4):
        for name, released in bench.versions.items():
            seen = bench.fedsight("predict", runs[name], image, released=released)
            seconds[name].append(seen.seconds)
        bare = bench.python([HERE / "bare_predict.py", runs["fedsight"], image], {})
        seconds["a bare script"].append(bare.seconds)
    yield "Predicting one image", _compare(seconds)


def encoding(bench: Bench) -> Iterator[Row]:
    """Time the way from files to cached features, once the model is loaded."""
    data = bench.images(share=1 if bench.machine.gpus else 0)
    for label, model in ENCODERS.items():
        for name, released in bench.versions.items():
            rates = bench.passes("encoding", model, data, released=released)
            yield (
                f"Encoding {rates['images']:,} images with {label}, {name}",
                f"**{rates['ours'] / rates['limit']:.2f} ×** bare PyTorch: {rates['ours']:.1f} "
                f"against {rates['limit']:.1f} images/s, in batches of {rates.get('batch', 8)}",
            )


def fine_tuning(bench: Bench) -> Iterator[Row]:
    """Time rounds after the first, which also waits for imports. Stock has our precision."""
    data, rounds = bench.images(), _FINE_TUNING_ROUNDS
    flags = (*_FINE_TUNING, "--head-rounds", 10, "--holdout", bench.sites[-1], "--rounds", rounds)
    rates, seconds, whole = [], defaultdict(list), defaultdict(list)
    # There and back, so that a steady drift in the machine's speed favours no side.
    there = ("limit", "fedsight", "stock")
    for side in (*there, *list(bench.versions)[1:], *there[::-1]):
        if side == "limit":
            rates.append(bench.passes("training", bench.share.at_once, bench.share.cores))
            continue
        if side == "stock":
            seen = bench.stock(data, rounds, frozen=False, bf16=_has_bf16())
        else:
            seen, result = bench.ours(data, *flags, released=bench.versions[side])
        seconds[side].append((seen.end_of_round(rounds) - seen.end_of_round(1)) / (rounds - 1))
        whole[side].append(seen.seconds)

    trained = _count(result, "train_images")
    seconds["bare passes"] = [trained / rate["training"] for rate in rates]
    yield f"A GA round of fine-tuning ResNet-18 on {trained:,} images", _compare(seconds)
    yield f"The whole command, with {rounds} rounds", _compare(whole)


def frozen(bench: Bench) -> Iterator[Row]:
    """Time whole commands from an empty cache. Ours runs before the others and after them."""
    data, rounds = bench.images(), _FROZEN_ROUNDS

    def ours(*flags: object) -> Watch:
        return bench.ours(data, *flags, "--holdout", bench.sites[-1])[0]

    seen = {"fedsight": [ours(*_FROZEN)]}
    seen["closed form"] = [ours("--model", MODEL, "--tune", "head")]
    seen["stock"] = [bench.stock(data, rounds, frozen=True)]
    if bench.peers and _has_bf16():
        seen["stock in bf16"] = [bench.stock(data, rounds, frozen=True, bf16=True)]
    for peer in PEERS if bench.peers else ():
        seen[peer] = [bench.peer(peer, data, rounds)]
    seen["fedsight"].append(ours(*_FROZEN))
    work = f"{rounds} rounds on frozen ResNet-18, {_files_in(data):,} images"
    yield work, _compare({side: [run.seconds for run in runs] for side, runs in seen.items()})
    yield "Their accuracy", ", ".join(f"{s} {runs[0].accuracy:.3f}" for s, runs in seen.items())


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
        f"**{large.seconds / small.seconds:.1f} ×** ({large.seconds:.0f} and {small.seconds:.0f} "
        f"s), or {working[1] / working[0]:.1f} × once started. "
        f"**{(large.peak_bytes() - small.peak_bytes()) / added / 1e3:.1f} KB** more for each "
        "image, whose features have 2.0 KB",
    )


def _count(result: Any, key: str) -> int:
    return sum(site.get(key) or 0 for site in result["per_site"].values())


def _files_in(folder: Path) -> int:
    return sum(path.is_file() for path in folder.rglob("*"))


def _has_bf16() -> bool:
    return name_of_arithmetic("auto", choose_device("auto")) == "bf16"


def _compare(seconds: Mapping[str, list[float]]) -> str:
    """Give each side's timings, and their mean as a multiple of fedsight's."""
    return "; ".join(
        f"{side} **{mean(each) / mean(seconds['fedsight']):.2f} ×** "
        f"({', '.join(f'{one:.1f}' for one in each)} s)"
        for side, each in seconds.items()
    )
