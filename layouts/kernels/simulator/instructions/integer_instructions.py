"""Evaluators for PTX's integer instructions. Any other result is unknown."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray, LaneMask
from layouts.core.table import IntArray
from layouts.kernels.ptx.instructions import PREDICATE_TYPE, Instruction, Mnemonic, ScalarType
from layouts.kernels.simulator.instructions.float_comparisons import (
    COMPARISON_OPERATORS,
    build_float_evaluator,
)
from layouts.kernels.simulator.lane_values import (
    U32_MASK,
    UNDEFINED_RESULT,
    LaneValues,
    is_known,
    normalize_flags,
    select_values,
)
from layouts.kernels.simulator.memory_map import (
    CTA_RANK_SHIFT,
    GENERIC_WINDOWS,
    SHARED_OFFSET_MASK,
    WINDOW_MASK,
)

# Maps the values of an instruction's sources to the values of its results.
type InstructionEvaluator = Callable[[Sequence[LaneValues]], Sequence[LaneValues]]
type BitsFunction = Callable[..., Any]
_LOGIC_OPERATORS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_UNSIGNED_COMPARISON_OPERATORS = {
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
}


def make_extender(scalar_type: ScalarType) -> Callable[[IntArray], IntArray]:
    """Return a function that sign- or zero-extends register bits of `scalar_type` to 64 bits."""
    unused_bits = 64 - scalar_type.bits
    if scalar_type.kind == "s":
        return lambda bits: bits << unused_bits >> unused_bits
    return (
        (lambda bits: bits & (1 << scalar_type.bits) - 1)
        if unused_bits
        else lambda bits: bits.view(np.uint64)
    )


def _map_lanes(function: Callable[..., int], *operands: IntArray) -> IntArray:
    """Apply `function` to `operands` lane by lane, with Python integers.

    This is slow, so it is used only for rare instructions.
    """
    operand_lists = (operand.tolist() for operand in np.broadcast_arrays(*operands))
    return np.array(
        [result % (1 << 64) for result in map(function, *operand_lists)], np.uint64
    ).view(np.int64)


def _build_division(mnemonic: Mnemonic) -> InstructionEvaluator:
    """Return the evaluator of `div` or `rem`. A zero divisor yields an undefined result."""
    extend = make_extender(mnemonic.types[-1])

    def evaluate_division(sources: Sequence[LaneValues]) -> Sequence[LaneValues]:
        (a, a_flags), (b, b_flags) = sources
        a, b = extend(a), extend(b)
        unknown_flags = a_flags | b_flags
        if not b.all():
            unknown_flags = normalize_flags(
                unknown_flags | np.where((b == 0) & (b_flags == 0), UNDEFINED_RESULT, 0)
            )
            b = np.where(b == 0, b.dtype.type(1), b)
        with np.errstate(over="ignore"):
            remainder = np.fmod(a, b)
            bits = remainder if mnemonic.opcode == "rem" else (a - remainder) // b
        return [(bits.astype(np.int64, copy=False), unknown_flags)]

    return evaluate_division


def _build_mul(mnemonic: Mnemonic) -> BitsFunction:
    """Return the function for the `.lo`, `.hi` or `.wide` form of `mul`."""
    extend, bits = make_extender(mnemonic.types[-1]), mnemonic.types[-1].bits
    if "wide" in mnemonic.modifiers:
        return lambda a, b: (extend(a) * extend(b)).view(np.int64)
    if "hi" not in mnemonic.modifiers:
        return operator.mul
    if bits == 64:
        return lambda a, b: _map_lanes(lambda x, y: x * y >> 64, extend(a), extend(b))
    return lambda a, b: extend(a) * extend(b) >> bits


def _build_mad(mnemonic: Mnemonic) -> BitsFunction:
    multiply = _build_mul(mnemonic)
    return lambda a, b, c: multiply(a, b) + c


def _evaluate_shl(a: IntArray, amount: IntArray) -> Any:
    return np.where(amount & U32_MASK < 64, a << (amount & 63), 0)


def _build_shr(mnemonic: Mnemonic) -> BitsFunction:
    extend, is_signed = make_extender(mnemonic.types[-1]), mnemonic.types[-1].kind == "s"

    def shift_right(a: IntArray, amount: IntArray) -> Any:
        value, amount = extend(a), amount & U32_MASK
        shifted = (value >> np.minimum(amount, 63).astype(value.dtype)).view(np.int64)
        return shifted if is_signed else np.where(amount < 64, shifted, 0)

    return shift_right


def _build_bfe(mnemonic: Mnemonic) -> BitsFunction:
    """Return the function for `bfe`, with a vectorized fast path for `.u32`."""
    extend = make_extender(scalar_type := mnemonic.types[-1])

    def extract_field(value: int, start: int, length: int) -> int:
        field = value >> start & (1 << length) - 1
        is_negative = scalar_type.kind == "s" and length and field >> length - 1
        return field - (1 << length) if is_negative else field

    if scalar_type == ScalarType("u", 32):
        return lambda a, b, c: (
            extend(a) >> np.minimum(b & 255, 32) & (1 << np.minimum(c & 255, 32)) - 1
        )
    return lambda a, b, c: _map_lanes(extract_field, extend(a), b & 255, c & 255)


def _evaluate_bfi(field: int, base: int, start: int, length: int) -> int:
    """Return `base` with `length` bits from bit `start` replaced by the low bits of `field`."""
    mask = (1 << (length & 255)) - 1 << (start & 255)
    return base & ~mask | field << (start & 255) & mask


def _evaluate_prmt(a: IntArray, b: IntArray, selectors: IntArray) -> Any:
    """Return the four bytes of `a` and `b` that `selectors` picks, as in the default `prmt`."""
    source_bytes = (a & U32_MASK) | b << 32
    result: Any = 0
    for byte_index in range(4):
        selector = selectors >> 4 * byte_index
        byte = source_bytes >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * byte_index
    return result


def _evaluate_lop3(a: IntArray, b: IntArray, c: IntArray, lookup_table: IntArray) -> Any:
    """Return the bitwise function of `a`, `b` and `c` whose truth table is `lookup_table`."""
    minterms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if lookup_table[0] >> row & 1
    )
    return functools.reduce(operator.or_, minterms, a & 0)


def _build_shf(mnemonic: Mnemonic) -> BitsFunction:
    """Return the function for the funnel shift `shf`."""

    def shift_pair(low: IntArray, high: IntArray, amount: IntArray) -> Any:
        amount = np.minimum(amount & U32_MASK, 32) if "clamp" in mnemonic.modifiers else amount & 31
        concatenated = (low & U32_MASK) | high << 32
        return concatenated << amount >> 32 if "l" in mnemonic.modifiers else concatenated >> amount

    return shift_pair


def _build_cvt(mnemonic: Mnemonic) -> BitsFunction:
    """Return the function for an integer `cvt`, which clamps if it has `.sat`."""
    target_type, source_type = mnemonic.types
    convert, extend = make_extender(target_type), make_extender(source_type)
    if "sat" not in mnemonic.modifiers:
        return lambda a: convert(extend(a).view(np.int64))
    minimum = -(1 << target_type.bits - 1) if target_type.kind == "s" else 0
    return lambda a: _map_lanes(
        lambda value: min(max(value, minimum), minimum + (1 << target_type.bits) - 1), extend(a)
    )


def _build_cvta(mnemonic: Mnemonic) -> BitsFunction:
    """Return the function for `cvta`, which adds or removes a generic window base."""
    if mnemonic.space not in GENERIC_WINDOWS:
        return lambda a: a
    window = 0 if "to" in mnemonic.modifiers else GENERIC_WINDOWS[mnemonic.space]
    return lambda a: (a & U32_MASK) + window


def _evaluate_mapa(addresses: AddressArray, cta_ranks: IndexArray) -> Any:
    """Map shared `addresses` into the CTAs `cta_ranks`. A generic address keeps its window."""
    return addresses & (WINDOW_MASK | SHARED_OFFSET_MASK) | (cta_ranks & 255) << CTA_RANK_SHIFT


def _wrap_with_extension(function: BitsFunction) -> Callable[[Mnemonic], BitsFunction]:
    """Return a builder that applies `function` to operands extended by the mnemonic's type."""

    def build_function(mnemonic: Mnemonic) -> BitsFunction:
        extend = make_extender(mnemonic.types[-1])
        return lambda *operands: function(*map(extend, operands))

    return build_function


