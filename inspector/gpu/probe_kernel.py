"""The probe kernel as PTX text, which the driver compiles without a CUDA toolkit.

Every warp of one block repeats the same access. Shared memory serves one wavefront per cycle, so
the cycles per warp instruction equal its wavefront count.
"""

from __future__ import annotations

from layouts.core.linear_layout import WARP_SIZE
from layouts.hardware.transactions import ADDRESS_LANE_COUNTS, ROW_BYTES

THREAD_COUNT = 1024
UNROLL_FACTOR = 16
ITERATION_COUNT = 64
WARP_INSTRUCTION_COUNT = THREAD_COUNT // WARP_SIZE * UNROLL_FACTOR * ITERATION_COUNT
SHARED_BYTES = 48 * 1024
ADDRESSABLE_BYTES = SHARED_BYTES - UNROLL_FACTOR * ROW_BYTES

_PTX_TYPE_BY_WIDTH = {1: "u8", 2: "u16", 4: "u32", 8: "v2.u32", 16: "v4.u32"}


def get_min_capability(op: str) -> tuple[int, int]:
    """Return the lowest compute capability on which `op` can be probed."""
    return {"ldmatrix": (7, 5), "stmatrix": (9, 0)}.get(op.partition(".")[0], (5, 0))


def _format_instruction(op: str, width: int, unroll_index: int) -> str:
    """Return the PTX for one `op` of `width` bytes, offset by `unroll_index` rows."""
    address = f"[%address+{unroll_index * ROW_BYTES}]"
    is_matrix = "matrix" in op
    register_count = ADDRESS_LANE_COUNTS[op] // 8 if is_matrix else max(width // 4, 1)
    registers = [f"%v{index}" for index in range(register_count)]
    operand = "{" + ", ".join(registers) + "}" if is_matrix or register_count > 1 else registers[0]
    if is_matrix:
        opcode = f"{op.partition('.')[0]}.sync.aligned.m8n8.x{register_count}.shared.b16"
    else:
        opcode = f"@%active {op}.volatile.shared.{_PTX_TYPE_BY_WIDTH[width]}"
    if op.startswith("st"):
        return f"{opcode} {address}, {operand};"
    # ldmatrix cannot be volatile, so its results are used to prevent dead-code elimination.
    uses = [f"xor.b32 %sum, %sum, {register};" for register in registers if is_matrix]
    return " ".join([f"{opcode} {operand}, {address};", *uses])


def build_probe_ptx(op: str, width: int) -> str:
    """Return the PTX of `probe(lanes, out, zero)`, which times `op` at `width` bytes per lane.

    `lanes` points to 32 byte offsets, negative for an inactive lane. The elapsed cycle count is
    stored at `out`. `zero` must be 0, and prevents the compiler from hoisting the accesses.
    """
    body = "\n    ".join(
        _format_instruction(op, width, unroll_index) for unroll_index in range(UNROLL_FACTOR)
    )
    major, minor = get_min_capability(op)
    return f"""
.version {"7.8" if major >= 9 else "6.5"}
.target sm_{major}{minor}
.address_size 64
.visible .entry probe(.param .u64 lanes, .param .u64 out, .param .u32 zero)
.maxntid {THREAD_COUNT}, 1, 1
{{
    .shared .align 1024 .b8 memory[{SHARED_BYTES}];
    .reg .b32 %v<4>, %thread, %lane, %address, %base, %zero, %loop, %sum;
    .reg .b64 %pointer, %offset, %start, %stop;
    .reg .pred %active, %more, %first;
    mov.u32 %thread, %tid.x;
    and.b32 %lane, %thread, 31;
    ld.param.u64 %pointer, [lanes];
    mul.wide.u32 %offset, %lane, 4;
    add.u64 %pointer, %pointer, %offset;
    ld.global.u32 %address, [%pointer];
    setp.ge.s32 %active, %address, 0;
    max.s32 %address, %address, 0;
    mov.u32 %base, memory;
    add.u32 %address, %address, %base;
    ld.param.u32 %zero, [zero];
    mov.u32 %v0, %thread; mov.u32 %v1, %lane; mov.u32 %v2, %address; mov.u32 %v3, %zero;
    mov.u32 %sum, 0;
    mov.u32 %loop, 0;
    bar.sync 0;
    mov.u64 %start, %clock64;
again:
    .pragma "nounroll";
    {body}
    add.u32 %address, %address, %zero;  // the compiler cannot know it, so nothing is hoisted
    add.u32 %loop, %loop, 1;
    setp.lt.u32 %more, %loop, {ITERATION_COUNT};
    @%more bra again;
    bar.sync 0;
    mov.u64 %stop, %clock64;
    sub.u64 %stop, %stop, %start;
    ld.param.u64 %pointer, [out];
    setp.eq.u32 %first, %thread, 0;
    @%first st.global.u64 [%pointer], %stop;
    st.global.u32 [%pointer+8], %sum;
    ret;
}}
"""
