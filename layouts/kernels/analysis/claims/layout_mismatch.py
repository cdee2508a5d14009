"""Reconstruction of the layouts with which a tile is written and read, where they differ."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.table import sort_unique
from layouts.formulas.dense_table import DenseTable
from layouts.formulas.inference import infer_layout
from layouts.kernels.analysis.claims.claim import Claim, FactorAddresses
from layouts.kernels.analysis.claims.claim_verifier import ElementVerdicts
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance, TensorOutput
from layouts.kernels.analysis.provenance.polynomial_expansion import (
    Monomial,
    MoveRecord,
    expand_monomials,
    trace_moves,
)
from layouts.kernels.analysis.provenance.tape import MoveOp
from layouts.kernels.analysis.tensor_elements import AllocatedTensor, format_bounding_box
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT, REGION_BITS, SHARED_OFFSET_MASK

_TERM_WINDOW_SIZE, _MAX_SAMPLED_TERMS = 128, 1 << 14
_SWIZZLE_PERIOD_BYTES = 1024  # the period of the widest swizzle


class OperandUse(NamedTuple):
    """A use of the element at `actual_address`, where the claim expects `expected_address`.

    `moves` lead backwards from the use.
    """

    expected_address: int
    actual_address: int
    moves: tuple[MoveRecord, ...]

    @property
    def is_correct(self) -> bool:
        return self.expected_address == self.actual_address

    @property
    def shared_exchange(self) -> tuple[MoveRecord, MoveRecord] | None:
        """The element's last read from shared memory and the write that it observed, or None."""
        pairs = zip(self.moves, self.moves[1:], strict=False)
        return next(
            (pair for pair in pairs if pair[0].op.space == "shared" and pair[1].op.is_write), None
        )

    def drop_last_exchange(self) -> OperandUse:
        """Return this use with only the moves that precede its `shared_exchange`."""
        write = self.shared_exchange and self.shared_exchange[1]
        start = next((index for index, move in enumerate(self.moves, 1) if move is write), 0)
        return self._replace(moves=self.moves[start:])


def _match_factors(expected: FactorAddresses, monomial: Monomial) -> list[OperandUse]:
    """Pair the factors of `monomial` with `expected`. Return [] if their tensors differ."""

    factors = sorted(monomial.factors, key=lambda factor: factor.address >> REGION_BITS)
    expected_addresses = sorted(expected, key=lambda address: address >> REGION_BITS)
    regions = [factor.address >> REGION_BITS for factor in factors]
    if regions != [address >> REGION_BITS for address in expected_addresses]:
        return []
    return [
        OperandUse(address, factor.address, factor.moves)
        for address, factor in zip(expected_addresses, factors, strict=True)
    ]


def is_summed_in_order(actual: Sequence[Monomial], expected: Sequence[FactorAddresses]) -> bool:
    """Return whether `actual` appears to sum its terms in the order of `expected`, as is usual."""
    expected_positions = {
        tuple(sorted(product)): position for position, product in enumerate(expected)
    }
    first_positions = {
        monomial.sorted_addresses: position for position, monomial in reversed([*enumerate(actual)])
    }
    correct_count = sum(
        use.is_correct
        for pair in zip(expected, actual, strict=False)
        for use in _match_factors(*pair)
    )
    is_reordered = any(
        expected_positions.get(key, position) != position
        for key, position in first_positions.items()
    )
    return not is_reordered or 2 * correct_count >= len(actual) * len(expected[0])


def iter_operand_uses(
    actual: Sequence[Monomial], expected: Sequence[FactorAddresses], *, in_order: bool
) -> Iterator[OperandUse]:
    """Yield each factor of `actual` with the element of `expected` that it should be.

    Terms are paired by position if `in_order`, and otherwise by a factor that they have in common.
    """
    product_by_address = {address: product for product in expected for address in product}
    for position, monomial in enumerate(actual):
        candidates = (
            product_by_address[factor.address]
            for factor in monomial.factors
            if factor.address in product_by_address
        )
        expected_product = (
            expected[position] if in_order and position < len(expected) else next(candidates, None)
        )
        yield from _match_factors(expected_product, monomial) if expected_product else ()


def _select_cluster_outputs(
    provenance: KernelProvenance, verdicts: ElementVerdicts, node_id: int
) -> TensorOutput:
    """Return the cells in `verdicts` that the cluster of `node_id` wrote."""
    find_cluster = np.array(provenance.recorder.cluster_first_node_ids).searchsorted
    cluster_mask = find_cluster(verdicts.node_ids, "right") == find_cluster(node_id, "right")
    return TensorOutput(verdicts.cell_indices[cluster_mask], verdicts.node_ids[cluster_mask])


def _iter_representative_cells(
    provenance: KernelProvenance, claim: Claim, verdicts: ElementVerdicts, node_id: int, region: int
) -> Iterator[tuple[int, int]]:
    """Return pairs of cell index and node id for cells that the cluster of `node_id` wrote.

    There is one cell for each group of cells that require the same elements of `region`.
    """
    cell_indices, node_ids = _select_cluster_outputs(provenance, verdicts, node_id)
    first_indices = np.unique(claim.compute_group_keys(cell_indices, region), return_index=True)[1]
    return zip(cell_indices[first_indices].tolist(), node_ids[first_indices].tolist(), strict=True)


