"""The `banks`, `coalescing` and `tune` commands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from inspector.cli.options import (
    add_scope_options,
    bytes_option,
    evaluate_last_value,
    load_sheet,
    make_format_option,
    set_option,
)
from inspector.cli.output import exit_if_failed, print_report
from inspector.gpu import measured_costs as gpu
from inspector.gpu.probe import NoGpuError
from layouts.atoms.atom import Atom
from layouts.core.dtypes import DType, require_dtype
from layouts.core.errors import LayoutError
from layouts.core.linear_layout import LinearLayout
from layouts.core.tensor import Tensor, ThreadValueLayout, get_dtype, get_warp_size
from layouts.hardware import access_operations
from layouts.hardware.access_costs import BankCost, SectorCost
from layouts.hardware.access_operations import ThreadMapping
from layouts.hardware.transactions import ADDRESS_LANE_COUNTS
from layouts.hardware.tuner import ANY_WGMMA, TuningReport, TuningRequirements
from layouts.hardware.vector_access import require_nvidia_warp_size
from layouts.render.text.summary import format_warnings
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import to_layout, to_tensor

dtype_option = click.option(
    "--dtype", metavar="TYPE", help="Element type, such as f16. Default: the pointer's."
)
tv_option = click.option(
    "--tv", metavar="TV", help="A thread-value layout or a copy; EXPR is then the data's layout."
)
source_option = click.option(
    "--source", metavar="GMEM", help="The global tensor or layout that a cp.async reads."
)
measure_option = click.option("--measure", is_flag=True, help="Also measure the cycles on the GPU.")


class _AccessInput:
    """The tensor and element type of EXPR, and the scope in which option values are evaluated.

    `result` is the result of EXPR. It accumulates the notes of each option that is evaluated.
    """

    def __init__(
        self, expr: str, dtype: str | None, overrides: dict[str, Any], swizzle_dtype: str | None
    ) -> None:
        self.overrides, self.sheet = overrides, load_sheet(expr, overrides)
        self.result = evaluate_last_value(expr, overrides, swizzle_dtype, self.sheet)[1]
        value = self.result.value
        require_nvidia_warp_size(get_warp_size(value))
        self.tensor = value if isinstance(value, LinearLayout) else to_tensor(value)
        resolved_dtype = require_dtype(dtype) if dtype else get_dtype(self.tensor)
        if resolved_dtype is None:
            raise LayoutError("the element type is unknown; pass --dtype, as in --dtype f16")
        self.dtype: DType = resolved_dtype

    def _evaluate_option(self, text: str) -> object:
        """Return the value of `text` in the scope of EXPR, and add its notes to `self.result`."""
        sheet = Sheet(text, self.overrides, outer=self.sheet)
        result = sheet.compute_result(sheet.find_result_index())
        self.result = self.result.inherit_notes([result])
        return result.value

    def evaluate_tensor(self, text: str | None) -> Tensor | None:
        """Return the tensor that `text` evaluates to, or None if `text` is None or empty."""
        return to_tensor(self._evaluate_option(text)) if text else None

    def evaluate_tv_layout(self, text: str) -> ThreadMapping:
        """Return the atom or thread-value layout that `text` evaluates to."""
        value = self._evaluate_option(text)
        return (
            value
            if isinstance(value, Atom | ThreadValueLayout | LinearLayout)
            else to_layout(value)
        )

    def print_output(self, output_format: str, fields: dict[str, Any], lines: list[str]) -> None:
        """Print `fields` as JSON, with the layout and dtype, or `lines` as text.

        Both get the warnings.
        """
        fields = {"layout": str(self.tensor), "dtype": self.dtype.name} | fields
        print_report(
            output_format,
            fields | {"warnings": self.result.warnings},
            [*lines, *format_warnings(self.result)],
        )


def _try_measure(
    measure: Callable[[], gpu.GpuMeasurement],
    format_lines: Callable[[gpu.GpuMeasurement], list[str]],
) -> tuple[gpu.GpuMeasurement | None, dict[str, Any], list[str]]:
    """Call `measure`, and return the measurement with its JSON fields and text lines.

    On NoGpuError the measurement is None, and the fields and lines state the reason.
    """
    try:
        measurement = measure()
    except NoGpuError as error:
        return None, {"measured": None, "not_measured": error.message}, [error.message]
    return (
        measurement,
        {"measured": measurement.measured_cycles[0], "gpu": measurement.gpu_name},
        format_lines(measurement),
    )


@click.command()
@click.argument("expr")
@dtype_option
@click.option(
    "--op", type=click.Choice(list(ADDRESS_LANE_COUNTS)), help="The instruction.  [default: ld]"
)
@tv_option
@source_option
@measure_option
@make_format_option()
@set_option
@bytes_option
@add_scope_options
def banks(
    expr: str,
    op: str | None,
    tv: str | None,
    source: str | None,
    measure: bool,
    output_format: str,
    **options: Any,
) -> None:
    """Count shared-memory wavefronts. EXPR maps (thread, value) to an element offset."""
    access_input = _AccessInput(expr, **options)
    cost = access_operations.banks(
        access_input.tensor,
        access_input.dtype,
        access_input.evaluate_tv_layout(tv) if tv else None,
        op,
        source=access_input.evaluate_tensor(source),
    ).report
    assert isinstance(cost, BankCost)
    fields, lines = cost.to_json(), cost.format_lines()
    if measure:
        _, measured_fields, measured_lines = _try_measure(
            lambda: gpu.measure_banks(cost),
            lambda measurement: gpu.format_bank_measurement(cost, measurement),
        )
        fields, lines = fields | measured_fields, lines + measured_lines
    access_input.print_output(output_format, fields, lines)
    exit_if_failed(access_input.result)


@click.command()
@click.argument("expr")
@dtype_option
@tv_option
@click.option("--align", default=16, show_default=True, help="The pointer's alignment in bytes.")
@make_format_option()
@set_option
@bytes_option
@add_scope_options
def coalescing(expr: str, tv: str | None, align: int, output_format: str, **options: Any) -> None:
    """Count global-memory sectors. EXPR maps (thread, value) to an element offset."""
    access_input = _AccessInput(expr, **options)
    tv_layout = access_input.evaluate_tv_layout(tv) if tv else None
    cost = access_operations.coalescing(
        to_tensor(access_input.tensor), access_input.dtype, tv_layout, align
    ).report
    assert isinstance(cost, SectorCost)
    access_input.print_output(output_format, cost.to_json(), cost.format_lines())
    exit_if_failed(access_input.result)


@click.command()
@click.argument("expr")
@dtype_option
@click.option(
    "--access",
    "accesses",
    multiple=True,
    metavar="OP=TV",
    help="An instruction, and a layout from (thread, value) to a column-major index in the tile.",
)
@click.option("--tma", is_flag=True, help="Require a layout that TMA supports.")
@click.option("--wgmma", is_flag=True, help="Require a layout that wgmma supports.")
@source_option
@measure_option
@click.option("--no-cache", is_flag=True, help="Ignore cached measurements.")
@make_format_option()
@set_option
@bytes_option
@add_scope_options
def tune(
    expr: str,
    accesses: tuple[str, ...],
    tma: bool,
    wgmma: bool,
    source: str | None,
    measure: bool,
    no_cache: bool,
    output_format: str,
    **options: Any,
) -> None:
    """Find the swizzle, padding or tiled atom that minimises the wavefronts of the tile EXPR."""
    access_input = _AccessInput(expr, **options)
    access_parts = [access.partition("=") for access in accesses]
    for op, _, tv in access_parts:
        if op.strip() not in ADDRESS_LANE_COUNTS or not tv:
            raise LayoutError(
                f"--access {op} is not OP=TV, with OP one of {', '.join(ADDRESS_LANE_COUNTS)}"
            )
    parsed_accesses = [
        (op.strip(), access_input.evaluate_tv_layout(tv)) for op, _, tv in access_parts
    ]
    constraints, global_tensor = (
        TuningRequirements(tma, (ANY_WGMMA,) if wgmma else ()),
        access_input.evaluate_tensor(source),
    )
    tuning = access_operations.tune_accesses(
        access_input.tensor, access_input.dtype, parsed_accesses, constraints, global_tensor
    ).report
    assert isinstance(tuning, TuningReport)
    candidate_fields = [
        candidate.to_json() | {"layout": str(candidate.layout), "offset": candidate.layout.offset}
        for candidate in tuning.candidates
    ]
    fields = tuning.to_json() | candidate_fields[0] | {"candidates": candidate_fields}
    lines = tuning.format_lines()
    if measure:
        measurement, measured_fields, measured_lines = _try_measure(
            lambda: gpu.measure_tuning(tuning, use_cache=not no_cache),
            lambda result: gpu.format_tuning_measurement(tuning, result),
        )
        fields, lines = fields | measured_fields, lines + measured_lines
        if measurement:
            fields["cached"] = measurement.is_cached
            for candidate, cycle_count in zip(
                candidate_fields, measurement.measured_cycles, strict=True
            ):
                candidate["measured"] = cycle_count
    access_input.print_output(output_format, fields, lines)
    exit_if_failed(access_input.result)
