"""The arguments that several commands share, and a flag for each setting."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Argument, Option

from fedsight.config import GROUPS, Device, Settings, absolute_if_folder, key_of
from fedsight.config.site_file import EncoderChoice, read_site_file
from fedsight.core.errors import InputError

Command = Callable[..., None]
# The settings that were given, by run-config key. They stay text, for `Settings` to validate.
Flags = dict[str, Any]

# --help shows these with the command's own flags, and each other setting in its group's panel.
EVERYDAY = ("data", "method", "holdout", "model", "tune", "positive", "out")
ALL_SETTINGS = frozenset(name for names in GROUPS.values() for name in names)

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
OwnSite = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Use the own model of this site, which took part in the run. Default: the shared one.",
    ),
]
EncoderName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Any encoder for a fedq run; for the others, where theirs is now. Default: the run's.",
        rich_help_panel="Encoder",
    ),
]
SiteFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A site.toml that names the site's own model, in place of --encoder.",
        rich_help_panel="Encoder",
    ),
]
EncoderDevice = Annotated[Device, Option(help="Where it computes.", rich_help_panel="Encoder")]


def chosen_encoder(name: str | None, site_file: Path | None) -> EncoderChoice | None:
    """Return the encoder that --encoder or --site-file names, if either is given."""
    if name is None:
        return None if site_file is None else read_site_file(site_file)
    if site_file is not None:
        raise InputError("--encoder and --site-file both name the encoder. Leave one of them out.")
    return EncoderChoice(encoder=absolute_if_folder(_not_empty("encoder", name)))


def with_settings(*names: str, hidden: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each of these settings. Its parameter `flags` gets those given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering_flags(**values: Any) -> None:
            given = {key_of(name): values.pop(name) for name in names}
            flags = {key: _as_given(key, each) for key, each in given.items() if each is not None}
            command(**values, flags=flags)

        # Typer makes its options from a function's signature, so the flags are added to that.
        own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
        added = [
            _parameter(name, title, name in hidden)
            for title, group in GROUPS.items()
            for name in group
            if name in names
        ]
        everyday = [each for name in EVERYDAY for each in added if each.name == name]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
        parameters = [*everyday, *(each for each in added if each not in everyday), *parameters]
        vars(gathering_flags)["__signature__"] = inspect.Signature(parameters)
        gathering_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return gathering_flags

    return decorate


def default_of(field: FieldInfo) -> str:
    """Return a setting's default as a user would type it, or "" if it has none."""
    # Where the default depends on other settings, the description says how.
    if field.is_required() or field.default is None or "Unset:" in (field.description or ""):
        return ""
    if isinstance(field.default, tuple):
        return ",".join(field.default)
    return str(field.default).lower() if field.annotation is bool else str(field.default)


def _parameter(name: str, panel: str, hidden: bool) -> inspect.Parameter:
    field = Settings.model_fields[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    kind = bool if field.annotation is bool else list[str] if name == "data" else str
    text = field.description or ""
    if not all(choice in text for choice in choices):
        text += f" Choices: {', '.join(choices)}."
    if default := default_of(field):
        text += f" Default: {default}."
    option = Option(
        metavar=None if kind is bool else name.rpartition("_")[2].upper(),
        help=text,
        autocompletion=lambda: list(choices),
        rich_help_panel=None if name in EVERYDAY else panel,
        hidden=hidden,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _as_given(key: str, value: str | bool | list[str]) -> str | bool:
    if isinstance(value, list):
        if len(value) > 1:  # The second would replace the first, and the run would lack images.
            raise InputError(
                f"--{key} is given twice. List several sources in a TOML file, and give that as "
                f"--{key}."
            )
        (value,) = value
    return value if isinstance(value, bool) else _not_empty(key, value)


def _not_empty(key: str, text: str) -> str:
    # In a run config "" means the default, but here it is more likely an unset shell variable.
    if not text:
        raise InputError(f"--{key} is empty. Give it a value, or leave it out.")
    return text
