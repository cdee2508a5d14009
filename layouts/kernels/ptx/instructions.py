"""Typed PTX instructions, mnemonics and operands, which the parser builds once."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, cast, get_args

StateSpace = Literal["shared", "global", "local", "param", "const", "tmem", "generic"]
_TYPE_PATTERN = re.compile(r"(?:(b|u|s|f|bf|tf)(\d{1,4})|(u?e\dm\d))(?:x([24]))?")
# The first operand of these opcodes is neither a destination register nor an address.
_OPCODES_WITHOUT_RESULT = (
    "label",
    "targets",
    "bra",
    "brx",
    "bar",
    "barrier",
    "nanosleep",
    "pmevent",
)


class ScalarType(NamedTuple):
    """A PTX type such as `.u32`, or a packed type such as `.f16x2`."""

    kind: str  # the name without its width: b, u, s, f, bf, tf, pred, or a format such as e4m3
    bits: int  # of all elements together
    element_count: int = 1

    @property
    def is_float(self) -> bool:
        return self.kind not in ("b", "u", "s", "pred")

    @property
    def total_bytes(self) -> int:
        """The size of all elements together. A sub-byte type counts as one byte."""
        return self.bits // 8 or 1

    @property
    def element_bytes(self) -> int:
        """The size of one element. A sub-byte element counts as one byte."""
        return self.bits // self.element_count // 8 or 1


PREDICATE_TYPE = ScalarType("pred", 1)


@dataclass(frozen=True, slots=True)
class Register:
    """A named operand: a register, variable, label or function. `is_negated` marks `!p`."""

    name: str
    is_negated: bool = False


@dataclass(frozen=True, slots=True)
class AddressOperand:
    """An address operand: `[base+offset]`, or `[base, {x, y}]` for a tensor map."""

    base: Register | None
    offset: int
    coordinates: tuple[ScalarOperand, ...] = ()


type ScalarOperand = Register | int | AddressOperand
# A tuple represents a vector `{a, b}`, a destination pair `a|b`, or a call's list `(a, b)`.
type PtxOperand = ScalarOperand | tuple[ScalarOperand, ...]


@dataclass(frozen=True, eq=False)
class Mnemonic:
    """An opcode with its qualifiers, such as `ld.shared.v4.f32`.

    `parse_mnemonic` caches instances, so instructions with the same text share one.
    """

    components: tuple[str, ...]
    opcode: str
    modifiers: frozenset[str]  # the components other than the opcode and the types
    types: tuple[ScalarType, ...]
    space: StateSpace
    vector_length: int

    def __str__(self) -> str:
        return ".".join(self.components)

    @cached_property
    def is_integral(self) -> bool:
        """Whether no type in the mnemonic is a floating-point or packed type."""
        return not any(
            scalar_type.is_float or scalar_type.element_count > 1 for scalar_type in self.types
        )


def parse_scalar_type(qualifier: str) -> ScalarType | None:
    """Return the type that `qualifier` names, or None if it is not a type."""
    if not (type_match := _TYPE_PATTERN.fullmatch(qualifier)):
        return PREDICATE_TYPE if qualifier == "pred" else None
    kind, width, float_format, element_count = type_match.groups()
    # The 6-bit floating-point formats are padded to a byte.
    element_bits = int(width or (4 if float_format == "e2m1" else 8))
    return ScalarType(
        kind or float_format, element_bits * int(element_count or 1), int(element_count or 1)
    )


@functools.lru_cache(maxsize=4096)
def parse_mnemonic(text: str) -> Mnemonic:
    """Split `text`, such as `ld.shared.v4.f32`, into its opcode and qualifiers."""
    opcode, *qualifiers = text.split(".")
    spaces = (cast(StateSpace, qualifier.partition("::")[0]) for qualifier in qualifiers)
    return Mnemonic(
        (opcode, *qualifiers),
        opcode,
        frozenset(qualifier for qualifier in qualifiers if not parse_scalar_type(qualifier)),
        tuple(filter(None, map(parse_scalar_type, qualifiers))),
        next((space for space in spaces if space in get_args(StateSpace)), "generic"),
        next((int(qualifier[1]) for qualifier in qualifiers if qualifier in ("v2", "v4", "v8")), 1),
    )


class DebugFrame(NamedTuple):
    """One source position from a `.loc` directive."""

    file: str
    line: int
    column: int = 0


class DebugLocation(NamedTuple):
    """The source position of an instruction with its inlined-at frames, innermost first.

    `is_ambiguous` means that the actual caller may differ from the one in `frames`.
    `is_discontinuous` means that the location is not nested in the inlined calls of the preceding
    `.loc`.
    """

    frames: tuple[DebugFrame, ...] = ()
    is_ambiguous: bool = False
    is_discontinuous: bool = False


def flatten_operands(operands: Iterable[PtxOperand]) -> list[ScalarOperand]:
    """Return `operands` with every tuple replaced by its elements."""
    return [
        scalar
        for operand in operands
        for scalar in (operand if isinstance(operand, tuple) else (operand,))
    ]


def get_register_names(operands: Iterable[object]) -> list[str]:
    """Return the names of the registers and address bases among `operands`."""
    candidates = (
        operand.base if isinstance(operand, AddressOperand) else operand for operand in operands
    )
    return [candidate.name for candidate in candidates if isinstance(candidate, Register)]


@dataclass(frozen=True, eq=False)
class Instruction:
    """One PTX instruction, compared by identity.

    A label is represented by the pseudo-opcode `label`, with its name as the only operand.
    """

    mnemonic: Mnemonic
    operands: tuple[PtxOperand, ...]
    line: int  # line number in the PTX text
    guard: Register | None = None
    debug_location: DebugLocation = DebugLocation()  # noqa: RUF009 - it is immutable

    def __str__(self) -> str:
        return str(self.mnemonic)

    @property
    def opcode(self) -> str:
        return self.mnemonic.opcode

    @property
    def _has_result(self) -> bool:
        """Whether the first operand is a destination."""
        if not self.operands or isinstance(self.operands[0], AddressOperand | int):
            return False
        modifiers = self.mnemonic.modifiers
        if self.opcode == "call":
            return isinstance(self.operands[0], tuple)
        return "red" in modifiers or (
            self.opcode not in _OPCODES_WITHOUT_RESULT and "dealloc" not in modifiers
        )

    @cached_property
    def results(self) -> list[str]:
        """The names of the destination registers."""
        return get_register_names(flatten_operands(self.operands[:1])) if self._has_result else []

    @cached_property
    def sources(self) -> list[ScalarOperand]:
        """The operands other than the destinations, with vectors flattened."""
        return flatten_operands(self.operands[1:] if self._has_result else self.operands)

    def rename_registers(self, new_names: Mapping[str, str]) -> Instruction:
        """Return a copy with the operands and the guard renamed according to `new_names`."""

        def rename_register(register: Register) -> Register:
            return (
                Register(new_names[register.name], register.is_negated)
                if register.name in new_names
                else register
            )

        def rename_scalar(scalar: ScalarOperand) -> ScalarOperand:
            if isinstance(scalar, AddressOperand):
                base = scalar.base and rename_register(scalar.base)
                return AddressOperand(
                    base, scalar.offset, tuple(map(rename_scalar, scalar.coordinates))
                )
            return scalar if isinstance(scalar, int) else rename_register(scalar)

        operands = (
            tuple(map(rename_scalar, operand))
            if isinstance(operand, tuple)
            else rename_scalar(operand)
            for operand in self.operands
        )
        return replace(
            self, operands=tuple(operands), guard=self.guard and rename_register(self.guard)
        )


def find_definitions(body: Iterable[Instruction]) -> dict[str, list[Instruction]]:
    """Map each register name to the instructions of `body` that write it."""
    definitions: dict[str, list[Instruction]] = {}
    for instruction in body:
        for name in instruction.results:
            definitions.setdefault(name, []).append(instruction)
    return definitions
