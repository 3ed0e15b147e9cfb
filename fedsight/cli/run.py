"""`fedsight run`, which simulates a federation."""

import argparse
from typing import Any

from fedsight.cli.flags import add_setting_flags
from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError
from fedsight.core.progress import log_as_output, show
from fedsight.runtime.resources import (
    Allocation,
    Machine,
    one_site_can_fill,
    share_cluster,
    share_out,
    usable_cores,
)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight run`."""
    parser.usage = "%(prog)s (--data DATA | --demo) [--method ga|plain|fedq] [SETTING ...]"
    parser.add_argument(
        "--demo", action="store_true", help="Run on digits, which are written to runs/digits."
    )
    parser.add_argument(
        "--sites-at-once",
        type=_count,
        metavar="N",
        help="How many sites work at the same time, sharing the cores and GPUs. "
        "Default: one for each GPU, or else for each two cores, but only one on up to 16 cores "
        "if the encoders are frozen. "
        "Each node of a cluster has room for at least one.",
    )
    parser.add_argument(
        "--ray-address",
        metavar="HOST:PORT",
        help="Play the sites on the Ray cluster with this head, of which this machine is a node.",
    )
    add_setting_flags(parser)


def execute_run(
    demo: bool, sites_at_once: int | None, ray_address: str | None, **flags: Any
) -> None:
    """Simulate a federation on this machine or a Ray cluster, and write a run folder.

    All that can be checked is checked before the run starts, the quickest checks first. Sites that
    take turns do so in this process, unless the run has to outlive one that crashes or hangs.
    """
    from fedsight.datasets.checking import require_readable
    from fedsight.datasets.demo import prepare_demo
    from fedsight.datasets.federation import plan_federation
    from fedsight.report.terminal import print_summary
    from fedsight.runs import layout
    from fedsight.runs.resuming import (
        finished_already,
        parse_resumed,
        parse_simulated,
        unchanged_since_stored,
    )
    from fedsight.runs.writing import choose_run_folder, claim, require_tensorboard
    from fedsight.runtime.flower_version import require_current_flower
    from fedsight.runtime.simulation import simulate

    require_current_flower("fedsight run")
    if demo and "data" in flags:
        raise InputError("--demo brings its own images. Leave out either --demo or --data.")
    if empty := [key for key, value in flags.items() if value == ""]:
        # In a run config "" means the default, but here it is more likely an unset shell variable.
        raise InputError(f"--{empty[0]} is empty. Give it a value, or leave it out.")
    settings = parse_resumed(flags, prepare_demo if demo else parse_simulated)
    settings.refuse_those_without_effect(but=unchanged_since_stored(settings))
    require_tensorboard(settings)
    settings.disclosure.check(settings.readout)
    federation = plan_federation(settings)
    settings.check_weight_limits(len(federation.training_sites))
    folder = choose_run_folder(settings)
    if result := finished_already(folder, settings):
        print_summary(result, folder)
        return
    with claim(folder, settings.overwrite, settings.resume):
        share = _find_share(settings, len(federation.training_sites), sites_at_once, ray_address)
        needs_ray = bool(ray_address) or share.at_once > 1 or settings.expects_faults
        _check_models(settings, [site.encoder for site in federation.sites], keep=not needs_ray)
        require_readable(federation)

    settings = settings.model_copy(update={"out": folder})
    num_nodes, failure_log = len(federation.sites), layout.failure_log(folder)
    if needs_ray:
        print("Starting Flower.", flush=True)
        simulate(
            settings.to_run_config(),
            num_nodes=num_nodes,
            share=share,
            show=show,
            failure_log=failure_log,
            ray_address=ray_address,
        )
    else:
        from fedsight.server_app.in_process import simulate_in_process

        log_as_output()
        simulate_in_process(settings, num_nodes, share.cores, failure_log)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _find_share(
    settings: Settings, num_sites: int, at_once: int | None, ray_address: str | None
) -> Allocation:
    if ray_address is None:
        import torch

        from fedsight.models.device import choose_device

        on_gpu = choose_device(settings.device).type == "cuda"
        machine = Machine(usable_cores(), torch.cuda.device_count() if on_gpu else 0)
        if settings.only_encodes and one_site_can_fill(machine):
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

    from fedsight.models.device import arithmetic, choose_device
    from fedsight.models.feature_cache import FeatureCache
    from fedsight.models.warm import load_deferred, warm_encoder

    # Each of these refuses a wrong environment variable.
    FeatureCache.default()
    arithmetic(settings.precision, torch.device("cpu"))
    for choice in dict.fromkeys(choices):
        if keep:
            warm_encoder(choice, settings, choose_device(settings.device), frozen=True)
        else:
            load_deferred(choice, settings.image_size, settings.precision, settings.whole_image, ())
