"""The writer of C++ CuTe code, which requires `using namespace cute`."""

from __future__ import annotations

from collections.abc import Sequence

from layouts.atoms.atom import EXTENDED_SHAPES_MACRO, Atom, CopyAtom, MmaAtom
from layouts.atoms.custom_traits import CUSTOM_FAMILY
from layouts.codegen.cpp_ops import (
    DEFAULT_WGMMA_N,
    format_cpp_copy_atom,
    format_cpp_dtype,
    format_cpp_mma_op,
)
from layouts.codegen.dsl_ops import OpArguments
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
from layouts.core.swizzle import Swizzle
from layouts.formulas.declarations import format_cpp_layout, format_cpp_swizzle, format_cpp_type
from layouts.sheets.value_types import to_layout

_KEYWORDS = """alignas alignof and asm auto bool break case catch char class compl concept const
constexpr continue decltype default delete do double else enum explicit export extern false float
for friend goto if inline int long mutable namespace new noexcept not nullptr operator or private
protected public register requires return short signed sizeof static struct switch template this
throw true try typedef typename union unsigned using virtual void volatile while xor"""
# The names of CuTe that the generated code uses, and that a variable would hide.
_LIBRARY_NAMES = """ArithmeticTuple ComposedLayout Copy_Atom GMMA Int Layout MMA_Atom ScaledBasis
Shape Stride Swizzle UMMA array complex composition cute gmem_tensor make_shape make_tensor
make_tile make_tiled_copy make_tiled_mma make_tma_atom make_tma_copy"""
_CONSTRUCTOR_NAMES = {
    "make_tiled_copy_tv": "make_tiled_copy",
    "make_tiled_copy": "make_tiled_copy_impl",
}


class CppWriter(CodeWriter):
    """Writes statements for the body of a function."""

    comment_prefix = "//"
    reserved_names = frozenset([*_KEYWORDS.split(), *_LIBRARY_NAMES.split()])

    def format_assignment(self, name: str, text: str, value: object) -> str:
        if isinstance(value, DType):
            return f"using {name} = {text};"
        return f"auto {name} = {text};"

    def format_layout(self, layout: SwizzledLayout) -> str:
        swizzle, dtype = layout.byte_swizzle, layout.byte_dtype
        if not dtype:
            return format_cpp_layout(layout.layout)
        strided_type = format_cpp_layout(layout.layout.strided_part).removesuffix("{}")
        flag = f"smem_ptr_flag_bits<{dtype.bits}>"
        return f"ComposedLayout<{format_cpp_swizzle(swizzle)}, {flag}, {strided_type}>{{}}"

    def format_layout_declaration(
        self, name: str, layout: SwizzledLayout, dtype: DType | None
    ) -> list[str]:
        return [f"auto {name} = {self.format_layout(layout)};"]

    def format_literal(self, value: object) -> str:
        if isinstance(value, DType):
            return format_cpp_dtype(value)
        if isinstance(value, Swizzle):
            return f"{format_cpp_swizzle(value)}{{}}"
        if value is None:
            return "_"
        if not isinstance(value, int | Basis):
            raise make_unsupported_error(value)
        is_64_bit = isinstance(value, int) and abs(value) >= 1 << 31
        return f"{format_cpp_type(value, '', is_64_bit)}{{}}"

    def format_tuple(self, items: Sequence[str], has_layouts: bool) -> str:
        return f"{'make_tile' if has_layouts else 'make_shape'}({', '.join(items)})"

    def get_declaration_notes(self, value: object) -> list[str]:
        if isinstance(value, Atom) and value.entry.family == CUSTOM_FAMILY:
            return [f"This requires the declaration of {value.entry.name} and of its traits"]
        if not isinstance(value, MmaAtom) or value.traits.mma_unit != "wgmma":
            return []
        if value.traits.shape[1] not in DEFAULT_WGMMA_N:
            return [f"This value of N requires -D{EXTENDED_SHAPES_MACRO}"]
        return []

    def format_mma(
        self, mma: MmaAtom, op_arguments: OpArguments | None, tiling: Sequence[object]
    ) -> str:
        op = format_cpp_mma_op(mma, op_arguments)
        if not tiling:
            return f"MMA_Atom<{op}>{{}}"
        return self.format_call("make_tiled_mma", f"{op}{{}}", *map(self.format_value, tiling))

    def format_copy_atom(
        self, copy: CopyAtom, dtype: DType, op_arguments: OpArguments | None
    ) -> str:
        return f"{format_cpp_copy_atom(copy, dtype)}{{}}"

    def format_call(self, function: str, *arguments: str) -> str:
        return f"{_CONSTRUCTOR_NAMES.get(function, function)}({', '.join(arguments)})"

    def format_tma_function(self, name: str, call: TmaCall) -> list[str]:
        if split_reason := call.report.box_tiling.split_reason:
            raise LayoutError(
                f"C++ CuTe does not split a mode into boxes: {split_reason}; pass --lang dsl"
            )
        smem = self.find_variable(call.smem, needs_bytes=True) or self.format_layout(
            convert_swizzle_units(call.smem.value, "bytes")
        )
        if stage_mode_count := to_layout(call.smem.value).rank - call.stage_rank:
            smem += f"({', '.join(['_'] * call.stage_rank + ['_0{}'] * stage_mode_count)})"
        arguments = [f"{call.op_name}{{}}", "gmem_tensor", smem, self.format_value(call.tiler)]
        if call.mma and isinstance(mma := call.mma.value, MmaAtom):
            function = f"make_tma_atom_{call.operand}_sm100"
            cluster_shape = call.cluster_shape or (mma.traits.thr_id.size, 1, 1, 1)
            arguments += [self.format_tiled_atom(call.mma), self.format_value(cluster_shape)]
        else:
            function = "make_tma_copy" if call.is_tiled else "make_tma_atom"
            arguments.append(self.format_value(call.report.multicast))
        if call.internal_dtype:
            function += f"<{format_cpp_dtype(call.internal_dtype)}>"
        return [
            f"auto {name} = [=](auto const& gmem_tensor) {{",
            f"  return {function}({', '.join(arguments)});",
            "};",
        ]
