"""MMA and copy atoms as sheet values: untiled, tiled, or sliced for one thread."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.notebook_repr import NotebookRepr
from layouts.core.result import Result
from layouts.core.tensor import ThreadValueLayout
from layouts.core.tiler import get_scatter_layouts

if TYPE_CHECKING:
    from layouts.atoms.traits import AtomEntry, CopyTraits, MmaOperand, MmaTraits

EXTENDED_SHAPES_MACRO = "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"
# The indices in (M, N, K) of each operand's modes. B is NxK.
OPERAND_MODES = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}


@dataclass(frozen=True, kw_only=True)
class Atom(NotebookRepr):
    """An MMA or copy atom, possibly tiled, with a thread-value layout for each operand."""

    entry: AtomEntry = field(compare=False)
    operands: dict[str, Result[ThreadValueLayout]] = field(compare=False)
    thread_layout: Layout  # coordinate in the thread tiling -> thread index
    tiler: tuple[Layout, ...]  # for each mode, the elements that one tile selects
    base_atom: Atom | None = field(default=None, compare=False)  # the untiled atom
    thread_index: int | None = field(default=None, compare=False)  # set by get_slice
    # displayed instead of the atom
    legality_result: Result[object] | None = field(default=None, compare=False)

    noun = "an atom"

    def __str__(self) -> str:
        thread_prefix = "" if self.thread_index is None else f"thread {self.thread_index} of "
        return f"{thread_prefix}{'tiled ' if self.is_tiled else ''}{self.entry.name}"

    @property
    def is_tiled(self) -> bool:
        return self.base_atom is not None

    @property
    def untiled_atom(self) -> Atom:
        return self.base_atom or self

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return tuple(mode.size for mode in self.tiler)

    def get_cute_operand(self, operand_name: str) -> Result[ThreadValueLayout] | None:
        """Return the layout of `operand_name` as CuTe's accessors report it, or None."""
        return self.operands.get(operand_name)

    @property
    def primary_operand(self) -> str:
        """The name of the operand that represents the atom when only one is used."""
        raise NotImplementedError

    @property
    def attributes(self) -> dict[tuple[str, ...], object]:
        """The attributes other than operands, each keyed by its DSL and C++ names."""
        return {("size",): self.thread_layout.size, ("thr_idx",): self.thread_index}


@dataclass(frozen=True, kw_only=True)
class MmaAtom(Atom):
    """An MMA atom or a tiled MMA.

    `thread_layout` has the modes (V, M, N, K), where V is the thread within an atom, and `tiler` is
    the permutation. `cute_operand_c` is the layout that CuTe's accessors report for C. It differs
    from `operands["C"]` when there are several atoms along K.
    """

    traits: MmaTraits
    cute_operand_c: Result[ThreadValueLayout] | None = field(default=None, compare=False)

    noun = "an MMA"

    def get_cute_operand(self, operand_name: str) -> Result[ThreadValueLayout] | None:
        return (
            self.cute_operand_c
            if operand_name == "C" and self.cute_operand_c
            else super().get_cute_operand(operand_name)
        )

    def get_operand_traits(self, operand_name: str) -> MmaOperand:
        """Return the untiled atom's traits for `operand_name`: "A", "B" or "C"."""
        return self.traits.operands["ABC".index(operand_name)]

    @property
    def primary_operand(self) -> str:
        return "C"

    @property
    def attributes(self) -> dict[tuple[str, ...], object]:
        dtypes = zip(OPERAND_MODES, self.traits.operands, strict=True)
        value_types: dict[tuple[str, ...], object] = {
            (f"ValType{operand_name}",): operand.dtype for operand_name, operand in dtypes
        }
        return (
            super().attributes
            | value_types
            | {
                ("ValTypeD",): self.traits.d_dtype or self.traits.operands[2].dtype,
                ("thr_id", "ThrID", "AtomThrID"): self.traits.thr_id,
                ("shape_mnk", "Shape_MNK", "AtomShape_MNK"): self.traits.shape,
                ("thr_layout_vmnk", "get_thr_layout_vmnk", "ThrLayoutVMNK"): self.thread_layout,
                ("permutation_mnk",): self.tiler,
            }
        )


