"""Queries about an audited kernel: dataflow paths, tile contents and timelines.

They can be slow, so the audit screen runs them on a background thread.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from inspector.tui.models.inline_results import InlineLabel
from inspector.tui.models.view_model import FindingRow
from layouts.core.errors import LayoutError
from layouts.core.findings import Finding, Span
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.core.tensor import Tensor
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowPath
from layouts.kernels.analysis.tensor_elements import parse_element
from layouts.kernels.queries import ProvenanceQueries
from layouts.kernels.results import Audit, AuditedKernel
from layouts.kernels.traced_values import TracedEntry
from layouts.render.text.audit_text import format_path_endpoints
from layouts.render.views.charts import Chart
from layouts.render.views.finding_charts import build_timeline_chart
from layouts.render.views.provenance_charts import build_path_step_chart, build_tile_contents_chart
from layouts.sheets.entries import Entry

CLAIM_PATTERN = re.compile(r"\w+\s*\[[^][]*\]\s*(=|<-|←).*")
ELEMENT_PATTERN = re.compile(r"\w+\s*\[[\d\s,]*\]")
BLOCK_PATTERN = re.compile(r"blocks?\s+\(?(all|[\d\s,]+)\)?")


def require_kernels(audit: Audit) -> None:
    """Raise LayoutError if no kernel of `audit` was compiled."""
    if not audit.kernels:
        raise LayoutError("this needs a compiled kernel; fix the error and save the file")


def require_queries(kernel: AuditedKernel | None) -> ProvenanceQueries:
    """Return the provenance queries of `kernel`.

    Raise LayoutError if it has none, as in a saved audit.
    """
    if kernel is None or kernel.queries is None:
        raise LayoutError("a saved audit cannot be queried; audit the source file")
    return kernel.queries


def build_path_rows(kernel: AuditedKernel, path: DataflowPath) -> list[FindingRow]:
    """Return a list row for each step of `path`. Raise LayoutError if it has no steps."""
    if not path.hops:
        raise LayoutError(f"{path.element}: {path.note}")
    summary = "; ".join(filter(None, [format_path_endpoints(path), path.note]))
    return [
        FindingRow(
            step.span,
            InlineLabel(str(step), step.op, "value", is_prose=True),
            kernel=kernel,
            build_chart=partial(build_path_step_chart, require_queries(kernel), step),
            tile_index=step.tile,
            detail_lines=(f"{path.element}: {step}", summary),
        )
        for step in path.hops
    ]


def trace_element(kernels: Sequence[AuditedKernel], element: str) -> tuple[str, list[FindingRow]]:
    """Return the list title and the rows of the dataflow path of `element`, such as `A[3,17]`.

    The path is traced in the first of `kernels` that has the element's tensor.
    """
    tensor_name = parse_element(element)[0]
    kernel = next(
        (
            candidate
            for candidate in kernels
            if candidate.queries and tensor_name in candidate.queries.tensors
        ),
        kernels[0],
    )
    path = require_queries(kernel).trace_element(element)
    return f"{path.element}, {path.direction}; esc goes back", build_path_rows(kernel, path)


def resolve_cell_target(
    kernel: AuditedKernel | None, result: Result[object], coordinate: tuple[int, ...],
    tile_index: int | None, entry: Entry | None, span: Span,
) -> Span | str:  # fmt: skip
    """Return the source line, or the name of the element, for the cell at `coordinate` of `result`.

    A cell of a shared tile resolves to the element that it contains at `span`. Raise LayoutError if
    the cell has no known target.
    """
    table, target = result.value, None
    if isinstance(table, Chart) and isinstance(
        target := table.get_target(int(table.to_cell_indices(coordinate))), Span
    ):
        return target
    queries = require_queries(kernel)
    if target is None and kernel and tile_index is not None and isinstance(table, Table):
        contents = build_kernel_tile_contents(kernel, tile_index, span)
        if contents.extents == table.extents:
            target = contents.get_target(int(contents.to_cell_indices(coordinate)))
    elif (
        isinstance(table, Tensor)
        and isinstance(entry, TracedEntry)
        and entry.address
        and table.pointer.dtype
    ):
        target = entry.address + table.layout.get_cell(coordinate) * table.pointer.dtype.bits // 8
    if not isinstance(target, int):
        raise LayoutError("the element in this cell is unknown; query one by name, such as A[3,17]")
    return str(queries.tensors.resolve_address(target))


def build_kernel_timeline(kernel: AuditedKernel, finding: Finding | None) -> Chart:
    """Return the timeline chart of the block that `finding` names, or else of the default block."""
    witness = finding.witness if finding else {}
    block = tuple(witness.get("block") or witness.get("blocks", [()])[-1]) or None
    rows, entries, title = require_queries(kernel).build_timeline(block)
    if not entries:
        raise LayoutError("no timeline: the kernel uses neither shared memory nor barriers")
    return build_timeline_chart(rows, entries, finding, title)


def build_kernel_tile_contents(kernel: AuditedKernel, tile_index: int, span: Span) -> Chart:
    """Return a chart of the elements in the shared tile `tile_index` at the line of `span`."""
    return build_tile_contents_chart(require_queries(kernel), tile_index, span)
