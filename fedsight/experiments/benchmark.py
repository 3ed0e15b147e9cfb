"""From the flags of `fedsight benchmark` to a sweep's jobs, and on to its report."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from fedsight.config import DEFAULT_SITES, Settings
from fedsight.config.registry import BASES
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.tables import as_text
from fedsight.datasets.checking import data_warnings, require_readable
from fedsight.experiments import fedq_studies, plots
from fedsight.experiments.fedq_studies import StudyFigures
from fedsight.experiments.fedq_trial import EmbeddedFederation, fingerprints
from fedsight.experiments.ga_studies import PRESETS, Plan, RunFigures, ga_arm
from fedsight.experiments.ga_trial import measure
from fedsight.experiments.report import write_report
from fedsight.experiments.sweep import run_sweep, stored_names, stored_settings
from fedsight.models.encoder import FeatureMapView
from fedsight.runs.data import catalogue_of, federation_of
from fedsight.runs.migrations import upgrade_settings
from fedsight.runs.resuming import ENCODERS, parse_simulated
from fedsight.runs.sharing import shared_name
from fedsight.server_app.first_model import pretrained_encoder, resolved_inputs

Flags = Mapping[str, Any]

_RECIPES = {"head": "A head on frozen", "lora": "LoRA on", "full": "Fine-tuning"}
# The defaults in which refit differs from the other bases, apart from its rounds and its rate.
_OF_THE_RECIPE = ("model", "image-size", "batch-size", "weight-decay", "augment")

logger = logging.getLogger(__name__)


def benchmark_ga(
    out: Path,
    flags: Flags,
    seeds: int = 3,
    studies: str = "bases,surface",
    bases: str | None = None,
    preset: str | None = None,
) -> str:
    """Compare ways to weight the sites, with each held out in turn, and return the report."""
    values = {**_as_it_was_begun(out, "ga"), **(PRESETS[preset] if preset else {}), **flags}
    if values.get("tune") == "auto":
        raise InputError(
            "--tune auto could choose another recipe for each run, and a benchmark compares runs "
            "of one recipe. Give --tune head, lora or full."
        )
    every_base = bases == "all" or (bases is None and preset is not None)
    if every_base:
        names = _every_base(Settings.parse(values).frozen)
    elif bases is None:
        stored_bases = {name.partition("_")[0] for name in stored_names(out)}
        names = [name for name in BASES if name in stored_bases] or [Settings.parse(values).base]
    else:
        names = _chosen_from(bases, BASES, "base")
    settings = _shared_by(names, values, preset)
    ga = ga_arm(settings.step_size, settings.step_decay)
    plan = Plan(ga, names, _sites_to_hold_out(settings), seeds)
    chosen = [plan.studies[name] for name in _chosen_from(studies, plan.studies, "study")]
    _check_runs([settings.changed(holdout=plan.holdouts[0], base=name) for name in names], flags)
    plan = replace(plan, bases=_suited_to_the_model(names, settings, may_drop=every_base))

    # A seed at a time, so that a sweep that is cut short has whole seeds.
    runs = sorted((run for study in chosen for run in plan.runs(study)), key=lambda run: run.seed)
    surfaces = {run.name for study in chosen if study.draws_surface for run in plan.runs(study)}
    by_base = {base: settings.changed(base=base) for base in plan.bases}

    def is_complete(name: str, run: RunFigures) -> bool:
        if run.learning_rate not in (None, by_base[run.base].learning_rate_in(1)):
            raise InputError(f"{out} holds runs with another learning rate. Choose another --out.")
        if len(run.rounds) not in (0, by_base[run.base].rounds):
            raise InputError(
                f"{out} holds a sweep with --rounds {len(run.rounds)}. Choose another --out."
            )
        return not (name in surfaces and run.rounds and run.surface is None)

    jobs = {run.name: partial(measure, settings, run, run.name in surfaces) for run in runs}
    stored = run_sweep(out, settings, resolved_inputs(settings), RunFigures, jobs, is_complete)
    recipe = f"{_RECIPES[settings.tune]} {as_text(shared_name(settings.model))}"
    counts = " or ".join(map(str, sorted({own.rounds for own in by_base.values()})))
    return report_on_ga(out, f"{recipe} for {counts} rounds, leaving one site out.", plan, stored)


def report_on_ga(out: Path, recipe: str, plan: Plan, stored: Mapping[str, RunFigures]) -> str:
    """Report every study whose runs are all stored, so that a later one keeps an earlier one."""
    whole = {n: s for n, s in plan.studies.items() if all(r.name in stored for r in plan.runs(s))}
    opening = ["# GA benchmark", recipe, *([plan.verdict(stored)] if "bases" in whole else [])]
    tables = [table for study in whole.values() for table in plan.tables(study, stored)]
    paper, ours, authors = (plots.weights_and_gaps(plan, stored, arm) for arm in plan.rules)
    pictures = {
        "weights-and-gaps": ours,
        "weights-and-gaps-paper": paper,
        "weights-and-gaps-authors": authors,
        "loss-surface": plots.loss_surfaces(plan, stored),
    }
    return write_report(out, "\n\n".join(opening), tables, pictures)


def benchmark_fedq(
    out: Path,
    flags: Flags,
    seeds: int = 10,
    studies: str = "readouts,baselines,gate,rank,gauge",
    alphas: str = "0.5,0.1",
) -> str:
    """Compare FedQ with its baselines, and return the report on all that the folder holds."""
    chosen = _chosen_from(studies, fedq_studies.STUDIES, "study")
    values = _as_it_was_begun(out, "fedq") | {"method": "fedq", **flags}
    partitions = [{"sites": DEFAULT_SITES, **values, "alpha": alpha} for alpha in alphas.split(",")]
    kinds = map(_parse, [values] if alphas == "none" else partitions)
    trials = [settings.changed(seed=seed) for settings in kinds for seed in range(seeds)]
    federation = federation_of(trials[0])
    if alphas == "none" and federation.partitioned:
        raise InputError(
            "--alphas none needs the data's own sites. Lay the images out as "
            "<site>/<class>/<image>, and leave --sites out."
        )
    for line in (*federation.columns, *federation.notes):
        logger.info("%s", line)

    embedded = lru_cache(maxsize=1)(EmbeddedFederation.of)  # A trial's studies follow each other.

    def measure_study(settings: Settings, study: str, alpha: float | None) -> StudyFigures:
        logger.info("%s, seed %d: %s", fedq_studies.kind_of_sites(alpha), settings.seed, study)
        rows = dict(fedq_studies.STUDIES[study](embedded(settings)))
        return StudyFigures(study=study, alpha=alpha, seed=settings.seed, rows=rows)

    jobs = {}
    for trial, study in product(trials, chosen):
        alpha = trial.alpha if trial.sites else None
        jobs[f"{study}-{alpha}-{trial.seed}"] = partial(measure_study, trial, study, alpha)
    found = {ENCODERS: fingerprints(trials[0], federation)}
    stored = run_sweep(out, trials[0], found, StudyFigures, jobs).values()
    picture = plots.accuracy_against_bytes(fedq_studies.comparisons(stored))
    tables = fedq_studies.tables(stored)
    return write_report(out, "# FedQ benchmark", tables, {"accuracy-against-bytes": picture})


def _parse(values: Flags) -> Settings:
    """Return a run's settings, but without masks, since a sweep looks at each site's model."""
    return parse_simulated({"secure-aggregation": False, **values})


def _as_it_was_begun(folder: Path, method: str) -> dict[str, Any]:
    """Return the settings of the sweep in a folder, where they are not today's defaults."""
    stored = stored_settings(folder)
    defaults = Settings.parse({"method": method, "data": "."}).resolved()
    return {
        key: value
        for key, value in (upgrade_settings(stored, defaults) if stored else {}).items()
        # These defaults follow from --tune, the bases and the data.
        if key in defaults
        and (value != defaults[key] or key in (*_OF_THE_RECIPE, "min-class-images"))
    }