def is_required_in_cluster(
    provenance: KernelProvenance,
    claim: Claim,
    verdicts: ElementVerdicts,
    node_id: int,
    address: int,
) -> bool:
    """Return whether `claim` requires `address` for any cell in the cluster of `node_id`."""
    region = address >> REGION_BITS
    return any(
        address in claim.compute_expected_addresses(cell_index, region)
        for cell_index, _ in _iter_representative_cells(
            provenance, claim, verdicts, node_id, region
        )
    )


def collect_cluster_uses(
    provenance: KernelProvenance,
    claim: Claim,
    verdicts: ElementVerdicts,
    node_id: int,
    region: int,
    term_index: int | None,
) -> list[OperandUse]:
    """Return uses of elements of `region` by the cells that the cluster of `node_id` wrote.

    Only a window of each sum around `term_index` is expanded. If `term_index` is None, the sums are
    not in order, and terms are paired by a common factor.
    """
    start = (term_index or 0) // _TERM_WINDOW_SIZE * _TERM_WINDOW_SIZE
    window = slice(start, start + _TERM_WINDOW_SIZE)
    operand_uses, term_count = list[OperandUse](), 0
    for cell_index, cell_node_id in _iter_representative_cells(
        provenance, claim, verdicts, node_id, region
    ):
        actual, expected = (
            expand_monomials(provenance, cell_node_id, window),
            claim.expand_products(cell_index),
        )
        cell_uses = iter_operand_uses(
            actual,
            expected if term_index is None else expected[window],
            in_order=term_index is not None,
        )
        operand_uses += (use for use in cell_uses if use.actual_address >> REGION_BITS == region)
        if (term_count := term_count + max(len(actual), 2)) >= _MAX_SAMPLED_TERMS:
            break
    return operand_uses


def find_misplaced_outputs(
    provenance: KernelProvenance, claim: Claim, verdicts: ElementVerdicts, node_id: int
) -> list[OperandUse]:
    """Return a use for each cell in the cluster of `node_id` that holds some cell's correct value.

    The output is treated as a copy: `expected_address` is the cell that was written, and
    `actual_address` the cell to which its value belongs.
    """
    cell_indices, node_ids = _select_cluster_outputs(provenance, verdicts, node_id)
    addresses = claim.output.compute_addresses(
        claim.output.compute_coordinates(cell_indices)
    ).tolist()
    address_by_hash = dict(
        zip(claim.compute_expected_hashes(cell_indices).tolist(), addresses, strict=True)
    )
    outputs = zip(
        addresses, node_ids.tolist(), provenance.polynomial_hashes[node_ids].tolist(), strict=True
    )
    matches = [output for output in outputs if output[2] in address_by_hash][:_MAX_SAMPLED_TERMS]
    return [
        OperandUse(
            address, address_by_hash[output_hash], trace_moves(provenance, output_node_id)[0]
        )
        for address, output_node_id, output_hash in matches
    ]


class LayoutMismatch(NamedTuple):
    """The offsets at which the elements of a box of `tensor` are written, and are read.

    The box starts at `corner`, and has the shape of the two arrays.
    """

    tensor: AllocatedTensor
    corner: tuple[int, ...]
    write_offsets: AddressArray
    read_offsets: AddressArray

    def infer_layouts(self) -> tuple[Layout, Layout]:
        """Return the writer's and the reader's layout, or raise LayoutError if either has none."""
        write_table = DenseTable(self.write_offsets.squeeze())
        return infer_layout(write_table), infer_layout(DenseTable(self.read_offsets.squeeze()))

    def format_box(self) -> str:
        """Format the box, such as 'A[0..31,0..7]'."""
        box_coordinates = np.indices(self.write_offsets.shape).reshape(len(self.corner), -1)
        return format_bounding_box(self.tensor.name, [*map(np.add, box_coordinates, self.corner)])

    def remap_addresses(self, addresses: AddressArray) -> AddressArray:
        """Return, for each of `addresses`, the element that the reader expects at its write offset.

        The reader would receive that element if every box were written with the layout with which
        it is read. Addresses outside `tensor` are unchanged.
        """
        cell_indices, box_shape = (
            self.tensor.compute_cell_indices(addresses),
            self.write_offsets.shape,
        )
        coordinates = self.tensor.compute_coordinates(np.maximum(cell_indices, 0))
        box_coordinates = [
            (indices - corner_index) % extent
            for indices, corner_index, extent in zip(
                coordinates, self.corner, box_shape, strict=True
            )
        ]
        sort_order = np.argsort(self.read_offsets.ravel())
        box_indices = sort_order.take(
            self.read_offsets.ravel()[sort_order].searchsorted(
                self.write_offsets[tuple(box_coordinates)]
            ),
            mode="clip",
        )
        remapped = [
            indices - old_indices + new_indices
            for indices, old_indices, new_indices in zip(
                coordinates, box_coordinates, np.unravel_index(box_indices, box_shape), strict=True
            )
        ]
        return np.where(cell_indices < 0, addresses, self.tensor.compute_addresses(remapped))


