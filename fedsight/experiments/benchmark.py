"""Turning the flags of `fedsight benchmark` into a method's sweep."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fedsight.config import DEFAULT_SITES, Settings
from fedsight.config.registry import BASES
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.experiments.ga import plan
from fedsight.experiments.ga.plan import PRESETS

# Described here, so that --help need not load the studies and torch with them.
FEDQ_STUDIES = {
    "readouts": "each read-out, between staying alone and pooling",
    "baselines": "the paper's baselines, tuned",
    "validation": "the read-outs on validation images",
    "gate": "the gated geometry and its two sources",
    "rank": "the geometry by rank",
    "gauge": "accuracy after random rotations",
    "anchors": "accuracy by the number of anchors",
    "faults": "one site with shuffled labels or a random encoder",
    "members": "each site alone, with the shared model and with its own",
    "privacy": "accuracy under differential privacy",
}

logger = logging.getLogger(__name__)


class _Benchmark(NamedTuple):
    """A method's sweep, its defaults, and the flags that only it takes."""

    sweep: Callable[..., str]
    seeds: int
    studies: Mapping[str, str]
    default_studies: str
    own_flags: set[str]


def run_benchmark(
    method: str, out: Path, seeds: int | None, studies: str | None, flags: dict[str, Any]
) -> str:
    """Write a sweep's tables and plots, and return its report.

    Only the runs that the folder lacks are made. The tables are always written anew.
    """
    chosen = BENCHMARKS[method]
    if seeds is not None and seeds < 1:
        raise InputError(f"--seeds cannot be {seeds}: it must be at least 1.")
    special = {key for each in BENCHMARKS.values() for key in each.own_flags}
    for key in sorted(flags.keys() & (special - chosen.own_flags)):
        raise InputError(
            f"--{key} does not apply to --method {method}. Leave it out, or change the method."
        )
    for key in sorted(flags.keys() & {"positive", "sensitivity", "specificity"}):
        raise InputError(
            f"--{key} does not apply to a benchmark, which compares models without a threshold. "
            "Leave it out, or use `fedsight run`."
        )
    names = _chosen_from(
        chosen.default_studies if studies is None else studies, chosen.studies, "study"
    )
    return chosen.sweep(out, seeds or chosen.seeds, names, **flags)


def _sweep_ga(
    out: Path,
    seeds: int,
    studies: list[str],
    bases: str | None = None,
    preset: str | None = None,
    **flags: Any,
) -> str:
    """Return the report on the runs that were asked for."""
    from fedsight.datasets.checking import data_warnings, require_readable
    from fedsight.runs.data import federation_of
    from fedsight.runtime.flower_version import require_current_flower

    require_current_flower("fedsight benchmark")
    values = _as_it_was_begun(out, "ga") | (PRESETS[preset] if preset else {}) | flags
    # Any setting suits fedavg. Each run takes its own base.
    settings = _without_masks(values | {"base": "fedavg"})
    every_base = bases == "all" or (bases is None and preset is not None)
    if every_base:
        frozen = settings.frozen
        names = [n for n, base in BASES.items() if not (base.needs if frozen else base.closed_form)]
    elif bases is None:
        names = _bases_in(out) or [Settings.parse(values).base]
    else:
        names = _chosen_from(bases, BASES, "base")
    if max(settings.changed(base=name).rounds for name in names) < 2 or settings.step_size == 0:
        raise InputError(
            "GA would be the same as equal weights. "
            "Give it at least 2 --rounds, and a --step-size above 0."
        )
    sweep = plan.Plan(settings, names, _sites_to_hold_out(settings), seeds, studies)
    by_base = [settings.changed(holdout=sweep.holdouts[0], base=name) for name in names]
    unused = set.intersection(*({key for key, _ in each.without_effect()} for each in by_base))
    by_base[0].refuse_those_without_effect(but=values.keys() - (unused & flags.keys()))
    federation = federation_of(by_base[0])
    settings.check_weight_limits(len(federation.training_sites))
    for line in federation.columns:
        logger.info("%s", line)
    require_readable(federation)
    for warning in data_warnings(federation):
        logger.warning("Warning: %s", warning)

    from fedsight.experiments.ga.report import write_report
    from fedsight.experiments.ga.sweep import run_sweep

    sweep = replace(sweep, bases=_suited_to_the_model(names, settings, may_drop=every_base))
    return write_report(*run_sweep(sweep, out), out)