@dataclass(frozen=True, kw_only=True)
class CopyAtom(Atom):
    """A copy atom for one element type, or a tiled copy."""

    traits: CopyTraits
    dtype: DType
    # the untiled atom's source, destination and, if distinct, reference layouts, in elements
    atom_layouts: tuple[Layout, ...]
    layout_tv: Layout  # indexes the tile; describes the atom's reference operand

    noun = "a copy"

    @property
    def primary_operand(self) -> str:
        """The shared-memory operand, or the register operand of a tensor-memory copy."""
        if self.traits.tmem_layout:
            return "dst" if self.traits.reference == "src" else "src"
        return "dst" if self.traits.instruction.startswith(("st", "cp")) else "src"

    def get_atom_layout(self, operand_name: str) -> Layout:
        """Return the untiled atom's layout for `operand_name`: "src", "dst" or "ref"."""
        return self.atom_layouts[("src", "dst", "ref").index(operand_name)]

    @property
    def attributes(self) -> dict[tuple[str, ...], object]:
        reference_layout = self.get_atom_layout(self.traits.reference)
        thread_count = reference_layout.extents[0]
        tv = ThreadValueLayout(
            self.layout_tv,
            self.tile_shape,
            self.dtype,
            scatter_layouts=get_scatter_layouts(self.tiler),
        )
        return super().attributes | {
            ("thr_id", "ThrID", "AtomThrID"): self.traits.thr_id
            or Layout(thread_count, int(thread_count > 1)),
            ("ref", "ValLayoutRef", "AtomLayoutRef"): reference_layout,
            ("layout_tv_tiled", "TiledLayout_TV"): tv,
            ("tiler_mn", "Tiler_MN"): self.tiler,
            ("value_type", "ValType"): self.dtype,
            ("TiledNumThr",): self.thread_layout.size,
            ("TiledNumVal",): self.layout_tv.extents[1],
            ("NumValSrc",): self.atom_layouts[0].extents[1],
            ("NumValDst",): self.atom_layouts[1].extents[1],
            ("SrcLayout", "BitLayoutSrc"): self.traits.src,
            ("DstLayout", "BitLayoutDst"): self.traits.dst,
            ("RefLayout", "BitLayoutRef"): getattr(self.traits, self.traits.reference),
            ("ValID",): self.traits.tmem_layout,
        }


@dataclass(frozen=True)
class AtomOption:
    """A member of an enum that configures an atom, such as `OperandMajorMode.K`."""

    enum: str
    member: str

    noun = "an option such as LayoutEnum.ROW_MAJOR or SM90_TMA_LOAD"

    def __str__(self) -> str:
        return f"{self.enum}.{self.member}"

    @property
    def major(self) -> Literal["K", "MN"]:
        """The major mode that this option selects for an operand with modes (M or N, K)."""
        # an enum value that a compiler printed as a cast integer
        if self.enum == "Major" and self.member in ("member0", "member1"):
            return "K" if self.member == "member0" else "MN"
        if self.member not in ("K", "MN", "ROW_MAJOR", "COL_MAJOR"):
            raise LayoutError(f"expected a major mode or a LayoutEnum, not {self}")
        return "K" if self.member in ("K", "ROW_MAJOR") else "MN"


OPTION_ENUMS = frozenset(
    [
        "Major",
        "ScaleIn",
        "ScaleOut",
        "Saturate",
        "SparseSel",
        "OperandMajorMode",
        "OperandSource",
        "CtaGroup",
        "LoadCacheMode",
        "Repetition",
        "Pack",
        "Unpack",
        "SparseMetadataFormat",
        "CollectorOp",
        "TmemLoadRedOp",
        "SmemLayoutAtomKind",
        "LayoutEnum",
        "Tma",  # TMA ops, which have no layouts until they are given a tile
    ]
)
