"""The report's opening: how good the model is, whether to use it, and what to do next."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean

from fedsight.core.wording import count, counted, percent, points, quoted
from fedsight.evaluation.figures import Accuracy, Figures, Forecast
from fedsight.report.wording import effect_of, interval
from fedsight.runs import cautions
from fedsight.runs.finished import Run

# A sentence, and the command that does what it says.
NextStep = tuple[str, str]


@dataclass(frozen=True)
class Opening:
    """The verdict; whether to use the model, by place; what to do; and the finer findings."""

    headline: str
    answers: dict[str, str]
    steps: list[NextStep]
    findings: list[str]
    at_home: str = ""


def opening_of(run: Run) -> Opening:
    """Say what the run shows, and no more."""
    if run.settings.get("readout") == "none":
        sites = counted(len(run.result.sites_in_model), "site")
        findings = [f"It measured how alike the classes are, from the summaries of {sites}."]
        return Opening("This run made no classifier, so it has no accuracy.", {}, [], findings)
    kinds = {caution.kind for caution in cautions.cautions_of(run)}
    if run.result.made_by:
        answers, steps = {"Here:": _here(run, kinds)}, list(_steps_here(run, kinds))
    else:
        answers = {"At a new site:": _at_a_new_site(run, kinds)}
        if run.members:
            place = "Here:" if run.result.copy_for else "At a site that took part:"
            answers[place] = _at_the_threshold(run) or _at_a_member(run)
        steps = list(_steps_after_a_run(run))
    return Opening(_headline(run), answers, steps, list(_findings(run)), " ".join(_at_home(run)))


def _headline(run: Run) -> str:
    """Tell how the model does at a site that took no part, if anything shows that."""
    result, point = run.result, run.result.operating_point
    guess, share = cautions.guessing(run)
    against = f"{guess[0].upper()}{guess[1:]} would be right on {percent(share)}."
    if forecast := run.leading_forecast:
        return (
            f"At a site that took no part, expect the model to be right on roughly "
            f"{percent(forecast.mean)}. {against}"
        )
    if result.accuracy is None:
        if result.adaptation:
            images = counted(result.adaptation.images, "image")
            return f"The model is adapted to {images} without labels, so its accuracy is unknown."
        return "No site has tested this model, so its accuracy is unknown."
    model, where = "The model", "set aside at the sites that trained it"
    if result.holdout:
        where = f"at {quoted(result.holdout)}, a site that took no part"
    elif result.adaptation:
        model, where = "The adapted model", "that it was not fitted to"
    elif result.made_by:
        where = "that it was given"
    images = counted(run.figures.overall.images, "image") if run.figures else "the images"
    if point and (finding := cautions.finding(point, point)):
        return (
            f"{model} {finding}, among {images} {where}. It is right on "
            f"{percent(result.accuracy)} in all. {against}"
        )
    return f"{model} is right on {percent(result.accuracy)} of {images} {where}. {against}"


def _at_home(run: Run) -> Iterator[str]:
    """Tell what comes second: how the model does at the sites that trained it."""
    result = run.result
    if result.validation_accuracy is not None and not result.adaptation:
        yield (
            f"At the {len(result.sites)} sites that trained it, it is right on "
            f"{percent(result.validation_accuracy)} of the validation images. That is optimistic: "
            "they come from the same places as its training images, and helped to make the model."
        )
    if run.leading_forecast and result.accuracy is not None:
        yield f"On the test images of those sites it is right on {percent(result.accuracy)}."
    if not result.copy_for:
        return
    site, where = result.per_site[result.copy_for], f"At {quoted(result.copy_for)}, the"
    point = result.operating_point
    if point and (finding := cautions.finding(point, site.operating_point)):
        yield f"{where} shared model {finding}, among its {site.scored_on} images."
    elif site.own_accuracy is not None and site.kept_back_images:
        images = counted(site.kept_back_images, "image")
        yield f"{where} site's own model is right on {percent(site.own_accuracy)} of {images}."
    elif site.accuracy is not None and site.test_images:
        images = counted(site.test_images, "image")
        yield f"{where} model is right on {percent(site.accuracy)} of {images}."
    else:
        yield f"{where} model has not been tested."


def _at_the_threshold(run: Run) -> str | None:
    """Answer for the members with the shared model, since their own have no threshold."""
    result = run.result
    if not (point := result.operating_point):
        return None
    rates, images = (point.validation, "validation") if result.holdout else (point, "test")
    if result.copy_for:
        site = result.per_site[result.copy_for]
        rates, images = site.operating_point, site.scored_on or ""
    finding = cautions.finding(point, rates, doing=True)
    source = "test images" if images == "test" else "validation images, so they are optimistic"
    return finding and f"Yes, if {finding} is enough. Those figures are of the {source}."


def _at_a_member(run: Run) -> str:
    own = [site.own_accuracy or 0 for site in run.members.values()]
    gains = [site.gain for site in run.members.values() if site.gain]
    helped, hurt = sum(g.low > 0 for g in gains), sum(g.high < 0 for g in gains)
    if len(own) == 1:
        effect = "This test cannot tell that from staying alone"
        if helped or hurt:
            effect = "Joining helped" if helped else "The site was better off alone"
        return (
            f"Yes, if being right on about {percent(own[0])} is enough for your purpose. "
            f"{effect}: the difference is {points(gains[0].value)} points."
        )
    effect = "No site is shown to do better or worse than alone"
    if helped or hurt:
        effect = f"Of {len(own)} sites, joining clearly helped {helped} and clearly hurt {hurt}"
    return (
        f"Yes, with that site's own model, if being right on about {percent(mean(own))} "
        f"({percent(min(own))} to {percent(max(own))} by site) is enough for your purpose. "
        f"{effect}."
    )


def _at_a_new_site(run: Run, kinds: set[str]) -> str:
    result, evidence = run.result, []
    point = result.operating_point
    if result.holdout and point and (finding := cautions.finding(point, point)):
        evidence.append(f"At {quoted(result.holdout)} it {finding}.")
    elif result.holdout and result.accuracy is not None:
        evidence.append(f"It was right on {percent(result.accuracy)} at {quoted(result.holdout)}.")
    if result.forecast and not result.forecast.dealt and not point:
        evidence.append(_forecast(result.forecast))
    if cautions.WORSE_THAN_GUESSING in kinds:
        answer = "No. It did worse than guessing."
    elif result.holdout and cautions.THRESHOLD_FAILS in kinds:
        answer = "Not as it is. Set the threshold again there, on labelled images."
    elif kinds & {cautions.FAR_BELOW_VALIDATION, cautions.LOW_FORECAST}:
        answer = "Not as it is. It loses much of its accuracy away from the sites that trained it."
    elif result.holdout and not _beats_guessing(run):
        answer = "Not yet. The test does not show that it beats guessing."
    elif (forecast := run.leading_forecast) and forecast.mean <= cautions.guessing(run)[1]:
        answer = "Not as it is. The forecast is no better than guessing."
    elif evidence:
        answer = "Perhaps, once you have checked it there."
    else:
        answer = "This run does not show that, so check it there first."
    return " ".join([answer, *evidence])


def _beats_guessing(run: Run) -> bool:
    """Go by the accuracy's interval, or by the AUROC's if a threshold gives up accuracy."""
    if run.has_threshold and (point := run.result.operating_point):
        return not point.auroc_interval or point.auroc_interval[0] > 0.5
    low, _ = run.result.accuracy_interval or (0, 1)
    return (run.figures.overall.accuracy.low if run.figures else low) > cautions.guessing(run)[1]


def _forecast(forecast: Forecast) -> str:
    return (
        f"A rough forecast for another site is {percent(forecast.low)} to {percent(forecast.high)}."
    )


def _here(run: Run, kinds: set[str]) -> str:
    if run.figures is None:
        return "Not yet. Nothing has tested the adapted model, and adapting can do harm."
    accuracy = run.figures.overall.accuracy
    if cautions.WORSE_THAN_GUESSING in kinds:
        return "No. On these images it does worse than guessing."
    if cautions.THRESHOLD_FAILS in kinds:
        return "Not at this threshold. Set it again on labelled images from here."
    if (point := run.result.operating_point) and point.threshold is not None:
        if not (finding := cautions.finding(point, point, doing=True)):
            return "Not yet. Test its threshold on other labelled images, of both kinds."
        if _beats_guessing(run):
            return f"Yes, if {finding} is enough for your purpose."
    if not _beats_guessing(run):
        return "Not yet. These images do not show that it beats guessing."
    if cautions.FAR_BELOW_VALIDATION in kinds:
        return (
            f"Only if being right on {interval(accuracy)} is enough for your purpose. That is far "
            "below how it does at the sites that trained it."
        )
    return f"Yes, if being right on {interval(accuracy)} is enough for your purpose."


def _steps_after_a_run(run: Run) -> Iterator[NextStep]:
    if run.result.operating_point:
        yield "At a site that took part, classify.", "fedsight predict RUN IMAGES"
    elif run.members:
        site = shlex.quote(run.result.copy_for) if run.result.copy_for else "NAME"
        where = "Here" if run.result.copy_for else "At a site that took part"
        yield f"{where}, use the site's own model.", f"fedsight predict RUN IMAGES --site={site}"
    yield (
        "At a new site, label a hundred images or so, and score the model on them.",
        "fedsight evaluate RUN IMAGES",
    )
    if run.result.forecast or (run.result.one_shot and run.settings.get("epsilon") is None):
        yield (
            "If it falls short, adapt it to that site. A few labels of each class help most.",
            "fedsight adapt RUN IMAGES --out ADAPTED",
        )


def _steps_here(run: Run, kinds: set[str]) -> Iterator[NextStep]:
    result = run.result
    if run.figures is None:
        yield "Label some other images, and score it on them.", "fedsight evaluate RUN IMAGES"
        yield "Score the original run on the same images, and keep the better of the two.", ""
        return
    if cautions.UNFAMILIAR_IMAGES in kinds:
        command = "fedsight predict RUN IMAGES --flag-unfamiliar"
        yield "Check that the unfamiliar images are of the right kind.", command
    if cautions.ADAPTATION_HURT in kinds:
        yield "Keep to the original run, or label more images and adapt it again.", ""
    elif result.adaptation:
        yield "If it falls short, label more images and adapt the original run again.", ""
    elif result.forecast or (result.one_shot and run.settings.get("epsilon") is None):
        command = "fedsight adapt RUN IMAGES --out ADAPTED"
        yield "If it falls short, adapt it with these labels.", command
    yield "If its accuracy for each class will do, classify.", "fedsight predict RUN IMAGES"


def _findings(run: Run) -> Iterator[str]:
    result, figures = run.result, run.figures
    if figures:
        overall = figures.overall
        if run.has_threshold and result.format_version == 1:
            yield (
                "An earlier fedsight made this run, so the figures outside the section on the "
                "threshold ignore it. To get those of the stored model, use `fedsight evaluate`."
            )
        yield from _commonest_mistake(run, figures)
        likely = interval(overall.accuracy)
        yield f"Its true accuracy on images like the test's is likely {likely} (95% interval)."
        if not (run.has_threshold or _beats_guessing(run)):
            yield f"It is not shown to beat {cautions.guessing(run)[0]}."
        if (by_group := figures.by_group) and by_group.accuracy:
            yield (
                "With one answer for each group, it is right on "
                f"{percent(by_group.accuracy.value)} of {counted(by_group.groups, 'group')}."
            )
        if not run.members:  # Their own models are what to compare with staying alone.
            yield from _against_alone(overall)
        yield from _range_by_site(figures)
    if result.adaptation and result.adaptation.gain:
        gain = result.adaptation.gain
        yield (
            f"Adapting {effect_of(gain)}. It changed the accuracy by {points(gain.value)} points "
            f"({points(gain.low)} to {points(gain.high)}). Each image was scored by a model that "
            "was fitted without it."
        )
    if result.adapted_accuracy is not None and result.holdout and not run.has_threshold:
        low, high = map(percent, result.adapted_accuracy_interval or (None, None))
        yield (
            f"Adapted with the unlabelled images of {quoted(result.holdout)}, it is right on "
            f"{percent(result.adapted_accuracy)} of them ({low} to {high})."
        )
    if figures is None and result.one_shot and not result.copy_for:
        sites = counted(len(result.sites_in_model), "site")
        yield f"It was built from the summaries of {sites}. A fresh run with them would test it."


def _commonest_mistake(run: Run, figures: Figures) -> Iterator[str]:
    if not figures.by_class:
        return
    if mistakes := [cell for cell in figures.by_class.confusion if cell[0] != cell[1]]:
        true, answer, images = max(mistakes, key=lambda cell: cell[2])
        names, total = run.result.classes, figures.by_class.classes[true].images
        yield (
            f"Its commonest mistake is to take {quoted(names[true])} for {quoted(names[answer])}. "
            f"It does so for {count(images)} of that class's {counted(total, 'image')}."
        )


def _against_alone(overall: Accuracy) -> Iterator[str]:
    if overall.alone and (gain := overall.gain):
        conclusion = "This test cannot tell together from alone"
        if gain.low > 0 or gain.high < 0:
            conclusion = f"The sites do {'better' if gain.low > 0 else 'worse'} together"
        yield (
            f"{conclusion}: with only its own class means, a site is right on "
            f"{percent(overall.alone.value)}. Joining changes that by {points(gain.value)} points "
            f"({points(gain.low)} to {points(gain.high)})."
        )


def _range_by_site(figures: Figures) -> Iterator[str]:
    by_site = {name: site.accuracy.value for name, site in figures.per_site.items()}
    worst, best = min(by_site, key=by_site.__getitem__), max(by_site, key=by_site.__getitem__)
    if by_site[worst] < by_site[best]:
        yield (
            f"By site it ranges from {percent(by_site[worst])} at {quoted(worst)} to "
            f"{percent(by_site[best])} at {quoted(best)}."
        )
