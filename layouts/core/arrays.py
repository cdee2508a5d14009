"""Type aliases that state what a NumPy array contains. `IntArray`, for tables, is in `table`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type LaneMask = NDArray[np.bool_]  # one flag per lane of a thread group: true if it is selected
type BoolArray = NDArray[np.bool_]  # flags for anything other than lanes
type AddressArray = NDArray[Any]  # byte addresses or offsets, of any integer dtype
type NodeIds = NDArray[Any]  # ids of provenance tape nodes, of any integer dtype
type IndexArray = NDArray[Any]  # indices into another array, such as lane or thread indices
