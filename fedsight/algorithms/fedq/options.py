"""The choices that decide what a site sends. The settings import this, so it needs no SciPy."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsight.core.arrays import Integers, Mask
from fedsight.core.errors import InputError

Readout = Literal["none", "prototype", "moments", "transport"]

DEFAULT_READOUT: Readout = "moments"
DEFAULT_RANK = 32
DEFAULT_DELTA = 1e-5
DEFAULT_MIN_CLASS_IMAGES = 5


@dataclass(frozen=True)
class Disclosure:
    """A site's limits on what it sends: noise if `epsilon` is set, or else no small class."""

    epsilon: float | None = None
    delta: float = DEFAULT_DELTA
    min_class_images: int = DEFAULT_MIN_CLASS_IMAGES

    def allows(self, labels: Integers) -> Mask:
        """Mark the images that a summary without noise may count."""
        return np.asarray(np.bincount(labels)[labels] >= self.min_class_images)

    def check(self, readout: Readout) -> None:
        """Refuse limits that cannot be kept."""
        if self.epsilon is None:
            return
        if not (0 < self.epsilon < math.inf and 0 < self.delta < 1):
            raise InputError("epsilon must be above 0, and delta between 0 and 1.")
        if readout != "prototype":
            raise InputError(
                f'epsilon protects only the "prototype" read-out, and this run uses "{readout}". '
                "Set the read-out to prototype."
            )
        # The noise takes the place of the default, and hides small classes as it does all others.
        if self.min_class_images not in (1, DEFAULT_MIN_CLASS_IMAGES):
            raise InputError(
                "Withholding small classes would break the guarantee of epsilon, since one image "
                "could then add a whole class. Set only one of the two."
            )
