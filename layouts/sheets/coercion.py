"""Coercion of a sheet's value to the annotated type of an operation's parameter."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable

from layouts.core.dtypes import DType
from layouts.core.int_tuple import Coord, IntTuple
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.core.tensor import Tensor
from layouts.core.tiler import Tiler
from layouts.formulas.formula import Formula
from layouts.sheets import value_types

# A parameter's annotation is one of these types, or a union. A value that is an instance of a class
# in the union is passed unchanged. Any other is converted to the first of these in the union.
_CONVERSIONS: dict[object, Callable[[object], object]] = {
    Tiler: value_types.to_tiler,
    Coord: value_types.to_coord,
    IntTuple: value_types.to_int_tuple,
    int: value_types.to_int,
    Layout: value_types.to_layout,
    Tensor: value_types.to_tensor,
    Table: value_types.to_table,
    Formula: value_types.to_formula,
    DType: value_types.to_dtype,
    str: value_types.to_string,
}


def get_union_members(annotation: object) -> frozenset[object]:
    """Return the member types of `annotation`, expanding unions and type aliases."""
    if isinstance(annotation, typing.TypeAliasType):
        return get_union_members(annotation.__value__)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return frozenset().union(*map(get_union_members, typing.get_args(annotation)))
    return frozenset([annotation])


def coerce_argument(result: Result[object], annotation: object) -> object:
    """Return the value of `result` converted to `annotation`, or raise `LayoutError`.

    For the annotation `Result[T]`, return `result` with its value converted to `T`.
    """
    if typing.get_origin(annotation) is Result:
        return result.replace_value(coerce_argument(result, typing.get_args(annotation)[0]))
    accepted_types, value = get_union_members(annotation), result.value
    classes = [member for member in accepted_types if isinstance(member, type)]
    if isinstance(value, tuple(classes)):
        return value
    for target_type, convert in _CONVERSIONS.items():
        if get_union_members(target_type) <= accepted_types:
            return convert(value)
    nouns = sorted(getattr(accepted_class, "noun", "") for accepted_class in classes)
    raise value_types.make_type_error(" or ".join(filter(None, nouns)), value)
