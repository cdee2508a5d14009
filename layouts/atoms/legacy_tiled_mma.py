"""Translation of TiledMMA's arguments from their meaning before CUTLASS 3.4.

The third argument was a value layout, of which only the extents were used: the number of times
that each thread repeats the atom along M, N and K. A fourth held the inverse permutations.
"""

from __future__ import annotations

from collections.abc import Sequence

from layouts.algebra.composition import find_tiling_violation
from layouts.algebra.preconditions import require_bijection
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes
from layouts.core.layout import Layout, concatenate_layouts
from layouts.core.result import Result, make_warning
from layouts.core.tiler import Tiler, is_contiguous


def _format_cpp_tuple(template_name: str, value: IntTuple) -> str:
    if isinstance(value, tuple):
        items = (_format_cpp_tuple(template_name, item) for item in value)
        return f"{template_name}<{','.join(items)}>"
    return f"_{value}" if value <= 512 and value.bit_count() == 1 else f"Int<{value}>"


def _format_cpp_tile(tiles: Sequence[Layout]) -> str:
    """Return the C++ type of the permutation whose modes are `tiles`."""
    modes = (
        _format_cpp_tuple("", tile.size)
        if is_contiguous(tile)
        else f"Layout<{_format_cpp_tuple('Shape', tile.shape)},"
        f"{_format_cpp_tuple('Stride', tile.stride)}>"  # type: ignore[arg-type]
        for tile in tiles
    )
    return f"Tile<{','.join(modes)}>"


def _convert_permutation(
    chain: OperationChain, axis: str, extent: int, permutation: Tiler | None
) -> Layout:
    """Return today's permutation for a tile of `extent` with the legacy `permutation`."""
    if permutation is None:
        return make_1d_layout(extent)
    if not isinstance(permutation, Layout):
        raise LayoutError(f"the fourth argument's {axis} mode must be a layout or _")
    require_bijection(permutation, f"the fourth argument's {axis} mode")
    inverse, size = chain.invert(permutation), permutation.size
    if size % extent == 0:
        return inverse
    if extent % size:
        raise LayoutError(
            f"the fourth argument's {axis} mode permutes {size} elements, neither a divisor nor a "
            f"multiple of the tile's {extent}"
        )
    return chain.coalesce(concatenate_layouts([inverse, Layout(extent // size, size)]))


def convert_value_layout(
    chain: OperationChain,
    covered_extents: Sequence[int],
    value_layout: Layout,
    permutations: Tiler | None,
) -> Result[tuple[Layout, ...]]:
    """Return the permutation that a layout in TiledMMA's third argument means, with a warning.

    `covered_extents` is the (M, N, K) that the atoms of all threads cover once. `permutations` is
    the fourth argument. A layout whose three modes are valid permutations keeps today's meaning.
    """
    if value_layout.rank > 3 or len(get_modes(permutations)) > 3:
        raise LayoutError("the value layout and the permutations must have at most 3 modes")
    if isinstance(permutations, Layout):
        raise LayoutError(f"the fourth argument must be a tuple of layouts, not {permutations}")
    tiles = tuple(
        _convert_permutation(chain, axis, extent * repeat_count, permutation)
        for axis, extent, repeat_count, permutation in zip(
            "MNK",
            covered_extents,
            (*value_layout.extents, 1, 1),
            (*(permutations or ()), None, None, None),
            strict=False,
        )
    )
    modes = tuple(value_layout.modes)
    is_valid_today = (
        permutations is None
        and len(modes) == 3
        and not any(
            mode.size % extent or find_tiling_violation(mode, mode.size)
            for mode, extent in zip(modes, covered_extents, strict=True)
        )
    )
    if is_valid_today:
        message = (
            f"the third argument {value_layout} is read as the permutation "
            f"{_format_cpp_tile(modes)}; before CUTLASS 3.4 it was a value layout, equivalent to "
            f"{_format_cpp_tile(tiles)}"
        )
        return Result(modes, () if modes == tiles else (make_warning(message),))
    message = (
        f"the third argument {value_layout} is a value layout, as before CUTLASS 3.4: "
        f"{format_tuple(value_layout.extents)} atoms per thread. It is now the tile, so write "
        f"{_format_cpp_tile(tiles)}{' for the last two arguments' if permutations else ''}, "
        "which is shown"
    )
    return Result(tiles, (make_warning(message),))
