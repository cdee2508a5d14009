"""Forms for pointers and tensors, in the output and the source code of C++ and the DSL."""

from __future__ import annotations

import re
from dataclasses import replace

from layouts.core.dtypes import DType, find_dtype, make_bits_dtype
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.pointer import EXACT_ADDRESS_ALIGN, MemorySpace, Pointer
from layouts.core.result import Result, make_info, make_warning
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor
from layouts.sheets.constructors import compose_chain, make_counting_tensor
from layouts.sheets.evaluator_protocol import (
    EvaluatorProtocol,
    find_node_dtype,
    get_unqualified_name,
)
from layouts.sheets.forms import FORMS, evaluate_layout, form, require_arguments
from layouts.sheets.value_types import (
    build_strided_layout,
    to_dtype,
    to_int,
    to_int_tuple,
    to_layout,
)
from layouts.syntax import ast
from layouts.syntax.ast import Apply, Node, get_qualified_name

_MEMORY_SPACES: tuple[MemorySpace, ...] = ("gmem", "smem", "rmem", "tmem")


def _detect_memory_space(text: str) -> MemorySpace:
    """Return the memory space that `text` names, or "generic" if it names none."""
    if "ArrayEngine" in text:
        return "rmem"
    return next(
        (space for space in _MEMORY_SPACES if re.search(rf"(?<![A-Za-z]){space}", text)), "generic"
    )


def parse_pointer(text: str, swizzle: Swizzle | None) -> Result[Pointer]:
    """Parse `gmem_ptr[16b](0x7f00)`, `raw_ptr(0x7f00: f16, smem, align<16>)` or `0x7f00@gmem`."""
    width = re.search(r"\[(\d{1,6})b\]|_(\d{1,6})b\(", text)
    dtype_match = re.search(r": *(\w+)", text)
    dtype = (
        make_bits_dtype(int(width[1] or width[2]))
        if width
        else dtype_match and find_dtype(dtype_match[1])
    )
    if swizzle_match := re.search(r"S<(\d{1,2}),(\d{1,2}),(-?\d{1,2})>", text):
        swizzle = Swizzle(*map(int, swizzle_match.groups()))
    head, bracket, remainder = text.partition("(")
    address_text, _, attributes = remainder.partition(":") if bracket else text.partition("@")
    address_text, space = address_text.rstrip(")"), _detect_memory_space(f"{head} {attributes}")
    if swizzle and swizzle.bits and re.search(r"[0-9a-f]\.[1-7]$", address_text):
        raise LayoutError(
            "the pointer has a sub-byte offset, for which a byte swizzle is undefined"
        )
    align_match = re.search(r"align<(\d{1,9})>", text)
    address, align = _parse_address(
        address_text, int(align_match[1]) if align_match else None, space
    )
    result = Result(Pointer(dtype, space, address, align, swizzle, address_text == "unset"))
    if "sparse" in text:
        return result.add_notes(
            make_warning("a sparse pointer packs elements; the table shows logical offsets")
        )
    if space == "tmem":
        return result.add_notes(
            make_info("in tensor memory, a stride of 65536 advances by one lane")
        )
    return result


def _parse_address(
    address_text: str, stated_align: int | None, space: MemorySpace
) -> tuple[int, int | None]:
    """Return the address in `address_text`, and the modulus up to which it is known.

    Logs may abbreviate an address, as in `0x7f..c80`, which determines only its low digits.
    """
    if address_text == "(nil":
        return 0, EXACT_ADDRESS_ALIGN
    digits = re.fullmatch(r"0x(?:\w*(\.\.+))?([0-9a-fA-F]{1,16})(?:\.\d+)?", address_text)
    if not digits or space == "tmem":  # a TMEM address is a lane and a column
        return 0, stated_align
    modulus = 16 ** len(digits[2]) if digits[1] else EXACT_ADDRESS_ALIGN
    return (int(digits[2], 16), modulus) if modulus >= (stated_align or 1) else (0, stated_align)


