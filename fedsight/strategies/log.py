"""Flower's log, for lines that quote what the sites have sent."""

from logging import WARNING

from flwr.common import log as flowers_log

from fedsight.core.terminal import escaped


def log(level: int, template: str, *values: object) -> None:
    """Log a line in which no site's name or error can control the terminal."""
    flowers_log(level, "%s", escaped(template % values if values else template))


class WarnOnce:
    """Logs a warning, unless it has logged one on the same topic: by default, the same text."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, text: str, topic: str | None = None) -> None:
        """Log the text if its topic is new."""
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            log(WARNING, text)
