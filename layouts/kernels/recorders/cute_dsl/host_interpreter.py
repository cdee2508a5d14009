"""Computes a jit function's launches by interpreting its host IR. No compiled code is run.

It reads the IR after lowering, since the compiler drops a kernel's unused parameters and adds
others. A CUDA call is read only for its operands: it is assumed to succeed, and whatever it would
write is unknown. The bytes of a tensor map are never reported.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..protocol import HostLaunch, ParameterPart, TensorMapArguments
from .host_arithmetic import evaluate_scalar_operation, to_signed
from .llvm_parser import HostBlock, HostOperation, LlvmType, parse_function, parse_type

_MAX_OPERATION_COUNT = 2_000_000
_DYNAMIC_INDEX = -(1 << 31)  # marks a dynamic index among a getelementptr's constants
_TENSOR_MAP_TYPE = parse_type("struct<(array<16 x i64>)>")
# The types cudaLaunchConfig_t and cudaLaunchAttribute, and the id of the attribute that sets the
# cluster dimensions.
_LAUNCH_CONFIG_TYPE = parse_type("struct<(array<3 x i32>, array<3 x i32>, i64, ptr, ptr, i32)>")
_LAUNCH_ATTRIBUTE_TYPE = parse_type("struct<(i32, i32, array<3 x i32>, array<13 x i32>)>")
_CLUSTER_ATTRIBUTE_ID = 4
_POINTER_TYPE = parse_type("ptr")
_KERNEL_PREFIX = "kernels_"


@dataclass(eq=False)
class _StackAllocation:
    """The memory of one `alloca`.

    `scalars` maps a byte offset to the size and value stored there.
    """

    scalars: dict[int, tuple[int, HostValue]] = field(default_factory=dict)


class _StackPointer(NamedTuple):
    """A pointer to the byte `offset` of `allocation`."""

    allocation: _StackAllocation
    offset: int = 0


class _GlobalSymbol(NamedTuple):
    """The address of a global, or a kernel handle that was loaded from it."""

    name: str


class _InlineTensorMap(NamedTuple):
    """A tensor map that the host code encodes without the driver, identified by its `load`
    operation.
    """

    load: HostOperation


# None is an unknown value. A list holds the members of an aggregate.
type HostValue = (
    int
    | _StackPointer
    | _GlobalSymbol
    | _InlineTensorMap
    | TensorMapArguments
    | list[HostValue]
    | None
)


def _iter_scalars(
    value: HostValue, llvm_type: LlvmType, offset: int = 0
) -> Iterator[tuple[int, int, HostValue]]:
    """Yield the offset, size and value of each scalar in `value`.

    A tensor map counts as one scalar.
    """
    if llvm_type.members is None or isinstance(value, _InlineTensorMap | TensorMapArguments):
        yield offset, llvm_type.size, value
        return
    for index, (member_offset, member_type) in enumerate(llvm_type.members):
        yield from _iter_scalars(
            value[index] if isinstance(value, list) else None, member_type, offset + member_offset
        )


def _build_value(
    llvm_type: LlvmType, offset: int, read_scalar: Callable[[int, LlvmType], HostValue]
) -> HostValue:
    """Return a value of `llvm_type` at `offset`, calling `read_scalar(offset, type)` for each
    scalar.
    """
    if llvm_type.members is None:
        return read_scalar(offset, llvm_type)
    return [
        _build_value(member_type, offset + member_offset, read_scalar)
        for member_offset, member_type in llvm_type.members
    ]


def read_argument(address: int, llvm_type: LlvmType) -> HostValue:
    """Return the argument of `llvm_type` that the DSL has marshalled at the host `address`."""

    def read_scalar(scalar_address: int, scalar_type: LlvmType) -> int:
        return int.from_bytes(ctypes.string_at(scalar_address, scalar_type.size), "little") % (
            1 << scalar_type.bits
        )

    return _build_value(llvm_type, address, read_scalar)


def _load_value(pointer: HostValue, llvm_type: LlvmType, byte_offset: int = 0) -> Any:
    """Return the value of `llvm_type` at `byte_offset` past `pointer`, with None for unknown
    scalars.
    """

    def read_scalar(offset: int, scalar_type: LlvmType) -> HostValue:
        size, value = (
            pointer.allocation.scalars.get(offset, (0, None))
            if isinstance(pointer, _StackPointer)
            else (0, None)
        )
        return value if size == scalar_type.size else None

    return _build_value(
        llvm_type,
        byte_offset + (pointer.offset if isinstance(pointer, _StackPointer) else 0),
        read_scalar,
    )


def _store_value(pointer: HostValue, value: HostValue, llvm_type: LlvmType) -> None:
    """Store `value` at `pointer`, discarding the scalars that it overlaps.

    Do nothing unless `pointer` points into a stack allocation.
    """
    if not isinstance(pointer, _StackPointer):
        return
    scalars, start = pointer.allocation.scalars, pointer.offset
    for overlapping_offset in [
        offset
        for offset, (size, _) in scalars.items()
        if start - size < offset < start + llvm_type.size
    ]:
        del scalars[overlapping_offset]
    scalars |= {
        offset: (size, scalar) for offset, size, scalar in _iter_scalars(value, llvm_type, start)
    }


def _as_integers(values: Sequence[HostValue]) -> list[int] | None:
    """Return `values` as a list if all of them are known integers, and otherwise None."""
    integers = [value for value in values if isinstance(value, int)]
    return integers if len(integers) == len(values) else None


def _insert_member(
    aggregate: HostValue, llvm_type: LlvmType, path: Sequence[int], member: HostValue
) -> HostValue:
    """Return a copy of `aggregate` with `member` at the indices `path`, as `insertvalue` does."""
    if not path:
        return member
    assert llvm_type.members
    members: list[HostValue] = (
        list(aggregate) if isinstance(aggregate, list) else [None] * len(llvm_type.members)
    )
    members[path[0]] = _insert_member(
        members[path[0]], llvm_type.members[path[0]][1], path[1:], member
    )
    return members


class HostInterpreter:
    """An interpreter of the lowered host code, which collects its kernel launches in `launches`.

    `get_function_text` returns the text of a function, or None if the module only declares it.
    `tma_atoms_by_stack` maps a stack id to the indices of the recorded values that are the TMA
    atoms created there.
    """

    def __init__(
        self,
        get_function_text: Callable[[str], str | None],
        tma_atoms_by_stack: dict[int, list[int]],
    ) -> None:
        self._get_function_text, self._tma_atoms_by_stack = get_function_text, tma_atoms_by_stack
        self._functions: dict[str, dict[str, HostBlock] | None] = {}
        self._remaining_operations = _MAX_OPERATION_COUNT
        self.launches: list[HostLaunch] = []
        self._handlers: dict[str, Callable[[HostOperation, list[Any]], HostValue]] = {
            "alloca": lambda *_: _StackPointer(_StackAllocation()),
            "mlir.addressof": lambda operation, _: _GlobalSymbol(
                operation.get_symbol_attribute("global_name")
            ),
            "mlir.zero": lambda operation, _: _build_value(
                parse_type(operation.result_type), 0, lambda *_: 0
            ),
            "mlir.constant": self._evaluate_constant,
            "getelementptr": self._evaluate_getelementptr,
            "load": self._evaluate_load,
            "store": self._execute_store,
            "extractvalue": self._evaluate_extractvalue,
            "insertvalue": lambda operation, operands: _insert_member(
                operands[0],
                parse_type(operation.result_type),
                operation.get_array_attribute("position"),
                operands[1],
            ),
            "select": lambda _, operands: (
                None if operands[0] is None else operands[1 if operands[0] else 2]
            ),
            "call": self._execute_call,
            **dict.fromkeys(
                ("ptrtoint", "inttoptr", "addrspacecast", "bitcast", "freeze"), self._evaluate_cast
            ),
        }

    def reset_state(self) -> None:
        """Reset the operation budget and `launches` for another call.

        Parsed functions stay cached.
        """
        self._remaining_operations, self.launches = _MAX_OPERATION_COUNT, []

    def get_function(self, name: str) -> dict[str, HostBlock] | None:
        """Return the basic blocks of function `name` by label, or None if it is only declared."""
        if name not in self._functions:
            text = self._get_function_text(name)
            self._functions[name] = parse_function(text) if text else None
        return self._functions[name]

    def run_function(
        self, blocks: dict[str, HostBlock], arguments: Sequence[HostValue]
    ) -> HostValue:
        """Interpret the function that consists of `blocks` on `arguments`, and return its result.

        Raise LookupError, with the cause, if interpretation cannot continue.
        """
        block, values = next(iter(blocks.values())), dict[str, HostValue]()
        while True:
            values |= zip((name for name, _ in block.parameters), arguments, strict=True)
            *body, terminator = block.operations
            self._remaining_operations -= len(block.operations)
            if self._remaining_operations < 0:
                raise LookupError(f"the host code exceeds {_MAX_OPERATION_COUNT:,} operations")
            for operation in body:
                values[operation.result or ""] = self._evaluate_operation(
                    operation, [values[name] for name in operation.operands]
                )
            arguments, successor_index = [values[name] for name in terminator.operands], 0
            if terminator.name == "return":
                return arguments[0] if arguments else None
            if terminator.name == "cond_br" and isinstance(arguments[0], int):
                split_index = 1 + terminator.get_array_attribute("operandSegmentSizes")[1]
                successor_index, arguments = (
                    (0, arguments[1:split_index]) if arguments[0] else (1, arguments[split_index:])
                )
            elif terminator.name == "unreachable":
                raise LookupError("an assertion fails in the host code")
            elif terminator.name != "br":
                raise LookupError("the host code branches on an unknown value")
            block = blocks[terminator.successors[successor_index]]

    def _evaluate_operation(self, operation: HostOperation, operands: list[HostValue]) -> HostValue:
        """Return the result of `operation` on `operands`, or None if it is unknown."""
        if handler := self._handlers.get(operation.name):
            return handler(operation, operands)
        if (integers := _as_integers(operands)) is not None:
            return evaluate_scalar_operation(operation, integers)
        return self._invalidate_allocations(operands)

    @staticmethod
    def _invalidate_allocations(operands: Sequence[HostValue]) -> None:
        """Clear each allocation that `operands` point into, since an unmodelled operation may write
        it.
        """
        for operand in operands:
            if isinstance(operand, _StackPointer):
                operand.allocation.scalars.clear()

    @staticmethod
    def _evaluate_constant(operation: HostOperation, _: list[HostValue]) -> HostValue:
        """Return the value of a constant.

        A vector is supported only if it is a splat of one integer.
        """
        if splat_match := re.match(r"dense<(-?\d+)>", operation.get_attribute_text("value")):
            result_type = parse_type(operation.result_type)
            return _build_value(
                result_type, 0, lambda _, scalar_type: int(splat_match[1]) % (1 << scalar_type.bits)
            )
        return evaluate_scalar_operation(operation, [])

    def _evaluate_cast(self, operation: HostOperation, operands: list[HostValue]) -> HostValue:
        source_type, target_type = (
            parse_type(operation.operand_types),
            parse_type(operation.result_type),
        )
        if source_type.members is not None or target_type.members is not None:
            return operands[0] if source_type == target_type else None
        return (
            operands[0] % (1 << target_type.bits) if isinstance(operands[0], int) else operands[0]
        )

    def _evaluate_getelementptr(
        self, operation: HostOperation, operands: list[HostValue]
    ) -> HostValue:
        base, dynamic_indices = operands[0], _as_integers(operands[1:])
        if dynamic_indices is None:
            return self._invalidate_allocations(operands)
        index_widths = (
            parse_type(type_text).bits for type_text in operation.operand_types.split(", ")[1:]
        )
        signed_indices = map(to_signed, dynamic_indices, index_widths)
        constants = operation.get_array_attribute("rawConstantIndices")
        first_index, *member_indices = (
            next(signed_indices) if constant == _DYNAMIC_INDEX else constant
            for constant in constants
        )
        element_type = parse_type(operation.get_attribute_text("elem_type"))
        offset = first_index * element_type.size
        for index in member_indices:
            member_offset, element_type = (element_type.members or ())[index]
            offset += member_offset
        if isinstance(base, _StackPointer):
            return _StackPointer(base.allocation, base.offset + offset)
        return (base + offset) % (1 << 64) if isinstance(base, int) else None

    def _evaluate_load(self, operation: HostOperation, operands: list[HostValue]) -> HostValue:
        pointer, result_type = operands[0], parse_type(operation.result_type)
        if isinstance(pointer, _GlobalSymbol):  # a kernel handle
            return pointer
        if result_type == _TENSOR_MAP_TYPE and isinstance(pointer, _StackPointer):
            _, stored_value = pointer.allocation.scalars.get(pointer.offset, (0, None))
            return (
                stored_value
                if isinstance(stored_value, TensorMapArguments | _InlineTensorMap)
                else _InlineTensorMap(operation)
            )
        return _load_value(pointer, result_type)  # type: ignore[no-any-return]

    def _execute_store(self, operation: HostOperation, operands: list[HostValue]) -> None:
        _store_value(operands[1], operands[0], parse_type(operation.operand_types))

    def _evaluate_extractvalue(
        self, operation: HostOperation, operands: list[HostValue]
    ) -> HostValue:
        value = operands[0]
        for index in operation.get_array_attribute("position"):
            value = value[index] if isinstance(value, list) else None
        return value

    def _execute_call(self, operation: HostOperation, operands: list[HostValue]) -> HostValue:
        """Interpret a call, and return its result. A CUDA function returns 0, for success."""
        callee = operation.get_symbol_attribute("callee")
        if callee == "_cudaLaunchKernelEx":
            self._record_launch(*operands)
        elif callee == "_cuTensorMapEncodeTiled":
            _store_value(operands[0], _read_tensor_map_arguments(operands[1:]), _TENSOR_MAP_TYPE)
        elif blocks := self.get_function(callee):
            return self.run_function(blocks, operands)
        else:
            self._invalidate_allocations(operands)
        return 0 if callee.startswith(("_cu", "cu")) else None

    def _record_launch(self, config: HostValue, kernel: HostValue, parameters: HostValue) -> None:
        """Append a call of `cudaLaunchKernelEx` to `launches`, or count it if it repeats the last
        one.
        """
        if not isinstance(kernel, _GlobalSymbol) or not isinstance(parameters, _StackPointer):
            raise LookupError("the host code launches an unknown kernel")
        grid, block, shared_bytes, _, attributes, attribute_count = _load_value(
            config, _LAUNCH_CONFIG_TYPE
        )
        attribute_values = [
            _load_value(attributes, _LAUNCH_ATTRIBUTE_TYPE, index * _LAUNCH_ATTRIBUTE_TYPE.size)
            for index in range(attribute_count or 0)
        ]
        cluster = next(
            (
                dimensions
                for attribute_id, _, dimensions, _ in attribute_values
                if attribute_id == _CLUSTER_ATTRIBUTE_ID
            ),
            [1],
        )
        parameter_indices = range(len(parameters.allocation.scalars))
        parameter_pointers = [
            _load_value(parameters, _POINTER_TYPE, index * _POINTER_TYPE.size)
            for index in parameter_indices
        ]
        name = kernel.name.removeprefix(_KERNEL_PREFIX)
        dimensions = _as_integers(grid), _as_integers(block), _as_integers(cluster)
        launch = HostLaunch(
            name, *dimensions, shared_bytes, [*map(self._read_parameter_parts, parameter_pointers)]
        )
        if self.launches and replace(self.launches[-1], launch_count=1) == launch:
            launch = replace(launch, launch_count=self.launches.pop().launch_count + 1)
        self.launches.append(launch)

    def _read_parameter_parts(self, pointer: HostValue) -> list[ParameterPart]:
        """Return the known integers and tensor maps in the allocation of `pointer`."""
        parts = []
        scalars = pointer.allocation.scalars if isinstance(pointer, _StackPointer) else {}
        for offset, (size, value) in sorted(scalars.items()):
            if isinstance(value, int):
                parts.append(ParameterPart(offset, size, value))
            elif isinstance(value, TensorMapArguments):
                parts.append(ParameterPart(offset, size, map_arguments=value))
            elif isinstance(value, _InlineTensorMap):
                parts.append(
                    ParameterPart(offset, size, tma_value_index=self._find_tma_atom(value.load))
                )
        return parts

    def _find_tma_atom(self, load: HostOperation) -> int | None:
        """Return the index of the recorded TMA atom whose tensor map `load` reads, or None if
        unknown.

        The atoms created at one stack are matched with its loads in order. That is impossible if
        their counts differ, as when the compiler has dropped one.
        """
        blocks = (
            block for function in self._functions.values() for block in (function or {}).values()
        )
        loads = [
            operation
            for block in blocks
            for operation in block.operations
            if (operation.name, operation.result_type) == (load.name, load.result_type)
            and operation.stack_id == load.stack_id
        ]
        value_indices = self._tma_atoms_by_stack.get(load.stack_id, [])
        return value_indices[loads.index(load)] if len(value_indices) == len(loads) else None


def _read_tensor_map_arguments(operands: Sequence[Any]) -> TensorMapArguments | None:
    """Return the arguments of a `cuTensorMapEncodeTiled` call, or None if one is unknown.

    `operands` omits the call's output pointer. A rank outside 1 to 5 also gives None.
    """
    data_type, rank, address, dims, strides, box, element_strides, interleave, swizzle, *_ = (
        operands
    )
    if _as_integers([data_type, rank, address, interleave, swizzle]) is None or not 0 < rank <= 5:
        return None
    arrays = (
        (dims, rank, 64),
        (strides, rank - 1, 64),
        (box, rank, 32),
        (element_strides, rank, 32),
    )
    array_values: list[Any] = [
        _as_integers(_load_value(pointer, parse_type(f"array<{count} x i{bits}>")))
        for pointer, count, bits in arrays
    ]
    if None in array_values:
        return None
    return TensorMapArguments(*[data_type, address, *array_values, interleave, swizzle])
