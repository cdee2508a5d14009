"""Validation of a table against the expected table, at every coordinate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from layouts.core import limits
from layouts.core.context import ProgressCallback
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import (
    IntTuple,
    format_tuple,
    get_leaves,
    prefix_product,
    to_linear_index,
)
from layouts.core.layout import Layout
from layouts.core.notebook_repr import NotebookRepr
from layouts.core.pluralize import format_count
from layouts.core.table import IntArray, Table
from layouts.formulas.comparison import Mismatch, iter_mismatches
from layouts.formulas.diagnosis import Diagnosis, diagnose_mismatch


@dataclass(frozen=True, repr=False)
class Validation(NotebookRepr):
    """The result of comparing `actual` with `expected`. It is true if every cell matches.

    `mismatches` is the number of cells that differ, and `first` is the first of them in row-major
    order.
    """

    actual: Table
    expected: Table
    mismatches: int
    first: Mismatch | None

    @property
    def ok(self) -> bool:
        return self.mismatches == 0

    @property
    def cells(self) -> int:
        return self.actual.size

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        if self.first:
            return f"FAIL {self.first}"
        shapes = (
            f"expected {format_tuple(self.expected.extents)}, got "
            f"{format_tuple(self.actual.extents)}"
        )
        return "PASS" if self.ok else f"FAIL on the shape: {shapes}"

    @property
    def mismatch_summary(self) -> str:
        return (
            f"{self.mismatches} of {self.cells} cells differ{'s' if self.mismatches == 1 else ''}"
        )

    @cached_property
    def diagnosis(self) -> Diagnosis | None:
        """The layout that would pass, computed on demand because it needs further passes."""
        if self.first and isinstance(self.actual, Layout) and self.cells <= limits.MAX_EXPORT_CELLS:
            return diagnose_mismatch(self.actual, self.expected)
        return None

    def explain_failure(self) -> list[str]:
        """Return the mismatch count and the diagnosis as lines, or [] if `first` is None."""
        if not self.first:
            return []
        return [self.mismatch_summary, *(self.diagnosis.lines if self.diagnosis else ())]

    def __str__(self) -> str:
        return "\n  ".join([self.verdict, *self.explain_failure()])

    def __repr__(self) -> str:
        # pytest shows this on one line when an assertion fails.
        passing_layout = self.diagnosis and self.diagnosis.layout
        parts = [
            self.verdict,
            self.first and self.mismatch_summary,
            passing_layout and f"try {passing_layout.text}",
        ]
        return f"<{'; '.join(part for part in parts if isinstance(part, str))}>"


@dataclass(frozen=True)
class _ReshapedLayout(Table):
    """A view of `layout`, by 1-D index, with the top-level extents `shape`."""

    layout: Layout
    shape: tuple[int, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def profile(self) -> IntTuple:
        return self.layout.profile

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return self.layout.evaluate_at_index(to_linear_index(coordinate, self.shape))


def validate_table(
    actual: Table, expected: Table, progress: ProgressCallback | None = None
) -> Validation:
    """Compare every cell of `actual` with `expected`, and return the `Validation`.

    Different extents fail the validation, unless both are layouts and one only regroups the other's
    modes.
    """
    actual_kind, expected_kind = (
        f"coordinates of {format_count(len(get_leaves(profile)), 'component')}"
        if isinstance(profile, tuple)
        else "offsets"
        for profile in (actual.profile, expected.profile)
    )
    if actual_kind != expected_kind:
        raise LayoutError(f"cannot compare {actual_kind} with {expected_kind}")
    if actual.extents != expected.extents:
        are_both_layouts = isinstance(actual, Layout) and isinstance(expected, Layout)
        if not (
            are_both_layouts
            and (_is_regrouping(actual, expected) or _is_regrouping(expected, actual))
        ):
            return Validation(actual, expected, actual.size, None)
        assert isinstance(expected, Layout)
        expected = _ReshapedLayout(expected, actual.extents)
    mismatch_count, first_mismatch = 0, None
    for chunk_count, mismatch in iter_mismatches(actual, expected, progress):
        mismatch_count, first_mismatch = mismatch_count + chunk_count, first_mismatch or mismatch
    return Validation(actual, expected, mismatch_count, first_mismatch)


def _is_regrouping(layout: Table, other: Table) -> bool:
    """Return whether `other` only regroups the modes of `layout`, as coalesce and flatten do."""
    assert isinstance(layout, Layout)
    mode_boundaries = {*prefix_product(get_leaves(layout.shape)), layout.size}
    return layout.size == other.size and mode_boundaries.issuperset(prefix_product(other.extents))
