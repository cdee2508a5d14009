"""Packs the arguments of a launch in C++ source into the bytes of a kernel's parameters.

The types come from the kernel's mangled symbol, which also distinguishes the instances of a
template.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from layouts.atoms.atom import Atom
from layouts.core.basis import Basis
from layouts.core.dtypes import DType, find_dtype
from layouts.core.layout import Layout
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor
from layouts.frontend.cpp.struct_layout import SizeAndAlignment, compute_member_offsets
from layouts.frontend.source_launches import StructInstance
from layouts.kernels.simulator.launch import ParameterField
from layouts.kernels.toolchain.demangle import demangle_symbol

_INTEGER_SIZES = {"bool": 1, "char": 1, "short": 2, "int": 4, "long": 8, "long long": 8}
_TUPLE_TYPES = ("tuple", "ArithmeticTuple")
_WRAPPER_TYPES = ("ViewEngine", "gmem_ptr", "ArithmeticTupleIterator")
_EMPTY_TYPES = ("C", "Swizzle", "Underscore", "smem_ptr_flag_bits")


class CppType(NamedTuple):
    """A C++ type with its template `arguments`, or a non-type template argument.

    `name` has no namespace or qualifiers. For a non-type argument, it is the literal.
    """

    name: str
    arguments: tuple[CppType, ...] = ()
    is_pointer: bool = False

    @property
    def integer_value(self) -> int | None:
        """The value of an integer or boolean template argument, or None for a type."""
        literal = re.fullmatch(r"(-?\d+)[ul]*|(true|false)", self.name)
        return literal and (int(literal[1]) if literal[1] else int(literal[2] == "true"))

    def iter_names(self) -> Iterator[str]:
        """Yield `name` and, recursively, the names of all template arguments."""
        yield self.name
        yield from (name for argument in self.arguments for name in argument.iter_names())


def _parse_type_list(tokens: list[str]) -> tuple[CppType, ...]:
    """Parse comma-separated types up to the matching `>` or the end of `tokens`.

    `tokens` is in reverse order, and is consumed.
    """
    cpp_types, text, arguments = [], "", tuple[CppType, ...]()
    while True:
        token = tokens.pop() if tokens else ">"
        if token == "<":
            arguments = _parse_type_list(tokens)
        elif token in ",>":
            name = (
                re.sub(r"\b(const|volatile|restrict)\b|[*&]", "", text).rpartition("::")[2].strip()
            )
            cpp_types += [CppType(name, arguments, "*" in text)] if name else []
            text, arguments = "", ()
            if token == ">":
                return tuple(cpp_types)
        else:
            text += token


def parse_signature(symbol: str) -> tuple[Sequence[CppType], Sequence[CppType]] | None:
    """Return the template arguments and the parameter types of the kernel `symbol`.

    Return None if `symbol` is not mangled, as for an `extern "C"` kernel.
    """
    if (text := demangle_symbol(symbol)) is None:
        return None
    # Remove casts and `(anonymous namespace)`, so that only the parameter list has parentheses.
    head, _, parameter_text = re.sub(r"\([\w :]*\)(?=[-\d:])", "", text).rpartition("(")
    head_types, parameter_types = (
        _parse_type_list(re.findall(r"[<>,]|[^<>,]+", part)[::-1])
        for part in (head, parameter_text.removesuffix(")"))
    )
    return head_types[-1].arguments if head_types else (), parameter_types


def _get_components(cpp_type: CppType, value: object) -> Sequence[object] | None:
    """Return the components of `value` that correspond to the template arguments of `cpp_type`.

    Return None if `cpp_type` is not a known CuTe template for such a value.
    """
    match value:
        case tuple() if cpp_type.name in _TUPLE_TYPES:
            return value
        case Layout() if cpp_type.name == "Layout":
            return value.shape, value.stride
        case Layout() | Tensor() if cpp_type.name == "ComposedLayout":
            layout = value if isinstance(value, Layout) else value.layout
            swizzle = layout.swizzle if isinstance(value, Layout) else value.pointer.swizzle
            return swizzle, layout.offset, layout.strided_part
        case Swizzle() if cpp_type.name == "Swizzle":
            return value.bits, value.base, value.shift
        case Basis() if cpp_type.name == "ScaledBasis":
            return value.scale, *value.path
    return None


def is_compatible_type(cpp_type: CppType, value: object) -> bool:
    """Return False if `value` certainly does not match `cpp_type`, and otherwise True."""
    if isinstance(value, StructInstance):
        return cpp_type.name == value.name and all(
            map(is_compatible_type, cpp_type.arguments, value.arguments)
        )
    if isinstance(value, Atom):
        return not value.entry.name[-1].isalnum() or any(
            re.sub(r"^SM\d+_", "", value.entry.name) in name or name in ("MMA_Atom", "Copy_Atom")
            for name in cpp_type.iter_names()
        )
    if isinstance(value, DType):
        dtype = None if cpp_type.is_pointer else find_dtype(cpp_type.name)
        return dtype is None or dtype == value or value.name == "integer"
    if isinstance(value, int):
        static_value = (
            cpp_type.arguments[0].integer_value if cpp_type.name == "C" else cpp_type.integer_value
        )
        return static_value in (None, value)
    if isinstance(value, Tensor) and cpp_type.name == "Tensor":
        return is_compatible_type(cpp_type.arguments[1], value.layout)
    if (components := _get_components(cpp_type, value)) is None:
        return not (isinstance(value, Layout) and cpp_type.name == "ComposedLayout")
    return len(components) == len(cpp_type.arguments) and all(
        map(is_compatible_type, cpp_type.arguments, components)
    )


class PackedValue(NamedTuple):
    """The size and alignment of a C++ object, and its `fields` whose values are known."""

    extent: SizeAndAlignment
    fields: Sequence[ParameterField] = ()


def _pack_tuple(items: Sequence[PackedValue]) -> PackedValue:
    """Return `items` laid out as a `cute::tuple`.

    That is its first item followed by a tuple of the remaining ones. An empty item occupies no
    bytes.
    """
    head, *tail_items = [item for item in items if item.extent.size] or [
        PackedValue(SizeAndAlignment(0, 1))
    ]
    if not tail_items:
        return head
    tail = _pack_tuple(tail_items)
    (_, tail_offset), extent = compute_member_offsets([head.extent, tail.extent])
    tail_fields = (
        tail_field._replace(offset=tail_offset + tail_field.offset) for tail_field in tail.fields
    )
    return PackedValue(extent, [*head.fields, *tail_fields])


def pack_value(
    cpp_type: CppType, value: object, get_address: Callable[[], int | None]
) -> PackedValue | None:
    """Return `value` laid out as `cpp_type`, or None if that type is not supported.

    `get_address` returns the address of the memory that `value` points to.
    """
    size = (
        8
        if cpp_type.is_pointer
        else _INTEGER_SIZES.get(re.sub(r"^(un)?signed ?", "", cpp_type.name) or "int")
    )
    if size:
        scalar = get_address() if cpp_type.is_pointer else value
        return PackedValue(
            SizeAndAlignment(size, size),
            [ParameterField(0, size, int(scalar))] if isinstance(scalar, int) else (),
        )
    if cpp_type.name in _EMPTY_TYPES:
        return PackedValue(SizeAndAlignment(0, 1))
    component_types, components = cpp_type.arguments, _get_components(cpp_type, value)
    # the layout precedes the engine
    if cpp_type.name == "Tensor" and isinstance(value, Tensor | Layout):
        layout = value.layout if isinstance(value, Tensor) else value
        component_types, components = component_types[::-1], (layout.strided_part, layout.offset)
    elif cpp_type.name in _WRAPPER_TYPES:
        components = [value]
    elif cpp_type.name == "ScaledBasis":
        component_types, components = component_types[:1], components and components[:1]
    if components is None or len(components) != len(component_types):
        return None
    packed_items = [
        pack_value(*pair, get_address) for pair in zip(component_types, components, strict=True)
    ]
    result = _pack_tuple([item for item in packed_items if item])
    # even an empty member occupies one byte
    if cpp_type.name in _WRAPPER_TYPES and not result.extent.size:
        result = PackedValue(SizeAndAlignment(1, 1))
    return result if all(packed_items) else None
