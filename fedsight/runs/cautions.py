"""Warnings about a run's result. The terminal, the report and result.json all show these."""

from collections.abc import Iterable, Iterator

from fedsight.config.registry import method_named
from fedsight.core.errors import listed
from fedsight.core.wording import counted, decimal, percent, quoted
from fedsight.evaluation.figures import (
    SUBGROUP_FIGURES,
    Detection,
    Figures,
    OperatingPoint,
    fewest_images_for,
)
from fedsight.evaluation.subgroups import NAMES, OTHERS
from fedsight.runs.finished import Run
from fedsight.runs.formats import DATA_CAUTION, Caution, RunResult

ODD_SUMMARIES = "summaries"
# These speak of the shared model as a whole, so a site's copy of the run may have them too.
_MODEL_KINDS = {
    *("worse-than-guessing", "far-below-validation", "confident-and-wrong", "low-forecast"),
    *("no-threshold", "rough-threshold", "threshold-fails", "threshold-leaves-out"),
    *("one-class-test", "weak-subgroup", "pooled-subgroups"),
}

_LARGE_DROP = 0.1
_OVERCONFIDENCE = 0.15
_FEW_IMAGES, _FEW_GROUPS = 10, 30
_VANISHED = 0.1  # As a part of an equal share.
# With fewer on its wrong side, a threshold depends much on which patients were drawn.
_FEWEST_MISTAKES = 5
_LARGE_SHORTFALL = 0.05
_MANY_POOLED = 0.25


def with_cautions(run: Run, more: Iterable[Caution] = ()) -> RunResult:
    """Return the run's result with its cautions: the most serious first, and then those given."""
    cautions = [*threshold_cautions(run), *_model_cautions(run)]
    cautions += [*_subgroup_cautions(run.result), *more]
    cautions += [*_site_cautions(run.result), *_test_cautions(run)]
    cautions.sort(key=lambda caution: caution.kind == ODD_SUMMARIES)  # These are only hints.
    return run.result.model_copy(update={"cautions": cautions})


def cautions_of(run: Run) -> list[Caution]:
    """Return the stored cautions, or work them out for a run that stored none."""
    result = run.result if run.result.cautions is not None else with_cautions(run)
    return result.cautions or []


def cautions_for_a_site(whole: RunResult, reduced: RunResult) -> list[Caution]:
    """Return those that a site's copy may show: of the shared model, and of the site itself."""
    shared = (caution for caution in whole.cautions or () if caution.kind in _MODEL_KINDS)
    return [*shared, *_site_cautions(reduced)]


def about_the_data(warnings: Iterable[str]) -> list[Caution]:
    """Return warnings as cautions, of the kind that only the private folder stores."""
    return [Caution(kind=DATA_CAUTION, text=text) for text in warnings]


def unfamiliar_images(flagged: int, images: int) -> Caution:
    """Return the caution for images that lie far from the training images."""
    return Caution(
        kind="unfamiliar-images",
        text=f"{flagged:,} of {counted(images, 'image')} {'is' if flagged == 1 else 'are'} unlike "
        "the training images. For an image of the wrong kind, the model's answer means nothing.",
    )


def guessing(run: Run) -> tuple[str, float]:
    """Return the best way to answer without looking at the images, and how often it is right."""
    if baseline := run.baseline:
        return f"always answering {quoted(baseline.answer)}", baseline.accuracy
    return "guessing at random", 1 / len(run.result.classes)


def finding(point: OperatingPoint, rates: Detection | None, doing: bool = False) -> str | None:
    """Say how many of each kind of image the model gets right, if it is known for both."""
    if rates is None or rates.sensitivity is None or rates.specificity is None:
        return None
    finds, clears = ("finding", "clearing") if doing else ("finds", "clears")
    return (
        f"{finds} {percent(rates.sensitivity)} of the {quoted(point.positive)} images and "
        f"{clears} {percent(rates.specificity)} of the others"
    )


