"""The type of array that most of Umbel's arithmetic uses."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
