"""`Pointer`: what is known about the address that a tensor's offsets are relative to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.swizzle import Swizzle

# "descriptor" is not memory: its strides increment a tensor core's matrix descriptor.
MemorySpace = Literal["generic", "gmem", "smem", "rmem", "tmem", "descriptor"]
MEMORY_SPACE_NAMES: dict[MemorySpace, str] = {
    "generic": "an unknown memory space",
    "gmem": "global memory",
    "smem": "shared memory",
    "rmem": "registers",
    "tmem": "tensor memory",
    "descriptor": "matrix descriptors",
}
EXACT_ADDRESS_ALIGN = 1 << 64


class PointerProvenance(NamedTuple):
    """The source of a pointer: a kernel `parameter`, and the allocation passed for it.

    `variable` names the allocation, and `byte_count` is its size, if known.
    """

    parameter: str = ""
    variable: str = ""
    byte_count: int | None = None


@dataclass(frozen=True)
class Pointer:
    """A pointer whose byte address is `address` plus an unknown multiple of `align`.

    `align` is 2^64 for a pointer that was printed in full, 4096 for one printed as `0x..c80`, and
    None if nothing is known about the address.
    """

    dtype: DType | None = None
    space: MemorySpace = "generic"
    address: int = 0
    align: int | None = None
    swizzle: Swizzle | None = None  # applied to the byte address
    is_placeholder: bool = False  # CuTe's smem_ptr_flag: the real pointer is supplied later
    element_offset: int = 0  # 64 for `p + 64`
    provenance: PointerProvenance | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.align is not None and (self.align < 1 or self.align.bit_count() != 1):
            raise LayoutError(f"an alignment must be a power of two, not {self.align}")
        if self.swizzle and not self.swizzle.bits:
            object.__setattr__(self, "swizzle", None)

    def __str__(self) -> str:
        return "a pointer"

    def get_address_modulo(self, period: int) -> int | None:
        """Return the address modulo `period`, or None if too few low bits are known."""
        return self.address % period if self.align and self.align % period == 0 else None

    def recast_to(self, dtype: DType) -> Pointer:
        """Return a pointer to the same address with the element type `dtype`."""
        if not self.element_offset:
            return replace(self, dtype=dtype)
        if self.dtype is None or self.element_offset * self.dtype.bits % dtype.bits:
            raise LayoutError(
                f"the pointer's offset of {self.element_offset} elements is not aligned to {dtype}"
            )
        return replace(
            self, dtype=dtype, element_offset=self.element_offset * self.dtype.bits // dtype.bits
        )

    def require_dtype(self) -> DType:
        """Return `dtype`, which a byte swizzle needs, or raise `LayoutError` if it is unknown."""
        if self.dtype is None:
            raise LayoutError(
                "a pointer's swizzle acts on bytes, so the pointer needs an element type"
            )
        return self.dtype

    @property
    def description(self) -> str:
        """The element width, memory space and address, as a phrase."""
        parts = [f"{self.dtype.bits}-bit elements" if self.dtype else "elements"]
        if self.space != "generic":
            parts.append(f"in {MEMORY_SPACE_NAMES[self.space]}")
        if self.align == EXACT_ADDRESS_ALIGN:
            parts.append(f"at {self.address:#x}")
        elif self.align:
            prefix = f"{self.address} bytes past " if self.address else "at "
            parts.append(f"{prefix}a multiple of {self.align} bytes")
        return " ".join(parts)

    def to_json(self) -> dict[str, Any]:
        is_exact = self.align == EXACT_ADDRESS_ALIGN
        lowest_bit = self.address & -self.address
        return {
            "dtype": self.dtype and self.dtype.name,
            "space": self.space,
            "address": self.address if is_exact else None,
            "align": lowest_bit or (None if is_exact else self.align),
            "swizzle": self.swizzle and str(self.swizzle),
        }