def _without_masks(values: dict[str, Any]) -> Settings:
    """Return a run's defaults, except that a sweep looks at each site's model."""
    from fedsight.runs.resuming import parse_simulated

    return parse_simulated({"secure-aggregation": False} | values)


def _as_it_was_begun(folder: Path, method: str) -> dict[str, Any]:
    """Return the settings of the sweep in a folder, where they are not today's defaults."""
    from fedsight.experiments.sweep_folder import stored_settings
    from fedsight.runs.migrations import upgrade_settings

    stored = stored_settings(folder)
    defaults = Settings.parse({"method": method, "data": "."}).resolved()
    return {
        key: value
        for key, value in (upgrade_settings(stored, defaults) if stored else {}).items()
        # These two defaults follow from --tune and from the data.
        if key in defaults and (value != defaults[key] or key in ("model", "min-class-images"))
    }


def _bases_in(folder: Path) -> list[str]:
    """Return the bases of which a folder holds runs."""
    from fedsight.experiments.sweep_folder import cell_files

    return [name for name in BASES if any(cell_files(folder, f"{name}_*"))]


def _suited_to_the_model(names: list[str], settings: Settings, may_drop: bool) -> list[str]:
    """Find out now, and not hours into the sweep, that a base needs another kind of model."""
    from fedsight.models.encoder import FeatureMapView
    from fedsight.server_app.ga import pretrained_encoder

    demanding = [name for name in names if BASES[name].needs_feature_map]
    encoder = pretrained_encoder(settings)
    try:
        if demanding:
            FeatureMapView(encoder)
    except InputError:
        if not may_drop:
            raise
        logger.warning(
            "Warning: %s needs a convolutional model, and is left out.", listed(demanding)
        )
        return [name for name in names if name not in demanding]
    return names


def _sites_to_hold_out(settings: Settings) -> list[str]:
    from fedsight.runs.data import catalogue_of

    if settings.holdout is not None:
        return [settings.holdout]
    sites = [name for name, images in catalogue_of(settings).sites.items() if images]
    if len(sites) < 3:
        raise InputError(
            f"Holding each site out in turn needs three sites, and {settings.data} has "
            f"{len(sites)}. Lay the images out as <site>/<class>/<image>, or use --method fedq."
        )
    return sites


def _sweep_fedq(
    out: Path, seeds: int, studies: list[str], alphas: str = "0.5,0.1", **flags: Any
) -> str:
    """Return the report on all the cells that the folder holds in the end."""
    from fedsight.runs.data import federation_of

    flags = _as_it_was_begun(out, "fedq") | flags
    common = {"method": "fedq", "sites": DEFAULT_SITES, **flags}
    kinds = [common | {"alpha": alpha} for alpha in alphas.split(",")]
    if alphas == "none":
        kinds = [{"method": "fedq", **flags}]
    trials = [
        each.changed(seed=seed) for each in map(_without_masks, kinds) for seed in range(seeds)
    ]
    federation = federation_of(trials[0])  # Bad data is refused before torch is loaded.
    if alphas == "none" and federation.partitioned:
        raise InputError(
            "--alphas none needs the data's own sites. Lay the images out as "
            "<site>/<class>/<image>, and leave --sites out."
        )
    for line in (*federation.columns, *federation.notes):
        logger.info("%s", line)

    from fedsight.experiments.fedq.report import write_report
    from fedsight.experiments.fedq.sweep import run_sweep

    return write_report(run_sweep(trials, studies, out), out)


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


BENCHMARKS = {
    "ga": _Benchmark(_sweep_ga, 3, plan.STUDIES, "bases,surface", {"bases", "preset"}),
    "fedq": _Benchmark(
        _sweep_fedq, 10, FEDQ_STUDIES, "readouts,baselines,gate,rank,gauge", {"alphas"}
    ),
}
