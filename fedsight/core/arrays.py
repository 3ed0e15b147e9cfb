"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating]
Matrix = NDArray[np.floating]
Integers = NDArray[np.integer]
Mask = NDArray[np.bool]
Features = NDArray[np.float32]

# Arrays by name, such as a model's weights, a classifier's head or the content of a message.
Arrays = dict[str, NDArray[Any]]
