"""The choice of a GEMM's instruction, warp layout and stage count. It uses only arithmetic."""

from __future__ import annotations

import itertools
from typing import Literal, NamedTuple

from layouts.core.architectures import ARCHITECTURES
from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.linear_layout import WARP_SIZE
from layouts.descriptors.matrix_descriptor import MMA_K_BITS
from layouts.templates.request import TEMPLATE_ARCHITECTURES, TemplateRequest, find_nearest_tile

type MmaUnit = Literal["mma.sync", "wgmma", "tcgen05"]

MAX_AUTOMATIC_STAGES = 8
MBARRIER_BYTES_PER_STAGE = 16  # a full and an empty mbarrier
WARPGROUP_SIZE = 4 * WARP_SIZE
# The accumulator of CUTLASS's largest Hopper tile, 256x208, on two warpgroups.
_MAX_ACCUMULATOR_REGISTERS = 208
_MAX_BLOCK_ACCUMULATOR_REGISTERS = 256 * _MAX_ACCUMULATOR_REGISTERS
_PREFERRED_ACCUMULATOR_REGISTERS = 128
_MAX_INSTRUCTION_N = 256
_COMMON_TYPES = ("f16", "bf16", "tf32", "i8", "u8", "f64")
_FP8_TYPES = ("e4m3", "e5m2")
_INT4_TYPES = ("i4", "u4")


class GemmOptions(NamedTuple):
    """The major modes of A and B, each "K" or "MN", and the stage count, or None to choose it."""

    majors: tuple[str, str] = ("K", "K")
    stage_count: int | None = None

    def format_flags(self) -> str:
        """Return the flags that differ from their defaults, each after a space."""
        flags = [
            f" --{letter}-major {major}"
            for letter, major in zip("ab", self.majors, strict=True)
            if major != "K"
        ]
        return "".join(flags) + (f" --stages {self.stage_count}" if self.stage_count else "")


class MmaTiling(NamedTuple):
    """An instruction's (M, N, K), and the warps or warpgroups that issue it along (M, N)."""

    instruction_shape: tuple[int, int, int]
    atom_counts: tuple[int, int] = (1, 1)
    cta_count: int = 1


class GemmPlan(NamedTuple):
    """The decisions for a GEMM tile. `request.dtype` is the type that the tensor cores read."""

    request: TemplateRequest
    options: GemmOptions
    unit: MmaUnit
    tiling: MmaTiling
    uses_tma: bool
    stage_count: int

    @property
    def accumulator_dtype(self) -> DType:
        return _get_accumulator_dtype(self.request.dtype)


def _get_accumulator_dtype(dtype: DType) -> DType:
    return dtype if dtype.name == "f64" else DTYPES["i32" if dtype.name[0] in "iu" else "f32"]


def _list_dtype_names(capability: int) -> tuple[str, ...]:
    """Return the names of the types that the tensor cores of `capability` multiply unscaled."""
    return (
        *_COMMON_TYPES,
        *(_FP8_TYPES if capability >= 89 else ()),
        *(_INT4_TYPES if capability < 90 else ()),
    )


def _require_multiples(
    request: TemplateRequest, unit: MmaUnit, multiples: tuple[int, int, int]
) -> None:
    """Raise HardwareRuleError unless each extent of the tile is a multiple of its `multiples`."""
    violations = [
        f"{name} to be {'64 or ' * (unit == 'tcgen05' and name == 'M')}a multiple of {multiple}, "
        f"not {extent}"
        for name, extent, multiple in zip("MNK", request.tile, multiples, strict=True)
        if extent % multiple
    ]
    if violations:
        raise HardwareRuleError(
            "shape", f"{unit} on {request.dtype} requires {', and '.join(violations)}"
        )


def count_accumulator_registers(request: TemplateRequest, thread_count: int) -> int:
    """Return the 32-bit registers in which each of `thread_count` threads holds its part of C."""
    m, n, _ = request.tile
    return m * n * _get_accumulator_dtype(request.dtype).bits // 32 // thread_count


def _filter_by_registers(
    request: TemplateRequest, tilings: list[MmaTiling], threads_per_atom: int
) -> list[MmaTiling]:
    """Return the `tilings` whose accumulator fits in registers, or raise HardwareRuleError."""
    block_registers = count_accumulator_registers(request, 1)
    prefix = f"the {request.tile[0]}x{request.tile[1]} accumulator needs"
    if block_registers > _MAX_BLOCK_ACCUMULATOR_REGISTERS:
        raise HardwareRuleError(
            "registers",
            f"{prefix} {block_registers} registers, but at most "
            f"{_MAX_BLOCK_ACCUMULATOR_REGISTERS} of a block's 65536 can hold it",
        )
    register_counts = [
        block_registers // (tiling.atom_counts[0] * tiling.atom_counts[1] * threads_per_atom)
        for tiling in tilings
    ]
    if min(register_counts) > _MAX_ACCUMULATOR_REGISTERS:
        raise HardwareRuleError(
            "registers",
            f"{prefix} {min(register_counts)} registers in each thread, but at most "
            f"{_MAX_ACCUMULATOR_REGISTERS} of its 255 can hold it",
        )
    return [
        tiling
        for tiling, count in zip(tilings, register_counts, strict=True)
        if count <= _MAX_ACCUMULATOR_REGISTERS
    ]


