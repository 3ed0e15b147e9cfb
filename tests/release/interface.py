"""The public interface of whichever fedsight is imported, as plain data."""

import argparse
import importlib
import inspect
from typing import Literal, get_args, get_origin

MODULES = ("fedsight", "fedsight.strategies", "fedsight.ga", "fedsight.fedq")


def describe():
    from fedsight.config import Settings
    from fedsight.config.site_file import SiteFile
    from fedsight.config.training import BASES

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
    from fedsight.cli.entry import build_parser

    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        positional = [action for action in parser._actions if not action.option_strings]
        arguments = {f"argument {n}": action for n, action in enumerate(positional, start=1)}
        arguments |= {flag: action for action in parser._actions for flag in action.option_strings}
        yield (
            name,
            {
                flag: [action.nargs, action.required, list(action.choices or ())]
                for flag, action in arguments.items()
            },
        )


def _keys(model):
    return {field.alias: _choices(field.annotation) for field in model.model_fields.values()}


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
