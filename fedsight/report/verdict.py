"""The report's opening: how good the model is, where, and against what."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedsight.errors import listed
from fedsight.evaluation.figures import Accuracy, Figures
from fedsight.report.run import Run
from fedsight.report.wording import counted, interval, percent, points, quoted

_FEW_GROUPS = 30


@dataclass(frozen=True)
class Verdict:
    """One sentence, the sentences that put it in proportion, and what the reader should mind."""

    headline: str
    findings: list[str]
    cautions: list[str]


def verdict(run: Run) -> Verdict:
    """Say what the run shows, and no more."""
    cautions = list(_cautions(run))
    if run.figures is None:
        return Verdict(*_untested(run), cautions)
    overall, holdout = run.figures.overall, run.result.holdout
    where = (
        f"at {quoted(holdout)}, a site that took no part" if holdout else "set aside for testing"
    )
    headline = (
        f"The model is right on {percent(overall.accuracy.value)} of "
        f"{counted(overall.images, 'image')} {where}."
    )
    findings = [
        f"Its true accuracy on such images is likely {interval(overall.accuracy)} (95% interval).",
        *_against_alone(overall),
        *_against_guessing(run, overall),
        *_against_validation(run),
        *_weak_spots(run, run.figures),
    ]
    return Verdict(headline, findings, cautions)


def _untested(run: Run) -> tuple[str, list[str]]:
    sites = counted(len(run.result.sites), "site")
    if run.settings.get("readout") == "none":
        return "This run made no classifier, so it has no accuracy.", [
            f"It measured how alike the classes are, from the summaries of {sites}."
        ]
    return "No site has tested this model, so its accuracy is unknown.", [
        f"It was built from the summaries of {sites}. A fresh run with these sites would test it."
    ]


def _against_alone(overall: Accuracy) -> Iterator[str]:
    if overall.alone and (gain := overall.gain):
        judgement = "This test cannot tell together from alone"
        if gain.low > 0 or gain.high < 0:
            judgement = f"The sites do {'better' if gain.low > 0 else 'worse'} together"
        yield (
            f"{judgement}: with only its own class means, a site is right on "
            f"{percent(overall.alone.value)}. Joining changes that by {points(gain.value)} points "
            f"({points(gain.low)} to {points(gain.high)})."
        )


def _against_guessing(run: Run, overall: Accuracy) -> Iterator[str]:
    if classes := run.classes_weakest_first:
        name, commonest = max(classes, key=lambda row: row[1].images)
        guess, share = f"Always answering {quoted(name)}", commonest.images / overall.images
        guess += ", the test's commonest class,"
    else:
        guess, share = "Guessing at random", 1 / len(run.result.classes)
    doubt = "" if overall.accuracy.low > share else " The model is not shown to beat that."
    yield f"{guess} would be right on {percent(share)}.{doubt}"


def _against_validation(run: Run) -> Iterator[str]:
    result = run.result
    if result.validation_accuracy is not None:
        chosen = (result.averaged_rounds or 1) == 1 and len(run.rounds) > 1
        yield (
            f"At the {len(result.sites)} sites that trained it, it is right on "
            f"{percent(result.validation_accuracy)} of the validation images."
            + (" They chose the round, so they flatter it." if chosen else "")
        )


def _weak_spots(run: Run, figures: Figures) -> Iterator[str]:
    by_site = {name: site.accuracy.value for name, site in figures.per_site.items()}
    worst, best = min(by_site, key=by_site.__getitem__), max(by_site, key=by_site.__getitem__)
    if by_site[worst] < by_site[best]:
        yield (
            f"By site it ranges from {percent(by_site[worst])} at {quoted(worst)} to "
            f"{percent(by_site[best])} at {quoted(best)}."
        )
    for name, weakest in run.classes_weakest_first[:1]:
        if weakest.sensitivity and weakest.sensitivity.value < figures.overall.accuracy.value:
            yield (
                f"Its weakest class is {quoted(name)}: it finds "
                f"{percent(weakest.sensitivity.value)} of {counted(weakest.images, 'image')}."
            )


def _cautions(run: Run) -> Iterator[str]:
    result = run.result
    if result.method == "ga":
        yield (
            "One run cannot show whether Generalization Adjustment helped. To find out, compare it "
            "with its base over several seeds, with the command “fedsight benchmark”."
        )
    if run.figures:
        yield from _limits_of_the_test(run, run.figures.overall)
    if not result.calibrated and run.settings.get("readout") != "none":
        yield "Confidences are not calibrated: do not read them as chances of being right."
    if result.skipped_images:
        yield f"Left out as unreadable: {counted(result.skipped_images, 'image')}."
    for site, occasions in result.missed.items():
        yield f"The site {quoted(site)} missed {listed(occasions)}."
    for site, reason in (result.refused or {}).items():
        yield f"The summary of {quoted(site)} was refused: {reason}."
    for text, sites in (
        ("Left out for agreeing with no other site", result.outliers),
        ("Left out for having no training images", result.empty_sites),
        ("Scored higher alone", result.better_alone),
    ):
        if sites:
            yield f"{text}: {listed(map(quoted, sites))}."


def _limits_of_the_test(run: Run, overall: Accuracy) -> Iterator[str]:
    if not run.result.holdout:
        yield "No site was held out, so this does not show how the model does at a new site."
    if copies := run.result.test_copies:
        yield (
            f"The test has {counted(copies, 'image')} that the sites also trained or validated on, "
            "pixel for pixel, which inflates the score. The command “fedsight check” lists copies."
        )
    if overall.groups < _FEW_GROUPS:
        unit = "image" if overall.groups == overall.images else "group"
        yield f"The test has only {counted(overall.groups, unit)}, so its figures are rough."
    if untested := [quoted(name) for name, row in run.classes_weakest_first if not row.images]:
        yield f"The test has no images of {listed(untested)}."
    if run.settings.get("epsilon") is not None:
        yield (
            "Under differential privacy the sites sent no scores. The test was made outside the "
            "federation, and there is no comparison with staying alone."
        )
