"""Isolation of a thread, a warp or a bank phase in the viewer, and stepping to the next one."""

from __future__ import annotations

from inspector.tui.widgets.viewer import ResultViewer
from layouts.core.errors import LayoutError
from layouts.render.views.threads import BankView, OwnerView
from layouts.render.views.view_selection import get_bank_costs


def toggle_isolation(viewer: ResultViewer, *, is_warp: bool) -> None:
    """Isolate the thread, or with `is_warp` the warp, that owns the cell at the cursor.

    If a group of that size is already isolated, show all threads again.
    """
    if not isinstance(view := viewer.view, OwnerView):
        raise LayoutError("threads can be isolated only in the owners view, as for mma.A")
    group_size = view.warp_size if is_warp else 1
    if view.isolated_threads and len(view.isolated_threads) == group_size:
        viewer.update_settings(isolated_threads=None)
    elif (thread := view.find_owner_thread(viewer.cursor_coordinate or ())) is None:
        raise LayoutError("no thread owns this cell")
    else:
        start = thread - thread % group_size
        viewer.update_settings(isolated_threads=range(start, start + group_size))


def isolate_thread(viewer: ResultViewer, thread: int) -> None:
    """Isolate `thread` in the owners view, and move the cursor to its first cell."""
    view = viewer.view
    assert isinstance(view, OwnerView)
    if not 0 <= thread < len(view.ownership.element_indices):
        raise LayoutError(
            f"thread {thread} is outside 0..{len(view.ownership.element_indices) - 1}"
        )
    viewer.update_settings(isolated_threads=range(thread, thread + 1))
    viewer.go_to_coordinate(view.get_first_coordinate(thread))


def step_thread_or_phase(viewer: ResultViewer) -> None:
    """Advance to the next thread or warp (owners view) or the next phase (banks view)."""
    view = viewer.view
    if isinstance(view, OwnerView):
        isolated, thread_count = (
            view.isolated_threads or range(-1, 0),
            len(view.ownership.element_indices),
        )
        start = isolated.stop if isolated.stop < thread_count else 0
        viewer.update_settings(isolated_threads=range(start, start + len(isolated)))
        viewer.go_to_coordinate(view.get_first_coordinate(start))
        return
    if not (isinstance(view, BankView) and view.cost and view.phase and viewer.result):
        raise LayoutError("this view has no mismatches, differences, bank phases or threads for F3")
    cost, phase = view.cost, view.phase
    next_phases = [
        candidate
        for candidate in cost.compute_phases(phase.row)
        if candidate.phase_index > phase.phase_index
    ]
    if not next_phases and phase.row + 1 < len(cost.actual_counts):
        next_phases = cost.compute_phases(phase.row + 1)
    if not next_phases:
        costs = get_bank_costs(viewer.result)
        cost = costs[(costs.index(cost) + 1) % len(costs)]
        next_phases = cost.compute_phases(0)
    viewer.update_settings(phase=(cost, next_phases[0]))
    viewer.go_to_focus_coordinate()