def _wrap_scalar_function(
    function: Callable[[int, int], int],
) -> Callable[[Mnemonic], BitsFunction]:
    """Return a builder that calls `function(value, bit_width)` for each lane."""

    def build_function(mnemonic: Mnemonic) -> BitsFunction:
        scalar_type = mnemonic.types[-1]
        return lambda a: _map_lanes(
            lambda value: function(value, scalar_type.bits), make_extender(scalar_type)(a)
        )

    return build_function


def _build_bfind(mnemonic: Mnemonic) -> BitsFunction:
    """Return the function for `bfind`: the position of the highest non-sign bit, or -1.

    With `.shiftamt`, the result is that bit's distance from the most significant bit.
    """

    def find_highest_bit(value: int, bits: int) -> int:
        position = max(value, ~value).bit_length() - 1
        return (
            bits - 1 - position if position >= 0 and "shiftamt" in mnemonic.modifiers else position
        )

    return _wrap_scalar_function(find_highest_bit)(mnemonic)


def _build_absorbing_test(
    opcode: str, scalar_type: ScalarType
) -> Callable[[IntArray], LaneMask] | None:
    """Return a test for operand values that alone determine the result of `opcode`, or None.

    For example, the product of 0 and an unknown stride is known.
    """
    extend = make_extender(scalar_type)
    if opcode in ("and", "mul", "mad"):
        return lambda bits: extend(bits) == 0
    return (lambda bits: extend(~bits) == 0) if opcode == "or" else None


