"""PTX snippets that each compute a number in `%out`, in each of 64 threads.

On a Hopper GPU, `python -m tests.generators.ptx_snippets > tests/data/hopper-registers.json`
records the results. No snippet has a loop, so none can wait indefinitely on an mbarrier.
"""

import base64
import itertools
import json

import numpy as np

SNIPPET_THREAD_COUNT = 64
_EDGE_VALUES = [0, 1, -1, 2, 31, 32, 33, 64, 255, 256, 1 << 15, 1 << 31, (1 << 31) - 1, 1 << 63]


def _emit_operand_setup(name, seed):
    """Return PTX that initializes the 16-, 32- and 64-bit registers of the operand `name`.

    The value is a 64-bit hash of the thread index and `seed`. In most threads it is replaced by an
    edge value or a small number.
    """
    ptx = f"""cvt.u64.u32 %x, %t; add.u64 %x, %x, {seed}; mul.lo.u64 %x, %x, 0x9e3779b97f4a7c15;
shr.u64 %y, %x, 29; xor.b64 %x, %x, %y; mul.lo.u64 %x, %x, 0xbf58476d1ce4e5b9;
shr.u64 %y, %x, 59; mov.b64 %{name}64, %x; setp.gt.u64 %p, %y, 23; @%p and.b64 %{name}64, %x, 63;"""
    for index, edge_value in enumerate(_EDGE_VALUES):
        ptx += f"\nsetp.eq.u64 %p, %y, {index}; @%p mov.b64 %{name}64, {edge_value % (1 << 64)};"
    return f"{ptx}\ncvt.u32.u64 %{name}32, %{name}64; cvt.u16.u64 %{name}16, %{name}64;"


def build_snippet_kernel(snippet, epilogue):
    """Return a PTX module that initializes the operands, then runs `snippet` and `epilogue`."""
    declarations = "".join(
        f".reg .b{bits} {', '.join(f'%{name}{bits}' for name in 'abcdr')};" for bits in (16, 32, 64)
    )
    operand_setup = "\n".join(
        _emit_operand_setup(name, 1000 * index + 7) for index, name in enumerate("abcd")
    )
    return f""".version 8.0
.target sm_90a
.address_size 64
.visible .entry k(.param .u64 results) {{
{declarations} .reg .b64 %x, %y; .reg .b32 %t, %lane, %out, %m; .reg .pred %p, %q, %v;
.shared .align 8 .b64 gate;
mov.u32 %t, %tid.x; mov.u32 %lane, %laneid; mov.u32 %out, 0;
{operand_setup}
and.b32 %m, %a32, 16; setp.ne.u32 %v, %m, 0;
{snippet}
{epilogue}
ret; }}"""


_FOLD_RESULT_BY_BITS = {
    16: "cvt.u32.u16 %out, %r16;",
    32: "mov.b32 %out, %r32;",
    64: "mov.b64 {%out, %m}, %r64; mad.lo.u32 %out, %m, 2654435761, %out;",
}
_PACK_PREDICATES = "selp.u32 %out, 1, 0, %p; @%q add.u32 %out, %out, 2;"


def _emit_instruction(mnemonic, result_bits, *sources):
    """Return PTX that runs `mnemonic` and folds its `result_bits`-bit result into `%out`.

    Each of `sources` is either the width of an operand register or the text of an operand.
    """
    operands = (
        f"%{name}{source}" if isinstance(source, int) else source
        for name, source in zip("abcd", sources, strict=False)
    )
    return f"{mnemonic} %r{result_bits}, {', '.join(operands)}; {_FOLD_RESULT_BY_BITS[result_bits]}"


