"""Requests to the DSL engine: calls described as data that can be pickled to the worker."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DslSymbol:
    """A dotted name under the `cutlass` package, such as `cute.coalesce`."""

    path: str


@dataclass(frozen=True)
class DslCall:
    """A call of `function`. The arguments may themselves be requests."""

    function: DslSymbol
    arguments: tuple[object, ...]
    keywords: tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class DslAttributeQuery:
    """A request for several `attributes` of `owner`, a DSL object that cannot be pickled."""

    owner: object
    attributes: tuple[str, ...]


@dataclass(frozen=True)
class DslOffsetQuery:
    """A request for `crd2idx(coordinate, layout)` at each of `coordinates`."""

    layout: object
    coordinates: tuple[object, ...]


@dataclass(frozen=True)
class DslCopyOp:
    """The worker's description of a DSL copy op or copy atom.

    Only an atom has `dtype` and `bits`. In `fields`, an enum member is the pair (enum name, member
    name).
    """

    path: tuple[str, ...]
    fields: tuple[tuple[str, int | tuple[str, str]], ...]
    dtype: str = ""
    bits: int = 0


def make_cute_call(function_name: str, *arguments: object, **keywords: object) -> DslCall:
    """Return the request for `cutlass.cute.<function_name>(*arguments, **keywords)`."""
    return DslCall(DslSymbol(f"cute.{function_name}"), arguments, tuple(keywords.items()))
