"""Multi-stage layouts of MMA operands and scale factors, built by the DSL's helpers."""

from __future__ import annotations

from layouts.algebra.byte_swizzles import move_swizzle_to_pointer
from layouts.algebra.composition import find_tiling_violation
from layouts.algebra.products import tile_to_shape
from layouts.atoms.atom import AtomOption, MmaAtom
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.atoms.tma_atoms import GROUP
from layouts.atoms.traits import get_dsl_type
from layouts.core.context import Context
from layouts.core.dsl_requests import DslCall, DslSymbol, make_cute_call
from layouts.core.dtypes import DType, make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes, product
from layouts.core.layout import Layout, make_flat_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import LawOutcome, Result, make_info
from layouts.core.tensor import Tensor
from layouts.core.tiler import Tiler
from layouts.descriptors.matrix_descriptor import get_mma_unit
from layouts.descriptors.verdicts import NOT_MEASURED_NOTE

_EXAMPLE_MMA = "SM100_MMA_MXF8F6F4_SS<128,128>"


def _call_dsl_helper(context: Context, name: str, *arguments: object, **keywords: object) -> Layout:
    """Return the layout that the DSL function `utils.<name>` computes from the arguments."""
    architecture = "sm_90a" if name.startswith("hopper") else "sm_100a"
    call = DslCall(DslSymbol(f"utils.{name}"), arguments, tuple(keywords.items()))
    layout: Layout = context.send_request(call, architecture)
    return layout


def _check_compactness(layout: Layout) -> LawOutcome:
    """Check the law that `layout`, without its stride-0 leaves, fills its memory with no gap."""
    filtered_layout = make_flat_layout(
        [(extent, stride) for extent, stride in layout.leaves if stride]
    )
    return LawOutcome(
        "the layout is compact: its offsets have no gap",
        find_tiling_violation(filtered_layout, filtered_layout.size, "offset"),
    )


def _make_shared_tensor(layout: Layout, dtype: DType) -> Result[Tensor]:
    """Return the byte-swizzled `layout` as a shared tensor of `dtype`, checked for gaps."""
    return move_swizzle_to_pointer(layout, Pointer(dtype, "smem", is_placeholder=True)).add_notes(
        _check_compactness(layout)
    )


def _to_dsl_layout_enum(layout_option: AtomOption) -> DslSymbol:
    return DslSymbol(f"utils.LayoutEnum.{'ROW' if layout_option.major == 'K' else 'COL'}_MAJOR")


def _to_dsl_tiled_mma(mma: MmaAtom) -> DslCall:
    """Return the request that builds the tcgen05 `mma` as a tiled MMA in the DSL."""
    if mma.traits.dsl_op is None or mma.traits.mma_unit != "tcgen05":
        raise LayoutError(f"expected a tcgen05 MMA that the DSL supports, not {mma}")
    return make_cute_call(
        "make_tiled_mma",
        make_cute_call("make_mma_atom", mma.traits.dsl_op),
        mma.thread_layout.extents[1:],
    )


@operation(
    GROUP, "tile_to_mma_shape(Layout_K_SW128_Atom<half_t>, ((128,16),1,4))", PreservedAttributes.ALL
)
def tile_to_mma_shape(
    context: Context, atom: Layout, mma_tile_shape: IntTuple, order: IntTuple | str | None = None
) -> Result[Layout]:
    """A layout atom tiled to an MMA-partitioned shape: ((M, K), MMA_M, MMA_K, ...)."""
    atom_shape, *rest_modes = get_modes(mma_tile_shape)
    if len(get_modes(atom_shape)) != 2 or len(rest_modes) < 2:
        raise LayoutError(
            "mma_tile_shape must have the form ((M, K), MMA_M, MMA_K, ...), not "
            f"{format_tuple(mma_tile_shape)}"
        )
    chain, atom_extents = OperationChain(context), tuple(map(product, get_modes(atom_shape)))
    shape = (*zip(atom_extents, rest_modes, strict=False), *rest_modes[2:])
    tiled = chain.unwrap_result(tile_to_shape(context, atom, shape, order))
    result = chain.divide("tiled", tiled, tuple(map(make_1d_layout, atom_extents)))
    laws = [_check_compactness(result)] if _check_compactness(atom).status == "holds" else []
    return chain.build_result(result, *laws)


