"""The writer of CuTe DSL code, which requires the names `cutlass` and `cute`."""

from __future__ import annotations

import contextlib
import keyword
from collections.abc import Sequence

from layouts.atoms.atom import CopyAtom, MmaAtom
from layouts.codegen.dsl_ops import (
    OpArguments,
    format_dsl_copy_atom,
    format_dsl_dtype,
    format_dsl_mma_op,
    format_dsl_tma_op,
)
from layouts.codegen.tma_calls import TmaCall
from layouts.codegen.writer import (
    CodeWriter,
    SwizzledLayout,
    convert_swizzle_units,
    make_unsupported_error,
)
from layouts.core.basis import Basis
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_modes
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import get_layout
from layouts.formulas.declarations import (
    format_dsl_byte_declaration,
    format_dsl_byte_layout,
    format_dsl_declaration,
    format_dsl_layout,
    format_dsl_swizzle,
    format_dsl_value,
)
from layouts.sheets.value_types import to_layout


class DslWriter(CodeWriter):
    """Writes statements for the body of a `@cute.jit` function."""

    comment_prefix = "#"
    reserved_names = frozenset([*keyword.kwlist, "cute", "cutlass", "gmem_tensor"])

    def format_assignment(self, name: str, text: str, value: object) -> str:
        return f"{name} = {text}"

    def format_layout(self, layout: SwizzledLayout) -> str:
        if not layout.byte_dtype:
            return format_dsl_layout(layout.layout)
        return format_dsl_byte_layout(layout.layout, layout.byte_swizzle)

    def format_layout_declaration(
        self, name: str, layout: SwizzledLayout, dtype: DType | None
    ) -> list[str]:
        comments, swizzle = [], layout.layout.swizzle
        if layout.byte_dtype:
            return format_dsl_byte_declaration(layout.layout, layout.byte_swizzle, name).split("\n")
        if swizzle and dtype:
            comments = [f"The swizzle is in {dtype.bits}-bit elements: make_tensor(ptr, {name})"]
            with contextlib.suppress(LayoutError):
                byte_swizzle = format_dsl_swizzle(swizzle.recast_width(dtype.bits, 8))
                comments.append(f"For a pointer, as in recast_ptr, it is {byte_swizzle}")
        return [*map(self.format_comment, comments), format_dsl_declaration(layout.layout, name)]

    def format_literal(self, value: object) -> str:
        if isinstance(value, DType):
            return format_dsl_dtype(value)
        if isinstance(value, Swizzle):
            return format_dsl_swizzle(value)
        if not isinstance(value, int | Basis | None):
            raise make_unsupported_error(value)
        return format_dsl_value(value)

    def format_tuple(self, items: Sequence[str], has_layouts: bool) -> str:
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"

    def format_mma(
        self, mma: MmaAtom, op_arguments: OpArguments | None, tiling: Sequence[object]
    ) -> str:
        op = format_dsl_mma_op(mma, op_arguments)
        if not tiling:
            return f"cute.make_mma_atom({op})"
        return self.format_call("make_tiled_mma", op, *map(self.format_value, tiling))

    def format_copy_atom(
        self, copy: CopyAtom, dtype: DType, op_arguments: OpArguments | None
    ) -> str:
        return format_dsl_copy_atom(copy, dtype, op_arguments)

    def format_call(self, function: str, *arguments: str) -> str:
        return f"cute.{function}({', '.join(arguments)})"

    def format_tma_function(self, name: str, call: TmaCall) -> list[str]:
        smem = self.find_variable(call.smem, needs_bytes=True) or self.format_layout(
            convert_swizzle_units(call.smem.value, "bytes")
        )
        if to_layout(call.smem.value).rank > call.stage_rank:
            smem = f"cute.select({smem}, mode={list(range(call.stage_rank))})"
        tiler_layout = get_layout(call.tiler)
        tile_rank = tiler_layout.rank if tiler_layout else len(get_modes(call.tiler))
        if not call.mma and tile_rank != call.stage_rank:
            # The DSL requires the ranks to be equal, whereas C++ matches the two by index.
            tile = to_layout(call.tiler).extents
            smem = f"cute.composition({smem}, cute.make_layout({self.format_value(tile)}))"
        arguments = [
            format_dsl_tma_op(call.op_name),
            "gmem_tensor",
            smem,
            self.format_value(call.tiler),
        ]
        if call.mma:
            function = f"cute.nvgpu.make_tiled_tma_atom_{call.operand}"
            arguments.append(self.format_tiled_atom(call.mma))
            arguments += [self.format_value(call.cluster_shape)] if call.cluster_shape else []
        else:
            function = "cute.nvgpu.cpasync.make_tiled_tma_atom"
            multicast_count = call.report.multicast
            arguments += [f"num_multicast={multicast_count}"] if multicast_count > 1 else []
        if call.internal_dtype:
            arguments.append(f"internal_type={format_dsl_dtype(call.internal_dtype)}")
        return [
            f"def {name}(gmem_tensor):  # returns the TMA atom and its coordinate tensor",
            f"    return {function}({', '.join(arguments)})",
        ]
