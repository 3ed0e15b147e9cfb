"""Resuming a run. It keeps the settings that it was stored with, whatever the defaults are now."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fedsight.config import Settings
from fedsight.config.fields import AbsolutePath, key_of
from fedsight.config.settings import SIMULATION_ONLY, parse_submitted
from fedsight.core.errors import InputError, listed
from fedsight.runs import layout
from fedsight.runs.checkpoint import has_checkpoint
from fedsight.runs.data import for_its_sites
from fedsight.runs.formats import RunResult
from fedsight.runs.reading import (
    read_result,
    read_settings_file,
    read_stored_settings,
    stored_settings_in,
    where_private,
    with_paths,
)
from fedsight.runs.resume_key import (
    CHANGES,
    DATA,
    WITHOUT_EFFECT,
    first_difference,
    identify_data,
    with_added_settings,
)
from fedsight.runs.sharing import is_hidden, without_paths

Parser = Callable[[Mapping[str, Any]], Settings]


class _Request(BaseModel):
    """What to do with which folder. These belong to one command, and are never inherited."""

    out: AbsolutePath
    resume: bool = False
    overwrite: bool = False


def parse_simulated(values: Mapping[str, Any]) -> Settings:
    """Parse the flags of a simulation, some of whose defaults follow from its data."""
    return for_its_sites(Settings.parse(values))


def parse_resumed(values: Mapping[str, Any], parse: Parser = parse_simulated) -> Settings:
    """Parse flags. Under --resume, each one that was left out takes its stored value."""
    given = {key: value for key, value in values.items() if value != ""}
    stored = _stored_for(given)
    if not stored or given.get("method", stored["method"]) != stored["method"]:
        return parse(given)

    inherited = {key: value for key, value in complete(stored).items() if key not in given}
    for key in _Request.model_fields:
        inherited.pop(key, None)
    if hidden := [f"--{key}" for key, value in inherited.items() if is_hidden(value)]:
        raise InputError(
            f"The paths of the run in {given['out']} are in its private folder, which is missing. "
            f"{where_private(Path(given['out']))} Or give {listed(hidden)} again."
        )
    try:
        resolved = parse(inherited | given).resolved()
    except InputError as error:
        raise InputError(
            f"{error} Under --resume, the settings that you leave out are those of the run in "
            f"{given['out']}."
        ) from None
    # Some checks ask whether a setting was given, so only those that change something stay.
    for key in list(inherited):
        fewer = {other: value for other, value in inherited.items() if other != key}
        with suppress(InputError):
            if parse(fewer | given).resolved() == resolved:
                inherited = fewer
    return parse(inherited | given)


def parse_run_config(config: Mapping[str, Any], parse: Parser = parse_simulated) -> Settings:
    """Parse a run config. The sites read it too, so it must itself hold the stored settings."""
    settings, resumed = parse(config), parse_resumed(config, parse)
    now, then = settings.resolved(), resumed.resolved()
    if lacking := [key for key in then if key not in WITHOUT_EFFECT and then[key] != now.get(key)]:
        values = resumed.to_run_config()
        pairs = " ".join(f"{key}={json.dumps(values.get(key, ''))}" for key in lacking)
        raise InputError(
            f"The run in {settings.out} has settings that this run config leaves out. Add them "
            f"as {pairs}, or resume with `fedsight run` or `fedsight submit`, which fill them in."
        )
    return settings


def finished_already(folder: Path, settings: Settings, data_id: str = "") -> RunResult | None:
    """Return the result of the run that `--resume` names, if nothing is left to do."""
    if not settings.resume or settings.overwrite or has_checkpoint(folder):
        return None
    if not os.path.exists(folder / layout.RESULT):  # noqa: PTH110 (never raises)
        return None
    stored = read_settings_file(folder)
    is_same_data = stored.data_id == (data_id or identify_data(settings))
    other_data = None if is_same_data else f"with {CHANGES[DATA]}"
    then, now = with_paths(stored, folder), settings.resolved()
    if any(map(is_hidden, then.values())):
        now = without_paths(now)
    if difference := first_difference(then, now) or other_data:
        raise InputError(
            f"{folder} holds a finished run {difference}. Choose another --out, or replace it "
            "with --overwrite."
        )
    return read_result(folder)


def unchanged_since_stored(settings: Settings) -> set[str]:
    """Return the keys of the settings that a resumed run has as it was stored with them.

    The user may never have given these: they may be the defaults of an earlier release.
    """
    now = settings.resolved()
    return {key for key, value in (_stored_for(now) or {}).items() if now.get(key) == value}


def submitted_to(server_kit: Path, given: Mapping[str, Any]) -> Parser:
    """Return the parser of a run at partner sites, which inherits no setting of a simulation."""
    unwanted = {key for key in map(key_of, SIMULATION_ONLY) if given.get(key, "") == ""}
    return lambda values: parse_submitted(
        {key: value for key, value in values.items() if key not in unwanted}, server_kit
    )


def complete(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings, with those that their method has gained since."""
    keys = Settings.parse({"method": stored.get("method", ""), "data": "."}).resolved()
    return with_added_settings(stored, keys)


def read_settings(folder: Path) -> Settings:
    """Return the settings that a finished run was made with."""
    return Settings.parse(complete(read_stored_settings(folder)))


def _stored_for(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings of the run that these flags resume, if there is one."""
    try:
        request = _Request.model_validate(given)
    except ValidationError:  # Parsing the settings will report the error.
        return None
    for place in _places(request) if request.resume else ():
        if (stored := stored_settings_in(place)) and "method" in stored.settings:
            return with_paths(stored, request.out)
    return None


def _places(request: _Request) -> list[Path]:
    """Return where the run's settings.json may be. It moves up as the run finishes."""
    folder = request.out
    has_result = os.path.exists(folder / layout.RESULT)  # noqa: PTH110 (never raises)
    if has_result and not has_checkpoint(folder):
        return [folder / layout.DRAFT if request.overwrite else folder]
    return [folder / layout.DRAFT, folder]
