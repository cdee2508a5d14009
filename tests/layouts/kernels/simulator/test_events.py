"""Tests of synchronization and event order in the simulator.

Each expected order is the only one that the PTX manual allows.
"""

import numpy as np
import pytest

from layouts import LayoutError
from layouts.kernels.ptx.parser import parse_ptx
from layouts.kernels.simulator.events import (
    BarrierAcquire,
    BarrierArrival,
    BarrierStateUnknown,
    Deadlock,
    MemoryAccess,
    PhaseCompletion,
    TmemAllocationChange,
    WaitGroupCompletion,
)
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import format_unknown_reasons, reduce_flags
from layouts.kernels.simulator.launch import Launch
from layouts.kernels.simulator.scheduler import Simulator
from tests.support.evaluation import simulate_ptx


def build_kernel(body):
    """Return the PTX of a kernel with `body`.

    `%w` is true in each CTA's first warp, and `%z` in its first thread.
    """
    return f""".version 8.0
.target sm_90a
.extern .shared .align 16 .b8 rest[];
.entry k(.param .u64 p) {{ .shared .align 8 .b8 gate[16]; .shared .align 16 .b8 tile[512];
.local .b8 depot[24]; ld.param.u64 %p, [p]; mov.u32 %t, %tid.x;
setp.lt.u32 %w, %t, 32; setp.eq.u32 %z, %t, 0;
{body}
ret; }}"""


def simulate_body(body, thread_count=64, **launch):
    """Simulate a kernel with the PTX `body` and return its events."""
    return simulate_ptx(build_kernel(body), thread_count, **launch)


def filter_events(event_type, events):
    return [event for event in events if isinstance(event, event_type)]


def summarize_stores(events):
    """Return (stored value, first active thread, active thread count) for each store."""
    return [
        (
            event.instruction.operands[1],
            int(event.active_mask.argmax()),
            int(event.active_mask.sum()),
        )
        for event in filter_events(MemoryAccess, events)
    ]


def format_marker_store(value):
    """Return a PTX store of `value`, which identifies this program point in the events."""
    return f"st.shared.u32 [tile], {value};"


def summarize_deadlock(events):
    """Return (barrier kind, arrivals, expected arrivals, pending bytes) for each waiter."""
    (deadlock,) = filter_events(Deadlock, events)
    return [
        (waiter.barrier.kind, waiter.arrival_count, waiter.expected_count, waiter.tx_count)
        for waiter in deadlock.waiters
    ]


def format_spin_wait(parity, label="spin"):
    """Return a PTX loop that waits for phase `parity` of the mbarrier `gate`."""
    poll = f"mbarrier.try_wait.parity.shared.b64 %q, [gate], {parity};"
    return f"{label}: {poll} @!%q bra {label};"


def format_mbarrier_init(arrival_count):
    """Return PTX that initializes the mbarrier `gate` and synchronizes the CTA."""
    return f"@%z mbarrier.init.shared.b64 [gate], {arrival_count}; bar.sync 0;"


def test_convergent_threads_run_as_one_group():
    assert summarize_stores(
        simulate_body(f"{format_marker_store(1)} bar.sync 0; {format_marker_store(2)}", 256)
    ) == [(1, 0, 256), (2, 0, 256)]


def test_named_barrier_waits_for_arrival_later_in_program():
    body = f"@!%w bra other; bar.sync 3, 64; {format_marker_store(2)} ret;"
    body += f"other: {format_marker_store(1)} bar.arrive 3, 64;"
    assert summarize_stores(simulate_body(body)) == [(1, 32, 32), (2, 0, 32)]


def test_deadlock_reports_arrival_counts():
    body = f"{format_mbarrier_init(1)} @!%w bra other; bar.sync 3, 64; ret;"
    body += f"other: {format_spin_wait(0)}"
    assert sorted(summarize_deadlock(simulate_body(body))) == [
        ("bar", 32, 64, 0),
        ("mbarrier", 0, 1, 0),
    ]


