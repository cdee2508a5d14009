"""The types of sheet values, and the conversions between them.

Each `to_*` function raises `LayoutError` for a value that it cannot convert.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from layouts.atoms.atom import Atom, AtomOption
from layouts.core.basis import Basis
from layouts.core.dtypes import DType, require_dtype
from layouts.core.errors import LayoutError, UnboundName, UnknownValueError
from layouts.core.int_tuple import (
    Coord,
    IntTuple,
    NonShapeTuple,
    UInt64,
    format_tuple,
    get_leaves,
    get_modes,
    has_empty_tuple,
    product,
)
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout
from layouts.core.linear_layout import LinearLayout, TritonEncoding
from layouts.core.pointer import Pointer
from layouts.core.table import Table
from layouts.core.tensor import Tensor, ThreadValueLayout, get_dtype, get_layout
from layouts.core.tiler import Tiler
from layouts.formulas.formula import Callback, Formula, Term


@dataclass(frozen=True)
class TorchSize:
    """A PyTorch shape. It needs explicit strides, because PyTorch's default differs from CuTe's."""

    extents: IntTuple


@dataclass(frozen=True)
class RationalStride:
    """A stride such as `1/2@0`, which advances the coordinate once every two indices."""

    basis: Basis  # its scale is the denominator

    def __str__(self) -> str:
        return f"1/{self.basis}"


def _expand_rational_strides(shape: Any, stride: Any) -> tuple[Any, Any]:
    """Return an equivalent shape and stride with no `RationalStride`.

    For example, `8:1/2@0` becomes `(2,4):(0,1@0)`.
    """
    if isinstance(shape, tuple) and isinstance(stride, tuple) and len(shape) == len(stride):
        shapes, strides = zip(*map(_expand_rational_strides, shape, stride), strict=True)
        return shapes, strides
    if not isinstance(stride, RationalStride) or not isinstance(shape, int):
        return shape, stride
    denominator = stride.basis.scale
    if shape % denominator and shape > denominator:
        raise LayoutError(
            f"the extent {shape} is not a multiple of the denominator of the stride {stride}"
        )
    return (min(denominator, shape), -(-shape // denominator)), (0, Basis(1, stride.basis.path))


def _describe_value(value: object) -> str:
    if isinstance(value, Term | Formula):
        return "a formula"
    if isinstance(value, Callback):
        return str(value)
    return f'"{value}"' if isinstance(value, str) else format_tuple(value)[:120]


def make_type_error(description: str, value: object) -> LayoutError:
    """Return the error for a `value` that is not `description`, such as "an integer".

    A formula variable in `value` is reported as an undefined name.
    """
    for integer in (leaf for leaf in get_leaves(value) if isinstance(leaf, UInt64)):
        return LayoutError(f"{integer.bits} exceeds the signed 64-bit range")
    names = [
        name for leaf in get_leaves(value) if isinstance(leaf, Term) for name in leaf.variables
    ]
    if names:
        return UnknownValueError(tuple(UnboundName(name, -1, -1) for name in names))
    return LayoutError(f"expected {description}, not {_describe_value(value)}")


def _require_leaf_types(value: object, description: str, allowed_types: tuple[type, ...]) -> Any:
    """Return `value` if all its leaves have `allowed_types` and it contains no empty tuple."""
    has_valid_leaves = all(isinstance(leaf, allowed_types) for leaf in get_leaves(value))
    if not has_valid_leaves or has_empty_tuple(value):
        raise make_type_error(description, value)
    return value


def unwrap_singleton(value: object) -> object:
    """Return `value` without enclosing one-tuples: `(8)` is 8 in arithmetic."""
    while isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return value


def to_int(value: object) -> int:
    value = unwrap_singleton(value)
    if not isinstance(value, int):
        raise make_type_error("an integer", value)
    return value


def to_int_tuple(value: object) -> IntTuple:
    value = value.extents if isinstance(value, TorchSize) else value
    integers: IntTuple = _require_leaf_types(value, "integers", (int,))
    return integers


def to_coord(value: object) -> Coord:
    coord: Coord = _require_leaf_types(value, "a coordinate", (int, type(None)))
    return coord


def is_shape(value: object) -> bool:
    """Return whether `value` is a tuple of integers that is not marked as a non-shape."""
    is_tuple = isinstance(value, tuple) and not isinstance(value, NonShapeTuple)
    return is_tuple and all(isinstance(leaf, int) for leaf in get_leaves(value))


def build_strided_layout(shape: object, stride: object) -> Layout:
    """Return the layout `shape:stride`.

    A scalar on one side matches a one-tuple on the other, since those parentheses may be
    arithmetic.
    """

    def align_nesting(tree: Any, other: Any) -> Any:
        if not isinstance(other, tuple):
            return tree
        if not isinstance(tree, tuple):
            return (tree,) if len(other) == 1 and not isinstance(other[0], tuple) else tree
        return tuple(map(align_nesting, tree, other)) if len(tree) == len(other) else tree

    if any(isinstance(leaf, Term) for leaf in get_leaves((shape, stride))):
        raise make_type_error("integers", (shape, stride))
    if any(isinstance(leaf, RationalStride) for leaf in get_leaves(stride)):
        shape, stride = _expand_rational_strides(shape, stride)
    shape, stride = to_int_tuple(shape), _require_leaf_types(stride, "strides", (int, Basis))
    return Layout(align_nesting(shape, stride), align_nesting(stride, shape))


def convert_printed_tv(value: tuple[object, ...]) -> object:
    """Return a `ThreadValueLayout` for `((16, 64), TV)`, as `make_layout_tv` prints it.

    Any other `value` is returned unchanged.
    """
    match value:
        case (tuple() as tile, Layout() as tv) if all(
            isinstance(extent, int) for extent in get_leaves(tile)
        ):
            if tv.rank == 2 and product(tile) == tv.cosize:
                return ThreadValueLayout(tv, tuple(map(product, tile)))
    return value


def to_layout(value: object) -> Layout:
    """Convert `value` to a layout.

    A shape is column-major, and a tuple of layouts is concatenated.
    """
    if layout := get_layout(value):
        return layout
    if isinstance(value, TorchSize):
        raise LayoutError("a PyTorch shape needs its strides: paste tensor.stride() after it")
    if isinstance(value, LinearLayout):
        raise value.make_no_layout_error()
    if isinstance(value, TritonEncoding):
        raise LayoutError(
            "a Triton encoding needs a tensor shape: write to_linear_layout(encoding, (64,32)), "
            "or tensor<64x32xf16, encoding>"
        )
    if isinstance(value, Table):
        raise LayoutError(
            f"{_describe_value(value)} is not a shape:stride layout, so layout algebra does not "
            "apply; infer(table) finds a layout if one exists"
        )
    if isinstance(value, tuple) and any(map(get_layout, get_leaves(value))):
        mode_layouts = [
            Layout(mode, 1) if isinstance(mode, int) else to_layout(mode) for mode in value
        ]
        if all(mode_layout == mode_layout.strided_part for mode_layout in mode_layouts):
            return concatenate_layouts(mode_layouts)
    if isinstance(value, Atom):
        raise LayoutError(f"{value} has several layouts; choose .{' or .'.join(value.operands)}")
    return make_compact_layout(_require_leaf_types(value, "a layout", (int,)))


def to_tensor(value: object) -> Tensor:
    """Convert `value` to a tensor. A layout gets a placeholder pointer."""
    if isinstance(value, Tensor):
        return value
    return Tensor(Pointer(get_dtype(value), is_placeholder=True), to_layout(value))


def to_tiler(value: object) -> Tiler:
    """Convert `value` to a tiler, in which an integer n is the layout n:1."""
    if isinstance(value, tuple) and value:
        return tuple(None if mode is None else to_tiler(mode) for mode in value)
    return to_layout(value)


def to_table(value: object) -> Table:
    return value if isinstance(value, Table) else to_layout(value)


def is_formula(value: object) -> bool:
    return isinstance(value, Formula | Callback) or any(
        isinstance(leaf, Term) for leaf in get_leaves(value)
    )


def to_formula(value: object) -> Formula:
    if isinstance(value, Formula):
        return value
    if not all(isinstance(leaf, int | Term) for leaf in get_leaves(value)) or not get_modes(value):
        raise LayoutError(f"expected a formula, not {_describe_value(value)}")
    return Formula(value)


def to_dtype(value: object) -> DType:
    if isinstance(value, str):
        return require_dtype(value)
    if not isinstance(value, DType):
        raise LayoutError(f"expected an element type such as f16, not {_describe_value(value)}")
    return value


def to_string(value: object) -> str:
    if isinstance(value, AtomOption):
        return value.member
    if not isinstance(value, str):
        raise LayoutError(f"expected a quoted string, not {_describe_value(value)}")
    return value


def format_value(value: object) -> str:
    if is_formula(value):
        return str(value) if isinstance(value, Callback) else "a formula"
    layout = get_layout(value)
    return layout.text if layout else format_tuple(value)
