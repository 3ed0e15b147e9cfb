"""All that can be checked before a simulation starts, the quickest checks first."""

from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError
from fedsight.datasets.checking import require_readable
from fedsight.datasets.federation import Federation
from fedsight.runs.data import federation_of
from fedsight.runs.resuming import unchanged_since_stored
from fedsight.runs.writing import require_tensorboard
from fedsight.runtime.resources import (
    Allocation,
    Machine,
    one_site_can_fill,
    share_cluster,
    share_out,
    usable_cores,
)


def check_plan(settings: Settings) -> Federation:
    """Refuse settings that suit neither each other nor the data, and return the sites."""
    settings.refuse_those_without_effect(but=unchanged_since_stored(settings))
    require_tensorboard(settings)
    settings.disclosure.check(settings.readout)
    federation = federation_of(settings)
    settings.check_weight_limits(len(federation.training_sites))
    return federation


def check_machine(
    settings: Settings, federation: Federation, at_once: int | None, ray_address: str | None
) -> tuple[Allocation, bool]:
    """Try the models and the images, and return each site's share and whether Ray is needed.

    Sites that take turns need no Ray, unless the run has to outlive one that crashes or hangs.
    """
    share = _find_share(settings, len(federation.training_sites), at_once, ray_address)
    needs_ray = bool(ray_address) or share.at_once > 1 or settings.expects_faults
    _check_models(settings, [site.encoder for site in federation.sites], keep=not needs_ray)
    require_readable(federation, settings.frames)
    return share, needs_ray


def _find_share(
    settings: Settings, num_sites: int, at_once: int | None, ray_address: str | None
) -> Allocation:
    if ray_address is None:
        import torch

        from fedsight.models.device import choose_device

        on_gpu = choose_device(settings.device).type == "cuda"
        machine = Machine(usable_cores(), torch.cuda.device_count() if on_gpu else 0)
        # A run that chose to tune is resumed as one of refit, and must get the same threads then.
        if (settings.only_encodes or settings.refits_head) and one_site_can_fill(machine):
            at_once = at_once or 1
        return share_out(machine, num_sites, at_once)

    from fedsight.runtime.cluster import survey_cluster

    nodes = survey_cluster(ray_address, use_gpus=settings.device in ("auto", "cuda"))
    share = share_cluster(nodes, num_sites, at_once)
    if settings.device == "cuda" and not share.gpus:
        raise InputError("--device is cuda, but the Ray cluster has no GPU. Use --device auto.")
    print(
        f"Ray nodes: {len(nodes)}. Sites at once: {share.at_once}. "
        f"For each, cores: {share.cores}, GPUs: {share.gpus:g}."
    )
    return share


def _check_models(settings: Settings, choices: list[EncoderChoice], keep: bool) -> None:
    """Fetch and try each model. It is kept for this process's sites, or else noted for others."""
    import torch

    from fedsight.client_app.specs import encoder_spec
    from fedsight.core.cache import Cache
    from fedsight.models.device import arithmetic, choose_device
    from fedsight.models.warm import frozen_encoder, load_deferred

    # Each of these refuses a wrong environment variable.
    Cache.default()
    arithmetic(settings.precision, torch.device("cpu"))
    for choice in dict.fromkeys(choices):
        if keep:
            frozen_encoder(encoder_spec(settings, choice), choose_device(settings.device))
        else:
            load_deferred(encoder_spec(settings, choice))
