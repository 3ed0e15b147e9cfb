"""The choice of `--tune auto`: whether to tune the encoder, and how far to change the colours.

Tuning gains much on some images and loses on others, and validation at the sites that trained
cannot tell which. So the run tunes briefly without one training site, and compares the forecasts.
They count the classes nearly alike, since a plain accuracy swings with the answers for each site's
commonest class. The held-out site and the test images have no part in it.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from fedsight.config import Settings
from fedsight.config.defaults import Candidate
from fedsight.config.protocol import RecipeInUse
from fedsight.core.errors import DivergenceError, InputError, RunError
from fedsight.core.progress import report_progress
from fedsight.core.wording import counted, decimal, percent, quoted
from fedsight.runs.formats import Choice
from fedsight.server_app.closed_form import fit_first_head, pool_frozen, pool_refitted
from fedsight.server_app.first_model import initial_state
from fedsight.server_app.participants import Participants, SiteSource
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.review import forecast, largest_first
from fedsight.server_app.rounds import run_rounds
from fedsight.server_app.sums import sums_among

# From this forecast on, tuning has little to gain.
_GOOD_ENOUGH = 0.9
# A trial flatters tuning at the sites that took part in it, and varies by a few points.
_LEAST_GAIN = 0.07
# A trial has under a third of the run's steps, so it may be this far behind at the site left out.
_ALLOWANCE = 0.1
# One to leave out, and two whose masks hide each other.
_FEWEST_SITES = 3
# Strong changes come first, since a new site may differ more than the training sites do.
_TUNED: tuple[Candidate, ...] = ("strong", "mild")

BySite = dict[str, float]

logger = logging.getLogger(__name__)


def choose_recipe(site_source: SiteSource, sites: Participants, settings: Settings) -> Choice:
    """Return the candidate that the run is to train, with the evidence, and announce it."""
    if obstacle := _obstacle_to_a_trial(sites, settings):
        choice = Choice(candidate="frozen", reason=obstacle)
    else:
        choice = _compare(site_source, sites, settings)
    logger.info("%s", choice.in_words)
    return choice


def _obstacle_to_a_trial(sites: Participants, settings: Settings) -> str | None:
    if sites.federation and sites.federation.partitioned:
        return "The sites were split from one pool of images, so a trial would show no new site."
    if len(sites.site_grid.training_sites) < _FEWEST_SITES:
        return f"A trial of tuning needs {_FEWEST_SITES} training sites."
    if settings.quorum:  # The trial's sums and the run's must be over the same sites.
        return "A trial of tuning needs every site, which --quorum does not promise."
    return None


def _compare(site_source: SiteSource, sites: Participants, settings: Settings) -> Choice:
    """Try each way of tuning in turn, and take the first that beats the frozen encoder."""
    frozen = _frozen_forecast(sites, settings)
    # An AUROC begins at a half, so its differences are half as large as those of an accuracy.
    span, write = (0.5, decimal) if sites.has_findings else (1, percent)
    measure = "macro AUROC" if sites.has_findings else "balanced accuracy"
    if 1 - _mean(frozen) <= span * (1 - _GOOD_ENOUGH):
        reason = f"The forecast of its {measure} at a new site is already {write(_mean(frozen))}."
        return Choice(candidate="frozen", reason=reason)

    # The trial needs the largest site to learn from, and the next gives the surest score.
    left_out = largest_first(sites.site_grid)[1]
    scores: dict[Candidate, BySite] = {"frozen": frozen}
    chosen: Candidate = "frozen"
    least_gain, allowance = span * _LEAST_GAIN, span * _ALLOWANCE
    for candidate in _TUNED:
        logger.info("Trying %s changes of colour, without %s.", candidate, quoted(left_out))
        try:
            in_trial = site_source.switch(sites, RecipeInUse(candidate=candidate, is_trial=True))
            tuned, seconds = _trial(in_trial, settings, candidate, left_out)
        except (InputError, DivergenceError) as error:  # Such as a site's refusal of the model.
            # The cause may name an image or a site's limits, so the run folder does not get it.
            logger.warning("Warning: the trial of tuning stopped. %s", error)
            return Choice(candidate="frozen", reason="The trial of tuning could not be finished.")
        except RunError as error:  # Such as a lack of memory, where the frozen encoder had enough.
            raise RunError(f"{error} With --tune head, a run needs no trial of tuning.") from None
        scores[candidate] = tuned
        # One site's figure is too noisy to decide alone. The mean is steadier, but flatters the
        # encoder at the sites that tuned it, so the site that did not must roughly agree.
        gain, behind = _mean(tuned) - _mean(frozen), frozen[left_out] - tuned[left_out]
        if round(gain, 6) >= least_gain and round(behind, 6) <= allowance:  # Ties are common.
            chosen, minutes = candidate, counted(math.ceil(seconds / 60), "minute")
            logger.info("Tuning will take about %s. With --tune head, a run skips it.", minutes)
            break
    reason = (
        f"A short trial left {quoted(left_out)} out, and went by the {measure}. "
        f"{_evidence(left_out, scores, write)} To be chosen, tuning must raise the forecast by "
        f"{100 * least_gain:g} points, and be at most {100 * allowance:g} points behind there."
    )
    return Choice(candidate=chosen, reason=reason, scores=scores)


def _frozen_forecast(sites: Participants, settings: Settings) -> BySite:
    """Return each training site's score under the other sites' head on the frozen encoder."""
    logger.info("First the frozen encoder is scored at each training site.")
    grid, task = sites.site_grid, settings.task_for(sites.classes, sites.has_findings)
    sums = sums_among(grid, settings.secure_aggregation, settings.quorum)
    recipe = replace(Recipe.of(settings, grid), rounds=1, name="frozen round")
    state = run_rounds(grid, sums, recipe, initial_state(settings, task))
    pooled = pool_frozen(grid, sums, recipe, state)
    assert pooled is not None
    return forecast(grid, pooled)


def _trial(
    sites: Participants, run: Settings, candidate: Candidate, left_out: str
) -> tuple[BySite, float]:
    """Return the forecast on an encoder tuned without one site, and a whole run's seconds.

    Every site adds to the sums for the head, and takes its own part out again to score the
    others'. The server could subtract a sum over the others from the sum over all.
    """
    settings = run.as_candidate(candidate, is_trial=True)
    grid, task = sites.site_grid, settings.task_for(sites.classes, sites.has_findings)
    sums = sums_among(grid, settings.secure_aggregation, settings.quorum)
    recipe = replace(Recipe.of(settings, grid), name="trial round")
    assert recipe.head is not None
    state = fit_first_head(grid, sums, recipe.head, initial_state(settings, task))

    began, others = time.monotonic(), grid.without(left_out)
    state = run_rounds(
        others,
        sums,
        recipe,
        state,
        lambda s: report_progress("Trial", s.latest.round, recipe.rounds),
    )
    tuned = time.monotonic()
    pooled = pool_refitted(grid, sums, recipe, state.model)
    assert pooled is not None
    scores = forecast(grid, pooled, state.model)

    more_rounds = run.as_candidate(candidate).rounds / recipe.rounds
    more_sites = len(grid.training_sites) / len(others.training_sites)
    return scores, (tuned - began) * more_rounds * more_sites + time.monotonic() - tuned


def _mean(scores: BySite) -> float:
    return sum(scores.values()) / len(scores)


def _evidence(left_out: str, scores: dict[Candidate, BySite], write: Callable[[float], str]) -> str:
    return " ".join(
        f"{'The frozen encoder' if name == 'frozen' else f'Tuning with {name} changes'} reached "
        f"{write(_mean(found))} in the forecast, and {write(found[left_out])} at that site."
        for name, found in scores.items()
    )
