"""The translation of expressions to declarations, as far as both languages share it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from layouts.atoms.atom import Atom, CopyAtom, MmaAtom
from layouts.atoms.operation_chain import make_1d_layout
from layouts.codegen.dsl_ops import OpArguments
from layouts.codegen.expressions import NO_USE, Expression, LayoutUse
from layouts.codegen.tma_calls import TmaCall, find_tma_call
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_leaves, unflatten
from layouts.core.layout import Layout, concatenate_layouts
from layouts.core.pointer import Pointer
from layouts.core.result import Result
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, get_dtype, get_layout
from layouts.sheets.value_types import to_layout

type SwizzleUnits = Literal["bytes", "elements"]

_COPY_ATOM_PARAMETERS = {"op", "dtype", "copy_internal_type", "num_bits_per_copy"}


class SwizzledLayout(NamedTuple):
    """A `layout` whose swizzle acts on bytes if `byte_dtype`, its element type, is set."""

    layout: Layout
    byte_dtype: DType | None

    @property
    def byte_swizzle(self) -> Swizzle:
        """The swizzle, or the identity in the form that CUTLASS's unswizzled atoms have."""
        return self.layout.swizzle or Swizzle(0, 4, 3)


class _Declaration(NamedTuple):
    """A variable of the generated code. `has_byte_swizzle` is for a layout only."""

    name: str
    has_byte_swizzle: bool


def convert_swizzle_units(
    value: object, units: SwizzleUnits | None, use: LayoutUse = NO_USE
) -> SwizzledLayout:
    """Return the layout of `value` with its swizzle in `units`.

    If `units` is None, they are bytes where `use` has a descriptor, or where the swizzle is on the
    pointer. Raise LayoutError if `units` is "bytes" and the swizzle has no such form.
    """
    layout, dtype = to_layout(value), get_dtype(value) or use.dtype
    pointer = value.pointer if isinstance(value, Tensor) else Pointer()
    if units == "elements":
        return SwizzledLayout(layout, None)
    if not layout.swizzle:
        # Kernels take the `.inner` of a descriptor's layout even if that is the identity.
        is_smem_atom = pointer.is_placeholder and pointer.space == "smem"
        has_identity_swizzle = (use.has_descriptor or is_smem_atom) and layout.offset == 0
        return SwizzledLayout(layout, dtype if has_identity_swizzle else None)
    if not (units or use.has_descriptor or pointer.swizzle):
        return SwizzledLayout(layout, None)
    try:
        if dtype is None:
            raise LayoutError(
                f"{layout.swizzle} cannot be converted to bytes without an element type; write "
                "smem_ptr[16b](0) o LAYOUT with the element width"
            )
        if layout.offset or layout.base:
            raise LayoutError(
                f"the offset of {layout.text} cannot precede a byte swizzle in a layout; export "
                "the layout before it is sliced"
            )
        byte_swizzle = layout.swizzle.recast_width(dtype.bits, 8)
    except LayoutError:
        if units:
            raise
        return SwizzledLayout(layout, None)
    return SwizzledLayout(replace(layout, swizzle=byte_swizzle), dtype)


