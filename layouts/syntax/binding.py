"""Qualified names, and the binding of a name to an expression at a source location."""

from __future__ import annotations

import functools
from typing import NamedTuple

from layouts.core import limits

# The components of a name, outermost first: `Small::kRows` is ("Small", "kRows"), and `self.tile_m`
# in a class Gemm is ("Gemm", "self", "tile_m").
type QualifiedName = tuple[str, ...]
BLOCK_NAME_PREFIX = "{"  # starts the generated name of an anonymous block


class Binding(NamedTuple):
    """The definition of `name` as the text `expression`, with its file and line."""

    name: QualifiedName
    expression: str
    file: str | None
    line: int  # 1-based

    @property
    def display_name(self) -> str:
        """The qualified name as it is written outside its scope."""
        return ("." if "self" in self.name else "::").join(strip_block_names(self.name))


@functools.lru_cache(maxsize=limits.LINE_CACHE_SIZE)
def strip_block_names(name: QualifiedName) -> QualifiedName:
    """Return `name` without the components that stand for anonymous blocks."""
    return tuple(part for part in name if not part.startswith(BLOCK_NAME_PREFIX))
