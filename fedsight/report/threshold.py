"""What the terminal and the report say of a run's threshold, and the cautions about it."""

from collections.abc import Iterator

from fedsight.core.errors import listed
from fedsight.evaluation.figures import (
    Detection,
    OperatingPoint,
    fewest_images_for,
)
from fedsight.report.run import Run
from fedsight.report.wording import interval, percent, quoted, setting
from fedsight.runs.formats import Caution, RunResult

NO_THRESHOLD, ROUGH_THRESHOLD = "no-threshold", "rough-threshold"
THRESHOLD_FAILS, ONE_CLASS_TEST = "threshold-fails", "one-class-test"
UNTESTED_THRESHOLD, THRESHOLD_LEAVES_OUT = "untested-threshold", "threshold-leaves-out"

# With fewer on its wrong side, a threshold depends much on which patients were drawn.
_FEWEST_MISTAKES = 5
_LARGE_SHORTFALL = 0.05


def rule(result: RunResult, point: OperatingPoint) -> str:
    """Say when the model answers the positive class, and where the threshold comes from."""
    has_several = result.per_encoder and point.threshold is not None and point.target
    return point.rule(point.threshold) + (" Each other encoder has its own." if has_several else "")


def finding(point: OperatingPoint, rates: Detection | None, doing: bool = False) -> str | None:
    """Say how many of each kind of image the model gets right, if it is known for both."""
    if rates is None or rates.sensitivity is None or rates.specificity is None:
        return None
    finds, clears = ("finding", "clearing") if doing else ("finds", "clears")
    return (
        f"{finds} {percent(rates.sensitivity)} of the {quoted(point.positive)} images and "
        f"{clears} {percent(rates.specificity)} of the others"
    )


def rows(result: RunResult, point: OperatingPoint) -> list[tuple[str, str, Detection]]:
    """Return the rates that are known, each with whose images they are of, and which."""
    tested = result.holdout or ("These images" if result.made_by else "All sites")
    found = [(tested, "test", point), (tested, "test, by group", point.by_group)]
    found += [
        (setting(result.per_site[alone.sites[0]].encoder), "test", alone.operating_point)
        for alone in (result.per_encoder or {}).values()
    ]
    if point.set_in_adapting:
        found.append(("Adapted to", "cross-validation", point.validation))
    else:
        found.append(("All sites", "validation", point.validation))
    sites = {name: site for name, site in result.per_site.items() if site.operating_point}
    with_tests = [name for name, site in sites.items() if site.scored_on == "test"]
    if len(with_tests) == 1 and (result.holdout or not result.copy_for):  # Its row is the first.
        del sites[with_tests[0]]
    found += [(name, site.scored_on or "", site.operating_point) for name, site in sites.items()]
    return [
        (who, images, rates)
        for who, images, rates in found
        if rates and rates.positives + rates.negatives
    ]


def threshold_cautions(run: Run) -> Iterator[Caution]:
    """Yield the cautions about the threshold, the most serious first."""
    point = run.result.operating_point
    if point is None:
        return
    if point.threshold is None:
        yield Caution(kind=NO_THRESHOLD, text=_why_there_is_none(run, point))
    else:
        yield from _failure(run, point)
        yield from _roughness(point)
    if bool(point.positives) != bool(point.negatives):
        rate, images = ("specificity", "only") if point.positives else ("sensitivity", "no")
        yield Caution(
            kind=ONE_CLASS_TEST,
            text=f"The test has {images} images of {quoted(point.positive)}, so it cannot show the "
            f"{rate} or the AUROC, and its predictive values mean little. Test on both kinds.",
        )
    if point.left_out:
        yield Caution(
            kind=THRESHOLD_LEAVES_OUT,
            text="The figures at the threshold leave out the sites that send no scores or "
            f"whose encoder has no threshold: {listed(map(quoted, point.left_out))}.",
        )


def _why_there_is_none(run: Run, point: OperatingPoint) -> str:
    cause = "Use `fedsight adapt` with labelled images to set one"
    if not run.result.made_by and not point.validation:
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
                kind=THRESHOLD_FAILS,
                text=f"The threshold {'does' if is_certain else 'may'} not hold {run.where}. Its "
                f"{rate} is {percent(tested.value)} ({interval(tested)}), against the "
                f"{percent(expected)} {source}.",
            )


def _roughness(point: OperatingPoint) -> Iterator[Caution]:
    if point.target and point.set_on:
        enough = round(_FEWEST_MISTAKES / (1 - point.target[1]))
        if point.set_on < enough:
            yield Caution(
                kind=ROUGH_THRESHOLD,
                text=f"The threshold is rough, because too few images {_kind(point)} set it. "
                f"Counting each group once there were {point.set_on:,}, and {enough:,} or more "
                "would be better.",
            )
