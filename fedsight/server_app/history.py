"""What is remembered of a run's rounds: their figures, and the models that may be kept.

The model that round r makes is validated by the train replies of round r + 1, and the last model
by the one evaluation that ends the run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fedsight import protocol
from fedsight.artifacts.formats import RoundRecord
from fedsight.config import Settings
from fedsight.server_app.rounds import Round
from fedsight.server_app.selection import Candidate, Validation, better


class History:
    """Takes in each round, and passes its record on once its model has been validated."""

    def __init__(self, settings: Settings, on_record: Callable[[RoundRecord], None]) -> None:
        self.records: list[RoundRecord] = []
        self.best: Candidate | None = None
        self.latest: Round
        self.model_sum: dict[str, NDArray[Any]] = {}
        self.settings = settings
        self._on_record = on_record

    def add(self, finished: Round, incoming: Validation) -> None:
        """Take in a round, and the validation that it brought for the one before."""
        if finished.number > 1:
            self.validate_latest(incoming)
        self.latest = finished
        averaged = self.settings.average_rounds
        if averaged > 1 and finished.number > self.settings.rounds - averaged:
            for name, array in finished.arrays.items():
                total = self.model_sum.get(name, 0) + array.numpy().astype(np.float64)
                self.model_sum[name] = np.asarray(total)

    def validate_latest(self, validation: Validation) -> Candidate:
        """Record the latest round, and return the best model so far."""
        self.keep(
            RoundRecord(
                **dict(self.latest.figures),
                validation_loss=validation.loss,
                validation_accuracy=validation.accuracy,
                validation_balanced_accuracy=validation.balanced_accuracy,
            )
        )
        self.best = better(self.best, Candidate(self.latest.number, self.latest.arrays, validation))
        return self.best

    def keep(self, record: RoundRecord) -> None:
        """Add a record, and pass it on."""
        self.records.append(record)
        self._on_record(record)

    def mean_model(self) -> ArrayRecord | None:
        """Return the mean of the last rounds' models, if the run asks for it."""
        if not self.model_sum:
            return None
        mean = {
            name: total / self.settings.average_rounds for name, total in self.model_sum.items()
        }
        return protocol.restore_dtypes(protocol.to_record(mean), self.latest.arrays)