def _count_shared_writes(moves: Sequence[MoveRecord]) -> int:
    return sum(move.op.is_write and move.op.space == "shared" for move in moves)


def collect_shared_writes(provenance: KernelProvenance, use: OperandUse) -> list[tuple[int, int]]:
    """Return (global address, shared address) for each element written to the tile of `use`.

    Only elements of the same tensor are included. Several source lines may fill one tile. Writes to
    another tile on the element's path are distinguished by the number of shared writes before them.
    """
    assert use.shared_exchange
    write, writes = use.shared_exchange[1], list[tuple[int, int]]()
    write_depth = _count_shared_writes(use.moves)
    for node_range, op in provenance.tape.ops:
        if (
            isinstance(op, MoveOp)
            and op.cluster is write.op.cluster
            and op.is_write
            and op.space == "shared"
        ):
            input_addresses = provenance.input_addresses[node_range]
            element_mask = (input_addresses >> REGION_BITS == use.actual_address >> REGION_BITS) & (
                op.addresses >> CTA_RANK_SHIFT == write.address >> CTA_RANK_SHIFT
            )
            first_node_id = node_range.start + int(element_mask.argmax())
            if element_mask.any() and write_depth == _count_shared_writes(
                trace_moves(provenance, first_node_id)[0]
            ):
                writes += zip(
                    input_addresses[element_mask].tolist(),
                    op.addresses[element_mask].tolist(),
                    strict=True,
                )
    return writes


def _map_first_offsets(tensor: AllocatedTensor, pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Return the first shared offset of each cell, from `pairs` of global and shared addresses."""
    global_addresses, shared_addresses = np.array(pairs[::-1]).T
    return dict(
        zip(
            tensor.compute_cell_indices(global_addresses).tolist(),
            (shared_addresses & SHARED_OFFSET_MASK).tolist(),
            strict=True,
        )
    )


def find_layout_mismatch(
    tensor: AllocatedTensor,
    use: OperandUse,
    cluster_uses: Sequence[OperandUse],
    shared_writes: Sequence[tuple[int, int]],
) -> LayoutMismatch | None:
    """Return the largest box around `use` that is written and read with two different layouts.

    Both offset tables must be layouts, and no offset may be written twice. A smaller box wins if
    its write layout has fewer modes. Return None if there is no such box.
    """
    shared_reads = [
        (other_use, exchange[0].address)
        for other_use in cluster_uses
        if (exchange := other_use.shared_exchange)
    ]
    if not shared_reads:
        return None
    observed_writes = [(other.actual_address, address) for other, address in shared_reads]
    write_offsets = _map_first_offsets(tensor, [*shared_writes, *observed_writes])
    read_offsets = _map_first_offsets(
        tensor, [(other.expected_address, address) for other, address in shared_reads]
    )
    coordinate = np.ravel(
        tensor.compute_coordinates(tensor.compute_cell_indices(np.array([use.expected_address])))
    )
    read_coordinates = np.array(tensor.compute_coordinates(np.array([*read_offsets])))
    lower_bounds, box_shape = read_coordinates.min(axis=1), np.ptp(read_coordinates, axis=1) + 1
    best, best_mode_count = None, math.inf
    while box_shape.prod() > max(3, 0 if best is None else best.write_offsets.size // 5):
        corner = lower_bounds + (coordinate - lower_bounds) // box_shape * box_shape
        grid = np.ix_(*map(range, corner, corner + box_shape))
        cell_indices = np.ravel_multi_index(grid, tensor.extents, mode="clip").ravel().tolist()
        tables = np.array(
            [
                [offset_by_cell.get(cell_index, -1) for cell_index in cell_indices]
                for offset_by_cell in (write_offsets, read_offsets)
            ]
        )
        is_tile = tables.min() >= 0 and len(sort_unique(tables[0])) == len(cell_indices)
        differs, min_offset = is_tile and (tables[0] != tables[1]).any(), int(tables.min())
        # Async units swizzle absolute addresses, so an unaligned tile starts inside the pattern.
        for base_offset in (
            dict.fromkeys((min_offset, min_offset & -_SWIZZLE_PERIOD_BYTES)) if differs else ()
        ):
            offsets = ((tables - base_offset) * 8 // tensor.element_bits).reshape(2, *box_shape)
            mismatch = LayoutMismatch(tensor, tuple(corner.tolist()), *offsets)
            with contextlib.suppress(LayoutError):
                # A smaller box is better only if it drops a mode, such as the pipeline stage.
                if (mode_count := len(mismatch.infer_layouts()[0].leaves)) < best_mode_count:
                    best, best_mode_count = mismatch, mode_count
                break
        widest_mode = len(box_shape) - 1 - int(box_shape[::-1].argmax())
        box_shape[widest_mode] = 1 << (int(box_shape[widest_mode]) - 1).bit_length() - 1
    return best
