"""`fedsight benchmark`, which turns flags into a method's sweep."""

from pathlib import Path
from typing import Annotated, Literal

from click import Choice
from typer import Option

from fedsight.cli.flags import ALL_SETTINGS, Flags, with_settings
from fedsight.experiments.benchmark import BENCHMARKS, run_benchmark
from fedsight.experiments.ga.plan import PRESETS

_SET_BY_THE_SWEEP = {
    *("method", "out", "overwrite", "resume", "seed", "alpha", "base", "tensorboard"),
    *("readout", "epsilon", "delta"),
}
_SEEDS = ", ".join(f"{each.seeds} for {method}" for method, each in BENCHMARKS.items())
_STUDIES = " ".join(
    f"For {method}, {'; '.join(f'{study}: {text}' for study, text in each.studies.items())}. "
    f"Default: {each.default_studies}."
    for method, each in BENCHMARKS.items()
)


@with_settings(*ALL_SETTINGS - _SET_BY_THE_SWEEP)
def benchmark(
    out: Annotated[Path, Option(help="A folder. A sweep that is there is continued.")],
    flags: Flags,
    method: Annotated[Literal["ga", "fedq"], Option(help="The method to study.")] = "ga",
    seeds: Annotated[int | None, Option(metavar="N", help=f"Default: {_SEEDS}.")] = None,
    studies: Annotated[str | None, Option(metavar="LIST", help=_STUDIES)] = None,
    bases: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="For ga: names, or all that can work. Default: all with a preset, else those that "
            "the folder holds, else as in a run.",
        ),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            click_type=Choice(list(PRESETS)),
            help="For ga: the paper's protocol. Other flags change it.",
        ),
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
    own = {"bases": bases, "preset": preset, "alphas": alphas}
    flags |= {key: value for key, value in own.items() if value is not None}
    print(run_benchmark(method, out, seeds, studies, flags))
