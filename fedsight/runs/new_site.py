"""A finished model at a site that took no part: scored there, or adapted, with no server.

Each function returns what the new run folder is to hold. Both methods' models take the same path.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsight.algorithms.adaptation import (
    FEWEST_TO_ADAPT,
    IMAGES_TO_TRY_A_MATCH,
    Correction,
    Typical,
    keeps_match,
)
from fedsight.algorithms.colours import match_between
from fedsight.core.arrays import Features, Integers, Mask, Matrix
from fedsight.core.errors import InputError
from fedsight.core.seeds import derive_seed
from fedsight.core.wording import counted, percent, quoted
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.earlier_split import splits_in
from fedsight.datasets.images.decoding import first_by_content
from fedsight.datasets.images.scales import Scales, for_new_source
from fedsight.datasets.partition import SiteSplits, assign_folds
from fedsight.evaluation.assessment import Assessment, assess_here
from fedsight.evaluation.comparison import Outputs, auroc_of, compare_outputs
from fedsight.evaluation.figures import Estimate, OperatingPoint
from fedsight.evaluation.rule import Calibration, Rule
from fedsight.evaluation.tally import Predictions
from fedsight.evaluation.task import Task
from fedsight.models.embedding import measure_colours
from fedsight.runs import layout, reading
from fedsight.runs.cautions import for_findings, unfamiliar_images
from fedsight.runs.formats import (
    Adaptation,
    Caution,
    RunResult,
    SavedModel,
    SiteResult,
    TrainedInfo,
)
from fedsight.runs.model import StoredModel
from fedsight.runs.split_list import TestLogits, list_images, seen_images, split_list
from fedsight.runs.subgroups import SubgroupColumns
from fedsight.runs.writing import RunContents

_FOLDS, _FEWEST_GROUPS = 5, 4
_ENOUGH_UNLABELLED = 100
_NEARLY_ONE_CLASS = 0.9
# Some images of the right kind are always flagged.
_MANY_UNFAMILIAR = 0.2


def evaluate(
    model: StoredModel,
    task: Task,
    sites: Mapping[str, ImageSet],
    group_names: Mapping[Path, str],
    subgroups: SubgroupColumns,
) -> RunContents:
    """Score the model on labelled images."""
    origin, rule = reading.read_origin(model.folder), model.rule
    features = {name: model.features_of(images.paths) for name, images in sites.items()}
    tests = {
        name: _predictions(name, model.head.logits(features[name]), images)
        for name, images in sites.items()
    }
    assessment = _assess(task, tests, rule)
    for key, earlier in zip(task.parts, origin.operating_points, strict=False):
        if (point := assessment.operating_points.get(key)) and rule.parts[key].threshold:
            point.set_in_adapting = earlier.set_in_adapting
            if not origin.per_encoder:  # The rates there are of several classifiers together.
                point.validation = earlier.validation
    result = _result(
        origin,
        assessment,
        made_by="evaluate",
        cautions=[*_image_cautions(model, np.vstack(list(features.values())))],
        test_copies=_count_seen(model, ImageSet.join(sites.values())),
        per_site={
            name: SiteResult(
                encoder=model.encoder_name,
                largest_upload_bytes=0,
                test_images=len(images),
                **assessment.for_a_site(name),
            )
            for name, images in sites.items()
        },
    )
    splits = [SiteSplits(name, test=images) for name, images in sites.items()]
    scored = [(sites[name].paths, test.logits, rule) for name, test in tests.items()]
    result.subgroups = subgroups.figures(task, splits, scored, earlier=origin.subgroups)
    logits = [
        TestLogits(
            [*map(str, sites[name].paths)], test.logits, model.fingerprint, model.encoder_name
        )
        for name, test in tests.items()
    ]
    listed = list_images(splits, model.classes, group_names)
    private = {layout.SPLIT_LIST: split_list(listed, logits, model.info)}
    return RunContents(
        result, None, assessment.figures, images=listed, tests=logits, private=private
    )


def adapt_to_labels(
    model: StoredModel,
    task: Task,
    images: ImageSet,
    unlabelled: Sequence[Path],
    scales: Scales | None,
) -> RunContents:
    """Fit a head to these images. For the figures, each is scored by a head that never saw it.

    The site's `unlabelled` images help to find its colours and its shift. The colours are matched
    if more answers are then right. `scales` were measured on the site's deep images.
    """
    origin, head = reading.read_origin(model.folder), model.head
    label_cautions = list(_label_cautions(images, task))
    features = model.features_of(images.paths)
    before = head.logits(features)
    if _take_scale(model, scales):
        features = model.features_of(images.paths)
    fitted, usual = _fit(model, task, images, features, unlabelled), model.encoder.preprocessing
    if _match_colours(model, [*images.paths, *unlabelled]):
        matched = _fit(model, task, images, model.features_of(images.paths), unlabelled)
        plain, better = (task.count_correct(f.held_out, images.labels) for f in (fitted, matched))
        if better > plain:
            fitted = matched
        else:
            model.encoder.preprocessing = usual
    correction, typical, features, after = fitted
    is_matched = bool(model.encoder.preprocessing.colour_match)
    if typical and not is_matched:  # A later match would spoil a head that knows these colours.
        typical = replace(typical, colours=None)

    # The pairing that compares a site with itself alone compares before and after here.
    held_out = _predictions("", after, images, model.rule.answers(before))
    parts = {key: held_out.part(key) for key in task.parts}
    refitted = {key: own for key, own in parts.items() if len(np.unique(own.labels)) > 1}
    calibrations = {key: c for key, c in _calibrations(model.rule).items() if key not in refitted}
    calibrations |= {key: c for key, c in task.calibrations(held_out).items() if key in refitted}
    rule, points, doubts = _adapted_rule(model, origin, task, calibrations, refitted)
    assessment = _assess(task, {"": held_out}, rule)
    was, gain = _before_and_gain(task, before, held_out, assessment)
    for key, point in points.items() if task.has_findings else ():  # They are the only figures.
        points[key] = assessment.operating_points[key]
        points[key].set_in_adapting, points[key].validation = (
            point.set_in_adapting,
            point.validation,
        )
    result = _result(
        origin,
        replace(assessment, operating_points=points),
        made_by="adapt",
        cautions=[*doubts, *label_cautions, *_image_cautions(model, features)],
        test_copies=_count_seen(model, images),
        adaptation=Adaptation(
            images=len(images),
            unlabelled=len(unlabelled),
            labelled=True,
            matched_colours=is_matched,
            before=was,
            gain=gain,
            auroc_gain=_auroc_gain(task, images, (model.rule, before), (rule, after)),
        ),
    )
    return RunContents(result, _adapted(model, correction, typical, rule), assessment.figures)


class _Fitted(NamedTuple):
    """A site's head, its images' features, and their logits from heads that never saw them."""

    correction: Correction
    typical: Typical | None
    features: Features
    held_out: Matrix


def _fit(
    model: StoredModel, task: Task, images: ImageSet, features: Features, unlabelled: Sequence[Path]
) -> _Fitted:
    """Take the site's shift away, and correct the head by the labels."""
    head, labels, typical = model.head, images.labels, model.head.typical
    known = np.vstack([features, model.features_of(unlabelled)]) if unlabelled else features
    logits, points = head.logits_to_correct(known), head.points(features)
    shift = task.find_shift(logits, known, typical) if unlabelled and typical else None
    logits = logits[: len(images)]

    def fit(rows: Mask) -> Correction:
        if not shift:
            return task.fit_to_labels(logits[rows], points[rows], labels[rows])
        return task.fit_to_labels(logits[rows] - shift.offset, points[rows], labels[rows]).after(
            shift
        )

    held_out, folds = np.empty(logits.shape), assign_folds(images, _FOLDS, seed=0)
    for fold in np.unique(folds):
        rest = folds != fold
        held_out[~rest] = fit(rest)(logits[~rest], points[~rest])
    correction = fit(np.ones(len(images), bool))
    if typical and shift:
        typical = replace(typical, logits=typical.logits + shift.offset)
    typical = typical and typical.corrected(correction, points, labels)
    return _Fitted(correction, typical, features, held_out)


