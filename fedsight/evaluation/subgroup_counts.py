"""The counts by subgroup, which add up over sites, and the figures that their totals give.

There is no histogram of scores among them, since an image's score would tie its subgroups together.
So an AUROC compares only images that one holder has.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from fedsight.core.arrays import Arrays, Integers, Mask, Matrix, Vector
from fedsight.core.findings import UNKNOWN, classes_of
from fedsight.core.seeds import derive_seed
from fedsight.evaluation import roc
from fedsight.evaluation.figures import Detection, Estimate, Shortfall, Subgroup, Subgroups
from fedsight.evaluation.resampling import REPLICATES, Counts
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.site_scores import nest
from fedsight.evaluation.subgroups import NAMES, Division
from fedsight.evaluation.task import Task
from fedsight.evaluation.totals import Shapes

# The chance that a run names any subgroup as worse, if the model serves all alike.
FALSE_ALARMS = 0.05

# A figure's name, with the finding or the positive class that it is about.
_Figure = tuple[str, str | None]


class Answers(NamedTuple):
    """One classifier's logits for the test images at some `rows`, and its rule."""

    rows: Integers
    logits: Matrix
    rule: Rule


def shapes_of(task: Task, divisions: Mapping[str, Division]) -> Shapes:
    """Return the shapes of a site's counts."""
    return {
        f"{column}.{name}.{array}": (*rows, size * len(division.names))
        for column, division in enumerate(divisions.values())
        for name, size in _sizes(task).items()
        for array, rows in (
            ("images", [1 + REPLICATES]),
            ("right", [1 + REPLICATES]),
            ("groups", []),
        )
    }


def _sizes(task: Task) -> dict[str, int]:
    """Return how many parts each kind of counts has in a subgroup."""
    sizes = {"all": 1} if task.has_findings else {"all": 1, "classes": len(task.classes)}
    for key in task.parts if task.has_thresholds else ():
        sizes |= {f"{name}{key}": 2 for name in ("known", "found", "ranked")}
    return sizes


def count(
    task: Task,
    labels: Integers,
    groups: Integers,
    answers: Sequence[Answers],
    columns: Sequence[tuple[Integers, int]],
    seed: int,
) -> Arrays:
    """Count a test. Each of the `columns` has its images' subgroups, and the number of subgroups.

    An image that several classifiers scored counts once, with the mean of their answers.
    """
    rows, sizes = np.concatenate([own.rows for own in answers]), _sizes(task)
    arrays: Arrays = {}
    for column, (places, subgroups) in enumerate(columns):
        # With the same draws for two columns, the replicates would show how they overlap.
        draws = derive_seed(seed, column)
        for name, parts, values in _scores(task, labels[rows], answers, places[rows]):
            scored = ~np.isnan(values)
            images, first, image_of = np.unique(
                rows[scored], return_index=True, return_inverse=True
            )
            means = np.bincount(image_of, values[scored]) / np.bincount(image_of)
            cells = places[images] * sizes[name] + parts[scored][first]
            counts = Counts.of(means, cells, subgroups * sizes[name], groups[images], draws)
            arrays |= {f"{column}.{name}.{key}": array for key, array in vars(counts).items()}
    return arrays


def _scores(
    task: Task, labels: Integers, answers: Sequence[Answers], places: Integers
) -> Iterator[tuple[str, Integers, Vector]]:
    """Yield for each of `_sizes` every answer's part and its score, or NaN to leave it out."""
    if task.has_findings:
        yield "all", 0 * places, np.zeros(len(places))
    else:
        right = 1.0 * (np.concatenate([own.rule.answers(own.logits) for own in answers]) == labels)
        yield from (("all", 0 * places, right), ("classes", labels, right))
    for key, part in task.parts.items():
        if part.positive is None:
            continue
        positive, own_labels = (
            part.classes.index(part.positive),
            labels[:, int(key)] if key else labels,
        )
        known, is_positive = own_labels != UNKNOWN, 1 * (own_labels == positive)
        found, odds = np.hstack([_found_and_odds(own, key, positive) for own in answers])
        yield f"known{key}", is_positive, np.where(known, 0, np.nan)
        yield f"found{key}", is_positive, np.where(known, 1 - abs(found - is_positive), np.nan)
        yield f"ranked{key}", is_positive, _placements(odds, is_positive, places, known)


def _found_and_odds(answers: Answers, key: str, positive: int) -> Matrix:
    rule = answers.rule.parts[key]
    logits = answers.logits[:, classes_of(int(key))] if key else answers.logits
    found = rule.answers(logits) == positive if rule.threshold else np.full(len(logits), np.nan)
    return np.array([found, roc.log_odds(rule.calibrated(logits))[:, positive]], np.float64)


