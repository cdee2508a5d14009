"""Explanations of why a tensor's cell differs from what the same call returns in C++."""

from __future__ import annotations

from typing import Any

import numpy as np

from layouts.core.int_tuple import (
    IntTuple,
    format_tuple,
    get_modes,
    product,
    split_index,
    to_linear_index,
)
from layouts.core.layout import Layout
from layouts.core.tensor import Tensor

MAX_SEARCHED_CELLS = 1 << 12


def _get_cpp_layout(tensor: Tensor) -> Layout | None:
    """Return the layout that C++ evaluates for `layout(coordinate)` of `tensor`.

    Return None if it is unknown how C++ divides the mapping between the pointer and the layout.
    """
    pointer, layout = tensor.pointer, tensor.layout
    if layout.swizzle or isinstance(layout.offset, tuple):
        return None
    if not pointer.is_placeholder:
        return layout.strided_part
    return layout.apply_swizzle(pointer.swizzle) if pointer.swizzle and not layout.offset else None


def _to_index(coordinate: Any, shape: IntTuple) -> int:
    """Return the 1-D index of the nested `coordinate`, or -1 if it is outside `shape`."""
    if not isinstance(coordinate, tuple):
        return int(coordinate) if 0 <= coordinate < product(shape) else -1
    mode_indices = list(map(_to_index, coordinate, get_modes(shape)))
    is_in_bounds = len(coordinate) == len(get_modes(shape)) and min(mode_indices) >= 0
    return (
        to_linear_index(mode_indices, list(map(product, get_modes(shape)))) if is_in_bounds else -1
    )


def explain_cpp_difference(value: object, coordinate: Any) -> str | None:
    """Return why the offset in C++ differs from that of the tensor `value` at `coordinate`.

    Return None if the offsets are equal or cannot be compared.
    """
    if not isinstance(value, Tensor) or (cpp_layout := _get_cpp_layout(value)) is None:
        return None
    if (index := _to_index(coordinate, cpp_layout.shape)) < 0:
        return None
    offset, cpp_offset, pointer = value.mapping(index), cpp_layout(index), value.pointer
    if offset == cpp_offset:
        return None
    arguments = format_tuple(get_modes(coordinate))
    if pointer.is_placeholder:
        return (
            f"in C++, layout{arguments} returns {cpp_offset}, because it applies "
            f"{pointer.swizzle} to the element offset. A tensor applies that swizzle to the byte "
            f"address, so the element is at {offset}"
        )
    reasons = [f"has advanced the pointer by {value.layout.offset}"] if value.layout.offset else []
    if pointer.swizzle:
        reasons.append(f"stores {pointer.swizzle} in the pointer")
    return (
        f"in C++, tensor.layout(){arguments} returns {cpp_offset}, because CuTe "
        f"{' and '.join(reasons)}. Relative to the original pointer, the element is at {offset}"
    )


def explain_swizzle_difference(value: object) -> str | None:
    """Return `explain_cpp_difference` for the first cell that differs under a byte swizzle.

    Only the first `MAX_SEARCHED_CELLS` cells of `value` are searched.
    """
    if not (
        isinstance(value, Tensor)
        and value.pointer.swizzle
        and (cpp_layout := _get_cpp_layout(value))
    ):
        return None
    indices = np.arange(min(value.size, MAX_SEARCHED_CELLS))
    mismatch_indices = np.flatnonzero(
        cpp_layout.evaluate_at_index(indices) != value.mapping.evaluate_at_index(indices)
    )
    return (
        explain_cpp_difference(value, tuple(split_index(int(mismatch_indices[0]), value.extents)))
        if len(mismatch_indices)
        else None
    )