def _before_and_gain(
    task: Task, before: Matrix, after: Predictions, assessment: Assessment
) -> tuple[Estimate | None, Estimate | None]:
    """Return the model's score before adapting, and its gain. An accuracy goes by the rules."""
    if figures := assessment.figures:
        paired, figures.curve = figures.overall, None
        figures.overall = paired.model_copy(update={"alone": None, "gain": None})
        figures.per_site[""] = figures.overall
        return paired.alone, paired.gain
    old, new = (
        task.count_right(own, after.labels, after.groups, 0) for own in (before, after.logits)
    )
    return old.share(), new.gain_over(old)


def _auroc_gain(task: Task, images: ImageSet, *models: tuple[Rule, Matrix]) -> Estimate | None:
    """Return the second model's gain in the AUROC of the positive class, if there is one."""
    if task.positive is None:
        return None
    outputs = [Outputs.of(task, rule, logits) for rule, logits in models]
    figures = compare_outputs(task, images.labels, images.groups, outputs).figures
    return found.gain if (found := figures.get(auroc_of(task.positive))) else None


def adapt_without_labels(
    model: StoredModel, task: Task, paths: Sequence[Path], scales: Scales | None
) -> RunContents:
    """Match the site's colours and correct the head for its images, each only on clear evidence."""
    origin, head = reading.read_origin(model.folder), model.head
    if head.typical is None:
        raise InputError(
            f"{model.folder} cannot be adapted without labels, since it holds no description of "
            "its training images. Sort a few images into folders that are named as the classes."
        )
    if len(paths) < FEWEST_TO_ADAPT:
        raise InputError(
            f"Adapting without labels needs at least {FEWEST_TO_ADAPT} images, and this site has "
            f"{len(paths)}. Add more, or sort a few into folders that are named as the classes."
        )
    _take_scale(model, scales)
    features, calibrations = model.features_of(paths), _calibrations(model.rule)
    usual = model.encoder.preprocessing
    if _match_colours(model, paths):
        some = first_by_content(paths, IMAGES_TO_TRY_A_MATCH)
        tried, colours = model.features_of([paths[i] for i in some]), measure_colours(usual, paths)
        if keeps_match(tried, features[some], colours, head.logits_to_correct, head.typical):
            features = model.features_of(paths)
        else:
            model.encoder.preprocessing = usual
    is_matched = bool(model.encoder.preprocessing.colour_match)
    is_tuned = isinstance(model.info, TrainedInfo) and not model.info.classifier.frozen
    # An adapted head may know this site's classes better than its clusters do.
    tuned = head.points(features) if is_tuned and not origin.adaptation else None
    logits = head.logits_to_correct(features)
    if found := task.fit_without_labels(logits, features, head.typical, tuned):
        for key, shares in zip(task.parts, np.split(found.shares, len(task.parts)), strict=True):
            if key in calibrations and shares.any():
                calibrations[key] = calibrations[key].assuming(shares)
    changed = bool(found) or model.encoder.preprocessing != usual
    rule, points, doubts = _adapted_rule(model, origin, task, calibrations, {})
    result = _result(
        origin,
        Assessment(None, calibrations, operating_points=points),
        made_by="adapt",
        cautions=[
            *doubts,
            *_unlabelled_cautions(changed, len(paths)),
            *_image_cautions(model, features),
        ],
        adaptation=Adaptation(
            images=len(paths), labelled=False, changed=changed, matched_colours=is_matched
        ),
    )
    correction = found.correction if found else Correction.none(features.shape[1], task.outputs)
    return RunContents(result, _adapted(model, correction, head.typical, rule))


