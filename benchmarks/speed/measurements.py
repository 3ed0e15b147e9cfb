"""The rows of the table. Each function runs its sides in turns, and yields what it found."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from fedsight.models.device import choose_device, name_of_arithmetic

from .sides import MODEL, Bench
from .watching import Watch

Row = tuple[str, str]  # The work, and what was measured.

SIGLIP = "google/siglip-base-patch16-224"
PEERS = ("fl4health", "nvflare")

_FINE_TUNING_ROUNDS = 2
_FROZEN_ROUNDS = 20
# Spelled out, so that our side does the stock app's work whatever the defaults are.
_FEDAVG = ("--model", MODEL, "--base", "fedavg")
_FINE_TUNING = (*_FEDAVG, "--tune", "full", "--secure-aggregation")
_FROZEN = (*_FEDAVG, "--tune", "head", "--rounds", _FROZEN_ROUNDS)


def encoding(bench: Bench) -> Iterator[Row]:
    """Time the way from files to cached features, once the model is loaded."""
    rates = bench.passes("encoding", SIGLIP, bench.images(share=1 if bench.machine.gpus else 0))
    yield (
        f"Encoding {rates['images']:,} images with SigLIP",
        f"**{rates['ours'] / rates['limit']:.2f} ×** bare PyTorch: {rates['ours']:.1f} "
        f"against {rates['limit']:.1f} images/s, in batches of {rates['batch']}",
    )


def fine_tuning(bench: Bench) -> Iterator[Row]:
    """Time rounds after the first, which also waits for imports. Stock has our precision."""
    data, rounds = bench.images(), _FINE_TUNING_ROUNDS
    flags = (*_FINE_TUNING, "--head-rounds", 10, "--holdout", bench.sites[-1], "--rounds", rounds)
    rates, seconds, whole = [], defaultdict(list), defaultdict(list)
    # There and back, so that a steady drift in the machine's speed favours no side.
    there = ("limit", "fedsight", "stock")
    for side in (*there, *there[::-1]):
        if side == "limit":
            rates.append(bench.passes("training", bench.share.at_once, bench.share.cores))
            continue
        if side == "stock":
            seen = bench.stock(data, rounds, frozen=False, bf16=_has_bf16())
        else:
            seen, result = bench.ours(data, *flags)
        seconds[side].append((seen.end_of_round(rounds) - seen.end_of_round(1)) / (rounds - 1))
        whole[side].append(seen.seconds)

    trained = _count(result, "train_images")
    seconds["bare passes"] = [trained / rate["training"] for rate in rates]
    yield f"A masked round of fine-tuning ResNet-18 on {trained:,} images", _compare(seconds)
    yield f"The whole command, with {rounds} rounds", _compare(whole)


def frozen(bench: Bench) -> Iterator[Row]:
    """Time whole commands from an empty cache. Ours runs before the others and after them."""
    data, rounds = bench.images(), _FROZEN_ROUNDS

    def ours(*flags: object) -> Watch:
        return bench.ours(data, *flags, "--holdout", bench.sites[-1])[0]

    seen = {"fedsight": [ours(*_FROZEN)]}
    seen["stock"] = [bench.stock(data, rounds, frozen=True)]
    if bench.peers and _has_bf16():
        seen["stock in bf16"] = [bench.stock(data, rounds, frozen=True, bf16=True)]
    for peer in PEERS if bench.peers else ():
        seen[peer] = [bench.peer(peer, data, rounds)]
    seen["fedsight"].append(ours(*_FROZEN))
    work = f"{rounds} rounds on frozen ResNet-18, {_files_in(data):,} images"
    yield work, _compare({side: [run.seconds for run in runs] for side, runs in seen.items()})
    yield "Their accuracy", ", ".join(f"{s} {runs[0].accuracy:.3f}" for s, runs in seen.items())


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