def _iter_arithmetic_snippets():
    for sign, bits in itertools.product("us", (16, 32, 64)):
        for name in ("add", "sub", "min", "max", "mul.lo", "mul.hi"):
            yield _emit_instruction(f"{name}.{sign}{bits}", bits, bits, bits)
        for name in ("div", "rem"):  # the divisor is neither 0 nor -1
            yield (
                f"or.b{bits} %b{bits}, %b{bits}, 1; and.b{bits} %b{bits}, %b{bits}, -3; "
                + _emit_instruction(f"{name}.{sign}{bits}", bits, bits, bits)
            )
        yield from (
            _emit_instruction(f"mad.{half}.{sign}{bits}", bits, bits, bits, bits)
            for half in ("lo", "hi")
        )
        yield _emit_instruction(f"shr.{sign}{bits}", bits, bits, 32)
        if bits < 64:
            yield _emit_instruction(f"mul.wide.{sign}{bits}", 2 * bits, bits, bits)
            yield _emit_instruction(f"mad.wide.{sign}{bits}", 2 * bits, bits, bits, 2 * bits)
        if bits > 16:
            yield _emit_instruction(f"bfind.{sign}{bits}", 32, bits)
            # PTX restricts a bit field's position and length to 0..255.
            mask_field = "and.b32 %b32, %b32, 255; and.b32 %c32, %c32, 255; "
            yield mask_field + _emit_instruction(f"bfe.{sign}{bits}", bits, bits, 32, 32)
        for comparison in ("eq", "ne", "lt", "le", "gt", "ge"):
            yield f"setp.{comparison}.{sign}{bits} %p|%q, %a{bits}, %b{bits}; {_PACK_PREDICATES}"
    for bits in (16, 32, 64):
        yield from (_emit_instruction(f"{name}.s{bits}", bits, bits) for name in ("neg", "abs"))
        yield from (_emit_instruction(f"{name}.b{bits}", bits, bits) for name in ("not", "cnot"))
        yield from (
            _emit_instruction(f"{name}.b{bits}", bits, bits, bits) for name in ("and", "or", "xor")
        )
        yield from (_emit_instruction(f"{name}.b{bits}", bits, bits, 32) for name in ("shl", "shr"))
        yield _emit_instruction(f"selp.b{bits}", bits, bits, bits, "%v")
    for bits in (32, 64):
        yield from (_emit_instruction(f"{name}.b{bits}", 32, bits) for name in ("popc", "clz"))
        yield _emit_instruction(f"brev.b{bits}", bits, bits)
        mask_field = "and.b32 %c32, %c32, 255; and.b32 %d32, %d32, 255; "
        yield mask_field + _emit_instruction(f"bfi.b{bits}", bits, bits, bits, 32, 32)
    for direction, mode in itertools.product("lr", ("wrap", "clamp")):
        yield _emit_instruction(f"shf.{direction}.{mode}.b32", 32, 32, 32, 32)
    for comparison, boolean_op in zip(
        ("lo", "ls", "hi", "hs"), ("and", "or", "xor", "and"), strict=True
    ):
        yield f"setp.{comparison}.{boolean_op}.u32 %p|%q, %a32, %b32, !%v; {_PACK_PREDICATES}"
    yield _emit_instruction("prmt.b32", 32, 32, 32, 32)
    yield from (
        _emit_instruction("lop3.b32", 32, 32, 32, 32, table) for table in ("0x96", "0xe8", "0x1a")
    )
    yield f"mov.b64 %r64, {{%a16, %b16, %c16, %d16}}; {_FOLD_RESULT_BY_BITS[64]}"
    yield f"mov.b64 {{_, %b16, %r16, %d16}}, %a64; {_FOLD_RESULT_BY_BITS[16]}"
    yield f"setp.lt.s32 %p, %a32, %b32; xor.pred %q, %p, %v; not.pred %p, %p; {_PACK_PREDICATES}"
    for name in ("eq", "lt", "le", "gt", "ge"):
        yield f"mov.u32 %out, %lanemask_{name};"


def _iter_conversion_snippets():
    types = [(sign, bits) for sign in "us" for bits in (8, 16, 32, 64)]
    for (target_sign, target_bits), (source_sign, source_bits) in itertools.product(types, types):
        # A register may be wider than the instruction's type.
        yield _emit_instruction(
            f"cvt.{target_sign}{target_bits}.{source_sign}{source_bits}",
            max(target_bits, 32),
            max(source_bits, 32),
        )
        if target_bits < source_bits or (
            target_sign != source_sign and not (target_sign == "s" and target_bits > source_bits)
        ):
            yield _emit_instruction(
                f"cvt.sat.{target_sign}{target_bits}.{source_sign}{source_bits}",
                max(target_bits, 32),
                max(source_bits, 32),
            )


