"""A run of `ga` or `plain`. `run_ga` names its stages in order."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fedsight.algorithms.adaptation import Typical
from fedsight.client_app.specs import classifier_spec
from fedsight.config import Settings, protocol
from fedsight.config.protocol import RecipeInUse
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.errors import UntestedError
from fedsight.core.progress import report_progress
from fedsight.evaluation.review import Review
from fedsight.evaluation.task import Task
from fedsight.models.classifier import get_weights
from fedsight.runs.formats import RunResult, SavedModel, TrainedInfo
from fedsight.runs.resuming import DATA, ResumeKey
from fedsight.runs.writing import RunWriter
from fedsight.server_app import checkpoints
from fedsight.server_app.choice import choose_recipe
from fedsight.server_app.closed_form import find_typical, fit_first_head, pool_frozen, refit_head
from fedsight.server_app.first_model import initial_state, pretrained_encoder, resolved_inputs
from fedsight.server_app.participants import Participants, SiteSource
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.results import Uploads, build_result, write_run
from fedsight.server_app.review import Reviewed, review
from fedsight.server_app.rounds import RoundState, run_rounds
from fedsight.server_app.scoring import Tested, calibrate, run_test
from fedsight.server_app.selection import Selected, select_model
from fedsight.server_app.subgroups import by_subgroup
from fedsight.server_app.sums import sums_among

_MOST_WEIGHTS_SHOWN = 5

logger = logging.getLogger(__name__)


def run_ga(site_source: SiteSource, settings: Settings, writer: RunWriter) -> RunResult:
    """Train in rounds, keep the model that validates best, test it, and store it."""
    key = _resume_key(settings, site_source.data_id)
    checkpoint = writer.checkpoint_for(key)

    # Check the sites.
    participants = site_source.gather(checkpoint.progress.enlistments if checkpoint else {})
    writer.begin(settings, site_source.data_id)

    # Choose between a frozen and a tuned encoder. From here on, the settings are the chosen ones.
    if settings.tune == "auto":
        choice = choose_recipe(site_source, participants, settings)
        participants = site_source.switch(participants, RecipeInUse(candidate=choice.candidate))
        settings = settings.as_candidate(choice.candidate)
        key = _resume_key(settings, site_source.data_id)
        writer.begin(settings, site_source.data_id, choice)
    sites = participants.site_grid
    task = settings.task_for(participants.classes, participants.has_findings)
    sums = sums_among(sites, settings.secure_aggregation, settings.quorum)
    recipe = Recipe.of(settings, sites)

    # Fit the head, and tune. On a frozen encoder, the rounds themselves fit the head.
    state = initial_state(settings, task)
    if checkpoint:
        state = checkpoints.resume(checkpoint, state, sites, writer)
    elif recipe.head:
        state = fit_first_head(sites, sums, recipe.head, state)
    report_progress("Rounds", state.latest.round, recipe.rounds)
    after_round = partial(_record_round, writer, participants, key, task, recipe.rounds)
    state = run_rounds(sites, sums, recipe, state, after_round)
    frozen = pool_frozen(sites, sums, recipe, state)
    if recipe.base.refits_head:
        state = refit_head(sites, sums, recipe, state, frozen)
    uploads = Uploads.so_far(sites)

    # Choose the round to keep, calibrate its model, and test it.
    selected = select_model(sites, task, recipe, state)
    writer.record_round(selected.records[-1])
    calibrated = calibrate(sites, sums, task, selected.scored)
    tested = run_test(sites, sums, task, calibrated)
    if not tested.assessment.has_test:
        raise UntestedError
    subgroups = by_subgroup(participants, sums, task, tested)

    # Forecast the accuracy at a new site, and let each member fit a head of its own.
    kept = selected.kept.arrays
    typical = find_typical(sites, sums, recipe, kept, frozen)
    reviewed = review(sites, recipe, kept, typical, frozen, bool(participants.holdout))

    # Write the run folder.
    model = _saved_model(settings, participants, task, selected, tested, reviewed, typical)
    figures = _figures(participants, recipe, selected, reviewed.figures, sums.masked)
    figures |= {"choice": writer.choice, "subgroups": subgroups}
    result = build_result(settings.method, participants, uploads, tested, reviewed, **figures)
    return write_run(writer, participants, result, model, tested, reviewed)


def _resume_key(settings: Settings, data_id: str) -> ResumeKey:
    return ResumeKey.of(settings, {DATA: data_id, **resolved_inputs(settings)})


def _record_round(
    writer: RunWriter,
    participants: Participants,
    key: ResumeKey,
    task: Task,
    rounds: int,
    state: RoundState,
) -> None:
    """Store the round before, which has now been validated, and then a checkpoint."""
    line = f"Round {state.latest.round}/{rounds}: training loss {state.latest.train_loss:.3f}"
    for record in state.records[-1:]:
        writer.record_round(record)
        measure, score = task.measure, record.validation_accuracy
        if record.validation_balanced_accuracy is not None:
            measure, score = "balanced accuracy", record.validation_balanced_accuracy
        line += (
            f"; validation {measure} after round {record.round}: {score:.3f}"
            f" (loss {record.validation_loss:.3f})"
        )
    if state.latest.gaps and len(weights := state.latest.weights) <= _MOST_WEIGHTS_SHOWN:
        line += "; weights " + ", ".join(f"{site} {share:.2f}" for site, share in weights.items())
    writer.record_checkpoint(checkpoints.capture(state, participants, key))
    logger.info("%s", line)
    report_progress("Rounds", state.latest.round, rounds)


def _saved_model(
    settings: Settings,
    participants: Participants,
    task: Task,
    selected: Selected,
    tested: Tested,
    reviewed: Reviewed,
    typical: Typical | None,
) -> SavedModel:
    choice, pretrained = (
        EncoderChoice.of(settings.model, settings.weights),
        pretrained_encoder(settings),
    )
    info = TrainedInfo(
        classes=list(participants.classes),
        image_size=choice.image_size or settings.image_size,
        encoder=choice.encoder or OWN_MODEL,
        precision=settings.precision,
        fingerprint=pretrained.fingerprint,
        revisions={choice.encoder or "": pretrained.revision} if pretrained.revision else {},
        scales=participants.scales,
        frames=settings.frames,
        classifier=classifier_spec(settings).on(choice),
        familiar_distance=reviewed.figures.familiar_distance,
        positive=task.positive,
    ).with_rule(pretrained.fingerprint, tested.assessment.rule(task))
    tensors = protocol.from_record(selected.kept.arrays) | (typical.tensors() if typical else {})
    # No hub has the weights of --weights, so the model brings them along.
    own_weights = get_weights(pretrained.loaded().network) if choice.weights else {}
    return SavedModel(info, tensors, own_weights)


def _figures(
    participants: Participants, recipe: Recipe, selected: Selected, found: Review, masked: bool
) -> dict[str, Any]:
    """Return the fields of `RunResult` that only these methods have."""
    sites, records, kept = participants.site_grid.training_sites, selected.records, selected.kept
    is_partitioned = bool(participants.federation and participants.federation.partitioned)
    # A masked closed form has one round, in which GA can measure nothing.
    has_gaps = records[-1].gaps and not (masked and recipe.base.closed_form)
    return {
        "secure_aggregation": masked,
        "forecast": found.forecast and found.forecast.model_copy(update={"dealt": is_partitioned}),
        "adapted_accuracy": found.adapted and found.adapted.value,
        "adapted_accuracy_interval": found.adapted and (found.adapted.low, found.adapted.high),
        "kept_round": kept.round,
        "averaged_rounds": recipe.average_rounds,
        "validation_accuracy": kept.validation.accuracy,
        "validation_balanced_accuracy": kept.validation.balanced_accuracy,
        "weights": _over_rounds(sites, [record.weights for record in records]),
        "gaps": _over_rounds(sites, [r.gaps or {} for r in records]) if has_gaps else None,
    }


def _over_rounds(
    sites: Sequence[str], by_round: Sequence[Mapping[str, float]]
) -> dict[str, list[float | None]]:
    return {name: [values.get(name) for values in by_round] for name in sites}
