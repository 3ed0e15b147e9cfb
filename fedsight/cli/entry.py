"""Parsing the command line, and running the command that it names.

A command is two functions. One declares its arguments. The other is called with them, and the first
line of its docstring is the command's help. It imports what is slow to load only when it runs.
"""

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

from fedsight.cli import benchmark, data, deployment, fedq, model, new_site, predict, run
from fedsight.core.errors import InputError
from fedsight.core.progress import logging_to_terminal
from fedsight.core.terminal import escaping_output
from fedsight.models.memory import memory_guard

_COMMANDS: dict[str, tuple[Callable[[argparse.ArgumentParser], None], Callable[..., None]]] = {
    "check": (data.add_check_arguments, data.execute_check),
    "run": (run.add_run_arguments, run.execute_run),
    "report": (model.add_report_arguments, model.execute_report),
    "predict": (predict.add_predict_arguments, predict.execute_predict),
    "evaluate": (new_site.add_evaluate_arguments, new_site.execute_evaluate),
    "adapt": (new_site.add_adapt_arguments, new_site.execute_adapt),
    "export": (model.add_export_arguments, model.execute_export),
    "provision": (deployment.add_provision_arguments, deployment.execute_provision),
    "serve": (deployment.add_serve_arguments, deployment.execute_serve),
    "join": (deployment.add_join_arguments, deployment.execute_join),
    "submit": (deployment.add_submit_arguments, deployment.execute_submit),
    "status": (deployment.add_status_arguments, deployment.execute_status),
    "cancel": (deployment.add_cancel_arguments, deployment.execute_cancel),
    "approve": (deployment.add_approve_arguments, deployment.execute_approve),
    "summarise": (fedq.add_summarise_arguments, fedq.execute_summarise),
    "update": (fedq.add_update_arguments, fedq.execute_update),
    "geometry": (fedq.add_geometry_arguments, fedq.execute_geometry),
    "compare-encoders": (fedq.add_compare_encoders_arguments, fedq.execute_compare_encoders),
    "benchmark": (benchmark.add_benchmark_arguments, benchmark.execute_benchmark),
    "cache": (data.add_cache_arguments, data.execute_cache),
}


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
    for name, (add_arguments, run_command) in _COMMANDS.items():
        summary = (run_command.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
        command.set_defaults(execute=run_command)
    return parser


def execute(argv: Sequence[str] | None) -> None:
    """Run a command."""
    arguments = vars(build_parser().parse_args(argv))
    with escaping_output(), logging_to_terminal(), memory_guard():
        arguments.pop("execute")(**arguments)
