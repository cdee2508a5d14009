"""The def-use graph of the traced IR, which resolves values through loops, branches and launches.

Operands are parsed from the module's text, since the DSL emits IR when an operand is requested
through its Python bindings.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .dsl_hooks import ir

_CONTROL_FLOW_OPERATIONS = ("scf.for", "scf.if", "scf.while")
_OPERATION_LINE = re.compile(r'\s*(?:(%\w+)(?::\d+)? = )?"([\w.]+)"\(([^)]*)\)')
# The `region` of an `IrValue` that is a result of its operation, not a block argument.
RESULT_REGION = -1


@dataclass(eq=False)
class IrOperation:
    """An operation of the traced IR, with its operands resolved."""

    handle: Any  # the operation in MLIR's Python bindings
    name: str
    operands: list[IrValue]
    kernel: str | None  # the symbol of the enclosing kernel
    terminators: list[IrOperation] = field(default_factory=list)  # one for each region

    def get_integer_attribute(self, name: str, default: int = 0) -> int:
        attributes = self.handle.attributes
        return int(attributes[name].value) if name in attributes else default


class IrValue(NamedTuple):
    """An SSA value: the result or block argument of `producer` at `position`."""

    producer: IrOperation
    region: int  # the index of the region whose argument it is, or RESULT_REGION
    position: int

    @property
    def type(self) -> Any:
        handle = self.producer.handle
        values = (
            handle.results
            if self.region == RESULT_REGION
            else handle.regions[self.region].blocks[0].arguments
        )
        return values.types[self.position]

    @property
    def is_shared(self) -> bool:
        return bool(re.match(r"!cute\.(memref|ptr)<[^,]*, smem", str(self.type)))


def _walk_operations(handle: Any) -> Iterator[Any]:
    """Yield the MLIR operation `handle` and all operations nested in it, in textual order."""
    yield handle
    for block in (region_block for region in handle.regions for region_block in region.blocks):
        for view in block.operations:
            yield from _walk_operations(view.operation)


class DefUseGraph:
    """The operations of a traced module by MLIR handle, its host function and its kernels."""

    def __init__(self, module: Any) -> None:
        self.text: str = module.operation.get_asm(print_generic_op_form=True, use_local_scope=True)
        self.operations: dict[Any, IrOperation] = {}
        self.kernels: list[str] = []
        self._launch_operands: dict[str | None, Sequence[IrValue | None]] = {}
        self._resolved_results: dict[IrValue, IrValue] = {}
        handles, values_by_name, parents = (
            _walk_operations(module.operation),
            dict[str, IrValue](),
            list[IrOperation](),
        )
        last_operation: IrOperation | None = None
        for line in self.text.splitlines():
            if match := _OPERATION_LINE.match(line):
                last_operation = self._add_operation(next(handles), match, values_by_name, parents)
                if line.endswith("({"):
                    parents.append(last_operation)
            elif line.lstrip().startswith("^"):
                arguments = enumerate(re.findall(r"(%\w+): ", line))
                values_by_name |= {
                    name: IrValue(parents[-1], len(parents[-1].terminators), index)
                    for index, name in arguments
                }
            elif line.lstrip().startswith("}") and last_operation:
                parents[-1].terminators.append(last_operation)
                last_operation = last_operation if line.endswith("{") else parents.pop()

    def _add_operation(
        self,
        handle: Any,
        match: re.Match[str],
        values_by_name: dict[str, IrValue],
        parents: list[IrOperation],
    ) -> IrOperation:
        """Add and return the operation `handle`, whose line of text is parsed in `match`.

        `parents` are the operations that enclose it. Its result is added to `values_by_name`.
        """
        operands = [
            values_by_name[name]._replace(position=int(index)) if index else values_by_name[name]
            for name, index in re.findall(r"(%\w+)(?:#(\d+))?", match[3])
        ]
        operation = IrOperation(handle, match[2], operands, parents[-1].kernel if parents else None)
        self.operations[handle] = operation
        values_by_name[match[1]] = IrValue(operation, RESULT_REGION, 0)
        if len(parents) == 2 and parents[-1].name == "gpu.module" and len(handle.regions):
            operation.kernel = handle.attributes["sym_name"].value
            self.kernels.append(str(operation.kernel))
        elif len(parents) == 1 and "llvm.emit_c_interface" in handle.attributes:
            self.host_function = operation
        elif "launch" in operation.name and (
            callee := re.search(r'@kernels::@"?(\w+)', match.string)
        ):
            self._launch_operands[callee[1]] = operands
        return operation

    def complete_partial_trace(self, argument_handles: Sequence[Any]) -> None:
        """Make the graph of a module whose trace was interrupted usable.

        An open region has no terminator, so a variable of an open loop has its initial value. The
        last kernel may have no launch yet. Its dynamic layouts and tensors are then taken from
        `argument_handles`, the MLIR values that it was called with, if their types are the same.
        """
        for operation in self.operations.values():
            if operation.name in _CONTROL_FLOW_OPERATIONS:
                operation.terminators = [
                    terminator
                    for terminator in operation.terminators
                    if terminator.name in ("scf.yield", "scf.condition")
                ]
        kernel = next(
            (
                operation
                for operation in self.operations.values()
                if operation.kernel and operation.kernel not in self._launch_operands
            ),
            None,
        )
        if not kernel or not len(kernel.handle.regions[0].blocks):
            return
        parameter_types = [*map(str, kernel.handle.regions[0].blocks[0].arguments.types)]
        operands: list[IrValue | None] = [None] * len(parameter_types)
        for type_text in set(parameter_types):
            positions = [index for index, text in enumerate(parameter_types) if text == type_text]
            handles = [handle for handle in argument_handles if str(handle.type) == type_text]
            if len(positions) == len(handles):
                for position, handle in zip(positions, handles, strict=True):
                    operands[position] = self.find_value(handle)
        self._launch_operands[kernel.kernel] = operands

    def find_value(self, handle: Any) -> IrValue | None:
        """Return the graph's value for the MLIR value `handle`, or None if another trace created
        it.
        """
        owner, region = handle.owner, RESULT_REGION
        if isinstance(owner, ir.Block):
            region = [candidate == owner.region for candidate in owner.owner.regions].index(True)
        producer = self.operations.get(
            (owner if region == RESULT_REGION else owner.owner).operation
        )
        position = (
            ir.OpResult(handle).result_number
            if region == RESULT_REGION
            else ir.BlockArgument(handle).arg_number
        )
        return IrValue(producer, region, position) if producer else None

    def find_definition(self, value: IrValue) -> IrValue:
        """Return the original definition of `value`, through regions and kernel launches.

        The DSL passes every variable through each control-flow region, whether or not the region
        changes it.
        """
        while True:
            producer, region, position = value = self._resolve_region_result(value)
            incoming = None
            if region != RESULT_REGION and producer.name in _CONTROL_FLOW_OPERATIONS:
                incoming = self._find_loop_invariant(
                    producer, position - (producer.name == "scf.for")
                )
            elif region != RESULT_REGION and "sym_name" in producer.handle.attributes:
                launch_operands = self._launch_operands.get(producer.kernel)
                incoming = (
                    launch_operands[position - len(producer.handle.regions[0].blocks[0].arguments)]
                    if launch_operands
                    else None
                )
            if incoming is None:
                return value
            value = incoming

    def _resolve_region_result(self, value: IrValue) -> IrValue:
        """Return the value that a branch or loop forwards unchanged as its result `value`, or else
        `value`.
        """
        if value not in self._resolved_results:
            (producer, region, position), forwarded = value, None
            if region == RESULT_REGION and producer.name == "scf.if":
                branch_values = {
                    self._resolve_region_result(terminator.operands[position])
                    for terminator in producer.terminators
                }
                forwarded = branch_values.pop() if len(branch_values) == 1 else None
            elif region == RESULT_REGION and producer.name in _CONTROL_FLOW_OPERATIONS:
                forwarded = self._find_loop_invariant(producer, position)
            self._resolved_results[value] = (
                self._resolve_region_result(forwarded) if forwarded else value
            )
        return self._resolved_results[value]

    def _find_loop_invariant(self, loop: IrOperation, position: int) -> IrValue | None:
        """Return the initial value of `loop`'s carried variable at `position`, or None if it may
        change.
        """
        is_for = loop.name == "scf.for"
        for region, terminator in enumerate(loop.terminators if position >= 0 else ()):
            # The first block argument of `scf.for` is its induction variable, and the first operand
            # of `scf.condition` is the condition.
            yielded = terminator.operands[position + (terminator.name == "scf.condition")]
            if self._resolve_region_result(yielded) != IrValue(loop, region, position + is_for):
                return None
        return loop.operands[position + 3 * is_for] if position >= 0 else None

    def find_base_tensor(self, value: IrValue) -> IrValue | None:
        """Return the shared tensor that the view `value` derives from, or None unless it is unique.

        That is the nearest `make_view` whose layout does not derive from another shared tensor's.
        """
        base_tensors, visited, pending = set[IrValue | None](), set[IrValue](), [value]
        while pending:
            producer, region, position = value = self.find_definition(pending.pop())
            if value in visited:
                continue
            visited.add(value)
            is_view = producer.name == "cute.make_view" and len(producer.operands) == 2
            # visit every value that the variable may take
            if producer.name in _CONTROL_FLOW_OPERATIONS:
                position -= producer.name == "scf.for" and region != RESULT_REGION
                pending += (
                    terminator.operands[position + (terminator.name == "scf.condition")]
                    for terminator in producer.terminators
                )
                pending += producer.operands[3 if producer.name == "scf.for" else 0 :][position:][
                    : producer.name != "scf.if"
                ]
            elif is_view and not self._is_derived_layout(producer.operands[1], 8):
                base_tensors.add(value)
            elif shared_operands := [
                operand
                for operand in producer.operands
                if operand.is_shared and region == RESULT_REGION
            ]:
                pending += shared_operands
            else:
                base_tensors.add(None)
        return base_tensors.pop() if len(base_tensors) == 1 else None

    def _is_derived_layout(self, layout: IrValue, max_depth: int) -> bool:
        """Return whether `layout` derives from a shared tensor's within `max_depth` operations."""
        producer, region, _ = self.find_definition(layout)
        if region != RESULT_REGION or not max_depth:
            return False
        if producer.name == "cute.get_layout":
            return producer.operands[0].is_shared
        return any(self._is_derived_layout(operand, max_depth - 1) for operand in producer.operands)
