"""Basis strides such as `4@1`, which make a layout map to coordinates, not offsets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_leaves

BasisPath = tuple[int, ...]


@dataclass(frozen=True)
class Basis:
    """A stride that adds `scale` to one component of a coordinate.

    `path` selects the component, outermost index first, as in CuTe's `E<0,1>`.
    """

    scale: int
    path: BasisPath

    def __post_init__(self) -> None:
        if len(self.path) > limits.MAX_DEPTH:
            raise LayoutError(f"a basis stride exceeds the nesting limit of {limits.MAX_DEPTH}")
        if not all(0 <= index < limits.MAX_DEPTH for index in self.path):
            raise LayoutError(f"in {self}, a component must be from 0 to {limits.MAX_DEPTH - 1}")

    def __rmul__(self, factor: int) -> Basis:
        return Basis(factor * self.scale, self.path)

    def __str__(self) -> str:
        return "@".join(map(str, (self.scale, *reversed(self.path))))


def get_leaf_paths(profile: IntTuple) -> list[BasisPath]:
    """Return the index path of each leaf of `profile`, in order."""
    if not isinstance(profile, tuple):
        return [()]
    return [
        (index, *subpath)
        for index, branch in enumerate(profile)
        for subpath in get_leaf_paths(branch)
    ]


def extend_origin(origin: IntTuple, required_paths: Iterable[BasisPath]) -> IntTuple:
    """Return `origin` with a zero added at each of `required_paths` that it lacks."""
    paths = set(required_paths)
    if not paths or (paths == {()} and not isinstance(origin, tuple)):
        return origin
    if () in paths:
        raise LayoutError("the strides add both an integer and a coordinate to one component")
    if not isinstance(origin, tuple) and origin != 0:
        raise LayoutError(
            f"the offset {origin} is an integer, but basis strides map to coordinates"
        )
    branches = list(origin) if isinstance(origin, tuple) else []
    branches += [0] * (max(path[0] for path in paths) + 1 - len(branches))
    extended = tuple(
        extend_origin(branch, (path[1:] for path in paths if path[0] == index))
        for index, branch in enumerate(branches)
    )
    if len(get_leaves(extended)) > limits.MAX_MODES:
        raise LayoutError(
            f"the origin {format_tuple(origin)} would exceed the limit of "
            f"{limits.MAX_MODES} components"
        )
    return extended
