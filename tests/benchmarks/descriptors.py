"""Run generated tensor maps and wgmma descriptors on a Hopper GPU and verify every element.

This needs nvcc, since the code that `tma` prints is compiled unmodified.
"""

import ctypes
import random
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from layouts import Layout
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.dtypes import DTYPES
from layouts.core.tensor import make_placeholder_tensor
from layouts.descriptors.matrix_descriptor import MatrixDescriptor
from layouts.hardware.legality_operations import tensor_map, tma, wgmma, wgmma_layout
from tests.generators.tiles import DTYPE_NAME_BY_BITS, generate_tma_copy, generate_wgmma_operand

SHARED_BYTES, IDENTITY_BYTE_OFFSET, SENTINEL_BYTE = 128 * 1024, 120 * 1024, 0xEE
NUMPY_DTYPE_BY_BITS = {8: np.uint8, 16: np.float16, 32: np.float32}


def to_pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


def build_library(encode_snippets):
    """Compile and load descriptors.cu with a function `encodeN` for each of `encode_snippets`."""
    encoders = "".join(
        f'extern "C" int encode{index}(void* address, CUtensorMap* output_map) {{\n'
        f"{code}\n*output_map = map; return status; }}\n"
        for index, code in enumerate(encode_snippets)
    )
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "all.cu"), Path(directory, "all.so")
        source.write_text(Path(__file__).with_suffix(".cu").read_text() + encoders)
        flags = ["-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC", "-lcuda"]
        subprocess.run(["nvcc", "-w", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def generate_tile_load(rng, bits):
    """Return (report, boxes, shared offsets, global offsets) for a random tensor's last tile.

    The global offset of an out-of-bounds element is -1.
    """
    gmem, tile = generate_tma_copy(rng, bits)
    report = tma(
        BLOCKING_CONTEXT,
        make_placeholder_tensor(gmem, tile.dtype),
        make_placeholder_tensor(tile.layout, tile.dtype),
        tile.dtype,
    ).report
    starts = report.box_tiling.box_offsets.table()[0]
    boxes = [starts * bits // 8, *report.box_tiling.locate_offsets(starts)[1]]
    tile_extents, tile_coordinates = (
        (*tile.unswizzled_layout.extents, 1),
        np.indices((*tile.unswizzled_layout.extents, 1)),
    )
    coordinates = [
        (extent - 1) // tile_extent * tile_extent + coordinate
        for extent, tile_extent, coordinate in zip(
            gmem.extents, tile_extents, tile_coordinates, strict=False
        )
    ]
    in_bounds = np.all(
        [coordinate < extent for coordinate, extent in zip(coordinates, gmem.extents, strict=True)],
        axis=0,
    )
    global_offsets = sum(
        coordinate * stride for coordinate, stride in zip(coordinates, gmem.stride, strict=True)
    )
    return report, boxes, tile.layout.table(), np.where(in_bounds, global_offsets, -1)[..., 0]


def generate_strided_load(rng, bits):
    """Return the same tuple as `generate_tile_load` for one strided box at the tensor's origin."""
    swizzle, row_count, shared_address = (
        rng.choice([0, 32, 64, 128]),
        rng.randint(1, 20),
        128 * rng.randrange(9),
    )
    row_length = rng.randint(1, (swizzle or 128) // 16) * 128 // bits
    element_strides, pitch = (rng.choice([1, 1, 2, 3]), rng.randint(1, 4)), 2048 // bits
    dtype, dims = DTYPES[DTYPE_NAME_BY_BITS[bits]], (pitch, 24)
    result = tensor_map(
        dtype, dims, (256,), (row_length, row_count), swizzle, element_strides, at=shared_address
    )
    x, y = np.indices(result.value.extents)
    return (
        result.report,
        [[shared_address], [0], [0]],
        result.value.table(),
        x + y * element_strides[1] * pitch,
    )


def verify_load(library, load_index, report, boxes, shared_offsets, global_offsets):
    """Run the load `load_index` and return whether shared memory has the expected contents."""
    element_bytes = report.tensor_map.dtype.bits // 8
    tensor = np.random.default_rng(load_index).integers(
        1, 200, (1 << 20, element_bytes), dtype=np.uint8
    )
    shared = np.full((SHARED_BYTES // element_bytes, element_bytes), SENTINEL_BYTE, dtype=np.uint8)
    expected, box_table = shared.copy(), np.zeros((len(boxes[0]), 6), dtype=np.int32)
    expected[shared_offsets] = np.where(global_offsets[..., None] < 0, 0, tensor[global_offsets])
    box_table[:, : len(boxes)] = np.transpose(boxes)
    status = library.run_load(
        getattr(library, f"encode{load_index}"), to_pointer(tensor), ctypes.c_size_t(tensor.nbytes),
        to_pointer(box_table), len(box_table), len(report.dims), report.bytes, to_pointer(shared),
    )  # fmt: skip
    return status == 0 and (shared == expected).all()


def probe_operand_offsets(library, descriptor, bits, is_k_major, is_operand_b):
    """Return the element offsets that wgmma reads through `descriptor`.

    The operand is multiplied by the identity three times, with one base-64 digit of each element's
    offset as its value.
    """
    dtype, k = DTYPES[DTYPE_NAME_BY_BITS[bits]], 256 // bits
    identity_layout = Layout(
        ((8, 8), (k // 2, 2)),
        ((k // 2, 8 * k), (1, 4 * k)),
        offset=IDENTITY_BYTE_OFFSET * 8 // bits,
    )
    descriptors = [
        descriptor,
        int(
            wgmma(make_placeholder_tensor(identity_layout, dtype), dtype).report.descriptors[0], 16
        ),
    ]
    thread, value = np.indices((128, 32))
    row = thread // 32 * 16 + thread % 32 // 4 + value // 2 % 2 * 8
    column, offsets = thread % 4 * 2 + value % 2 + value // 4 * 8, np.zeros((64, 64), dtype=int)
    for shift in (0, 6, 12):
        shared = (np.arange(SHARED_BYTES * 8 // bits) >> shift & 63).astype(
            NUMPY_DTYPE_BY_BITS[bits]
        )
        shared[identity_layout.table()] = np.eye(64, k)
        d = np.zeros((128, 32), dtype=np.int32 if bits == 8 else np.float32)
        a, b = map(ctypes.c_uint64, descriptors[::-1] if is_operand_b else descriptors)
        transposed = 0 if is_k_major else 1 + is_operand_b
        assert not library.run_multiply(to_pointer(shared), a, b, bits, transposed, to_pointer(d))
        offsets[row, column] += d.astype(int) << shift
    return (offsets.T if is_operand_b else offsets)[:, :k]


def verify_descriptors(library, rng, bits, major):
    """Yield (label, passed) for each descriptor of a random tile, and one with a base offset."""
    tile, k, is_operand_b = generate_wgmma_operand(rng, bits, major), 256 // bits, rng.randrange(2)
    report = wgmma(make_placeholder_tensor(tile.layout, tile.dtype), tile.dtype, rows=64).report
    for step, descriptor in enumerate(report.descriptors):
        expected = tile.layout.table(range(64), range(step * k, step * k + k))
        yield (
            "wgmma",
            (
                probe_operand_offsets(library, int(descriptor, 16), bits, major, is_operand_b)
                == expected
            ).all(),
        )
    first = MatrixDescriptor.from_bits(int(report.descriptors[0], 16))
    descriptor = replace(
        first, start_address=1024 + 128 * rng.randrange(8), base_offset=rng.randint(1, 7)
    ).encoded_bits
    expected = wgmma_layout(descriptor, tile.dtype, (64, k), report.major).value.table()
    yield (
        "base offset",
        (probe_operand_offsets(library, descriptor, bits, major, is_operand_b) == expected).all(),
    )


def main():
    rng, counts = random.Random(0), Counter()
    configurations = [
        (generate, bits)
        for generate in (generate_tile_load, generate_strided_load)
        for bits in DTYPE_NAME_BY_BITS
    ] * 25
    loads = [generate(rng, bits) for generate, bits in configurations]
    library = build_library(load[0].code for load in loads)
    for bits, major in [(8, 1), (16, 1), (16, 0), (32, 1)] * 16:
        for label, passed in verify_descriptors(library, rng, bits, major):
            counts[f"{label}, {bits} bits, {'K' if major else 'MN'}-major", bool(passed)] += 1
    for load_index, ((generate, bits), load) in enumerate(zip(configurations, loads, strict=True)):
        passed = bool(verify_load(library, load_index, *load))
        counts[f"{generate.__name__.removeprefix('generate_')}, {bits} bits", passed] += 1
        if not passed:
            print("differs:", load[0].tensor_map)
    for name in sorted({name for name, _ in counts}):
        print(f"{name}: {counts[name, True]} of {counts[name, True] + counts[name, False]}")
    raise SystemExit(any(not passed for _, passed in counts))


if __name__ == "__main__":
    main()