def _model_cautions(run: Run) -> Iterator[Caution]:
    result, figures, validation = run.result, run.figures, run.result.validation_accuracy
    if run.has_threshold:
        # Where the positive class is rare, always answering "no" beats any useful threshold.
        point, validation = result.operating_point, None
        if (
            point
            and (found := finding(point, point))
            and (point.sensitivity or 0) + (point.specificity or 0) <= 1
        ):
            yield Caution(
                kind="worse-than-guessing",
                text=f"The model is no better than guessing {run.where}. It {found}.",
            )
    if validation and result.macro_auroc and result.macro_auroc < validation - _LARGE_DROP:
        yield Caution(
            kind="far-below-validation",
            text=f"The model does far worse {run.where} (a macro AUROC of "
            f"{decimal(result.macro_auroc)}) than on the validation images of the sites that "
            f"trained it ({decimal(validation)}).",
        )
    if figures:
        accuracy, (guess, share) = figures.overall.accuracy, guessing(run)
        if accuracy.value < share and not run.has_threshold:
            yield Caution(
                kind="worse-than-guessing",
                text=f"The model is worse than guessing {run.where}. It is right on "
                f"{percent(accuracy.value)}, and {guess} would be right on {percent(share)}.",
            )
        if validation and accuracy.high < validation and accuracy.value < validation - _LARGE_DROP:
            yield Caution(
                kind="far-below-validation",
                text=f"The model does far worse {run.where} ({percent(accuracy.value)}) than on "
                f"the validation images of the sites that trained it ({percent(validation)}).",
            )
        yield from _overconfidence(run, figures)
    forecast = None if result.made_by else result.forecast
    if forecast and forecast.stand_in and result.holdout:  # The test tells of the model itself.
        forecast = None
    if forecast and validation and forecast.mean < validation - _LARGE_DROP:
        score = decimal if result.findings else percent
        scored = "a frozen head that stands in scored" if forecast.stand_in else "it was"
        yield Caution(
            kind="low-forecast",
            text=f"Do not expect the validation {result.measure} of {score(validation)} at a new "
            f"site. With each training site left out in turn, {scored} {score(forecast.mean)} "
            "there on average.",
        )
    if (done := result.adaptation) and (gain := done.auroc_gain or done.gain) and gain.value < 0:
        yield Caution(
            kind="adaptation-hurt",
            text="Adapting made the model worse on these images"
            + ("." if gain.high < 0 else ", though by no more than chance can explain."),
        )


def _overconfidence(run: Run, figures: Figures) -> Iterator[Caution]:
    """Look at the surest answers, and failing that at all of them."""
    for least, which in ((0.9, "On its surest answers"), (0, "On average")):
        bands = [band for band in figures.confidence if band.low >= least]
        if (images := sum(band.images for band in bands)) < _FEW_IMAGES:
            continue
        confidence = sum(band.images * band.confidence for band in bands) / images
        accuracy = sum(band.images * band.accuracy for band in bands) / images
        if accuracy < confidence - _OVERCONFIDENCE:
            yield Caution(
                kind="confident-and-wrong",
                text=f"The model is confident and wrong {run.where}. {which} it claims "
                f"{percent(confidence)}, and is right on {percent(accuracy)}.",
            )
            return


def _subgroup_cautions(result: RunResult) -> Iterator[Caution]:
    for column, subgroups in (result.subgroups or {}).items():
        for name, subgroup in subgroups.items():
            if shortfalls := [
                f"{SUBGROUP_FIGURES[own.figure]}{f' for {quoted(own.about)}' if own.about else ''} "
                f"is {write(own.value)} there and {write(own.others)} in the other images"
                for own in subgroup.worse
                for write in [decimal if own.figure == "auroc" else percent]
            ]:
                yield Caution(
                    kind="weak-subgroup",
                    text=f"The model does clearly worse where {quoted(column)} is {quoted(name)}. "
                    f"Its {'. Its '.join(shortfalls)}.",
                )
        images, pooled = sum(own.images for own in subgroups.values()), subgroups.get(NAMES[OTHERS])
        if pooled and pooled.images > _MANY_POOLED * images:
            yield Caution(
                kind="pooled-subgroups",
                text=f"For {quoted(column)}, {pooled.images:,} of the {images:,} test images are "
                "in subgroups too small to show. Test on more images, or use fewer values.",
            )


