"""Extracts all that the audit needs from a traced IR module, before the compiler lowers it."""

from __future__ import annotations

import re
from collections import Counter

from ..protocol import BarrierVariable, RecordedValue
from .def_use import DefUseGraph, IrOperation, IrValue
from .descriptor_uses import find_inferred_multicasts, parse_descriptor_use
from .dsl_hooks import parse_display_spec
from .dynamic_values import DynamicValueEvaluator
from .global_offsets import find_global_offset
from .shared_offsets import SharedOffsetResolver
from .variable_tracer import VariableTracer


def _get_stack_id(operation: IrOperation) -> int:
    """Return the stack id that `VariableTracer` stored in the location of `operation`, or 0."""
    return (
        int(match[1]) if (match := re.search(r":(\d+)\)*$", str(operation.handle.location))) else 0
    )


def _locate_barrier_variables(
    graph: DefUseGraph, variable_tracer: VariableTracer, offset_resolver: SharedOffsetResolver
) -> list[BarrierVariable]:
    """Return the variables that may hold mbarriers, and that always have one static location.

    A name with several locations, such as a local of a function that is called twice, is omitted.
    """
    variables: dict[tuple[str | None, str, object], BarrierVariable | None] = {}
    for (handle, name, kind, length, tx_count), file, lines in variable_tracer.barrier_pointers:
        if not (value := graph.find_value(handle)):
            continue
        kernel, location = value.producer.kernel, offset_resolver.find_location(value)
        variable = None
        if location:
            if not isinstance(length, int):
                length = location.end_offset and (location.end_offset - location.offset) // 8
            tx_count = tx_count if isinstance(tx_count, int) else None
            variable = BarrierVariable(name, kind, length, tx_count, kernel, location, file, lines)
        variables.setdefault((kernel, name, location), variable)
    location_counts = Counter(key[:2] for key in variables)
    return [
        variable
        for key, variable in variables.items()
        if variable and variable.length != 0 and location_counts[key[:2]] == 1
    ]


class TracedModule:
    """The recorded values, call stacks and shared-memory accesses of one traced jit function.

    `parameter_types` are the types of the host function's parameters. A value index is an index
    into `values`.
    """

    def __init__(self, graph: DefUseGraph, variable_tracer: VariableTracer) -> None:
        self.ir_text, self.has_kernels = graph.text, bool(graph.kernels)
        self.parameter_types = [
            *map(str, graph.host_function.handle.regions[0].blocks[0].arguments.types)
        ]
        self.stacks = [[*stack] for stack in variable_tracer.stack_ids]
        self.values: list[RecordedValue] = []
        self.argument_positions: dict[int, int] = {}  # value index -> parameter position
        self.tma_atoms_by_stack: dict[int, list[int]] = {}  # stack id -> value indices
        self.accessed_tensors: dict[str, dict[int, list[int | None]]] = {
            kernel: {} for kernel in graph.kernels
        }
        self._ir_values: list[IrValue] = []
        self._base_tensor_indices: dict[IrValue | None, int] = {}
        offset_resolver = SharedOffsetResolver(graph)
        self._record_variables(graph, variable_tracer, offset_resolver)
        self.barriers = _locate_barrier_variables(graph, variable_tracer, offset_resolver)
        multicasts = find_inferred_multicasts(graph)
        for operation in graph.operations.values():
            self._record_descriptor(graph, operation, multicasts.get(operation))
            is_access = re.search(r"load|store|copy|gemm|atomic", operation.name)
            if operation.kernel and is_access and (stack_id := _get_stack_id(operation)):
                tensor_indices = (
                    self._base_tensor_indices.get(graph.find_base_tensor(operand))
                    for operand in operation.operands
                    if operand.is_shared
                )
                self.accessed_tensors[operation.kernel].setdefault(stack_id, []).extend(
                    tensor_indices
                )
        dynamic_offsets: list[IrValue] = []
        self.global_offsets = {
            index: offset
            for index, value in enumerate(self._ir_values)
            # a NumPy array is in the generic space
            if re.search(", (gmem|generic)", str(value.type))
            and (offset := find_global_offset(graph, value, dynamic_offsets))
        }
        # The evaluator's results for the recorded values are followed by those for the offsets.
        self.dynamic_evaluator = DynamicValueEvaluator(graph, [*self._ir_values, *dynamic_offsets])

    def _record_variables(
        self,
        graph: DefUseGraph,
        variable_tracer: VariableTracer,
        offset_resolver: SharedOffsetResolver,
    ) -> None:
        """Append the variables that `variable_tracer` observed to `values`.

        A duplicate is skipped, unless it is a shared base tensor that has not been recorded yet.
        """
        recorded_keys = set[object]()
        for name, file, line, handle, display in variable_tracer.variables:
            if (value := graph.find_value(handle)) is None:
                continue
            key, definition = (
                (name, file, line, value.producer.kernel, display),
                graph.find_definition(value),
            )
            is_base_tensor = (
                value.is_shared
                and definition not in self._base_tensor_indices
                and graph.find_base_tensor(definition) == definition
            )
            if is_base_tensor:
                self._base_tensor_indices[definition] = len(self.values)
            elif key in recorded_keys:
                continue
            recorded_keys.add(key)
            if (
                value.producer is graph.host_function
                and value.position not in self.argument_positions.values()
            ):
                self.argument_positions[len(self.values)] = value.position
            self._ir_values.append(value)
            self.values.append(
                RecordedValue(
                    *key,
                    shared_location=offset_resolver.find_location(definition)
                    if is_base_tensor
                    else None,
                )
            )

    def _record_descriptor(
        self, graph: DefUseGraph, operation: IrOperation, inferred_multicast: int | None
    ) -> None:
        """Append to `values` the TMA atom or MMA descriptor that `operation` creates, if any."""
        if not (descriptor := parse_descriptor_use(operation, inferred_multicast)) or not (
            stack_id := _get_stack_id(operation)
        ):
            return
        if descriptor.tma:
            self.tma_atoms_by_stack.setdefault(stack_id, []).append(len(self.values))
        (file, line, _), display = (
            self.stacks[stack_id - 1][0],
            parse_display_spec(str(descriptor.tensor.type)),
        )
        base_index = (
            self._base_tensor_indices.get(graph.find_base_tensor(descriptor.tensor))
            if descriptor.operand
            else None
        )
        matching_indices = (
            index
            for index, value in enumerate(self._ir_values)
            if graph.find_definition(value) == graph.find_definition(descriptor.tensor)
        )
        tensor_index = next(matching_indices, None) if base_index is None else base_index
        tensor_name = (
            None
            if tensor_index is None
            else self.values[tensor_index].tensor_name
            or self.values[tensor_index].name.rpartition(".")[2]
        )
        self._ir_values.append(descriptor.tensor)
        common_fields = descriptor.name, file, line, operation.kernel, display
        self.values.append(
            RecordedValue(
                *common_fields, descriptor.tma, descriptor.operand, tensor_name=tensor_name
            )
        )
        if descriptor.operand and base_index is not None:
            self.values[base_index].operand_reads.append(descriptor.operand)
