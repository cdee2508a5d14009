"""Shapes and strides of a script's torch tensors, and the DSL tensors created from them.

No element is computed. All of these tensors are dense, so a copy has the strides of its original.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from layouts.core.dtypes import DType, require_dtype
from layouts.core.dynamic import format_dynamic_tuple
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, get_leaves
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.frontend.values import NotLayoutError

IntegerTuple = tuple[int, ...]


@dataclass(frozen=True)
class HostTensor:
    """The element type, shape and strides of a torch tensor or a NumPy array."""

    dtype: DType
    shape: IntegerTuple
    strides: IntegerTuple

    def __str__(self) -> str:
        return (
            f"host tensor {format_dynamic_tuple(self.shape)}:{format_dynamic_tuple(self.strides)}"
        )


def _compute_dense_strides(shape: IntegerTuple, order: Sequence[int]) -> IntegerTuple:
    """Return the compact strides of `shape`; `order` lists its modes, innermost first."""
    strides, stride = dict[int, int](), 1
    for mode in order:
        strides[mode], product = stride, stride * shape[mode]
        stride = DynamicInt(product) if DynamicInt in (type(stride), type(shape[mode])) else product
    return tuple(strides[mode] for mode in range(len(shape)))


def _flatten_integers(argument: object) -> IntegerTuple:
    """Return the leaves of `argument`, or raise `NotLayoutError` unless all are integers."""
    integers = tuple(get_leaves(argument))
    if not integers or not all(isinstance(element, int) for element in integers):
        raise NotLayoutError("expected integers for a host tensor's sizes or dimensions")
    return integers


def _create_contiguous(shape: object, dtype: object) -> HostTensor:
    sizes = _flatten_integers(shape)
    if not isinstance(dtype, DType) or min(sizes) < 1:
        raise NotLayoutError("a host tensor needs a known dtype and positive sizes")
    return HostTensor(dtype, sizes, _compute_dense_strides(sizes, range(len(sizes))[::-1]))


def _permute_tensor(tensor: HostTensor, *dims: object) -> HostTensor:
    order = [dim % len(tensor.shape) for dim in _flatten_integers(dims)]
    if sorted(order) != [*range(len(tensor.shape))]:
        raise LayoutError(f"{order} is not a permutation of {len(tensor.shape)} modes")
    shape, strides = (
        tuple(sequence[mode] for mode in order) for sequence in (tensor.shape, tensor.strides)
    )
    return HostTensor(tensor.dtype, shape, strides)


def _transpose_tensor(tensor: HostTensor, dim0: int, dim1: int) -> HostTensor:
    order = [*range(len(tensor.shape))]
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute_tensor(tensor, *order)


def _is_contiguous(tensor: HostTensor) -> bool:
    mode_strides = zip(
        tensor.shape,
        tensor.strides,
        _create_contiguous(tensor.shape, tensor.dtype).strides,
        strict=True,
    )
    return all(
        extent == 1 or stride == expected_stride for extent, stride, expected_stride in mode_strides
    )


def _convert_tensor(tensor: HostTensor, *arguments: object, dtype: object = None) -> HostTensor:
    """Model `Tensor.to`, whose `arguments` may be a device or an element type."""
    if not all(isinstance(argument, DType | str | None) for argument in (*arguments, dtype)):
        raise NotLayoutError("Tensor.to supports only a dtype or a device as its argument")
    dtypes = (argument for argument in (dtype, *arguments) if isinstance(argument, DType))
    return replace(tensor, dtype=next(dtypes, tensor.dtype))


def _view_tensor(tensor: HostTensor, *shape: object, dtype: object = None) -> HostTensor:
    """Model `Tensor.view` and `reshape`, with a new shape or an element type of the same width."""
    if isinstance(dtype := dtype or shape[0], DType):
        if dtype.bits != tensor.dtype.bits:
            raise NotLayoutError("unsupported view with a dtype of another width")
        return replace(tensor, dtype=dtype)
    if not _is_contiguous(tensor):
        raise NotLayoutError("unsupported reshape of a non-contiguous tensor")
    return _create_contiguous(shape, tensor.dtype)


def _get_dim_order(tensor: HostTensor) -> IntegerTuple:
    """Return the modes of `tensor` from outermost to innermost."""
    modes = range(len(tensor.shape))
    if _is_contiguous(tensor):
        return tuple(modes)
    return tuple(sorted(modes, key=lambda mode: (-tensor.strides[mode], -tensor.shape[mode])))


def _select_dimension(values: IntegerTuple, dim: int | None) -> IntegerTuple | int:
    """Return `values[dim]`, or all of `values` if `dim` is None."""
    return values if dim is None else values[dim]


def _to_dsl_tensor(tensor: HostTensor, assumed_align: int | None = None) -> Tensor:
    """Model `from_dlpack`: return a global-memory tensor with the static layout of `tensor`."""
    pointer = Pointer(tensor.dtype, "gmem", align=assumed_align or max(tensor.dtype.bits // 8, 1))
    return Tensor(pointer, Layout(tensor.shape, tensor.strides))


def find_leading_dim(tensor: Tensor) -> int | None:
    """Return the mode of `tensor` that has stride 1, or None, preferring extents above 1."""
    unit_stride_modes = [
        mode for mode, (_, stride) in enumerate(tensor.layout.leaves) if stride == 1
    ]
    unit_stride_modes = [
        mode for mode in unit_stride_modes if tensor.layout.leaves[mode][0] > 1
    ] or unit_stride_modes
    if len(unit_stride_modes) > 1:
        raise LayoutError("several modes have stride 1; pass leading_dim")
    return unit_stride_modes[0] if unit_stride_modes else None


def _mark_layout_dynamic(tensor: Tensor, leading_dim: int | None = None) -> Tensor:
    """Model `mark_layout_dynamic`: only the leading stride of 1 and strides of 0 stay static."""
    shape, strides = zip(*tensor.layout.leaves, strict=True)
    leading = find_leading_dim(tensor) if leading_dim is None else leading_dim % len(shape)
    if leading is not None and strides[leading] != 1:
        raise LayoutError(f"the leading mode {leading} has the stride {strides[leading]}, not 1")
    new_strides = (
        int(stride) if mode == leading or stride == 0 else DynamicInt(stride)
        for mode, stride in enumerate(strides)
    )
    return replace(tensor, layout=Layout(tuple(map(DynamicInt, shape)), tuple(new_strides)))


def to_dynamic_tensor(tensor: HostTensor) -> Tensor:
    """Return `tensor` as a DSL tensor with a dynamic layout."""
    return _mark_layout_dynamic(_to_dsl_tensor(tensor))


def _mark_compact_shape_dynamic(
    tensor: Tensor, mode: int, stride_order: IntegerTuple | None = None, divisibility: int = 1
) -> Tensor:
    """Model `mark_compact_shape_dynamic`; `stride_order` lists the modes, outermost first."""
    pairs = tensor.layout.leaves
    if pairs[mode][0] % divisibility and type(divisibility) is int and type(pairs[mode][0]) is int:
        raise LayoutError(
            f"extent {pairs[mode][0]} of mode {mode} is not a multiple of {divisibility}"
        )
    shape = tuple(
        DynamicInt(extent) if index == mode % len(pairs) else extent
        for index, (extent, _) in enumerate(pairs)
    )
    by_stride = sorted(range(len(pairs)), key=lambda index: (pairs[index][1], pairs[index][0]))
    strides = _compute_dense_strides(shape, stride_order[::-1] if stride_order else by_stride)
    new_strides = (
        0 if extent == 1 and type(extent) is int else stride
        for extent, stride in zip(shape, strides, strict=True)
    )
    return replace(tensor, layout=Layout(shape, tuple(new_strides)))


def _make_fake_tensor(
    dtype: DType, shape: IntegerTuple, stride: IntegerTuple, assumed_align: int | None = None
) -> Tensor:
    return _to_dsl_tensor(HostTensor(dtype, shape, stride), assumed_align)


def _make_fake_compact_tensor(
    dtype: DType,
    shape: IntegerTuple,
    stride_order: IntegerTuple | None = None,
    assumed_align: int | None = None,
) -> Tensor:
    """Model `make_fake_compact_tensor`; `stride_order` has each mode's rank, with 0 innermost."""
    ranks = stride_order or range(len(sizes := _flatten_integers(shape)))
    order = sorted(range(len(ranks)), key=ranks.__getitem__)
    return _make_fake_tensor(
        dtype,
        sizes := _flatten_integers(shape),
        _compute_dense_strides(sizes, order),
        assumed_align,
    )