def _compute_atom_layout(mma: MmaAtom) -> Layout:
    """Return the layout (M, N, K) of the atoms of `mma`, from that of its threads."""
    threads = concatenate_layouts(mma.thread_layout.modes[1:])
    strides = get_leaves(threads.stride)
    # Remove from each thread index the digits that select a thread within the atom.
    for extent, digit in sorted(mma.traits.thr_id.leaves, key=lambda leaf: -leaf[1]):
        if digit:
            strides = [stride % digit + stride // (digit * extent) * digit for stride in strides]
    return Layout(threads.shape, unflatten(strides, threads.shape))


def _simplify_tiler(tiler: Sequence[Layout]) -> tuple[int | Layout, ...]:
    """Return `tiler` with an integer for each mode that is `size:1`."""
    return tuple(mode.size if mode == make_1d_layout(mode.size) else mode for mode in tiler)


def _iter_atom_chain(expression: Expression) -> Iterator[Expression]:
    """Yield `expression`, then each atom from which the previous one is built."""
    current: Expression | None = expression
    while current:
        yield current
        current = current.get_argument("atom", "op", "op_or_atom", "tiled")


def find_op_arguments(expression: Expression) -> OpArguments | None:
    """Return the arguments with which the op of the atom `expression` is written, or None."""
    *_, op = _iter_atom_chain(expression)
    return op.op_arguments


class CodeWriter(ABC):
    """Writes declarations, each of which may refer to the earlier ones.

    `units` forces the units of every layout's swizzle.
    """

    comment_prefix: str
    reserved_names: frozenset[str]

    def __init__(self, units: SwizzleUnits | None = None) -> None:
        self.units = units
        self._declarations: dict[int, _Declaration] = {}
        self._used_names: set[str] = set()

    @abstractmethod
    def format_assignment(self, name: str, text: str, value: object) -> str:
        """Return the statement that declares `name` as `text`, the code for `value`."""

    @abstractmethod
    def format_layout(self, layout: SwizzledLayout) -> str: ...

    @abstractmethod
    def format_layout_declaration(
        self, name: str, layout: SwizzledLayout, dtype: DType | None
    ) -> list[str]:
        """Return the lines that declare `layout`, with the units of its swizzle in a comment."""

    @abstractmethod
    def format_literal(self, value: object) -> str:
        """Return the code for an integer, a basis element, a type, a swizzle or `_`."""

    @abstractmethod
    def format_tuple(self, items: Sequence[str], has_layouts: bool) -> str: ...

    @abstractmethod
    def format_mma(
        self, mma: MmaAtom, op_arguments: OpArguments | None, tiling: Sequence[object]
    ) -> str:
        """Return the code for `mma`. `tiling` is its atom layout and permutation, if any."""

    @abstractmethod
    def format_copy_atom(
        self, copy: CopyAtom, dtype: DType, op_arguments: OpArguments | None
    ) -> str: ...

    @abstractmethod
    def format_call(self, function: str, *arguments: str) -> str:
        """Return the call of the constructor that a sheet names `function`."""

    @abstractmethod
    def format_tma_function(self, name: str, call: TmaCall) -> list[str]:
        """Return the lines of the function `name`, which makes `call` with a global tensor."""

    def format_comment(self, text: str) -> str:
        return f"{self.comment_prefix} {' '.join(text.split())}".rstrip("\\")

    def get_declaration_notes(self, value: object) -> list[str]:
        """Return what the destination must provide for `value`, besides CuTe."""
        return []

    def write_declaration(
        self,
        name: str,
        expression: Expression,
        index: int | None = None,
        use: LayoutUse = NO_USE,
    ) -> list[str]:
        """Return the lines that declare `expression` as `name`, or raise LayoutError.

        Later declarations refer to it as the statement `index`. `use` is how the sheet accesses
        it, if it is a layout.
        """
        value, has_byte_swizzle = expression.value, False
        if law := expression.result.broken_law:
            raise LayoutError(law.text)
        if call := find_tma_call(expression):
            return self.format_tma_function(self._allocate_name(f"make_{name}"), call)
        name = self._allocate_name(name)
        if get_layout(value):
            layout = convert_swizzle_units(value, self.units, use)
            has_byte_swizzle = layout.byte_dtype is not None
            lines = self.format_layout_declaration(name, layout, get_dtype(value) or use.dtype)
        else:
            lines = [
                *map(self.format_comment, self.get_declaration_notes(value)),
                self.format_assignment(name, self.format_expression(expression), value),
            ]
        if index is not None:
            self._declarations[index] = _Declaration(name, has_byte_swizzle)
        return lines

    def _allocate_name(self, name: str) -> str:
        """Return an identifier like `name` that is neither reserved nor already declared."""
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII)
        if re.fullmatch(r"_m?\d*|\d.*", stem):
            stem = f"v{stem}"
        name, suffix = stem + "_" * (stem in self.reserved_names), 1
        while name in self._used_names:
            suffix += 1
            name = f"{stem}_{suffix}"
        self._used_names.add(name)
        return name

    def find_variable(self, expression: Expression, *, needs_bytes: bool = False) -> str | None:
        """Return the variable that holds `expression`, or None.

        A swizzled layout qualifies only if `needs_bytes` says the units of its swizzle.
        """
        if expression.definition not in self._declarations:
            return None
        declaration, layout = (
            self._declarations[expression.definition],
            get_layout(expression.value),
        )
        has_other_units = declaration.has_byte_swizzle != needs_bytes and (
            declaration.has_byte_swizzle or (layout and layout.swizzle)
        )
        return None if has_other_units else declaration.name

    def format_value(self, value: object) -> str:
        return self.format_expression(Expression(Result(value)))

    def format_expression(self, expression: Expression) -> str:
        """Return the code for `expression`, or raise LayoutError that names what has none."""
        value = expression.value
        if variable := self.find_variable(expression):
            return variable
        if isinstance(value, Atom):
            return self._format_atom(expression, value)
        if get_layout(value):
            return self.format_layout(convert_swizzle_units(value, self.units))
        if isinstance(value, tuple):
            has_layouts = any(not isinstance(leaf, int) for leaf in get_leaves(value))
            return self.format_tuple([*map(self.format_value, value)], has_layouts)
        return self.format_literal(value)

    def _format_atom(self, expression: Expression, atom: Atom) -> str:
        if atom.legality_result:
            raise LayoutError(f"{atom} requires a global tensor, so it must have its own statement")
        if atom.thread_index is not None:
            unsliced = expression.get_argument("tiled") or replace(
                expression, result=Result(replace(atom, thread_index=None)), definition=None
            )
            owner = self.format_tiled_atom(unsliced)
            return f"{owner}.get_slice({atom.thread_index})"
        if isinstance(atom, CopyAtom):
            if not atom.is_tiled:
                return self._format_untiled_copy(expression, atom, atom.dtype)
            return self._format_tiled_copy(expression, atom)
        assert isinstance(atom, MmaAtom)
        tiling: list[object] = []
        if atom.is_tiled:
            tiling.append(atom_layout := _compute_atom_layout(atom))
            permutation = _simplify_tiler(atom.tiler)
            extents = zip(atom.traits.shape, atom_layout.extents, strict=True)
            if permutation != tuple(extent * count for extent, count in extents):
                tiling.append(permutation)
        return self.format_mma(atom, find_op_arguments(expression), tiling)

    def format_tiled_atom(self, expression: Expression) -> str:
        """Return the code for the atom `expression`, tiled once if it is untiled."""
        atom, text = expression.value, self.format_expression(expression)
        if isinstance(atom, MmaAtom) and not atom.is_tiled:
            return self.format_call("make_tiled_mma", text)
        if isinstance(atom, CopyAtom) and not atom.is_tiled:
            return self._format_copy_from_tv(text, atom)
        return text

    def _format_untiled_copy(self, expression: Expression, copy: CopyAtom, dtype: DType) -> str:
        for atom in _iter_atom_chain(expression):
            hints = atom.arguments.keys() - _COPY_ATOM_PARAMETERS
            if atom.function == "make_copy_atom" and hints:
                raise LayoutError(
                    f"make_copy_atom's argument {min(hints)} is not evaluated; remove it, and add "
                    "it to the generated code"
                )
        return self.format_copy_atom(copy, dtype, find_op_arguments(expression))

    def _format_copy_from_tv(self, atom_text: str, copy: CopyAtom) -> str:
        arguments = map(self.format_value, (copy.layout_tv, _simplify_tiler(copy.tiler)))
        return self.format_call("make_tiled_copy", atom_text, *arguments)

    def _format_tiled_copy(self, expression: Expression, copy: CopyAtom) -> str:
        """Return the sheet's constructor of `copy`, or the one that takes its TV layout."""
        function, dtype = expression.function, copy.dtype
        source = expression.get_argument("tiled_mma", "mma", "tiled_copy")
        if source and isinstance(source.value, MmaAtom) and re.fullmatch(r"b\d+", dtype.name):
            operand_name = function.removeprefix("make_tiled_copy_")[0]
            operand_dtype = source.value.get_operand_traits(operand_name).dtype
            dtype = operand_dtype if operand_dtype and operand_dtype.bits == dtype.bits else dtype
        atom = expression.get_argument("atom")
        is_same_atom = atom and isinstance(atom.value, CopyAtom) and atom.value.dtype == dtype
        atom_text = (
            self.find_variable(atom) if atom and is_same_atom else None
        ) or self._format_untiled_copy(expression, copy, dtype)
        if source:
            return self.format_call(function, atom_text, self.format_tiled_atom(source))
        threads, values = map(expression.get_argument, ("thr_layout", "val_layout"))
        if threads and values:
            thread_text, value_text = (
                self.format_expression(argument)
                if isinstance(argument.value, Layout)
                else self.format_value(to_layout(argument.value))
                for argument in (threads, values)
            )
            return self.format_call("make_tiled_copy_tv", atom_text, thread_text, value_text)
        return self._format_copy_from_tv(atom_text, copy)


def make_unsupported_error(value: object) -> LayoutError:
    """Return the error for a `value` that CuTe cannot represent."""
    noun = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(value).__name__).lower()
    noun = {"term": "formula", "str": "string"}.get(noun, noun)
    hint = "; convert it with infer(...)" if noun in ("formula", "dense table") else ""
    return LayoutError(f"CuTe has no type for this {noun}{hint}")
