"""Parses the types and functions of MLIR's LLVM dialect from their generic text form."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_TYPE_TOKEN = re.compile(r'"[^"]*"|\w+|[<>(),]')
_OPERATION_LINE = re.compile(
    r'\s*(?:(%\w+) = )?"llvm\.([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?'
    r"(.*) : \((.*?)\) -> (.*?) loc\((.*)"
)
_FLOAT_BITS = {"f16": 16, "bf16": 16, "f32": 32, "f64": 64}


class LlvmType(NamedTuple):
    """The memory layout of an LLVM type.

    `members` has the offset and type of each aggregate member.
    """

    size: int
    alignment: int
    bits: int = 0  # the width of a scalar
    is_float: bool = False
    members: tuple[tuple[int, LlvmType], ...] | None = None


def _build_aggregate_type(members: list[LlvmType], is_packed: bool = False) -> LlvmType:
    """Return the type that holds `members` in order, each aligned unless `is_packed`."""
    offset_members, size = [], 0
    alignment = 1 if is_packed else max((member.alignment for member in members), default=1)
    for member in members:
        size += 0 if is_packed else -size % member.alignment
        offset_members.append((size, member))
        size += member.size
    return LlvmType(size + -size % alignment, alignment, members=tuple(offset_members))


def _parse_type_tokens(tokens: list[str]) -> LlvmType:
    """Parse one type by popping from `tokens`, which are in reverse order."""
    name = tokens.pop()
    if name == "llvm":
        return _parse_type_tokens(tokens)
    if name == "struct":
        header_tokens = []
        while (token := tokens.pop()) != "(":
            header_tokens.append(token)
        members = []
        while tokens[-1] != ")":
            members.append(_parse_type_tokens(tokens))
            if tokens[-1] == ",":
                tokens.pop()
        del tokens[-2:]
        return _build_aggregate_type(members, "packed" in header_tokens)
    if name == "array":
        _, count, _ = (tokens.pop() for _ in range(3))
        element = _parse_type_tokens(tokens)
        tokens.pop()
        return _build_aggregate_type([element] * int(count))
    if name == "vector":
        _, (count, _, element_name), _ = tokens.pop(), tokens.pop().partition("x"), tokens.pop()
        vector_type = _build_aggregate_type([_parse_type_tokens([element_name])] * int(count))
        alignment = 1 << (vector_type.size - 1).bit_length()
        return vector_type._replace(size=alignment, alignment=alignment)
    if name == "ptr" and tokens[-1:] == ["<"]:
        del tokens[-3:]
    bits = 64 if name == "ptr" else _FLOAT_BITS.get(name) or int(name.removeprefix("i"))
    size = 1 << (-(-bits // 8) - 1).bit_length()
    return LlvmType(size, size, bits, name in _FLOAT_BITS)


@functools.cache
def parse_type(text: str) -> LlvmType:
    """Return the type that `text` starts with. Raise LookupError if it is unsupported."""
    try:
        return _parse_type_tokens(_TYPE_TOKEN.findall(text)[::-1])
    except (IndexError, ValueError):
        raise LookupError(f"unsupported type {text[:40]} in the host code") from None


@dataclass(frozen=True, eq=False)
class HostOperation:
    """An operation of the LLVM dialect.

    `name` has no `llvm.` prefix, and operands are SSA names.
    """

    result: str | None
    name: str
    operands: list[str]
    successors: list[str]
    attributes: str
    operand_types: str  # the text of all of them; `parse_type` returns the first
    result_type: str
    location: str

    def get_attribute_text(self, name: str) -> str:
        """Return the attribute text from the value of `name` onwards, or "" if it is absent."""
        return self.attributes.partition(f"{name} = ")[2]

    def get_array_attribute(self, name: str) -> list[int]:
        """Return the integers of the array attribute `name`."""
        elements_text = self.get_attribute_text(name).partition(">")[0].partition(":")[2]
        return [int(element) for element in elements_text.split(",") if element.strip()]

    def get_symbol_attribute(self, name: str) -> str:
        """Return the symbol that the attribute `name` refers to, or "" if it refers to none."""
        return (
            match[1] if (match := re.match(r'@"?([\w$.]+)', self.get_attribute_text(name))) else ""
        )

    @property
    def stack_id(self) -> int:
        """The id of the call stack that created the operation, stored as its location's column, or
        0.
        """
        return int(match[1]) if (match := re.search(r'":\d+:(\d+)', self.location)) else 0


@dataclass
class HostBlock:
    """A basic block of a lowered host function."""

    parameters: list[tuple[str, str]]  # each SSA name, and text that starts with its type
    operations: list[HostOperation] = field(default_factory=list)


def parse_function(text: str) -> dict[str, HostBlock]:
    """Return the basic blocks of the function `text` by label, with the entry block first.

    Raise LookupError for a line that is not a supported operation.
    """
    blocks = {"^bb0": HostBlock([])}
    block = blocks["^bb0"]
    for line in text.splitlines()[1:-1]:
        if label := re.match(r"\s*(\^\w+)", line):
            parameter_matches = re.finditer(r"(%\w+): ", line)
            block = blocks[label[1]] = HostBlock(
                [(parameter[1], line[parameter.end() :]) for parameter in parameter_matches]
            )
        elif match := _OPERATION_LINE.match(line):
            result, name, operands, successors, *other_fields = match.groups()
            name_lists = (
                re.findall(r"[%^]\w+", names_text or "") for names_text in (operands, successors)
            )
            block.operations.append(HostOperation(result, name, *name_lists, *other_fields))  # type: ignore[arg-type]
        elif line.strip():
            raise LookupError(f"unsupported operation {line.split()[0][:40]} in the host code")
    return blocks
