"""The sheet of a GEMM's main loop: its tiled MMA, copies, shared layouts and checks."""

from __future__ import annotations

from typing import NamedTuple

from layouts.core.context import Context
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.pluralize import format_count
from layouts.hardware.vector_access import MAX_VECTOR_BITS
from layouts.templates.gemm_plan import (
    MAX_AUTOMATIC_STAGES,
    MBARRIER_BYTES_PER_STAGE,
    WARPGROUP_SIZE,
    GemmPlan,
    count_accumulator_registers,
)
from layouts.templates.request import MATRIX_EXTENT
from layouts.templates.sheet_writer import SheetWriter
from layouts.templates.tile_copies import (
    choose_shared_atom,
    choose_thread_tiling,
    format_async_atom,
    format_universal_atom,
    list_swizzle_atoms,
)

_TCGEN05_KINDS = {"f16": "F16BF16", "bf16": "F16BF16", "tf32": "TF32", "i8": "S8", "u8": "S8"}
_DEFAULT_WGMMA_N = (8, 16, 32, 64, 96, 128, 192, 256)


class _Operand(NamedTuple):
    """Operand `name`, "A" or "B". `mode` is "M" or "N", and `extents` are one CTA's (mode, K)."""

    name: str
    mode: str
    major: str
    extents: tuple[int, int]
    instruction_rows: int  # of one CTA

    @property
    def contiguous_mode(self) -> int:
        return int(self.major == "K")

    @property
    def shape(self) -> str:
        return f"(b{self.mode},bK)"

    @property
    def staged_shape(self) -> str:
        return f"(b{self.mode},bK,stages)"

    @property
    def global_stride(self) -> str:
        return "(problem_k,1)" if self.major == "K" else f"(1,problem_{self.mode.lower()})"

    @property
    def tiling_order(self) -> str:
        """The last argument of `tile_to_shape` in CUTLASS's TMA kernels, if it needs one."""
        return "" if self.major == "K" else ", (2,1,3)"


