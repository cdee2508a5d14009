"""Models how ptxas merges adjacent shared loads or stores into one vector access.

ptxas merges only accesses whose alignment it can prove. docs/audit.md lists the rules, which were
derived from its output.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from layouts.kernels.ptx.effects import EffectsByInstruction, LaneAccess, OpaqueAccess
from layouts.kernels.ptx.instructions import (
    PREDICATE_TYPE,
    Instruction,
    Register,
    ScalarOperand,
    find_definitions,
    get_register_names,
)

MAX_VECTOR_BYTES = 16
_U32_MASK = 0xFFFFFFFF
_REORDERING_BARRIER_OPCODES = (
    "bar",
    "barrier",
    "membar",
    "fence",
    "mbarrier",
    "cp",
    "wgmma",
    "call",
)
_MEMORY_ORDER_MODIFIERS = frozenset(["volatile", "relaxed", "acquire", "release"])


class VectorizedAccess(NamedTuple):
    """The access that replaces the first one of a merged group.

    It covers `width` bytes, starting at the original address plus `address_offset`.
    """

    width: int
    address_offset: int


# The other accesses of a merged group map to None, because ptxas removes them.
VectorizationPlan = dict[Instruction, VectorizedAccess | None]


class KnownBits(NamedTuple):
    """A 32-bit value whose lowest `known_count` bits are known to equal those of `value`."""

    known_count: int
    value: int

    @property
    def trailing_zero_count(self) -> int:
        """The number of low bits that are known to be zero."""
        return min(self.known_count, _count_trailing_zeros(self.value))


_NO_KNOWN_BITS = KnownBits(0, 0)


def _count_trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1 if number & _U32_MASK else 32


def _intersect_known_bits(a: KnownBits, b: KnownBits) -> KnownBits:
    """Return the low bits that are known for a value that may be either `a` or `b`."""
    return KnownBits(
        min(a.known_count, b.known_count, _count_trailing_zeros(a.value - b.value)), a.value
    )


def _multiply_known_bits(a: KnownBits, b: KnownBits) -> KnownBits:
    return KnownBits(
        min(a.known_count + b.trailing_zero_count, b.known_count + a.trailing_zero_count, 32),
        a.value * b.value & _U32_MASK,
    )


def _compute_known_bits(instruction: Instruction, operands: Sequence[KnownBits]) -> KnownBits:
    """Return the known low bits of the result of `instruction`, from those of `operands`."""
    opcode, mnemonic = instruction.opcode, instruction.mnemonic
    min_known_count = min((operand.known_count for operand in operands), default=0)
    if (
        {"hi", "sat"} & mnemonic.modifiers
        or not mnemonic.is_integral
        or PREDICATE_TYPE in mnemonic.types
    ):
        return _NO_KNOWN_BITS
    match opcode, operands:
        case "mov" | "cvt" | "cvta", [a]:
            return a
        case "neg", [a]:
            return KnownBits(a.known_count, -a.value)
        case "add" | "sub" | "or" | "xor", [a, b]:
            combine = {
                "add": operator.add,
                "sub": operator.sub,
                "or": operator.or_,
                "xor": operator.xor,
            }
            return KnownBits(min_known_count, combine[opcode](a.value, b.value))
        case "and", [a, b]:
            zero_count = max(a.trailing_zero_count, b.trailing_zero_count)
            return (
                KnownBits(zero_count, 0)
                if zero_count > min_known_count
                else KnownBits(min_known_count, a.value & b.value)
            )
        case "mul", [a, b]:
            return _multiply_known_bits(a, b)
        case "mad", [a, b, c]:
            product = _multiply_known_bits(a, b)
            return KnownBits(min(product.known_count, c.known_count), product.value + c.value)
        case "shl", [a, b]:
            return (
                _multiply_known_bits(a, KnownBits(32, 1 << (b.value & 31)))
                if b.known_count == 32
                else KnownBits(a.trailing_zero_count, 0)
            )
        case "selp", [a, b, _]:
            return _intersect_known_bits(a, b)
    return _NO_KNOWN_BITS


class AffineExpression(NamedTuple):
    """A constant plus integer multiples of opaque terms, modulo 2**32."""

    terms: frozenset[tuple[object, int]]
    constant: int

    def add_scaled(self, other: AffineExpression, scale: int = 1) -> AffineExpression:
        """Return `self + scale * other`."""
        terms = dict(self.terms)
        for term, coefficient in other.terms:
            terms[term] = terms.get(term, 0) + coefficient * scale & _U32_MASK
        nonzero_terms = frozenset(item for item in terms.items() if item[1])
        return AffineExpression(nonzero_terms, self.constant + other.constant * scale & _U32_MASK)


_ZERO_EXPRESSION = AffineExpression(frozenset(), 0)


def _find_16_bit_uses(body: Sequence[Instruction]) -> set[str]:
    """Return the registers that `body` uses as 16-bit values.

    An integer `cvt` does not count, because ptxas never merges a 16-bit load that is only extended.
    """
    registers: set[str] = set()
    for instruction in body:
        is_integer_conversion = instruction.opcode == "cvt" and instruction.mnemonic.is_integral
        is_pack = instruction.opcode == "mov" and len(instruction.sources) > 1
        if is_pack or (
            not is_integer_conversion
            and any((bits, count) == (16, 1) for _, bits, count in instruction.mnemonic.types)
        ):
            registers.update(get_register_names(instruction.sources))
    return registers


class _MergeCandidate(NamedTuple):
    """A shared access that ptxas may merge with its neighbors."""

    instruction: Instruction
    access: LaneAccess
    offset: int  # from the base that its group shares
    address_bits: KnownBits  # of the complete address


# Keyed by the non-constant terms of the address and the element size in bytes.
_CandidateGroups = dict[tuple[object, int], list[_MergeCandidate]]


class _AddressAnalysis:
    """Known-bits and affine analysis of addresses, which groups the mergeable accesses."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        symbols: Mapping[str, int],
        registers_16_bit: set[str],
    ) -> None:
        self.symbols, self.registers_16_bit = symbols, registers_16_bit
        self.definitions = find_definitions(instructions)
        self.known_bits: dict[str, KnownBits] = {}
        self.invariant_expressions: dict[str, AffineExpression] = {}  # single-definition registers
        has_changed = True
        while has_changed:  # the known bits only decrease, so this terminates
            has_changed = False
            for instruction in instructions:
                has_changed |= self._update_known_bits(instruction)

    def _get_constant(self, operand: ScalarOperand) -> int | None:
        """Return the value of an immediate or the address of a symbol, otherwise None."""
        if isinstance(operand, Register):
            return self.symbols.get(operand.name)
        return operand if isinstance(operand, int) else None

    def _get_known_bits(self, operand: ScalarOperand) -> KnownBits | None:
        """Return the known bits of `operand`, or None if no definition is analyzed yet."""
        if (constant := self._get_constant(operand)) is not None:
            return KnownBits(32, constant)
        if isinstance(operand, Register) and operand.name in self.definitions:
            return self.known_bits.get(operand.name)
        return _NO_KNOWN_BITS

    def _update_known_bits(self, instruction: Instruction) -> bool:
        """Update the known bits of the results of `instruction`. Return whether they changed."""
        operand_bits, names = [*map(self._get_known_bits, instruction.sources)], instruction.results
        if None in operand_bits or not names:
            return False
        new_bits = (
            _compute_known_bits(instruction, [*filter(None, operand_bits)])
            if len(names) == 1
            else _NO_KNOWN_BITS
        )
        old_bits = self.known_bits.get(names[0])
        new_bits = _intersect_known_bits(old_bits, new_bits) if old_bits else new_bits
        if len(self.definitions[names[0]]) > 1:  # if redefined, ptxas tracks only the alignment
            new_bits = KnownBits(new_bits.trailing_zero_count, 0)
        self.known_bits |= dict.fromkeys(names, new_bits)
        return old_bits is None or new_bits.known_count != old_bits.known_count

    def _get_expression(
        self, operand: ScalarOperand, block_expressions: Mapping[str, AffineExpression]
    ) -> AffineExpression:
        """Return the affine expression of `operand`, preferring `block_expressions`."""
        if (constant := self._get_constant(operand)) is not None:
            return AffineExpression(frozenset(), constant & _U32_MASK)
        name = operand.name if isinstance(operand, Register) else ""
        return (
            block_expressions.get(name)
            or self.invariant_expressions.get(name)
            or AffineExpression(frozenset([(operand, 1)]), 0)
        )

    def _update_expressions(
        self, instruction: Instruction, block_expressions: dict[str, AffineExpression]
    ) -> None:
        """Record the affine expression of each result of `instruction` in `block_expressions`.

        An unsupported operation, or an expression of more than 8 terms, becomes a new opaque term.
        """
        names, sources = instruction.results, instruction.sources
        if not names or names[0] not in self.known_bits:
            return
        operands = [self._get_expression(source, block_expressions) for source in sources]
        expression = None
        is_supported = len(names) == 1 and not (
            instruction.guard or "hi" in instruction.mnemonic.modifiers
        )
        match instruction.opcode if is_supported else "", operands, sources[1:2]:
            case "mov" | "cvt" | "cvta", [a], _:
                expression = a
            case "add" | "sub" as opcode, [a, b], _:
                expression = a.add_scaled(b, 1 if opcode == "add" else -1)
            case "or", [a, b], [int(immediate)] if self._are_bits_zero(sources[0], immediate):
                expression = a.add_scaled(b)
            case "shl", [a, _], [int(shift)]:
                expression = _ZERO_EXPRESSION.add_scaled(a, 1 << (shift & 31))
            case "mul" | "mad", [a, _, *addends], [int(factor)]:
                expression = (addends[0] if addends else _ZERO_EXPRESSION).add_scaled(a, factor)
        source_names = get_register_names(sources)
        for name in names:
            block_expressions[name] = (
                expression
                if expression and len(expression.terms) <= 8
                else AffineExpression(frozenset([((name, instruction), 1)]), 0)
            )
            is_single_definition = all(
                len(self.definitions.get(register, ())) < 2 for register in (name, *source_names)
            )
            if is_single_definition and all(
                register in self.invariant_expressions or register not in self.definitions
                for register in source_names
            ):
                self.invariant_expressions[name] = block_expressions[name]

    def _are_bits_zero(self, operand: ScalarOperand, mask: int) -> bool:
        """Return whether every bit of `mask` is known to be zero in `operand`."""
        bits = self._get_known_bits(operand) or _NO_KNOWN_BITS
        return 0 <= mask < 1 << bits.known_count and not bits.value & mask

    def _is_mergeable(self, instruction: Instruction, access: LaneAccess) -> bool:
        """Return whether `access` is an unguarded weak shared `ld` or `st` of mergeable width."""
        if access.op not in ("ld", "st") or access.space != "shared" or instruction.guard:
            return False
        bits = instruction.mnemonic.types[-1].bits
        is_wide_enough = bits > 16 or (
            bits == 16 and self.registers_16_bit >= {*instruction.results}
        )
        return is_wide_enough and not _MEMORY_ORDER_MODIFIERS & instruction.mnemonic.modifiers

    def iter_candidate_groups(
        self, body: Sequence[Instruction], effects: EffectsByInstruction
    ) -> Iterator[_CandidateGroups]:
        """Yield the candidates of each segment of `body` in which accesses may be reordered.

        `body` is one basic block. A segment ends at a barrier or fence, at a different kind of
        shared access, and at a store that may alias a previous one.
        """
        block_expressions: dict[str, AffineExpression] = {}
        groups: _CandidateGroups = {}
        direction = ""
        for instruction in body:
            shared_access = next(
                (
                    effect
                    for effect in effects.get(instruction, ())
                    if isinstance(effect, LaneAccess | OpaqueAccess)
                    and effect.space in ("shared", "generic")
                ),
                None,
            )
            op = shared_access.op if shared_access else ""
            if instruction.opcode in _REORDERING_BARRIER_OPCODES or (op and op[:2] != direction):
                yield groups
                groups, direction = {}, op[:2]
            if isinstance(shared_access, LaneAccess) and self._is_mergeable(
                instruction, shared_access
            ):
                base, offset = shared_access.address.base or 0, shared_access.address.offset
                address = self._get_expression(base, block_expressions).add_scaled(
                    AffineExpression(frozenset(), offset)
                )
                if op == "st" and any(terms != address.terms for terms, _ in groups):
                    yield groups  # stores with different bases may alias
                    groups = {}
                base_bits = self._get_known_bits(base) or _NO_KNOWN_BITS
                candidate = _MergeCandidate(
                    instruction,
                    shared_access,
                    address.constant,
                    KnownBits(base_bits.known_count, base_bits.value + offset),
                )
                groups.setdefault(
                    (address.terms, instruction.mnemonic.types[-1].bits // 8), []
                ).append(candidate)
            self._update_expressions(instruction, block_expressions)
        yield groups


def _group_by_aligned_window(
    candidates: Sequence[_MergeCandidate], width: int
) -> list[list[_MergeCandidate]]:
    """Return the groups of two or more `candidates` in one provably aligned `width`-byte window."""
    windows: dict[int, list[_MergeCandidate]] = {}
    for candidate in candidates:
        if 1 << candidate.address_bits.known_count >= width >= candidate.access.width:
            windows.setdefault(
                candidate.offset - candidate.address_bits.value % width & _U32_MASK, []
            ).append(candidate)
    return [window for window in windows.values() if len(window) > 1]


def _merge_candidates(candidates: list[_MergeCandidate], element_size: int) -> VectorizationPlan:
    """Merge `candidates` into aligned vector accesses, trying the largest width first."""
    plan: VectorizationPlan = {}
    max_width = min(4 * element_size, MAX_VECTOR_BYTES)
    # Loads of three of the four elements of a vector are merged into a load of all four.
    can_load_extra_element = candidates[0].access.op == "ld" and element_size <= 4
    for width in (size for size in (16, 8, 4) if size <= max_width):
        for group in _group_by_aligned_window(
            [candidate for candidate in candidates if candidate.instruction not in plan], width
        ):
            covered_bytes = {
                candidate.offset + byte
                for candidate in group
                for byte in range(candidate.access.width)
            }
            if len(covered_bytes) >= (
                width * 3 // 4 if can_load_extra_element and width == max_width else width
            ):
                plan |= dict.fromkeys(candidate.instruction for candidate in group)
                plan[group[0].instruction] = VectorizedAccess(
                    width, -(group[0].address_bits.value % width)
                )
    return plan


def predict_vectorization(
    blocks: Sequence[Sequence[Instruction]],
    effects: EffectsByInstruction,
    symbols: Mapping[str, int],
    kernel_body: Sequence[Instruction],
) -> VectorizationPlan:
    """Return the shared accesses in `blocks` that ptxas widens or removes.

    `blocks` need only contain the accesses, the fences and the address computations; `kernel_body`
    has every instruction. `symbols` maps shared variables to their addresses, which ptxas knows
    because it assigns them.
    """
    analysis = _AddressAnalysis(
        [instruction for block in blocks for instruction in block],
        symbols,
        _find_16_bit_uses(kernel_body),
    )
    plan: VectorizationPlan = {}
    for block in blocks:
        for groups in analysis.iter_candidate_groups(block, effects):
            for (_, element_size), candidates in groups.items():
                plan |= _merge_candidates(candidates, element_size)
    return plan
