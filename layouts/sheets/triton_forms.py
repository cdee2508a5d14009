"""Evaluation of TTGIR's types and attributes, and of Gluon's layout constructors."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Sequence
from typing import Any

from layouts.core.dtypes import DType, find_dtype, make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_leaves
from layouts.core.layout import Layout
from layouts.core.linear_layout import TritonEncoding
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.sheets.evaluator_protocol import EvaluatorProtocol
from layouts.sheets.value_types import make_type_error, to_int
from layouts.syntax import ast
from layouts.syntax.ast import Apply, Keyword, get_qualified_name
from layouts.triton import distributed, memory
from layouts.triton.encoding import (
    BasisAllocator,
    GluonEncoding,
    require_condition,
    require_permutation,
    require_single_cta,
)

_ENCODING_CLASSES: tuple[type[GluonEncoding], ...] = (
    distributed.BlockedEncoding,
    distributed.NvidiaMmaEncoding,
    distributed.AmdMfmaEncoding,
    distributed.DotOperandEncoding,
    distributed.SliceEncoding,
    distributed.LinearEncoding,
    memory.SwizzledSharedEncoding,
    memory.NvmmaSharedEncoding,
    memory.SharedLinearEncoding,
    memory.PaddedSharedEncoding,
    memory.RotatingSharedEncoding,
    memory.TensorMemoryEncoding,
)
_ENCODING_CLASS_BY_NAME = {
    name.split(".")[-1]: encoding_class
    for encoding_class in _ENCODING_CLASSES
    for name in (encoding_class.ttgir_name, encoding_class.gluon_name)
}
_ENCODING_CLASS_BY_NAME |= {
    "shared": memory.SwizzledSharedEncoding,
    "generic_linear": distributed.LinearEncoding,
}


def evaluate_triton_form(
    evaluator: EvaluatorProtocol, path: Sequence[str], node: Apply
) -> Result[object]:
    """Evaluate `node`, the TTGIR type or attribute or the Gluon constructor named `path`."""
    name = path[-1]
    if name in ("tensor", "memdesc", "tensordesc"):
        return _evaluate_type(evaluator, node, is_memdesc=name == "memdesc")
    if name not in _ENCODING_CLASS_BY_NAME:
        supported_names = ", ".join(
            encoding_class.ttgir_name for encoding_class in _ENCODING_CLASSES
        )
        raise LayoutError(f"unsupported Triton encoding {name}; supported: {supported_names}")
    encoding_class = _ENCODING_CLASS_BY_NAME[name]
    keywords = [item.name for item in node.items if isinstance(item, Keyword)]
    require_condition(len(set(keywords)) == len(keywords), f"{name} has a repeated field")
    results = evaluator.evaluate_all(
        [item.value if isinstance(item, Keyword) else item for item in node.items]
    )
    pairs = list(zip(node.items, (result.value for result in results), strict=True))
    positional = [value for item, value in pairs if not isinstance(item, Keyword)]
    fields = {item.name: value for item, value in pairs if isinstance(item, Keyword)}
    if node.opener == "<":
        fields = _convert_ttgir_fields(encoding_class, fields)
    return Result(
        _build_encoding(encoding_class, name, positional, fields, is_ttgir=node.opener == "<")
    ).inherit_notes(results)


def _convert_ttgir_fields(
    encoding_class: type[GluonEncoding], fields: dict[str, Any]
) -> dict[str, Any]:
    """Return the `fields` of a TTGIR attribute under Gluon's parameter names.

    The fields that older versions of Triton print are accepted too.
    """
    if encoding_class is memory.NvmmaSharedEncoding and "CTAsPerCGA" in fields:
        fields.setdefault("rank", len(get_leaves(fields["CTAsPerCGA"])))
    cluster = [
        *get_leaves(fields.pop("CTAsPerCGA", ())),
        *get_leaves(fields.pop("CTASplitNum", ())),
    ]
    require_single_cta(
        [extent for extent in cluster if extent != 1]
        or _convert_field(fields.pop("CGALayout", ()), "Vectors")
    )
    fields.pop("CTAOrder", None)
    require_condition(
        not fields.pop("hasLeadingOffset", 0), "hasLeadingOffset = true is unsupported"
    )
    converted = {}
    if "versionMajor" in fields:
        major, minor = fields.pop("versionMajor"), fields.pop("versionMinor", 0)
        converted["version"] = (
            (major, minor) if encoding_class is distributed.NvidiaMmaEncoding else major
        )
    if encoding_class is memory.TensorMemoryEncoding:
        converted["block"] = fields.pop("blockM", 0), fields.pop("blockN", 0)
    if encoding_class is memory.PaddedSharedEncoding and "order" in fields:
        order, shape = (_convert_field(fields.pop(key, ()), "Sizes") for key in ("order", "shape"))
        require_permutation(order)
        require_condition(len(order) == len(shape), "the order and the shape differ in length")
        converted |= {
            "offset_bases": tuple(BasisAllocator(len(shape)).fill_shape(shape, order)),
            "shape": shape,
        }
    for key in (key for key in fields if key not in encoding_class.ttgir_keys):
        raise LayoutError(f"unsupported field {key} of {encoding_class.ttgir_name}")
    return converted | {encoding_class.ttgir_keys[key]: value for key, value in fields.items()}


def _build_encoding(
    encoding_class: type[GluonEncoding],
    name: str,
    positional: list[object],
    keywords: dict[str, Any],
    *,
    is_ttgir: bool,
) -> GluonEncoding:
    """Construct `encoding_class` from its arguments, converting each to its field's type.

    If `is_ttgir`, an error names a missing field as TTGIR does.
    """
    try:
        bound = inspect.signature(encoding_class).bind_partial(*positional, **keywords).arguments
    except TypeError as error:
        raise LayoutError(f"{name}: {error}") from None
    ttgir_names = (
        {gluon_name: key for key, gluon_name in encoding_class.ttgir_keys.items()}
        if is_ttgir
        else {}
    )
    fields = {}
    for field in dataclasses.fields(encoding_class):  # type: ignore[arg-type]
        if (value := bound.get(field.name)) is not None:
            fields[field.name] = _convert_field(value, str(field.type))
        elif field.default is dataclasses.MISSING:
            raise LayoutError(f"{name} requires {ttgir_names.get(field.name, field.name)}")
    return encoding_class(**fields)


def _convert_field(value: object, annotation: str) -> Any:
    """Convert `value` to the field type whose name is `annotation`."""
    if annotation in ("int", "bool"):
        return int(to_int(value)) if annotation == "int" else bool(to_int(value))
    if annotation == "DistributedEncoding":
        if not isinstance(value, distributed.DistributedEncoding):
            raise make_type_error("a distributed encoding, such as blocked", value)
        return value
    if isinstance(value, Layout):  # the `32:+4` of a padding
        value = value.shape, value.stride
    if not isinstance(value, tuple):
        raise make_type_error("a list", value)
    return tuple(
        _convert_field(item, "int" if annotation == "Sizes" else "Sizes") for item in value
    )


def _evaluate_type(
    evaluator: EvaluatorProtocol, node: Apply, *, is_memdesc: bool
) -> Result[object]:
    """Evaluate a type `<shape x dtype, encoding, memory space, mutable, allocation shape>`."""
    if len(node.items) == 1 and isinstance(node.items[0], Apply):  # tensordesc<tensor<...>>
        return evaluator.evaluate_node(node.items[0])
    first = node.items[0] if node.items else None
    shape_match = isinstance(first, ast.Name) and re.fullmatch(
        r"((?:\d{1,18}x)+)(\D.*)", first.text
    )
    if not shape_match:
        raise LayoutError("expected a shape and an element type, such as 64x32xf16")
    require_condition(
        len(node.items) > 1, "the type has no encoding; use TTGIR, since TTIR has none"
    )
    require_condition(
        is_memdesc or len(node.items) == 2, "a tensor type takes a shape and one encoding"
    )
    encoding, allocation_shape = evaluator.evaluate_node(node.items[1]), tuple[int, ...]()
    if not isinstance(encoding.value, GluonEncoding):
        raise make_type_error("a Triton encoding", encoding.value)
    if is_memdesc and not isinstance(encoding.value, memory.MemoryEncoding):
        raise LayoutError("a memdesc requires a memory encoding, not a distributed one")
    for index, item in enumerate(node.items[2:]):
        text = (
            str(item.value) if isinstance(item, ast.Number) else "".join(get_qualified_name(item))
        )
        if re.fullmatch(r"\d{1,18}(x\d{1,18})*", text):
            allocation_shape = tuple(map(int, text.split("x")))
        elif not text or (index and text != "mutable"):
            raise LayoutError(
                "expected the memory space, `mutable` or the allocation shape", item.position
            )
    shape = tuple(map(int, shape_match[1].split("x")[:-1]))
    return encoding.value.build_table(
        shape, _parse_element_type(shape_match[2]), allocation_shape
    ).inherit_notes([encoding])


def _parse_element_type(name: str) -> DType:
    if name == "index" or name.startswith("!tt.ptr"):
        return make_bits_dtype(64)
    if dtype := find_dtype("bool" if name == "i1" else name):  # Triton stores an i1 in a byte
        return dtype
    if not (width := re.fullmatch(r"(?:[su]?i|f)([1-9]\d{0,2})(?:E\d\w*)?", name)):
        raise LayoutError(f"unknown element type {name}")
    return DType(name, int(width[1]))


@operation(
    "Triton",
    "to_linear_layout(BlockedLayout([1,4], [4,8], [2,1], [1,0]), (8,32))",
    PreservedAttributes.NONE,
)
def to_linear_layout(
    layout: TritonEncoding, shape: IntTuple, dtype: DType | None = None
) -> Result[Table]:
    """The linear layout of a Triton or Gluon encoding, for a tensor of `shape`."""
    assert isinstance(layout, GluonEncoding)
    extents = tuple(get_leaves(shape))
    require_condition(
        shape in (extents, extents[0]),
        f"the tensor's shape must be flat, not {format_tuple(shape)}",
    )
    return layout.build_table(tuple(map(int, extents)), dtype)