def test_barrier_ignores_exited_warps():
    events = simulate_body(f"@!%w ret; bar.sync 0; {format_marker_store(1)}")
    assert summarize_stores(events) == [(1, 0, 32)] and not filter_events(Deadlock, events)


def test_syncwarp_blocks_divergent_lanes():
    body = f"@!%z bra other; bar.warp.sync -1; {format_marker_store(2)} ret;"
    body += f"other: {format_marker_store(1)} bar.warp.sync -1;"
    assert summarize_stores(simulate_body(body, 32)) == [(1, 1, 31), (2, 0, 1)]


def test_mbarrier_advances_through_phases():
    arrive, handshake = "mbarrier.arrive.shared.b64 _, [gate];", "bar.sync 1;"
    consumer = f"{format_spin_wait(0)} {format_marker_store(2)} {handshake}"
    consumer += f"{format_spin_wait(1, 'again')} {format_marker_store(4)} ret;"
    producer = f"{format_marker_store(1)} {arrive} {handshake} {format_marker_store(3)} {arrive}"
    events = simulate_body(
        f"{format_mbarrier_init(32)} @!%w bra other; {consumer} other: {producer}"
    )
    assert [value for value, *_ in summarize_stores(events)] == [1, 2, 3, 4]
    assert [
        event.phase
        for event in filter_events(BarrierAcquire, events)
        if event.barrier.kind == "mbarrier"
    ] == [0, 1]


def format_bulk_copy(tx_count):
    """Return PTX that expects `tx_count` bytes, bulk-copies 256 bytes and waits."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    return (
        f"{format_mbarrier_init(1)} @%z mbarrier.arrive.expect_tx.shared.b64 _, [gate], {tx_count};"
        f"@%z {copy} [tile], [%p], 256, [gate]; {format_spin_wait(0)}"
    )


def test_phase_completes_when_tx_count_reaches_zero():
    events = simulate_body(format_bulk_copy(256))
    assert [
        event.agent
        for event in filter_events(BarrierArrival, events)
        if event.barrier.kind == "mbarrier"
    ] == ["thread", "bulk"]
    assert not filter_events(Deadlock, events)


@pytest.mark.parametrize(("tx_count", "pending_bytes"), [(272, 16), (128, -128)])
def test_mismatched_tx_count_deadlocks(tx_count, pending_bytes):
    assert summarize_deadlock(simulate_body(format_bulk_copy(tx_count))) == [
        ("mbarrier", 1, 1, pending_bytes)
    ]


def test_uninitialized_mbarrier_deadlocks():
    assert summarize_deadlock(simulate_body(format_spin_wait(0))) == [("mbarrier", 0, None, 0)]


def test_data_dependent_arrival_count_is_unknown_without_deadlock():
    initialization = f"ld.global.u32 %n, [%p]; {format_mbarrier_init('%n')}"
    events = simulate_body(f"{initialization} {format_spin_wait(0)} {format_marker_store(1)}")
    assert filter_events(BarrierStateUnknown, events) and not filter_events(Deadlock, events)
    assert summarize_stores(events)[-1] == (1, 0, 64)


def test_cluster_barrier_synchronizes_ctas():
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = "mov.u32 %r, %cluster_ctarank; setp.eq.u32 %q, %r, 1; @%q bra other;"
    events = simulate_body(
        f"{body} {sync} {format_marker_store(2)} ret; other: {format_marker_store(1)} {sync}",
        grid=(4,),
        cluster=(2,),
    )
    assert summarize_stores(events) == [(1, 64, 64), (2, 0, 64)]
    assert [event.barrier.kind for event in filter_events(PhaseCompletion, events)] == ["cluster"]


def test_cta_arrives_on_remote_mbarrier():
    body = f"""{format_mbarrier_init(1)} barrier.cluster.arrive; barrier.cluster.wait;
