"""The public functions of the `layouts` package."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layouts.algebra.contexts import BLOCKING_CONTEXT, prestart_worker
from layouts.core import limits
from layouts.core.architectures import NEWEST_ARCHITECTURE
from layouts.core.context import Context
from layouts.core.dynamic import format_dynamic_layout, to_static_layout
from layouts.core.errors import LayoutError, LayoutWarning, NoLayoutError
from layouts.core.import_lock import IMPORT_LOCK
from layouts.core.layout import Layout, to_python_ints
from layouts.core.notebook_repr import NotebookRepr
from layouts.core.pointer import Pointer
from layouts.core.report import Report
from layouts.core.result import LawOutcome, Result
from layouts.core.table import Table
from layouts.core.tensor import Tensor, get_layout, get_tile
from layouts.frontend.snippets import evaluate_last_statement
from layouts.interop import convert_external_object, is_array
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import is_formula, to_table

if TYPE_CHECKING:
    from layouts.formulas.validation import Validation
    from layouts.frontend.scan_result import Scan
    from layouts.kernels.options import ProgressEvent
    from layouts.kernels.results import Audit
    from layouts.kernels.subprocesses import PrewarmedProcess


def _render_html(value: object) -> str:
    """Return the notebook HTML for `value`, importing the renderer on first use."""
    with IMPORT_LOCK:
        from layouts.render.notebook import render_html

    return render_html(value)


NotebookRepr.html_renderer = _render_html


@dataclass(frozen=True)
class Inspection(NotebookRepr):
    """A value with its report, laws and warnings, named as in `show --format json`."""

    value: object  # what `evaluate` returns
    report: Report | None
    laws: tuple[LawOutcome, ...]
    wrong: str | None
    warnings: tuple[str, ...]
    pointer: Pointer | None  # of a tensor
    tile: tuple[int, ...] | None  # of a thread-value layout
    run_time: str | None  # the layout with a `?` for each dynamic integer, if it has any
    _named_result: tuple[Result[object], str | None] | None = field(
        default=None, repr=False, compare=False
    )

    def _get_display_value(self) -> object:
        return self._named_result or (Result(self.value, report=self.report), None)


def _to_public_value(value: object) -> Any:
    """Return `value` in public types: a tensor as its layout, and each integer as an `int`."""
    if layout := get_layout(value):
        return to_static_layout(layout)
    if isinstance(value, tuple):
        return tuple(map(_to_public_value, value))
    return int(value) if isinstance(value, int) else value


def _unwrap_result(result: Result[object]) -> Any:
    """Return the public value of `result`, and issue a `LayoutWarning` for each warning.

    Raise `NoLayoutError` if `result` breaks a law.
    """
    if result.broken_law:
        raise NoLayoutError(f"{result.broken_law.text} (the result was {result.value})")
    for text in result.warnings:
        warnings.warn(text, LayoutWarning, stacklevel=3)
    return _to_public_value(result.value)


def _convert_override(value: Any) -> Any:
    """Return `value`, an entry of the caller's `values`, in a form that a sheet accepts."""
    if isinstance(value, str) or (is_array(value) and not value.ndim):
        return value
    converted = convert_external_object(value)
    return (
        _unwrap_result(_evaluate_source(converted, None)[0])
        if isinstance(converted, str)
        else converted
    )


def _evaluate_source(
    source: Any, values: Mapping[str, Any] | None
) -> tuple[Result[object], str | None]:
    """Return the last result of `source` and its name, with the names in `values` bound."""
    text = convert_external_object(source)
    overrides = {name: _convert_override(value) for name, value in (values or {}).items()}
    if isinstance(text, Table):
        return Result(text), None
    if not isinstance(text, str):
        raise LayoutError(
            f"expected text, a layout, a tensor or an array, not {type(source).__name__}"
        )
    name, result = evaluate_last_statement(Sheet(text, overrides), overrides, BLOCKING_CONTEXT)
    if is_formula(result.value):
        raise LayoutError("a formula has no shape; use tabulate((4,8), formula)")
    return result, name


