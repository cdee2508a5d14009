"""Print Triton's linear layouts for random encodings.

Run `python record_triton_layouts.py COUNT` with Triton 3.9. Each JSON line has the Gluon
constructor, a shape, the TTGIR type that Triton prints for them, and the bases.
"""

import json
import os
import random
import re
import sys

from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language

rng = random.Random(0)
choose = rng.choice


def generate_sizes(rank, max_log2):
    """Return `rank` random powers of two, each at most `2**max_log2`."""
    return [1 << rng.randint(0, max_log2) for _ in range(rank)]


def generate_factors(rank, log2_product):
    """Return `rank` random powers of two whose product is `2**log2_product`."""
    dims = [rng.randrange(rank) for _ in range(log2_product)]
    return [1 << dims.count(dim) for dim in range(rank)]


def generate_order(rank):
    return rng.sample(range(rank), rank)


def generate_warps_per_cta(rank):
    return generate_factors(rank, rng.randint(0, 3))


def generate_blocked(rank):
    threads_per_warp = generate_factors(rank, choose([5, 5, 6]))
    size_per_thread, warps_per_cta = generate_sizes(rank, 2), generate_warps_per_cta(rank)
    order = generate_order(rank)
    return f"gl.BlockedLayout({size_per_thread}, {threads_per_warp}, {warps_per_cta}, {order})"


def generate_mma(rank):
    if rank == 2 and choose([0, 1]):
        shape = [16, 8 << rng.randint(0, 5), choose([8, 16, 32])]
        warps_per_cta = choose([[4, 1], [4, 2], [8, 1], [8, 2]])
        return f"gl.NVMMADistributedLayout([3, 0], {warps_per_cta}, {shape})"
    shape = [1] * (rank - 2) + [choose([16, 16, 8]), 8]
    keywords = f"version=[2, 0], warps_per_cta={generate_warps_per_cta(rank)}, instr_shape={shape}"
    return f"gl.NVMMADistributedLayout({keywords})"


def generate_mfma(rank):
    shape = choose([[32, 32, 8], [16, 16, 16], [32, 32, 16], [16, 16, 4], [4, 64, 4], [64, 4, 4]])
    bits = choose([32, 64]) if shape == [16, 16, 4] else None
    tiles = choose([None, [1] * (rank - 2) + generate_sizes(2, 1)])
    is_transposed, warps_per_cta = choose([True, False]), generate_warps_per_cta(rank)
    return f"gl.amd.AMDMFMALayout(3, {shape}, {is_transposed}, {warps_per_cta}, {bits}, {tiles})"


def generate_dot_operand(rank):
    generate_parent = choose(
        [generate_mma, generate_mma, generate_mfma, generate_mfma, generate_blocked]
    )
    k_width = 0 if generate_parent is generate_blocked else 1 << rng.randint(0, 4)
    return f"gl.DotOperandLayout({choose([0, 1])}, {generate_parent(rank)}, {k_width})"


def make_identity_bases(shape):
    """Return one basis vector for each bit of each dimension of `shape`."""
    dims = range(len(shape))
    return [
        [(1 << bit) * (axis == dim) for axis in dims]
        for dim in dims
        for bit in range(shape[dim].bit_length() - 1)
    ]


def generate_linear(rank):
    shape = generate_factors(rank, rng.randint(6, 10))
    bases = make_identity_bases(shape) + [[0] * rank] * choose([0, 0, 1, 2])
    rng.shuffle(bases)
    register_start = rng.randint(5, 6)
    registers, lanes, warps = bases[register_start:], bases[:5], bases[5:register_start]
    return f"gl.DistributedLinearLayout({registers}, {lanes}, {warps}, [], {shape})"


def generate_distributed(rank):
    """Return the Gluon constructor of a random register layout of rank `rank`."""
    generators = [
        generate_blocked,
        generate_linear,
        *[generate_slice] * (rank < 3),
        *[generate_mma, generate_mfma, generate_dot_operand, generate_dot_operand]
        * (rank in (2, 3)),
    ]
    return choose(generators)(rank)


def generate_slice(rank):
    return f"gl.SliceLayout({rng.randint(0, rank)}, {generate_distributed(rank + 1)})"


def generate_memory_layout(shape):
    """Return the Gluon constructor of a random shared-memory or tensor-memory layout."""
    rank = len(shape)
    bases = make_identity_bases(shape)
    rng.shuffle(bases)
    for _ in range(rng.randint(0, 6) * (len(bases) > 1)):
        target, source = rng.sample(range(len(bases)), 2)
        bases[target] = [a ^ b for a, b in zip(bases[target], bases[source], strict=True)]
    swizzle_bytes, element_bits = choose([0, 32, 64, 128]), choose([8, 16, 32, 64])
    padded = (swizzle_bytes, element_bits) == (128, 8) and choose([True, False])
    transposed = rank == 2 and choose([True, False])
    nvmma = f"gl.NVMMASharedLayout({swizzle_bytes}, {element_bits}, {rank}, {transposed}, {padded})"
    swizzled = "gl.SwizzledSharedLayout({}, {}, {}, {})".format(
        *generate_sizes(3, 4), generate_order(rank)
    )
    block = [choose([64, 128]), 8 << rng.randint(0, 4)]
    tmem = f"gl.nvidia.blackwell.TensorMemoryLayout({block}, {choose([1, 2])})"
    return choose(
        [nvmma, nvmma, swizzled, f"gl.SharedLinearLayout({bases})", *[tmem] * (rank == 2)]
    )


def query_triton(builder, constructor, shape):
    """Return the JSON record of Triton's type and bases for `constructor` at `shape`."""
    layout = eval(constructor, {"gl": language})
    attribute = layout._to_ir(builder)
    linear_layout = builder.to_linear_layout(attribute, shape)
    key_by_attribute = {
        "reg_bases": "register",
        "lane_bases": "lane",
        "warp_bases": "warp",
        "offset_bases": "offset",
        "rows": "row",
        "cols": "column",
    }
    bases = {
        key: getattr(linear_layout, name)
        for name, key in key_by_attribute.items()
        if hasattr(linear_layout, name)
    }
    if "lane" in bases:
        ir_type = builder.get_distributed_ty(builder.get_half_ty(), shape, attribute)
    elif "row" in bases:
        ir_type = builder.get_tensor_mem_desc_ty(builder.get_half_ty(), shape, attribute, shape)
    else:
        ir_type = builder.get_shared_mem_desc_ty(builder.get_half_ty(), shape, attribute, shape)
    return {
        "gluon": constructor,
        "input": re.sub(r"\s+", " ", str(ir_type)),
        "shape": shape,
    } | bases


def main():
    context = ir.context()
    ir.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context)
    for _ in range(int(sys.argv[1])):
        rank = choose([1, 2, 2, 2, 2, 3])
        shape = (
            generate_factors(rank, rng.randint(0, 14))
            if choose([0, 1])
            else generate_sizes(rank, {1: 10, 2: 9, 3: 5}[rank])
        )
        constructor = (
            generate_distributed(rank) if rng.random() < 0.6 else generate_memory_layout(shape)
        )
        if os.fork():  # Triton aborts the process on many invalid layouts
            os.wait()
            continue
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            print(
                json.dumps(query_triton(builder, constructor, shape), separators=(",", ":")),
                flush=True,
            )
        finally:
            os._exit(0)


main()
