"""Generation of a layout's declaration in C++ CuTe and in the CuTe DSL."""

from __future__ import annotations

from functools import partial
from typing import Any

from layouts.core.basis import Basis
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.swizzle import Swizzle

# The integers for which CuTe has an alias such as `_16`. The others need `Int<n>`.
_ALIASED_INTEGERS = {*range(11), *(1 << bit for bit in range(13)), 12, 24, 96, 192, 384, 768}


def needs_64_bits(layout: Layout) -> bool:
    """Return whether an index, offset or partial sum of `layout` overflows a 32-bit `int`."""
    extremes = [layout.size, layout.swizzle.source_mask if layout.swizzle else 0]
    for component in layout.components:
        low, high = component.bounds
        extremes += [low, high, low - component.base, high - component.base, component.cosize]
    return max(map(abs, extremes)) >= 1 << 31


def _require_narrow_swizzle(layout: Layout, language: str) -> None:
    """Raise `LayoutError` if the swizzle's masks exceed the 31 bits that `language` has."""
    if layout.swizzle and layout.swizzle.bit_span > 31:
        raise LayoutError(
            f"{language} stores a swizzle's masks in 31 bits, but {layout.swizzle} needs "
            f"{layout.swizzle.bit_span}; generate the C or Python function instead"
        )


def format_cpp_swizzle(swizzle: Swizzle) -> str:
    """Return the C++ type of `swizzle`."""
    return f"Swizzle<{swizzle.bits},{swizzle.base},{swizzle.shift}>"


def format_dsl_swizzle(swizzle: Swizzle) -> str:
    """Return the CuTe DSL expression for `swizzle`."""
    return f"cute.make_swizzle({swizzle.bits}, {swizzle.base}, {swizzle.shift})"


def format_cpp_declaration(layout: Layout, name: str = "layout") -> str:
    """Return a C++ CuTe statement that declares `layout` as the variable `name`."""
    return f"auto {name} = {format_cpp_layout(layout)};"


def format_cpp_layout(layout: Layout) -> str:
    """Return the C++ CuTe expression for `layout`."""
    _require_narrow_swizzle(layout, "C++ CuTe")
    # CuTe computes in the type of its constants, so all must be 64-bit if any sum needs it.
    format_type = partial(format_cpp_type, is_64_bit=needs_64_bits(layout))
    text = (
        f"Layout<{format_type(layout.shape, 'Shape')}, {format_type(layout.stride, 'Stride')}>{{}}"
    )
    if swizzle := layout.swizzle:
        offset = f"{format_type(layout.offset, '')}{{}}, " if layout.offset else ""
        text = f"composition({format_cpp_swizzle(swizzle)}{{}}, {offset}{text})"
    outer_offset = _get_outer_offset(layout)
    if isinstance(outer_offset, tuple):
        origin = format_type(outer_offset, "ArithmeticTuple")
        text = f"make_tensor(make_inttuple_iter({origin}{{}}), {text})"
    elif outer_offset:
        text = f"make_tensor(counting_iterator<int64_t>({outer_offset}), {text})"
    return text


def format_dsl_declaration(layout: Layout, name: str = "layout") -> str:
    """Return a CuTe DSL statement that assigns `layout` to the variable `name`."""
    comment = "  # past 32 bits: index it with Int64" if needs_64_bits(layout) else ""
    return f"{name} = {format_dsl_layout(layout)}{comment}"


def format_dsl_byte_layout(layout: Layout, byte_swizzle: Swizzle) -> str:
    """Return the CuTe DSL expression for `layout` under `byte_swizzle`, even an identity."""
    outer = format_dsl_layout(layout.strided_part)
    return f"cute.make_composed_layout({format_dsl_swizzle(byte_swizzle)}, 0, {outer})"


def format_dsl_byte_declaration(layout: Layout, byte_swizzle: Swizzle, name: str) -> str:
    """Return the assignment of `layout` under `byte_swizzle` to `name`, after a usage comment."""
    return (
        f"# The swizzle is in bytes: get_tensor({name}.outer, swizzle={name}.inner)\n"
        f"{name} = {format_dsl_byte_layout(layout, byte_swizzle)}"
    )


def format_dsl_layout(layout: Layout) -> str:
    """Return the CuTe DSL expression for `layout`."""
    _require_narrow_swizzle(layout, "the CuTe DSL")
    if layout.base:
        raise LayoutError(
            f"the CuTe DSL cannot add {layout.base} after a swizzle, except in a pointer's "
            "address; declare the tensor's .layout, or generate the Python function instead"
        )
    shape, stride = map(format_dsl_value, (layout.shape, layout.stride))
    text = f"cute.make_layout({shape}, stride={stride})"
    if swizzle := layout.swizzle:
        inner = format_dsl_swizzle(swizzle)
        text = f"cute.make_composed_layout({inner}, {layout.offset}, {text})"
    if outer_offset := _get_outer_offset(layout):
        text = f"cute.make_tensor({format_dsl_value(outer_offset)}, {text})"
    return text


def _get_outer_offset(layout: Layout) -> Any:
    """Return the part of the offset of `layout` that CuTe can store only in an iterator."""
    if layout.swizzle:
        return layout.base
    return 0 if layout.offset == layout.strided_part.offset else layout.offset


def format_cpp_type(tree: Any, template: str, is_64_bit: bool) -> str:
    """Return `tree` as a C++ type of static integers, with `template` for each tuple."""
    if isinstance(tree, tuple):
        arguments = (format_cpp_type(branch, template, is_64_bit) for branch in tree)
        return f"{template}<{','.join(arguments)}>"
    if isinstance(tree, Basis):
        scale = format_cpp_type(tree.scale, "", is_64_bit)
        return f"ScaledBasis<{scale},{','.join(map(str, tree.path))}>"
    if is_64_bit:
        return f"C<{tree}LL>"
    return f"_{tree}" if tree in _ALIASED_INTEGERS else f"Int<{tree}>"


def format_dsl_value(tree: Any) -> str:
    """Return the shape, stride or offset `tree` as a Python expression for the DSL."""
    if isinstance(tree, tuple):
        return f"({', '.join(map(format_dsl_value, tree))}{',' if len(tree) == 1 else ''})"
    if isinstance(tree, Basis):
        mode = tree.path[0] if len(tree.path) == 1 else list(tree.path)
        return f"cute.ScaledBasis({tree.scale}, {mode})"
    return str(tree)
