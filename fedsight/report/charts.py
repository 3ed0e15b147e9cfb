"""Where the marks of the page's charts go. templates/charts.html.md draws them."""

import base64
import io
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.cluster import hierarchy

from fedsight.algorithms.linalg import off_diagonal
from fedsight.core.arrays import Matrix
from fedsight.evaluation.figures import ByClass, Detection

COLOURS = 8
_WIDTH, _HEIGHT, _SQUARE = 384, 174, 250

# By name, a value for each round from 1, or None where a site was left out.
Series = Mapping[str, Sequence[float | None]]

# With more classes the cells are one picture, which keeps the page small, and have no numbers.
MOST_NUMBERED = 20
# With more classes the names do not fit the page, and a view without them comes first.
MOST_NAMED = 60
_LONGEST_NAME = 28
_PAIRS = 10
# The labels of a shorter one have more digits than the margin holds.
_SHORTEST_AXIS = 0.005
_INK = (47, 111, 208)

Pair = tuple[str, str, float]
Point = tuple[float, float]


class Axis(NamedTuple):
    """The values that have a tick, the two at its ends, and the pixels at which those lie."""

    title: str
    ticks: Sequence[float]
    ends: tuple[float, float]
    pixels: tuple[float, float]

    def at(self, value: float) -> float:
        """Return where a value lies."""
        return round(float(np.interp(value, self.ends, self.pixels)), 1)


class Line(NamedTuple):
    """A series of values. `colour` counts from 1, and 0 is grey."""

    points: list[Point]
    colour: int = 1
    name: str = ""


@dataclass(frozen=True)
class Chart:
    """Lines between two axes, with a dashed line to compare them with, and perhaps a dot."""

    x: Axis
    y: Axis
    lines: list[Line]
    dashed: list[Point]
    dot: Point | None = None

    def path(self, points: list[Point]) -> str:
        """Return some values as the pixels of an SVG line."""
        return " ".join(f"{self.x.at(x)},{self.y.at(y)}" for x, y in points)