def _create_matrix(
    batch: int, mode0: int, mode1: int, is_mode0_major: int, cutlass_dtype: DType
) -> HostTensor:
    """Model `cutlass.torch.matrix`, which stores element types of 8 bits or fewer as `i8`."""
    storage_dtype = cutlass_dtype if cutlass_dtype.bits > 8 else require_dtype("i8")
    if is_mode0_major:
        return _permute_tensor(_create_contiguous((batch, mode1, mode0), storage_dtype), 2, 1, 0)
    return _permute_tensor(_create_contiguous((batch, mode0, mode1), storage_dtype), 1, 2, 0)


def _create_fp8_tensor(
    storage_tensor: HostTensor,
    dtype: DType,
    leading_dim: int,
    source_f32_tensor: object = None,
    assumed_align: int = 16,
    mark_dynamic_layout: int = 1,
) -> Tensor:
    """Model `create_cute_tensor_for_fp8`."""
    tensor = _to_dsl_tensor(storage_tensor, assumed_align).replace_dtype(dtype)
    return _mark_layout_dynamic(tensor, leading_dim) if mark_dynamic_layout else tensor


def _create_tensor_like(
    data_ref: HostTensor,
    cutlass_dtype: DType,
    is_dynamic_layout: int,
    assumed_align: int | None = None,
) -> tuple[Tensor, HostTensor]:
    """Model `cutlass.torch.cute_tensor_like`, which returns a DSL tensor and its torch tensor."""
    tensor = _to_dsl_tensor(data_ref, assumed_align).replace_dtype(cutlass_dtype)
    leading_dim = data_ref.strides.index(1)
    host_tensor = replace(data_ref, dtype=cutlass_dtype)
    return _mark_layout_dynamic(tensor, leading_dim) if is_dynamic_layout else tensor, host_tensor


