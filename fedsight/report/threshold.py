"""What the terminal and the report say of a run's threshold, and the cautions about it."""

from fedsight.core.wording import setting
from fedsight.evaluation.figures import (
    Detection,
    OperatingPoint,
)
from fedsight.runs.formats import RunResult


def rule(result: RunResult, point: OperatingPoint) -> str:
    """Say when the model answers the positive class, and where the threshold comes from."""
    has_several = result.per_encoder and point.threshold is not None and point.target
    return point.rule(point.threshold) + (" Each other encoder has its own." if has_several else "")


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
