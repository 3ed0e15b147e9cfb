"""What stored work depends on, so that it is continued only with the same settings and data."""

from collections.abc import Container, Mapping
from typing import Any, Self

from fedsight.artifacts.formats import Versioned
from fedsight.config import Settings
from fedsight.datasets.reading import read_data

OTHER_DATA = "other images, classes or splits"
# The data counts by its content, so it may move.
_WITHOUT_EFFECT = {
    *("data", "out", "overwrite", "resume", "device", "tensorboard"),
    *("quorum", "round-timeout", "site-wait"),
}


class Terms(Versioned):
    """Settings by their keys, and other things by the words that describe a change in them."""

    terms: dict[str, Any]
    found: dict[str, Any]

    @classmethod
    def of(
        cls, settings: Settings, found: Mapping[str, object], varying: Container[str] = ()
    ) -> Self:
        """Return the terms of work in which only some settings vary."""
        return cls(
            terms={
                key: value
                for key, value in settings.resolved().items()
                if key not in varying and key not in _WITHOUT_EFFECT
            },
            found={OTHER_DATA: found.get(OTHER_DATA) or identify_data(settings), **found},
        )

    def difference_from(self, now: Self) -> str | None:
        """Return how these terms differ, in words that can follow "a run"."""
        if difference := first_difference(self.terms, now.terms):
            return difference
        changed = (
            text for text, value in self.found.items() if now.found.get(text, value) != value
        )
        return next((f"with {text}" for text in changed), None)


def first_difference(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first stored setting that has another value now."""
    for key, value in stored.items():
        if key not in now:
            return "of another --method"
        if key in _WITHOUT_EFFECT or now[key] == value:
            continue
        if value is None or value is False:
            return f"without --{key}"
        shown = ",".join(value) or "none" if isinstance(value, list) else value
        return f"with --{key}" if value is True else f"with --{key} {shown}"
    return None


def identify_data(settings: Settings) -> str:
    """Return a hash of the images and of all that the data says of them."""
    return read_data(settings).identify()
