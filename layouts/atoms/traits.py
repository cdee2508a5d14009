"""Atom definitions: CuTe's MMA_Traits and Copy_Traits, and registry entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from layouts.core.dsl_requests import DslCall, DslSymbol, make_cute_call
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.tensor import TensorCoreRead
from layouts.descriptors.matrix_descriptor import MajorMode, MmaUnit

# How the instruction receives an operand. The last three are tensor-memory layouts.
OperandStorage = Literal[
    "registers", "descriptor", "sparse", "interleaved", "non-interleaved", "duplicated"
]


class MmaOperand(NamedTuple):
    """The layout, element type and storage of one operand of an MMA atom."""

    layout: Layout  # (thread, value) -> column-major index in the operand
    dtype: DType | None
    storage: OperandStorage = "registers"
    major: MajorMode | None = None  # set only if the atom's arguments specify it
    fragment_dtype: DType | None = None  # the type of its registers, if that is not `dtype`


@dataclass(frozen=True)
class MmaTraits:
    """The shape, thread layout and operands of an MMA atom, as in CuTe's MMA_Traits."""

    shape: tuple[int, ...]  # M, N, K
    thr_id: Layout  # atom thread index -> lane, or CTA of a pair
    operands: tuple[MmaOperand, ...]  # A, B, C
    dsl_op: DslCall | None = None  # None if the DSL has no equivalent op
    warning_text: str = ""
    d_dtype: DType | None = None  # ValTypeD, if it may differ from the type of C

    @property
    def mma_unit(self) -> MmaUnit | None:
        """The instruction family, "wgmma" or "tcgen05", or None if it takes no descriptors."""
        if self.operands[1].storage == "registers":
            return None
        return "wgmma" if self.operands[2].storage == "registers" else "tcgen05"

    def get_direct_read(self, operand: MmaOperand) -> TensorCoreRead | None:
        """Return how the tensor core reads `operand` from memory, or None if it is in registers."""
        if self.mma_unit is None or operand.storage == "registers":
            return None
        is_in_tmem = operand.storage not in ("descriptor", "sparse")
        return TensorCoreRead(
            self.mma_unit, operand.major, operand.layout.modes[1].extents[0], is_in_tmem
        )


@dataclass(frozen=True)
class CopyTraits:
    """The layouts and width of a copy atom, as in CuTe's Copy_Traits.

    `src` and `dst` map (thread, value) to a bit. They are None until a template argument or the DSL
    supplies them.
    """

    src: Layout | None
    dst: Layout | None
    bits: int  # the width of one contiguous row in memory
    # the layout that a tiled copy's TV layout describes
    reference: Literal["src", "dst", "ref"] = "dst"
    instruction: str = ""  # the `op` argument of `banks`; empty for an ordinary load or store
    dsl_op: DslCall | None = None
    tmem_layout: Layout | None = None  # copied bit -> its bit address in tensor memory
    allowed_widths: tuple[int, ...] = ()  # values of `bits`, if the op takes num_bits_per_copy
    has_cost_model: bool = True  # whether `banks` and `coalescing` support the atom
    ref: Layout | None = None  # RefLayout, if it is neither `src` nor `dst`
    thr_id: Layout | None = None  # ThrID of user-defined traits; by default threads are consecutive

    @property
    def required_bits(self) -> int:
        """The width that every access must have, or 0 if none, as in an auto-vectorizing copy."""
        is_fixed = self.src is None or self.src.size > 1
        return min(self.bits, 128) if is_fixed and self.bits.bit_count() == 1 else 0


class TemplateArguments(NamedTuple):
    """An atom's template arguments, grouped into integers, element types and major modes."""

    integers: Sequence[int] = ()
    dtypes: Sequence[DType] = ()
    majors: Sequence[MajorMode] = ()


@dataclass(frozen=True)
class AtomEntry:
    """The registry entry of one atom.

    `is_listed` is False for variants that completion omits, and that a search returns only if no
    listed entry matches.
    """

    name: str
    kind: Literal["mma", "copy", "smem"]
    family: str
    architecture: str  # sm_80 also runs on later GPUs; sm_90a only on that generation
    build_traits: Callable[[TemplateArguments], MmaTraits | CopyTraits | DslSymbol]
    example_arguments: str = ""  # template arguments, if the atom requires any
    is_listed: bool = True

    @property
    def sheet_text(self) -> str:
        """The name with example template arguments, as written in a sheet."""
        return self.name + self.example_arguments

    @property
    def dsl_architecture(self) -> str:
        """The target architecture with which the DSL builds this atom."""
        return self.architecture if self.architecture.endswith("a") else "sm_90a"

    def is_supported_on(self, capability: tuple[int, int]) -> bool:
        """Return whether a GPU of compute capability `capability` has this atom's instruction."""
        required_capability = divmod(int(self.architecture[3:].rstrip("a")), 10)
        if not self.architecture.endswith("a"):
            return capability >= required_capability
        if "_S8" in self.name and required_capability == (10, 0):
            return capability in ((10, 0), (11, 0))
        if required_capability == (10, 3):
            return capability == required_capability
        return capability[0] in (
            (10, 11) if required_capability[0] == 10 else required_capability[:1]
        )


def make_constant_builder(
    traits: MmaTraits | CopyTraits | DslSymbol,
) -> Callable[[TemplateArguments], MmaTraits | CopyTraits | DslSymbol]:
    """Return a builder that ignores its template arguments and returns `traits`."""
    return lambda _: traits


# Element type name -> the name of the DSL's class for it.
DSL_TYPES = {
    "f16": "Float16",
    "bf16": "BFloat16",
    "f32": "Float32",
    "tf32": "TFloat32",
    "f64": "Float64",
    "e4m3": "Float8E4M3FN",
    "e5m2": "Float8E5M2",
    "e8m0": "Float8E8M0FNU",
    "e2m3": "Float6E2M3FN",
    "e3m2": "Float6E3M2FN",
    "e2m1": "Float4E2M1FN",
    "i4": "Int4",
    **{f"i{bits}": f"Int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"Uint{bits}" for bits in (8, 16, 32, 64)},
}


def get_dsl_type(dtype: DType) -> DslSymbol:
    """Return the DSL's class for `dtype`, or raise LayoutError if it has none."""
    if dtype.name not in DSL_TYPES:
        raise LayoutError(f"the DSL has no element type {dtype}")
    return DslSymbol(DSL_TYPES[dtype.name])


def make_dsl_op(path: str, *arguments: object, **keywords: object) -> DslCall:
    """Return the request for the call `cute.nvgpu.<path>(*arguments, **keywords)`."""

    def convert_argument(value: object) -> object:
        return (
            DslSymbol(DSL_TYPES.get(value.name, value.name)) if isinstance(value, DType) else value
        )

    dsl_keywords = {name: convert_argument(value) for name, value in keywords.items()}
    return make_cute_call(f"nvgpu.{path}", *map(convert_argument, arguments), **dsl_keywords)


def make_dsl_enum(path: str) -> DslSymbol:
    """Return the symbol for the enum member `cute.nvgpu.<path>`."""
    return DslSymbol(f"cute.nvgpu.{path}")
