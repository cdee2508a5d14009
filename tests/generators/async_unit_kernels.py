"""Random kernels of one bulk copy, wgmma or remote shared-memory access, and their counters.

On a Hopper GPU, `python -m tests.generators.async_unit_kernels SEED COUNT [far]` prints each case
with Nsight Compute's counts. `far` selects accesses to another CTA's shared memory.

This module imports nothing from the product. The only wait in these kernels is bounded.
"""

import csv
import ctypes
import json
import math
import random
import subprocess
import sys

from tests.generators.edited_kernels import TensorOperand, check_cuda, encode_tensor_map

TENSOR_BYTES = 1 << 20
METRICS = {
    "sectors": (
        "l1tex__m_xbar2l1tex_read_sectors_mem_global_op_tma_ld.sum",
        "l1tex__m_l1tex2xbar_write_sectors_mem_global_op_tma_st.sum",
        "l1tex__m_l1tex2xbar_write_sectors_mem_global_op_tma_red.sum",
    ),
    "wavefronts": ("memory_l1_wavefronts_shared",),
}
_KERNEL_TEMPLATE = """.version 8.1
.target sm_90a
.address_size 64
.visible .entry k(.param .u64 plain, .param .align 64 .b8 map[128]) {cluster} {{
.shared .align 1024 .b8 tile[47104];
.shared .align 8 .b64 full;
.reg .b64 %g, %m;
.reg .b32 %polls;
.reg .pred %p;
ld.param.u64 %g, [plain];
mov.b64 %m, map;
cvta.param.u64 %m, %m;
{body}
}}"""
_EXPECT_TX = """mbarrier.init.shared::cta.b64 [full], 1;
mbarrier.arrive.expect_tx.shared::cta.b64 _, [full], {size};
"""
_POLL = """
mov.b32 %polls, 0;
POLL: mbarrier.try_wait.parity.shared::cta.b64 %p, [full], 0, 1000;
add.u32 %polls, %polls, 1;
setp.lt.and.u32 %p, %polls, 2000, !%p;
@%p bra POLL;"""
_LOAD = """cp.async.bulk{tensor}.shared::cluster.global.mbarrier::complete_tx::bytes
{shared_operand}, {global_operand}{size_operand}, [full];"""
_COMMIT_AND_WAIT = "\ncp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;"
_STORE_OPERANDS = " {global_operand}, {shared_operand}{size_operand};"
_STORE = "cp.async.bulk{tensor}.global.shared::cta.bulk_group" + _STORE_OPERANDS
_REDUCE = "cp.reduce.async.bulk{tensor}.global.shared::cta{add}" + _STORE_OPERANDS
_COPY_BODIES = {
    "load": _EXPECT_TX + _LOAD + _POLL,
    "store": _STORE + _COMMIT_AND_WAIT,
    "reduce": _REDUCE + _COMMIT_AND_WAIT,
}
_WGMMA_BODY = """.reg .b32 %d<128>, %a<4>;
.reg .b64 %x, %y;
mov.b64 %m, tile;
shr.u64 %m, %m, 4;
add.u64 %x, %m, {words[0]};
add.u64 %y, %m, {words[1]};
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n{n}{form} {{{accumulators}}}, {a}, %y, 0{flags};
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;
st.global.b32 [%g], %d0;"""
# Input type -> (mnemonic suffix, trailing scale operands).
_WGMMA_FORMS = {
    "f16": ("k16.f32.f16.f16", ", 1, 1"),
    "tf32": ("k8.f32.tf32.tf32", ", 1, 1"),
    "e4m3": ("k32.f32.e4m3.e4m3", ", 1, 1"),
    "s8": ("k32.s32.s8.s8", ""),
}