def colours_by_last_value(series: Series) -> dict[str, int]:
    """Give a colour to every series or, if there are too many, to the highest and the lowest."""
    names = list(series)
    if len(names) > COLOURS:
        names.sort(key=lambda name: -(series[name][-1] or 0))
        del names[COLOURS // 2 : -COLOURS // 2]
    return {name: number for number, name in enumerate(names, start=1)}


def over_rounds(series: Series, colours: Mapping[str, int], kept_round: int) -> Chart:
    """Lay out some series, with the dashed line at the round that was kept."""
    values = np.array(list(series.values()), dtype=np.float64)
    last, levels = values.shape[1], _ticks(np.nanmin(values), np.nanmax(values))
    rounds = sorted({1, *(n for n in _ticks(1, last) if n.is_integer() and 1 <= n <= last)})
    lines = [
        Line(points, colours.get(name, 0), name)
        for name, own in series.items()
        if (points := [(float(n), value) for n, value in enumerate(own, 1) if value is not None])
    ]
    return Chart(
        Axis("round", rounds, (1, last), (0, _WIDTH)),
        Axis("", levels, (levels[0], levels[-1]), (_HEIGHT, 0)),
        sorted(lines, key=lambda line: line.colour),  # Grey goes underneath.
        [(kept_round, levels[0]), (kept_round, levels[-1])],
    )


def curves(counts: Sequence[Point], rates: Detection) -> dict[str, Chart]:
    """Return the ROC and precision-recall curves by title, if the test has both kinds of image."""
    false, true = np.transpose(counts)
    if not (false[-1] and true[-1]):
        return {}
    recall, precision = true / true[-1], true / (true + false)
    found, cleared, right = rates.sensitivity, rates.specificity, rates.ppv
    quarters = (0, 0.25, 0.5, 0.75, 1)
    roc = Chart(
        Axis("1 − specificity", quarters, (0, 1), (0, _SQUARE)),
        Axis("sensitivity", quarters, (0, 1), (_SQUARE, 0)),
        [Line([(0, 0), *zip(false / false[-1], recall, strict=True)])],
        [(0, 0), (1, 1)],
        None if found is None or cleared is None else (1 - cleared, found),
    )
    # In steps, since precision does not run straight from one threshold to the next.
    steps = zip(np.repeat([0, *recall], 2)[1:-1], np.repeat(precision, 2), strict=True)
    precision_recall = Chart(
        roc.x._replace(title="sensitivity (recall)"),
        roc.y._replace(title="positive predictive value"),
        [Line(list(steps))],
        [(0, precision[-1]), (1, precision[-1])],
        None if found is None or right is None else (found, right),
    )
    return {"ROC curve": roc, "Precision-recall curve": precision_recall}


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that enclose a range."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-9):
        low = high - (abs(high) / 10 or 0.1)
    high = max(high, low + _SHORTEST_AXIS)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(k * power for k in (1, 2, 5, 10) if (high - low) / (k * power) <= 5.001)
    first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
    return [round(step * number, 12) for number in range(first, last + 1)]


@dataclass(frozen=True)
class HeatMap:
    """Classes by classes.

    Attributes
    ----------
    values, shades : (C, C)
        The figure in each cell, and its strength of colour from 0 to 1.
    pairs
        The strongest cells off the diagonal.
    branches
        Each join of a dendrogram as (row, depth) of its two parts and its own depth, from 0 to 1.
    """

    names: list[str]
    values: Matrix
    shades: Matrix
    pairs: list[Pair]
    branches: list[tuple[float, ...]] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        """The names, with the middle of a long one cut out."""
        half = _LONGEST_NAME // 2
        return [n if len(n) <= _LONGEST_NAME else f"{n[:half]}…{n[1 - half :]}" for n in self.names]

    @property
    def label_width(self) -> float:
        """The width of the longest label, in narrow letters."""
        return max(
            sum(1 + (unicodedata.east_asian_width(c) == "W") + c.isupper() / 3 for c in label)
            for label in self.labels
        )

    @property
    def picture(self) -> str:
        """The shades as a PNG in a data URL. They are opacities, to suit any background."""
        image = Image.new("RGB", self.shades.shape, _INK)
        image.putalpha(Image.fromarray((255 * self.shades).round().astype(np.uint8)))
        file = io.BytesIO()
        image.save(file, "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def confusion_map(classes: Sequence[str], figures: ByClass) -> HeatMap:
    """Shade each cell by its share of the true class."""
    counts = np.zeros((len(classes), len(classes)))
    for true, predicted, images in figures.confusion:
        counts[true, predicted] = images
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    mistakes = sorted((c for c in figures.confusion if c[0] != c[1]), key=lambda cell: -cell[2])
    pairs = [(classes[true], classes[taken], images) for true, taken, images in mistakes[:_PAIRS]]
    # The root lets a rare mistake show beside a strong diagonal.
    return HeatMap(list(classes), counts, np.sqrt(shares), pairs)


def geometry_map(classes: Sequence[str], geometry: Matrix) -> HeatMap:
    """Order the classes by average linkage, as `fedsight geometry --clusters` groups them."""
    similarities = off_diagonal(geometry).astype(np.float64)
    tree = hierarchy.linkage(similarities.max() - similarities, method="average")
    order = hierarchy.leaves_list(tree)

    nodes = [(float(row), 0.0) for row in order.argsort()]
    branches: list[tuple[float, ...]] = []
    for first, second, distance, _ in tree:
        upper, lower = nodes[int(first)], nodes[int(second)]
        depth = 0.05 + 0.95 * distance / (tree[-1, 2] or 1)
        branches.append((*upper, *lower, depth))
        nodes.append(((upper[0] + lower[0]) / 2, depth))

    rows, columns = np.triu_indices(len(classes), k=1)
    nearest = np.argsort(-similarities, kind="stable")[:_PAIRS]
    pairs = [(classes[rows[i]], classes[columns[i]], similarities[i]) for i in nearest]
    values = geometry[np.ix_(order, order)]
    shades = ((values - similarities.min()) / (np.ptp(similarities) or 1)).clip(0, 1)
    return HeatMap([classes[index] for index in order], values, shades, pairs, branches)
