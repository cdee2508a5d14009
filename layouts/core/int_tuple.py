"""Nested integer tuples, which represent shapes, strides, coordinates and tilers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

type IntTuple = int | tuple[IntTuple, ...]
type Coord = int | tuple[Coord, ...] | None


class DynamicInt(int):
    """An integer that a kernel knows only at run time, such as a `?` that was given a value.

    Its arithmetic is that of `int`. The type records that the compiler cannot rely on the value.
    """

    __slots__ = ()


@dataclass(frozen=True)
class UInt64:
    """A 64-bit value with the top bit set, such as a descriptor: too large for an offset."""

    bits: int

    @classmethod
    def from_int(cls, number: int | UInt64) -> UInt64:
        """Return `number` modulo 2^64 as a `UInt64`."""
        return number if isinstance(number, UInt64) else cls(number % (1 << 64))

    def __str__(self) -> str:
        return f"{self.bits:#x}"


class NonShapeTuple(tuple[Any, ...]):
    """A tuple of strides or a computed coordinate. Any other tuple of integers is a shape."""

    __slots__ = ()


def mark_non_shape(tree: Any) -> Any:
    """Return `tree` with each tuple converted to a `NonShapeTuple`."""
    return NonShapeTuple(map(mark_non_shape, tree)) if isinstance(tree, tuple) else tree


def get_leaves(tree: Any) -> list[Any]:
    """Return the non-tuple items of `tree` as a flat list, in order."""
    if not isinstance(tree, tuple):
        return [tree]
    leaves: list[Any] = []
    for branch in tree:
        if isinstance(branch, tuple):
            leaves += get_leaves(branch)
        else:
            leaves.append(branch)
    return leaves


def has_empty_tuple(tree: Any) -> bool:
    return isinstance(tree, tuple) and (not tree or any(map(has_empty_tuple, tree)))


def get_modes(tree: Any) -> tuple[Any, ...]:
    """Return the top-level modes of `tree`. A leaf is its own only mode."""
    return tree if isinstance(tree, tuple) else (tree,)


def product(shape: IntTuple) -> int:
    """Return the product of the leaves of `shape`."""
    return math.prod(get_leaves(shape))


def depth(tree: Any) -> int:
    """Return the nesting depth of `tree`, which is 0 for a leaf."""
    return 1 + max(map(depth, tree), default=0) if isinstance(tree, tuple) else 0


def unflatten(leaves: Iterable[Any], profile: Any) -> Any:
    """Return the items of `leaves`, nested like `profile`."""
    leaf_iterator = iter(leaves)

    def fill_branch(branch: Any) -> Any:
        return tuple(map(fill_branch, branch)) if isinstance(branch, tuple) else next(leaf_iterator)

    return fill_branch(profile)


def prefix_product(extents: Sequence[int]) -> list[int]:
    """Return the stride of each of `extents` in a 1-D index: [1, 4, 8] for (4, 2, 3)."""
    products = [1]
    for extent in extents:
        products.append(products[-1] * extent)
    return products[:-1]


def split_index(index: Any, extents: Sequence[int]) -> list[Any]:
    """Return the flat coordinate of `index` (an int or array) in `extents`, first fastest.

    As in CuTe, the last component does not wrap.
    """
    digits = []
    for extent in extents[:-1]:
        quotient = index // extent
        digits.append(index - quotient * extent)
        index = quotient
    return [*digits, index] if extents else []


def to_linear_index(coordinate: Sequence[Any], extents: Sequence[int]) -> Any:
    """Return the 1-D index of the flat `coordinate` in `extents`; inverts `split_index`."""
    return sum(
        index * index_stride
        for index, index_stride in zip(coordinate, prefix_product(extents), strict=True)
    )


def idx2crd(index: int, shape: IntTuple) -> Any:
    """Return the coordinate of the 1-D `index`, nested like `shape`."""
    return unflatten(split_index(index, get_leaves(shape)), shape)


def format_tuple(tree: Any) -> str:
    """Return `tree` as CuTe prints it, such as `(4,(2,2))`, with `_` for None."""
    if isinstance(tree, tuple):
        return "(" + ",".join(map(format_tuple, tree)) + ")"
    return "_" if tree is None else str(tree)


def format_coordinate(coordinate: Iterable[Any]) -> str:
    """Return `coordinate` as reports print it, such as `(0, 2)`."""
    return "(" + ", ".join(map(str, coordinate)) + ")"


def format_ranges(numbers: list[int]) -> str:
    """Return the sorted `numbers` as runs: `0-2, 5` for [0, 1, 2, 5]."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    groups = [[number for _, number in run] for _, run in runs]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in groups)