mov.u32 %r, %cluster_ctarank; setp.eq.u32 %q, %r, 1; @%q bra other;
{format_spin_wait(0)} {format_marker_store(2)} ret;
other: {format_marker_store(1)} mapa.shared::cluster.u32 %a, gate, 0;
@%z mbarrier.arrive.shared::cluster.b64 _, [%a];"""
    events = simulate_body(body, grid=(2,), cluster=(2,))
    assert summarize_stores(events) == [(1, 64, 64), (2, 0, 64)] and not filter_events(
        Deadlock, events
    )


def test_any_cta_in_grid_can_be_simulated():
    body = "mov.u32 %x, %ctaid.x; mad.lo.u32 %x, %ctaid.y, 10, %x; st.local.u8 [%x], 0;"
    (event,) = filter_events(
        MemoryAccess, simulate_body(body, 32, grid=(6, 3), cluster=(2,), block_index=(5, 2))
    )
    assert np.unique(event.addresses[0]).tolist() == [24, 25]
    with pytest.raises(LayoutError, match=r"the grid \(6,3,1\) has no block \(6\)"):
        simulate_body(body, grid=(6, 3), block_index=(6,))


def test_wait_group_leaves_newest_group_pending():
    copy = "cp.async.ca.shared.global [tile], [%p], 4; cp.async.commit_group;"
    events = simulate_body(f"{copy * 3} cp.async.wait_group 1;")
    assert [
        int(event.token.group_indices[0])
        for event in filter_events(MemoryAccess, events)
        if event.space == "shared"
    ] == [0, 1, 2]
    assert [
        (event.wait.agent, int(event.completed_group_counts[0]))
        for event in filter_events(WaitGroupCompletion, events)
    ] == [("cp.async", 2)]


def test_memory_map_finds_accessed_allocation():
    body = "st.shared.u8 [tile+511], 0; st.shared.u8 [rest+9], 0; st.local.u8 [depot+3], 0;"
    module = parse_ptx(build_kernel(body), "a.ptx")
    launch = Launch((64,), dynamic_shared_bytes=100)
    simulator = Simulator(KernelProgram(module, module.kernels[0]), launch)
    allocations = [
        simulator.memory_map.find_allocation(event.space, int(event.addresses[0][0]))
        for event in filter_events(MemoryAccess, simulator.iter_events())
    ]
    assert [(allocation.name, allocation.space, allocation.size) for allocation in allocations] == [
        ("tile", "shared", 512),
        ("rest", "shared", 100),
        ("depot", "local", 24),
    ]


def test_tensor_memory_is_allocated_and_freed():
    alloc = "@%w tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [gate], {};"
    dealloc = "@%w tcgen05.dealloc.cta_group::1.sync.aligned.b32 %a, 64;"
    events = filter_events(
        TmemAllocationChange, simulate_body(alloc.format(64) + alloc.format(128) + dealloc)
    )
    assert [
        (event.allocation.start, event.allocation.size, event.is_dealloc) for event in events
    ] == [
        (0, 64, False),
        (64, 128, False),
        (0, 64, True),
    ]


MAX_RELU, ADD_SAT = "max.relu.s32 %a, %t, 1;", "add.sat.s32 %b, %t, 1;"


@pytest.mark.parametrize(
    ("address_computation", "expected_reason"),
    [
        ("add.s32 %x, %a, %a;", "unsupported instruction max.relu.s32"),
        ("add.s32 %x, %b, 4;", "unsupported instruction add.sat.s32"),
        ("selp.b32 %x, %a, %b, %w;", "several unsupported instructions"),
        ("add.s32 %x, %a, %b;", "several unsupported instructions"),
        (
            "cvt.u32.u64 %y, %p; add.s32 %x, %a, %y;",
            "unsupported instruction max.relu.s32 and parameter 0",
        ),
    ],
)
def test_unknown_address_names_unsupported_instruction(address_computation, expected_reason):
    body = f"{MAX_RELU} {ADD_SAT} {address_computation} st.local.u8 [%x], 0;"
    (event,) = filter_events(MemoryAccess, simulate_body(body))
    unknown_flags = reduce_flags(event.addresses[1], event.active_mask)
    assert format_unknown_reasons(unknown_flags) == expected_reason
