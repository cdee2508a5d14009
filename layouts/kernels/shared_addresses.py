"""Resolves the simulated addresses of a kernel's shared tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from layouts.core.dtypes import make_bits_dtype
from layouts.core.findings import Span
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.result import Result
from layouts.core.tensor import Tensor
from layouts.kernels.analysis.costs.access_sites import AccessSite
from layouts.kernels.analysis.shared_locations import resolve_shared_location
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.analysis.tensor_resolver import SharedTensorResolver
from layouts.kernels.ptx.effects import LaneAccess, OpaqueAccess
from layouts.kernels.ptx.instructions import Instruction, get_register_names
from layouts.kernels.ptx.propagation import propagate_sets
from layouts.kernels.recorders.protocol import SharedLocation
from layouts.kernels.shared_declarations import apply_declared_shape, read_shared_declarations
from layouts.kernels.shared_tensors import SharedTensor
from layouts.kernels.simulator.kernel_program import KernelProgram, can_evaluate
from layouts.kernels.simulator.memory_map import Allocation, MemoryMap, make_tensor_allocation
from layouts.kernels.simulator.scheduler import Simulator
from layouts.kernels.toolchain.demangle import get_unqualified_name
from layouts.kernels.traced_values import TracedEntry
from layouts.sheets.sheet_export import format_as_expression
from layouts.sheets.values import Value, make_call_node, make_value


class TracedSharedTensors(NamedTuple):
    """The shared tensors that a script's kernel uses.

    `locations` is parallel to `tiles`. `indices_by_stack` has, for each call stack id, the indices
    of the tiles that its operation refers to.
    """

    tiles: Sequence[SharedTensor]
    locations: Sequence[SharedLocation | None]
    indices_by_stack: Mapping[int, Collection[int]]


def _build_allocation(
    tile: SharedTensor, location: SharedLocation | None, memory_map: MemoryMap
) -> Allocation | None:
    """Return the allocation of `tile`, or None if its address or its tensor is unknown."""
    start = resolve_shared_location(location, memory_map) if location else None
    outcome = tile.entry.outcome
    if start is None or not isinstance(outcome, Value) or not isinstance(outcome.payload, Tensor):
        return None
    return make_tensor_allocation(tile.entry.short_name, start, outcome.payload, "shared")


def _find_base_arrays(
    program: KernelProgram, array_indices: Mapping[str, int]
) -> dict[Instruction, frozenset[int]]:
    """Return, for each instruction, the indices of the arrays that its addresses derive from.

    `array_indices` maps each array's symbol to its index. A pointer that was loaded from memory
    derives from no array, and may point into any.
    """
    edges = [
        (target, source)
        for instruction in program.register_reads
        if can_evaluate(instruction)
        for target in instruction.results
        for source in get_register_names(instruction.sources)
    ]
    bases_by_name = propagate_sets(
        {name: frozenset([index]) for name, index in array_indices.items()}, edges
    )
    return {
        instruction: frozenset[int]().union(
            *(
                bases_by_name.get(name, ())
                for effect in effects
                if isinstance(effect, LaneAccess | OpaqueAccess)
                for name in effect.source_registers
            )
        )
        for instruction, effects in program.effects.items()
    }


def build_tensor_resolver(
    simulator: Simulator, source_map: SourceMap, traced_tensors: TracedSharedTensors | None
) -> SharedTensorResolver:
    """Return the resolver from accesses to the shared tensors of the kernel of `simulator`.

    Without `traced_tensors`, those are the PTX's shared arrays, with the shapes that the CUDA
    source declares.
    """
    if traced_tensors is None:
        shared_arrays = [
            array for array in simulator.memory_map.allocations if array.space == "shared"
        ]
        base_arrays = _find_base_arrays(
            simulator.program, {array.name: index for index, array in enumerate(shared_arrays)}
        )
        files = {
            frame.file
            for instruction in simulator.program.effects
            for frame in instruction.debug_location.frames[-1:]
        }
        declarations = read_shared_declarations(files)
        shaped_arrays = [
            apply_declared_shape(
                replace(array, name=get_unqualified_name(array.name)), declarations
            )
            for array in shared_arrays
        ]
        return SharedTensorResolver(
            shaped_arrays, lambda instruction: base_arrays.get(instruction, ())
        )
    pairs = zip(traced_tensors.tiles, traced_tensors.locations, strict=True)
    allocations = [
        _build_allocation(tile, location, simulator.memory_map) for tile, location in pairs
    ]
    return SharedTensorResolver(
        allocations,
        lambda instruction: traced_tensors.indices_by_stack.get(
            source_map.get_stack_id(instruction), ()
        ),
    )


def _build_array_tile(
    array: Allocation, alignment: int, sites: Sequence[AccessSite], file: str
) -> SharedTensor:
    """Return the PTX `array` as a 1-D shared tensor.

    Its element size is that of the narrowest access in `sites`, but at most `alignment`.
    """
    dtype = make_bits_dtype(8 * min([alignment, *(site.width or 16 for site in sites)]))
    layout = Layout(max((array.size or 0) * 8 // dtype.bits, 1), 1)
    expression = make_call_node(
        "make_tensor", make_call_node("make_smem_ptr", make_value(dtype)), make_value(layout)
    )
    value = Value(Result(Tensor(Pointer(dtype, "smem"), layout)), expression)
    span = min((Span(site.file, site.line) for site in sites), default=Span(file, 1))
    entry = TracedEntry.from_evaluator(array.name, span, lambda: value, format_as_expression(value))
    return SharedTensor(entry, array.start, is_array=True)


def build_shared_tensors(
    program: KernelProgram,
    tensor_resolver: SharedTensorResolver,
    traced_tensors: TracedSharedTensors | None,
    sites: Sequence[AccessSite],
    file: str,
) -> list[SharedTensor]:
    """Return the kernel's shared tensors, with the addresses in `tensor_resolver`."""
    if traced_tensors:
        pairs = zip(traced_tensors.tiles, tensor_resolver.allocations, strict=True)
        return [replace(tile, start=array.start if array else None) for tile, array in pairs]
    shared_variables = [
        variable for variable in program.variables.values() if variable.space == "shared"
    ]
    alignments = {
        get_unqualified_name(variable.name): variable.alignment for variable in shared_variables
    }
    return [
        _build_array_tile(
            array, alignments[array.name], [site for site in sites if site.tile == index], file
        )
        for index, array in enumerate(tensor_resolver.allocations)
        if array
    ]