# Both CTAs of the cluster run this. A lane whose bit is set in `far` accesses the other CTA.
_REMOTE_ACCESS_BODY = """.reg .b32 %t, %r, %addr, %mbar, %v<4>;
mov.u32 %t, %tid.x;
setp.ne.u32 %p, %t, 0;
@%p bra READY;
{expect}READY: barrier.cluster.arrive; barrier.cluster.wait;
shr.u32 %r, {far}, %t; mov.u32 %addr, %cluster_ctarank; xor.b32 %r, %r, %addr;
and.b32 %r, %r, 1;
shr.u32 %t, %t, {repeats}; mul.lo.u32 %t, %t, {stride};
mov.u32 %addr, tile; add.u32 %addr, %addr, %t;
mapa.shared::cluster.u32 %addr, %addr, %r;
mapa.shared::cluster.u32 %mbar, full, %r;
{access}
barrier.cluster.arrive; barrier.cluster.wait;
xor.b32 %v0, %v0, %v1; xor.b32 %v0, %v0, %v2; xor.b32 %v0, %v0, %v3; st.global.b32 [%g], %v0;"""
_REMOTE_ACCESSES = {
    "ld": "ld.shared::cluster{form} {values}, [%addr];",
    "st": "st.shared::cluster{form} [%addr], {values};",
    "atom": "atom.shared::cluster.add.u32 %v0, [%addr], %t;",
    "st.async": "st.async.shared::cluster.mbarrier::complete_tx::bytes{form} [%addr], {values}, "
    "[%mbar];" + _POLL,
}


def _emit_remote_access(case):
    word_count = case["width"] // 4
    registers = ", ".join(f"%v{index}" for index in range(word_count))
    type_suffix, registers = (
        (f".v{word_count}.b32", f"{{{registers}}}") if word_count > 1 else (".b32", registers)
    )
    access = _REMOTE_ACCESSES[case["op"]].format(form=type_suffix, values=registers)
    return _REMOTE_ACCESS_BODY.format(
        expect=_EXPECT_TX.format(size=32 * case["width"]), access=access, **case
    )