def evaluate(text: Any, values: Mapping[str, Any] | None = None) -> Any:
    """Return the last value of the sheet `text`: a layout, another table or a number.

    `text` may also be a layout or tensor of the DSL, a torch tensor or a NumPy array. `values`
    binds unknown names to numbers or to any such layout, and dynamic values by the keys "?1", "?2",
    ... A result that breaks its operation's law raises `LayoutError` with the counterexample.
    """
    return _unwrap_result(_evaluate_source(text, values)[0])


def inspect(text: Any, values: Mapping[str, Any] | None = None) -> Inspection:
    """Return the value of `evaluate(text, values)` with its report, laws and warnings.

    A broken law does not raise, and no warning is issued: read `wrong` and `warnings` instead.
    """
    result, name = _evaluate_source(text, values)
    value, layout = result.value, get_layout(result.value)
    return Inspection(
        _to_public_value(value),
        result.report,
        tuple(result.laws),
        result.broken_law.text if result.broken_law else None,
        tuple(result.warnings),
        value.pointer if isinstance(value, Tensor) else None,
        get_tile(value),
        format_dynamic_layout(layout) if layout else None,
        (result, name),
    )


def evaluate_expected(
    text: str, values: Mapping[str, int] | None = None, outer: Sheet | None = None
) -> Any:
    """Return the integer, formula, callback or table that `text` evaluates to.

    `text` may use the names of `values` and of the sheet `outer`.
    """
    sheet = Sheet(text, values, outer=outer, tabulates_callbacks=False)
    value = _unwrap_result(sheet.compute_result(sheet.find_result_index()))
    return value if isinstance(value, int) or is_formula(value) else to_table(value)


def _convert_expected(expected: Any) -> Any:
    """Return `expected` with text evaluated and an array or DSL object converted.

    Warn if it is an integer array, because its strides are used and not its values.
    """
    if is_array(expected) and "int" in str(expected.dtype):
        message = "the array's strides are compared, not its values; for those, use infer(array)"
        warnings.warn(message, LayoutWarning, stacklevel=3)
    expected = convert_external_object(expected)
    return evaluate_expected(expected) if isinstance(expected, str) else expected


