"""Conversion of NumPy, torch and CuTe DSL objects to layouts.

Neither torch nor the DSL is imported.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_leaves
from layouts.core.layout import Layout


def _is_from_package(value: object, package: str) -> bool:
    """Return whether the class of `value` or one of its bases is defined in `package`."""
    return any(
        base_class.__module__.partition(".")[0] == package for base_class in type(value).__mro__
    )


def is_array(value: Any) -> bool:
    """Return whether `value` is a NumPy array or a torch tensor."""
    return isinstance(value, np.ndarray) or (
        _is_from_package(value, "torch") and hasattr(value, "stride")
    )


def _convert_array(array: Any) -> Layout:
    """Return the layout of `array` as a kernel sees it: in elements, from its first element."""
    if isinstance(array, np.ndarray):
        item_size = max(array.itemsize, 1)
        if any(
            extent > 1 and byte_stride % item_size
            for extent, byte_stride in zip(array.shape, array.strides, strict=True)
        ):
            raise LayoutError(
                f"the strides {array.strides} are not multiples of the "
                f"element size, {item_size} bytes"
            )
        strides = tuple(byte_stride // item_size for byte_stride in array.strides)
    elif array.is_nested or str(array.layout) != "torch.strided":
        raise LayoutError("a sparse or nested tensor has no strides, and so no layout")
    else:
        strides = tuple(map(int, array.stride()))
    shape = tuple(map(int, array.shape))
    if 0 in shape:
        raise LayoutError(f"an array of shape {shape} has no elements, and so no layout")
    return Layout(shape or 1, strides or 0)


def _convert_dsl_object(value: Any) -> Layout | str:
    """Return the layout of the DSL object `value`, or its printed text to be parsed."""
    if type(value).__module__ == "cutlass.cute.runtime":
        # A host tensor has concrete values, even for those that it prints as `?`.
        shape, stride = getattr(value, "shape", None), getattr(value, "stride", None)
        if all(isinstance(leaf, int) for leaf in get_leaves((shape, stride))):
            return Layout(value.shape, value.stride)
    elif sys.modules["cutlass._mlir.ir"].Context.current is None:
        # Its MLIR context has been freed, and even printing it would crash the process.
        raise LayoutError(
            "a CuTe DSL object is valid only while its function is traced; call layouts inside "
            "that function, or save the object's str()"
        )
    # The printed text has the full type, with a `?` for each dynamic value.
    if "\n" in (text := str(value).strip()):
        raise LayoutError(
            f"a {type(value).__name__} has several layouts; pass one, such as "
            "mma.tv_layout_A_tiled or copy.layout_tv_tiled"
        )
    return text


def convert_external_object(value: Any) -> Any:
    """Return a layout or its text if `value` is an array or a DSL object, or else `value`."""
    if is_array(value):
        return _convert_array(value)
    is_number = hasattr(type(value), "__index__")
    return (
        _convert_dsl_object(value)
        if _is_from_package(value, "cutlass") and not is_number
        else value
    )
