"""Parses `--param` values into the arguments and tensors of a PTX kernel's launch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_leaves
from layouts.core.layout import make_compact_layout
from layouts.core.pluralize import format_count
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.descriptors.tensor_maps import TensorMap
from layouts.descriptors.tma import TensorMapReport
from layouts.kernels.ptx.parser import PtxVariable
from layouts.kernels.simulator.launch import KernelArgument, ParameterField
from layouts.kernels.simulator.memory_map import Allocation, make_tensor_allocation
from layouts.sheets.evaluator import SheetEvaluator
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import to_int_tuple, to_layout
from layouts.syntax.brackets import scan_line
from layouts.syntax.normalize import normalize_text
from layouts.syntax.parser import parse_expression

FIRST_TENSOR_ADDRESS, TENSOR_ADDRESS_STRIDE = 1 << 52, 1 << 42
TENSOR_MAP_BYTES = 128
_ACCEPTED_FORMS = "an integer, _ for an unknown value, A=f16[128,64] or A=tensor_map(...)"


def _build_integer_argument(
    parameter: PtxVariable, value: int, hex_digit_count: int
) -> KernelArgument:
    """Return the integer `value` as the argument for `parameter`.

    For a struct, it sets only the leading 32-bit words that its magnitude or `hex_digit_count`
    covers. An aligned array of 8 bytes is one 64-bit value, such as a pointer that the DSL passes.
    """
    word_count = max(-(-max(value.bit_length(), 4 * hex_digit_count) // 32), 1)
    is_scalar = not parameter.is_array or parameter.size == 8 <= parameter.alignment
    if is_scalar or 4 * word_count >= parameter.size:
        return value
    return (ParameterField(0, 4 * word_count, value),)


def parse_tensor(text: str) -> Tensor | TensorMap:
    """Return the global tensor or the tensor map that `text` describes.

    `text` is `dtype[shape]`, which is row-major, `dtype[layout]`, or an expression that yields a
    tensor map.
    """
    tensor_match = re.fullmatch(r"\s*([\w.:]+)\s*(\[(.*)\])\s*", text, re.DOTALL)
    if tensor_match and ":" not in tensor_match[3]:
        shape_tree = parse_expression(scan_line(normalize_text(tensor_match[2]), "", "").code)
        shape = SheetEvaluator(BLOCKING_CONTEXT, {}, {}, {}).evaluate_node(shape_tree).value
        layout = make_compact_layout(tuple(get_leaves(to_int_tuple(shape))), row_major=True)
    else:  # a sheet also accepts a layout or a tensor map as a log prints it
        sheet = Sheet(tensor_match[3] if tensor_match else text)
        result = sheet.compute_result(sheet.find_result_index())
        if not tensor_match:
            if not isinstance(result.report, TensorMapReport):
                raise LayoutError(f"expected {_ACCEPTED_FORMS}")
            return result.report.tensor_map
        layout = to_layout(result.value)
    return Tensor(Pointer(require_dtype(tensor_match[1]), "gmem"), layout)


def _parse_argument(
    parameter: PtxVariable, param_value: object, address: int
) -> tuple[KernelArgument, Allocation | None]:
    """Return the argument for `parameter`, and the allocation if `param_value` is a tensor.

    The tensor is allocated at `address`. A `param_value` of None or `_` yields an unknown argument.
    """
    if param_value is None or param_value == "_":
        return None, None
    if type(param_value) is int:
        return _build_integer_argument(parameter, param_value, 0), None
    name, equals, text = str(param_value).partition("=")
    if not equals:
        try:
            value = int(name, 0)
        except ValueError:
            raise LayoutError(f"expected {_ACCEPTED_FORMS}") from None
        hex_digits = "".join(re.findall(r"^\s*0[xX](\w+)", name))
        return _build_integer_argument(parameter, value, len(hex_digits)), None
    if not (name := name.strip()).isidentifier():
        raise LayoutError(f"expected {_ACCEPTED_FORMS}")
    tensor = parse_tensor(text)
    expected_size = TENSOR_MAP_BYTES if isinstance(tensor, TensorMap) else 8
    if parameter.size != expected_size:
        description = "a tensor map" if isinstance(tensor, TensorMap) else "a pointer"
        raise LayoutError(
            f"{description} has {expected_size} bytes, but this parameter has {parameter.size}"
        )
    if isinstance(tensor, Tensor):
        return address, make_tensor_allocation(name, address, tensor)
    tensor_map = replace(tensor, address=address + tensor.address % 256)
    allocation = make_tensor_allocation(name, tensor_map.address, tensor_map.global_tensor)
    return (ParameterField(0, TENSOR_MAP_BYTES, tensor_map),), allocation


def parse_arguments(
    parameters: Sequence[PtxVariable], param_values: Sequence[object]
) -> tuple[tuple[KernelArgument, ...], tuple[Allocation, ...]]:
    """Return the arguments for `parameters` that `param_values` specify, and their tensors."""
    if len(param_values) > len(parameters):
        raise LayoutError(
            f"the kernel takes {format_count(len(parameters), 'parameter')}, "
            f"but --param specifies {len(param_values)}"
        )
    arguments, tensors = [], dict[str, Allocation]()
    for index, (parameter, param_value) in enumerate(zip(parameters, param_values, strict=False)):
        try:
            argument, tensor = _parse_argument(
                parameter, param_value, FIRST_TENSOR_ADDRESS + index * TENSOR_ADDRESS_STRIDE
            )
            if tensor and tensors.setdefault(tensor.name, tensor) is not tensor:
                raise LayoutError(f"another tensor is named {tensor.name}")
        except LayoutError as error:
            raise LayoutError(f"parameter {index} ({param_value}): {error.message}") from None
        arguments.append(argument)
    return tuple(arguments), tuple(tensors.values())