def _adapted(
    model: StoredModel, correction: Correction, typical: Typical | None, rule: Rule
) -> SavedModel:
    """Return the stored model with its new scales, colours, head and rule."""
    saved = model.head.corrected(reading.read_model(model.folder), correction, typical)
    info = saved.info.with_rule(model.fingerprint, rule)
    info.scales = model.encoder.preprocessing.scales
    if isinstance(info, TrainedInfo):
        info.colour_match = model.encoder.preprocessing.colour_match
    return replace(saved, info=info)


def _take_scale(model: StoredModel, measured: Scales | None) -> bool:
    """Read deep images on this site's scale from now on, if it has one, and tell if so."""
    encoder, stored = model.encoder, model.encoder.preprocessing.scales
    if stored is None or not measured:
        return False
    scales = (for_new_source(measured[0], stored),)
    encoder.preprocessing = replace(encoder.preprocessing, scales=scales)
    return scales != stored


def _match_colours(model: StoredModel, paths: Sequence[Path]) -> bool:
    """Match these images' colours from now on, in place of any others, and tell if that is new."""
    typical, usual = model.head.typical, model.encoder.preprocessing
    if typical is None or typical.colours is None:
        return False
    match = match_between(measure_colours(usual, paths), typical.colours)
    model.encoder.preprocessing = replace(usual, colour_match=match)
    return match != usual.colour_match


def _calibrations(rule: Rule) -> dict[str, Calibration]:
    return {key: part.calibration for key, part in rule.parts.items() if part.calibration}


def _assess(task: Task, tests: Mapping[str, Predictions], rule: Rule) -> Assessment:
    """Test a model whose rule is known."""
    sites = {name: (None, test) for name, test in tests.items()}
    thresholds = {key: own.threshold.confidence for key, own in rule.parts.items() if own.threshold}
    return assess_here(task, sites, _calibrations(rule), thresholds)


def _adapted_rule(
    model: StoredModel,
    origin: RunResult,
    task: Task,
    calibrations: Mapping[str, Calibration],
    held_out: Mapping[str, Predictions],
) -> tuple[Rule, dict[str, OperatingPoint], list[Caution]]:
    """Return the rule, its operating points and the cautions. The mappings are by task's part."""
    rules, points, doubts = {}, {}, []
    earlier = dict(zip(task.parts, origin.operating_points, strict=False))
    for key, part in task.parts.items():
        calibration, threshold = calibrations.get(key), None
        if part.positive is not None:
            points[key], own = _adapted_threshold(
                model.rule.parts[key], earlier.get(key), part, calibration, held_out.get(key)
            )
            threshold = points[key].threshold
            doubts += [(part.positive, doubt) for doubt in own]
        rules[key] = part.rule(calibration, threshold)
    cautions = for_findings(doubts) if task.has_findings else (doubt for _, doubt in doubts)
    return task.rule_of(rules), points, list(cautions)