def _choose_warp_tiling(request: TemplateRequest) -> MmaTiling:
    """Return the mma.sync tiling that loads the fewest fragments for CUTLASS's warp count."""
    (m, n, _), is_double = request.tile, request.dtype.bits == 64
    atom_m = 8 if is_double and request.capability != 90 else 16
    shape = (atom_m, 8, MMA_K_BITS // request.dtype.bits)
    _require_multiples(request, "mma.sync", (atom_m, 8, max(shape[2], 8)))
    preferred_warp_count = 8 if request.capability >= 120 else 4

    def get_sort_key(tiling: MmaTiling) -> tuple[int, ...]:
        m_count, n_count = tiling.atom_counts
        warp_count = m_count * n_count
        register_count = count_accumulator_registers(request, warp_count * WARP_SIZE)
        return (
            warp_count.bit_count() != 1,
            max(register_count, _PREFERRED_ACCUMULATOR_REGISTERS),
            warp_count < preferred_warp_count,
            abs(warp_count - preferred_warp_count),
            m // m_count + n // n_count,
            n_count,
        )

    tilings = [
        MmaTiling(shape, (m_count, n_count))
        for m_count, n_count in itertools.product(range(1, 9), repeat=2)
        if m_count * n_count <= 8 and m % (atom_m * m_count) == 0 and n % (8 * n_count) == 0
    ]
    return min(_filter_by_registers(request, tilings, WARP_SIZE), key=get_sort_key)


def _find_instruction_n(n: int, granularity: int, small_extents: tuple[int, ...] = ()) -> int:
    """Return the largest divisor of `n` up to 256 that an instruction can have, or 0.

    That is a multiple of `granularity`, or one of `small_extents`.
    """
    extents = (*small_extents, *range(granularity, _MAX_INSTRUCTION_N + 1, granularity))
    return max((extent for extent in extents if n % extent == 0), default=0)


def _choose_warpgroup_tiling(request: TemplateRequest) -> MmaTiling:
    """Return the wgmma tiling with the widest instruction, on two warpgroups if M allows it."""
    (m, n, _), k = request.tile, MMA_K_BITS // request.dtype.bits
    _require_multiples(request, "wgmma", (64, 8, k))
    granularity = 16 if request.dtype.name in ("i8", "u8") else 8
    tilings = [
        MmaTiling(
            (64, _find_instruction_n(n // n_count, granularity, (8, 24)), k), (m_count, n_count)
        )
        for m_count, n_count in ((2, 1), (3, 1), (1, 1), (1, 2), (5, 1), (7, 1))
        if m % (64 * m_count) == 0 and n % (8 * n_count) == 0
    ]
    return _filter_by_registers(request, tilings, WARPGROUP_SIZE)[0]


def _choose_tcgen05_tiling(request: TemplateRequest, options: GemmOptions) -> MmaTiling:
    """Return the largest tcgen05 instruction that divides the tile. M of 256 takes a CTA pair."""
    (m, n, _), bits = request.tile, request.dtype.bits
    # An MN-major row is at least 16 bytes, and 128 bytes of tf32.
    row_multiple = {8: 16, 16: 8, 32: 32}[bits] if options.majors[1] == "MN" else 8
    granularity = max(row_multiple, 16 if request.dtype.name in ("i8", "u8") and n > 8 else 8)
    # CuTe cannot tile an odd number of instructions with an M of 64 in tensor memory.
    m_multiple, n_repeats = (64 if m == 64 else 128), (1 if n <= _MAX_INSTRUCTION_N else 2)
    _require_multiples(
        request, "tcgen05", (m_multiple, granularity * n_repeats, MMA_K_BITS // bits)
    )
    cta_count = 2 if m % 256 == 0 and n % (2 * granularity * n_repeats) == 0 else 1
    instruction_m, instruction_n = m_multiple * cta_count, n // n_repeats
    column_count = m // instruction_m * n
    if column_count > (max_columns := ARCHITECTURES[request.capability].tmem_columns):
        raise HardwareRuleError(
            "columns",
            f"the {m}x{n} accumulator needs {column_count} columns of tensor memory, but "
            f"{request.arch} has {max_columns}",
        )
    return MmaTiling((instruction_m, instruction_n, MMA_K_BITS // bits), cta_count=cta_count)


def _select_unit(request: TemplateRequest) -> MmaUnit:
    if request.dtype.bits == 64 or request.capability not in (90, 100):
        return "mma.sync"
    return "wgmma" if request.capability == 90 else "tcgen05"


def _require_dtype(request: TemplateRequest) -> None:
    """Raise HardwareRuleError unless the architecture's tensor cores multiply the type."""
    names = _list_dtype_names(request.capability)
    if request.dtype.name in names:
        return
    if request.capability >= 100 and request.dtype.name in ("e2m1", "e2m3", "e3m2"):
        cause = f"{request.dtype} needs scale factors or padded TMA, which the template lacks"
    else:
        cause = f"the template has no tensor-core MMA for {request.dtype} on {request.arch}"
    raise HardwareRuleError("type", f"{cause}; it supports {', '.join(names)} and f32 as tf32")


def _require_majors(request: TemplateRequest, options: GemmOptions) -> None:
    """Raise HardwareRuleError if an operand is MN-major, and its type must be K-major."""
    if "MN" not in options.majors:
        return
    if _select_unit(request) == "wgmma" and request.dtype.bits != 16:
        raise HardwareRuleError(
            "major", f"wgmma transposes only 16-bit types, so {request.dtype} must be K-major"
        )
    if request.dtype.bits < 8:
        raise HardwareRuleError(
            "major", f"no load transposes {request.dtype}, so both operands must be K-major"
        )


def _choose_stage_count(
    request: TemplateRequest, options: GemmOptions, cta_count: int, uses_tma: bool
) -> int:
    """Return the requested stage count, or the largest that fits. Raise if it does not fit."""
    m, n, k = request.tile
    stage_bytes = (m + n) // cta_count * k * request.dtype.bits // 8
    stage_bytes += MBARRIER_BYTES_PER_STAGE * uses_tma
    # This leaves room to align B, which follows A.
    max_count = (request.max_shared_bytes - 1024 * bool(m * k * request.dtype.bits % 8192)) // (
        stage_bytes
    )
    min_count = options.stage_count or 1
    if max_count < min_count:
        raise HardwareRuleError(
            "capacity",
            f"a stage needs {stage_bytes} bytes of shared memory, so the "
            f"{request.max_shared_bytes} bytes of a block on {request.arch} hold {max_count}, "
            f"not {min_count}",
        )
    return options.stage_count or min(max_count, MAX_AUTOMATIC_STAGES)


def _build_plan(request: TemplateRequest, options: GemmOptions) -> GemmPlan:
    _require_dtype(request)
    _require_majors(request, options)
    unit = _select_unit(request)
    if unit == "tcgen05":
        tiling = _choose_tcgen05_tiling(request, options)
    else:
        tiling = (_choose_warpgroup_tiling if unit == "wgmma" else _choose_warp_tiling)(request)
    for name, extent, major in zip("MN", request.tile, options.majors, strict=False):
        if major == "MN" and extent * request.dtype.bits % 128:
            raise HardwareRuleError(
                "shape",
                f"an MN-major operand is copied in 16-byte vectors, so {name} must be a multiple "
                f"of {128 // request.dtype.bits}, not {extent}",
            )
    uses_tma = request.capability >= 90 and request.dtype.bits != 64
    stage_count = _choose_stage_count(request, options, tiling.cta_count, uses_tma)
    return GemmPlan(request, options, unit, tiling, uses_tma, stage_count)


def _format_nearest_flags(
    request: TemplateRequest, options: GemmOptions, error: HardwareRuleError
) -> str | None:
    """Return the flags of the nearest combination with a plan, given this one's `error`."""
    if error.rule == "type":
        capabilities = [
            capability
            for capability in TEMPLATE_ARCHITECTURES
            if request.dtype.name in _list_dtype_names(capability)
        ]
        if capabilities:
            nearest = min(capabilities, key=lambda other: abs(other - request.capability))
            request = request._replace(capability=nearest)
        else:
            has_fp8 = request.dtype.bits <= 8 and request.capability >= 89
            request = request._replace(dtype=DTYPES["e4m3" if has_fp8 else "f16"])
    try:
        _require_majors(request, options)
    except HardwareRuleError:
        options = options._replace(majors=("K", "K"))
    required_options = options
    if error.rule == "capacity":
        # If the tile itself is too large, suggest one that can be double-buffered.
        required_options = options._replace(stage_count=1 if options.stage_count else 2)
        options = options._replace(stage_count=None)
    nearest_request = find_nearest_tile(request, lambda other: _build_plan(other, required_options))
    return nearest_request and nearest_request.format_flags() + options.format_flags()


def plan_gemm(request: TemplateRequest, options: GemmOptions) -> GemmPlan:
    """Return the plan for `request`, in which f32 is multiplied as tf32.

    Raise LayoutError with the cause and the nearest valid flags if there is none.
    """
    if request.dtype.name == "f32":
        request = request._replace(dtype=DTYPES["tf32"])
    try:
        return _build_plan(request, options)
    except HardwareRuleError as error:
        flags = _format_nearest_flags(request, options, error)
        suffix = f". The nearest that works: {flags}" if flags else ""
        raise LayoutError(error.message + suffix) from None
