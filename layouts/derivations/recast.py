"""The derivation of `recast_layout`."""

from __future__ import annotations

import math

from layouts.core.tensor import Tensor
from layouts.derivations.builder import DerivationBuilder
from layouts.derivations.expressions import format_call


def derive_recast_layout(
    builder: DerivationBuilder, new_type_bits: int, old_type_bits: int, src_layout: Tensor
) -> None:
    """Record the steps of `recast_layout`."""
    if min(new_type_bits, old_type_bits) < 1:
        return  # recast_layout reports the width
    unit, layout = math.gcd(new_type_bits, old_type_bits), src_layout.mapping
    merge_count, split_count = new_type_bits // unit, old_type_bits // unit
    if merge_count > 1:
        explanation = (
            f"Each {merge_count} adjacent elements become one. The extent of the mode of stride 1 "
            f"and the other strides are divided by {merge_count}."
        )
        symbol = "A'" if split_count > 1 else "R"
        layout = builder.add_step(symbol, format_call("upcast", layout, merge_count), explanation)
    if split_count > 1:
        explanation = (
            f"Each element becomes {split_count}. The extent of the mode of stride 1 and the "
            f"other strides are multiplied by {split_count}."
        )
        builder.add_step("R", format_call("downcast", layout, split_count), explanation)
