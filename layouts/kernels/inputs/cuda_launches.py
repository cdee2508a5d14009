"""Converts the launches in a CUDA file's host code to launches of its PTX kernels."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from layouts.atoms.atom import Atom
from layouts.core.dynamic import to_static_layout
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.descriptors.tma import TmaReport
from layouts.frontend.cpp.type_system import OpaqueFloat
from layouts.frontend.source_launches import ArgumentField, LaunchArgument, SourceLaunch
from layouts.kernels.inputs.parameter_abi import (
    CppType,
    is_compatible_type,
    pack_value,
    parse_signature,
)
from layouts.kernels.inputs.ptx_arguments import (
    FIRST_TENSOR_ADDRESS,
    TENSOR_ADDRESS_STRIDE,
    TENSOR_MAP_BYTES,
    parse_tensor,
)
from layouts.kernels.options import AuditOptions
from layouts.kernels.ptx.parser import PtxFunction, PtxModule
from layouts.kernels.simulator.launch import Launch, ParameterField
from layouts.kernels.simulator.memory_map import Allocation, make_tensor_allocation
from layouts.kernels.toolchain.demangle import get_unqualified_name

_FLOAT_FORMATS = {"f16": "<e", "f32": "<f", "f64": "<d"}


def find_kernel_instance(
    launch: SourceLaunch, module: PtxModule, options: AuditOptions
) -> PtxFunction | None:
    """Return the kernel instance in `module` whose signature matches `launch`.

    Return None if `options.kernel` excludes that instance. Raise `LayoutError` if there is no
    unique match.
    """

    def is_matching_instance(function: PtxFunction) -> bool:
        template_types, parameter_types = parse_signature(function.name) or ((), ())
        values = (argument.value for argument in launch.arguments)
        return (
            len(function.parameters) == len(launch.arguments)
            and all(map(is_compatible_type, template_types, launch.template_arguments))
            and all(map(is_compatible_type, parameter_types, values))
        )

    instances = [
        function
        for function in module.kernels
        if get_unqualified_name(function.name) == launch.kernel
    ]
    matches = [*filter(is_matching_instance, instances)]
    selected = [
        function for function in matches if options.is_kernel_selected(function.name, launch.kernel)
    ]
    if matches and not selected:
        return None
    if len(selected) != 1:
        symbols = "".join(f"\n  {function.name}" for function in selected or instances)
        raise LayoutError(
            f"the launch of {launch.kernel} on line {launch.span.line} matches {len(selected)} of "
            f"its instances in the PTX; select one with --kernel, --block and --param:{symbols}"
        )
    return selected[0]


@dataclass
class _ArgumentEncoder:
    """Encodes the arguments of `launch`, and allocates the global memory that they point to.

    Each allocation is named after the first parameter that points to it.
    """

    launch: SourceLaunch
    tensor_overrides: dict[str, Tensor]  # from `--param`
    allocations: dict[str, Allocation] = field(default_factory=dict)
    _allocation_names: dict[str, str] = field(default_factory=dict)  # by host variable

    def get_or_allocate(self, name: str, tensor: Tensor | None, size: int | None = None) -> int:
        """Return the start address of the allocation `name`, creating it on first use.

        Its tensor is the override for `name`, or else `tensor`. With neither, it is `size` untyped
        bytes.
        """
        if name not in self.allocations:
            start = FIRST_TENSOR_ADDRESS + len(self.allocations) * TENSOR_ADDRESS_STRIDE
            allocation = Allocation(name, "global", start, size)
            if tensor := self.tensor_overrides.pop(name, tensor):
                layout = to_static_layout(tensor.layout.strided_part)
                allocation = make_tensor_allocation(
                    name, start, Tensor(Pointer(tensor.pointer.dtype, "gmem"), layout)
                )
            self.allocations[name] = allocation
        return self.allocations[name].start

    def resolve_pointer(self, argument: LaunchArgument) -> int | None:
        """Return the address that `argument` points to, allocating its memory on first use."""
        value, name = argument.value, argument.name
        tensor = self.launch.tensors.get(name)
        if isinstance(value, Tensor):
            tensor, value = (
                value,
                replace(value.pointer, element_offset=value.layout.integer_offset),
            )
        if not isinstance(value, Pointer):
            return self.get_or_allocate(name, None)
        provenance, dtype = value.provenance, value.dtype
        size = provenance.byte_count if provenance else None
        name = (
            self._allocation_names.setdefault(provenance.variable, name)
            if provenance and provenance.variable
            else name
        )
        if size and (
            not tensor
            or value.element_offset
            or make_tensor_allocation(name, 0, tensor).size != size
        ):
            # The kernel's tensor does not match the host's allocation, which takes precedence.
            element_count = 8 * size // dtype.bits if dtype and 8 * size % dtype.bits == 0 else 0
            tensor = Tensor(Pointer(dtype), Layout(element_count, 1)) if element_count else None
        byte_offset = value.element_offset * dtype.bits // 8 if dtype and size else 0
        return self.get_or_allocate(name, tensor, size) + byte_offset

    def encode_argument(
        self, argument: LaunchArgument, cpp_type: CppType | None, size: int
    ) -> Iterator[ParameterField]:
        """Yield the known fields of `argument`, for a parameter of `size` bytes.

        `cpp_type` is the parameter's type, or None if that is unknown.
        """
        value = argument.value
        if isinstance(value, list):
            for member in value:
                assert isinstance(member, ArgumentField)
                yield from (
                    member_field._replace(offset=member.offset + member_field.offset)
                    for member_field in self.encode_argument(member.argument, None, member.size)
                )
        elif (
            isinstance(value, Atom)
            and value.legality_result
            and isinstance(tma := value.legality_result.report, TmaReport)
        ):
            boxes = tma.box_tiling
            global_tensor = Tensor(Pointer(boxes.tile.dtype), boxes.gmem)
            start = self.get_or_allocate(argument.pointer_name or argument.name, global_tensor)
            yield ParameterField(0, TENSOR_MAP_BYTES, replace(boxes.tensor_map, address=start))
        elif isinstance(value, OpaqueFloat):
            struct_format = _FLOAT_FORMATS.get(str(value.element_type.payload))
            with contextlib.suppress(OverflowError):
                float_bytes = (
                    struct.pack(struct_format, value.literal)
                    if struct_format and value.literal is not None
                    else b""
                )
                yield from (
                    [ParameterField(0, size, int.from_bytes(float_bytes, "little"))]
                    if len(float_bytes) == size
                    else ()
                )
        elif cpp_type:
            packed_value = pack_value(cpp_type, value, partial(self.resolve_pointer, argument))
            yield from (
                packed_value.fields if packed_value and packed_value.extent.size == size else ()
            )
        elif isinstance(value, int):
            yield ParameterField(0, size, int(value))
        elif isinstance(value, Pointer) and size == 8:
            yield ParameterField(0, size, self.resolve_pointer(argument) or 0)


def parse_tensor_parameters(options: AuditOptions) -> dict[str, Tensor]:
    """Return the tensors of `--param A=...`, by name."""
    tensors = {}
    for param_text in map(str, options.parameters):
        name, _, text = (part.strip() for part in param_text.partition("="))
        if not isinstance(tensor := parse_tensor(text) if text else None, Tensor):
            raise LayoutError(
                f"without --block, --param expects a named tensor such as A=f16[128,64], "
                f"not {param_text}"
            )
        tensors[name] = tensor
    return tensors


def build_launch(
    launch: SourceLaunch,
    function: PtxFunction,
    options: AuditOptions,
    tensors: Mapping[str, Tensor],
) -> Launch:
    """Return the simulator's launch of `function` for the source's `launch`.

    The launch configuration in `options` overrides the source's, and each of `tensors` overrides
    the tensor of its name.
    """
    encoder = _ArgumentEncoder(launch, dict(tensors))
    signature = parse_signature(function.name)
    cpp_types = signature[1] if signature else [None] * len(launch.arguments)
    sizes = (parameter.size for parameter in function.parameters)
    rows = [*zip(launch.arguments, cpp_types, sizes, strict=True)]
    # Tensor maps allocate first: they have the tensor's modes, which a raw pointer may lack.
    for row in (row for row in rows if isinstance(row[0].value, Atom)):
        list(encoder.encode_argument(*row))
    configuration = {
        key: dimensions
        for key, dimensions in launch.configuration.items()
        if isinstance(dimensions, tuple)
    }
    return Launch(
        options.block or configuration["block"],
        options.grid or configuration["grid"],
        tuple(tuple(encoder.encode_argument(*row)) for row in rows),
        options.cluster or function.required_cluster or configuration.get("cluster", (1,)),
        configuration.get("shared", (0,))[0] if options.shared is None else options.shared,
        tuple(encoder.allocations.values()),
    )
