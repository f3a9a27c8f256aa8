"""The kind of array that most of Umbel's arithmetic is on."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
