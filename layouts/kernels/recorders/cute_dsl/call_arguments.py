"""Converts the arguments of a call to the C calling convention of a compiled jit function."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..protocol import DeviceBuffer
from ..torch_stubs import StubState
from . import dsl_hooks
from .dynamic_values import DYNAMIC_LEAF, DynamicValues, get_layout_text
from .host_arithmetic import to_signed
from .host_interpreter import HostValue, read_argument
from .llvm_parser import LlvmType

_FAKE_ADDRESSES = itertools.count(1 << 50, 1 << 32)


def _make_struct_type(*field_types: Any) -> Any:
    fields = [(f"field{index}", field_type) for index, field_type in enumerate(field_types)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


@functools.cache
def _make_descriptor_type(tensor_type: str) -> Any:
    """Return the ctypes structure in which a tensor of `tensor_type` is passed.

    It holds the address, then the dynamic extents, then the dynamic strides.
    """
    dynamic_leaves = (
        DYNAMIC_LEAF.findall(part_text) for part_text in get_layout_text(tensor_type).split(":")
    )
    part_types = (
        _make_struct_type(*(ctypes.c_int64 if "i64" in leaf else ctypes.c_int32 for leaf in leaves))
        for leaves in dynamic_leaves
    )
    return _make_struct_type(ctypes.c_uint64, _make_struct_type(*part_types))


class _TensorArgument:
    """A torch tensor or a fake tensor, in the form that the C calling convention takes."""

    def __init__(
        self, tensor_type: str, address: int, shape: Sequence[Any], stride: Sequence[Any]
    ) -> None:
        dynamic_parts = []
        for part_text, actual_values in zip(
            get_layout_text(tensor_type).split(":"), (shape, stride), strict=True
        ):
            leaves = re.findall(r"\?|-?\d+", DYNAMIC_LEAF.sub("?", part_text))
            dynamic_values = [
                value for leaf, value in zip(leaves, actual_values, strict=True) if leaf == "?"
            ]
            if not all(isinstance(value, int) for value in dynamic_values):
                raise LookupError("a fake tensor has a dynamic shape or stride")
            dynamic_parts.append(tuple(dynamic_values))
        self.descriptor = _make_descriptor_type(tensor_type)(address, tuple(dynamic_parts))

    def __c_pointers__(self) -> list[int]:
        return [ctypes.addressof(self.descriptor)]


class _PointerArgument:
    """An integer address, in the form in which the C calling convention takes a pointer."""

    def __init__(self, address: int) -> None:
        self.address = ctypes.c_uint64(address)

    def __c_pointers__(self) -> list[int]:
        return [ctypes.addressof(self.address)]


def convert_arguments(
    argument: Any, compile_argument: Any, tensor_types: Iterator[str], stub_state: StubState
) -> Any:
    """Return `argument`, converted recursively from TVM FFI's calling convention to the C one.

    `compile_argument` is the corresponding argument that the function was compiled with, and
    `tensor_types` yields the types of its tensors in order. TVM FFI accepts a Python number inside
    a tuple, where the C convention needs its DSL type.
    """
    if isinstance(argument, dict):
        compile_argument = compile_argument if isinstance(compile_argument, dict) else {}
        return {
            key: convert_arguments(
                argument[key], compile_argument.get(key), tensor_types, stub_state
            )
            for key in argument
        }
    if isinstance(argument, tuple | list):
        compile_items = itertools.chain(
            compile_argument if isinstance(compile_argument, tuple | list) else (),
            itertools.repeat(0),
        )
        items = [
            convert_arguments(*pair, tensor_types, stub_state)
            for pair in zip(argument, compile_items, strict=False)
        ]
        return type(argument)(*items) if hasattr(argument, "_fields") else type(argument)(items)
    if isinstance(argument, int | float) and dsl_hooks.is_dsl_numeric(compile_argument):
        return type(compile_argument)(argument)
    if isinstance(argument, int) and dsl_hooks.is_pointer(compile_argument):
        return _PointerArgument(argument)
    if hasattr(argument, "untyped_storage"):
        stub_state.register_tensor(argument)
        return _TensorArgument(
            next(tensor_types), argument.data_ptr(), argument.shape, argument.stride()
        )
    if dsl_hooks.is_fake_tensor(argument):
        # A fake tensor is only a type, so one that is passed twice represents two tensors.
        return _TensorArgument(
            next(tensor_types), next(_FAKE_ADDRESSES), argument.shape, argument.stride
        )
    if hasattr(argument, "dynamic_shapes_mask"):
        next(tensor_types)
    elif dataclasses.is_dataclass(argument) and not isinstance(argument, type):
        fields = {
            field.name: getattr(argument, field.name) for field in dataclasses.fields(argument)
        }
        compile_argument = {name: getattr(compile_argument, name, None) for name in fields}
        return dataclasses.replace(
            argument, **convert_arguments(fields, compile_argument, tensor_types, stub_state)
        )
    return argument


def _flatten_integers(value: HostValue) -> list[int]:
    if isinstance(value, list):
        return [leaf for member in value for leaf in _flatten_integers(member)]
    return [value] if isinstance(value, int) else []


class HostArgument:
    """One argument of a host function, read from the memory at `pointer`.

    `traced_type` is its type in the traced function, and `llvm_type` its type in the lowered one.
    """

    def __init__(
        self, pointer: Any, traced_type: str, llvm_type: LlvmType, stub_state: StubState
    ) -> None:
        self.value: HostValue = None
        # the simulated address of a tensor or pointer, aligned as by CUDA
        self.address: int | None = None
        self.buffer: DeviceBuffer | None = None
        self.dynamic_values: DynamicValues = None  # the values of the `?`s in its type
        if traced_type == "!cuda.stream":  # a fake stream has no address
            return
        self.value = read_argument(ctypes.cast(pointer, ctypes.c_void_p).value or 0, llvm_type)
        leaves = _flatten_integers(self.value)
        if traced_type.startswith(("!cute.memref", "!cute.ptr")):
            self.address, self.buffer = (
                stub_state.translate_address(leaves[0]) if leaves[0] else (0, None)
            )
            del leaves[0]
            self.value = (
                [self.address, *self.value[1:]] if isinstance(self.value, list) else self.address
            )
        if traced_type.startswith(("!cute.", "i")):
            self.dynamic_values = [
                to_signed(*leaf_and_bits)
                for leaf_and_bits in zip(
                    leaves, _list_scalar_bits(llvm_type)[-len(leaves) :], strict=False
                )
            ]


def _list_scalar_bits(llvm_type: LlvmType) -> list[int]:
    """Return the bit width of each scalar in `llvm_type`, in order."""
    if llvm_type.members is None:
        return [llvm_type.bits]
    return [bits for _, member in llvm_type.members for bits in _list_scalar_bits(member)]
