"""The exact set of one tensor's elements on which each tape node depends.

A set is an integer id: a single element, or the union of two earlier sets. The cells of a tile that
depend on the same row share one id, so a matrix product has far fewer sets than cells.
"""

from __future__ import annotations

import functools

import numpy as np

from layouts.core.arrays import AddressArray, BoolArray
from layouts.core.table import IntArray, sort_unique
from layouts.kernels.analysis.provenance.tape import ElementwiseOp, InputOp, MatmulOp, MoveOp, Tape
from layouts.kernels.analysis.provenance.value_flags import INPUT_DATA
from layouts.kernels.simulator.memory_map import REGION_BITS


class DependencySets:
    """Each node's dependencies among the input elements in one `region` of global memory.

    `set_ids` has the set of each node, and 0 is the empty set. Atomic targets are not counted as
    inputs.
    """

    def __init__(self, tape: Tape, value_flags: IntArray, region: int) -> None:
        input_addresses = [
            np.where(op.addresses >> REGION_BITS == region, op.addresses, 0).ravel()
            for _, op in tape.ops
            if isinstance(op, InputOp) and not op.is_atomic_target
        ]
        self._addresses = sort_unique(np.concatenate([[0], *input_addresses]))
        self._union_ids: dict[int, int] = {}
        self._members_by_id: dict[int, AddressArray] = {}
        self._interned_sets: dict[bytes, AddressArray] = {}
        set_ids, remaining_inputs = np.zeros(tape.node_count, np.int32), iter(input_addresses)
        for node_range, op in tape.ops:
            if isinstance(op, MoveOp):
                set_ids[node_range] = set_ids[op.source_node_ids]
            elif isinstance(op, InputOp) and not op.is_atomic_target:
                set_ids[node_range] = np.searchsorted(self._addresses, next(remaining_inputs))
            elif isinstance(op, MatmulOp):
                factors = (
                    (set_ids[op.a], value_flags[op.a] > 0),
                    (set_ids[op.b], value_flags[op.b] > 0),
                )
                set_ids[node_range] = self._compute_unions(
                    self._compute_matmul_sets(*factors), set_ids[op.c]
                ).ravel()
            elif isinstance(op, ElementwiseOp):
                data_mask = value_flags[node_range] & INPUT_DATA
                operand_sets = np.broadcast_arrays(*(set_ids[operand] for operand in op.operands))
                set_ids[node_range] = functools.reduce(
                    self._compute_unions,
                    (operand_ids.ravel() * data_mask for operand_ids in operand_sets),
                )
        self.set_ids = set_ids

    def _compute_unions(self, left_ids: IntArray, right_ids: IntArray) -> IntArray:
        """Return the set ids of the elementwise unions of `left_ids` and `right_ids`."""
        low_ids, high_ids = np.minimum(left_ids, right_ids), np.maximum(left_ids, right_ids)
        if (distinct_mask := (low_ids > 0) & (low_ids != high_ids)).any():
            keys = high_ids[distinct_mask].astype(np.int64) << 32 | low_ids[distinct_mask]
            unique_keys, inverse_indices = np.unique(keys, return_inverse=True)
            union_ids, first_union_id = self._union_ids, len(self._addresses)
            result_ids = [
                union_ids.setdefault(key, first_union_id + len(union_ids))
                for key in unique_keys.tolist()
            ]
            high_ids[distinct_mask] = np.array(result_ids)[inverse_indices]
        return high_ids

    def _reduce_last_axis(self, set_ids: IntArray) -> IntArray:
        """Return the unions of `set_ids` along the last axis."""
        while (count := set_ids.shape[-1]) > 1:
            set_ids = self._compute_unions(
                set_ids[..., : count - count // 2], set_ids[..., count // 2 :]
            )
        return set_ids[..., 0]

    def _compute_factor_sets(self, set_ids: IntArray, other_nonzero_mask: BoolArray) -> IntArray:
        """Return one matmul operand's dependencies, by [batch, its row, the other operand's row].

        An element that is multiplied by zero, where `other_nonzero_mask` is false, is excluded.
        """
        if not set_ids.any() or other_nonzero_mask.all():
            return (
                self._reduce_last_axis(set_ids)[:, :, None] if set_ids.any() else set_ids[:, :, :1]
            )
        distinct_masks, inverse_indices = np.unique(
            other_nonzero_mask.reshape(-1, other_nonzero_mask.shape[2]), axis=0, return_inverse=True
        )
        row_set_ids = self._reduce_last_axis(set_ids[:, :, None] * distinct_masks)
        return np.take_along_axis(
            row_set_ids, inverse_indices.reshape(len(other_nonzero_mask), 1, -1), 2
        )

    def _compute_matmul_sets(
        self, a: tuple[IntArray, BoolArray], b: tuple[IntArray, BoolArray]
    ) -> IntArray:
        """Return the set ids of the product of `a` and `b`, each (set ids, nonzero mask)."""
        a_set_ids, b_set_ids = (
            self._compute_factor_sets(a[0], b[1]),
            self._compute_factor_sets(b[0], a[1]).swapaxes(1, 2),
        )
        shape = *a[0].shape[:2], b[0].shape[1]
        return np.broadcast_to(self._compute_unions(a_set_ids, b_set_ids), shape)

    def get_singleton_addresses(self, set_ids: IntArray) -> AddressArray:
        """Return the only address in each of `set_ids`: 0 if empty, -1 if it has several."""
        return np.where(
            set_ids < len(self._addresses), self._addresses.take(set_ids, mode="clip"), -1
        )

    def intern_addresses(self, addresses: AddressArray) -> AddressArray:
        """Return the canonical array equal to `addresses`, so that sets compare by identity."""
        key = addresses.tobytes()
        return self._interned_sets.setdefault(key, np.frombuffer(key, np.int64))

    def get_members(self, set_ids: list[int]) -> list[AddressArray]:
        """Return the sorted addresses in each of `set_ids`, as interned arrays."""
        first_union_id, union_keys = len(self._addresses), [*self._union_ids]
        use_counts, pending = dict.fromkeys(set_ids, 2), [*set_ids]
        while pending:
            if (set_id := pending.pop()) >= first_union_id and set_id not in self._members_by_id:
                for child_id in divmod(union_keys[set_id - first_union_id], 1 << 32):
                    pending += () if child_id in use_counts else [child_id]
                    use_counts[child_id] = use_counts.get(child_id, 0) + 1
        # Only the requested sets, and those that are used more than once, are cached.
        for set_id in sorted(
            candidate_id
            for candidate_id, use_count in use_counts.items()
            if use_count > 1 and candidate_id >= first_union_id
        ):
            leaves, cached_sets, pending = [], {}, [set_id]
            while pending:
                if (child_id := pending.pop()) in self._members_by_id:
                    cached_sets[id(self._members_by_id[child_id])] = self._members_by_id[child_id]
                elif child_id < first_union_id:
                    leaves.append(child_id)
                else:
                    pending += divmod(union_keys[child_id - first_union_id], 1 << 32)
            self._members_by_id[set_id] = self._merge_members(
                self._addresses[leaves], [*cached_sets.values()]
            )
        return [
            self._members_by_id[candidate_id]
            if candidate_id >= first_union_id
            else self.intern_addresses(
                self._addresses[candidate_id : candidate_id + (candidate_id > 0)]
            )
            for candidate_id in set_ids
        ]

    def _merge_members(
        self, leaf_addresses: AddressArray, cached_sets: list[AddressArray]
    ) -> AddressArray:
        """Return the interned union of `leaf_addresses` and `cached_sets`."""
        if (
            len(cached_sets) == 1
            and (
                cached_sets[0].take(cached_sets[0].searchsorted(leaf_addresses), mode="clip")
                == leaf_addresses
            ).all()
        ):
            return cached_sets[0]
        return self.intern_addresses(sort_unique(np.concatenate([leaf_addresses, *cached_sets])))
