"""The `convert` operation: data movement between two layouts, and how to implement it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layouts.atoms.conversion import (
    ElementMove,
    LayoutConversion,
    MissingValueError,
    MoveDistance,
    ThreadRegister,
)
from layouts.atoms.ownership import (
    compute_data_indices,
    compute_tile_indices,
    tabulate_tv_layout,
    unwrap_tv_layout,
)
from layouts.atoms.shuffles import ShufflePlan, generate_cuda_code, plan_shuffles
from layouts.core import limits
from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple, split_index, to_linear_index
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.linear_layout import WARP_SIZE, LinearLayout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pluralize import format_count
from layouts.core.report import Report, ReportLine, ReportStatus, make_report_lines
from layouts.core.result import Result, make_warning
from layouts.core.table import IntArray
from layouts.core.tensor import Tensor, ThreadValueLayout, get_dtype, get_tile, get_warp_size
from layouts.core.tiler import Tiler, get_tile_extents
from layouts.hardware.tuner import TuningReport, tune_tile
from layouts.hardware.vector_access import (
    MAX_VECTOR_BITS,
    AccessedElements,
    plan_access,
    require_nvidia_warp_size,
)

GROUP = "Conversions"
type AnyThreadValues = Layout | ThreadValueLayout | LinearLayout
_HEADLINES = {
    MoveDistance.NONE: "nothing moves",
    MoveDistance.REGISTERS: "moves between registers; nothing leaves its thread",
    MoveDistance.LANES: "moves between lanes; nothing leaves its warp",
    MoveDistance.WARPS: "moves between warps, through shared memory",
}
_BRIEFS = ("nothing moves", "within threads", "between lanes", "between warps")
_COUNT_LABELS = ("stay", "change register", "change lane", "change warp")
_MAX_LISTED_REGISTERS = 64


class ConversionStrategy(NamedTuple):
    """A shuffle plan or a tuned shared layout, or the reason why neither is available."""

    shuffle_plan: ShufflePlan | None = None
    tuning_report: TuningReport | None = None
    failure_reason: str | None = None


@dataclass(frozen=True, eq=False)
class ConversionReport(Report):
    """The report of `convert`.

    The distances are cheap to compute. `strategy` is expensive, and is computed on first use.
    """

    conversion: LayoutConversion
    dtype: DType | None

    kind = "convert"

    @property
    def moves(self) -> str:
        return str(self.conversion.max_distance)

    @property
    def is_local(self) -> bool:
        return self.conversion.max_distance <= MoveDistance.REGISTERS

    @property
    def status(self) -> ReportStatus:
        return "ideal" if self.is_local else "costly"

    @property
    def counts(self) -> dict[str, int]:
        histogram = np.bincount(self.conversion.distances.ravel(), minlength=len(MoveDistance))
        return {str(distance): int(histogram[distance]) for distance in MoveDistance}

    @property
    def witness(self) -> ElementMove | None:
        """The first move of the maximum distance, or None if nothing moves."""
        conversion = self.conversion
        destination = ThreadRegister(
            *divmod(int(conversion.distances.argmax()), conversion.extents[1])
        )
        return conversion.get_move(destination) if conversion.max_distance else None

    @cached_property
    def permutation(self) -> list[int] | None:
        """The source register of each destination register, or None.

        It is None unless every value stays in its thread and all threads use the same permutation.
        """
        registers = self.conversion.source_registers % self.conversion.source_indices.shape[1]
        return (
            registers[0].tolist() if self.is_local and (registers == registers[0]).all() else None
        )

    @cached_property
    def strategy(self) -> ConversionStrategy:
        try:
            if self.conversion.max_distance == MoveDistance.WARPS:
                return ConversionStrategy(
                    tuning_report=_tune_shared_layout(self.conversion, self.dtype or DTYPES["f16"])
                )
            return (
                ConversionStrategy(plan_shuffles(self.conversion))
                if self.conversion.max_distance
                else ConversionStrategy()
            )
        except LayoutError as error:
            return ConversionStrategy(failure_reason=error.message)

    @property
    def shuffles(self) -> int | None:
        return self.strategy.shuffle_plan.shuffle_count if self.strategy.shuffle_plan else None

    @property
    def code(self) -> str | None:
        return (
            generate_cuda_code(self.strategy.shuffle_plan) if self.strategy.shuffle_plan else None
        )

    @property
    def shared(self) -> TuningReport | None:
        return self.strategy.tuning_report

    @property
    def headline(self) -> str:
        return _HEADLINES[self.conversion.max_distance]

    @property
    def brief(self) -> str:
        return _BRIEFS[self.conversion.max_distance]

    def get_details(self) -> list[ReportLine]:
        if not self.witness:
            return []
        count_texts = (
            f"{count} {label}"
            for count, label in zip(self.counts.values(), _COUNT_LABELS, strict=True)
            if count
        )
        lines = []
        if permutation := self.permutation:
            ellipsis = ", ..." if len(permutation) > _MAX_LISTED_REGISTERS else ""
            permutation_text = ", ".join(map(str, permutation[:_MAX_LISTED_REGISTERS]))
            lines.append(
                f"in every thread, to[i] = from[p[i]] with p = [{permutation_text}{ellipsis}]"
            )
        shuffle_plan, tuning_report, failure_reason = self.strategy
        if shuffle_plan and shuffle_plan.shuffle_count:
            lines.append(
                f"{format_count(shuffle_plan.shuffle_count, 'shuffle')} of "
                f"{format_count(shuffle_plan.vector_length, 'value')} each, verified by simulating "
                "every element; export the code, or print it with `code --lang cpp`"
            )
        if tuning_report:
            dtype_text = "" if self.dtype else " (assumed; set with dtype=)"
            lines.append(
                f"in {self.dtype or 'f16'}{dtype_text}, store and load through "
                f"{tuning_report.headline}"
            )
            lines += [f"{access.op} {access.format_vector()}" for access in tuning_report.accesses]
        if failure_reason:
            lines.append(f"no implementation is proposed: {failure_reason}")
        return [
            *make_report_lines(
                "Moves",
                f"farthest: {self.witness}",
                f"of {self.conversion.size} values, {', '.join(count_texts)}",
            ),
            *make_report_lines("Method", *lines),
        ]

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "moves": self.moves,
            "counts": self.counts,
            "witness": (move := self.witness)
            and {
                "element": move.element,
                "source": {"thread": move.source.thread, "register": move.source.register},
                "destination": {
                    "thread": move.destination.thread,
                    "register": move.destination.register,
                },
            },
            "permutation": self.permutation,
            "shuffles": self.shuffles,
            "code": self.code,
            "shared": self.shared,
        }


def _tune_shared_layout(conversion: LayoutConversion, dtype: DType) -> TuningReport:
    """Return the best shared layout through which to store and reload `conversion`.

    Both a column-major and a row-major tile are tuned.
    """
    require_nvidia_warp_size(conversion.warp_size)
    limits.require_cell_limit(
        conversion.source_indices.size, limits.MAX_TUNE_CELLS, "a tile to tune"
    )
    reports = []
    for layout in dict.fromkeys(
        make_compact_layout(conversion.tile, row_major=is_row_major)
        for is_row_major in (False, True)
    ):
        accesses = [
            plan_access(
                layout,
                AccessedElements(indices, layout.evaluate_at_index(indices)),
                dtype,
                op,
                MAX_VECTOR_BITS,
                0,
                16,
            )
            for op, indices in (
                ("st", conversion.source_indices),
                ("ld", conversion.destination_indices),
            )
        ]
        reports.append(tune_tile(layout, layout, dtype, accesses))
    return min(
        reports,
        key=lambda report: (
            report.wavefronts,
            sum(access.instruction_count for access in report.accesses),
        ),
    )


def _require_register_layout(tv: AnyThreadValues | Tensor) -> AnyThreadValues:
    """Return `tv`, or raise LayoutError unless it maps registers to one contiguous tile."""
    if isinstance(tv, Tensor) or (isinstance(tv, LinearLayout) and not tv.tile):
        raise LayoutError(
            "convert requires thread-value layouts such as mma.C, but an argument maps to offsets "
            "in memory"
        )
    if isinstance(tv, ThreadValueLayout) and tv.tensor_core_read:
        memory_name = "tensor" if tv.tensor_core_read.in_tmem else "shared"
        raise LayoutError(
            f"{tv.tensor_core_read.unit} keeps the operand in {memory_name} memory, not in "
            "registers"
        )
    if isinstance(tv, ThreadValueLayout) and tv.scatter_layouts:
        raise LayoutError("the copy's tile is not contiguous, so its elements have no coordinates")
    return tv


def _compute_common_indices(
    tv: AnyThreadValues, tv_tile: tuple[int, ...], common_tile: tuple[int, ...]
) -> IntArray:
    """Return the [thread, value] indices of `tv` in `common_tile`.

    `tv` indexes `tv_tile`, which is placed at the origin of `common_tile`.
    """
    indices = compute_tile_indices(unwrap_tv_layout(tv), tv_tile)
    return (
        indices
        if tv_tile == common_tile
        else to_linear_index(split_index(indices, tv_tile), common_tile[: len(tv_tile)])
    )


def _match_by_coordinate(source: AnyThreadValues, target: AnyThreadValues) -> LayoutConversion:
    """Build the conversion that matches the elements of `source` and `target` by coordinate.

    A layout without a tile indexes the other's tile. If neither has one, elements are matched by
    index.
    """
    tiles = get_tile(source) or get_tile(target), get_tile(target) or get_tile(source)
    if tiles[0] and tiles[1]:
        rank = max(len(tiles[0]), len(tiles[1]))
        common_tile = tuple(
            map(max, *((*extents, *[1] * rank)[:rank] for extents in (tiles[0], tiles[1])))
        )
        limits.require_cell_limit(
            math.prod(common_tile), limits.MAX_ENUMERATED_CELLS, "a conversion"
        )
        source_indices = _compute_common_indices(source, tiles[0], common_tile)
        destination_indices = _compute_common_indices(target, tiles[1], common_tile)
    else:
        source_indices, destination_indices = (
            tabulate_tv_layout(unwrap_tv_layout(tv)) for tv in (source, target)
        )
        if min(source_indices.min(), destination_indices.min()) < 0:
            raise LayoutError("a thread-value layout must not produce a negative tile index")
        common_tile = (int(max(source_indices.max(), destination_indices.max())) + 1,)
        limits.require_cell_limit(common_tile[0], limits.MAX_EXPORT_CELLS, "a conversion")
    return LayoutConversion(
        source_indices, destination_indices, common_tile, _get_common_warp_size(source, target)
    )


def _get_common_warp_size(*tv_layouts: AnyThreadValues) -> int:
    """Return the warp size of `tv_layouts`, or raise LayoutError if they disagree."""
    warp_sizes = {get_warp_size(tv) for tv in tv_layouts if not isinstance(tv, Layout)}
    if len(warp_sizes) > 1:
        raise LayoutError(
            f"the layouts have different warp sizes: {min(warp_sizes)} and {max(warp_sizes)} lanes"
        )
    return min(warp_sizes, default=WARP_SIZE)


_EXAMPLE_ATOM = "SM80_16x8x32_S32S8S8S32_TN"


@operation(
    GROUP, f"convert({_EXAMPLE_ATOM}.C, {_EXAMPLE_ATOM}.A, tile=(16,32))", PreservedAttributes.NONE
)
def convert(
    from_tv: AnyThreadValues | Tensor,
    to_tv: AnyThreadValues | Tensor,
    tile: Tiler | None = None,
    dtype: DType | None = None,
) -> Result[LayoutConversion]:
    """The data movement from one thread-value layout to another: none, or between registers, lanes
    or warps. Each cell is the source (thread, register) of a value. Both layouts repeat over
    `tile`, and `dtype` is the element type that is moved.
    """
    source, target = map(_require_register_layout, (from_tv, to_tv))
    source_tile, target_tile = get_tile(source), get_tile(target)
    if tile is not None:
        data = make_compact_layout(get_tile_extents(tile))
        limits.require_cell_limit(data.size, limits.MAX_ENUMERATED_CELLS, "a conversion")
        conversion = LayoutConversion(
            compute_data_indices(data, source),
            compute_data_indices(data, target),
            data.extents,
            _get_common_warp_size(source, target),
        )
        return Result(conversion, report=ConversionReport(conversion, dtype or get_dtype(target)))
    tiles_differ = source_tile and target_tile and source_tile != target_tile
    hint = (
        f"the source tile is {format_tuple(source_tile)} and the destination tile is "
        f"{format_tuple(target_tile)}; pass tile= to repeat both over one tile"
    )
    try:
        conversion = _match_by_coordinate(source, target)
    except MissingValueError as error:
        raise error.replace_message(f"{error.message}: {hint}") if tiles_differ else error from None
    notes = (make_warning(f"only part of the source is converted: {hint}"),) if tiles_differ else ()
    return Result(
        conversion, notes, report=ConversionReport(conversion, dtype or get_dtype(target))
    )