def _iter_collective_snippets():
    mix_predicate = "@%p xor.b32 %out, %out, 0x5555;"
    clamps_by_mode = {
        "up": ("0", "0x1800"),
        **dict.fromkeys(("down", "bfly", "idx"), ("31", "0x181f")),
    }
    for mode, clamps in clamps_by_mode.items():
        for lane_operand, clamp in itertools.product(("5", "%b32"), (*clamps, "12")):
            shuffle = f"shfl.sync.{mode}.b32 %out|%p, %a32, {lane_operand}, {clamp}, -1;"
            yield f"{shuffle} {mix_predicate}"
    split_mask_setup = "setp.lt.u32 %q, %lane, 12; selp.b32 %m, 0xfff, 0xfffff000, %q; "
    predicate_setups = ("", "setp.lt.u32 %v, %t, 44; ", "setp.eq.u32 %v, %t, 40; ")
    for predicate_setup, (mask_setup, mask) in itertools.product(
        predicate_setups, (("", "-1"), (split_mask_setup, "%m"))
    ):
        yield f"{predicate_setup}{mask_setup}vote.sync.ballot.b32 %out, !%v, {mask};"
        for mode in ("all", "any", "uni"):
            vote = f"vote.sync.{mode}.pred %p, %v, {mask};"
            yield f"{predicate_setup}{mask_setup}{vote} {mix_predicate}"
    yield f"elect.sync %out|%p, -1; {mix_predicate}"
    yield f"setp.lt.u32 %q, %lane, 5; @%q bra end; elect.sync %out|%p, -32; {mix_predicate} end:"


def _iter_barrier_snippets():
    for mode in ("and", "or"):
        for predicate_setup in (
            "setp.lt.u32 %v, %t, 64",
            "setp.eq.u32 %v, %t, 40",
            "setp.gt.u32 %v, %t, 64",
        ):
            yield f"{predicate_setup}; bar.red.{mode}.pred %p, 0, %v; selp.u32 %out, 1, 0, %p;"
    yield "bar.red.popc.u32 %out, 0, !%v;"
    yield "shr.u32 %m, %t, 5; barrier.red.popc.u32 %out, %m, 32, %v;"
    arrive, leader_mbarrier = (
        "mbarrier.arrive.shared.b64 %x, [gate]",
        "setp.eq.u32 %q, %t, 0; @%q mbarrier",
    )
    count_by_sequence = {
        "": 1,
        f"{arrive};": 64,
        f"{arrive}; ": 65,
        f"{arrive}, 2;": 128,
        f"{arrive}; bar.sync 0; {arrive};": 64,
        f"{leader_mbarrier}.arrive.expect_tx.shared.b64 _, [gate], 96;": 1,
        f"{leader_mbarrier}.arrive.expect_tx.shared.b64 _, [gate], 96; bar.sync 0; "
        f"{leader_mbarrier}.complete_tx.relaxed.cta.shared.b64 [gate], 48;": 1,
        f"{leader_mbarrier}.arrive.expect_tx.shared.b64 _, [gate], 128; bar.sync 0; "
        "mbarrier.complete_tx.relaxed.cta.shared.b64 [gate], 2;": 1,
        f"{leader_mbarrier}.arrive_drop.shared.b64 _, [gate]; bar.sync 0; "
        f"{arrive}; bar.sync 0; {arrive};": 65,
    }
    for (sequence, arrival_count), poll in itertools.product(
        count_by_sequence.items(), ("test_wait", "try_wait")
    ):
        polls = "".join(
            f"mbarrier.{poll}.parity.shared.b64 {predicate}, [gate], {parity}; "
            for parity, predicate in enumerate(("%p", "%q"))
        )
        initialization = f"{leader_mbarrier}.init.shared.b64 [gate], {arrival_count}; bar.sync 0;"
        yield f"{initialization} {sequence} bar.sync 0; {polls}{_PACK_PREDICATES}"
    for arrival_count in (64, 65):
        yield (
            f"{leader_mbarrier}.init.shared.b64 [gate], {arrival_count}; bar.sync 0; "
            f"{arrive}; bar.sync 0; "
            "mbarrier.test_wait.shared.b64 %p, [gate], %x; selp.u32 %out, 1, 0, %p;"
        )


