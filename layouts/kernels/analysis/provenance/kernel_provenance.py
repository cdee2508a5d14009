"""A kernel's recorded tape, with its outputs and the cached analyses of its nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray, NodeIds
from layouts.core.table import IntArray, sort_unique
from layouts.kernels.analysis.provenance.dependency_sets import DependencySets
from layouts.kernels.analysis.provenance.polynomial_hash import (
    compute_polynomial_hashes,
)
from layouts.kernels.analysis.provenance.tape import InputOp, MoveOp, Tape
from layouts.kernels.analysis.provenance.tape_recorder import TapeRecorder
from layouts.kernels.analysis.provenance.transfer_functions import combine_byte_tags
from layouts.kernels.analysis.provenance.value_flags import compute_value_flags
from layouts.kernels.analysis.symbolizer import Symbolizer
from layouts.kernels.analysis.tensor_elements import AllocatedTensor, GlobalTensors
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory_map import REGION_BITS


class TensorOutput(NamedTuple):
    """The sorted indices of the cells that the kernel wrote in a tensor, and their node ids."""

    cell_indices: IndexArray
    node_ids: NodeIds


@dataclass(eq=False)
class KernelProvenance:
    """The result of recording `clusters` on a tape, with lazily computed analyses of it.

    `incomplete_reason`, if set, says why the tape may not show everything that those clusters
    write.
    """

    recorder: TapeRecorder
    symbolizer: Symbolizer
    clusters: list[Cluster]
    is_complete: bool  # `clusters` cover the whole grid
    incomplete_reason: str | None = None
    _sets_by_region: dict[int, DependencySets] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> GlobalTensors:
        return GlobalTensors(self.symbolizer.memory_map.allocations)

    @cached_property
    def outputs(self) -> dict[str, TensorOutput]:
        """The output of each global tensor that the kernel writes, by name."""
        return {
            tensor.name: output
            for tensor in self.tensors.typed_tensors
            if (output := self._collect_output(tensor))
        }

    def _collect_output(self, tensor: AllocatedTensor) -> TensorOutput | None:
        """Return the fully written cells of `tensor`, or None if nothing is stored to it."""
        element_bytes = max(tensor.element_bits // 8, 1)
        stores = [
            (
                sink,
                np.add.outer(sink.addresses, np.arange(0, sink.byte_tags.shape[-1], element_bytes)),
            )
            for sink in self.recorder.sinks
            if sink.addresses is not None and np.any(sink.addresses >> REGION_BITS == tensor.region)
        ]
        if not stores:
            return None
        stored_addresses = np.concatenate([addresses.ravel() for _, addresses in stores])
        cell_indices = sort_unique(tensor.compute_cell_indices(stored_addresses))
        if not len(cell_indices := cell_indices[cell_indices >= 0]):
            return None
        tags = self.recorder.get_final_tags(
            tensor.compute_addresses(tensor.compute_coordinates(cell_indices))
            + np.arange(element_bytes)[:, None]
        )
        complete_mask = (tags >= 0).all(axis=0)
        node_ids = combine_byte_tags(
            self.recorder.tape, stores[-1][0].instruction, tags[:, complete_mask], element_bytes
        )[0]
        return TensorOutput(cell_indices[complete_mask], node_ids)

    @cached_property
    def tape(self) -> Tape:
        """The final tape. `outputs` is evaluated first, since it may append nodes."""
        _ = self.outputs
        return self.recorder.tape

    @cached_property
    def value_flags(self) -> IntArray:
        return compute_value_flags(self.tape)

    @cached_property
    def polynomial_hashes(self) -> IntArray:
        return compute_polynomial_hashes(self.tape, self.value_flags, {})

    @cached_property
    def input_addresses(self) -> AddressArray:
        """For each node that is an unmodified input element, its address; 0 for other nodes."""
        addresses = np.zeros(self.tape.node_count, np.int64)
        for node_range, op in self.tape.ops:
            if isinstance(op, InputOp | MoveOp):
                addresses[node_range] = (
                    addresses[op.source_node_ids]
                    if isinstance(op, MoveOp)
                    else op.addresses.ravel()
                )
        return addresses

    @cached_property
    def input_regions(self) -> list[int]:
        """The sorted regions of global memory from which the tape has input elements."""
        inputs = (op.addresses for _, op in self.tape.ops if isinstance(op, InputOp))
        bounds = (bound for addresses in inputs for bound in (addresses.min(), addresses.max()))
        return sorted({int(address) >> REGION_BITS for address in bounds})

    def get_dependency_sets(self, region: int) -> DependencySets:
        """Return each node's dependencies on the inputs in `region`, computed on first use."""
        if region not in self._sets_by_region:
            self._sets_by_region[region] = DependencySets(self.tape, self.value_flags, region)
        return self._sets_by_region[region]