def _build_elementwise_evaluator(
    function: BitsFunction, is_absorbing: Callable[[IntArray], LaneMask] | None = None
) -> InstructionEvaluator:
    """Return an evaluator that applies `function` and propagates the unknown flags.

    In a lane where one of the first two operands is known and satisfies `is_absorbing`, the flags
    of both are dropped.
    """

    def evaluate_elementwise(sources: Sequence[LaneValues]) -> Sequence[LaneValues]:
        values, source_flags = zip(*sources, strict=True)
        bits = function(*values).astype(np.int64, copy=False)
        unknown_flags = functools.reduce(operator.or_, source_flags)
        if is_absorbing and not is_known(unknown_flags):
            absorbing_masks = [is_absorbing(value) & (flags == 0) for value, flags in sources[:2]]
            factor_flags = normalize_flags(
                np.where(
                    absorbing_masks[0] | absorbing_masks[1], 0, source_flags[0] | source_flags[1]
                )
            )
            unknown_flags = functools.reduce(operator.or_, source_flags[2:], factor_flags)
        return [(bits, unknown_flags)]

    return evaluate_elementwise


def _build_setp(mnemonic: Mnemonic, source_count: int) -> InstructionEvaluator | None:
    """Return the evaluator of an integer `setp`, or None if its modifiers are unsupported.

    The second result is computed from the negated comparison.
    """
    scalar_type, modifiers = mnemonic.types[-1], mnemonic.modifiers
    operators = (
        COMPARISON_OPERATORS
        if scalar_type.kind == "s"
        else COMPARISON_OPERATORS | _UNSIGNED_COMPARISON_OPERATORS
    )
    comparisons, logic_names = modifiers & operators.keys(), modifiers & _LOGIC_OPERATORS.keys()
    if (
        len(comparisons) != 1
        or len(logic_names) != source_count - 2
        or len(modifiers) != source_count - 1
    ):
        return None
    compare = _build_elementwise_evaluator(
        _wrap_with_extension(operators[min(comparisons)])(mnemonic)
    )
    combiners = [
        _build_elementwise_evaluator(
            _LOGIC_OPERATORS[name], _build_absorbing_test(name, PREDICATE_TYPE)
        )
        for name in logic_names
    ]

    def evaluate_setp(sources: Sequence[LaneValues]) -> Sequence[LaneValues]:
        (predicate,) = compare(sources[:2])
        predicates = [predicate, (~predicate[0], predicate[1])]
        return (
            [combiners[0]([result, sources[2]])[0] for result in predicates]
            if combiners
            else predicates
        )

    return evaluate_setp


def _build_mov(bits: int, result_count: int, source_count: int) -> InstructionEvaluator:
    """Return the evaluator of a `mov` of `bits` bits, which may pack or unpack a vector."""
    element_bits = bits // max(result_count, source_count)
    if source_count > 1:
        mask = (1 << element_bits) - 1
        return _build_elementwise_evaluator(
            lambda *elements: sum(
                (element & mask) << element_bits * index for index, element in enumerate(elements)
            )
        )
    if result_count == 1:
        return lambda sources: sources
    return lambda sources: [
        (sources[0][0] >> element_bits * index, sources[0][1]) for index in range(result_count)
    ]


class _OpcodeSpec(NamedTuple):
    """The supported form of an opcode, and the builder of its function.

    An instruction is evaluated only if it has `source_count` sources, `type_count` types, and no
    modifier other than the space-separated `modifiers`.
    """

    source_count: int
    build_function: Callable[[Mnemonic], BitsFunction]
    modifiers: str = ""
    type_count: int = 1


