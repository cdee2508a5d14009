"""Describes the kernels of a PTX module that an audit omits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from layouts.core.findings import Span
from layouts.core.grouping import group_by
from layouts.kernels.analysis.coverage import CHECK_NAMES, CoverageGap
from layouts.kernels.analysis.source_map import SourceMap
from layouts.kernels.ptx.parser import PtxFunction
from layouts.kernels.toolchain.demangle import get_unqualified_name


def report_omitted_kernels(
    kernels: Iterable[PtxFunction], file: str, cause: str
) -> Iterator[CoverageGap]:
    """Yield one gap for all the instances of each of `kernels`, which `file` compiles to.

    A kernel that only returns has nothing to check. Every program that includes CUB has one.
    """
    nonempty_kernels = (
        kernel
        for kernel in kernels
        if any(instruction.opcode not in ("ret", "label") for instruction in kernel.body)
    )
    instances = group_by(nonempty_kernels, lambda kernel: get_unqualified_name(kernel.name))
    for name, (kernel, *other_instances) in instances.items():
        spans = (
            SourceMap(file).get_user_span(instruction)
            for instruction in kernel.body
            if instruction.debug_location.frames
        )
        suffix = f" (in {len(other_instances) + 1:,} instances)" if other_instances else ""
        yield CoverageGap.from_span(
            CHECK_NAMES,
            next(spans, Span(file, 1)),
            f"the kernel {name}{suffix} is compiled but not audited: {cause}",
            f"audit it with --kernel {kernel.name}, --block, --grid and --param; "
            "or exclude it by selecting another kernel with --kernel",
        )
