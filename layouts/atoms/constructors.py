"""Construction of atoms from registry entries.

Where the DSL has the atom, its layouts are used and are compared with the C++ traits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from layouts.algebra import laws
from layouts.algebra.byte_swizzles import move_swizzle_to_pointer
from layouts.algebra.recast import upcast_modes
from layouts.atoms.atom import OPERAND_MODES, CopyAtom, MmaAtom
from layouts.atoms.copy_atoms import UNIVERSAL_COPY_WIDTHS, make_vector_traits
from layouts.atoms.custom_traits import (
    CUSTOM_FAMILY,
    count_contiguous_bits,
    make_copy_traits,
    make_mma_operand,
    make_mma_traits,
)
from layouts.atoms.operation_chain import make_1d_layout
from layouts.atoms.registry import ATOMS
from layouts.atoms.traits import (
    AtomEntry,
    CopyTraits,
    MmaTraits,
    TemplateArguments,
    make_constant_builder,
)
from layouts.core.context import Context
from layouts.core.dsl_requests import DslAttributeQuery, DslCall, DslSymbol, make_cute_call
from layouts.core.dtypes import DType, make_bits_dtype
from layouts.core.errors import DslRejectedError, LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple
from layouts.core.layout import Layout, concatenate_layouts
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import Note, Result, make_info, make_warning
from layouts.core.tensor import Tensor, ThreadValueLayout

GROUP = "Threads"
_DSL_INTEGER_TYPES = {bits: DslSymbol(f"Int{bits}") for bits in (4, 8, 16, 32, 64, 128)}
COPY_OPERANDS = {"src": "source", "dst": "destination"}


def annotate_operand(tv: ThreadValueLayout, title: str) -> Result[ThreadValueLayout]:
    """Return `tv` with a note, headed by `title`, that says which tile it indexes."""
    description = f"(thread, value) to a column-major index in the {format_tuple(tv.tile)} tile"
    if tv.scatter_layouts:
        description += f", whose rows and columns are at {format_tuple(tv.scatter_layouts)}"
    return Result(tv, (make_info(f"{title}: {description}"),))


def format_operand_title(operand_name: str, entry: AtomEntry) -> str:
    if operand_name in COPY_OPERANDS:
        return f"{COPY_OPERANDS[operand_name]} of {entry.name}"
    mode_names = "x".join("MNK"[axis] for axis in OPERAND_MODES[operand_name])
    return f"{operand_name} ({mode_names}) of {entry.name}"


def build_atom(
    context: Context, entry: AtomEntry, template_arguments: TemplateArguments
) -> Result[object]:
    """Build the MMA atom, copy atom or shared-memory layout that `entry` describes.

    A copy atom gets a default element width of at most 16 bits; `make_copy_atom` changes it.
    """
    traits = entry.build_traits(template_arguments)
    if isinstance(traits, MmaTraits):
        operand_majors = zip(traits.operands[:2], template_arguments.majors, strict=False)
        updated_operands = [operand._replace(major=major) for operand, major in operand_majors]
        operands = (*updated_operands, *traits.operands[len(updated_operands) :])
        return _build_mma_atom(context, entry, replace(traits, operands=operands))
    if isinstance(traits, CopyTraits):
        dtype = make_bits_dtype(8 if traits.src is None else min(traits.bits, 16))
        # the element must divide the contiguous chunks of both operands
        if traits.src and traits.src.size > 1:
            chunk_widths = (
                count_contiguous_bits(bit_layout)
                for bit_layout in (traits.src, traits.dst, traits.ref)
                if bit_layout
            )
            dtype = make_bits_dtype(math.gcd(dtype.bits, *chunk_widths))
        note_text = (
            f"shown for {dtype.bits}-bit elements; make_copy_atom(atom, dtype) sets the type"
        )
        return _build_copy_atom(context, entry, traits, dtype).add_notes(make_info(note_text))
    if not template_arguments.dtypes:
        raise LayoutError(f"{entry.name} requires template arguments, as in {entry.sheet_text}")
    return _build_smem_atom(context, entry, template_arguments.dtypes[0], is_cpp=True)


def _query_dsl_layouts(
    context: Context,
    entry: AtomEntry,
    atom_call: DslCall,
    attribute_names: Sequence[str],
    cpp_layouts: Sequence[Layout],
) -> Result[Sequence[Layout]]:
    """Return the layouts in `attribute_names` of the DSL atom that `atom_call` builds.

    Each layout that differs from its counterpart in `cpp_layouts` adds a broken law. If the DSL
    rejects the shape or the type, return `cpp_layouts`.
    """
    try:
        dsl_layouts = context.send_request(
            DslAttributeQuery(atom_call, tuple(attribute_names)), entry.dsl_architecture
        )
    except DslRejectedError:
        return Result(cpp_layouts)
    law = "the DSL's atom has the layouts of the C++ traits"
    outcomes = (
        laws.check_cells(
            law,
            actual,
            expected.size,
            expected.evaluate_at_index,
            "C++ layout({i})",
            expected.extents,
        )
        for actual, expected in zip(dsl_layouts, cpp_layouts, strict=True)
    )
    return Result(dsl_layouts, tuple(outcome for outcome in outcomes if outcome.status == "broken"))


def _build_mma_atom(context: Context, entry: AtomEntry, traits: MmaTraits) -> Result[MmaAtom]:
    """Build the untiled MMA for `traits`, with the DSL's layouts if it has the op."""
    notes: list[Note] = [make_warning(traits.warning_text)] if traits.warning_text else []
    if traits.dsl_op:
        attribute_names = [f"tv_layout_{operand_name}" for operand_name in OPERAND_MODES]
        cpp_layouts = [operand.layout for operand in traits.operands]
        dsl_result = _query_dsl_layouts(
            context,
            entry,
            make_cute_call("make_mma_atom", traits.dsl_op),
            attribute_names,
            cpp_layouts,
        )
        operand_layouts = zip(traits.operands, dsl_result.value, strict=True)
        traits = replace(
            traits,
            operands=tuple(mma_operand._replace(layout=tv) for mma_operand, tv in operand_layouts),
        )
        notes += dsl_result.notes
    operands = {}
    for (operand_name, axes), operand in zip(OPERAND_MODES.items(), traits.operands, strict=True):
        tile_shape = tuple(traits.shape[axis] for axis in axes)
        tv = ThreadValueLayout(
            operand.layout, tile_shape, tensor_core_read=traits.get_direct_read(operand)
        )
        operands[operand_name] = annotate_operand(tv, format_operand_title(operand_name, entry))
    thread_layout = concatenate_layouts([traits.thr_id, *[make_1d_layout(1)] * 3])
    tiler = tuple(map(make_1d_layout, traits.shape))
    mma = MmaAtom(
        entry=entry, traits=traits, operands=operands, thread_layout=thread_layout, tiler=tiler
    )
    return Result(mma, tuple(notes))


