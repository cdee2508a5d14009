"""Attribution of shared-memory accesses to shared tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.memory_map import Allocation


@dataclass(frozen=True)
class SharedTensorResolver:
    """Resolves an access to the index of one of the kernel's shared tensors.

    `allocations` has one entry per tensor, which is None if its address is unknown.
    `get_referenced_indices` returns the indices of the tensors that an instruction's source code
    refers to.
    """

    allocations: Sequence[Allocation | None]
    get_referenced_indices: Callable[[Instruction], Collection[int]]

    def resolve_tensor(self, instruction: Instruction, address_range: range | None) -> int | None:
        """Return the index of the shared tensor that `instruction` accesses, or None if unknown.

        `address_range` takes precedence. The source code only chooses among tensors that alias, or
        decides where the addresses do not: if they are unknown or lie in no tensor.
        """
        referenced_indices = self.get_referenced_indices(instruction)
        containing_index = (
            self.find_containing_tensor(instruction, address_range) if address_range else None
        )
        unlocated_indices = [
            index for index in referenced_indices if not (address_range and self.allocations[index])
        ]
        if len(referenced_indices) == 1 and (unlocated_indices or containing_index is None):
            return next(iter(referenced_indices))
        return (
            None
            if unlocated_indices and containing_index not in referenced_indices
            else containing_index
        )

    def find_containing_tensor(self, instruction: Instruction, address_range: range) -> int | None:
        """Return the index of a tensor that contains `address_range`, or None.

        Among aliasing tensors, prefer one that the source of `instruction` refers to, then the
        largest.
        """
        referenced_indices = self.get_referenced_indices(instruction)
        sizes = {
            index: allocation.size or 0
            for index, allocation in enumerate(self.allocations)
            if allocation and allocation.contains_range(address_range)
        }
        return max(
            sizes, key=lambda index: (index in referenced_indices, sizes[index]), default=None
        )