def _every_base(frozen: bool) -> list[str]:
    """Return the bases that can work, but for refit, which would change the others' recipe."""
    return [
        name
        for name, base in BASES.items()
        if not (base.needs if frozen else base.closed_form or base.refits_head)
    ]


def _shared_by(bases: Sequence[str], values: Flags, preset: str | None) -> Settings:
    """Return the settings of all a sweep's runs. If refit is a base, they have its defaults."""
    for name in (name for name in bases if BASES[name].refits_head):
        if preset:
            raise InputError(
                f"--preset sets the epochs and the learning rate of SGD, which do not suit {name}. "
                "Leave one of them out."
            )
        own = _parse({**values, "base": name}).resolved()
        values = {**values, **{key: own[key] for key in _OF_THE_RECIPE}}
    return _parse({**values, "base": "fedavg"})  # Any setting suits it. Each run has its own.


def _chosen_from(text: str, known: Collection[str], kind: str) -> list[str]:
    """Return the names in a list with commas, each once."""
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in known:
            raise InputError(
                f'There is no {kind} "{name}".{did_you_mean(name, known)} '
                f"Choose among {', '.join(known)}."
            )
    return names


def _sites_to_hold_out(settings: Settings) -> list[str]:
    if settings.holdout is not None:
        return [settings.holdout]
    sites = [name for name, images in catalogue_of(settings).sites.items() if images]
    if len(sites) < 3:
        raise InputError(
            f"Holding each site out in turn needs three sites, and {settings.data} has "
            f"{len(sites)}. Lay the images out as <site>/<class>/<image>, or use --method fedq."
        )
    return sites


def _check_runs(by_base: Sequence[Settings], flags: Flags) -> None:
    """Refuse what a run would refuse, except for a flag that only some of the bases use."""
    first = by_base[0]
    if max(settings.rounds for settings in by_base) < 2 or first.step_size == 0:
        raise InputError(
            "GA would be the same as equal weights. "
            "Give it at least 2 --rounds, and a --step-size above 0."
        )
    unused = [{key for key, _ in settings.without_effect()} for settings in by_base]
    first.refuse_those_without_effect(but=unused[0] - set(flags).intersection(*unused))
    federation = federation_of(first)
    if federation.has_findings:
        raise InputError(
            "The studies compare accuracies, and these images have several findings. "
            "Compare the results of `fedsight run`, or name one finding with --label-column."
        )
    first.check_weight_limits(len(federation.training_sites))
    for line in federation.columns:
        logger.info("%s", line)
    require_readable(federation, first.frames)
    for warning in data_warnings(federation):
        logger.warning("Warning: %s", warning)


def _suited_to_the_model(names: list[str], settings: Settings, may_drop: bool) -> list[str]:
    """Find out now, and not hours into the sweep, that a base needs another kind of model."""
    if demanding := [name for name in names if BASES[name].needs_feature_map]:
        encoder = pretrained_encoder(settings).loaded()
        try:
            FeatureMapView(encoder)
        except InputError:
            if not may_drop:
                raise
            logger.warning(
                "Warning: %s needs a convolutional model, and is left out.", listed(demanding)
            )
            return [name for name in names if name not in demanding]
    return names
