"""Decides which launches of a script's kernel are repeats of one another."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from layouts.kernels.ptx.instructions import AddressOperand, get_register_names
from layouts.kernels.recorders.protocol import FunctionCalled, HostLaunch, ParameterPart
from layouts.kernels.simulator.kernel_program import KernelProgram, is_parameter_load
from layouts.kernels.simulator.memory_map import POINTER_ALIGNMENT, REGION_BITS

# Any larger alignment of memory that torch did not allocate is an accident of `malloc`.
_MALLOC_ALIGNMENT = 16


class ObservedInputs(NamedTuple):
    """The inputs of a launch on which a kernel's addresses and control flow may depend."""

    parameter_bytes: Sequence[set[int]]  # the byte offsets within each parameter
    reads_tables: bool


def find_observed_inputs(program: KernelProgram) -> ObservedInputs:
    """Return the inputs that the slice of `program` reads."""
    parameters = {parameter.name: parameter for parameter in program.kernel.parameters}
    offsets = {name: set[int]() for name in parameters}
    for instruction in program.register_reads:
        for name in parameters.keys() & set(get_register_names(instruction.sources)):
            address, mnemonic = instruction.sources[0], instruction.mnemonic
            if is_parameter_load(instruction) and isinstance(address, AddressOperand):
                size = mnemonic.types[-1].bits // 8 * mnemonic.vector_length
                offsets[name].update(range(address.offset, address.offset + size))
            else:  # its address is taken
                offsets[name].update(range(parameters[name].size))
    return ObservedInputs([*offsets.values()], bool(program.index_tensor_loads))


def find_region_bases(call: FunctionCalled) -> dict[int, int]:
    """Return the first address that `call` has in each region, in the order of its arguments."""
    bases: dict[int, int] = {}
    for address in (*call.addresses.values(), *(buffer.address for buffer in call.buffers)):
        bases.setdefault(address >> REGION_BITS, address)
    return bases


def make_launch_key(call: FunctionCalled, launch: HostLaunch, observed: ObservedInputs) -> Hashable:
    """Return a key that is equal for two launches of a kernel only if their audits are equal.

    A pointer contributes its alignment, and its offset from other pointers into the same
    allocation.
    """
    bases = find_region_bases(call)
    region_indices = {region: index for index, region in enumerate(bases)}

    def normalize_address(address: int) -> Hashable:
        region = address >> REGION_BITS
        is_pointer = region and region in bases
        return (region_indices[region], address - bases[region]) if is_pointer else address

    def normalize_part(part: ParameterPart) -> Hashable:
        if encoded := part.map_arguments:
            return (
                part.offset,
                normalize_address(encoded.address),
                repr(replace(encoded, address=0)),
            )
        if part.tma_value_index is not None:
            return (
                part.offset,
                part.tma_value_index,
                repr(call.dynamic_values[part.tma_value_index]),
            )
        return part.offset, normalize_address(part.value or 0)

    buffers = {buffer.address >> REGION_BITS: buffer for buffer in call.buffers}
    alignments = [
        min(base & -base, POINTER_ALIGNMENT if region in buffers else _MALLOC_ALIGNMENT)
        for region, base in bases.items()
    ]
    tensors = [
        (index, normalize_address(address), call.dynamic_values[index])
        for index, address in call.addresses.items()
    ]
    # A tensor argument has its own bounds. Only a plain pointer has those of its buffer.
    tensor_regions = {
        call.addresses.get(index, 0) >> REGION_BITS for index in call.argument_indices
    }
    bounds = [
        (normalize_address(buffer.address), buffer.size)
        for region, buffer in buffers.items()
        if region not in tensor_regions
    ]
    parameters = [
        [
            normalize_part(part)
            for part in parts
            if part.value is None
            or not offsets.isdisjoint(range(part.offset, part.offset + part.size))
        ]
        for parts, offsets in zip(launch.parameters, observed.parameter_bytes, strict=False)
    ]
    tables = frozenset(
        (
            normalize_address(table.address),
            table.element_bytes,
            *map(normalize_address, table.elements),
        )
        for table in call.index_tensors
        if observed.reads_tables
    )
    dimensions = launch.grid, launch.block, launch.cluster, launch.dynamic_shared_bytes
    return repr((dimensions, alignments, tensors, bounds, parameters)), tables
