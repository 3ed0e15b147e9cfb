"""The list of commands, and how a command line reaches one.

A command is a function whose parameters are its arguments and whose docstring is its help. It
imports what is slow to load only when it runs.
"""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

import click
import typer
from typer.core import TyperArgument, TyperCommand

from fedsight.cli import benchmark, deployment, fedq, model, run
from fedsight.cli.flags import Command
from fedsight.core.errors import InputError
from fedsight.core.progress import logging_to_terminal
from fedsight.core.terminal import escaping_output
from fedsight.models.memory import memory_guard

_PANELS: dict[str, tuple[Command, ...]] = {
    "Train on this machine": (run.check, run.run, deployment.doctor),
    "Use a model": (model.predict, model.evaluate, model.compare, model.adapt, model.export),
    "Run a server for partner sites": (
        *(deployment.provision, deployment.serve, deployment.submit),
        *(deployment.status, deployment.cancel),
    ),
    "Take part as a site": (deployment.join, deployment.approve),
    "FedQ": (fedq.summarise, fedq.update, fedq.geometry, fedq.compare_encoders),
    "Studies and upkeep": (benchmark.benchmark, run.report, run.cache),
}
# Each of these takes all the words up to the next flag.
FLAGS_WITH_LISTS = ("--add", "--remove", "--transfer")


class _Command(TyperCommand):
    def __init__(self, name: str, **parts: Any) -> None:
        super().__init__(name, **parts)
        # Click 8.5 drops the help that Typer gives an argument, and Flower allows no later Typer.
        declared = get_type_hints(self.callback, include_extras=True)
        for each in self.params:
            if isinstance(each, TyperArgument):
                each.help = declared[each.name].__metadata__[0].help

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Repeat a flag for each word of its list, and take no flag for the value of another."""
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        flags = {flag for each in options for flag in (*each.opts, *each.secondary_opts)}
        with_value = {flag for each in options if not each.is_flag for flag in each.opts}
        words: list[str] = []
        for word in args:
            if word.partition("=")[0] in flags and words and words[-1] in with_value:
                ctx.fail(f"{words[-1]} needs a value.")
            if len(words) > 1 and words[-2] in FLAGS_WITH_LISTS and not word.startswith("-"):
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)

    def invoke(self, ctx: click.Context) -> None:
        """Run the command, with all that it prints made safe for a terminal."""
        with escaping_output(), logging_to_terminal(), memory_guard():
            super().invoke(ctx)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fedsight {version('fedsight')}")
        raise typer.Exit


def _fedsight(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train one image classifier across sites that cannot pool their images."""


def build_commands() -> click.Command:
    """Return the `fedsight` command, with the others below it."""
    app = typer.Typer(callback=_fedsight, context_settings={"help_option_names": ["--help", "-h"]})
    for panel, commands in _PANELS.items():
        for command in commands:
            app.command(cls=_Command, rich_help_panel=panel)(command)
    return typer.main.get_command(app)


def execute(argv: Sequence[str] | None) -> None:
    """Run a command line."""
    commands = build_commands()
    if "_FEDSIGHT_COMPLETE" in os.environ:  # The shell asks how a word may go on.
        commands.main(prog_name="fedsight")
    # Typer's own `main` would hide Ctrl-C and a closed pipe, which `status_of` reports.
    try:
        with commands.make_context("fedsight", list(sys.argv[1:] if argv is None else argv)) as ctx:
            commands.invoke(ctx)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fedsight"
        raise InputError(f"{error.format_message()} See `{command} --help`.") from None
    except typer.Exit as ending:  # As after --help.
        if ending.exit_code:
            raise SystemExit(ending.exit_code) from None
