"""The list of sites that opens a run at partner sites."""

from collections.abc import Container, Mapping

from fedsight.briefing import Profile
from fedsight.errors import listed


def describe_sites(profiles: Mapping[str, Profile], trainers: Container[str]) -> str:
    """Return a table of the sites that answered the roll call."""
    rows = [("site", "role", "device", "fedsight", "classes")] + [
        (
            name,
            "trains" if name in trainers else "evaluates",
            site.device,
            site.version,
            "withheld" if site.classes is None else f"{len(site.classes)}: {listed(site.classes)}",
        )
        for name, site in profiles.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