def _upcast_to_elements(entry: AtomEntry, bit_layout: Layout, dtype: DType) -> Layout:
    """Convert `bit_layout` from bits to elements of `dtype`.

    Raise LayoutError if its contiguous chunks are not a multiple of the element width.
    """
    if bit_layout.size == 1:
        return bit_layout
    if (chunk_bits := count_contiguous_bits(bit_layout)) % dtype.bits:
        relation = "too small for" if chunk_bits < dtype.bits else "not a multiple of the width of"
        raise LayoutError(f"{entry.name} copies chunks of {chunk_bits} bits, {relation} {dtype}")
    return upcast_modes(bit_layout, dtype.bits)


def _build_copy_atom(
    context: Context, entry: AtomEntry, traits: CopyTraits, dtype: DType
) -> Result[CopyAtom]:
    """Build the untiled copy for `traits` and `dtype`, with the DSL's layouts if available."""
    if traits.allowed_widths and traits.bits not in traits.allowed_widths:
        allowed_widths = (
            "at most 1024"
            if traits.allowed_widths == UNIVERSAL_COPY_WIDTHS
            else format_tuple(traits.allowed_widths)
        )
        raise LayoutError(f"{entry.name} copies {allowed_widths} bits, not {traits.bits}")
    layouts_result: Result[Sequence[Layout]] = Result(
        [
            _upcast_to_elements(entry, bit_layout, dtype)
            for bit_layout in (traits.src, traits.dst, traits.ref)
            if bit_layout
        ]
    )
    attribute_names = ("layout_src_tv", "layout_dst_tv")
    if traits.dsl_op and not layouts_result.value:
        atom_call = make_cute_call("make_copy_atom", traits.dsl_op, _get_dsl_integer_type(dtype))
        layouts_result = Result(
            context.send_request(
                DslAttributeQuery(atom_call, attribute_names), entry.dsl_architecture
            )
        )
    elif traits.dsl_op and dtype.bits in _DSL_INTEGER_TYPES and traits.bits.bit_count() == 1:
        keywords = {"num_bits_per_copy": traits.bits} if traits.allowed_widths else {}
        atom_call = make_cute_call(
            "make_copy_atom", traits.dsl_op, _get_dsl_integer_type(dtype), **keywords
        )
        layouts_result = _query_dsl_layouts(
            context, entry, atom_call, attribute_names, layouts_result.value
        )
    src, dst, *_ = atom_layouts = tuple(layouts_result.value)
    element_count = max(src.cosize, dst.cosize)
    row_length = min(max(traits.bits // dtype.bits, 1), element_count)
    tile_shape = (row_length, -(-element_count // row_length))
    operands = {
        operand_name: annotate_operand(
            ThreadValueLayout(tv, tile_shape, dtype), format_operand_title(operand_name, entry)
        )
        for operand_name, tv in zip(COPY_OPERANDS, (src, dst), strict=True)
    }
    copy = CopyAtom(
        entry=entry,
        traits=traits,
        operands=operands,
        thread_layout=make_1d_layout(src.extents[0]),
        tiler=tuple(map(make_1d_layout, tile_shape)),
        dtype=dtype,
        atom_layouts=atom_layouts,
        layout_tv=src if traits.reference == "src" else atom_layouts[-1],
    )
    return layouts_result.replace_value(copy)


def _get_dsl_integer_type(dtype: DType) -> DslSymbol:
    """Return the DSL's integer type that has the width of `dtype`."""
    if dtype.bits not in _DSL_INTEGER_TYPES:
        raise LayoutError(
            f"the atom requires 4, 8, 16, 32, 64 or 128-bit elements, not {dtype.bits}-bit"
        )
    return _DSL_INTEGER_TYPES[dtype.bits]


def require_untiled(atom: CopyAtom | MmaAtom) -> None:
    """Raise LayoutError if `atom` is already tiled."""
    if atom.is_tiled:
        raise LayoutError(f"expected an untiled {atom.entry.kind} atom, not {atom}")


@operation(GROUP, "make_copy_atom(SM75_U32x4_LDSM_N, f16)", PreservedAttributes.NONE)
def make_copy_atom(
    context: Context,
    op: CopyAtom,
    dtype: DType,
    num_bits_per_copy: int | None = None,
    **hints: object,
) -> Result[CopyAtom]:
    """A copy atom for one element type. Also written `Copy_Atom<op, T>`; has `.src` and `.dst`."""
    require_untiled(op)
    traits = op.traits
    if num_bits_per_copy and traits.allowed_widths:
        if num_bits_per_copy < 1:
            raise LayoutError(f"num_bits_per_copy must be positive, not {num_bits_per_copy}")
        traits = make_vector_traits(num_bits_per_copy, traits)
    elif num_bits_per_copy and num_bits_per_copy != traits.bits:
        raise LayoutError(
            f"{op} has a fixed width of {traits.bits} bits, so num_bits_per_copy does not apply"
        )
    return _build_copy_atom(context, op.entry, traits, dtype)


def _build_custom_atom(
    context: Context, name: str, traits: MmaTraits | CopyTraits
) -> Result[object]:
    """Build the atom called `name` from the user-defined `traits`."""
    entry = AtomEntry(
        name,
        "mma" if isinstance(traits, MmaTraits) else "copy",
        CUSTOM_FAMILY,
        "sm_50",
        make_constant_builder(traits),
    )
    return build_atom(context, entry, TemplateArguments())


@operation(
    GROUP,
    'define_mma_atom("Outer", (8,4,1), 32:1, ((8,4),1):((1,0),0), ((8,4),1):((0,1),0), (32,1))',
    PreservedAttributes.NONE,
)
def define_mma_atom(
    context: Context,
    name: str,
    shape_mnk: IntTuple,
    thr_id: Layout,
    a_layout: Layout,
    b_layout: Layout,
    c_layout: Layout,
    a_dtype: DType | None = None,
    b_dtype: DType | None = None,
    c_dtype: DType | None = None,
    d_dtype: DType | None = None,
    a_fragment: str | None = None,
    b_fragment: str | None = None,
    c_fragment: str | None = None,
) -> Result[object]:
    """A user-defined MMA atom, from the members of its `MMA_Traits`."""
    operands = (
        make_mma_operand(a_layout, a_dtype, a_fragment),
        make_mma_operand(b_layout, b_dtype, b_fragment),
        make_mma_operand(c_layout, c_dtype, c_fragment),
    )
    traits = make_mma_traits(name, shape_mnk, thr_id, operands)
    return _build_custom_atom(context, name, replace(traits, d_dtype=d_dtype))


@operation(
    GROUP,
    'define_copy_atom("Swap", 2:1, (2,(32,2)):(64,(1,32)), (2,(32,2)):(32,(1,64)))',
    PreservedAttributes.NONE,
)
def define_copy_atom(
    context: Context,
    name: str,
    thr_id: Layout,
    src_layout: Layout,
    dst_layout: Layout,
    ref_layout: Layout | None = None,
    val_id: Layout | None = None,
    instruction: str | None = None,
) -> Result[object]:
    """A user-defined copy atom, from the members of its `Copy_Traits`, with layouts in bits."""
    layouts = (src_layout, dst_layout, ref_layout or src_layout)
    traits = make_copy_traits(name, thr_id, layouts, val_id, instruction or "")
    return _build_custom_atom(context, name, traits)


def _build_smem_atom(
    context: Context, entry: AtomEntry, dtype: DType, is_cpp: bool
) -> Result[Tensor]:
    """Build the shared-memory layout atom of `entry` for `dtype`.

    If `is_cpp`, the `MN_SW128_32B` atom is 4 columns wide as in C++, not 8 as in the DSL.
    """
    module = "tcgen05" if "32B" in entry.name else "warpgroup"
    kind = entry.build_traits(TemplateArguments())
    layout = context.call_dsl(
        f"nvgpu.{module}.make_smem_layout_atom", kind, _get_dsl_integer_type(dtype)
    )
    placeholder_pointer = Pointer(dtype, "smem", is_placeholder=True)
    if is_cpp and "32B" in entry.name:
        layout = layout.replace_modes(
            context.call_dsl("composition", layout.strided_part, (None, 4))
        )
        note = make_info(f"{entry.name} is 4 columns wide in C++, as shown, and 8 in the DSL")
        return move_swizzle_to_pointer(layout, placeholder_pointer).add_notes(note)
    return move_swizzle_to_pointer(layout, placeholder_pointer)


@operation(GROUP, "make_smem_layout_atom(K_SW128, f16)", PreservedAttributes.NONE)
def make_smem_layout_atom(context: Context, kind: str, element_type: DType) -> Result[Tensor]:
    """A shared-memory layout atom, with its swizzle converted from bytes to elements."""
    entry = ATOMS.get(f"Layout_{kind}_Atom")
    if entry is None:
        kind_names = ", ".join(
            name[7:-5] for name, registry_entry in ATOMS.items() if registry_entry.kind == "smem"
        )
        raise LayoutError(f"unknown layout atom kind {kind}; use one of {kind_names}")
    return _build_smem_atom(context, entry, element_type, is_cpp=False)