_F32, _F64, _I64 = map(require_dtype, ("f32", "f64", "i64"))
_FACTORY_NAMES = ("empty", "zeros", "ones", "rand", "randn")
_BASE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"torch.{name}": lambda *arguments, size=None, dtype=None: _create_contiguous(
            size or arguments, dtype or _F32
        )
        for name in _FACTORY_NAMES
    },
    **{
        f"torch.{name}_like": lambda tensor, dtype=None: _convert_tensor(tensor, dtype=dtype)
        for name in _FACTORY_NAMES
    },
    **{
        f"numpy.{name}": lambda shape, dtype=_F64: _create_contiguous(shape, dtype)
        for name in _FACTORY_NAMES[:3]
    },
    "torch.randint": lambda *arguments, size=None, low=0, high=0, dtype=_I64: _create_contiguous(
        size or arguments[-1], dtype
    ),
    "torch.full": lambda size, fill_value, dtype: _create_contiguous(size, dtype),
    "cutlass.torch.dtype": lambda dtype: dtype,
    "cutlass.torch.matrix": _create_matrix,
    "cutlass.torch.create_and_permute_torch_tensor": lambda shape, dtype, permute_order=None: (
        _permute_tensor(_create_contiguous(shape, dtype), permute_order)
        if permute_order
        else _create_contiguous(shape, dtype)
    ),
    "cutlass.torch.cute_tensor_like": _create_tensor_like,
    "cutlass.utils.create_cute_tensor_for_fp8": _create_fp8_tensor,
    "cutlass.utils.tensor_helpers.create_cute_tensor_for_fp8": _create_fp8_tensor,
    "cute.runtime.from_dlpack": _to_dsl_tensor,
    "cute.runtime.make_fake_tensor": _make_fake_tensor,
    "cute.runtime.make_fake_compact_tensor": _make_fake_compact_tensor,
}
TENSOR_FUNCTIONS = _BASE_FUNCTIONS | {
    f"cutlass.{name}": function
    for name, function in _BASE_FUNCTIONS.items()
    if name.startswith("cute.")
}
DSL_TENSOR_FACTORIES = ("from_dlpack", "create_cute_tensor_for_fp8")
# Keywords that set the location or the contents of the elements, and change no shape or stride.
IGNORED_KEYWORDS = frozenset(
    ["device", "requires_grad", "pin_memory", "generator", "non_blocking", "init_type",
     "init_config", "enable_tvm_ffi", "use_32bit_stride", "source_f32_tensor", "stream"]
)  # fmt: skip
SHAPE_PRESERVING_METHODS = frozenset(
    ["cuda", "cpu", "clone", "detach", "pin_memory", "requires_grad_", "random_", "uniform_",
     "normal_", "fill_", "zero_", "copy_"]
)  # fmt: skip
_DTYPE_BY_CAST_METHOD = {
    "half": "f16",
    "float": "f32",
    "bfloat16": "bf16",
    "int": "i32",
    "long": "i64",
}
HOST_TENSOR_METHODS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(SHAPE_PRESERVING_METHODS, lambda tensor: tensor),
    **dict.fromkeys(("to", "astype"), _convert_tensor),
    **dict.fromkeys(("view", "reshape"), _view_tensor),
    **dict.fromkeys(
        ("T", "t"), lambda tensor: _permute_tensor(tensor, *range(len(tensor.shape))[::-1])
    ),
    **{
        method: lambda tensor, name=dtype_name: replace(tensor, dtype=require_dtype(name))
        for method, dtype_name in _DTYPE_BY_CAST_METHOD.items()
    },
    "permute": _permute_tensor,
    "transpose": _transpose_tensor,
    "contiguous": lambda tensor: (
        tensor if _is_contiguous(tensor) else _create_contiguous(tensor.shape, tensor.dtype)
    ),
    "shape": lambda tensor: tensor.shape,
    "size": lambda tensor, dim=None: _select_dimension(tensor.shape, dim),
    "stride": lambda tensor, dim=None: _select_dimension(tensor.strides, dim),
    "dim_order": _get_dim_order,
    "dtype": lambda tensor: tensor.dtype,
    **dict.fromkeys(("dim", "ndim"), lambda tensor: len(tensor.shape)),
}
MARK_DYNAMIC_METHODS: dict[str, Callable[..., Any]] = {
    "mark_layout_dynamic": _mark_layout_dynamic,
    "mark_compact_shape_dynamic": _mark_compact_shape_dynamic,
}


def call_tensor_function(
    function: Callable[..., Any],
    name: str,
    arguments: Sequence[object],
    keywords: Mapping[str, object],
) -> object:
    """Return the result of `function`, or raise `NotLayoutError` if the arguments do not fit it.

    The script may pass arguments of any number and type. `name` is used in the error message.
    """
    try:
        inspect.signature(function).bind(*arguments, **keywords)
        return function(*arguments, **keywords)
    except (TypeError, AttributeError, IndexError, KeyError, ZeroDivisionError):
        raise NotLayoutError(f"unsupported arguments for {name}") from None
