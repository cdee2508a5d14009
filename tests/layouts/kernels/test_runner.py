"""Tests of the event loop: consumers, stop rules, observers and the work budget."""

from pathlib import Path

import pytest

import layouts.kernels
from layouts.kernels.analysis.runner import Runner, StopRule, WorkBudget
from layouts.kernels.ptx.parser import parse_ptx
from layouts.kernels.simulator.events import MemoryAccess
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.launch import Launch

STORE = "st.shared.u32 [tile], 0;"
STRAIGHT_LINE = STORE * 10
LOOP = f"mov.u32 %i, 0; L: {STORE} add.u32 %i, %i, 1; setp.lt.u32 %p, %i, 10; @%p bra L;"
EVENT_COUNT = 11  # ten stores and the threads' exit


class EventLog:
    def __init__(self):
        self.events, self.cluster_ids = [], []

    def start_cluster(self, cluster):
        self.cluster_ids.append(cluster.get_cta_id(0))

    def handle_event(self, event):
        self.events.append(event)


def make_runner(body, **budget_fields):
    ptx = f".version 8.0\n.target sm_90\n.entry k() {{\n.shared .b32 tile[1];\n{body}\nret; }}"
    module = parse_ptx(ptx, "k.ptx")
    program = KernelProgram(module, *module.kernels)
    return Runner(program, Launch((32,), (4,)), lambda _: None, WorkBudget(**budget_fields))


def test_consumer_receives_each_cluster_and_budget_is_charged():
    runner, log = make_runner(LOOP, event_cost=3, setup_cost=100), EventLog()
    runs = [*runner.run_clusters([(2,), (0,)], [log])]
    assert [run.is_complete for run in runs] == [True, True]
    assert (log.cluster_ids, len(log.events)) == ([(2, 0, 0), (0, 0, 0)], 2 * EVENT_COUNT)
    assert runner.budget.used == 2 * (100 + 3 * EVENT_COUNT + runs[0].simulator.step_count)


def test_stop_rule_stops_later_consumers_but_not_observers():
    runner, before, after, observer = make_runner(LOOP), EventLog(), EventLog(), EventLog()
    consumers = [before, StopRule(lambda _: len(before.events) == 3), after]
    run = runner.run_cluster(runner.create_simulator((0,)), consumers, observers=[observer])
    assert [len(log.events) for log in (before, after, observer)] == [3, 2, EVENT_COUNT]
    assert run.stop_event is before.events[-1] and type(run.stop_event) is MemoryAccess
    assert not run.is_complete and not run.is_over_budget


@pytest.mark.parametrize(
    ("body", "budget_fields", "expected_counts"),
    [
        (LOOP, {"cluster_limit": 4}, [5, 5]),
        (LOOP, {"total_limit": 15}, [EVENT_COUNT, 5]),
        (LOOP, {"cluster_limit": 4, "interrupts_only_loops": True}, [5, 5]),
        (STRAIGHT_LINE, {"cluster_limit": 4}, [5, 5]),
        (STRAIGHT_LINE, {"cluster_limit": 4, "interrupts_only_loops": True}, [EVENT_COUNT] * 2),
    ],
)
def test_budget_interrupts_at_the_first_event_over_its_limit(body, budget_fields, expected_counts):
    runner = make_runner(body, step_cost=0, event_cost=1, **budget_fields)
    for expected_count in expected_counts:
        (run,) = runner.run_clusters([(0,)], [log := EventLog()])
        assert len(log.events) == expected_count
        assert run.is_over_budget == (expected_count < EVENT_COUNT)


def test_only_the_runner_iterates_over_events():
    files = Path(layouts.__file__).parent.rglob("*.py")
    assert [file.name for file in files if ".iter_events(" in file.read_text()] == ["runner.py"]
