"""Entry point of an audit: audits a script, PTX file or CUDA file, or loads a saved audit."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from pathlib import Path

from layouts.core import limits
from layouts.core.architectures import (
    find_nearest_architecture,
    parse_compute_capability,
    resolve_target,
)
from layouts.core.errors import LayoutError
from layouts.hardware.devices import detect_gpu_architecture
from layouts.kernels.analysis.claims.claim import parse_claim
from layouts.kernels.analysis.costs.resources import PtxasUsage
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.inputs.omitted_kernels import report_omitted_kernels
from layouts.kernels.inputs.ptx_arguments import parse_arguments
from layouts.kernels.inputs.scripts import audit_script
from layouts.kernels.kernel_audit import add_cost_findings, add_tile_fixes, audit_kernel
from layouts.kernels.options import AuditOptions, ProgressEvent
from layouts.kernels.ptx.instructions import get_register_names
from layouts.kernels.ptx.parser import PtxFunction, PtxModule, parse_ptx
from layouts.kernels.query_dispatch import answer_queries, infer_output_formulas
from layouts.kernels.results import Audit, AuditedKernel
from layouts.kernels.serialization import deserialize_audit
from layouts.kernels.simulator.launch import Launch, pad_to_3d
from layouts.kernels.suppressions import apply_suppressions, validate_codes
from layouts.kernels.toolchain.demangle import get_unqualified_name
from layouts.kernels.toolchain.nvcc import compile_to_ptx, plan_build
from layouts.kernels.toolchain.nvcc_errors import NvccError
from layouts.kernels.toolchain.ptxas import start_ptxas
from layouts.syntax.file_types import read_source_file

_EXPECT_COMMENT = re.compile(r"(?:#|//) *cute-inspect: *expect +(.*\S)")


def _select_architecture(options: AuditOptions, source_text: str) -> str:
    """Return the target architecture, such as `sm_90a`.

    The precedence is `options.arch`, `CUTE_DSL_ARCH`, the local GPU, and then `sm_100` if
    `source_text` mentions tcgen05, else `sm_90`. From `sm_90` on, a name with no suffix gets the
    suffix `a`.
    """
    architecture = options.arch or os.environ.get("CUTE_DSL_ARCH") or detect_gpu_architecture()
    architecture = architecture or ("sm_100" if "tcgen05" in source_text else "sm_90")
    capability = parse_compute_capability(architecture)
    if architecture[-1].isalpha():
        return f"sm_{capability}{architecture[-1]}"
    return f"sm_{capability}a" if capability >= 90 else f"sm_{capability}"


def _resolve_dimensions(
    option: str, requested: tuple[int, ...] | None, required: tuple[int, ...]
) -> tuple[int, ...]:
    """Return `requested`, or `required` from the PTX directive if it is None.

    Raise `LayoutError`, naming `option`, if both are set and they differ.
    """
    if requested and required and pad_to_3d(requested) != pad_to_3d(required):
        raise LayoutError(
            f"--{option} is {','.join(map(str, requested))}, "
            f"but the kernel's PTX requires {','.join(map(str, required))}"
        )
    return requested or required


def _audit_launch(
    options: AuditOptions,
    module: PtxModule,
    function: PtxFunction,
    launch: Launch,
    get_usage: Callable[[str], PtxasUsage | None],
) -> AuditedKernel:
    """Audit `launch` of the kernel `function`, which is from the PTX or CUDA file of `options`."""
    return audit_kernel(
        module,
        function,
        launch,
        SourceMap(options.file),
        options.start_kernel_progress(get_unqualified_name(function.name)),
        blocks=options.blocks,
        get_usage=get_usage,
    )


def _audit_ptx_kernel(
    options: AuditOptions,
    module: PtxModule,
    function: PtxFunction,
    get_usage: Callable[[str], PtxasUsage | None],
) -> AuditedKernel:
    """Audit the kernel `function` with the launch that `options` specifies.

    Without `options.grid` the grid is one cluster. A note says so if `module` reads the grid's
    size.
    """
    name = get_unqualified_name(function.name)
    if not (block := _resolve_dimensions("block", options.block, function.required_block)):
        raise LayoutError(f"the block size of {name} is unknown; pass --block X[,Y[,Z]]")
    cluster = _resolve_dimensions("cluster", options.cluster, function.required_cluster) or (1,)
    parameters, tensors = parse_arguments(function.parameters, options.parameters)
    launch = Launch(block, options.grid or cluster, parameters, cluster, options.shared, tensors)
    kernel = _audit_launch(options, module, function, launch, get_usage)
    operand_names = (
        operand_name
        for module_function in module.functions.values()
        for instruction in module_function.body
        for operand_name in get_register_names(instruction.sources)
    )
    if options.grid or not any(
        operand_name.startswith(("%nctaid", "%nclusterid")) for operand_name in operand_names
    ):
        return kernel
    unit = "block" if max(cluster) == 1 else "cluster"
    note = f"without --grid, the grid is assumed to be one {unit}"
    return replace(kernel, notes=(note, *kernel.notes))


def _report_unknown_limits(file: str, target: str) -> tuple[CoverageGap, ...]:
    """Return a gap if the resource limits of `target` are not in the table."""
    if not find_nearest_architecture(parse_compute_capability(target)).is_estimate:
        return ()
    message = f"the resource limits of {target} are unknown, so they are not checked"
    return (CoverageGap(("over-limit",), file, 1, message, "pass --arch with another target"),)


def _audit_cuda_file(options: AuditOptions, source_text: str) -> Audit:
    """Return the audit of the CUDA file `options.file`, or raise `NvccError` if nvcc rejects it.

    For the TUI, which shows the line of nvcc's first error, return a failed audit instead.
    """
    try:
        return _audit_cuda_launches(options, source_text)
    except NvccError as error:
        if not options.prewarmed_process:
            raise
        failure = f"line {error.details.span.line}: {error.details.message}"
        architecture = _select_architecture(options, source_text)
        return Audit(options.file, architecture, (), failure, failure_details=error.details)


def _audit_cuda_launches(options: AuditOptions, source_text: str) -> Audit:
    """Compile the CUDA file `options.file`, and audit each distinct launch in it.

    With `options.block`, or if the file has no launch, `options` specifies the launch as it does
    for PTX.
    """
    # Imported lazily: it loads the whole frontend, which an audit of PTX does not need.
    from layouts.kernels.inputs.launch_coverage import LaunchCoverage

    if options.block and options.instance:
        raise LayoutError("--instance and --block cannot be combined: each specifies the launch")
    architecture = _select_architecture(options, source_text)
    plan = plan_build(options, architecture)
    try:
        coverage = (
            None if options.block else LaunchCoverage(options, source_text, architecture, plan)
        )
        if not (
            (coverage and coverage.launches) or options.block or "__block_size__" in source_text
        ):
            raise LayoutError(
                f"no launch was found in {options.file}; pass --block X[,Y[,Z]], "
                "and --param for each argument"
            )
    except LayoutError:
        if options.prewarmed_process:  # a compile error may be the cause, and takes precedence
            compile_to_ptx(options, plan)
        raise
    ptx = compile_to_ptx(options, plan)
    if not (coverage and coverage.launches):
        return _audit_ptx(options, ptx, {*re.findall(r"\w+", source_text)}, plan.ptxas_options)
    module, kernels = parse_ptx(ptx, options.file), []
    launches, gaps = coverage.resolve_launches(module)
    with start_ptxas(ptx, module.target, plan.ptxas_options) as get_usage:
        for distinct_launch in launches:
            function, launch = distinct_launch.function, distinct_launch.launch
            kernel = _audit_launch(options, module, function, launch, get_usage)
            notes = (*distinct_launch.notes, *kernel.notes)
            kernels.append(replace(kernel, notes=notes, launch_count=len(distinct_launch.sources)))
    gaps += _report_unknown_limits(options.file, module.target)
    return Audit(options.file, module.target, tuple(kernels), gaps=gaps)


def _make_no_kernel_error(options: AuditOptions, names: str) -> LayoutError:
    """Return the error for a file in which `options.kernel` matches none of `names`."""
    suffix = f" named {options.kernel}; its kernels are {names}" if names else ""
    return LayoutError(f"{options.file} has no kernel{suffix}")


def _audit_ptx(
    options: AuditOptions,
    ptx: str,
    source_identifiers: Set[str] = frozenset(),
    ptxas_options: Sequence[str] = (),
) -> Audit:
    """Audit the kernels in `ptx` with the launch that `options` specifies.

    `source_identifiers` are those of the CUDA file that `ptx` was compiled from, if any. A kernel
    that is not among them belongs to a library, unless no kernel is among them. The launch in
    `options` does not apply to such a kernel, so it is reported as a gap.
    """
    module = parse_ptx(ptx, options.file)
    if options.arch and not source_identifiers:  # nvcc has already applied --arch to a CUDA file
        module = replace(module, target=resolve_target(module.target, options.arch))
    matching = [
        function
        for function in module.kernels
        if options.is_kernel_selected(function.name, get_unqualified_name(function.name))
    ]
    targets = [
        function
        for function in matching
        if get_unqualified_name(function.name) in source_identifiers
    ] or matching
    names = ", ".join(function.name for function in targets or module.kernels)
    if not targets:
        raise _make_no_kernel_error(options, names)
    if len(targets) > 1 and options.parameters:
        raise LayoutError(f"--param applies to one kernel; pass --kernel with one of {names}")
    omitted = (function for function in matching if function not in targets)
    gaps = (
        *report_omitted_kernels(omitted, options.file, "an included file defines it"),
        *_report_unknown_limits(options.file, module.target),
    )
    with start_ptxas(ptx, module.target, ptxas_options) as get_usage:
        kernels = tuple(
            _audit_ptx_kernel(options, module, function, get_usage) for function in targets
        )
    return Audit(options.file, module.target, kernels, gaps=gaps)


def _load_saved_audit(options: AuditOptions, json_text: str) -> Audit:
    """Return the saved audit in `json_text`, with only the kernels that `options` selects."""
    audit = deserialize_audit(json_text, options.file, tune_all=options.tune)
    kernels = tuple(
        kernel for kernel in audit.kernels if options.is_kernel_selected(kernel.name, kernel.symbol)
    )
    if audit.kernels and not kernels:
        raise _make_no_kernel_error(options, ", ".join(kernel.name for kernel in audit.kernels))
    return replace(audit, kernels=kernels)


def run_audit(options: AuditOptions) -> Audit:
    """Audit `options.file`, and apply suppressions, the baseline and `options.strict`."""
    validate_codes(options.ignored_codes)
    baseline = None
    if options.baseline:
        baseline = deserialize_audit(
            read_source_file(options.baseline, limits.MAX_PTX_BYTES),
            options.baseline,
            tune_all=False,
        )
    return replace(
        apply_suppressions(_audit_file(options), options.ignored_codes, baseline),
        strict=options.strict,
    )


def _audit_file(options: AuditOptions) -> Audit:
    """Validate `options` for the type of `options.file`, and return the file's audit.

    Unless the file is a saved audit, this also tunes the shared tensors, adds cost findings and
    answers the queries. Without `options.claims`, the claims are the file's `cute-inspect: expect`
    comments. With no claim at all, output formulas are inferred.
    """
    suffix = Path(options.file).suffix.lower()
    if suffix not in (".py", ".ptx", ".cu", ".json"):
        raise LayoutError(f"cannot audit {options.file}: expected a .py, .ptx, .cu or .json file")
    if options.args and suffix in (".ptx", ".json"):
        raise LayoutError(
            f"unrecognized argument {options.args[0]}: only a .py or .cu file takes extra arguments"
        )
    if suffix != ".cu" and (options.instance or options.overrides):
        raise LayoutError("--instance and --set apply only to a .cu file")
    text = read_source_file(options.file, limits.MAX_PTX_BYTES)
    if suffix == ".json" and (options.claims or options.followed_elements):
        raise LayoutError(
            "--expect and --follow need the kernel's source, which a saved audit does not contain"
        )
    if suffix == ".json":
        return _load_saved_audit(options, text)
    if suffix != ".py":
        options.report_progress(ProgressEvent("reading", options.file))
        audit = (_audit_cuda_file if suffix == ".cu" else _audit_ptx)(options, text)
    elif (
        options.block
        or options.grid
        or options.parameters
        or options.cluster
        or options.shared is not None
    ):
        raise LayoutError(
            "--block, --grid, --cluster, --shared and --param apply only to a .ptx or .cu file: "
            "a script specifies its own launches"
        )
    elif "@triton.jit" in text and "cutlass" not in text:
        raise LayoutError(
            f"{options.file} is a Triton script, which is not traced: audit its PTX, "
            "from Triton's cache or kernel.asm['ptx'], with --param for its arguments"
        )
    else:
        audit = audit_script(options, _select_architecture(options, text))
    kernels = tuple(
        add_cost_findings(add_tile_fixes(kernel, tune_all=options.tune)) for kernel in audit.kernels
    )
    claims = options.claims or [*map(parse_claim, _EXPECT_COMMENT.findall(text))]
    audit = answer_queries(replace(audit, kernels=kernels), claims, options.followed_elements)
    # The TUI shows the findings first, and infers the formulas afterwards.
    if claims or options.prewarmed_process:
        return audit
    kernels = tuple(
        replace(kernel, outputs=infer_output_formulas(kernel)) for kernel in audit.kernels
    )
    return replace(audit, kernels=kernels)
