"""Predication: the elements and registers that lie outside a problem's bounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layouts.atoms.partitions import EXAMPLE_COPY, GROUP
from layouts.core import limits
from layouts.core.arrays import BoolArray, IndexArray
from layouts.core.basis import get_leaf_paths
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_ranges, format_tuple, get_leaves
from layouts.core.layout import Layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.report import Report, ReportLine, ReportStatus, make_report_lines
from layouts.core.result import Result
from layouts.core.table import IntArray, Table
from layouts.core.tensor import Tensor
from layouts.core.thread_slice import ThreadSlice


@dataclass(frozen=True)
class PredicateMask(Table):
    """A table that is 1 where every component of `coordinates` is below `bounds`, else 0."""

    coordinates: Tensor
    bounds: IntTuple

    noun = "a mask from elem_less"

    def __str__(self) -> str:
        return f"elem_less({self.coordinates.mapping.text}, {format_tuple(self.bounds)})"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.coordinates.extents

    @property
    def profile(self) -> IntTuple:
        return 0

    @property
    def thread_slice(self) -> ThreadSlice | None:
        """The thread slice of `coordinates`, if its index map is still known."""
        thread_slice = self.coordinates.thread_slice
        return thread_slice if thread_slice and thread_slice.is_traceable else None

    def _is_in_bounds(self, coordinates: IntArray) -> BoolArray:
        """Return whether every component of each of `coordinates` is below its bound."""
        if not isinstance(self.coordinates.profile, tuple):
            coordinates = coordinates[..., None]
        bounds = get_leaves(self.bounds)[: coordinates.shape[-1]]
        return np.asarray((coordinates[..., : len(bounds)] < np.array(bounds)).all(axis=-1))

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return self._is_in_bounds(self.coordinates.evaluate_at(coordinate)).astype(np.int64)

    def evaluate_at_index(self, index: IndexArray) -> BoolArray:
        """Return whether the coordinate at each 1-D `index` is in bounds."""
        return self._is_in_bounds(self.coordinates.mapping.evaluate_at_index(index))

    def evaluate_registers(self, indices: IndexArray) -> BoolArray:
        """Return the mask at `indices`, which index the partitioning of `thread_slice`."""
        assert self.thread_slice
        return self._is_in_bounds(self.thread_slice.partitioning.cells.evaluate_at_index(indices))


@dataclass(frozen=True)
class PredicationReport(Report):
    """A report of what a predicate masks.

    `masked` and `total` count registers over all threads, or elements if the tensor is not
    partitioned.
    """

    masked: int
    total: int
    thread: int | None = None
    registers: tuple[int, ...] = ()  # the masked registers of `thread`
    partly: tuple[int, ...] = ()  # threads with some, but not all, registers masked
    wholly: tuple[int, ...] = ()  # threads with all registers masked

    kind = "predication"

    @property
    def status(self) -> ReportStatus:
        return "costly" if self.masked else "ideal"

    @property
    def headline(self) -> str:
        return (
            f"{self.masked} of {self.total} "
            f"{'elements' if self.thread is None else 'registers'} masked"
        )

    @property
    def brief(self) -> str:
        return "some masked" if self.masked else "none masked"

    def get_details(self) -> list[ReportLine]:
        if self.thread is None or not self.masked:
            return []
        groups = {
            f"masked registers of thread {self.thread}": self.registers,
            "partly masked threads": self.partly,
            "fully masked threads": self.wholly,
        }
        return make_report_lines(
            "Masked",
            *(
                f"{label}: {format_ranges(list(indices)) or 'none'}"
                for label, indices in groups.items()
            ),
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "masked": self.masked,
            "total": self.total,
            "thread": self.thread,
            "registers": self.registers,
            "partly": self.partly,
            "wholly": self.wholly,
        }


def _build_predication_report(mask: PredicateMask) -> PredicationReport:
    thread_slice = mask.thread_slice
    if thread_slice is None:
        limits.require_cell_limit(mask.size, limits.MAX_ENUMERATED_CELLS, "a mask")
        return PredicationReport(
            int((~mask.evaluate_at_index(np.arange(mask.size))).sum()), mask.size
        )
    indices, is_participating = thread_slice.compute_all_thread_indices()
    is_masked = ~mask.evaluate_registers(indices) & is_participating[:, None]
    flag_arrays = (
        is_masked[thread_slice.thread],
        is_masked.any(axis=1) & ~is_masked.all(axis=1),
        is_masked.all(axis=1),
    )
    register_count = int(is_participating.sum()) * thread_slice.size
    index_lists = (tuple(np.flatnonzero(flags).tolist()) for flags in flag_arrays)
    return PredicationReport(
        int(is_masked.sum()), register_count, thread_slice.thread, *index_lists
    )


@operation(
    GROUP,
    f"elem_less({EXAMPLE_COPY}.get_slice(37).partition_S(make_identity_layout((64,64))), (50,60))",
    PreservedAttributes.NONE,
)
def elem_less(lhs: IntTuple | Layout | Tensor, rhs: IntTuple) -> Result[int | PredicateMask]:
    """Whether a coordinate is below `rhs` in every component. For an identity tensor, or a
    thread's partition of one, the result is the predicate mask: 1 in bounds and 0 out of bounds.
    """
    lhs = Tensor(Pointer(is_placeholder=True), lhs) if isinstance(lhs, Layout) else lhs
    profile = lhs.profile if isinstance(lhs, Tensor) else lhs
    if get_leaf_paths(profile) != get_leaf_paths(rhs)[: len(get_leaves(profile))] or (
        not isinstance(lhs, Tensor) and get_leaf_paths(lhs) != get_leaf_paths(rhs)
    ):
        raise LayoutError(
            f"the bounds {format_tuple(rhs)} do not match coordinates of the form "
            f"{format_tuple(profile)}; elem_less compares an identity tensor with a shape"
        )
    if not isinstance(lhs, Tensor):
        return Result(
            int(all(a < b for a, b in zip(get_leaves(lhs), get_leaves(rhs), strict=True)))
        )
    mask = PredicateMask(lhs, rhs)
    return Result(mask, report=_build_predication_report(mask))
