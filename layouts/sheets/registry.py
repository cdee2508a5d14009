"""The registry of all operations, filled by importing the modules that define them.

It is not imported until a sheet calls an operation.
"""

from __future__ import annotations

import importlib

from layouts.core.operation import OPERATIONS, Operation

_OPERATION_MODULES = (
    "sheets.constructors",
    "algebra.constructors",
    "algebra.like_constructors",
    "algebra.recast",
    "algebra.byte_swizzles",
    "algebra.composition",
    "algebra.inverses",
    "algebra.divides",
    "algebra.products",
    "algebra.modes",
    "algebra.slices",
    "algebra.sizes",
    "sheets.checks",
    "atoms.thread_values",
    "atoms.constructors",
    "atoms.tiled_mma",
    "atoms.tiled_copy",
    "atoms.partitions",
    "atoms.fragments",
    "atoms.predicates",
    "atoms.ownership",
    "atoms.tma_atoms",
    "atoms.selectors",
    "atoms.staged_layouts",
    "hardware.access_operations",
    "hardware.legality_operations",
    "hardware.conversions",
    "sheets.triton_forms",
    "tiling.tile_operations",
)
# In the order in which the help and the reference list them.
OPERATION_GROUPS = (
    "Make",
    "Compose and invert",
    "Divide",
    "Product",
    "Regroup",
    "Slice",
    "Sizes and coordinates",
    "Formulas",
    "Threads",
    "Partitions",
    "Descriptors",
    "Memory",
    "Conversions",
    "Triton",
    "Tile views",
    "Launch order",
)
# NumPy imports these lazily, which would happen outside `IMPORT_LOCK`.
for _module in ("numpy.ma", "numpy.random"):
    importlib.import_module(_module)
for _module in _OPERATION_MODULES:
    importlib.import_module(f"layouts.{_module}")


def _get_sort_key(operation: Operation) -> tuple[int, int]:
    """Return a sort key for `operation` that does not depend on the order of imports."""
    return OPERATION_GROUPS.index(operation.group), _OPERATION_MODULES.index(
        operation.function.__module__.removeprefix("layouts.")
    )


OPERATION_REGISTRY = {
    operation.name: operation for operation in sorted(OPERATIONS.values(), key=_get_sort_key)
}
