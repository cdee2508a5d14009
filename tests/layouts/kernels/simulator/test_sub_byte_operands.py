"""Tests of 4- and 6-bit element addresses, against the PTX manual and cuda.h."""

import itertools

import pytest

from layouts.descriptors.tensor_maps import from_driver_arguments
from layouts.kernels.simulator.memory.footprints import (
    compute_shared_box_pattern,
    locate_global_box,
    locate_k96_matrix,
)
from tests.support.ptx_fragments import (
    BAR_SYNC,
    MBARRIER_INIT,
    PROXY_FENCE,
    STORE_OUTPUT,
    TMEM_ALLOC,
    TMEM_LOAD,
    UMMA_COMMIT,
    audit_lines,
    format_spin_wait,
    list_errors,
)


def apply_swizzle_128b(address):
    return address ^ address >> 3 & 0x70


@pytest.mark.parametrize(
    ("data_type", "data_bytes", "row_bytes"), [(13, 16, 64), (14, 8, 128), (15, 12, 128)]
)
def test_padded_box_has_gap_after_every_16_elements(data_type, data_bytes, row_bytes):
    tensor_map = from_driver_arguments(data_type, 0, (256, 9), (192,), (128, 8), (1, 1), 0, 3)
    offset_parts = itertools.product(
        range(0, 1024, 128), range(0, row_bytes, 16), range(data_bytes)
    )
    assert compute_shared_box_pattern(tensor_map, 0).offsets.tolist() == [
        apply_swizzle_128b(sum(parts)) for parts in offset_parts
    ]
    packed_bytes, (start, pattern) = (
        row_bytes // 16 * data_bytes,
        locate_global_box(tensor_map, [128, 1]),
    )
    expected = [192 * y + packed_bytes + x for y in range(1, 9) for x in range(packed_bytes)]
    assert ((start + pattern.offsets).tolist(), tensor_map.transaction_bytes) == (
        expected,
        8 * packed_bytes,
    )


@pytest.mark.parametrize("start_offset", [0, 48, 80, 96, 112])
def test_48_byte_row_continues_in_next_buffer(start_offset):
    start, next_buffer = 4096 + start_offset, 1024
    descriptor = 2 << 61 | 1 << 52 | 1 << 46 | 64 << 32 | next_buffer // 16 << 16 | start // 16
    base, pattern = locate_k96_matrix(descriptor, 16)
    row_addresses = [
        start + k if start_offset + k < 128 else next_buffer + start_offset + k - 128
        for k in range(48)
    ]
    assert (base + pattern.offsets).tolist() == [
        [apply_swizzle_128b(128 * row + address) for address in row_addresses] for row in range(16)
    ]


STORE_LOW_HALVES = "mad.lo.u32 %e, %t, 16, %b; st.shared.u64 [%e], 0; st.shared.u64 [%e+2048], 0;"
PROLOGUE = [
    MBARRIER_INIT.format(1),
    STORE_LOW_HALVES + PROXY_FENCE + BAR_SYNC,
    TMEM_ALLOC,
    "mov.b64 %d, 0x0000401000080040;",
]
EPILOGUE = [UMMA_COMMIT + format_spin_wait(), TMEM_LOAD.format(3), STORE_OUTPUT]
MMA_F8F6F4 = "@%z tcgen05.mma.cta_group::1.kind::f8f6f4 [%m], %d, %d, {}, 0;"
TCGEN05_COPY = "@%z tcgen05.cp.cta_group::1.128x128b{} [%m], %d;"


@pytest.mark.parametrize(
    ("instruction", "expected_codes"),
    [
        (MMA_F8F6F4.format(0x08020010 | 5 << 7 | 5 << 10), []),
        (MMA_F8F6F4.format(0x08020010 | 5 << 7 | 3 << 10), ["uninitialised"]),
        (MMA_F8F6F4.format(0x08020010 | 5 << 10), ["uninitialised"]),
        (TCGEN05_COPY.format(".b8x16.b4x16_p64"), []),
        (TCGEN05_COPY.format(".b8x16.b6x16_p32"), ["uninitialised"]),
        (TCGEN05_COPY.format(""), ["uninitialised"]),
    ],
)
def test_only_4_bit_elements_fit_first_half_of_16_bytes(tmp_path, instruction, expected_codes):
    kernel = audit_lines(tmp_path, [*PROLOGUE, instruction, *EPILOGUE])
    assert [code for code, _ in list_errors(kernel)] == expected_codes
    assert "unknown" not in kernel.checks.values()


MMA_BLOCK_SCALED = (
    "@%z tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block{} [%m], %d, %d, {}, {}, 0;"
)


@pytest.mark.parametrize(
    ("block_size", "scale_id", "is_out_of_bounds"),
    [(32, 0, False), (32, 1, False), (32, 2, True), (16, 0, True)],
)
def test_scale_factors_for_k96_may_span_next_columns(
    tmp_path, block_size, scale_id, is_out_of_bounds
):
    """A's scale factors start in the last 4 of 32 columns; A repeats the same 8 rows."""
    instruction = MMA_BLOCK_SCALED.format(
        block_size, 1 << 31 | scale_id << 29 | 0x08020480, "[%m+28], [%m+16]"
    )
    set_descriptor = "mov.b64 %d, 0x4010400000400040;"
    kernel = audit_lines(
        tmp_path, [*PROLOGUE, set_descriptor, instruction, UMMA_COMMIT + format_spin_wait()]
    )
    assert kernel.checks["out-of-bounds"] == ("failed" if is_out_of_bounds else "passed")


def test_unmodeled_k_dimension_yields_unknown(tmp_path):
    instruction = MMA_BLOCK_SCALED.format(16, 1 << 3 | 0x08020480, "[%m+28], [%m+16]")
    assert (
        audit_lines(tmp_path, [*PROLOGUE, instruction, UMMA_COMMIT + format_spin_wait()]).checks[
            "race"
        ]
        == "unknown"
    )
