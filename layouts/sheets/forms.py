"""Special forms: names in C++, DSL and MLIR text that receive their arguments unevaluated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from layouts.atoms.atom import AtomOption
from layouts.core.basis import Basis
from layouts.core.dtypes import make_bits_dtype, make_complex_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, format_tuple, get_leaves, get_modes, mark_non_shape
from layouts.core.layout import Layout
from layouts.core.result import Result, make_info, make_warning
from layouts.core.tensor import ThreadValueLayout, get_layout
from layouts.core.tiler import get_tile_extents, is_contiguous
from layouts.formulas.formula import Term
from layouts.sheets.constructors import compose_chain, make_layout, make_swizzle
from layouts.sheets.evaluator_protocol import EvaluatorProtocol, get_unqualified_name
from layouts.sheets.members import get_member
from layouts.sheets.value_types import (
    TorchSize,
    to_dtype,
    to_int,
    to_int_tuple,
    to_layout,
    to_tiler,
)
from layouts.syntax import ast
from layouts.syntax.ast import Apply, Bracket, Keyword, Node

FormHandler = Callable[[EvaluatorProtocol, Apply], Result[object]]
FORMS: dict[str, FormHandler] = {}


def form(names: str) -> Callable[[FormHandler], FormHandler]:
    """Return a decorator that registers a handler in `FORMS` under the space-separated `names`."""

    def register_handler(function: FormHandler) -> FormHandler:
        FORMS.update(dict.fromkeys(names.split(), function))
        return function

    return register_handler


def require_arguments(node: Apply, min_count: int, max_count: int | None = None) -> list[Node]:
    """Return the argument nodes of `node`, without their keywords.

    Raise `LayoutError` unless there are `min_count` to `max_count` of them, or exactly `min_count`
    by default.
    """
    if not min_count <= len(node.items) <= (max_count or min_count):
        count = f"{min_count} to {max_count}" if max_count else min_count
        raise LayoutError(
            f"{get_unqualified_name(node)} takes {count} arguments, not {len(node.items)}"
        )
    return [item.value if isinstance(item, Keyword) else item for item in node.items]


def _apply_to_results(
    results: Sequence[Result[object]], function: Callable[..., Any]
) -> Result[object]:
    """Apply `function` to the values of `results`, and inherit their notes."""
    return Result(function(*(result.value for result in results))).inherit_notes(results)


@form("Int C _c int static_cast Int32 Int64 counting_iter counting_iterator make_counting_iterator")
def _evaluate_integer(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    result = evaluator.evaluate_node(require_arguments(node, 1)[0])
    if isinstance(result.value, Term):
        return result
    is_static = get_unqualified_name(node) in ("Int", "C", "_c")
    return result.replace_value(int(to_int(result.value)) if is_static else to_int(result.value))


@form("constant integral_constant")
def _evaluate_integral_constant(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    result = evaluator.evaluate_node(require_arguments(node, 2)[1])
    return result if isinstance(result.value, AtomOption) else _apply_to_results([result], to_int)


@form("sizeof sizeof_bits_v")
def _evaluate_sizeof(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    bits = to_dtype(evaluator.evaluate_node(require_arguments(node, 1)[0]).value).bits
    return Result(-(-bits // 8) if get_unqualified_name(node) == "sizeof" else bits)


@form("uint_bit_t uint_byte_t int_bit_t int_byte_t")
def _evaluate_sized_integer_type(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    unit_bits = 8 if "byte" in get_unqualified_name(node) else 1
    return _apply_to_results(
        evaluator.evaluate_all(require_arguments(node, 1)),
        lambda count: make_bits_dtype(to_int(count) * unit_bits),
    )


@form("Repetition")
def _evaluate_repetition(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return _apply_to_results(
        evaluator.evaluate_all(require_arguments(node, 1)),
        lambda count: AtomOption("Repetition", f"x{to_int(count)}"),
    )


@form("complex")
def _evaluate_complex_type(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return _apply_to_results(
        evaluator.evaluate_all(require_arguments(node, 1)),
        lambda component: make_complex_dtype(to_dtype(component)),
    )


@form("Array AlignedArray")
def _evaluate_array_type(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    results = evaluator.evaluate_all(require_arguments(node, 2, 3)[:2])
    return _apply_to_results(
        results, lambda dtype, count: make_bits_dtype(to_dtype(dtype).bits * to_int(count))
    )


@form("min max ceil_div")
def _evaluate_integer_function(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    left, right = results = evaluator.evaluate_all(require_arguments(node, 2))
    a, b = to_int(left.value), to_int(right.value)
    name = get_unqualified_name(node)
    if name == "ceil_div" and b < 1:
        raise LayoutError(f"ceil_div needs a positive divisor, not {b}")
    value = -(-a // b) if name == "ceil_div" else min(a, b) if name == "min" else max(a, b)
    return Result(DynamicInt(value) if DynamicInt in (type(a), type(b)) else value).inherit_notes(
        results
    )


@form("Shape Stride Step Coord Tile tuple ArithTuple ArithmeticTuple")
@form("make_shape make_stride make_step make_coord make_tile make_tuple")
def _evaluate_tuple(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    name, items, notes = get_unqualified_name(node), [], []
    for item in node.items:
        if name.startswith("make_") and isinstance(item, Bracket) and item.items:
            if not item.may_be_grouping:
                message = "(a, b) is C++'s comma operator here, and evaluates to b"
                notes.append(make_warning(f"{message}; to nest, use {name}(a, b)"))
            item = item.items[-1]
        items.append(item)
    if name in ("make_shape", "make_stride"):
        items = list(map(ast.mark_dynamic_literals, items))  # in C++ only Int<4> is static
    is_stride = name in ("Stride", "make_stride")
    result = _apply_to_results(
        evaluator.evaluate_all(items),
        lambda *values: mark_non_shape(values) if is_stride else values,
    )
    return result.add_notes(*notes)


@form("print_layout print_tensor print_latex")
@form("decltype print remove_cvref_t ViewEngine ArithmeticTupleIterator MMA_Atom make_mma_atom")
def _evaluate_identity(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return evaluator.evaluate_node(require_arguments(node, 1)[0])


@form("MMA_Traits Copy_Traits")
def _evaluate_traits(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    """Evaluate `MMA_Traits<Op, ...>`. The arguments after `Op` are its template arguments."""
    op, *template_arguments = require_arguments(node, 1, 16)
    return evaluator.evaluate_node(
        Apply(op.position, op, "<", tuple(template_arguments)) if template_arguments else op
    )


@form("shape stride")
def _evaluate_shape_or_stride(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    owner = evaluator.evaluate_node(require_arguments(node, 1)[0])
    if isinstance(node.target, Apply):  # shape<0,1>(A)
        path = Bracket(node.position, node.target.items, False)
        owner = evaluator.call_operation("get", [(None, owner), (None, path)])
    return get_member(owner, get_unqualified_name(node))


@form("make_inttuple_iter")
def _evaluate_origin(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    is_single = len(node.items) == 1
    return evaluator.evaluate_node(node.items[0]) if is_single else _evaluate_tuple(evaluator, node)


@form("Layout make_layout")
def evaluate_layout(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    keywords = [item.name for item in node.items if isinstance(item, Keyword)]
    if set(keywords) - {"shape", "stride"} or keywords == ["stride"] * len(node.items):
        raise LayoutError(f"{get_unqualified_name(node)} takes a shape and an optional stride")
    results = evaluator.evaluate_all(
        require_arguments(node, 1, 64)[:: -1 if keywords == ["stride", "shape"] else 1]
    )
    if (
        len(results) == 1
        and get_unqualified_name(node) not in ("Layout", "make_layout")
        and get_layout(results[0].value)
    ):
        return results[0]  # a tensor's layout, passed as one argument
    return make_layout(evaluator.context, *(result.value for result in results)).inherit_notes(
        results
    )


@form("Swizzle Sw S make_swizzle")
def _evaluate_swizzle(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    keywords = [item.name for item in node.items if isinstance(item, Keyword)]
    if keywords != ["b", "m", "s"][3 - len(keywords) :]:
        raise LayoutError("pass a swizzle's arguments in the order b, m, s")
    results = evaluator.evaluate_all(
        require_arguments(node, 2, 3)
        if get_unqualified_name(node) == "Swizzle"
        else require_arguments(node, 3)
    )
    bits, base, *shift = (to_int(result.value) for result in results)
    # in C++, S defaults to B
    return make_swizzle(bits, base, *(shift or [bits])).inherit_notes(results)


@form("E")
def _evaluate_unit_basis(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return _apply_to_results(evaluator.evaluate_all(node.items), lambda *path: _make_basis(1, path))


@form("ScaledBasis")
def _evaluate_scaled_basis(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return _apply_to_results(
        evaluator.evaluate_all(require_arguments(node, 2, 64)),
        lambda scale, *path: _make_basis(scale, path),
    )


def _make_basis(scale: Any, path: tuple[Any, ...]) -> Basis | int:
    """Return `scale` times the basis element at `path`, or an integer if that is empty or zero."""
    indices = tuple(get_leaves(to_int_tuple(path))) if path else ()
    if isinstance(scale, Basis):
        return Basis(scale.scale, indices + scale.path)
    return Basis(to_int(scale), indices) if indices and scale else to_int(scale)


@form("ComposedLayout")
def _evaluate_composed_layout(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    operands = evaluator.evaluate_all(require_arguments(node, 2, 3))
    if isinstance(operands[1].value, Layout):  # tensor-layouts puts the offset last
        operands = [operands[0], *operands[2:], operands[1]]
    return compose_chain(evaluator.context, operands, is_element_swizzle=True)


@form("Size")
def _evaluate_torch_size(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return _apply_to_results(
        evaluator.evaluate_all(require_arguments(node, 1)),
        lambda shape: TorchSize(to_int_tuple(shape)),
    )


@form("!layout !composed_layout !swizzle !tile !shape !int_tuple")
def _evaluate_mlir_type(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    return evaluator.evaluate_quoted(require_arguments(node, 1)[0])


@form("!tiled_copy")
def _evaluate_tiled_copy_type(evaluator: EvaluatorProtocol, node: Apply) -> Result[object]:
    fields = {item.name: item.value for item in node.items if isinstance(item, Keyword)}
    if not {"layout_copy_tv", "tiler_mn"} <= fields.keys():
        raise LayoutError("a tiled_copy type requires the fields layout_copy_tv and tiler_mn")
    tv, tiler = (
        evaluator.evaluate_quoted(fields["layout_copy_tv"]),
        evaluator.evaluate_quoted(fields["tiler_mn"]),
    )
    mode_tilers = to_tiler(tiler.value)
    if all(layout is None or is_contiguous(layout) for layout in get_leaves(mode_tilers)):
        return Result(ThreadValueLayout(to_layout(tv.value), get_tile_extents(mode_tilers)))
    scatter_layouts = tuple(map(to_layout, get_modes(mode_tilers)))
    extents = tuple(layout.size for layout in scatter_layouts)
    note = make_info(
        f"the tile is not contiguous: its rows and columns are at {format_tuple(mode_tilers)}"
    )
    return Result(
        ThreadValueLayout(to_layout(tv.value), extents, scatter_layouts=scatter_layouts), (note,)
    )
