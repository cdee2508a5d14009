"""The table of the operations that have a derivation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from layouts.derivations import composition, inverses, partitions, recast, tilings

_GROUPINGS = ("logical", "zipped", "tiled", "flat")


class Definition(NamedTuple):
    """CuTe's definition of an operation, as a one-line `summary` and as a function.

    `derive` takes a `DerivationBuilder` and the operation's arguments. It returns early if a
    precondition fails, and the operation's own error then becomes the last step.
    """

    summary: str
    derive: Callable[..., object]


DEFINITIONS = {
    "coalesce": Definition(
        "flatten A, then combine each pair of adjacent modes that is one contiguous mode",
        composition.derive_coalesce,
    ),
    "composition": Definition(
        "A o (B0, B1, ...) = (A o B0, A o B1, ...), and A o s:d = (A / d) % s",
        composition.derive_composition,
    ),
    "with_shape": Definition("A o make_layout(shape)", composition.derive_with_shape),
    "filter": Definition("coalesce(filter_zeros(A))", composition.derive_filter),
    "complement": Definition(
        "sort the modes of A by stride, fill the gap below each, and repeat up to the cotarget",
        composition.derive_complement,
    ),
    "nullspace": Definition(
        "the modes of make_layout(shape(A)) at which A has stride 0", composition.derive_nullspace
    ),
    "right_inverse": Definition(
        "the index strides of the modes of A that form a contiguous run of offsets from 0",
        inverses.derive_right_inverse,
    ),
    "left_inverse": Definition(
        "split an offset at the sorted strides of A, and scale each part by its index stride",
        inverses.derive_left_inverse,
    ),
    "max_common_layout": Definition(
        "right_inverse(B), restricted to the first mode of A o right_inverse(B) if its stride is 1",
        inverses.derive_max_common_layout,
    ),
    "max_common_vector": Definition(
        "size(max_common_layout(A, B))", inverses.derive_max_common_vector
    ),
    "recast_layout": Definition(
        "downcast(upcast(A, n), d), where n/d is the new width over the old",
        recast.derive_recast_layout,
    ),
    "tile_to_shape": Definition(
        "blocked_product(A, make_ordered_layout(shape / shape(A), order))",
        tilings.derive_tile_to_shape,
    ),
    "local_tile": Definition(
        "zipped_divide(A, tiler), sliced at the tile coordinate", partitions.derive_local_tile
    ),
    "local_partition": Definition(
        "zipped_divide(A, shape(threads)), sliced at the thread's coordinate in each tile",
        partitions.derive_local_partition,
    ),
    **{
        f"{grouping}_divide": Definition(
            "A o (B, B*), where B* = complement(B, size(A))",
            partial(tilings.derive_divide, grouping),
        )
        for grouping in _GROUPINGS
    },
    **{
        f"{grouping}_product": Definition(
            "(A, A* o B), where A* = complement(A, size(A) * cosize(B))",
            partial(tilings.derive_product, grouping),
        )
        for grouping in _GROUPINGS
    },
    **{
        f"{kind}_product": Definition(
            "logical_product(A, B), with each mode of A paired with the same mode of the copies",
            partial(tilings.derive_modewise_product, kind),
        )
        for kind in ("blocked", "raked")
    },
    **{
        f"partition_{operand[0].upper()}": Definition(
            "zipped_divide(tensor, tiler) o (thread-value layout, _), sliced at the thread",
            partial(partitions.derive_copy_partition, operand),
        )
        for operand in ("src", "dst")
    },
    **{
        f"partition_{operand}": Definition(
            "divide the tensor into atoms, index each by (thread, value), and slice at the thread",
            partial(partitions.derive_mma_partition, operand),
        )
        for operand in "ABC"
    },
}
