"""What stored work depends on, so that it is continued only with the same settings and data."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, Self

from pydantic import field_validator

from fedsight.artifacts.formats import Versioned
from fedsight.config import Settings
from fedsight.datasets.sources.reading import read_data

# Each setting that a stored run may lack, by its run-config key, with the value that gives what
# such a run did. Write the value as settings.json would hold it.
ADDED_SETTINGS: dict[str, Any] = {
    "step-damping": False,
    **dict.fromkeys(("path-column", "label-column", "site-column", "group-column", "split-column")),
    **dict.fromkeys(("image-root", "encoding")),
}

# These may change when a run is resumed. The data counts by its content, so it may move.
WITHOUT_EFFECT = {
    *("data", "image-root", "encoding", "out", "overwrite", "resume", "device", "tensorboard"),
    *("quorum", "round-timeout", "site-wait"),
}

# The keys of `Terms.found`, which are stored, and the words for a change in each, which are not.
DATA, MODEL, ENCODERS, LEARNING_RATE = "data", "model", "encoders", "learning-rate"
CHANGES = {
    DATA: "other images, classes or splits",
    MODEL: "other weights in --model or --weights",
    ENCODERS: "other weights in --encoders",
    LEARNING_RATE: "another learning rate",
}
_KEYS_OF_VERSION_0_1 = {
    "other images, classes or splits": DATA,
    "other weights in --model or --weights": MODEL,
    "other weights in --encoders": ENCODERS,
    "another learning rate": LEARNING_RATE,
}
_MISSING = object()


class ResumeKey(Versioned):
    """The settings by their keys, and in `found` what they only name or leave unset."""

    terms: dict[str, Any]
    found: dict[str, Any]

    @field_validator("found")
    @classmethod
    def _rename_old_keys(cls, found: dict[str, Any]) -> dict[str, Any]:
        return {_KEYS_OF_VERSION_0_1.get(key, key): value for key, value in found.items()}

    @classmethod
    def of(
        cls, settings: Settings, found: Mapping[str, object], varying: Container[str] = ()
    ) -> Self:
        """Return the terms of work in which only some settings vary."""
        return cls(
            terms={
                key: value
                for key, value in settings.resolved().items()
                if key not in varying and key not in WITHOUT_EFFECT
            },
            found={DATA: found.get(DATA) or identify_data(settings), **found},
        )

    def difference_from(self, now: Self) -> str | None:
        """Return how these terms differ, in words that can follow "a run"."""
        if difference := first_difference(self.terms, now.terms):
            return difference
        for key in _differing_keys(self.found, now.found):
            return f"with {CHANGES.get(key, f'another {key}')}"
        return None


def with_added_settings(stored: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """Return stored settings, with those of `keys` that did not exist when they were stored."""
    lacking = (key for key in ADDED_SETTINGS if key in keys and key not in stored)
    return {**stored, **{key: ADDED_SETTINGS[key] for key in lacking}}


def first_difference(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first setting that has another value now, in words that can follow "a run"."""
    stored = with_added_settings(stored, now)
    for key in _differing_keys(stored, now):
        if key in WITHOUT_EFFECT:
            continue
        if key not in now:
            return f"of another --method or version, with --{key}"
        if key not in stored:
            return f"that does not record its --{key}"
        value = stored[key]
        if value is None or value is False:
            return f"without --{key}"
        shown = ",".join(map(str, value)) or "none" if isinstance(value, list) else value
        return f"with --{key}" if value is True else f"with --{key} {shown}"
    return None


def identify_data(settings: Settings) -> str:
    """Return a hash of the images and of all that the data says of them."""
    return read_data(settings).identify()


def _differing_keys(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys whose values differ, or that only one side has."""
    for key in {**stored, **now}:
        if stored.get(key, _MISSING) != now.get(key, _MISSING):
            yield key
