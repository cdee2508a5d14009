"""Calls of registered operations, with the DSL's or C++'s names and argument conventions."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass

from layouts.atoms.atom import Atom
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError, UnknownValueError
from layouts.core.int_tuple import get_leaves
from layouts.core.layout import Layout
from layouts.core.linear_layout import LinearLayout
from layouts.core.operation import Operation
from layouts.core.result import Result, make_warning
from layouts.core.tensor import Tensor, ThreadValueLayout, get_tile, get_warp_size
from layouts.hardware.vector_access import require_nvidia_warp_size
from layouts.sheets.atom_forms import evaluate_atom
from layouts.sheets.checks import ClaimReport, check_claim, check_comparison
from layouts.sheets.coercion import coerce_argument, get_union_members
from layouts.sheets.evaluator_protocol import CallArgument, EvaluatorProtocol, find_node_dtype
from layouts.sheets.registry import OPERATION_REGISTRY
from layouts.sheets.value_types import build_strided_layout, to_dtype
from layouts.syntax import ast
from layouts.syntax.ast import Node

OPERATION_ALIASES = {
    "compose": "composition",
    "slice": "slice_",
    "group": "group_modes",
    "layout": "get",
    "Copy_Atom": "make_copy_atom",
    "TiledMMA": "make_tiled_mma",
    "TiledCopy": "make_tiled_copy",
    "make_identity_tensor": "make_identity_layout",
    "get_thread_slice": "get_slice",
    "retile_S": "retile",
    "retile_D": "retile",
    "get_tile_size": "tile_size",
    "thr_size": "size",
    "make_utccp_copy": "make_tmem_copy",
    "make_s2t_copy": "make_tmem_copy",
    "make_tiled_copy_impl": "make_tiled_copy",
    "make_rmem_tensor_like": "make_fragment_like",
    "make_fragment": "make_rmem_tensor",
    "recast_tensor": "recast",
    "as_position_independent_swizzle_layout": "as_position_independent_swizzle_tensor",
}
# Maps the DSL's parameter names to those of the operations here.
_KEYWORD_ALIASES = {
    **dict.fromkeys(("input", "a", "obj"), "layout"),
    **dict.fromkeys(("shape_mn", "shape_mk", "shape_nk"), "shape"),
    **dict.fromkeys(("copy_internal_type", "a_dtype", "b_dtype"), "dtype"),
    **dict.fromkeys(("a_layout", "b_layout", "tiled_mma"), "source"),
    "array": "view",
    "input_tensor": "tensor",
    "op_or_atom": "atom",
    "panel_width": "panel",
    "smem_layout_": "smem_layout",
}


_TV_AS_OFFSETS_WARNING = (
    "the indices of a thread-value layout are interpreted as offsets in a column-major tile"
)


@dataclass(frozen=True)
class CallDispatcher:
    """The evaluator's interface to operations, atoms and checks, which are slow to import."""

    evaluator: EvaluatorProtocol

    def is_operation(self, name: str) -> bool:
        return name in OPERATION_REGISTRY

    def is_method(self, name: str) -> bool:
        """Return whether `a.name(b)` means `name(a, b)`.

        `a.layout(i)` indexes the attribute instead.
        """
        return name != "layout" and OPERATION_ALIASES.get(name, name) in OPERATION_REGISTRY

    def call_operation(
        self, name: str, templates: Sequence[Node], arguments: list[CallArgument]
    ) -> Result[object]:
        operation = find_operation(name)
        return _run_operation(
            self.evaluator,
            *normalize_cpp_call(self.evaluator, operation, list(templates), arguments),
        )

    def get_implicit_arguments(self, path: Sequence[str]) -> list[CallArgument]:
        """Return the extra arguments that the module in the qualified name `path` implies.

        They distinguish functions that have the same name in different DSL modules.
        """
        if path[-2:] == ["cpasync", "tma_partition"]:
            return [("dsl", Result(1))]
        is_blackwell = any(
            module_name.startswith(("sm100", "blackwell")) for module_name in path[:-1]
        )
        return (
            [("arch", Result("sm_100"))]
            if is_blackwell and path[-1] == "make_smem_layout_epi"
            else []
        )

    def evaluate_atom(self, path: Sequence[str], items: Sequence[Node]) -> Result[object]:
        return evaluate_atom(self.evaluator, path, items)

    def evaluate_check(self, tree: Node) -> Result[object]:
        """Evaluate the `tree` of a `check` statement: a comparison or a claim."""
        if not isinstance(tree, ast.Comparison):
            try:
                return check_claim(self.evaluator.evaluate_node(tree))
            except HardwareRuleError as error:
                return check_claim(Result(None, report=ClaimReport(False, error.message)))
        left, right = self.evaluator.evaluate_all([tree.left, tree.right])
        return check_comparison(self.evaluator.context, left, right, tree.is_equality)


def find_operation(name: str) -> Operation:
    """Return the operation called `name`, or raise `LayoutError` that suggests a similar name."""
    operation = OPERATION_REGISTRY.get(OPERATION_ALIASES.get(name, name))
    if operation is None:
        suggestions = difflib.get_close_matches(name, OPERATION_REGISTRY, n=1)
        raise LayoutError(
            f"unknown name {name}"
            + "".join(f"; did you mean {suggestion}?" for suggestion in suggestions)
        )
    return operation


