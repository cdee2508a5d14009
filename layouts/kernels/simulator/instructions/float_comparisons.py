"""Floating-point comparisons that control memory accesses, as in `if (beta != 0)`.

Floating-point arithmetic is never evaluated, so a known operand is a parameter or a constant.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from layouts.kernels.ptx.instructions import Mnemonic, ScalarType
from layouts.kernels.simulator.lane_values import DATA_DEPENDENT, LaneValues, is_known

COMPARISON_OPERATORS = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_F16, _F32, _F64 = (ScalarType("f", bits) for bits in (16, 32, 64))


def build_float_evaluator(
    mnemonic: Mnemonic,
) -> Callable[[Sequence[LaneValues]], Sequence[LaneValues]] | None:
    """Return the evaluator of a floating-point `setp` or of `cvt.f32.f16`, else None.

    If an operand is NaN, only the unordered comparisons, whose names end in `u`, are true.
    """
    opcode, types, modifier = mnemonic.opcode, mnemonic.types, ".".join(mnemonic.modifiers)
    is_comparison = opcode == "setp" and types in ((_F16,), (_F32,), (_F64,))
    compare = COMPARISON_OPERATORS.get(modifier.removesuffix("u")) if is_comparison else None
    if compare is None and (opcode, modifier, types) != ("cvt", "", (_F32, _F16)):
        return None

    def evaluate_float(sources: Sequence[LaneValues]) -> Sequence[LaneValues]:
        if not all(is_known(unknown_flags) for _, unknown_flags in sources):
            return [(np.zeros(1, np.int64), DATA_DEPENDENT)] * 2
        size = types[-1].total_bytes
        a, *other_operands = (bits.astype(f"u{size}").view(f"f{size}") for bits, _ in sources)
        if compare is None:
            return [(a.astype(np.float32).view(np.uint32).astype(np.int64), 0)]
        nan_mask = np.isnan(a) | np.isnan(other_operands[0])
        predicate = np.where(
            nan_mask, modifier.endswith("u"), compare(a, other_operands[0])
        ).astype(np.int64)
        return [(predicate, 0), (~predicate, 0)]

    return evaluate_float
