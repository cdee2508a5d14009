"""CuTe's XOR swizzle."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from layouts.core.errors import LayoutError
from layouts.core.notebook_repr import NotebookRepr


@dataclass(frozen=True)
class Swizzle(NotebookRepr):
    """CuTe's `Sw<B,M,S>`, which XORs a field of `bits` bits into the field `shift` bits lower.

    The lowest `base` bits are unchanged. A negative `shift` XORs the low field into the high one.
    Every swizzle is its own inverse.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for name in ("bits", "base", "shift"):  # NumPy integers would overflow in a mask
            if isinstance(number := getattr(self, name), np.integer):
                object.__setattr__(self, name, int(number))
        if self.bits < 0 or self.base < 0:
            raise LayoutError(f"{self} is illegal: the bit count and the base cannot be negative")
        if abs(self.shift) < self.bits:
            raise LayoutError(
                f"{self} is illegal: the shift {self.shift} must be at least the bit count "
                f"{self.bits}, or the two bit fields overlap"
            )
        if self.bit_span > 63:
            raise LayoutError(
                f"{self} uses bit {self.bit_span - 1}, outside the signed 64-bit range"
            )

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"

    def __call__(self, offset: Any) -> Any:
        source_bits = offset & self.source_mask
        return offset ^ (
            source_bits >> self.shift if self.shift > 0 else source_bits << -self.shift
        )

    @property
    def bit_span(self) -> int:
        """The number of low bits involved. The pattern repeats every `2**bit_span` offsets."""
        return self.bits + self.base + abs(self.shift)

    @property
    def source_mask(self) -> int:
        """The mask of the bits that are read and XORed into the other field."""
        return ((1 << self.bits) - 1) << (self.base + max(self.shift, 0))

    @property
    def block_size(self) -> int:
        """The size of the aligned blocks within which offsets are permuted."""
        return 1 << (self.bits + self.base + max(-self.shift, 0))

    def recast_width(self, old_bits: int, new_bits: int) -> Swizzle:
        """Return the same permutation of memory for elements of `new_bits`, not `old_bits`."""
        if old_bits.bit_count() != 1 or new_bits.bit_count() != 1:
            raise LayoutError(
                f"{self} cannot be recast from {old_bits} to {new_bits} bits: "
                "both must be powers of two"
            )
        base = self.base + old_bits.bit_length() - new_bits.bit_length()
        if base < 0 and self.bits:
            raise LayoutError(
                f"{self} permutes chunks of {old_bits << self.base} bits, which would split a "
                f"{new_bits}-bit element"
            )
        return Swizzle(self.bits, max(base, 0), self.shift)


# The swizzles that TMA and the tensor cores apply, on byte addresses.
HARDWARE_SWIZZLES = {
    Swizzle(1, 4, 3): "32B",
    Swizzle(2, 4, 3): "64B",
    Swizzle(3, 4, 3): "128B",
    Swizzle(2, 5, 2): "128B_ATOM_32B",
}


def iter_swizzles(bit_span: int, min_base: int = 0) -> Iterator[Swizzle]:
    """Yield every non-identity swizzle within the lowest `bit_span` bits.

    Swizzles whose base is less than `min_base` are omitted.
    """
    for bits in range(1, bit_span // 2 + 1):
        for shift in range(bits, bit_span - bits + 1):
            for base in range(min_base, bit_span - bits - shift + 1):
                yield Swizzle(bits, base, shift)
                yield Swizzle(bits, base, -shift)