def _run_operation(
    evaluator: EvaluatorProtocol, operation: Operation, arguments: list[CallArgument]
) -> Result[object]:
    """Bind, evaluate and convert `arguments`, and call `operation` with them.

    The result inherits the notes of the arguments.
    """
    bound = bind_arguments(operation, arguments)
    sources: list[Result[object]] = []
    operands: list[object] = []

    def convert_argument(parameter: inspect.Parameter, item: Node | Result[object]) -> object:
        accepted_types = get_union_members(parameter.annotation)
        source = _evaluate_argument(evaluator, accepted_types, item)
        if operation.name == "size" and isinstance(source.value, Atom):
            source = source.replace_value(source.value.thread_layout)
        try:
            value = coerce_argument(source, parameter.annotation)
        except LayoutError as error:
            if not isinstance(error, UnknownValueError) and not isinstance(item, Result):
                error.char_offset = item.position
            raise
        expects_tensor = Tensor in accepted_types and ThreadValueLayout not in accepted_types
        if expects_tensor and get_tile(source.value) and isinstance(value, Tensor | LinearLayout):
            if operation.group == "Memory":
                require_nvidia_warp_size(get_warp_size(source.value))
            source = source.add_notes(make_warning(_TV_AS_OFFSETS_WARNING))
        sources.append(source)
        if isinstance(value, Layout):
            operands.append(source.value)
        return value

    for key, item in bound.arguments.items():
        parameter = operation.parameters.parameters[key]
        if parameter.kind is parameter.VAR_POSITIONAL:
            bound.arguments[key] = tuple(convert_argument(parameter, argument) for argument in item)
        elif parameter.kind is parameter.VAR_KEYWORD and key != "hints":
            bound.arguments[key] = {
                keyword: convert_argument(parameter, argument) for keyword, argument in item.items()
            }
        elif parameter.kind is not parameter.VAR_KEYWORD:
            bound.arguments[key] = convert_argument(parameter, item)
    result = operation.function(
        *([evaluator.context] if operation.takes_context else []), *bound.args, **bound.kwargs
    ).attribute_laws(operation.name)
    result = operation.restore_attributes(result, operands[0] if operands else None)
    return result.inherit_notes(
        source.clear_ambiguity() if operation.resolves_ambiguity else source for source in sources
    )


def bind_arguments(operation: Operation, arguments: list[CallArgument]) -> inspect.BoundArguments:
    """Bind `arguments` to the signature of `operation`, accepting the DSL's keyword names."""
    parameters = operation.parameters.parameters
    keywords = {
        _KEYWORD_ALIASES[key]
        if key not in parameters and _KEYWORD_ALIASES.get(key) in parameters
        else key: item
        for key, item in arguments
        if key
    }
    if len(keywords) < sum(key is not None for key, _ in arguments):
        raise LayoutError(f"{operation.name} has a repeated keyword argument")
    if "context" in keywords:
        raise LayoutError(f"{operation.name} has no argument context")
    try:
        return operation.parameters.bind(*(item for key, item in arguments if not key), **keywords)
    except TypeError as error:
        raise LayoutError(f"{error}; the signature is {operation.signature}") from None


def _evaluate_argument(
    evaluator: EvaluatorProtocol, accepted_types: frozenset[object], item: Node | Result[object]
) -> Result[object]:
    """Evaluate `item` for a parameter with the given `accepted_types`.

    If an element type or a string is expected, an undefined name is interpreted as one.
    """
    if isinstance(item, Result):
        return item
    path = ast.get_qualified_name(item)
    if evaluator.is_defined(path):
        return evaluator.evaluate_node(item)
    if DType in accepted_types and (dtype := find_node_dtype(item)):
        return Result(dtype)
    if DType in accepted_types and path:
        return Result(to_dtype(path[-1]))
    if accepted_types - {type(None)} == {str} and path:  # an unquoted string or an enum member
        return Result(".".join(path) if path[0].endswith("matrix") else path[-1])
    return evaluator.evaluate_node(item)


def normalize_cpp_call(
    evaluator: EvaluatorProtocol,
    operation: Operation,
    templates: list[Node],
    arguments: list[CallArgument],
) -> tuple[Operation, list[CallArgument]]:
    """Return the operation and the DSL-style arguments of a call that may follow C++'s convention.

    C++ passes some arguments as `templates`, and others in a different order.
    """
    name = operation.name
    if templates and name in ("size", "cosize", "rank", "depth", "get", "select"):
        path = ast.Bracket(templates[0].position, tuple(templates), False)
        return operation, [*arguments, ("mode", path)]
    if templates and name in ("append", "prepend"):
        return operation, [*arguments, ("up_to_rank", templates[0])]
    if templates and name == "recast_layout":
        types = [
            _evaluate_argument(evaluator, frozenset([DType]), template)
            for template in reversed(templates)
        ]
        return operation, [
            *((None, Result(to_dtype(result.value).bits)) for result in types),
            *arguments,
        ]
    arguments = [*arguments, *((None, template) for template in templates)]
    if any(key for key, _ in arguments):
        return operation, arguments
    if name not in ("slice_", "dice", "crd2idx", "make_tiled_copy"):
        return operation, arguments
    results = [
        item if isinstance(item, Result) else evaluator.evaluate_node(item) for _, item in arguments
    ]
    if name == "make_tiled_copy" and len(results) == 3:
        # C++ passes a thread layout and a value layout; the DSL passes a TV layout and a tiler.
        operation = (
            OPERATION_REGISTRY["make_tiled_copy_tv"]
            if isinstance(results[2].value, Layout)
            else operation
        )
    elif name == "crd2idx" and len(results) == 3:
        results = [
            results[0],
            Result(build_strided_layout(results[1].value, results[2].value)).inherit_notes(results),
        ]
    elif name in ("slice_", "dice") and len(results) == 2 and None in get_leaves(results[0].value):
        results.reverse()
    return operation, [(None, result) for result in results]