def _make_untyped_spec(
    source_count: int, function: BitsFunction, modifiers: str = ""
) -> _OpcodeSpec:
    """Return the spec of an opcode whose `function` does not depend on the mnemonic."""
    return _OpcodeSpec(source_count, lambda _: function, modifiers)


_CVTA_STATE_SPACES = "global local const param param::entry shared shared::cta shared::cluster"
_OPCODE_SPECS = {
    "add": _make_untyped_spec(2, operator.add, "cc"),
    "sub": _make_untyped_spec(2, operator.sub, "cc"),
    "neg": _make_untyped_spec(1, operator.neg),
    "not": _make_untyped_spec(1, operator.invert),
    **{name: _make_untyped_spec(2, function) for name, function in _LOGIC_OPERATORS.items()},
    "cnot": _OpcodeSpec(1, _wrap_with_extension(lambda a: a == 0)),
    "abs": _OpcodeSpec(1, _wrap_with_extension(np.abs)),
    "min": _OpcodeSpec(2, _wrap_with_extension(np.minimum)),
    "max": _OpcodeSpec(2, _wrap_with_extension(np.maximum)),
    "mul": _OpcodeSpec(2, _build_mul, "lo hi wide"),
    "mad": _OpcodeSpec(3, _build_mad, "lo hi wide cc"),
    "shl": _make_untyped_spec(2, _evaluate_shl),
    "shr": _OpcodeSpec(2, _build_shr),
    "shf": _OpcodeSpec(3, _build_shf, "l r wrap clamp"),
    "bfe": _OpcodeSpec(3, _build_bfe),
    "bfi": _make_untyped_spec(4, functools.partial(_map_lanes, _evaluate_bfi)),
    "prmt": _make_untyped_spec(3, _evaluate_prmt),
    "lop3": _make_untyped_spec(4, _evaluate_lop3),
    "popc": _OpcodeSpec(1, _wrap_scalar_function(lambda value, _: value.bit_count())),
    "clz": _OpcodeSpec(1, _wrap_scalar_function(lambda value, bits: bits - value.bit_length())),
    "brev": _OpcodeSpec(
        1,
        _wrap_scalar_function(lambda value, bits: int(f"{value % (1 << bits):0{bits}b}"[::-1], 2)),
    ),
    "bfind": _OpcodeSpec(1, _build_bfind, "shiftamt"),
    "cvt": _OpcodeSpec(1, _build_cvt, "sat", type_count=2),
    "cvta": _OpcodeSpec(1, _build_cvta, f"to {_CVTA_STATE_SPACES}"),
    "mapa": _make_untyped_spec(2, _evaluate_mapa, "shared::cluster"),
}


@functools.lru_cache(maxsize=4096)
def _build_evaluator(
    mnemonic: Mnemonic, result_count: int, source_count: int
) -> InstructionEvaluator | None:
    """Return the evaluator of `mnemonic` with these operand counts, or None if unsupported."""
    opcode, types, modifiers = mnemonic.opcode, mnemonic.types, mnemonic.modifiers
    if not types or any(not 0 < scalar_type.bits <= 64 for scalar_type in types):
        return None
    # `mov` and `selp` only copy bits, so they are evaluated for any type.
    if opcode == "mov" and min(result_count, source_count) == 1 and not modifiers:
        return _build_mov(types[0].bits, result_count, source_count)
    if (opcode, result_count, source_count) == ("selp", 1, 3) and not modifiers:
        return lambda sources: [select_values(sources[2], sources[0], sources[1])]
    if not mnemonic.is_integral:
        return build_float_evaluator(mnemonic) if source_count == 1 + (opcode == "setp") else None
    if opcode == "setp":
        return _build_setp(mnemonic, source_count)
    if opcode in ("div", "rem") and (result_count, source_count) == (1, 2) and not modifiers:
        return _build_division(mnemonic)
    spec = _OPCODE_SPECS.get(opcode)
    if (
        not spec
        or (result_count, source_count, len(types)) != (1, spec.source_count, spec.type_count)
        or not modifiers <= {*spec.modifiers.split()}
    ):
        return None
    return _build_elementwise_evaluator(
        spec.build_function(mnemonic), _build_absorbing_test(opcode, types[-1])
    )


def find_evaluator(instruction: Instruction) -> InstructionEvaluator | None:
    """Return the function that computes the results of `instruction`, or None."""
    if "query_cancel" in instruction.mnemonic.modifiers:  # a simulated try_cancel always fails
        return lambda _: [(np.zeros(1, np.int64), 0)] * len(instruction.results)
    return _build_evaluator(
        instruction.mnemonic, len(instruction.results), len(instruction.sources)
    )
