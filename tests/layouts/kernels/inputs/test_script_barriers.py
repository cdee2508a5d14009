"""A deadlock in a DSL script names its mbarrier by the script's variable."""

import sys

import pytest

import layouts

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")

SCRIPT = """
import cutlass, cutlass.cute as cute, cutlass.pipeline as pipeline

@cute.struct
class Storage:
    ring: cute.struct.MemRange[cutlass.Int64, 4]
    done: cutlass.Int64
    ready: cute.struct.MemRange[cutlass.Int64, 2]

@cute.jit
def hang_on(barrier):
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(barrier, 1)
    cute.arch.sync_threads()
    cute.arch.mbarrier_wait(barrier, 0)

@cute.kernel
def kernel(case: cutlass.Constexpr):
    allocator = cutlass.utils.SmemAllocator()
    storage = allocator.allocate(Storage)
    flags = allocator.allocate_array(cutlass.Int64, 2)
    ring_pointer = storage.ring.data_ptr()
    ring = pipeline.PipelineTmaAsync.create(
        barrier_storage=ring_pointer,
        num_stages=2,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, 2),
        tx_count=512,
    )
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, 2)
    if cutlass.const_expr(case == "tx_count"):
        ring.producer_acquire(state)
        ring.consumer_wait(pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 2))
    if cutlass.const_expr(case == "count"):
        state.advance()
        ring.consumer_release(state)
        for _ in cutlass.range_constexpr(2):
            state.advance()
        ring.producer_acquire(state)
    if cutlass.const_expr(case == "release"):
        if cute.arch.thread_idx()[0] == 0:  # the consumer, which never releases
            for phase in cutlass.range_constexpr(2):
                ring.sync_object_full.wait(0, phase)
        if cute.arch.thread_idx()[0] == 1:
            cute.arch.mbarrier_arrive(ring.producer_get_barrier(state))
            ring.sync_object_empty.wait(0, 0)
    if cutlass.const_expr(case == "scalar"):
        hang_on(storage.done.ptr)
    if cutlass.const_expr(case == "field"):
        hang_on(storage.ready.data_ptr() + 1)
    if cutlass.const_expr(case == "pointer"):
        hang_on(flags + 1)
    if cutlass.const_expr(case == "unnamed"):
        hang_on(allocator.allocate_array(cutlass.Int64, 1))

@cute.jit
def launch():
    for case in ["tx_count", "count", "release", "scalar", "field", "pointer", "unnamed"]:
        kernel(case).launch(grid=(1, 1, 1), block=(32, 1, 1))

cute.compile(launch)
"""


def find_line(text):
    return SCRIPT[: SCRIPT.index(text)].count("\n") + 1


def test_deadlock_names_barrier_variable_and_line_of_wrong_value(tmp_path):
    (file := tmp_path / "script.py").write_text(SCRIPT)
    audit = layouts.audit(file, arch="sm_90a", timeout=120)
    assert audit.failure is None
    findings = [kernel.findings[0] for kernel in audit.kernels]
    assert [finding.message.partition(":")[0] for finding in findings] == [
        "ring.full[0]",
        "ring.empty[1]",
        "ring.empty[0]",
        "storage.done",
        "storage.ready[1]",
        "flags[1]",
        "the mbarrier at byte 72 of shared memory",  # after 7 + 2 mbarriers, and not flags[2]
    ]
    assert f"set tx_count (line {find_line('tx_count=512')})" in findings[0].fix
    assert f"consumer_group (line {find_line('consumer_group=')}) to 1" in findings[1].fix
    assert findings[2].fix.startswith("add a consumer_release for ring,")
