"""Validation of user-defined MMA_Traits and Copy_Traits, and inference of a copy's instruction."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast, get_args

from layouts.algebra.composition import find_tiling_violation
from layouts.atoms.atom import OPERAND_MODES
from layouts.atoms.copy_atoms import CP_ASYNC_INSTRUCTIONS, CP_ASYNC_WIDTHS
from layouts.atoms.registry import ATOMS
from layouts.atoms.traits import (
    CopyTraits,
    MmaOperand,
    MmaTraits,
    OperandStorage,
    TemplateArguments,
)
from layouts.core.dtypes import DType, require_dtype
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes
from layouts.core.layout import Layout, coalesce_leaves

CUSTOM_FAMILY = "user-defined"
_TMEM_STORAGES = ("interleaved", "non-interleaved", "duplicated")
_CP_ASYNC_WIDTHS = {
    instruction: CP_ASYNC_WIDTHS[cache_mode]
    for cache_mode, instruction in CP_ASYNC_INSTRUCTIONS.items()
}


class InconsistentTraitsError(HardwareRuleError):
    """The members of the traits of the operation `name` contradict each other."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__("atom traits", f"the traits of {name} are inconsistent: {reason}")
        self.reason = reason


def _require_integer_strides(name: str, member: str, layout: Layout) -> None:
    """Raise unless `layout` has non-negative integer strides, no swizzle and no offset."""
    if layout != layout.strided_part or not all(
        isinstance(stride, int) and (stride >= 0 or extent == 1) for extent, stride in layout.leaves
    ):
        raise InconsistentTraitsError(
            name,
            f"{member} is {layout}, but must have non-negative integer strides, no swizzle and "
            "no offset",
        )


def _require_thread_counts(name: str, thr_id: Layout, layouts: Mapping[str, Layout]) -> None:
    """Raise unless each of `layouts` is a (thread, value) layout for the threads of `thr_id`."""
    _require_integer_strides(name, "ThrID", thr_id)
    if thr_id.size > 1024:
        raise InconsistentTraitsError(
            name, f"ThrID {thr_id} has {thr_id.size} threads, but a block has at most 1024"
        )
    if (index_count := len({*thr_id.table().flat})) < thr_id.size:
        raise InconsistentTraitsError(
            name, f"ThrID {thr_id} maps {thr_id.size} threads to only {index_count} thread indices"
        )
    for member, layout in layouts.items():
        _require_integer_strides(name, member, layout)
        if layout.rank != 2:
            raise InconsistentTraitsError(
                name, f"{member} {layout} has rank {layout.rank}, not 2 (thread, value)"
            )
        if layout.extents[0] != thr_id.size:
            raise InconsistentTraitsError(
                name,
                f"{member} {layout} has {layout.extents[0]} threads, but ThrID {thr_id} has "
                f"{thr_id.size}",
            )


def _require_coverage(
    name: str, member: str, layout: Layout, size: int, noun: str, range_text: str
) -> None:
    """Raise unless `layout` covers 0..`size`-1, replicating cells only by strides of 0."""
    if layout.cosize > size:
        raise InconsistentTraitsError(
            name, f"{member} {layout} reaches {noun} {layout.cosize - 1}, but {range_text}"
        )
    if violation := find_tiling_violation(layout, size, noun):
        raise InconsistentTraitsError(name, f"in {member} {layout}, {violation}; {range_text}")


def make_mma_operand(layout: Layout, dtype: DType | None, fragment: str | None) -> MmaOperand:
    """Return the operand whose fragment type is `fragment`.

    That is an `OperandStorage`, optionally with a major mode as in "descriptor K", or the element
    type of its registers.
    """
    storage, _, major = (fragment or "registers").partition(" ")
    if storage in get_args(OperandStorage) and major in ("", "K", "MN"):
        return MmaOperand(
            layout,
            dtype,
            cast(OperandStorage, storage),
            "K" if major == "K" else "MN" if major else None,
        )
    try:
        return MmaOperand(layout, dtype, fragment_dtype=require_dtype(fragment or ""))
    except LayoutError:
        raise LayoutError(
            f'unknown fragment "{fragment}"; use an element type, "descriptor K", "descriptor MN" '
            f"or one of {', '.join(get_args(OperandStorage))}"
        ) from None


def make_mma_traits(
    name: str, shape_mnk: IntTuple, thr_id: Layout, operands: tuple[MmaOperand, ...]
) -> MmaTraits:
    """Return the traits of the MMA operation `name`, or raise `InconsistentTraitsError`."""
    shape = tuple(
        int(extent) for extent in get_modes(shape_mnk) if isinstance(extent, int) and extent > 0
    )
    if len(shape) != 3 or shape != shape_mnk:
        raise InconsistentTraitsError(
            name, f"Shape_MNK is {format_tuple(shape_mnk)}, but must be 3 positive integers"
        )
    named_operands = dict(zip(OPERAND_MODES, operands, strict=True))
    _require_thread_counts(
        name, thr_id, {f"{key}Layout": operand.layout for key, operand in named_operands.items()}
    )
    for key, operand in named_operands.items():
        layout, (row_count, column_count) = operand.layout, (shape[i] for i in OPERAND_MODES[key])
        size = row_count * column_count
        range_text = (
            f"{key} has {row_count}x{column_count} = {size} elements for Shape_MNK "
            f"{format_tuple(shape)}"
        )
        _require_coverage(name, f"{key}Layout", layout, size, "element", range_text)
        if operand.storage != "registers" and layout.modes[1].rank != 2:
            memory = "tensor memory" if operand.storage in _TMEM_STORAGES else "shared memory"
            raise InconsistentTraitsError(
                name,
                f"{key} is in {memory}, so the value mode of {key}Layout {layout} must have "
                f"rank 2 (row, column), not {layout.modes[1].rank}",
            )
    return MmaTraits(shape, thr_id, operands)


