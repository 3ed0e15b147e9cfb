"""Compare a method with its rivals over seeds, and write tables and plots."""

import argparse
from pathlib import Path
from typing import Any

from fedsight.cli.benchmark import fedq, ga
from fedsight.cli.benchmark.lists import chosen_from
from fedsight.cli.flags import add_setting_flags
from fedsight.config import Settings
from fedsight.errors import InputError
from fedsight.experiments.ga.plan import PRESETS

_METHODS = {"ga": ga, "fedq": fedq}
_SET_BY_THE_SWEEP = {
    *("method", "out", "overwrite", "resume", "seed", "alpha", "base", "tensorboard"),
    *("readout", "min_class_images", "epsilon", "delta"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = "%(prog)s --data FOLDER --out FOLDER [--method ga|fedq] [OPTION ...]"
    parser.add_argument("--method", choices=_METHODS, default="ga", help="Default: ga.")
    parser.add_argument(
        "--out", type=Path, required=True, help="A folder. A sweep that is there is continued."
    )
    parser.add_argument(
        "--seeds", type=int, metavar="N", help=f"Default: {ga.SEEDS} for ga, {fedq.SEEDS} for fedq."
    )
    studies = (
        f"For {name}, {'; '.join(f'{study}: {text}' for study, text in method.STUDIES.items())}. "
        f"Default: {method.DEFAULT_STUDIES}."
        for name, method in _METHODS.items()
    )
    parser.add_argument("--studies", metavar="LIST", help=" ".join(studies))
    parser.add_argument(
        "--bases",
        metavar="LIST",
        help="For ga: names, or all that can work. Default: as in a run, or all with a preset.",
        default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help="For ga: the paper's protocol. Other flags change it.",
        default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--alphas", metavar="LIST", help="For fedq. Default: 0.5,0.1.", default=argparse.SUPPRESS
    )
    add_setting_flags(parser, Settings.model_fields.keys() - _SET_BY_THE_SWEEP)


def execute(method: str, out: Path, seeds: int | None, studies: str | None, **flags: Any) -> None:
    """Run the cells that are missing, and write the tables anew."""
    chosen = _METHODS[method]
    if seeds is not None and seeds < 1:
        raise InputError(f"--seeds cannot be {seeds}: it must be at least 1.")
    for key in sorted(flags.keys() & ({"bases", "preset"} if chosen is fedq else {"alphas"})):
        raise InputError(
            f"--{key} does not apply to --method {method}. Leave it out, or change the method."
        )
    names = chosen_from(
        chosen.DEFAULT_STUDIES if studies is None else studies, chosen.STUDIES, "study"
    )
    print(chosen.run(out, seeds or chosen.SEEDS, names, **flags))