def _adapted_threshold(
    rule: Rule,
    earlier: OperatingPoint | None,
    task: Task,
    calibration: Calibration | None,
    held_out: Predictions | None,
) -> tuple[OperatingPoint, list[Caution]]:
    """Set the threshold again if there are labels enough, or else keep that of the run's `rule`.

    That can be kept only as far as the adapted model's confidences are calibrated too.
    """
    calibrations = {"": calibration} if calibration else {}
    point = assess_here(task, {"": (held_out, None)}, calibrations).operating_point
    assert point is not None
    point.set_in_adapting, point.left_out = held_out is not None, []
    if point.threshold is not None and not point.target:
        return point, []
    if point.threshold is not None:
        return point, [_untested_threshold("was set again on these same images")]
    if not (calibration and (kept := rule.recalibrated(calibration).threshold)):
        return point, []
    point.threshold, point.set_on, point.validation = kept.confidence, 0, None
    point.set_in_adapting = bool(earlier and earlier.set_in_adapting)
    lack = f"too few labels for a new one, which takes {task.images_for_threshold}"
    why = lack if held_out else "no labels that could set a new one"
    return point, [_untested_threshold(f"is still that of the run, since there are {why}")]


def _count_seen(model: StoredModel, images: ImageSet) -> int:
    """Count the images whose labels shaped the model, as far as this user can know them."""
    return len(splits_in([seen for seen in seen_images(model.folder) if seen.label], images.paths))


def _result(origin: RunResult, assessment: Assessment, **own: Any) -> RunResult:
    inherited = origin.model_dump(include={"method", "classes", "validation_accuracy", "forecast"})
    defaults = {"sites": origin.sites_in_model, "bytes_per_site": 0, "per_site": {}}
    return RunResult(**inherited | defaults | assessment.for_the_result(origin.classes) | own)


def _image_cautions(model: StoredModel, features: Features) -> Iterator[Caution]:
    flags = model.unfamiliar(features)
    if flags.mean() > _MANY_UNFAMILIAR:
        yield unfamiliar_images(int(flags.sum()), len(flags))


def _predictions(
    name: str, scores: Matrix, images: ImageSet, before: Integers | None = None
) -> Predictions:
    return Predictions(scores, images.labels, images.groups, derive_seed(0, name), before)


def _untested_threshold(origin: str) -> Caution:
    return Caution(
        kind="untested-threshold",
        text=f"The threshold {origin}, so it is untested. Check it with `fedsight evaluate` on "
        "other labelled images.",
    )


def _label_cautions(images: ImageSet, task: Task) -> Iterator[Caution]:
    """Refuse labels that cannot be adapted to, and warn of those that hardly can."""
    counts = images.class_sizes(len(task.classes))
    if task.has_findings and not counts.any():
        raise InputError(
            "No finding is present in some of the labelled images and absent in others, so there "
            "is nothing to adapt to. Add a few images of the other kind."
        )
    # A finding's count is that of its rarer class, so it is never most of the images.
    name, share = task.classes[int(counts.argmax())], counts.max() / len(images)
    if share == 1:
        raise InputError(
            f'All the labelled images are of the class "{name}", so the site\'s look cannot be '
            "told from that class's. Add a few images of each other class."
        )
    if (groups := len(np.unique(images.groups))) < _FEWEST_GROUPS:
        raise InputError(
            f"Adapting needs at least {_FEWEST_GROUPS} labelled images, or groups of them, and "
            f"there are {groups}. Five of each class are a good start."
        )
    if share >= _NEARLY_ONE_CLASS:
        yield Caution(
            kind="one-class",
            text=f"{percent(share)} of the images are of one class, {quoted(name)}, so the "
            "accuracy says little of the others, which adapting may have harmed.",
        )


def _unlabelled_cautions(changed: bool, images: int) -> Iterator[Caution]:
    if not changed:
        yield Caution(
            kind="unchanged",
            text="These images show no clear shift from the training images, or one that a common "
            "class would explain, so the head is as it was. To adapt it, label a few of them.",
        )
        return
    if images < _ENOUGH_UNLABELLED:
        yield Caution(
            kind="few-images",
            text=f"With only {counted(images, 'image')}, adapting is unreliable. "
            f"{_ENOUGH_UNLABELLED} or more are better.",
        )
    yield Caution(
        kind="untested",
        text="Adapting without labels helps on average, but not at every site. Check it on "
        "labelled images.",
    )