SUPPORTED_SNIPPETS = [
    *_iter_arithmetic_snippets(),
    *_iter_conversion_snippets(),
    *_iter_collective_snippets(),
    *_iter_barrier_snippets(),
]
SUPPORTED_SNIPPETS += [
    _emit_instruction("bfind.shiftamt.u32", 32, 32),
    "match.any.sync.b32 %out, %a32, -1;",
]
# Each is a supported instruction with one more modifier, or resembles one. The simulator may report
# its result as unknown.
NEAR_MISS_SNIPPETS = [
    *(
        _emit_instruction(name, 32, 32, 32)
        for name in ("add.sat.s32", "sub.sat.s32", "mul24.lo.s32")
    ),
    *(_emit_instruction(name, 32, 32, 32) for name in ("min.relu.s32", "max.s16x2", "add.u16x2")),
    *(_emit_instruction(f"prmt.b32.{mode}", 32, 32, 32, 32) for mode in ("f4e", "rc8", "ecl")),
    _emit_instruction("mad.hi.sat.s32", 32, 32, 32, 32),
    _emit_instruction("set.lt.u32.s32", 32, 32, 32),
    _emit_instruction("slct.u32.s32", 32, 32, 32, 32),
    _emit_instruction("cvt.pack.sat.u16.s32", 32, 32, 32),
    "add.cc.u32 %m, %a32, %b32; " + _emit_instruction("addc.u32", 32, 32, 32),
    "redux.sync.min.u32 %out, %a32, -1;",
]
STORE_EPILOGUE = (
    """ld.param.u64 %x, [results]; mad.wide.u32 %x, %t, 4, %x; st.global.u32 [%x], %out;"""
)


def record_results():
    """Run every snippet on GPU 0 and print the `%out` values as JSON."""
    from cuda.bindings import driver

    def check_status(status, *values):
        assert not status, status
        return values[0] if values else None

    check_status(*driver.cuInit(0))
    check_status(*driver.cuCtxSetCurrent(check_status(*driver.cuDevicePrimaryCtxRetain(0))))
    device_name = check_status(*driver.cuDeviceGetName(99, 0)).split(b"\0")[0].decode()
    device_buffer, output_by_snippet = (
        check_status(*driver.cuMemAlloc(4 * SNIPPET_THREAD_COUNT)),
        {},
    )
    pointer = np.array([int(device_buffer)], np.uint64)
    arguments, host_buffer = (
        np.array([pointer.ctypes.data], np.uint64),
        np.zeros(SNIPPET_THREAD_COUNT, np.uint32),
    )
    for snippet in SUPPORTED_SNIPPETS + NEAR_MISS_SNIPPETS:
        module = check_status(
            *driver.cuModuleLoadData(build_snippet_kernel(snippet, STORE_EPILOGUE).encode() + b"\0")
        )
        function = check_status(*driver.cuModuleGetFunction(module, b"k"))
        launch_arguments = (1, 1, 1, SNIPPET_THREAD_COUNT, 1, 1, 0, 0, arguments.ctypes.data, 0)
        check_status(*driver.cuLaunchKernel(function, *launch_arguments))
        check_status(*driver.cuMemcpyDtoH(host_buffer, device_buffer, host_buffer.nbytes))
        output_by_snippet[snippet] = base64.b64encode(host_buffer).decode()
    print(json.dumps({"gpu": device_name, "out": output_by_snippet}, indent=0))


if __name__ == "__main__":
    record_results()