def _placements(scores: Vector, is_positive: Integers, places: Integers, known: Mask) -> Vector:
    """Rank each image within its subgroup, if that has images of both kinds."""
    placements = np.full(len(scores), np.nan)
    for place in np.unique(places):
        others, own = (known & (places == place) & (is_positive == kind) for kind in (0, 1))
        if others.any() and own.any():
            placements[others], placements[own] = roc.exact_placements(scores[others], scores[own])
    return placements


def figures_of(task: Task, divisions: Mapping[str, Division], totals: Arrays) -> Subgroups:
    """Return the figures of each subgroup that has test images, and mark those clearly worse."""
    tree, found = (
        nest({name: array.astype(np.float64).round(6) for name, array in totals.items()}),
        {},
    )
    comparisons: list[tuple[Subgroup, Shortfall, float]] = []
    for column, (title, division) in enumerate(divisions.items()):
        counts = {name: Counts(**arrays) for name, arrays in tree[str(column)].items()}
        names, subgroups = division.names, {}
        for place in [*range(len(NAMES), len(names)), *reversed(range(len(NAMES)))]:
            is_own = np.arange(len(names)) == place
            own, rest = (
                {n: _total(c, side) for n, c in counts.items()} for side in (is_own, ~is_own)
            )
            if own["all"].images[0, 0]:
                subgroup = subgroups[names[place]] = _subgroup(task, own)
                subgroup.band = division.bands.get(names[place])
                comparisons += [(subgroup, *each) for each in _compared(task, own, rest)]
        found[title] = subgroups
    for subgroup, shortfall, chance in comparisons:
        if chance < FALSE_ALARMS / len(comparisons):  # Bonferroni's correction.
            subgroup.worse.append(shortfall)
    return found


def _total(counts: Counts, wanted: Mask) -> Counts:
    """Add up the counts of some subgroups."""
    arrays = (a.reshape(*a.shape[:-1], len(wanted), -1) for a in vars(counts).values())
    return Counts(*(array[..., wanted, :].sum(axis=-2) for array in arrays))


def _estimates(task: Task, counts: Mapping[str, Counts]) -> dict[_Figure, Estimate]:
    estimates: dict[_Figure, Estimate] = {}
    if not task.has_findings and counts["all"].images[0, 0]:
        estimates["accuracy", None] = counts["all"].share()
        estimates["balanced_accuracy", None] = counts["classes"].mean_share()
    for key, part in task.parts.items() if task.has_thresholds else ():
        found, ranked = counts[f"found{key}"], counts[f"ranked{key}"]
        for kind, rate in ((1, "sensitivity"), (0, "specificity")):
            if found.images[0, kind]:
                estimates[rate, part.positive] = found.share(kind)
        if ranked.images[0].all():  # The two kinds' means differ only between holders.
            area = float(np.mean(ranked.right[0] / ranked.images[0]))
            estimates["auroc", part.positive] = ranked.auroc(area)
    return estimates


def _subgroup(task: Task, counts: Mapping[str, Counts]) -> Subgroup:
    fields: dict[str | None, dict[str, Any]] = {None: {}}
    for key, part in task.parts.items() if task.has_thresholds else ():
        negatives, positives = counts[f"known{key}"].images[0]
        fields[part.positive] = {"negatives": negatives, "positives": positives}
    for (figure, about), estimate in _estimates(task, counts).items():
        fields[about] |= {figure: estimate.value, f"{figure}_interval": estimate.interval}
    rates = {about: Detection(**own) for about, own in fields.items() if about}
    areas = [own.auroc for own in rates.values() if own.auroc is not None]
    return Subgroup(
        images=counts["all"].images[0, 0],
        groups=counts["all"].groups[0],
        operating_point=rates.get(task.positive or ""),
        findings=rates if task.has_findings else None,
        macro_auroc=fmean(areas) if areas and task.has_findings else None,
        **fields[None],
    )


def _compared(
    task: Task, own: Mapping[str, Counts], rest: Mapping[str, Counts]
) -> Iterator[tuple[Shortfall, float]]:
    """Yield each figure beside the other images', with the chance of falling so far below that.

    The difference takes its standard error from the two intervals, as in Newcombe's method.
    """
    ours, theirs = _estimates(task, own), _estimates(task, rest)
    if any(about for _, about in ours):  # Accuracy would go by how common the positive class is.
        ours = {figure: estimate for figure, estimate in ours.items() if figure[1]}
    elif ours and not np.array_equal(*(side["classes"].images[0] > 0 for side in (own, rest))):
        del ours["balanced_accuracy", None]  # The means are over other classes.
    for (figure, about), low in ours.items():
        if high := theirs.get((figure, about)):
            error = math.hypot(low.high - low.value, high.value - high.low) / ndtri(0.975)
            chance = ndtr((low.value - high.value) / error) if low.value < high.value else 1
            yield Shortfall(figure=figure, about=about, value=low.value, others=high.value), chance
