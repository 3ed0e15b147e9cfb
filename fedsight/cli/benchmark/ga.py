"""`fedsight benchmark --method ga`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsight.cli.benchmark.lists import chosen_from
from fedsight.config import Settings
from fedsight.errors import InputError, listed
from fedsight.experiments.ga import plan
from fedsight.experiments.ga.plan import PRESETS
from fedsight.registry import BASES

SEEDS = 3
STUDIES = plan.STUDIES
DEFAULT_STUDIES = "bases,surface"

logger = logging.getLogger(__name__)


def run(
    out: Path,
    seeds: int,
    studies: list[str],
    bases: str | None = None,
    preset: str | None = None,
    **flags: Any,
) -> str:
    """Return the report on the runs that were asked for."""
    from fedsight.datasets.checking import data_warnings, require_readable
    from fedsight.datasets.federation import plan_federation
    from fedsight.launch.flower_version import require_current_flower

    require_current_flower("fedsight benchmark")
    values = (PRESETS[preset] if preset else {}) | flags
    every_base = bases == "all" or (bases is None and preset is not None)
    asked = [] if every_base or bases is None else chosen_from(bases, BASES, "base")
    inherited = {key: value for key, value in _as_it_was_begun(out).items() if key not in values}
    settings = _for_the_bases(inherited | values, asked)
    if settings.rounds < 2 or settings.step_size == 0:
        raise InputError(
            "GA would be the same as equal weights. "
            "Give it at least 2 --rounds, and a --step-size above 0."
        )
    names = asked or [settings.base]
    if every_base:
        frozen = settings.freeze_encoder
        names = [n for n, base in BASES.items() if not (base.needs if frozen else base.closed_form)]
    sweep = plan.Plan(settings, names, _sites_to_hold_out(settings), seeds, studies)
    by_base = [settings.changed(holdout=sweep.holdouts[0], base=name) for name in names]
    federation = plan_federation(by_base[0])
    settings.check_weight_limits(len(federation.training_sites))
    for line in federation.columns:
        logger.info("%s", line)
    require_readable(federation)
    in_vain = set.intersection(*(set(each.without_effect(inherited)) for each in by_base))
    for warning in (*sorted(in_vain), *data_warnings(federation)):
        logger.warning("Warning: %s", warning)

    from fedsight.experiments.ga.report import write_report
    from fedsight.experiments.ga.sweep import run_sweep

    sweep = replace(sweep, bases=_suited_to_the_model(names, settings, may_drop=every_base))
    return write_report(*run_sweep(sweep, out), out)


def _as_it_was_begun(folder: Path) -> dict[str, Any]:
    """Return the settings of a sweep of version 0.1, where its defaults differ from today's."""
    from fedsight.artifacts.resume_key import ADDED_SETTINGS
    from fedsight.experiments.sweep_folder import stored_settings

    stored = stored_settings(folder)
    if not stored or "step-damping" in stored or "rounds" not in stored:
        return {}
    changed_defaults = {
        key: stored[key] for key in ("model", "freeze-encoder", "head-rounds", "rounds")
    }
    return changed_defaults | {"step-damping": ADDED_SETTINGS["step-damping"]}


def _for_the_bases(values: dict[str, Any], bases: list[str]) -> Settings:
    """Give all the bases one model, frozen or not, though each alone might choose another."""
    each = [Settings.parse(values | {"base": name}) for name in bases] or [Settings.parse(values)]
    lead = min(each, key=lambda settings: settings.freeze_encoder)
    return Settings.parse(values | {"model": lead.model, "freeze-encoder": lead.freeze_encoder})


def _suited_to_the_model(names: list[str], settings: Settings, may_drop: bool) -> list[str]:
    """Find out now, and not hours into the sweep, that a base needs another kind of model."""
    from fedsight.models.encoder import FeatureMapView
    from fedsight.server_app.supervised import pretrained_encoder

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
    from fedsight.datasets.sources.reading import read_data

    if settings.holdout is not None:
        return [settings.holdout]
    sites = [name for name, images in read_data(settings).sites.items() if images]
    if len(sites) < 3:
        raise InputError(
            f"Holding each site out in turn needs three sites, and {settings.data} has "
            f"{len(sites)}. Lay the images out as <site>/<class>/<image>, or use --method fedq."
        )
    return sites