def _register_staged_layouts(operand_name: str) -> None:
    """Register the operand and scale-factor layout helpers for `operand_name`, "A" or "B"."""

    def make_operand_layout(
        context: Context,
        source: AtomOption | MmaAtom,
        mma_tiler_mnk: IntTuple,
        dtype: DType,
        num_stages: int,
        is_k_major: object = None,
    ) -> Result[Tensor]:
        arguments = (mma_tiler_mnk, get_dsl_type(dtype), num_stages)
        if isinstance(source, AtomOption):
            layout_enum = _to_dsl_layout_enum(source)
            layout = _call_dsl_helper(
                context, f"hopper_helpers.{helper_name}", layout_enum, *arguments
            )
            return _make_shared_tensor(layout, dtype)
        if is_k_major is None:
            is_k_major = source.get_operand_traits(operand_name).major != "MN"
        helper, mma = f"blackwell_helpers.{helper_name}", _to_dsl_tiled_mma(source)
        return _make_shared_tensor(
            _call_dsl_helper(context, helper, mma, *arguments, is_k_major=bool(is_k_major)), dtype
        )

    def make_smem_scale_layout(
        context: Context,
        tiled_mma: MmaAtom,
        mma_tiler_mnk: IntTuple,
        sf_vec_size: int,
        num_stages: int,
    ) -> Result[Layout]:
        arguments = (_to_dsl_tiled_mma(tiled_mma), mma_tiler_mnk, sf_vec_size, num_stages)
        layout = _call_dsl_helper(
            context, f"blockscaled_layout.make_smem_layout_sf{letter}", *arguments
        )
        return Result(layout, (_check_compactness(layout), make_info(NOT_MEASURED_NOTE)))

    def make_tmem_scale_layout(
        context: Context,
        tiled_mma: MmaAtom,
        mma_tiler_mnk: IntTuple,
        sf_vec_size: int,
        smem_layout: Layout,
    ) -> Result[Tensor]:
        arguments = (
            _to_dsl_tiled_mma(tiled_mma),
            mma_tiler_mnk,
            sf_vec_size,
            smem_layout.strided_part,
        )
        layout = _call_dsl_helper(
            context, f"blockscaled_layout.make_tmem_layout_sf{letter}", *arguments
        )
        return Result(Tensor(Pointer(make_bits_dtype(8), "tmem", is_placeholder=True), layout))

    letter = operand_name.lower()
    helper_name, example_tile = f"make_smem_layout_{letter}", "(128,128,128)"
    make_operand_layout.__doc__ = (
        f"The DSL's staged layout of operand {operand_name}, from a LayoutEnum (Hopper) or a tiled "
        "MMA (Blackwell)."
    )
    make_smem_scale_layout.__doc__ = (
        f"The DSL's staged layout of the scale factors of {operand_name}, in shared memory."
    )
    make_tmem_scale_layout.__doc__ = (
        f"The tensor-memory layout of the scale factors of {operand_name}, from one stage of their "
        "shared-memory layout."
    )
    smem_example = f"make_smem_layout_sf{letter}({_EXAMPLE_MMA}, {example_tile}, 32, 2)"
    for function, example in (
        (make_operand_layout, f"{helper_name}(LayoutEnum.ROW_MAJOR, (128,128,64), f16, 3)"),
        (make_smem_scale_layout, smem_example),
        (
            make_tmem_scale_layout,
            f"make_tmem_layout_sf{letter}({_EXAMPLE_MMA}, {example_tile}, 32, "
            f"{smem_example}[_,_,_,0])",
        ),
    ):
        operation(GROUP, example, PreservedAttributes.NONE, name=example.partition("(")[0])(
            function
        )


_register_staged_layouts("A")
_register_staged_layouts("B")


@operation(
    GROUP, "make_smem_layout_epi(f16, LayoutEnum.ROW_MAJOR, (64,32), 2)", PreservedAttributes.NONE
)
def make_smem_layout_epi(
    context: Context,
    epi_dtype: DType,
    epi_layout: AtomOption,
    epi_tile: Tiler,
    epi_stage: int,
    smem_trg_shape: object = None,
    smem_order: object = None,
    arch: str = "sm_90",
) -> Result[Tensor]:
    """The DSL's staged layout of an epilogue tile. `arch="sm_100"` selects Blackwell's."""
    module = "hopper" if get_mma_unit(arch) == "wgmma" else "blackwell"
    if not all(isinstance(mode, Layout) for mode in get_modes(epi_tile)):
        raise LayoutError("each mode of epi_tile must be an integer or a layout")
    tile = tuple(
        mode.size if isinstance(mode, Layout) and mode == make_1d_layout(mode.size) else mode
        for mode in get_modes(epi_tile)
    )
    optional_arguments = {"smem_trg_shape": smem_trg_shape, "smem_order": smem_order}
    arguments = (get_dsl_type(epi_dtype), _to_dsl_layout_enum(epi_layout), tile, epi_stage)
    keywords = {name: value for name, value in optional_arguments.items() if value is not None}
    layout = _call_dsl_helper(
        context, f"{module}_helpers.make_smem_layout_epi", *arguments, **keywords
    )
    return _make_shared_tensor(layout, epi_dtype)


@operation(
    GROUP,
    "tile_atom_to_shape_SF((256,128,1), 32)",
    PreservedAttributes.NONE,
    name="tile_atom_to_shape_SF",
)
def make_scale_factor_layout(context: Context, shape: IntTuple, sf_vec_size: int) -> Result[Layout]:
    """The global-memory offset of the scale factor of each operand element (M or N, K, L)."""
    if sf_vec_size < 1 or len(get_modes(shape)) not in (2, 3):
        raise LayoutError(
            "tile_atom_to_shape_SF requires a shape (M, K) or (M, K, L), and a positive sf_vec_size"
        )
    # A block is 128 rows by 4 scale factors, or 512 bytes. Round the shape up to whole blocks.
    block = Layout(((32, 4), (sf_vec_size, 4)), ((16, 4), (0, 1)))
    extent_pairs = zip(map(product, get_modes(shape)), (*block.extents, 1), strict=False)
    padded_shape = tuple(
        -(-extent // block_extent) * block_extent for extent, block_extent in extent_pairs
    )
    return tile_to_shape(context, block, padded_shape, (2, 1, 3)[: len(padded_shape)]).add_notes(
        make_info(NOT_MEASURED_NOTE)
    )
