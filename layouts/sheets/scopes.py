"""Name resolution in sheets: which definition a name refers to at the point of its use."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from layouts.core import lazy_regex
from layouts.syntax.binding import Binding, QualifiedName, strip_block_names
from layouts.syntax.ttgir import TRITON_DIALECTS

_QUALIFIED_NAME_PATTERN = lazy_regex.compile_pattern(r"[^\W\d]\w*(?:(?:::|\s*\.\s*)[^\W\d]\w*)*")
_SEPARATOR_PATTERN = lazy_regex.compile_pattern(r"::|\s*\.\s*")
_TYPE_ALIAS_PATTERN = lazy_regex.compile_pattern(r"(?:typename\s+)?([\w:]+)(?:<.*>)?", re.DOTALL)
# A name with one of these qualifiers is never the user's: `cute::size` is not the variable `size`.
LIBRARY_NAMESPACES = frozenset(
    [
        "cute",
        "cutlass",
        "std",
        "torch",
        "np",
        "numpy",
        "ct",
        "tl",
        "gl",
        "ttgl",
        *TRITON_DIALECTS,
        "GMMA",
        "UMMA",
        "nvgpu",
        "warp",
        "warpgroup",
        "cpasync",
        "tcgen05",
    ]
)
_LAYOUT_MEMBERS = ("shape", "stride", "layout")
THREAD_INDEX = ("threadIdx", "x")
CUDA_BUILTINS = frozenset(("threadIdx", "blockIdx", "blockDim", "gridDim"))


@dataclass(frozen=True)
class NameResolution:
    """The `index` of the statement that defines a name.

    `warning_text` is set if the scoping rules find no definition, and the nearest match is used.
    """

    index: int
    warning_text: str | None = None


@lru_cache(maxsize=2048)
def find_qualified_names(expression: str) -> tuple[QualifiedName, ...]:
    """Return each distinct name in `expression`, with its qualifiers and attributes."""
    names = dict.fromkeys(_QUALIFIED_NAME_PATTERN.findall(expression))
    return tuple(
        [(name,) if name.isidentifier() else (*_SEPARATOR_PATTERN.split(name),) for name in names]
    )


class SymbolTable:
    """The `bindings` of a sheet, keyed by statement index.

    A name refers only to a definition before its use.
    """

    def __init__(self, bindings: Mapping[int, Binding]) -> None:
        self.bindings = bindings
        self._indices_by_name: dict[QualifiedName, list[int]] = {}
        self._names_by_suffix: dict[str, list[QualifiedName]] = {}
        for index, binding in bindings.items():
            if binding.name not in self._indices_by_name:
                self._names_by_suffix.setdefault(binding.name[-1], []).append(binding.name)
            self._indices_by_name.setdefault(binding.name, []).append(index)

    def resolve_name(
        self, path: QualifiedName, scope: QualifiedName, use_index: int
    ) -> tuple[QualifiedName, NameResolution] | None:
        """Return the longest prefix of `path` that names a value, and its definition, or None.

        The remaining components are attributes of that value. The use is in `scope`, in the
        statement `use_index`.
        """
        if len(path) > 1 and path[0] in LIBRARY_NAMESPACES and path[0] not in self._names_by_suffix:
            return None
        for end in range(len(path), 0, -1):
            is_defined = path[end - 1] in self._names_by_suffix
            if is_defined and (resolution := self._lookup_path(path[:end], scope, use_index)):
                return path[:end], resolution
        # A line such as `kRows = 4` before pasted code may be meant to supply its `Traits::kRows`.
        is_user_member = (
            len(path) > 1 and path[0] not in CUDA_BUILTINS and path[-1] not in _LAYOUT_MEMBERS
        )
        unqualified_index = self._find_latest(path[-1:], use_index) if is_user_member else None
        if unqualified_index is None:
            return None
        line = self.bindings[unqualified_index].line
        warning_text = (
            f"{path[-2]} does not define {path[-1]}, so the unqualified "
            f"{path[-1]} of line {line} is used"
        )
        return path, NameResolution(unqualified_index, warning_text)

    def _find_latest(self, name: QualifiedName, use_index: int) -> int | None:
        """Return the index of the last definition of `name` before `use_index`, or None."""
        indices = self._indices_by_name.get(name, [])
        position = bisect.bisect_left(indices, use_index)
        return indices[position - 1] if position else None

    def _find_visible(
        self, path: QualifiedName, scope: QualifiedName, use_index: int
    ) -> int | None:
        """Return the index of the innermost definition of `path` visible in `scope`, or None."""
        candidates = (
            self._find_latest(scope[:depth] + path, use_index)
            for depth in range(len(scope), -1, -1)
        )
        return next((index for index in candidates if index is not None), None)

    def _lookup_path(
        self, path: QualifiedName, scope: QualifiedName, use_index: int
    ) -> NameResolution | None:
        for candidate in self._iter_alias_expansions(path, scope, use_index):
            if (index := self._find_visible(candidate, scope, use_index)) is not None:
                return NameResolution(index)
        return self._lookup_in_other_scopes(path, scope, use_index)

    def _iter_alias_expansions(
        self, path: QualifiedName, scope: QualifiedName, use_index: int
    ) -> Iterator[QualifiedName]:
        """Yield `path`, and then each expansion of a type alias in its first component.

        After `using Traits = Small;`, `Traits::kRows` expands to `Small::kRows`.
        """
        yield path
        while (
            len(path) > 1 and (index := self._find_visible(path[:1], scope, use_index)) is not None
        ):
            if not (alias := _TYPE_ALIAS_PATTERN.fullmatch(self.bindings[index].expression)):
                return
            path, use_index = (*alias[1].split("::"), *path[1:]), index
            yield path

    def _lookup_in_other_scopes(
        self, path: QualifiedName, scope: QualifiedName, use_index: int
    ) -> NameResolution | None:
        """Resolve `path` to the latest definition whose qualified name ends with it, or None.

        A line after a pasted struct or function may use its names unqualified. There is a warning
        unless the match is unique and the use is at the top level.
        """
        names = self._names_by_suffix[path[-1]]
        latest = (
            self._find_latest(name, use_index) for name in names[-64:] if name[-len(path) :] == path
        )
        indices = sorted(index for index in latest if index is not None)
        if not indices:
            return None
        if len(indices) == 1 and not strip_block_names(scope):
            return NameResolution(indices[0])
        binding = self.bindings[indices[-1]]
        cause = (
            "is defined in several scopes" if len(indices) > 1 else "is not defined in this scope"
        )
        warning_text = f"{path[-1]} {cause}; {binding.display_name} of line {binding.line} is used"
        return NameResolution(indices[-1], warning_text)
