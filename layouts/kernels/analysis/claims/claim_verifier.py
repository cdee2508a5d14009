"""Verification of a claim against the provenance of each cell that a kernel writes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layouts.core.arrays import BoolArray, IndexArray, NodeIds
from layouts.core.table import IntArray
from layouts.kernels.analysis.claims.claim import Claim
from layouts.kernels.analysis.coverage import CheckOutcome
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance, TensorOutput
from layouts.kernels.analysis.provenance.polynomial_expansion import trace_moves
from layouts.kernels.analysis.provenance.tape import ElementwiseOp
from layouts.kernels.analysis.provenance.value_flags import NON_POLYNOMIAL, OPAQUE, UNINITIALIZED

VERDICT_MATCH, VERDICT_UNKNOWN, VERDICT_MISMATCH = range(3)
# Qualifies every passed claim and every inferred formula.
ARITHMETIC_NOTE = "constants and signs were ignored"


class ElementVerdicts(NamedTuple):
    """The node id and the verdict of each written cell that a claim covers, by cell index."""

    cell_indices: IndexArray
    node_ids: NodeIds
    codes: IntArray


@dataclass(frozen=True)
class ClaimResult:
    """The outcome of the claim `text` about the output `tensor`.

    `cells` of its `total` cells were checked, `mismatches` of those differ, and `first` is the
    coordinate of the first that does. `message` says why it did not pass. The fields are JSON keys.
    """

    text: str
    status: CheckOutcome
    cells: int = 0
    mismatches: int = 0
    first: tuple[int, ...] | None = None
    total: int = 0
    tensor: str = ""
    message: str | None = None
    notes: tuple[str, ...] = field(default=())

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "status": self.status,
            "cells": self.cells,
            "mismatches": self.mismatches,
            "first": self.first and [*self.first],
            "total": self.total,
            "tensor": self.tensor,
            "message": self.message,
            "notes": [*self.notes],
        }


def compare_dependency_sets(
    provenance: KernelProvenance, claim: Claim, cell_indices: IndexArray, node_ids: NodeIds
) -> BoolArray:
    """Return a mask of the `cell_indices` whose dependencies differ from those `claim` requires."""
    mismatch_mask = np.zeros(len(cell_indices), bool)
    regions = sorted({*provenance.input_regions, *claim.input_regions})
    for region in regions if len(cell_indices) else ():
        sets = provenance.get_dependency_sets(region)
        _, first_indices, group_indices = np.unique(
            claim.compute_group_keys(cell_indices, region), return_index=True, return_inverse=True
        )
        pairs, pair_indices = np.unique(
            group_indices << 32 | sets.set_ids[node_ids], return_inverse=True
        )
        expected_addresses = claim.compute_singleton_addresses(cell_indices[first_indices], region)
        set_ids = (pairs & 0xFFFFFFFF).astype(np.int32)
        if expected_addresses is not None:
            mismatch_mask |= (
                sets.get_singleton_addresses(set_ids) != expected_addresses[pairs >> 32]
            )[pair_indices]
            continue
        expected_sets = [
            sets.intern_addresses(claim.compute_expected_addresses(cell_index, region))
            for cell_index in cell_indices[first_indices].tolist()
        ]
        actual_sets = zip(sets.get_members(set_ids.tolist()), (pairs >> 32).tolist(), strict=True)
        mismatch_mask |= np.array(
            [members is not expected_sets[group_index] for members, group_index in actual_sets]
        )[pair_indices]
    return mismatch_mask


def _has_permuted_bytes(provenance: KernelProvenance, node_id: int) -> bool:
    """Return whether the value of `node_id` was assembled from bytes at the wrong byte indices."""
    op = trace_moves(provenance, node_id)[1]
    return isinstance(op, ElementwiseOp) and op.kind == "permuted"


def compute_verdicts(
    provenance: KernelProvenance, claim: Claim, polynomial_hashes: IntArray | None = None
) -> ElementVerdicts:
    """Return the verdict on each written cell that `claim` covers.

    An exact claim is compared by polynomial hash, using `polynomial_hashes` instead of the recorded
    ones if given. A `<-` claim or a non-polynomial cell is compared by dependency sets.
    """
    empty = np.zeros(0, np.int64)
    cell_indices, node_ids = provenance.outputs.get(claim.output.name, TensorOutput(empty, empty))
    covered_mask = claim.compute_positions(cell_indices) >= 0
    cell_indices, node_ids = cell_indices[covered_mask], node_ids[covered_mask]
    value_flags = provenance.value_flags[node_ids]
    codes = np.full(len(cell_indices), VERDICT_MATCH, np.int8)
    set_check_mask = (value_flags & NON_POLYNOMIAL > 0) | (not claim.is_exact)
    if claim.is_exact and len(cell_indices):
        actual_hashes = (
            provenance.polynomial_hashes if polynomial_hashes is None else polynomial_hashes
        )
        codes[actual_hashes[node_ids] != claim.compute_expected_hashes(cell_indices)] = (
            VERDICT_MISMATCH
        )
    mismatch_mask = compare_dependency_sets(
        provenance, claim, cell_indices[set_check_mask], node_ids[set_check_mask]
    )
    codes[set_check_mask] = np.where(
        mismatch_mask, VERDICT_MISMATCH, VERDICT_UNKNOWN if claim.is_exact else VERDICT_MATCH
    )
    unknown_indices = np.flatnonzero(codes == VERDICT_UNKNOWN)
    if len(unknown_indices) and _has_permuted_bytes(provenance, int(node_ids[unknown_indices[0]])):
        is_permuted = [_has_permuted_bytes(provenance, int(node_ids[i])) for i in unknown_indices]
        codes[unknown_indices[is_permuted]] = VERDICT_MISMATCH
    codes[value_flags & UNINITIALIZED > 0] = VERDICT_MISMATCH
    codes[value_flags & OPAQUE > 0] = VERDICT_UNKNOWN
    if claim.output.region in provenance.recorder.atomic_regions and not provenance.is_complete:
        # unrecorded blocks may add the missing terms
        codes[codes == VERDICT_MISMATCH] = VERDICT_UNKNOWN
    return ElementVerdicts(cell_indices, node_ids, codes)


def find_first_mismatch(
    provenance: KernelProvenance, claim: Claim, verdicts: ElementVerdicts
) -> tuple[int, ...] | None:
    """Return the coordinate of the first cell that violates `claim`, or None.

    A cell that is never written is a mismatch, but only if the whole grid was recorded.
    """
    positions = claim.compute_positions(verdicts.cell_indices)
    candidates = positions[verdicts.codes == VERDICT_MISMATCH][:1].tolist()
    if provenance.is_complete and len(positions) < claim.cell_count:
        candidates.append(int(np.argmax(np.append(positions != np.arange(len(positions)), True))))
    return claim.get_coordinate(min(candidates)) if candidates else None
