"""Builds the values of a script's variables from their DSL types and launch-time integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.dtypes import find_dtype, make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.core.result import Result, make_info
from layouts.kernels.recorders.protocol import RecordedValue, TmaAtomInfo
from layouts.sheets.entries import Entry
from layouts.sheets.sheet import Sheet
from layouts.sheets.sheet_export import format_as_expression
from layouts.sheets.values import (
    Value,
    VerbatimText,
    evaluate_sheet_node,
    make_apply_node,
    make_call_node,
    make_path_node,
    make_value,
)
from layouts.syntax import ast

# Evaluates the text of a DSL type.
TypeEvaluator = Callable[[VerbatimText], Value]


@dataclass(eq=False, repr=False)
class TracedEntry(Entry):
    """A layout, tensor, atom or descriptor of an audited kernel, evaluated on first use.

    `source` is the sheet expression as which it is saved.
    """

    source: str
    kind_override: str | None  # set if the variable's kind differs from its value's
    remark: str | None
    pattern: str | None  # its layout as the DSL prints it, if that contains a `?`
    tensor: str | None = None  # the name of the tensor that a descriptor describes
    address: int | None = None  # the simulated address of a tensor in global memory

    @classmethod
    def from_evaluator(
        cls,
        name: str,
        span: Span,
        evaluate: Callable[[], Value],
        source: str,
        kind: str | None = None,
        remark: str | None = None,
        pattern: str | None = None,
    ) -> TracedEntry:
        """Return an entry whose outcome is the value that `evaluate` returns, or its error."""

        def compute_outcome() -> Value | LayoutError:
            try:
                value = evaluate()
            except LayoutError as error:
                return error
            return (value.with_notes(make_info(remark)) if remark else value).with_name(
                name.rpartition(".")[2]
            )

        return cls(name, span, False, False, compute_outcome, source, kind, remark, pattern)

    @property
    def short_name(self) -> str:
        """The last dot-separated component of `name`."""
        return self.name.rpartition(".")[2]

    @property
    def kind(self) -> str | None:
        return self.kind_override or super().kind

    @property
    def is_descriptor(self) -> bool:
        return self.kind_override == "descriptor"

    def get_saved_fields(self) -> dict[str, Any]:
        """Return the JSON fields from which the entry can be rebuilt."""
        return {
            "name": self.name,
            "file": self.file,
            "line": self.line,
            "source": self.source,
            "remark": self.remark,
            "pattern": self.pattern,
            "tensor": self.tensor,
        }

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | self.get_saved_fields()


def evaluate_verbatim(verbatim: VerbatimText) -> Value:
    """Evaluate `verbatim` as a sheet, with its dynamic values bound to its `?`s in order."""
    sheet = Sheet(
        verbatim.text,
        {f"?{index}": number for index, number in enumerate(verbatim.dynamic_values, 1)},
    )
    return Value(sheet.compute_result(sheet.find_result_index()), verbatim)


def _build_tma_call(tensor: Value, use: TmaAtomInfo, evaluate_type: TypeEvaluator) -> ast.Node:
    """Return the sheet expression `tma(...)` for the tensor map that `use` makes of `tensor`."""
    element, shared = (
        make_path_node(use.element_type),
        evaluate_type(VerbatimText(use.shared_layout_type)),
    )
    keywords = {
        "tile": evaluate_type(VerbatimText(use.tile_type)),
        "multicast": make_value(use.multicast_count),
    }
    dtype, bits = find_dtype(use.element_type), use.format_bits
    if dtype and bits and bits >= 8 and bits != dtype.bits:
        keywords["internal_type"] = make_value(find_dtype(f"u{bits}") or make_bits_dtype(bits))
    tile = make_call_node("as_bytes", shared, element) if use.is_swizzled else shared
    return make_call_node("tma", tensor, tile, element, **keywords)


def _build_expression(
    variable: RecordedValue, type_text: VerbatimText, evaluate_type: TypeEvaluator, target: str
) -> Value | ast.Node:
    """Return the sheet expression for `variable`, or its value if `type_text` suffices."""
    display_spec = variable.display
    if display_spec.tiler:
        texts = {"layout_copy_tv": display_spec.type, "tiler_mn": display_spec.tiler}
        fields = [ast.Keyword(0, key, ast.String(0, text)) for key, text in texts.items()]
        return make_apply_node(make_path_node("!cute", "tiled_copy"), "<", fields)
    if display_spec.tile:
        return make_call_node("make_tv", evaluate_type(type_text), make_value(display_spec.tile))
    if variable.tma:
        return _build_tma_call(evaluate_type(type_text), variable.tma, evaluate_type)
    if use := variable.operand:
        major, architecture = ast.String(0, use.major), ast.String(0, target)
        return make_call_node(
            "wgmma",
            evaluate_type(type_text),
            make_path_node(use.element_type),
            major,
            make_value(use.row_count),
            architecture,
        )
    return evaluate_type(type_text)


def build_traced_entry(
    variable: RecordedValue, dynamic_values: Sequence[int] | None, target: str
) -> TracedEntry:
    """Return the entry for a script's `variable`, on the architecture `target`.

    `dynamic_values` are the integers that the launch supplies for the `?`s of its layout.
    """
    remarks = ["the dynamic values are those of the launch"] if dynamic_values else []
    origin = (0,) * variable.display.origin_dynamic_count
    if origin:
        remarks.append("the tensor's origin is dynamic, and is shown as 0")
    is_descriptor = bool(variable.tma or variable.operand)
    # CuTe merges the modes of a tensor map only by their static strides.
    type_text = VerbatimText(
        variable.display.type, (), (*origin, *(dynamic_values or ())), is_descriptor
    )

    def evaluate_variable() -> Value:
        expression = _build_expression(variable, type_text, evaluate_verbatim, target)
        return (
            expression
            if isinstance(expression, Value)
            else evaluate_sheet_node(BLOCKING_CONTEXT, expression)
        )

    unevaluated = _build_expression(
        variable, type_text, lambda verbatim: Value(Result(None), verbatim), target
    )
    source = format_as_expression(
        unevaluated if isinstance(unevaluated, Value) else Value(Result(None), unevaluated)
    )
    kind, remark = (
        "descriptor" if is_descriptor else variable.display.kind,
        "; ".join(remarks) or None,
    )
    span = Span(variable.file, variable.line)
    entry = TracedEntry.from_evaluator(
        variable.name,
        span,
        evaluate_variable,
        source,
        kind,
        remark,
        variable.display.dynamic_layout,
    )
    entry.tensor = variable.tensor_name
    return entry
