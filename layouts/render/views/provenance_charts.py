"""Charts of provenance: claim verdicts, dataflow steps, tile contents and thread accesses."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.core.table import IntArray
from layouts.hardware.tmem import TMEM_LANE_COUNT
from layouts.kernels.analysis.claims.claim import Claim, ParsedClaim
from layouts.kernels.analysis.claims.claim_verifier import (
    VERDICT_MATCH,
    VERDICT_MISMATCH,
    VERDICT_UNKNOWN,
)
from layouts.kernels.analysis.provenance.dataflow_paths import PathStep
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance
from layouts.kernels.analysis.provenance.polynomial_expansion import expand_monomials
from layouts.kernels.analysis.provenance.tile_contents import (
    UNINITIALIZED_NODE,
    compute_tile_contents,
    find_thread_accesses,
)
from layouts.kernels.analysis.provenance.value_flags import (
    INPUT_DATA,
    NON_POLYNOMIAL,
    OPAQUE,
    UNINITIALIZED,
)
from layouts.kernels.analysis.tensor_elements import (
    AllocatedTensor,
    TensorElement,
    has_element_type,
)
from layouts.kernels.queries import ProvenanceQueries
from layouts.kernels.simulator.memory_map import SHARED_OFFSET_MASK
from layouts.render.views import palette
from layouts.render.views.base import DIFFERENCE_MARKER, EMPTY_LABEL
from layouts.render.views.charts import Chart, ChartCell
from layouts.render.views.finding_charts import format_element_name

_VERDICT_UNCHECKED = VERDICT_MISMATCH + 1
_VERDICT_LABELS = {
    VERDICT_MATCH: "✓",
    VERDICT_UNKNOWN: "?",
    VERDICT_MISMATCH: "✗",
    _VERDICT_UNCHECKED: EMPTY_LABEL,
}
_VERDICT_COLOR_IDS = np.array(
    [palette.HIGHLIGHT_COLOR, palette.MUTED_COLOR, palette.ERROR_COLOR, palette.NO_COLOR]
)
_VERDICT_DESCRIPTIONS = {
    VERDICT_MATCH: "matches the claim",
    VERDICT_UNKNOWN: "unknown",
    VERDICT_MISMATCH: "MISMATCH",
    _VERDICT_UNCHECKED: "not checked",
}


def _format_product(
    resolve_address: Callable[[int], TensorElement], addresses: tuple[int, ...]
) -> str:
    """Return the product of the elements at `addresses`, or `a constant` if there are none."""
    return " * ".join(str(resolve_address(address)) for address in addresses) or "a constant"


def describe_node(provenance: KernelProvenance, node_id: int) -> str:
    """Return the first two terms of the value of `node_id`, or why it is not a sum of products."""
    flags = provenance.value_flags[node_id]
    if not flags & INPUT_DATA:
        return "a constant" if flags else "zero"
    if flags & (NON_POLYNOMIAL | OPAQUE | UNINITIALIZED):
        return "an uninitialised value" if flags & UNINITIALIZED else "a non-polynomial value"
    terms = [
        _format_product(provenance.tensors.resolve_address, monomial.sorted_addresses)
        for monomial in expand_monomials(provenance, node_id, slice(3))
    ]
    return " + ".join(terms[:2]) + " + ..." * (len(terms) > 2)


def _describe_term_differences(
    provenance: KernelProvenance, claim: Claim, cell: int, node_id: int
) -> list[str]:
    """Return a line for the extra terms of `node_id`, and one for the terms that it lacks.

    The expected terms are those of `claim` at `cell`. The result is empty unless both sides are
    sums of products.
    """
    if not claim.is_exact or provenance.value_flags[node_id] & (
        NON_POLYNOMIAL | OPAQUE | UNINITIALIZED
    ):
        return []
    actual = Counter(
        monomial.sorted_addresses for monomial in expand_monomials(provenance, node_id)
    )
    expected = Counter(tuple(sorted(product)) for product in claim.expand_products(cell))
    differences = ("unexpected", actual - expected), ("missing", expected - actual)
    return [
        f"{kind} term {_format_product(provenance.tensors.resolve_address, next(iter(terms)))}"
        + (f" and {terms.total() - 1:,} more" if terms.total() > 1 else "")
        for kind, terms in differences
        if terms
    ]


def build_claim_chart(queries: ProvenanceQueries, parsed_claim: ParsedClaim) -> Chart:
    """Return a chart of the output tensor of `parsed_claim`, with a verdict for each element.

    A claimed element that was not written is a mismatch only if the provenance is complete.
    """
    claim, (stored_cells, node_ids, verdicts) = queries.compute_element_verdicts(parsed_claim)
    tensor, provenance = claim.output, queries.slicer.provenance
    unwritten_verdict = VERDICT_MISMATCH if provenance.is_complete else _VERDICT_UNCHECKED
    padded_cells, padded_verdicts = (
        np.append(stored_cells, limits.INT64_MAX),
        np.append(verdicts, np.int8(unwritten_verdict)),
    )

    def get_verdicts(cells: IntArray) -> IntArray:
        """Return the verdict code of each of `cells`."""
        positions, is_claimed = (
            padded_cells.searchsorted(cells),
            claim.compute_positions(cells.ravel()).reshape(cells.shape) >= 0,
        )
        return np.asarray(
            np.where(
                padded_cells[positions] == cells,
                padded_verdicts[positions],
                np.where(is_claimed, unwritten_verdict, _VERDICT_UNCHECKED),
            )
        )

    def find_node_id(cell: int) -> int | None:
        """Return the tape node stored to `cell`, or None if nothing wrote it."""
        position = int(padded_cells.searchsorted(cell))
        return int(node_ids[position]) if padded_cells[position] == cell else None

    @functools.cache
    def get_expected_products(cell: int) -> list[tuple[int, ...]]:
        """Return the first two products that the claim expects at `cell`."""
        return claim.expand_products(cell)[:2]

    def get_labels(cells: IntArray) -> list[str]:
        """Return the labels of `cells`.

        A mismatch that is a copy of one input element shows that element and the expected terms.
        """
        cell_verdicts = get_verdicts(cells)
        mismatches = (
            (cell, find_node_id(cell)) for cell in cells[cell_verdicts == VERDICT_MISMATCH].tolist()
        )
        actual_addresses = {
            cell: address
            for cell, node_id in mismatches
            if node_id and (address := int(provenance.input_addresses[node_id]))
        }
        factors = (
            address
            for cell in actual_addresses
            for product in get_expected_products(cell)
            for address in product
        )
        resolve_address = provenance.tensors.resolve_addresses(
            [*actual_addresses.values(), *factors]
        ).__getitem__

        def format_label(cell: int, verdict: int) -> str:
            if cell not in actual_addresses:
                return _VERDICT_LABELS[verdict]
            terms = " + ".join(
                _format_product(resolve_address, product) for product in get_expected_products(cell)
            )
            return f"{resolve_address(actual_addresses[cell])}{DIFFERENCE_MARKER}{terms}"

        return [*map(format_label, cells.tolist(), cell_verdicts.tolist())]

    def describe_cell(cell: int) -> list[str]:
        verdict, node_id, element = (
            int(get_verdicts(np.array([cell]))[0]),
            find_node_id(cell),
            tensor.get_element(cell),
        )
        if node_id is None:
            return [
                f"{element}   {_VERDICT_DESCRIPTIONS[verdict]}"
                + ": never written" * (verdict == VERDICT_MISMATCH)
            ]
        differences = (
            _describe_term_differences(provenance, claim, cell, node_id)
            if verdict == VERDICT_MISMATCH
            else []
        )
        return [
            f"{element} = {describe_node(provenance, node_id)}   {_VERDICT_DESCRIPTIONS[verdict]}",
            *differences,
        ]

    mismatched_cells = stored_cells[verdicts == VERDICT_MISMATCH]
    if (
        unwritten_verdict == VERDICT_MISMATCH
        and len(stored_cells) < claim.cell_count <= limits.MAX_EXPORT_CELLS
    ):
        mismatched_cells = np.flatnonzero(
            get_verdicts(np.arange(np.prod(tensor.extents))) == VERDICT_MISMATCH
        )
    return Chart(
        "check",
        claim.text,
        tensor.extents,
        lambda cells: _VERDICT_COLOR_IDS[get_verdicts(cells)],
        get_labels,
        describe_cell,
        legend="F3: next mismatch; enter: trace the element",
        focus_cells=mismatched_cells,
        get_target=lambda cell: tensor.get_element(cell).address,
    )


def _find_tensor(
    queries: ProvenanceQueries, tile_index: int | None, name: str | None
) -> AllocatedTensor | None:
    """Return shared tensor `tile_index`, or the global tensor `name` if `tile_index` is None.

    The result is None if the tensor or its elements are unknown.
    """
    if tile_index is None:
        return queries.tensors.get_tensor(name) if name and name in queries.tensors else None
    allocation = queries.symbolizer.tensor_resolver.allocations[tile_index]
    return AllocatedTensor(allocation) if allocation and has_element_type(allocation) else None


def _build_tensor_chart(
    name: str, tensor: AllocatedTensor, chart_cells: dict[int, ChartCell], legend: str
) -> Chart:
    """Return a chart of the offsets of `tensor`, with `chart_cells` drawn over them."""

    def get_target(cell: int) -> int | None:
        return tensor.get_element(cell).address if tensor.allocation.space == "global" else None

    layout = tensor.allocation.layout
    return Chart.from_cells(
        name,
        f"{tensor.name} {layout.text}",
        tensor.extents,
        chart_cells,
        legend=legend,
        layout=layout,
        get_target=get_target,
    )


def build_path_step_chart(queries: ProvenanceQueries, step: PathStep) -> Chart | None:
    """Return a chart of the tensor that `step` accesses, with the accessed cells marked.

    The result is None if `step` has no cells. Without a known tensor, tensor memory is shown.
    """
    tensor = _find_tensor(queries, step.tile, step.tensor)
    if not step.cells:
        return None
    shape = (
        tensor.extents if tensor else (TMEM_LANE_COUNT, max(column for _, column in step.cells) + 1)
    )
    chart_cells = {
        int(np.ravel_multi_index(coordinate, shape)): ChartCell(
            "●{}",
            palette.HIGHLIGHT_COLOR,
            f"{step.op} {step.action} {format_element_name(step.tensor, coordinate)}",
        )
        for coordinate in step.cells
    }
    legend = "● on the dataflow path"
    return (
        _build_tensor_chart("dataflow", tensor, chart_cells, legend)
        if tensor
        else Chart.from_cells("dataflow", "tensor memory", shape, chart_cells, legend=legend)
    )


def build_tile_contents_chart(queries: ProvenanceQueries, tile_index: int, span: Span) -> Chart:
    """Return a chart of the value in each cell of shared tensor `tile_index` at `span`."""
    provenance = queries.slicer.provenance
    if not (tensor := _find_tensor(queries, tile_index, None)) or not provenance.clusters:
        raise LayoutError("the layout or the address of this shared tensor is unknown")
    node_ids = compute_tile_contents(provenance, tensor, span)
    addresses = provenance.input_addresses[np.maximum(node_ids, 0)]

    def get_labels(cells: IntArray) -> list[str]:
        elements = provenance.tensors.resolve_addresses(cell_addresses := addresses[cells].tolist())
        fallback_labels = (
            {UNINITIALIZED_NODE: EMPTY_LABEL, 0: "0"}.get(node_id, "Σ")
            for node_id in node_ids[cells].tolist()
        )
        return [
            str(elements[address]) if address else fallback
            for address, fallback in zip(cell_addresses, fallback_labels, strict=True)
        ]

    def get_color_ids(cells: IntArray) -> IntArray:
        cell_addresses = addresses[cells]
        return np.where(
            cell_addresses > 0,
            palette.map_to_categories(cell_addresses // 16 + (cell_addresses >> 40)),
            np.where(node_ids[cells] > 0, palette.MUTED_COLOR, palette.NO_COLOR),
        )

    def describe_cell(cell: int) -> list[str]:
        element, node_id = tensor.get_element(cell), int(node_ids[cell])
        return [
            f"{element} is uninitialised"
            if node_id == UNINITIALIZED_NODE
            else f"{element} = {describe_node(provenance, node_id)}"
        ]

    def get_target(cell: int) -> int | None:
        """Return the address of the input element in `cell`.

        For a computed value, return the address of the first output element that depends on it.
        """
        if addresses[cell] or node_ids[cell] <= 0:
            return int(addresses[cell]) or None
        return queries.slicer.find_output_address(int(node_ids[cell]))

    return Chart(
        "contents",
        f"{tensor.name} at line {span.line}",
        tensor.extents,
        get_color_ids,
        get_labels,
        describe_cell,
        legend=f"Σ computed, {EMPTY_LABEL} uninitialised; enter: trace the element",
        layout=tensor.allocation.layout,
        get_target=get_target,
    )


def build_thread_chart(queries: ProvenanceQueries, thread: int, span: Span) -> Chart:
    """Return a chart of the cells that `thread` accesses on the line of `span`, in access order."""
    provenance = queries.slicer.provenance
    if not provenance.clusters or not (access := find_thread_accesses(provenance, thread, span)):
        raise LayoutError(f"line {span.line} accesses no shared or global memory in this block")
    move, addresses = access
    if not len(addresses):
        raise LayoutError(f"thread {thread} accesses no memory on line {span.line}")
    first_address = int(addresses[0])
    tile_index = (
        queries.symbolizer.tensor_resolver.find_containing_tensor(
            move.instruction, range(first_address, first_address + 1)
        )
        if move.space == "shared"
        else None
    )
    if not (
        tensor := _find_tensor(
            queries, tile_index, queries.tensors.resolve_address(first_address).name
        )
    ):
        raise LayoutError(f"the layout of the tensor accessed on line {span.line} is unknown")
    cells = tensor.compute_cell_indices(
        addresses & SHARED_OFFSET_MASK if move.space == "shared" else addresses
    )
    ordered_cells = [*dict.fromkeys(cells[cells >= 0].tolist())]
    chart_cells = {
        cell: ChartCell(
            f"V{value_index}",
            palette.HIGHLIGHT_COLOR,
            f"{tensor.get_element(cell)} is value {value_index} of thread {thread}",
        )
        for value_index, cell in enumerate(ordered_cells)
    }
    return _build_tensor_chart(
        "thread",
        tensor,
        chart_cells,
        f"elements of thread {thread} on line {span.line}, in access order",
    )