def threshold_cautions(run: Run) -> Iterator[Caution]:
    """Yield the cautions about the threshold, the most serious first, or about each finding."""
    if point := run.result.operating_point:
        yield from _at_a_threshold(run, point)
    findings = (run.result.findings or {}).items()
    yield from for_findings((name, c) for name, own in findings for c in _of_a_finding(run, own))


def for_findings(cautions: Iterable[tuple[str, Caution]]) -> Iterator[Caution]:
    """Yield each distinct caution once, after the names of the findings that it is about."""
    names: dict[tuple[str, str], list[str]] = {}
    for name, caution in cautions:
        names.setdefault((caution.kind, caution.text), []).append(quoted(name))
    for (kind, text), own in names.items():
        yield Caution(kind=kind, text=f"{listed(own)}: {text}")


def _of_a_finding(run: Run, point: OperatingPoint) -> Iterator[Caution]:
    if point.auroc is not None and point.auroc <= 0.5:
        text = f"The model is no better than guessing {run.where}."
        yield Caution(kind="worse-than-guessing", text=text)
    yield from _at_a_threshold(run, point)
    if run.result.tests_findings and not point.images:
        yield Caution(kind="untested-class", text="No test image has a label for it.")


def _at_a_threshold(run: Run, point: OperatingPoint) -> Iterator[Caution]:
    if point.threshold is None:
        yield Caution(kind="no-threshold", text=_why_there_is_none(run, point))
    else:
        yield from _failure(run, point)
        yield from _roughness(point)
    if bool(point.positives) != bool(point.negatives):
        rate, images = ("specificity", "only") if point.positives else ("sensitivity", "no")
        yield Caution(
            kind="one-class-test",
            text=f"The test has {images} images of {quoted(point.positive)}, so it cannot show the "
            f"{rate} or the AUROC, and its predictive values mean little. Test on both kinds.",
        )
    if point.left_out:
        yield Caution(
            kind="threshold-leaves-out",
            text="The figures at the threshold leave out the sites that send no scores or "
            f"whose encoder has no threshold: {listed(map(quoted, point.left_out))}.",
        )


def _why_there_is_none(run: Run, point: OperatingPoint) -> str:
    cause = "Use `fedsight adapt` with labelled images to set one"
    if run.result.findings and not run.result.made_by and not point.validation:
        cause = "No validation image has a label for it"
    elif not run.result.made_by and not point.validation:
        cause = "No site's limits let it send the counts by class on which one is set"
    elif point.target and not run.result.made_by:
        rate, share = point.target
        cause = (
            f"A {rate} of {share:g} takes {fewest_images_for(share):,} or more validation images "
            f"{_kind(point)}. Lower --{rate}, or raise --validation-fraction"
        )
    return f"No threshold is set, so the model answers by its scores alone. {cause}."


def _kind(point: OperatingPoint) -> str:
    return f"that are {'not ' if point.target_specificity else ''}{quoted(point.positive)}"


def _failure(run: Run, point: OperatingPoint) -> Iterator[Caution]:
    """Compare the rate that was set with its target, and the other with its validation."""
    for rate in ("specificity", "sensitivity"):
        tested = point.estimate(rate)
        validated = point.validation.estimate(rate) if point.validation else None
        if tested and point.target and point.target[0] == rate:
            expected, source = point.target[1], "that it was set for"
            is_certain = tested.high < expected
        elif tested and validated and tested.high < validated.low:
            expected, source, is_certain = validated.value, "in validation", True
        else:
            continue
        if is_certain or tested.value < expected - _LARGE_SHORTFALL:
            yield Caution(
                kind="threshold-fails",
                text=f"The threshold {'does' if is_certain else 'may'} not hold {run.where}. Its "
                f"{rate} is {percent(tested.value)} ({percent(tested.low)} to "
                f"{percent(tested.high)}), against the {percent(expected)} {source}.",
            )


