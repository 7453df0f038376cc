"""Type aliases for the arrays that the runtime passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Image = NDArray[Any]  # OpenCV's layout: rows, columns, then BGR unless gray
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