def count_contiguous_bits(bit_layout: Layout) -> int:
    """Return the extent of the stride-1 leaf in the value mode of `bit_layout`, or 0."""
    return next(
        (extent for extent, stride in coalesce_leaves(bit_layout.modes[1]) if stride == 1), 0
    )


def _is_same_mapping(left: Layout | None, right: Layout | None) -> bool:
    """Return whether two (thread, value) layouts are equal as functions."""
    return bool(left and right) and all(
        coalesce_leaves(left_mode) == coalesce_leaves(right_mode)
        for left_mode, right_mode in zip(left.modes, right.modes, strict=True)  # type: ignore[union-attr]
    )


def _find_library_traits(
    traits: CopyTraits, families: tuple[str, ...], instruction: str = ""
) -> CopyTraits | None:
    """Return the traits of an atom of `families` that has the layouts of `traits`, or None."""
    candidates = (
        entry.build_traits(TemplateArguments())
        for entry in ATOMS.values()
        if entry.family in families
    )
    return next(
        (
            candidate
            for candidate in candidates
            if isinstance(candidate, CopyTraits)
            and candidate.instruction.startswith(instruction)
            and _is_same_mapping(candidate.src, traits.src)
            and _is_same_mapping(candidate.dst, traits.dst)
        ),
        None,
    )


def _infer_instruction(name: str, traits: CopyTraits, instruction: str) -> CopyTraits:
    """Return `traits` with the instruction and the width that `banks` and `coalescing` model."""
    assert traits.src and traits.dst
    if traits.tmem_layout:
        library_traits = _find_library_traits(traits, ("TMEM load", "TMEM store", "shared to TMEM"))
        return replace(traits, bits=(library_traits or traits).bits, has_cost_model=False)
    is_per_thread = _is_same_mapping(traits.src, traits.dst)
    if widths := _CP_ASYNC_WIDTHS.get(instruction):
        if not is_per_thread or traits.bits not in widths:
            raise InconsistentTraitsError(
                name,
                f"{instruction} copies {format_tuple(widths)} contiguous bits per thread, but "
                f"SrcLayout is {traits.src} and DstLayout is {traits.dst}",
            )
        return replace(traits, instruction=instruction)
    if instruction == "other":
        return replace(traits, has_cost_model=False)
    if instruction and not instruction.startswith(("ldmatrix", "stmatrix")):
        raise LayoutError(
            f'unknown instruction "{instruction}"; use cp.async.ca, cp.async.cg, ldmatrix, '
            "stmatrix or other"
        )
    if library_traits := _find_library_traits(traits, ("ldmatrix", "stmatrix"), instruction):
        return replace(traits, bits=library_traits.bits, instruction=library_traits.instruction)
    return replace(traits, has_cost_model=is_per_thread and not instruction and traits.bits <= 128)


def make_copy_traits(
    name: str,
    thr_id: Layout,
    layouts: tuple[Layout, Layout, Layout],
    val_id: Layout | None,
    instruction: str,
) -> CopyTraits:
    """Return the traits of the copy operation `name`, or raise `InconsistentTraitsError`.

    `layouts` holds SrcLayout, DstLayout and RefLayout. `val_id` is a tensor-memory copy's ValID.
    """
    src, dst, ref = layouts
    members = {"SrcLayout": src, "DstLayout": dst, "RefLayout": ref}
    _require_thread_counts(name, thr_id, members)
    if val_id:
        _require_integer_strides(name, "ValID", val_id)
    for member, layout in members.items():
        if not val_id:
            range_text = f"SrcLayout {src} spans {src.cosize} bits"
            _require_coverage(name, member, layout, src.cosize, "bit", range_text)
        elif layout.cosize > val_id.size:
            raise InconsistentTraitsError(
                name,
                f"{member} {layout} reaches bit {layout.cosize - 1}, but ValID {val_id} has "
                f"{val_id.size} bits",
            )
    # CuTe vectorizes an atom of one bit automatically, assuming no alignment.
    bits = 8 if src.size == 1 else max(math.gcd(*map(count_contiguous_bits, (src, dst))), 1)
    traits = CopyTraits(
        src,
        dst,
        bits,
        "dst" if ref == dst else "src" if ref == src else "ref",
        tmem_layout=val_id,
        ref=None if ref in (src, dst) else ref,
        thr_id=thr_id,
    )
    return _infer_instruction(name, traits, instruction)