def _roughness(point: OperatingPoint) -> Iterator[Caution]:
    if point.target and point.set_on:
        enough = round(_FEWEST_MISTAKES / (1 - point.target[1]))
        if point.set_on < enough:
            yield Caution(
                kind="rough-threshold",
                text=f"The threshold is rough, because too few images {_kind(point)} set it. "
                f"Counting each group once there were {point.set_on:,}, and {enough:,} or more "
                "would be better.",
            )


def _site_cautions(result: RunResult) -> Iterator[Caution]:
    gains = {name: site.gain for name, site in result.per_site.items() if site.gain}
    for sites, text in (
        ([s for s, gain in gains.items() if gain.high < 0], "Better off alone"),
        (
            [s for s, gain in gains.items() if gain.value < 0 <= gain.high],
            "Scored higher alone, though by no more than chance can explain",
        ),
        ([s for s in result.better_alone or () if s not in gains], "Scored higher alone"),
    ):
        if sites:
            yield Caution(kind="better-alone", text=f"{text}: {listed(map(quoted, sites))}.")

    weights = (result.weights or {}) if method_named(result.method).uses_ga else {}
    for site, (*_, last) in weights.items():
        if last is not None and last < _VANISHED / len(weights):
            yield Caution(
                kind="vanished-weight",
                text=f"The weight of {quoted(site)} has all but vanished ({last:.3f}), so the "
                "model learns little from its images. The setting --min-weight keeps a site in.",
            )
    for site, steps in result.missed.items():
        yield Caution(kind="missed", text=f"The site {quoted(site)} missed {listed(steps)}.")
    for site, reason in (result.refused or {}).items():
        yield Caution(kind="left-out", text=f"The summary of {quoted(site)} was refused: {reason}.")
    for sites, text in (
        (result.outliers or [], "Left out as an outlier"),
        (result.empty_sites, "Left out for having no training images"),
    ):
        if sites:
            yield Caution(kind="left-out", text=f"{text}: {listed(map(quoted, sites))}.")


def _test_cautions(run: Run) -> Iterator[Caution]:
    result, figures = run.result, run.figures
    if copies := result.test_copies:
        yield Caution(
            kind="test-copies",
            text=f"The test has {counted(copies, 'image')} that the model has seen in training or "
            "validation, as they are or as near copies, which inflates the score. Score other "
            "images for a figure to report.",
        )
    texts = {}
    if (figures or result.findings) and not (result.holdout or result.made_by):
        texts["no-holdout"] = (
            "No site was held out, so the test does not show how the model does at a new site."
        )
    if figures:
        overall = figures.overall
        if overall.groups < _FEW_GROUPS:
            few = counted(overall.groups, "image" if overall.groups == overall.images else "group")
            texts["small-test"] = f"The test has only {few}, so its figures are rough."
        if (by_group := figures.by_group) and by_group.mixed:
            texts["mixed-groups"] = (
                f"In {by_group.mixed:,} of the test's {by_group.groups + by_group.mixed:,} groups "
                "the images have different labels, so no one answer is right. The figures by group "
                "leave those groups out, and the figures by image keep them."
            )
        if untested := [quoted(name) for name, row in run.classes_weakest_first if not row.images]:
            texts["untested-class"] = f"The test has no images of {listed(untested)}."
        if run.settings.get("epsilon") is not None and not result.made_by:
            texts["private-sites"] = (
                "Under differential privacy the sites sent no scores. The test was made outside "
                "the federation, and there is no comparison with staying alone."
            )
    if not result.calibrated and run.settings.get("readout") != "none":
        texts["uncalibrated"] = (
            "Confidences are not calibrated: do not read them as chances of being right."
        )
    if result.skipped_images:
        texts["skipped"] = f"Left out as unreadable: {counted(result.skipped_images, 'image')}."
    yield from (Caution(kind=kind, text=text) for kind, text in texts.items())
