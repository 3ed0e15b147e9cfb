"""The public interface of whichever fedsight is imported, as plain data."""

import importlib
import inspect
from typing import Literal, get_args, get_origin

import click

MODULES = ("fedsight", "fedsight.strategies", "fedsight.ga", "fedsight.fedq")


def describe():
    from fedsight.config import Settings
    from fedsight.config.registry import BASES
    from fedsight.config.site_file import SiteFile

    return {
        "python": dict(_signatures()),
        "commands": dict(_commands()),
        "settings": _keys(Settings) | {"base": list(BASES)},
        "site-file": _keys(SiteFile),
    }


def _signatures():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            public, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, parameters_of(public)
            for attribute, member in inspect.getmembers(public) if inspect.isclass(public) else ():
                function = member.fget if isinstance(member, property) else member
                is_ours = str(getattr(function, "__module__", "")).startswith("fedsight")
                if is_ours and inspect.isroutine(function) and not attribute.startswith("_"):
                    yield f"{path}.{attribute}", parameters_of(member)


def parameters_of(member):
    """Return each parameter's name, kind and default, or None for what is not called."""
    if not callable(member):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(member).parameters.values()
    ]


def _commands():
    """Describe each argument as argparse did: its count of words, need and choices."""
    from fedsight.cli.entry import FLAGS_WITH_LISTS, build_commands

    group = build_commands()
    for name, command in group.commands.items():
        context = click.Context(command, click.Context(group, **group.context_settings))
        arguments = {}
        for each in command.get_params(context):
            if isinstance(each, click.Argument):
                flags = [f"argument {sum(key.startswith('argument') for key in arguments) + 1}"]
                count = "+" if each.nargs == -1 else None if each.required else "?"
            else:
                flags = [*each.opts, *each.secondary_opts]
                count = 0 if each.is_flag else "+" if flags[0] in FLAGS_WITH_LISTS else None
            choices = list(getattr(each.type, "choices", ()))
            arguments |= dict.fromkeys(flags, (count, each.required, choices))
        yield name, arguments


def _keys(model):
    return {field.alias: _choices(field.annotation) for field in model.model_fields.values()}


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
