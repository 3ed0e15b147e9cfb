"""Flower's log, for lines that quote what the sites have sent."""

from flwr.common import log as flowers_log

from fedsight.core.terminal import escaped


def log(level: int, template: str, *values: object) -> None:
    """Log a line in which no site's name or error can control the terminal."""
    flowers_log(level, "%s", escaped(template % values if values else template))
