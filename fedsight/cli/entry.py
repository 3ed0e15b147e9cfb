"""Parsing the command line, and turning what happens into an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from fedsight.cli import (
    adapt,
    benchmark,
    cache,
    check,
    compare_encoders,
    evaluate,
    export,
    geometry,
    join,
    predict,
    provision,
    report,
    run,
    serve,
    submit,
    summarise,
    update,
)
from fedsight.errors import FedsightError, InputError
from fedsight.launch.environment import TUNING
from fedsight.models.memory import memory_guard
from fedsight.progress import logging_to_terminal

_COMMANDS = (
    *(check, run, report, predict, evaluate, adapt, export),
    *(provision, serve, join, submit),
    *(summarise, update, geometry, compare_encoders, benchmark, cache),
)
_EXIT_ON_SIGNAL = 128


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of every command."""
    # Abbreviated flags would break whenever a later release added a similar one.
    parser = _Parser(
        prog="fedsight",
        description="Train one image classifier across sites that cannot pool their images.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fedsight {version('fedsight')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 for success, 2 for bad input and 1 for a failed run."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name, value in TUNING.items():
        os.environ.setdefault(name, value)
    try:
        with logging_to_terminal(), memory_guard():
            arguments = vars(build_parser().parse_args(argv))
            arguments.pop("execute")(**arguments)
    except FedsightError as error:
        print(f"fedsight: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("fedsight: interrupted.", file=sys.stderr)
        return _EXIT_ON_SIGNAL + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_ON_SIGNAL + signal.SIGPIPE
    return 0
