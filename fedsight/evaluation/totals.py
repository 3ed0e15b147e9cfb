"""The counts by class that sites add up under masks, so that the server sees only their totals.

A site takes them out of its scores as arrays of fixed shapes. The server joins the totals with the
rest into the scores of one large site, which it assesses like any other.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedsight.core.arrays import Arrays, Integers, Matrix
from fedsight.evaluation.calibration import MARGIN_BINS
from fedsight.evaluation.resampling import REPLICATES, Counts
from fedsight.evaluation.roc import BINS
from fedsight.evaluation.site_scores import SiteScores, TallyRequest, nest
from fedsight.evaluation.tally import Tally
from fedsight.evaluation.task import Task

Shapes = dict[str, tuple[int, ...]]
_Value = TypeVar("_Value")

_PARTS = ("test", "validation", "by_group")
_SPARSE, _AT_A_THRESHOLD = ("confusion", "histograms"), ("by_truth", "by_answer", "placements")
# Every pair has a histogram of margins. More classes share one, which fits only the temperature.
_MOST_PAIRED_CLASSES = 64


def shapes_of_counts(task: Task, asked: TallyRequest | None) -> Shapes:
    """Return the shapes of what a site adds for a request, or else for the calibration."""
    return _flat({key: _shapes(own, asked and asked.part(key)) for key, own in task.parts.items()})


def take_out_counts(
    task: Task, scores: SiteScores, asked: TallyRequest | None
) -> tuple[SiteScores, Arrays]:
    """Return the scores that tell no classes apart, and the arrays with all the rest."""
    rest, counts = {}, {}
    for key, part in task.parts.items():
        shapes = _shapes(part, asked and asked.part(key))
        rest[key], counts[key] = _take_out(scores.part(key), shapes)
    return SiteScores.of_parts(rest), _flat(counts)


def joined(task: Task, sites: Collection[SiteScores], totals: Arrays) -> SiteScores:
    """Return the scores of some sites as if they were one, with the `totals` if there are any."""
    tree = nest(totals)
    return SiteScores.of_parts(
        {
            key: _as_one([site.part(key) for site in sites], tree.get(key, {}) if key else tree)
            for key in task.parts
        }
    )


def _flat(parts: Mapping[str, Mapping[str, _Value]]) -> dict[str, _Value]:
    return {
        f"{key}.{name}" if key else name: value
        for key, values in parts.items()
        for name, value in values.items()
    }


def _shapes(task: Task, asked: TallyRequest | None) -> Shapes:
    num_classes = len(task.classes)
    if asked is None:
        paired = num_classes if num_classes <= _MOST_PAIRED_CLASSES else 1
        return {"margins": (paired, paired, MARGIN_BINS), "sizes": (num_classes,)}
    shapes: Shapes = {"confusion": (num_classes**2,), "histograms": (num_classes * 2 * BINS,)}
    is_second = asked.rule.threshold or asked.test_histograms or asked.group_histograms
    at_a_threshold = dict.fromkeys(_AT_A_THRESHOLD if is_second else (), 2)
    for name, size in {"by_class": num_classes, **at_a_threshold}.items():
        shapes[f"{name}.images"] = shapes[f"{name}.right"] = (1 + REPLICATES, size)
        shapes[f"{name}.groups"] = (size,)
    return {f"{part}.{name}": shape for part in _PARTS for name, shape in shapes.items()}


def _take_out(scores: SiteScores, shapes: Shapes) -> tuple[SiteScores, Arrays]:
    counts = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    if scores.margins is not None:
        true, other, bins, images = scores.margins
        paired, is_size = len(counts["margins"]), bins == 0
        np.add.at(counts["margins"], (true % paired, other % paired, bins), images * ~is_size)
        np.add.at(counts["sizes"], true, images * is_size)
    for name, array in replace(scores, by_group=scores.group_test, margins=None).arrays().items():
        if name in counts and name.endswith(_SPARSE):
            counts[name][array[0]] = array[1]
        elif name in counts:
            counts[name] += array
    tallies = {part: getattr(scores, part) for part in _PARTS}
    rest: dict[str, Any] = {
        part: own and Tally(own.sample, own.confidence, own.overall)
        for part, own in tallies.items()
    }
    return replace(scores, margins=None, **rest), counts


def _as_one(sites: Collection[SiteScores], tree: dict[str, Any]) -> SiteScores:
    mixed = [site.mixed_groups for site in sites if site.mixed_groups is not None]
    return SiteScores(
        test=_joined([site.test for site in sites], tree.get("test", {})),
        margins=_margins(tree["margins"], tree["sizes"]) if "margins" in tree else None,
        validation=_joined([site.validation for site in sites], tree.get("validation", {})),
        by_group=_joined([site.group_test for site in sites if mixed], tree.get("by_group", {})),
        mixed_groups=np.sum(mixed, axis=0) if mixed else None,
    )


def _joined(sites: list[Tally | None], totals: dict[str, Any]) -> Tally | None:
    if not (tallies := [tally for tally in sites if tally]):
        return None
    by_class: dict[str, Any] = {}
    for name, total in totals.items():
        if name in _SPARSE:
            by_class[name] = _cells(total)
        elif (counts := Counts(**{key: own.round(6) for key, own in total.items()})).images.any():
            by_class[name] = counts
    return Tally(
        sample=np.zeros_like(tallies[0].sample),
        confidence=np.sum([tally.confidence for tally in tallies], axis=0),
        overall=Counts.pool([tally.overall for tally in tallies], np.ones(len(tallies))),
        **by_class,
    )


def _margins(margins: Matrix, sizes: Matrix) -> Integers:
    classes = np.arange(len(sizes))
    return np.hstack([[classes, classes, 0 * classes, sizes.round()], _cells(margins)]).astype(int)


def _cells(total: Matrix) -> Integers:
    """Return the rows with the positions of the counts that are not zero, and a row of those."""
    counts = total.round().astype(np.int64)
    return np.array([*counts.nonzero(), counts[counts != 0]])