def _emit_wgmma(case):
    suffix, scale_operands = _WGMMA_FORMS[case["dtype"]]
    return _WGMMA_BODY.format(
        words=case["words"],
        n=case["n"],
        form=suffix,
        accumulators=", ".join(f"%d{index}" for index in range(case["n"] // 2)),
        a="{%a0, %a1, %a2, %a3}" if case["a_in_registers"] else "%x",
        flags=scale_operands + "".join(f", {transpose}" for transpose in case["transposes"]),
    )


def build_case_ptx(case):
    """Return the PTX module for `case`.

    A case with a "box" is a TMA tensor copy, and one with a "size" is a non-tensor bulk copy.
    """
    if case["op"] == "wgmma":
        return _KERNEL_TEMPLATE.format(cluster="", body=_emit_wgmma(case))
    if "far" in case:
        return _KERNEL_TEMPLATE.format(
            cluster=".reqnctapercluster 2", body=_emit_remote_access(case)
        )
    fields = {"shared_operand": f"[tile+{case['shared']}]"}
    if box := case.get("box"):
        coordinates = ", ".join(map(str, case["corner"]))
        fields |= {
            "tensor": f".tensor.{len(box)}d",
            "global_operand": f"[%m, {{{coordinates}}}]",
            "size_operand": "",
        }
        fields |= {"size": 2 * math.prod(box), "add": ".add.bulk_group"}
    else:
        fields |= {
            "tensor": "",
            "global_operand": f"[%g+{case['global']}]",
            "size_operand": f", {case['size']}",
        }
        fields |= {"size": case["size"], "add": ".bulk_group.add.u32"}
    return _KERNEL_TEMPLATE.format(cluster="", body=_COPY_BODIES[case["op"]].format(**fields))


def build_map_operand(case):
    """Return the tensor map argument of `case`, or an 8x8 placeholder if it uses none."""
    shape, box = case.get("dims", (8, 8))[::-1], case.get("box", (8, 8))
    return TensorOperand("T", "f16", tuple(shape), tuple(box), case.get("swizzle", 0))


def _generate_wgmma_case(rng):
    def generate_descriptor():
        start = rng.choice([0, 0, 2, 4, 64, rng.randrange(64)])
        leading, stride = (rng.choice([1, 8, 16, 32, 64, rng.randrange(64)]) for _ in "ls")
        return rng.randrange(4) << 62 | stride << 32 | (leading % 33) << 16 | start

    dtype, in_registers = rng.choice([*_WGMMA_FORMS, "f16", "f16"]), rng.random() < 0.4
    n = rng.choice([8, 16, 24, *range(32, 257, 16 if dtype == "s8" else 8)])
    transposes = [rng.randrange(2) for _ in range(2 - in_registers)] if dtype == "f16" else []
    instruction = {"dtype": dtype, "n": n, "a_in_registers": in_registers, "transposes": transposes}
    return {
        "op": "wgmma",
        "lanes": rng.choice([128, 256]),
        **instruction,
        "words": [generate_descriptor(), generate_descriptor()],
    }


def _generate_async_case(rng):
    """Return a random wgmma, bulk copy or TMA tensor copy."""
    if rng.random() < 0.3:
        return _generate_wgmma_case(rng)
    op = rng.choice([*_COPY_BODIES, "load"])
    case = {"op": op, "lanes": 1 if op == "load" else rng.choice([1, 1, 32])}
    if rng.random() < 0.2:
        offsets = {space: 16 * rng.randrange(16) for space in ("shared", "global")}
        return case | offsets | {"size": 16 * rng.randint(1, rng.choice([20, 500]))}
    rank, swizzle = rng.choice([1, 2, 2, 2, 3]), rng.choice([0, 0, 32, 64, 128])
    box = [8 * rng.randint(1, (swizzle or 512) // 16), rng.randint(1, 20), 3][:rank]
    dims = [rng.choice([40, 72, 136, 256, 600]), rng.choice([7, 50]), 4][:rank]
    if rng.random() < 0.15:  # rows are contiguous in both memories
        dims[0] = box[0]
    if rank == 1:
        dims[0] += rng.randrange(8)
    # only a load may start out of bounds
    min_box_index = -1 if op == "load" and rng.random() < 0.3 else 0
    coordinates = [
        rng.randrange(min_box_index * box_extent, extent)
        for box_extent, extent in zip(box, dims, strict=True)
    ]
    if rng.random() < 0.4:
        coordinates = [
            box_index * box_extent for box_extent in box for box_index in [rng.randrange(2)]
        ]
    coordinates[0] &= -8
    tile = {"dims": dims, "box": box, "swizzle": swizzle, "corner": coordinates}
    return case | tile | {"shared": 128 * rng.randrange(8)}


def _generate_remote_case(rng):
    op = rng.choice([*_REMOTE_ACCESSES])
    width = 4 if op == "atom" else rng.choice([4, 8, 16])
    remote_lane_mask = rng.choice([0, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFF, rng.getrandbits(32)])
    stride = width * rng.choice([1, 1, 2, 3, 4, 8, 17, 32])
    addressing = {
        "far": remote_lane_mask,
        "stride": stride,
        "repeats": rng.choice([0, 0, 0, 1, 2, 5]),
    }
    return {"op": op, "lanes": 32, "width": width, **addressing}


def generate_cases(seed, case_count, kind=""):
    rng = random.Random(int(seed))
    return [
        (_generate_remote_case if kind == "far" else _generate_async_case)(rng)
        for _ in range(int(case_count))
    ]


def get_block_count(case):
    return 2 if "far" in case else 1


def _launch_cases(cases):
    from cuda.bindings import driver as cuda

    check_cuda(cuda.cuInit(0))
    check_cuda(cuda.cuCtxSetCurrent(check_cuda(cuda.cuDevicePrimaryCtxRetain(0))))
    address = check_cuda(cuda.cuMemAlloc(TENSOR_BYTES))
    for case in cases:
        module = check_cuda(cuda.cuModuleLoadData(build_case_ptx(case).encode() + b"\0"))
        arguments = (
            int(address),
            check_cuda(encode_tensor_map(cuda, build_map_operand(case), address)),
        )
        kernel = check_cuda(cuda.cuModuleGetFunction(module, b"k"))
        dimensions = get_block_count(case), 1, 1, case["lanes"], 1, 1
        check_cuda(
            cuda.cuLaunchKernel(kernel, *dimensions, 0, 0, (arguments, (ctypes.c_void_p, None)), 0)
        )
        check_cuda(cuda.cuCtxSynchronize())


def main(*arguments):
    metrics = ",".join(name for names in METRICS.values() for name in names)
    profiler_command = f"ncu --clock-control none --page raw --csv --metrics {metrics}".split()
    launch_command = [
        sys.executable,
        "-m",
        "tests.generators.async_unit_kernels",
        "launch",
        *arguments,
    ]
    csv_text = subprocess.run(
        [*profiler_command, *launch_command], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    _units, *rows = csv.DictReader(line for line in csv_text.split("\n") if line.startswith('"'))
    for case, row in zip(generate_cases(*arguments), rows, strict=True):
        counts = {
            key: sum(int(row[name].replace(",", "")) for name in names) // get_block_count(case)
            for key, names in METRICS.items()
        }
        print(json.dumps(case | counts))


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        _launch_cases(generate_cases(*sys.argv[2:]))
    else:
        main(*sys.argv[1:])
