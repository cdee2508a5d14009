"""Recovers the shapes of `__shared__` arrays from CUDA source, since PTX omits them."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import replace

from layouts.core.dtypes import find_dtype
from layouts.core.errors import LayoutError
from layouts.core.layout import make_compact_layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.kernels.simulator.memory_map import Allocation
from layouts.syntax.file_types import read_source_file

_SHARED_DECLARATION = re.compile(r"__shared__\b[^;=]*;")
_ARRAY_DECLARATOR = re.compile(r"(\w+)\s*((?:\[[^][]*\]\s*)+)")
_ELEMENT_TYPE = re.compile(r"([\w:]+)\s+\w+\s*\[")


def read_shared_declarations(files: Iterable[str]) -> list[str]:
    """Return the text of each `__shared__` declaration in the readable `files`."""
    declarations: list[str] = []
    for file in files:
        with contextlib.suppress(LayoutError):  # the source of a PTX file may be missing
            declarations += _SHARED_DECLARATION.findall(read_source_file(file))
    return declarations


def apply_declared_shape(array: Allocation, declarations: Iterable[str]) -> Allocation:
    """Return `array` with the element type and shape from `declarations`.

    One extent may be an expression, since the array's size determines it. With more, the tensor is
    1-D. `array` is returned unchanged unless it has exactly one declaration, with a known element
    type.
    """
    candidates = [
        (declaration, declarator[2])
        for declaration in declarations
        for declarator in _ARRAY_DECLARATOR.finditer(declaration)
        if declarator[1] == array.name
    ]
    if (
        len(candidates) != 1
        or not array.size
        or not (type_match := _ELEMENT_TYPE.search(candidates[0][0]))
    ):
        return array
    dtype = find_dtype(type_match[1])
    if dtype is None or dtype.bits < 8 or array.size * 8 % dtype.bits:
        return array
    element_count, extent_texts = (
        array.size * 8 // dtype.bits,
        re.findall(r"\[\s*([^][]*?)\s*\]", candidates[0][1]),
    )
    literal_extents = [int(text) for text in extent_texts if text.isdecimal()]
    inferred_extent = element_count // max(math.prod(literal_extents), 1)
    extents = [int(text) if text.isdecimal() else inferred_extent for text in extent_texts]
    if len(literal_extents) < len(extent_texts) - 1 or math.prod(extents) != element_count:
        extents = [element_count]
    return replace(
        array,
        tensor=Tensor(Pointer(dtype, "smem"), make_compact_layout(tuple(extents), row_major=True)),
    )
