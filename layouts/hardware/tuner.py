"""Search over swizzles, paddings and tiled atoms for the best layout for several accesses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.arrays import AddressArray
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError, NoLayoutError
from layouts.core.int_tuple import format_tuple, prefix_product, unflatten
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, coalesce_leaves
from layouts.core.properties import analyze_injectivity, compute_offset_range
from layouts.core.report import Report, ReportLine, ReportStatus, make_report_lines
from layouts.core.swizzle import Swizzle, iter_swizzles
from layouts.core.table import IntArray
from layouts.core.tensor import TensorCoreRead, make_placeholder_tensor
from layouts.descriptors.matrix_descriptor import MMA_ELEMENT_WIDTHS
from layouts.descriptors.shared_tile import (
    HOPPER_SWIZZLE_MODES,
    SWIZZLE_128B_ATOM_32B,
    SharedTile,
    find_contiguous_mode,
    iter_tiled_atoms,
)
from layouts.descriptors.tensor_maps import TMA_ELEMENT_WIDTHS
from layouts.descriptors.tma import split_without_tensor
from layouts.descriptors.wgmma import find_descriptors
from layouts.hardware.access_costs import ASSUMED_SOURCE_NOTE, BankCost, compute_bank_cost
from layouts.hardware.transactions import ROW_BYTES
from layouts.hardware.vector_access import OffsetLayout, VectorAccess

REPORTED_CANDIDATE_COUNT = 5
_PADDINGS_TO_SWIZZLE = 4
_UNCHANGED = "no swizzle or padding"
_ROW_BITS = ROW_BYTES * 8


class TuningCandidate(NamedTuple):
    """A layout with its cost and size. `change` describes how it differs from the input."""

    wavefronts: int
    ideal: int
    bytes: int
    layout: Layout
    change: str
    tma: str | None  # the hardware's name for the swizzle, if TMA can write the layout
    usable_by: tuple[str, ...]  # "TMA", "wgmma"

    def __str__(self) -> str:
        usable_text = f"; legal for {' and '.join(self.usable_by)}" if self.usable_by else ""
        cost_text = f"{self.wavefronts} wavefronts, {self.bytes} bytes"
        return f"{self.layout.text}: {cost_text} ({self.change}{usable_text})"

    def to_json(self) -> dict[str, object]:
        return {
            "wavefronts": self.wavefronts,
            "ideal": self.ideal,
            "bytes": self.bytes,
            "layout": self.layout.text,
            "change": self.change,
            "tma": self.tma,
            "usable_by": [*self.usable_by],
        }


@dataclass(frozen=True, eq=False)
class TuningReport(Report):
    """The report of `tune`. `searched` is the number of layouts that were scored."""

    accesses: tuple[VectorAccess, ...]
    given: int | None  # the wavefronts of the input layout; None if it is illegal
    candidates: tuple[TuningCandidate, ...]  # the top few, best first
    searched: int

    kind = "tune"

    @property
    def status(self) -> ReportStatus:
        return "ideal" if self.wavefronts == self.ideal else "costly"

    @property
    def layout(self) -> Layout:
        return self.best_candidate.layout

    @property
    def wavefronts(self) -> int:
        return self.best_candidate.wavefronts

    @property
    def ideal(self) -> int:
        return self.best_candidate.ideal

    @property
    def best_candidate(self) -> TuningCandidate:
        return self.candidates[0]

    def compute_costs(self, candidate: TuningCandidate) -> tuple[BankCost, ...]:
        """Return the cost of each access on the layout of `candidate`."""
        return tuple(
            compute_bank_cost(replace(access, data=candidate.layout)) for access in self.accesses
        )

    @cached_property
    def best_costs(self) -> tuple[BankCost, ...]:
        return self.compute_costs(self.best_candidate)

    @property
    def headline(self) -> str:
        return f"{self.layout.text}: {self.wavefronts} wavefronts, ideal {self.ideal}"

    @property
    def brief(self) -> str:
        return "no conflict" if self.status == "ideal" else "still conflicts"

    def get_details(self) -> list[ReportLine]:
        best = self.best_candidate
        input_cost = (
            "illegal for the accesses" if self.given is None else f"{self.given} wavefronts"
        )
        details = make_report_lines("Cost", f"input layout: {input_cost}")
        if best.wavefronts > best.ideal:
            details += make_report_lines("Cost", "no candidate achieves the ideal")
        if best.tma:
            details += make_report_lines("Layout", f"the swizzle is TMA's {best.tma} swizzle mode")
        if any(
            access.op.startswith("cp.async") and access.source_addresses is None
            for access in self.accesses
        ):
            details += make_report_lines("Basis", ASSUMED_SOURCE_NOTE)
        details += make_report_lines(
            "Access", *(f"{access.op} {access.format_vector()}" for access in self.accesses)
        )
        ranking_lines = (
            f"  {rank}. {candidate}" for rank, candidate in enumerate(self.candidates, 1)
        )
        return details + make_report_lines(
            "Search", f"the best of {self.searched} candidates, by predicted cost:", *ranking_lines
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "layout": self.layout,
            "wavefronts": self.wavefronts,
            "ideal": self.ideal,
            "given": self.given,
            "searched": self.searched,
            "candidates": self.candidates,
        }


class TuningRequirements(NamedTuple):
    """The descriptors with which the tuned tile must be usable."""

    needs_tma: bool = False
    direct_reads: tuple[TensorCoreRead, ...] = ()
    allows_blackwell_swizzle: bool = True  # whether TMA may use 128B_ATOM_32B


NO_REQUIREMENTS = TuningRequirements()
ANY_WGMMA = TensorCoreRead("wgmma", None, 0, False)


def _count_tma_instructions(tile: SharedTile) -> int | None:
    """Return the number of TMA instructions that copy one stage of `tile`.

    Return None unless both C++ CuTe and the DSL can copy whole rows of it.
    """
    try:
        box_tiling = split_without_tensor(tile)
    except HardwareRuleError:
        return None
    return (
        None
        if box_tiling.split_reason
        and box_tiling.tensor_map.box[0] < box_tiling.tile_leaves[0].extent
        else box_tiling.instruction_count
    )


def _is_readable(tile: SharedTile, direct_read: TensorCoreRead) -> bool:
    """Return whether matrix descriptors can read `tile` as `direct_read` specifies."""
    try:
        find_descriptors(tile, direct_read.unit, direct_read.major, direct_read.rows or None)
    except LayoutError:
        return False
    return tile.dtype.bits in MMA_ELEMENT_WIDTHS[direct_read.unit]


def _rank_candidate(
    scored: _ScoredLayout, dtype: DType, requirements: TuningRequirements
) -> tuple[tuple[object, ...], TuningCandidate] | None:
    """Return the sort key and the candidate for `scored`, or None if it fails `requirements`."""
    layout, instruction_count, is_readable = scored.layout, None, False
    with contextlib.suppress(LayoutError):
        tile = SharedTile.from_tensor(make_placeholder_tensor(layout, dtype), dtype)
        if dtype.bits in TMA_ELEMENT_WIDTHS and (
            requirements.allows_blackwell_swizzle or tile.swizzle_mode != SWIZZLE_128B_ATOM_32B
        ):
            instruction_count = _count_tma_instructions(tile)
        direct_reads = requirements.direct_reads or [ANY_WGMMA]
        is_readable = all(_is_readable(tile, direct_read) for direct_read in direct_reads)
    if (requirements.needs_tma and not instruction_count) or (
        requirements.direct_reads and not is_readable
    ):
        return None
    usable_by = (("TMA",) if instruction_count else ()) + (("wgmma",) if is_readable else ())
    swizzle_name = tile.swizzle_mode.name if instruction_count and layout.swizzle else None
    candidate = TuningCandidate(
        *scored.counts,
        _compute_footprint_bytes(layout, dtype.bits),
        layout,
        scored.change,
        swizzle_name,
        usable_by,
    )
    sort_key = (
        candidate.wavefronts,
        candidate.bytes,
        scored.change != _UNCHANGED,
        -len(usable_by),
        instruction_count or 0,
        _compute_complexity(layout),
    )
    return sort_key, candidate


class _ScoredLayout(NamedTuple):
    """A layout whose wavefronts are counted, but whose legality is not yet checked."""

    counts: tuple[int, int]  # actual and ideal wavefronts
    layout: Layout
    change: str


def _sum_wavefronts(counts: Sequence[tuple[IntArray, IntArray]]) -> tuple[int, int]:
    """Return the actual and ideal totals of the per-instruction `counts` of several accesses."""
    return sum(int(pair[0].sum()) for pair in counts), sum(int(pair[1].sum()) for pair in counts)


def tune_tile(
    input_layout: OffsetLayout | None,
    unswizzled: Layout,
    dtype: DType,
    accesses: Sequence[VectorAccess],
    requirements: TuningRequirements = NO_REQUIREMENTS,
) -> TuningReport:
    """Return the best layouts of a tile for `accesses` that meet `requirements`.

    `accesses` are planned on `unswizzled`, the tile without its swizzle, and every candidate
    preserves their vectors. `input_layout` is scored for comparison, and is None if it is illegal.
    Raise NoLayoutError if no candidate qualifies.
    """
    if collision := analyze_injectivity(unswizzled).collision:
        raise LayoutError(f"the tile must be one-to-one, but {collision}")
    element_count = max([unswizzled.size, *(access.indices.size for access in accesses)])
    limits.require_cell_limit(element_count, limits.MAX_TUNE_CELLS, "a tile to tune")
    vector_length = max((access.vector_length for access in accesses), default=1)

    def compute_start_offsets(layout: OffsetLayout) -> list[AddressArray]:
        return [layout.evaluate_at_index(access.start_indices) for access in accesses]

    def compute_cost(offsets: Iterable[AddressArray]) -> tuple[int, int]:
        return _sum_wavefronts(
            [
                access.count_wavefronts_at(access_offsets)
                for access_offsets, access in zip(offsets, accesses, strict=True)
            ]
        )

    def score_swizzles(layout: Layout, change: str) -> Iterator[_ScoredLayout]:
        counters = [
            access.make_swizzle_counter(offsets)
            for offsets, access in zip(compute_start_offsets(layout), accesses, strict=True)
        ]
        for swizzle in _iter_swizzles(layout, vector_length, dtype.bits):
            counts = _sum_wavefronts([counter(swizzle) for counter in counters])
            yield _ScoredLayout(counts, replace(layout, swizzle=swizzle), change)

    def score_layouts(layouts: Iterable[tuple[Layout, str]]) -> list[_ScoredLayout]:
        return [
            _ScoredLayout(compute_cost(compute_start_offsets(layout)), layout, change)
            for layout, change in layouts
            if all(_is_vector_preserving(layout, access) for access in accesses)
        ]

    padded = score_layouts(_iter_padded_layouts(unswizzled, vector_length, dtype.bits))
    scored = [
        _ScoredLayout(compute_cost(compute_start_offsets(unswizzled)), unswizzled, _UNCHANGED),
        *score_swizzles(unswizzled, "swizzle"),
        *padded,
        *score_layouts(_iter_atom_layouts(unswizzled, dtype, requirements)),
    ]
    if all(actual > ideal for (actual, ideal), _, _ in scored) and not (
        requirements.needs_tma or requirements.direct_reads
    ):
        # A swizzle permutes bits, so try the paddings whose strides have the most factors of two.
        padded.sort(
            key=lambda scored_layout: (
                -sum((stride & -stride).bit_length() for _, stride in scored_layout.layout.leaves)
            )
        )
        for scored_layout in padded[:_PADDINGS_TO_SWIZZLE]:
            scored += score_swizzles(scored_layout.layout, f"{scored_layout.change}, and a swizzle")
    # Legality and footprint are expensive, so compute them only for layouts that can still rank.
    ranked: list[tuple[tuple[object, ...], TuningCandidate]] = []
    for scored_layout in sorted(scored, key=lambda scored_layout: scored_layout.counts[0]):
        if (
            len(ranked) >= REPORTED_CANDIDATE_COUNT
            and scored_layout.counts[0] > ranked[-1][1].wavefronts
        ):
            break
        ranked += filter(None, [_rank_candidate(scored_layout, dtype, requirements)])
    if not ranked:
        unit_names = " and ".join(
            (["TMA"] if requirements.needs_tma else [])
            + [direct_read.unit for direct_read in requirements.direct_reads]
        )
        raise NoLayoutError(
            f"no layout of {format_tuple(unswizzled.extents)} preserves the accesses' vectors and "
            f"is legal for {unit_names}; tma(...) and wgmma(...) report the violated rule"
        )
    top_candidates = tuple(
        candidate
        for _, candidate in sorted(ranked, key=lambda entry: entry[0])[:REPORTED_CANDIDATE_COUNT]
    )
    return TuningReport(
        tuple(accesses),
        compute_cost(compute_start_offsets(input_layout))[0] if input_layout else None,
        top_candidates,
        len(scored),
    )


def _iter_atom_layouts(
    unswizzled: Layout, dtype: DType, requirements: TuningRequirements
) -> Iterator[tuple[Layout, str]]:
    """Yield (layout, description) for each hardware atom tiled to the extents of `unswizzled`.

    The major mode changes only if a direct read in `requirements` needs it.
    """
    major_indices = {
        find_contiguous_mode(unswizzled),
        *(int(direct_read.major != "MN") for direct_read in requirements.direct_reads),
    }
    swizzle_modes = (
        *HOPPER_SWIZZLE_MODES,
        *(
            [SWIZZLE_128B_ATOM_32B]
            if any(direct_read.unit == "tcgen05" for direct_read in requirements.direct_reads)
            else []
        ),
    )
    for major_index in sorted(
        index for index in major_indices if index is not None and unswizzled.rank > max(index, 1)
    ):
        for layout in iter_tiled_atoms(
            unswizzled.extents, major_index, dtype, swizzle_modes if dtype.bits <= 128 else ()
        ):
            # otherwise the swizzle search covers it
            if coalesce_leaves(layout) != coalesce_leaves(unswizzled):
                yield layout, "a tiled atom"


def _iter_swizzles(unswizzled: Layout, vector_length: int, element_bits: int) -> Iterator[Swizzle]:
    """Yield the swizzles of `unswizzled` that change a bank bit and preserve vectors.

    A swizzle that does not use the offset bits within a vector keeps it contiguous and aligned.
    """
    offset_bits = max(map(abs, unswizzled.bounds)).bit_length()
    bank_bits = (_ROW_BITS // element_bits).bit_length() - 1
    min_base = max(vector_length, 8 // element_bits).bit_length() - 1
    for swizzle in iter_swizzles(offset_bits, min_base):
        # A swizzle that changes no bank bit costs the same as no swizzle.
        if swizzle.base + max(-swizzle.shift, 0) < bank_bits:
            yield swizzle


def _iter_padded_layouts(
    unswizzled: Layout, vector_length: int, element_bits: int
) -> Iterator[tuple[Layout, str]]:
    """Yield (layout, description) for each padding of one stride by less than 128 bytes.

    Larger strides grow in proportion. The smallest stride is padded only if it is the only one and
    `vector_length` is 1.
    """
    sorted_modes = sort_modes_by_stride(unswizzled)
    index_strides = prefix_product([extent for extent, _ in unswizzled.leaves])
    padding_step = max(vector_length, 8 // element_bits)
    for position, padded_mode in enumerate(sorted_modes):
        if not position and (vector_length > 1 or len(sorted_modes) > 1):
            continue
        for padding in range(padding_step, _ROW_BITS // element_bits, padding_step):
            padded_strides = {
                mode.index_stride: (mode.stride + mode.stride // padded_mode.stride * padding)
                * (-1) ** mode.is_negative
                for mode in sorted_modes[position:]
            }
            strides = (
                padded_strides.get(index_stride, stride) if extent > 1 else stride
                for (extent, stride), index_stride in zip(
                    unswizzled.leaves, index_strides, strict=True
                )
            )
            layout = replace(unswizzled, stride=unflatten(strides, unswizzled.shape))
            if not analyze_injectivity(layout).collision:
                yield layout, f"stride {padded_mode.stride} padded by {padding}"


def _is_vector_preserving(layout: Layout, access: VectorAccess) -> bool:
    """Return whether every vector of `access` is contiguous and aligned in `layout`."""
    if access.vector_length == 1:
        return True
    vectors = layout.evaluate_at_index(access.indices).reshape(-1, access.vector_length)
    return bool((np.diff(vectors) == 1).all() and not (vectors[:, 0] % access.vector_length).any())


def _compute_footprint_bytes(layout: Layout, element_bits: int) -> int:
    min_offset, max_offset = compute_offset_range(layout) or layout.bounds
    return -(-(max_offset + 1 - min(min_offset, 0)) * element_bits // 8)


def _compute_complexity(layout: Layout) -> tuple[int, ...]:
    """Return a sort key that orders simpler layouts and swizzles first."""
    if (swizzle := layout.swizzle) is None:
        return (len(layout.leaves),)
    return len(layout.leaves), swizzle.bits, swizzle.shift < 0, abs(swizzle.shift), -swizzle.base
