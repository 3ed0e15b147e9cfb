"""Resuming: stored work goes on only as it began.

So a resumed run inherits the settings that it was stored with, whatever the defaults are now, and
its `ResumeKey`, which is all that its result depends on, must equal the stored one. The same key
guards a checkpoint, a finished run and a sweep.
"""

import json
import os
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ValidationError

from fedsight.config import Settings
from fedsight.config.defaults import model_to_tune
from fedsight.config.groups import AbsolutePath, key_of
from fedsight.config.settings import SIMULATION_ONLY, parse_submitted
from fedsight.core.errors import InputError, listed
from fedsight.runs import layout, migrations, reading
from fedsight.runs.data import for_its_sites
from fedsight.runs.formats import RunResult, Versioned
from fedsight.runs.sharing import is_hidden, without_paths
from fedsight.runs.watch import identify_data

Parser = Callable[[Mapping[str, Any]], Settings]

# These may change when a run is resumed. The data counts by its content, so it may move.
WITHOUT_EFFECT = {
    *("data", "image-root", "encoding", "out", "overwrite", "resume", "device", "tensorboard"),
    *("layout", "group-column"),  # Whatever they change, they change in the data's hash.
    *("quorum", "round-timeout", "site-wait", "split-from"),
}

# The stored keys of `ResumeKey.found`, and the words for a change in each.
DATA, MODEL, ENCODERS, LEARNING_RATE = "data", "model", "encoders", "learning-rate"
_CHANGES = {
    DATA: "other images, classes or splits",
    MODEL: "other weights in --model or --weights",
    ENCODERS: "other weights in --encoders",
    LEARNING_RATE: "another learning rate",
}


class ResumeKey(Versioned):
    """All that must be the same for work to be continued. The fields' names are stored keys.

    `terms` has the settings by run-config key. `found` has what the settings only name or leave
    unset, such as hashes of the data and of the pretrained weights.
    """

    terms: dict[str, Any]
    found: Annotated[dict[str, Any], AfterValidator(migrations.upgrade_found)]

    @classmethod
    def of(
        cls, settings: Settings, found: Mapping[str, object], varying: Container[str] = ()
    ) -> Self:
        """Return the key of work in which only the settings in `varying` may differ."""
        terms = _with_effect(settings.resolved())
        return cls(
            terms={key: value for key, value in terms.items() if key not in varying},
            found={**found, DATA: found.get(DATA) or identify_data(settings)},
        )

    def difference_from(self, now: Self) -> str | None:
        """Return how this stored key differs, in words that can follow "a run"."""
        stored = _with_effect(migrations.upgrade_settings(self.terms, now.terms))
        # Without the private folder, the paths can be compared only in their hidden form.
        terms = without_paths(now.terms) if any(map(is_hidden, stored.values())) else now.terms
        for key in _differing_keys(stored, terms):
            if key not in terms:
                return f"of another --method or version, with --{key}"
            if key not in stored:
                return f"that does not record its --{key}"
            if (value := stored[key]) is None or value is False:
                return f"without --{key}"
            shown = ",".join(map(str, value)) or "none" if isinstance(value, list) else value
            return f"with --{key}" if value is True else f"with --{key} {shown}"
        for key in _differing_keys(self.found, now.found):
            return f"with {_CHANGES.get(key, f'another {key}')}"
        return None


def _with_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in WITHOUT_EFFECT}


def _differing_keys(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ, or that only one side has."""
    missing = object()
    return [key for key in {**stored, **now} if stored.get(key, missing) != now.get(key, missing)]


def checkpoint_places(folder: Path) -> list[Path]:
    """Return where a run writes its checkpoint, and then where else it may find one."""
    own = layout.private_folder(folder) / layout.DRAFT / layout.CHECKPOINT
    return [own, migrations.former_checkpoint(folder)]


def has_checkpoint(folder: Path) -> bool:
    """Tell whether a run folder holds a run that can be resumed."""
    return any(map(os.path.exists, checkpoint_places(folder)))  # This never raises.


def _is_finished(folder: Path) -> bool:
    return os.path.exists(folder / layout.RESULT) and not has_checkpoint(folder)  # noqa: PTH110


def finished_already(folder: Path, settings: Settings, data_id: str = "") -> RunResult | None:
    """Return the result of the run that `--resume` names, if nothing is left to do."""
    if not settings.resume or settings.overwrite or not _is_finished(folder):
        return None
    stored = reading.read_settings_file(folder)
    then = ResumeKey(terms=reading.with_paths(stored, folder), found={DATA: stored.data_id})
    if difference := then.difference_from(ResumeKey.of(settings, {DATA: data_id})):
        raise InputError(
            f"{folder} holds a finished run {difference}. Choose another --out, or replace it "
            "with --overwrite."
        )
    return reading.read_result(folder)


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
    if given.get("tune") == "auto":  # The stored settings have what it chose.
        del given["tune"]
        # Tuning took the place of these two, which stood for the frozen candidate.
        if model_to_tune(given.get("model", "")) == stored.get("model"):
            del given["model"]
        if given.get("base") == "discriminant":
            del given["base"]

    inherited = {key: value for key, value in complete(stored).items() if key not in given}
    for key in _Request.model_fields:
        inherited.pop(key, None)
    if hidden := [f"--{key}" for key, value in inherited.items() if is_hidden(value)]:
        raise InputError(
            f"The paths of the run in {given['out']} are in its private folder, which is missing. "
            f"{reading.where_private(Path(given['out']))} Or give {listed(hidden)} again."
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
    settings, resumed = parse(with_stored_split(config)), parse_resumed(config, parse)
    now, then = settings.resolved(), resumed.resolved()
    if lacking := [key for key in then if key not in WITHOUT_EFFECT and then[key] != now.get(key)]:
        values = Settings.parse(then).to_run_config()  # Also those that follow from others.
        pairs = " ".join(f"{key}={json.dumps(values.get(key, ''))}" for key in lacking)
        raise InputError(
            f"The run in {settings.out} has settings that this run config leaves out. Add them "
            f"as {pairs}, or resume with `fedsight run` or `fedsight submit`, which fill them in."
        )
    return settings


def with_stored_split(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run config with the split of the run that it resumes, which no user can name."""
    stored = _stored_for({key: value for key, value in config.items() if value != ""})
    return {"split-by": complete(stored)["split-by"] if stored else "", **config}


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
    return migrations.upgrade_settings(stored, keys)


def read_settings(folder: Path) -> Settings:
    """Return the settings that a finished run was made with."""
    return Settings.parse(complete(reading.read_stored_settings(folder)))


def _stored_for(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings of the run that these flags resume, if there is one."""
    try:
        request = _Request.model_validate(given)
    except ValidationError:  # Parsing the settings will report the error.
        return None
    # The run's settings.json moves up from the draft as it finishes.
    folder, draft = request.out, request.out / layout.DRAFT
    places = [draft if request.overwrite else folder] if _is_finished(folder) else [draft, folder]
    for stored in map(reading.stored_settings_in, places if request.resume else ()):
        if stored and "method" in stored.settings:
            return reading.with_paths(stored, folder)
    return None
