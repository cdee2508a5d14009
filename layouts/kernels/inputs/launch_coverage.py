"""Selects the launches of a CUDA file to audit, and reports a gap for each one omitted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError, UnknownValueError
from layouts.core.findings import Span
from layouts.core.grouping import group_by
from layouts.frontend.interpreter.statements import CallSite, UnevaluatedLaunch
from layouts.frontend.launch_inventory import LaunchPath
from layouts.frontend.program_scan import ProgramScan
from layouts.frontend.scan_result import ScanOptions
from layouts.frontend.source_launches import SourceLaunch
from layouts.kernels.analysis.coverage import CHECK_NAMES, CoverageGap
from layouts.kernels.inputs.cuda_launches import (
    build_launch,
    find_kernel_instance,
    parse_tensor_parameters,
)
from layouts.kernels.inputs.omitted_kernels import report_omitted_kernels
from layouts.kernels.options import AuditOptions
from layouts.kernels.ptx.parser import PtxFunction, PtxModule
from layouts.kernels.simulator.launch import Launch
from layouts.kernels.toolchain.demangle import get_unqualified_name
from layouts.kernels.toolchain.nvcc import BuildPlan
from layouts.syntax.file_types import read_source_file

MAX_LAUNCHES_PER_LINE = 32  # distinct launches
MAX_ASSUMPTION_SETS = 8  # each costs one more evaluation of the file
_FLAGS_SUGGESTION = "audit it with --kernel, --block, --grid and --param"


@dataclass
class DistinctLaunch:
    """A `launch` of `function`, with the `sources` that all evaluate to it."""

    function: PtxFunction
    launch: Launch
    sources: list[SourceLaunch] = field(default_factory=list)

    @property
    def notes(self) -> tuple[str, ...]:
        lines = dict.fromkeys(source.span.line for source in self.sources)
        notes = dict.fromkeys(note for source in self.sources for note in source.notes)
        return (*(f"the launch configuration comes from line {line}" for line in lines), *notes)


def _find_missing_values(launch: SourceLaunch, options: AuditOptions) -> LayoutError | None:
    """Return an error that asks for the values that `launch` needs and `options` lacks, if any."""
    missing, line = [*launch.unknowns], launch.span.line
    for key, value in launch.configuration.items():
        if isinstance(value, UnknownValueError) and getattr(options, key) is None:
            missing += value.unknowns
        elif isinstance(value, LayoutError) and getattr(options, key) is None:
            return value.replace_message(
                f"pass --{key} for the launch on line {line}: {value.message}"
            )
    if not missing:
        return None
    names = ", ".join(dict.fromkeys(unknown.name for unknown in missing))
    return UnknownValueError(tuple(missing)).replace_message(
        f"the launch on line {line} needs {names}"
    )


def _get_assumptions(path: LaunchPath) -> tuple[tuple[str, str], ...]:
    """Return the values that the undecided branches on `path` test for."""
    launch = path.launch.launch if isinstance(path.launch, CallSite) else None
    return tuple(sorted(launch.path_constraints.items())) if launch else ()


class LaunchCoverage:
    """The launches in `text`, the source of `options.file`.

    Those that the frontend evaluates are in `launches`. If missing values prevent it from
    evaluating any, the constructor raises an error that asks for them, before anything is compiled.
    """

    def __init__(
        self, options: AuditOptions, text: str, architecture: str, plan: BuildPlan
    ) -> None:
        self.options, self._text = options, text
        self._scan_options = ScanOptions(
            options.instance,
            {**plan.macros, **options.overrides},
            architecture,
            plan.include_directories,
            assumes_thread_zero=True,
            records_launches=True,
        )
        self.launches: list[SourceLaunch] = []
        self._unevaluated_launches: list[UnevaluatedLaunch] = []
        self._failures: list[tuple[str, Span, LayoutError]] = []  # with the kernel's name
        scan = self._scan_instance()
        paths, self._skipped_names = scan.list_launches()
        groups = group_by(filter(self._is_selected, paths), _get_assumptions)
        for index, (assumptions, group) in enumerate(groups.items()):
            if assumptions and index < MAX_ASSUMPTION_SETS:
                self._add_paths_with_assumptions(dict(assumptions), scan, group)
            else:
                self._add_paths(scan, group)
        self.launches.sort(key=lambda launch: launch.span.line)
        if self._failures and not self.launches:
            raise self._merge_failures()

    def _scan_source(self, scan_options: ScanOptions) -> ProgramScan:
        return ProgramScan(
            self._text, self.options.file, scan_options, read_source_file, BLOCKING_CONTEXT
        )

    def _scan_instance(self) -> ProgramScan:
        """Return the scan of `options.instance`. Raise `LayoutError` if that selects no launch."""
        if not self.options.instance:
            return self._scan_source(self._scan_options)
        try:
            if (scan := self._scan_source(self._scan_options)).list_launches().paths:
                return scan
            cause = f"--instance {self.options.instance} matches no launch"
        except LayoutError as error:
            cause = error.message
        paths = self._scan_source(replace(self._scan_options, instance=None)).list_launches().paths
        selectors = dict.fromkeys(selector for path in paths for selector in path.selectors)
        choices = ", ".join(
            sorted(selectors, key=lambda selector: int(selector) if selector.isdigit() else 0)
        )
        raise LayoutError(f"{cause}; the functions and lines to choose from: {choices or 'none'}")

    def _is_selected(self, path: LaunchPath) -> bool:
        """Return whether `--kernel` may select `path`. A mangled name is resolved in the PTX."""
        if not isinstance(path.launch, CallSite) or not (kernel := self.options.kernel):
            return True
        name = path.launch.function.name
        return self.options.is_kernel_selected(name) or get_unqualified_name(kernel) == name

    def _add_paths_with_assumptions(
        self, assumptions: Mapping[str, str], scan: ProgramScan, paths: Sequence[LaunchPath]
    ) -> None:
        """Add `paths` of `scan`, evaluated again with the values in `assumptions`."""
        rescan = self._scan_source(
            replace(self._scan_options, overrides={**assumptions, **self._scan_options.overrides})
        )
        spans = {path.spans for path in paths}
        refined = [path for path in rescan.list_launches().paths if path.spans in spans]
        values = ", ".join(f"{name}={value}" for name, value in assumptions.items())
        note = f"the launch is reached with {values}"
        self._add_paths(rescan, [*filter(self._is_selected, refined)], note)
        spans -= {path.spans for path in refined}
        self._add_paths(scan, [path for path in paths if path.spans in spans])

    def _add_paths(self, scan: ProgramScan, paths: Sequence[LaunchPath], *notes: str) -> None:
        """Evaluate each of `paths`, and record its launch with `notes`, or else its failure."""
        for path in paths:
            if isinstance(site := path.launch, UnevaluatedLaunch):
                self._unevaluated_launches.append(site)
                continue
            try:
                launch = scan.evaluate_launch(path)
                if missing_values := _find_missing_values(launch, self.options):
                    raise missing_values
            except LayoutError as error:
                self._failures.append((site.function.name, site.span, error))
            else:
                self.launches.append(replace(launch, notes=(*launch.notes, *notes)))

    def _merge_failures(self) -> LayoutError:
        """Return one error that asks for every missing value, or else the first failure."""
        errors = [error for _, _, error in self._failures]
        if other_errors := [error for error in errors if not isinstance(error, UnknownValueError)]:
            return other_errors[0]
        unknowns = [
            unknown
            for error in errors
            if isinstance(error, UnknownValueError)
            for unknown in error.unknowns
        ]
        names = ", ".join(dict.fromkeys(unknown.name for unknown in unknowns))
        lines = ", ".join(dict.fromkeys(str(span.line) for _, span, _ in self._failures))
        return UnknownValueError(tuple(unknowns)).replace_message(
            f"{self.options.file}: the launch on line {lines} needs {names}"
        )

    def resolve_launches(
        self, module: PtxModule
    ) -> tuple[list[DistinctLaunch], tuple[CoverageGap, ...]]:
        """Return the distinct launches of the kernels in `module`, and a gap for each omission."""
        tensors = parse_tensor_parameters(self.options)
        distinct: list[DistinctLaunch] = []
        for source in self.launches:
            try:
                if not (function := find_kernel_instance(source, module, self.options)):
                    continue
                launch = build_launch(source, function, self.options, tensors)
            except LayoutError as error:
                self._failures.append((source.kernel, source.span, error))
                continue
            duplicates = (
                candidate
                for candidate in distinct
                if candidate.function is function and candidate.launch == launch
            )
            if not (entry := next(duplicates, None)):
                distinct.append(entry := DistinctLaunch(function, launch))
            entry.sources.append(source)
        if not distinct and self._failures:
            raise self._merge_failures()
        if not distinct:
            raise LayoutError(f"no launch of {self.options.kernel} was found; {_FLAGS_SUGGESTION}")
        names = dict.fromkeys(tensor.name for entry in distinct for tensor in entry.launch.tensors)
        if unused := [name for name in tensors if name not in names]:
            raise LayoutError(
                f"--param names the unknown tensor {', '.join(unused)}; "
                f"the tensors are {', '.join(names)}"
            )
        selected, counts = [], Counter[Span]()
        for entry in distinct:
            counts[entry.sources[0].span] += 1
            if counts[entry.sources[0].span] <= MAX_LAUNCHES_PER_LINE:
                selected.append(entry)
        gaps = self._report_gaps(module, {entry.function.name for entry in distinct}, counts)
        return selected, tuple(dict.fromkeys(gaps))

    def _report_gaps(
        self, module: PtxModule, audited_symbols: Set[str], counts: Mapping[Span, int]
    ) -> Iterator[CoverageGap]:
        """Yield a gap for each omission. `counts` has the distinct launches of each line."""
        make_gap = partial(CoverageGap.from_span, CHECK_NAMES)
        kernels = [
            kernel
            for kernel in module.kernels
            if self.options.is_kernel_selected(kernel.name, get_unqualified_name(kernel.name))
        ]
        selected_names = {get_unqualified_name(kernel.name) for kernel in kernels}
        excluded_names = {
            get_unqualified_name(kernel.name) for kernel in module.kernels
        } - selected_names
        reported_names = {name for name, _, _ in self._failures}
        for span, reason, names in self._unevaluated_launches:
            if names & selected_names or not names & excluded_names:
                reported_names |= names
                description = " or ".join(sorted(names & selected_names)) or "a kernel"
                yield make_gap(
                    span, f"a launch of {description} is not audited: {reason}", _FLAGS_SUGGESTION
                )
        for name, span, error in self._failures:
            suggestion = (
                "pass the values with --set" if isinstance(error, UnknownValueError) else None
            )
            yield make_gap(span, f"a launch of {name} is not audited: {error.message}", suggestion)
        for span, count in counts.items():
            if count > MAX_LAUNCHES_PER_LINE:
                message = (
                    f"{count - MAX_LAUNCHES_PER_LINE:,} of the {count:,} distinct launches on "
                    f"this line are not audited: the limit is {MAX_LAUNCHES_PER_LINE}"
                )
                yield make_gap(span, message, "select one with --set, or audit a smaller problem")
        if not self.options.instance:
            exempt_names = reported_names | (
                set() if self._unevaluated_launches else self._skipped_names
            )
            omitted = [
                kernel
                for kernel in kernels
                if kernel.name not in audited_symbols
                and get_unqualified_name(kernel.name) not in exempt_names
            ]
            yield from report_omitted_kernels(
                omitted, self.options.file, "no launch of it was found"
            )
