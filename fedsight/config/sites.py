"""The settings of the sites as a whole, and of what happens when one fails."""

from typing import Annotated

from pydantic import AfterValidator, Field

from fedsight.config.fields import CommaSeparated, Group
from fedsight.datasets.names import identity

# Flower keeps a message for no longer.
_TWELVE_HOURS = 43_200


def _in_order(names: tuple[str, ...]) -> tuple[str, ...]:
    """Sort as the classes of a folder are sorted, so that a label means the same either way."""
    if len(set(map(identity, names))) < max(len(names), 2):
        raise ValueError("name two classes or more, each once")
    return tuple(sorted(names, key=identity))


class SiteSettings(Group):
    """Sites and their faults."""

    classes: Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_in_order)] | None = None
    """The class list, separated by commas. Unset: the data's, on which partner sites must agree."""
    quorum: int | None = Field(None, ge=1)
    """Go on without sites that fail, while this many training sites answer. Unset: all must."""
    round_timeout: int = Field(_TWELVE_HOURS, ge=1, le=_TWELVE_HOURS)
    """Seconds after which a site that has not answered counts as failed."""
    site_wait: int = Field(120, ge=0)
    """Seconds to wait for partner sites to connect: at the start, and when too few are left."""