def validate(
    layout: Any,
    expected: Any,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> Validation:
    """Compare every cell of `layout` with `expected`, and return the `Validation`.

    `expected` is a formula's text, another layout, or a callback that takes one int for each
    top-level mode. `progress(done, total)` may raise to cancel.
    """
    with IMPORT_LOCK:
        from layouts.formulas.validation import validate_table
        from layouts.sheets.checks import build_expected_table

    layout = convert_external_object(layout)
    table = to_table(evaluate(layout) if isinstance(layout, str) else layout)
    return validate_table(table, build_expected_table(table, _convert_expected(expected)), progress)


def infer(table: Any, formula: str | Callable[..., Any] | None = None) -> Layout:
    """Return the simplest layout whose offsets are the values in `table`.

    If `formula` (text or a callback) is given, `table` is a shape and `formula` computes the
    offsets.
    """
    with IMPORT_LOCK:
        from layouts.formulas.dense_table import make_dense_table
        from layouts.formulas.inference import infer_layout
        from layouts.sheets.checks import build_expected_table

    if formula is not None:
        # A 1-D array lists the extents. Any other array contributes its own shape.
        is_extent_list = isinstance(table, Sequence | np.ndarray) and getattr(table, "ndim", 1) == 1
        is_extent_list = is_extent_list and not isinstance(table, str)
        shape = to_python_ints(tuple(table) if is_extent_list else convert_external_object(table))
        domain = to_table(evaluate(shape) if isinstance(shape, str) else shape)
        return infer_layout(build_expected_table(domain, _convert_expected(formula)))
    if isinstance(table, str):
        raise LayoutError("infer needs a table of offsets, or a shape and a formula")
    if not is_array(table):
        table = evaluate(table) if isinstance(convert_external_object(table), str) else table
    elif not isinstance(table, np.ndarray):
        table = table.tolist()  # works on any device
    return infer_layout(table if isinstance(table, Table) else make_dense_table(table))


def _to_tuple(value: Any) -> tuple[Any, ...]:
    """Return `value` as a tuple, wrapping a single string, integer or path."""
    return (value,) if isinstance(value, str | int | os.PathLike) else tuple(value or ())


def scan(
    file: str | os.PathLike[str],
    *,
    instance: str | None = None,
    set: Mapping[str, object] | None = None,
    arch: str | None = None,
    include: Sequence[str | os.PathLike[str]] = (),
    _context: Context = BLOCKING_CONTEXT,
) -> Scan:
    """Return every layout of a C++, CUDA, Python or TTGIR `file`, without compiling it.

    The file is not run either. The keywords are the flags of the command. Each value is evaluated
    on first access.
    """
    prestart_worker()
    with IMPORT_LOCK:
        from layouts.frontend.loader import scan_file
        from layouts.frontend.scan_result import ScanOptions
        from layouts.hardware.devices import detect_gpu_architecture

    overrides = {name: str(value) for name, value in (set or {}).items()}
    architecture = arch or detect_gpu_architecture()
    reason = ", the local GPU's" if architecture else ", the newest, as there is no --arch or GPU"
    options = ScanOptions(
        instance,
        overrides,
        architecture or NEWEST_ARCHITECTURE,
        tuple(map(Path, _to_tuple(include))),
        "" if arch else reason,
        assumes_thread_zero=True,
    )
    return scan_file(os.fspath(file), options, _context)


def audit(
    file: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    arch: str | None = None,
    python: str | os.PathLike[str] | None = None,
    timeout: float = limits.DEFAULT_AUDIT_TIMEOUT,
    instance: str | None = None,
    set: Mapping[str, object] | None = None,
    block: int | Sequence[int] | None = None,
    grid: int | Sequence[int] | None = None,
    cluster: int | Sequence[int] | None = None,
    shared: int | None = None,
    param: Sequence[int | str | None] = (),
    blocks: str | int | Sequence[int] | None = None,
    expect: str | Sequence[str] | Mapping[str, Callable[..., Any]] = (),
    follow: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    baseline: str | os.PathLike[str] | None = None,
    strict: bool = False,
    kernel: str | None = None,
    tune: bool = False,
    quiet: bool = False,
    progress: Callable[[ProgressEvent], object] | None = None,
    _prewarmed_process: PrewarmedProcess | None = None,
) -> Audit:
    """Return the costs and findings of each kernel in `file`.

    `file` is a DSL script, a .cu file, a .ptx file or a saved audit. A script is EXECUTED, with
    `args`, up to its kernel launches. The keywords are the flags of the command. `expect` may also
    map an output's name to a function from a coordinate to the elements that it depends on. `quiet`
    discards the output of the script or nvcc. `progress(event)` may raise to cancel.
    """
    with IMPORT_LOCK:
        from layouts.kernels.analysis.claims.claim import make_callback_claim, parse_claim
        from layouts.kernels.analysis.tensor_elements import parse_element
        from layouts.kernels.options import AuditOptions, parse_dimensions
        from layouts.kernels.pipeline import run_audit

    if isinstance(expect, Mapping):
        claims = [make_callback_claim(*item) for item in expect.items()]
    else:
        claims = [parse_claim(str(claim)) for claim in _to_tuple(expect)]
    for element in (elements := [*map(str, _to_tuple(follow))]):
        parse_element(element)  # reject a malformed element before the script runs
    ignored_codes = [
        code.strip() for code_list in _to_tuple(ignore) for code in str(code_list).split(",")
    ]
    listeners = [progress] if progress else []
    options = AuditOptions(
        file=os.fspath(file),
        args=tuple(map(str, _to_tuple(args))),
        arch=arch,
        python=os.fspath(python or sys.executable),
        timeout=timeout,
        block=parse_dimensions(block),
        grid=parse_dimensions(grid),
        cluster=parse_dimensions(cluster),
        shared=shared,
        parameters=_to_tuple(param),
        blocks="all" if blocks == "all" else parse_dimensions(blocks),
        claims=claims,
        followed_elements=elements,
        ignored_codes=ignored_codes,
        baseline=os.fspath(baseline) if baseline else None,
        strict=strict,
        kernel=kernel,
        tune=tune,
        quiet=quiet,
        report_progress=lambda event: [listener(event) for listener in listeners],
        instance=instance,
        overrides={name: str(value) for name, value in (set or {}).items()},
        prewarmed_process=_prewarmed_process,
    )
    try:
        return run_audit(options)
    finally:
        listeners.clear()  # a later query reruns the kernel, and must not call `progress`
