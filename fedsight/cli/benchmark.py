"""`fedsight benchmark`, which turns flags into a method's sweep."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fedsight.cli.flags import ALL_SETTINGS, Flags, with_settings
from fedsight.core.errors import InputError

_SET_BY_THE_SWEEP = {
    *("method", "out", "overwrite", "resume", "seed", "alpha", "base", "tensorboard"),
    *("readout", "epsilon", "delta", "subgroups"),
}
_OF_THE_OTHER_METHOD = {"ga": {"alphas"}, "fedq": {"bases", "preset"}}
_STUDIES = (
    "What to compare. docs/results.md lists the studies. Default: bases,surface for ga, and "
    "readouts,baselines,gate,rank,gauge for fedq."
)


@with_settings(*ALL_SETTINGS - _SET_BY_THE_SWEEP)
def benchmark(
    out: Annotated[Path, Option(help="A folder. A sweep that is there is continued.")],
    flags: Flags,
    method: Annotated[Literal["ga", "fedq"], Option(help="The method to study.")] = "ga",
    seeds: Annotated[
        int | None, Option(metavar="N", min=1, help="Default: 3 for ga, 10 for fedq.")
    ] = None,
    studies: Annotated[str | None, Option(metavar="LIST", help=_STUDIES)] = None,
    bases: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="For ga: names, or all that can work but refit. Default: all with a preset, else "
            "those that the folder holds, else as in a run.",
        ),
    ] = None,
    preset: Annotated[
        Literal["pacs", "office-home", "terra-incognita", "domainnet"] | None,
        Option(help="For ga: the paper's protocol. Other flags change it."),
    ] = None,
    alphas: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="For fedq. With none, the data's own sites are used. Default: 0.5,0.1.",
        ),
    ] = None,
) -> None:
    """Compare a method with its rivals over seeds, and write tables and plots."""
    from fedsight.runtime.flower_version import require_current_flower

    own = {"seeds": seeds, "studies": studies, "bases": bases, "preset": preset, "alphas": alphas}
    given: Flags = {key: value for key, value in own.items() if value is not None}
    for key in sorted(given.keys() & _OF_THE_OTHER_METHOD[method]):
        raise InputError(
            f"--{key} does not apply to --method {method}. Leave it out, or change the method."
        )
    for key in sorted(flags.keys() & {"positive", "sensitivity", "specificity"}):
        raise InputError(
            f"--{key} does not apply to a benchmark, which compares models without a threshold. "
            "Leave it out, or use `fedsight run`."
        )
    require_current_flower("fedsight benchmark")
    from fedsight.experiments.benchmark import benchmark_fedq, benchmark_ga

    print((benchmark_ga if method == "ga" else benchmark_fedq)(out, flags, **given))
