"""The noised summaries that a site has sent, which are its account of the privacy spent."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedsight.artifacts.outputs import write_whole
from fedsight.artifacts.summaries import SUFFIX, SiteSummary, read_summary
from fedsight.errors import RefusalError
from fedsight.quotient.contribution import Contribution

FOLDER = "private-summaries"
_ROUNDING = 1e-9


@dataclass(frozen=True)
class LedgerEntry:
    """The place of one run's summary. Its file is named EPSILON_QUESTION."""

    path: Path
    epsilon: float

    @classmethod
    def of(cls, home: Path, epsilon: float, *question: object) -> Self:
        """Return the entry for all that decides a summary but its noise."""
        digest = hashlib.sha256(repr(question).encode()).hexdigest()[:32]
        return cls(home / FOLDER / f"{epsilon!r}_{digest}{SUFFIX}", epsilon)

    def require_within(self, budget: float) -> None:
        """Refuse a new summary that would overspend. One that was sent before costs nothing."""
        earlier = self.path.parent.glob(f"[0-9]*_*{SUFFIX}")
        spent = sum(float(path.name.partition("_")[0]) for path in earlier)
        if not self.path.exists() and spent + self.epsilon > budget + _ROUNDING:
            mend = (
                f"Set --epsilon to {budget - spent:g} or less, or ask"
                if spent < budget - _ROUNDING
                else "Ask"
            )
            raise RefusalError(
                f"it has spent ε = {spent:g} of its budget of {budget:g}, and this run needs "
                f"{self.epsilon:g}. {mend} the site to raise its epsilon-budget."
            )

    def once(self, summarise: Callable[[], Contribution]) -> Contribution:
        """Return the summary that was sent before, since new noise on the same sums would leak."""
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            write_whole(self.path, SiteSummary("", "", summarise()).to_bytes())
        return read_summary(self.path).contribution
