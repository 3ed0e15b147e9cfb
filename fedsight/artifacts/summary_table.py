"""The short table that ends a run."""

from collections.abc import Callable

from fedsight.artifacts.formats import RunResult
from fedsight.errors import listed
from fedsight.report.wording import kept_model

_MOST_ROWS = 12


def summary_lines(result: RunResult) -> list[str]:
    """Return a row for each site, and then the outcome in words."""
    sites = result.per_site
    weights, gaps = result.weights or {}, result.gaps or {}
    columns: dict[str, Callable[[str], str | int | float | None]] = {
        "site": str,
        "encoder": lambda name: sites[name].encoder if result.method == "fedq" else None,
        "train": lambda name: sites[name].train_images or None,
        "test": lambda name: sites[name].test_images or None,
        "last weight": lambda name: weights.get(name, [None])[-1],
        "last gap": lambda name: gaps.get(name, [None])[-1],
        "reliability": lambda name: sites[name].reliability,
        "coverage": lambda name: sites[name].coverage,
        "alone": lambda name: sites[name].local_only_accuracy,
        "accuracy": lambda name: sites[name].accuracy,
    }
    shown = list(sites)[:_MOST_ROWS]
    cells = {title: [value_of(name) for name in shown] for title, value_of in columns.items()}
    aligned = [_align(title, values) for title, values in cells.items() if set(values) != {None}]
    lines = ["  ".join(row).rstrip() for row in zip(*aligned, strict=True)]
    if len(sites) > len(shown):
        lines.append(f"... and {len(sites) - len(shown)} more in result.json")
    return [*lines, "", *_outcome(result)]


def _align(title: str, values: list[str | int | float | None]) -> list[str]:
    texts = [
        "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
        for value in [title, *values]
    ]
    width = max(map(len, texts))
    pad = str.ljust if isinstance(values[0], str) else str.rjust
    return [pad(text, width) for text in texts]


def _outcome(result: RunResult) -> list[str]:
    lines = []
    if result.accuracy is not None and result.accuracy_interval:
        where = f'the held-out site "{result.holdout}"' if result.holdout else "the test split"
        low, high = result.accuracy_interval
        lines.append(
            f"Accuracy on {where}: {result.accuracy:.3f} (95% interval {low:.3f} to {high:.3f})"
        )
    if result.balanced_accuracy is not None:
        lines.append(f"Balanced accuracy: {result.balanced_accuracy:.3f}")
    if result.local_only_accuracy is not None:
        lines.append(f"Each site alone, on the same images: {result.local_only_accuracy:.3f}")
    if result.kept_round is not None:
        lines.append(f"Kept {kept_model(result)}")
    lines += [f'"{site}" missed {listed(when)}.' for site, when in result.missed.items()]
    if result.test_copies:
        lines.append(f"Test images that are copies of training images: {result.test_copies}")
    if result.skipped_images:
        lines.append(f"Unreadable images left out: {result.skipped_images}")
    return [*lines, f"Largest upload from a site: {result.bytes_per_site / 1000:,.1f} KB"]
