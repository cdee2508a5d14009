"""The parts that templates share: coalesced tiled copies, and conflict-free shared layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.swizzle import Swizzle
from layouts.hardware.access_costs import AccessCost
from layouts.hardware.transactions import ROW_BYTES, SECTOR_BYTES
from layouts.hardware.vector_access import MAX_VECTOR_BITS
from layouts.templates.sheet_writer import SheetWriter

# The bytes in a row of each hardware swizzle atom, by the atom's name, widest first.
_ROW_BYTES_BY_SWIZZLE = {"SW128": 128, "SW64": 64, "SW32": 32, "INTER": 16}
_ATOM_ROW_COUNT = 8


class ThreadTiling(NamedTuple):
    """Threads that each move one vector of `vector_length` elements along `contiguous_mode`."""

    contiguous_mode: int
    threads_per_row: int  # along `contiguous_mode`
    row_count: int  # the threads along the other mode
    vector_length: int

    @property
    def thread_count(self) -> int:
        return self.threads_per_row * self.row_count

    def format_copy(self, atom: str) -> str:
        """Return the expression of the tiled copy whose copy atom is the expression `atom`."""
        columns, rows, length = self.threads_per_row, self.row_count, self.vector_length
        layouts = (
            f"({rows},{columns}):({columns},1), (1,{length})"
            if self.contiguous_mode
            else f"({columns},{rows}):(1,{columns}), ({length},1)"
        )
        return f"make_tiled_copy_tv({atom}, {layouts})"


def choose_thread_tiling(
    extents: Sequence[int],
    contiguous_mode: int,
    dtype: DType,
    max_thread_count: int,
    max_vector_bits: int = MAX_VECTOR_BITS,
) -> ThreadTiling:
    """Return the tiling of at most `max_thread_count` threads that divides the tile `extents`.

    It has the widest vector. It then prefers, in this order, rows of whole sectors, whole warps,
    more threads, and rows nearest to one 128-byte line.
    """
    row_length, row_count = extents[contiguous_mode], extents[1 - contiguous_mode]
    vector_length = min(row_length & -row_length, max(max_vector_bits // dtype.bits, 1))
    vector_count = row_length // vector_length

    def get_sort_key(tiling: ThreadTiling) -> tuple[bool, bool, bool, int, int]:
        row_bytes = tiling.threads_per_row * vector_length * dtype.bits // 8
        return (
            row_bytes % SECTOR_BYTES != 0,
            tiling.threads_per_row.bit_count() != 1,
            tiling.thread_count % WARP_SIZE != 0,
            -tiling.thread_count,
            abs(row_bytes.bit_length() - ROW_BYTES.bit_length()) * 2 + (row_bytes < ROW_BYTES),
        )

    tilings = (
        ThreadTiling(contiguous_mode, columns, rows, vector_length)
        for columns in range(1, min(vector_count, max_thread_count) + 1)
        if vector_count % columns == 0
        for rows in range(1, max_thread_count // columns + 1)
        if row_count % rows == 0
    )
    return min(tilings, key=get_sort_key)


def format_universal_atom(bits: int) -> str:
    """Return the expression of the copy atom that moves `bits` with one load or store."""
    return f"make_copy_atom(UniversalCopy<uint{bits}_t>, Element)"


def format_async_atom(bits: int) -> str:
    """Return the expression of the cp.async atom of `bits`. Only 128 bits can bypass L1."""
    cache_mode = "GLOBAL" if bits == MAX_VECTOR_BITS else "ALWAYS"
    return f"make_copy_atom(SM80_CP_ASYNC_CACHE{cache_mode}<uint{bits}_t>, Element)"


def list_swizzle_atoms(
    extents: Sequence[int], contiguous_mode: int, dtype: DType, is_for_tma: bool
) -> list[str]:
    """Return the expressions of the hardware swizzle atoms that divide `extents`, widest first.

    If `is_for_tma`, they have CUTLASS's names, whose swizzle is on the pointer. Otherwise they are
    layouts with a swizzle on elements, as in CUTLASS's Ampere kernels.
    """
    atoms: list[str] = []
    for name, row_bytes in _ROW_BYTES_BY_SWIZZLE.items():
        length = row_bytes * 8 // dtype.bits
        if extents[contiguous_mode] % length or extents[1 - contiguous_mode] % _ATOM_ROW_COUNT:
            continue
        if is_for_tma:
            atoms.append(f"GMMA::Layout_{'K' if contiguous_mode else 'MN'}_{name}_Atom<Element>")
            continue
        layout = f"(8,{length}):({length},1)" if contiguous_mode else f"({length},8):(1,{length})"
        bits, base = (
            count.bit_length() - 1 for count in (row_bytes // 16, MAX_VECTOR_BITS // dtype.bits)
        )
        atoms.append(f"{Swizzle(bits, base, 3)} o {layout}" if bits else layout)
    return atoms


def choose_shared_atom(
    writer: SheetWriter,
    atoms: Sequence[str],
    shape: str,
    accesses: Sequence[str],
    tune_call: str | None,
) -> str:
    """Return the expression of the atom with the fewest wavefronts when it is tiled to `shape`.

    `accesses` are the arguments of `banks` after the layout and the type. The first of `atoms`
    without conflicts is chosen. If none is, the result of `tune_call` is one more candidate.
    """
    wavefronts_by_atom: dict[str, int] = {}

    def is_conflict_free(atom: str) -> bool:
        definition = f"candidate = tile_to_shape({atom}, {shape})"
        try:
            reports = [
                writer.compute_report(definition, f"banks(candidate, Element, {access})")
                for access in accesses
            ]
        except HardwareRuleError:  # the atom splits a vector
            return False
        costs = [report for report in reports if isinstance(report, AccessCost)]
        wavefronts_by_atom[atom] = sum(cost.total for cost in costs)
        return all(cost.status == "ideal" for cost in costs)

    if atom := next(filter(is_conflict_free, atoms), None):
        return atom
    if tune_call:
        from_tuner = writer.compute_report(tune_call).to_json()["layout"]
        is_conflict_free(from_tuner.replace(" o 0 o ", " o "))
    if not wavefronts_by_atom:
        raise LayoutError(f"no shared layout of {shape} preserves the vectors of the copies")
    return min(wavefronts_by_atom, key=wavefronts_by_atom.__getitem__)