@form("smem_ptr_flag_bits")
def _evaluate_pointer_flag(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    bits = to_int(evaluator.evaluate_node(require_arguments(node, 1)[0]).value)
    return Result(Pointer(make_bits_dtype(bits), "smem", is_placeholder=True))


@form("ptr gmem_ptr smem_ptr rmem_ptr tmem_ptr subbyte_iterator ArrayEngine")
@form("make_gmem_ptr make_smem_ptr make_rmem_ptr make_tmem_ptr make_ptr")
def _evaluate_make_pointer(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    """Evaluate a pointer form, whose first argument is a type, a pointer or an undefined name."""
    templates = node.target.items if isinstance(node.target, Apply) else ()
    items = [item.value if isinstance(item, ast.Keyword) else item for item in node.items]
    pointer = evaluate_pointer(evaluator, items[0]) if items else Pointer()
    if templates:
        pointer = replace(pointer, dtype=evaluate_pointer(evaluator, templates[0]).dtype)
    spaces = map(
        _detect_memory_space, [get_unqualified_name(node), *map(get_unqualified_name, items[1:])]
    )
    pointer = replace(
        pointer, space=next((space for space in spaces if space != "generic"), pointer.space)
    )
    for item, argument in zip(items[1:], node.items[1:], strict=True):
        is_swizzle = get_unqualified_name(item) in ("S", "Sw", "Swizzle")
        if is_swizzle or "make_s" in get_unqualified_name(node):
            pointer = replace(pointer, swizzle=_require_swizzle(evaluator.evaluate_node(item)))
        elif get_unqualified_name(item) == "align" and isinstance(item, Apply):
            pointer = replace(
                pointer, align=to_int(evaluator.evaluate_node(require_arguments(item, 1)[0]).value)
            )
        elif isinstance(argument, ast.Keyword) and argument.name == "assumed_align":
            pointer = replace(pointer, align=to_int(evaluator.evaluate_node(item).value))
    return Result(pointer)


@form("swizzle_ptr")
def _evaluate_swizzle_pointer(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    swizzle, pointer = require_arguments(node, 2)
    return Result(
        replace(
            evaluate_pointer(evaluator, pointer),
            swizzle=_require_swizzle(evaluator.evaluate_node(swizzle)),
        )
    )


@form("recast_ptr reinterpret_cast")
def _evaluate_recast_pointer(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    first, *remaining = require_arguments(node, 1, 3)
    pointer = evaluate_pointer(evaluator, first)
    for item in (*remaining, *(node.target.items if isinstance(node.target, Apply) else ())):
        if isinstance(value := evaluator.evaluate_node(item).value, Swizzle):
            pointer = replace(pointer, swizzle=value)
        elif value is not None:
            pointer = pointer.recast_to(to_dtype(value))
    return Result(pointer)


def _require_swizzle(result: Result[object]) -> Swizzle:
    if not isinstance(result.value, Swizzle):
        raise LayoutError(f"expected a swizzle, not {result.value}")
    return result.value


def evaluate_pointer(evaluator: EvaluatorProtocol, node: Node) -> Pointer:
    """Evaluate `node` as a pointer.

    A type yields a pointer to that type, and an undefined name yields an unknown pointer.
    """
    if isinstance(node, Apply) and get_unqualified_name(node) == "ViewEngine":
        node = require_arguments(node, 1)[0]
    if get_unqualified_name(node) in ("nullptr", "NULL"):
        return Pointer(align=EXACT_ADDRESS_ALIGN)
    if not evaluator.is_defined(get_qualified_name(node)) and (dtype := find_node_dtype(node)):
        return Pointer(dtype)
    try:
        value = evaluator.evaluate_node(node).value
    except LayoutError as error:
        # For an unknown such as `params.q_ptr + offset`, offsets are relative to that address.
        if (
            isinstance(error, UnknownValueError)
            or error.root_cause
            or get_unqualified_name(node) not in FORMS
        ):
            return Pointer()
        raise
    if isinstance(value, DType):
        return Pointer(value)
    return value if isinstance(value, Pointer) else Pointer()


@form("Tensor tensor make_tensor")
def _evaluate_tensor(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    if isinstance(node.target, Apply):  # make_tensor<float>(shape, stride) allocates registers
        dtype = evaluate_pointer(evaluator, require_arguments(node.target, 1)[0]).dtype
        registers = Result(Pointer(dtype, "rmem"))
        return compose_chain(evaluator.context, [registers, evaluate_layout(evaluator, node)])
    first, *remaining = require_arguments(node, 1, 3)
    if not remaining:
        return evaluator.evaluate_node(first)
    layout = evaluate_layout(evaluator, node._replace(items=tuple(remaining)))
    if get_unqualified_name(first) == "ViewEngine" and isinstance(first, Apply):
        first = require_arguments(first, 1)[0]
    if (
        get_unqualified_name(first) == "counting_iterator"
        and isinstance(first, Apply)
        and first.opener == "<"
    ):
        return layout.add_notes(
            make_warning("the type does not include the iterator's start; 0 is assumed")
        )
    is_name = isinstance(first, ast.Name | ast.Attribute | ast.Placeholder)
    is_undefined = is_name and not evaluator.is_defined(get_qualified_name(first))
    start = (
        Result(evaluate_pointer(evaluator, first))
        if is_undefined
        else evaluator.evaluate_node(first)
    )
    if isinstance(start.value, Pointer):
        return compose_chain(evaluator.context, [start, layout])
    return make_counting_tensor(evaluator.context, to_int_tuple(start.value), layout).inherit_notes(
        [start]
    )


@form("tensor_value")
def _evaluate_register_value(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    note = make_info("a register value has a shape and no strides; it is shown column-major")
    return evaluator.evaluate_node(require_arguments(node, 1)[0]).add_notes(note)


@form("vector")
def _evaluate_vector_type(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    name = re.sub(r"^(\d+x)+", "", get_unqualified_name(require_arguments(node, 1)[0]))
    return Result(Pointer(find_dtype(name), "rmem"))


@form("FakeTensor")
def _evaluate_fake_tensor(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    dtype, *remaining = require_arguments(node, 3)
    shape, stride = results = evaluator.evaluate_all(remaining)
    return Result(
        Tensor(evaluate_pointer(evaluator, dtype), build_strided_layout(shape.value, stride.value))
    ).inherit_notes(results)


@form("!memref")
def _evaluate_memref(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    *pointer_items, layout = require_arguments(node, 2, 5)
    pointer = _evaluate_make_pointer(evaluator, node._replace(items=tuple(pointer_items)))
    return compose_chain(evaluator.context, [pointer, evaluator.evaluate_quoted(layout)])


@form("!smem_desc_view")
def _evaluate_descriptor_view(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    layout = to_layout(evaluator.evaluate_quoted(require_arguments(node, 2)[1]).value)
    note = make_info("the strides increment a matrix descriptor, in units of 16 bytes")
    return Result(Tensor(Pointer(space="descriptor"), layout), (note,))


@form("!coord_tensor")
def _evaluate_coordinate_tensor(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    origin, layout = map(evaluator.evaluate_quoted, require_arguments(node, 2))
    return make_counting_tensor(evaluator.context, to_int_tuple(origin.value), layout)