def _list_operands(plan: GemmPlan) -> list[_Operand]:
    tile, tiling = plan.request.tile, plan.tiling
    return [
        _Operand(
            "AB"[index],
            "MN"[index],
            major,
            (tile[index] // tiling.cta_count, tile[2]),
            tiling.instruction_shape[index] // tiling.cta_count,
        )
        for index, major in enumerate(plan.options.majors)
    ]


def _count_threads(plan: GemmPlan) -> int:
    """Return the number of threads that issue an mma.sync or a wgmma."""
    m_count, n_count = plan.tiling.atom_counts
    return m_count * n_count * (WARPGROUP_SIZE if plan.unit == "wgmma" else WARP_SIZE)


def _count_n_repeats(plan: GemmPlan) -> int:
    """Return 2 if a warp can load two mma.sync fragments of B at once, or else 1."""
    return 1 if plan.request.tile[1] % (16 * plan.tiling.atom_counts[1]) else 2


def _format_mma_atom(plan: GemmPlan) -> str:
    """Return the name and the template arguments of the MMA atom of `plan`."""
    dtype, (m, n, k) = plan.request.dtype, plan.tiling.instruction_shape
    c, ab = (item.name.upper().replace("I", "S") for item in (plan.accumulator_dtype, dtype))
    if plan.unit == "tcgen05":
        kind = _TCGEN05_KINDS.get(dtype.name, "F8F6F4") + "_2x1SM" * (plan.tiling.cta_count - 1)
        majors = ", ".join(f"UMMA::Major::{major}" for major in plan.options.majors)
        return f"SM100_MMA_{kind}_SS<Element, Element, Accumulator, {m}, {n}, {majors}>"
    if plan.unit == "wgmma":
        majors = ", ".join(f"GMMA::Major::{major}" for major in plan.options.majors)
        return f"SM90_{m}x{n}x{k}_{c}{ab}{ab}_SS" + (f"<{majors}>" if dtype.bits == 16 else "_TN")
    generation = 89 if ab.startswith("E") else 90 if (dtype.bits, m) == (64, 16) else 80
    return f"SM{generation}_{m}x{n}x{k}_{c}{ab}{ab}{c}_TN"


def _describe_stage_count(plan: GemmPlan) -> str:
    if plan.options.stage_count:
        return "The number of tiles of A and B in shared memory."
    if plan.stage_count == 1:
        return "Only one stage fits, so loads cannot overlap the MMA. A smaller bK allows more."
    advice = "Fewer leave room for an epilogue buffer or a second block."
    if plan.stage_count == MAX_AUTOMATIC_STAGES:
        return f"The tiles of A and B in shared memory, at the default maximum. {advice}"
    return f"The most tiles of A and B that fit in one block's shared memory. {advice}"


def _write_parameters(writer: SheetWriter, plan: GemmPlan) -> None:
    request, (m, n, k) = plan.request, plan.request.tile
    writer.add_comment(
        f"A {m}x{n}x{k} GEMM tile of {request.dtype} on {request.arch}: C (M,N) += A (M,K) * "
        f"B (N,K). A is {plan.options.majors[0]}-major, and B is {plan.options.majors[1]}-major."
    )
    writer.add_lines(
        f"# cute-inspect template gemm {request.format_flags()}{plan.options.format_flags()}",
        f"Element = {request.dtype}"
        + ("    # the tensor cores read f32 as tf32" if request.dtype.name == "tf32" else ""),
        f"Accumulator = {plan.accumulator_dtype}",
        *(f"b{name} = {extent}" for name, extent in zip("MNK", request.tile, strict=True)),
    )
    writer.start_section("The extents of the global matrices. Replace them with yours.")
    writer.add_lines(*(f"problem_{name} = {MATRIX_EXTENT}" for name in "mnk"))
    writer.start_section(_describe_stage_count(plan))
    writer.add_lines(f"stages = {plan.stage_count}")


def _write_mma(writer: SheetWriter, plan: GemmPlan) -> None:
    (m, n, k), (m_count, n_count), cta_count = plan.tiling
    instruction = f"one {m}x{n}x{k} {plan.unit}"
    if plan.unit == "tcgen05":
        issuer = "a pair of CTAs, each with half of A, B and C" if cta_count > 1 else "one CTA"
        comment, arguments = f"The tiled MMA: {instruction} on {issuer}.", ""
    else:
        issuers = "warpgroups" if plan.unit == "wgmma" else "warps"
        comment = (
            f"The tiled MMA: {m_count}x{n_count} {issuers} ({_count_threads(plan)} threads), each "
            f"with {instruction} at a time."
        )
        arguments = f", ({m_count},{n_count},1)"
    if plan.unit == "mma.sync":
        arguments += f", ({m * m_count},{n * n_count * _count_n_repeats(plan)},{k})"
        if _count_n_repeats(plan) > 1:
            comment += " Its tile covers two instructions along N, to load B in wider copies."
    if plan.unit == "wgmma" and n not in _DEFAULT_WGMMA_N:
        comment += f" In C++, an N of {n} requires CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED."
    writer.start_section(comment)
    remainders = ", ".join(f"b{name} % tile_size(mma, {index})" for index, name in enumerate("MNK"))
    writer.add_lines(
        f"mma = make_tiled_mma({_format_mma_atom(plan)}{arguments})",
        f'check "the MMA divides the tile": ({remainders}) == (0,0,0)',
    )
    if plan.unit == "tcgen05":
        writer.start_section("The accumulator is in tensor memory.")
        writer.add_lines("tCtC = partition_fragment_C(mma, (bM,bN))")
        writer.add_legality_check("C fits in tensor memory", "tmem_C", "tmem(tCtC)")
        return
    register_count = count_accumulator_registers(plan.request, _count_threads(plan))
    writer.start_section(f"Each thread's accumulator: {format_count(register_count, 'register')}.")
    writer.add_lines("tCrC = make_fragment_C(mma, partition_shape_C(mma, (bM,bN)))")


def _write_register_copy(writer: SheetWriter, plan: GemmPlan, operand: _Operand) -> None:
    """Define the copy of `operand` from shared memory to the registers of an mma.sync."""
    name, bits = operand.name, plan.request.dtype.bits
    matrix_count = 4 if name == "A" else 2 * _count_n_repeats(plan)
    if operand.major == "K" and bits <= 32:
        method, atom = "ldmatrix", f"make_copy_atom(SM75_U32x{matrix_count}_LDSM_N, Element)"
    elif bits == 16:
        method = "ldmatrix.trans"
        atom = f"make_copy_atom(SM75_U16x{2 * matrix_count}_LDSM_T, Element)"
    else:
        method = f"scalar loads, since ldmatrix cannot {'load' if bits > 32 else 'transpose'} it"
        atom = format_universal_atom(bits)
    writer.start_section(f"{name}, shared memory to registers: {method}.")
    writer.add_lines(f"s2r_{name} = make_tiled_copy_{name}({atom}, mma)")


def _add_register_copy_check(writer: SheetWriter, name: str) -> None:
    writer.add_cost_check(
        f"shared reads of {name}", f"smem_reads_{name}", f"banks(s{name}, Element, s2r_{name})"
    )


def _write_async_operand(writer: SheetWriter, plan: GemmPlan, operand: _Operand) -> None:
    """Write the sections of an `operand` that cp.async writes to shared memory."""
    name, dtype, thread_count = operand.name, plan.request.dtype, _count_threads(plan)
    tiling = choose_thread_tiling(operand.extents, operand.contiguous_mode, dtype, thread_count)
    comment = f"{name}, global to shared memory: cp.async of 16 bytes. g{name} is the first tile."
    if tiling.thread_count < thread_count:
        comment += f" Only the first {tiling.thread_count} threads copy, so that they divide it."
    writer.start_section(comment)
    writer.add_lines(
        f"g{name} = {operand.shape}:{operand.global_stride}",
        f"g2s_{name} = {tiling.format_copy(format_async_atom(MAX_VECTOR_BITS))}",
    )
    writer.add_cost_check(
        f"global reads of {name}", f"gmem_reads_{name}", f"coalescing(g{name}, Element, g2s_{name})"
    )
    _write_register_copy(writer, plan, operand)
    write_access = f"g2s_{name}, source=g{name}"
    compact_stride = "(bK,1)" if operand.major == "K" else f"(1,b{operand.mode})"
    tune_call = (
        f"tune({operand.shape}:{compact_stride}, Element, g2s_{name}, s2r_{name}, source=g{name})"
    )
    atoms = list_swizzle_atoms(operand.extents, operand.contiguous_mode, dtype, is_for_tma=False)
    atom = choose_shared_atom(
        writer, atoms, operand.shape, [write_access, f"s2r_{name}"], tune_call
    )
    writer.start_section(f"{name} in shared memory. After an edit, this finds a new atom:")
    writer.add_lines(
        f"#   {tune_call}",
        f"atom_{name} = {atom}",
        f"s{name} = tile_to_shape(atom_{name}, {operand.staged_shape})",
    )
    writer.add_cost_check(
        f"shared writes of {name}",
        f"smem_writes_{name}",
        f"banks(s{name}, Element, {write_access})",
    )
    _add_register_copy_check(writer, name)


def _write_tma_load(writer: SheetWriter, plan: GemmPlan, operand: _Operand) -> None:
    """Define the global tensor of `operand` and its TMA atom, and check the tensor map."""
    name, cta_count = operand.name, plan.tiling.cta_count
    cpp_op, dsl_op = "SM90_TMA_LOAD", "cpasync.CopyBulkTensorTileG2SOp()"
    if cta_count > 1:
        cpp_op, dsl_op = "SM100_TMA_2SM_LOAD", dsl_op.replace("()", "(tcgen05.CtaGroup.TWO)")
    if plan.unit == "tcgen05":
        cpp_function, dsl_function = f"make_tma_atom_{name}_sm100", f"make_tiled_tma_atom_{name}"
        arguments = f"m{name}, s{name}(_,_,_,0), (bM,bN,bK), mma, ({cta_count},1,1,1)"
    else:
        cpp_function, dsl_function = "make_tma_atom", "make_tiled_tma_atom"
        arguments = f"m{name}, s{name}(_,_,0), {operand.shape}"
    layout = f"(problem_{operand.mode.lower()},problem_k):{operand.global_stride}"
    writer.start_section(f"{name}, global to shared memory: TMA loads one stage at a time.")
    writer.add_lines(f"m{name} = make_tensor(make_gmem_ptr<Element>(0), {layout})")
    writer.add_tma_check(
        f"TMA can load {name}",
        f"tma_{name}",
        f"{cpp_function}({cpp_op}, {arguments})",
        f"{dsl_function}({dsl_op}, {arguments})",
    )


def _write_tma_register_operand(writer: SheetWriter, plan: GemmPlan, operand: _Operand) -> None:
    """Write the sections of an `operand` that TMA writes, and that warps load into registers."""
    name, order = operand.name, operand.tiling_order
    _write_register_copy(writer, plan, operand)
    atoms = list_swizzle_atoms(
        operand.extents, operand.contiguous_mode, plan.request.dtype, is_for_tma=True
    )
    shape = operand.staged_shape + order
    atom = choose_shared_atom(writer, atoms, shape, [f"s2r_{name}"], tune_call=None)
    writer.start_section(f"{name} in shared memory: the TMA swizzle with the fewest wavefronts.")
    writer.add_lines(f"atom_{name} = {atom}", f"s{name} = tile_to_shape(atom_{name}, {shape})")
    _add_register_copy_check(writer, name)
    _write_tma_load(writer, plan, operand)


def _write_descriptor_operand(writer: SheetWriter, plan: GemmPlan, operand: _Operand) -> None:
    """Write the sections of an `operand` that TMA writes, and that wgmma or tcgen05 reads."""
    name, row_count, order = operand.name, operand.instruction_rows, operand.tiling_order
    # An MN-major atom must also divide the rows that one instruction reads.
    rows = f"b{operand.mode}" if operand.major == "K" and plan.tiling.cta_count == 1 else row_count
    if plan.unit == "wgmma":
        selector, arch_argument = "ss_smem_selector", ""
        layout = f"tile_to_shape(atom_{name}, {operand.staged_shape}{order})"
    else:
        selector, arch_argument = "sm100_smem_selector", ', arch="sm_100"'
        m, n, k = plan.tiling.instruction_shape
        repeats = f"b{operand.mode}/{m if name == 'A' else n},bK/{k}"
        layout = f"tile_to_mma_shape(atom_{name}, (({row_count},{k}),{repeats},stages){order})"
    writer.start_section(
        f"{name} in shared memory: the widest swizzle that fits. {plan.unit} reads it through a "
        "descriptor, so there is no copy to registers."
    )
    writer.add_lines(
        f"atom_{name} = {selector}({operand.major}, Element, {rows}, bK)", f"s{name} = {layout}"
    )
    writer.add_legality_check(
        f"{plan.unit} can read {name}",
        f"descriptor_{name}",
        f'wgmma(s{name}, Element, major="{operand.major}", rows={row_count}{arch_argument})',
    )
    _write_tma_load(writer, plan, operand)


def _write_sheet(plan: GemmPlan, context: Context) -> SheetWriter:
    writer = SheetWriter(context)
    _write_parameters(writer, plan)
    _write_mma(writer, plan)
    for operand in _list_operands(plan):
        if plan.unit != "mma.sync":
            _write_descriptor_operand(writer, plan, operand)
        elif plan.uses_tma:
            _write_tma_register_operand(writer, plan, operand)
        else:
            _write_async_operand(writer, plan, operand)
    return writer


def build_gemm_sheet(plan: GemmPlan, context: Context) -> str:
    """Return the text of the GEMM sheet for `plan`."""
    extra_bytes = f", extra_bytes={MBARRIER_BYTES_PER_STAGE}*stages" if plan.uses_tma else ""
    usage = f'smem_usage(Element, sA, sB, arch="{plan.request.arch}"{extra_bytes})'
    writer = _write_sheet(plan, context)
    # The plan assumes compact layouts, but the tuner may have padded one.
    while (
        not plan.options.stage_count
        and plan.stage_count > 1
        and writer.compute_report(usage).status == "failed"
    ):
        plan = plan._replace(stage_count=plan.stage_count - 1)
        writer = _write_sheet(plan, context)
    writer.start_section(
        f"The shared memory of a block{', with two mbarriers for each stage' * plan.uses_tma}."
    )
    writer.add_legality_check("the stages fit in shared memory", "smem_bytes", usage)
    return writer.build_text()
