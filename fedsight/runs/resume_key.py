"""What stored work depends on, so that it is continued only with the same settings and data.

`ResumeKey` is compared when work is continued, and `DataWatch` guards the data while it goes on.
"""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator

from fedsight.config import Settings
from fedsight.core.errors import InputError, listed
from fedsight.datasets.images.decoding import file_state, identify_images
from fedsight.datasets.partition import ready_to_split
from fedsight.runs.data import catalogue_of, federation_of
from fedsight.runs.formats import Versioned

# Each setting that a stored run may lack, by its run-config key, with the value that gives what
# such a run did. Write the value as settings.json would hold it.
ADDED_SETTINGS: dict[str, Any] = {
    "step-damping": False,
    "split-by": "order",
    "split-from": None,
    "scale-by": "image",
    "whole-image": False,  # Under fedq.
    "secure-aggregation": False,
    "min-class-images": 1,  # Under ga and plain.
    "validation-fraction": 0.15,  # Under fedq.
    **dict.fromkeys(("path-column", "label-column", "site-column", "group-column", "split-column")),
    **dict.fromkeys(("image-root", "encoding", "rename-classes", "drop-classes")),
    **dict.fromkeys(("positive", "specificity", "sensitivity", "keep-sites")),
}

# These may change when a run is resumed. The data counts by its content, so it may move.
WITHOUT_EFFECT = {
    *("data", "image-root", "encoding", "out", "overwrite", "resume", "device", "tensorboard"),
    *("layout", "group-column"),  # Whatever they change, they change in the data's hash.
    *("quorum", "round-timeout", "site-wait", "split-from"),
}

# The stored keys of `ResumeKey.found`, and the words for a change in each.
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
    """All that must be the same for work to be continued. The fields' names are stored keys.

    `terms` has the settings by run-config key. `found` has what the settings only name or leave
    unset, such as hashes of the data and of the pretrained weights.
    """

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
        """Return the key of work in which only the settings in `varying` may differ."""
        return cls(
            terms={
                key: value
                for key, value in settings.resolved().items()
                if key not in varying and key not in WITHOUT_EFFECT
            },
            found={DATA: found.get(DATA) or identify_data(settings), **found},
        )

    def difference_from(self, now: Self) -> str | None:
        """Return how this stored key differs, in words that can follow "a run"."""
        if difference := first_difference(self.terms, now.terms):
            return difference
        for key in _differing_keys(self.found, now.found):
            return f"with {CHANGES.get(key, f'another {key}')}"
        return None


class DataWatch:
    """The data as a run found it. The files are read again only when their sizes or times change.

    Make one before the data is hashed, so that no change falls between the two.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._anchors = federation_of(settings).anchors if settings.anchors else ()
        self.catalogue = catalogue = catalogue_of(settings)
        self.sources = (settings.data, *catalogue.parts)
        self.files = (*catalogue.images.paths, *self._anchors)
        self._states = {path: file_state(path) for path in (*self.files, *self._listings())}
        self._anchors_id = identify_images(self._anchors)

    def check(self, data_id: str) -> None:
        """Refuse to go on unless the data still has the hash that the run will store."""
        states = {path: file_state(path) for path in self._states}
        changed = [path for path, state in states.items() if state != self._states[path]]
        if changed and not self._is_the_same(data_id):
            named = [path for path in changed if not path.is_dir()] or changed
            raise InputError(
                f"The data changed during the run: {listed(map(str, named), most=3)}. Put it back "
                "as it was and go on from the same --out, or start a new run."
            )
        self._states = states

    def _is_the_same(self, data_id: str) -> bool:
        with suppress(InputError):  # Such as a file that is gone.
            found = identify_data(self._settings), identify_images(self._anchors)
            return found == (data_id, self._anchors_id)
        return False

    def _listings(self) -> set[Path]:
        """Return what says which images there are: a manifest, folders, or lists beside them."""
        folders = {path.parent for path in self.files}
        above = {parent for folder in folders for parent in (folder, *folder.parents)}
        within = {path for path in above if any(map(path.is_relative_to, self.sources))}
        return within.union(self.sources, *(root.glob("*") for root in self.sources))


def with_added_settings(stored: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """Return stored settings, with those of `keys` that did not exist when they were stored."""
    if "freeze-encoder" in stored:  # Up to version 0.2, this decided where --tune was unset.
        stored = dict(stored)
        implied = "head" if stored.pop("freeze-encoder") else "full"
        stored["tune"] = stored.get("tune") or implied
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
    catalogue = catalogue_of(settings)
    catalogue = ready_to_split(catalogue, settings) if settings.split_from else catalogue
    return catalogue.identify(settings.split_by)


def _differing_keys(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys whose values differ, or that only one side has."""
    for key in {**stored, **now}:
        if stored.get(key, _MISSING) != now.get(key, _MISSING):
            yield key
