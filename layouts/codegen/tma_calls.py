"""The arguments of a TMA constructor, from any of the sheet operations that describe a copy."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass

from layouts.atoms.atom import Atom
from layouts.atoms.tma_atoms import TmaCopyAtom
from layouts.codegen.expressions import Expression
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_modes
from layouts.core.result import Result
from layouts.core.tensor import Tensor, get_layout
from layouts.descriptors.boxes import STAGE_LEAF, BoxTiling
from layouts.descriptors.tma import TmaReport, TmaViolation
from layouts.sheets.value_types import to_tensor


@dataclass(frozen=True)
class TmaCall:
    """A TMA constructor's arguments, except for the global tensor.

    `op_name` is the C++ op, and `stage_rank` the number of modes of `smem` in one stage. `tiler`
    is the CTA's tile; if `mma` is set, it is the tile (M, N, K) of which the copy loads `operand`.
    `is_tiled` selects C++'s `make_tma_copy` instead of `make_tma_atom`.
    """

    op_name: str
    report: TmaReport
    smem: Expression
    stage_rank: int
    tiler: object
    is_tiled: bool
    mma: Expression | None = None
    operand: str = ""
    cluster_shape: object = None  # (V, M, N, K)

    @property
    def dtype(self) -> DType:
        return self.report.box_tiling.tile.dtype

    @property
    def internal_dtype(self) -> DType | None:
        """The tensor map's element type, if its width differs from that of `dtype`."""
        map_dtype = self.report.tensor_map.dtype
        return map_dtype if map_dtype.bits != self.dtype.bits else None


def _infer_tiler(box_tiling: BoxTiling, extents: tuple[int, ...]) -> tuple[int, ...]:
    """Return `extents`, those of one stage, if they are the tile that `box_tiling` copies."""
    tile_extents = [1] * len(box_tiling.gmem.leaves)
    for leaf in box_tiling.tile_leaves:
        if leaf.gmem_leaf != STAGE_LEAF:
            tile_extents[leaf.gmem_leaf] *= leaf.extent
    if tuple(tile_extents[: len(extents)]) != extents:
        raise LayoutError(
            "the tiler of this TMA copy is unknown; write the constructor's call in a sheet"
        )
    return extents


def _find_staged_layout(call: Expression, smem: Tensor) -> Expression:
    """Return the shared layout `smem` of `call`, or the named layout whose first stage it is."""
    argument = call.get_argument("smem", "slayout", "smem_layout")
    if argument and argument.definition is None and argument.function == "slice_":
        staged = argument.arguments.get("src", argument)
        layout = get_layout(staged.value)
        if layout and layout.modes[: smem.rank] == smem.mapping.modes and not smem.mapping.offset:
            assert smem.pointer.dtype
            tensor = to_tensor(staged.value).replace_dtype(smem.pointer.dtype)
            return Expression(Result(tensor), definition=staged.definition)
    return Expression(Result(smem), definition=argument.definition if argument else None)


def find_tma_call(expression: Expression) -> TmaCall | None:
    """Return the constructor call for `expression`, or None if it is not a TMA copy.

    Raise LayoutError if TMA cannot perform the copy.
    """
    value, legality_result = expression.value, expression.result
    atom = value[0] if isinstance(value, tuple) and value else value
    if isinstance(atom, TmaCopyAtom) and atom.legality_result:
        legality_result = atom.legality_result
    report, smem = legality_result.report, legality_result.value
    if isinstance(report, TmaViolation):
        raise LayoutError(f"no constructor accepts this copy: {report.headline}")
    if not isinstance(report, TmaReport) or not isinstance(smem, Tensor):
        return None
    if isinstance(atom, Atom) and atom.thread_index is not None:
        raise LayoutError("a slice of a TMA copy requires a global tensor; export the copy itself")
    function, get_argument = expression.function, expression.get_argument
    sizes = itertools.accumulate(smem.extents, operator.mul)
    ranks = [rank for rank, size in enumerate(sizes, 1) if size * report.stages == smem.size]
    if not ranks:
        raise LayoutError("the stages must be the last modes of the shared layout")
    mma = get_argument("tiled_mma")
    rest = [argument.value for key, argument in expression.arguments.items() if key.isdigit()]
    rest = [argument for argument in rest if not isinstance(argument, DType)]
    tiler_argument = get_argument("cta_tiler", "tile", "mma_tiler_mnk", "tile_mnk")
    tiler = tiler_argument and tiler_argument.value
    if function.endswith("_sm90"):
        tiler = get_modes(tiler)[::2] if "_A_" in function else get_modes(tiler)[1:]
    elif function == "make_tma_copy" and len(rest) > 1:
        tiler = rest[0]
    # A trailing mode of extent 1 is a single stage, unless the tile has that mode too.
    tile_rank = 3 if mma else len(get_modes(tiler)) if tiler else 2
    stage_rank = tile_rank if tile_rank in ranks else ranks[0]
    if tiler is None:
        extents = smem.extents[:stage_rank]
        tiler = extents if function else _infer_tiler(report.box_tiling, extents)
    if isinstance(atom, Atom):
        op_name = atom.entry.name
    else:
        op_name = "SM90_TMA_LOAD_MULTICAST" if report.multicast > 1 else "SM90_TMA_LOAD"
    cluster = get_argument("cluster_shape_vmnk")
    cluster_layout = cluster and get_layout(cluster.value)
    return TmaCall(
        op_name,
        report,
        _find_staged_layout(expression, smem),
        stage_rank,
        tiler,
        not isinstance(atom, Atom) or atom.is_tiled,
        mma,
        ("A" if "_A" in function else "B") if mma else "",
        cluster_layout.shape if cluster_layout else cluster and cluster.value,
    )
