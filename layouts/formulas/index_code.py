"""Generation of readable index arithmetic for a layout: a formula, or a function."""

from __future__ import annotations

from collections.abc import Callable

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import unflatten
from layouts.core.layout import Layout, coalesce_leaves
from layouts.core.swizzle import Swizzle
from layouts.formulas.declarations import (
    format_cpp_declaration,
    format_dsl_declaration,
    needs_64_bits,
)

LANGUAGES = {
    "formula": "index formula",
    "c": "C function",
    "python": "Python function",
    "cpp": "C++ CuTe declaration",
    "dsl": "CuTe DSL declaration",
}


def generate_code(layout: Layout, language: str) -> str:
    """Return the source code for `layout` in `language`, a key of `LANGUAGES`."""
    generators: dict[str, Callable[[Layout], str]] = {
        "formula": _generate_formula,
        "c": _generate_c_function,
        "python": _generate_python_function,
        "cpp": format_cpp_declaration,
        "dsl": format_dsl_declaration,
    }
    if language not in generators:
        raise LayoutError(f"unknown language {language!r}; use one of {', '.join(LANGUAGES)}")
    return generators[language](layout)


def _get_variable_names(layout: Layout) -> list[str]:
    """Return a variable name for each top-level mode of `layout`."""
    names_by_rank = {1: ["i"], 2: ["row", "col"], 3: ["i", "j", "k"]}
    return names_by_rank.get(layout.rank) or [f"i{mode}" for mode in range(layout.rank)]


def _format_offset_sum(layout: Layout, division_operator: str) -> str:
    """Return the expression for the offset of `layout` before any swizzle."""
    terms: list[tuple[int, str]] = []
    for variable, mode in zip(_get_variable_names(layout), layout.modes, strict=True):
        leaves, index_stride, mode_terms = coalesce_leaves(mode), 1, []
        for leaf_index, (extent, stride) in enumerate(leaves):
            digit = variable + (f"{division_operator}{index_stride}" if index_stride > 1 else "")
            if leaf_index < len(leaves) - 1:  # the last digit needs no modulo
                digit = f"({digit})%{extent}" if index_stride > 1 else f"{digit}%{extent}"
            if abs(stride) > 1:
                digit = f"{digit if digit == variable else f'({digit})'}*{abs(stride)}"
            if stride:
                mode_terms.append((stride, digit))
            index_stride *= extent
        terms += reversed(mode_terms)
    terms.sort(key=lambda term: term[0] < 0)
    if layout.integer_offset:
        all_negative = all(stride < 0 for stride, _ in terms)
        terms.insert(
            0 if all_negative else len(terms),
            (layout.integer_offset, str(abs(layout.integer_offset))),
        )
    if not terms:
        return "0"
    (sign, first_term), *other_terms = terms
    if sign < 0:  # Python would negate before it divides, so parenthesize
        first_term = (
            f"-{first_term}"
            if first_term[0] == "(" or not set(first_term) & set("/%")
            else f"-({first_term})"
        )
    return first_term + "".join(
        f" {'-' if stride < 0 else '+'} {term}" for stride, term in other_terms
    )


def _format_swizzle(offset: str, swizzle: Swizzle, base: int) -> str:
    """Return the expression that applies `swizzle` to the text `offset` and adds `base`."""
    operand = offset if offset.isidentifier() else f"({offset})"
    shift = f">> {swizzle.shift}" if swizzle.shift > 0 else f"<< {-swizzle.shift}"
    text = f"{operand} ^ (({operand} & {swizzle.source_mask:#x}) {shift})"
    return f"({text}) {'-' if base < 0 else '+'} {abs(base)}" if base else text


def _format_cell_expression(layout: Layout, division_operator: str) -> str:
    """Return the expression for a cell before any swizzle: a sum, or a tuple of sums."""

    def format_tree(tree: object) -> str:
        if not isinstance(tree, tuple):
            return str(tree)
        return f"({', '.join(map(format_tree, tree))}{',' if len(tree) == 1 else ''})"

    return format_tree(
        unflatten(
            (_format_offset_sum(component, division_operator) for component in layout.components),
            layout.offset,
        )
    )


def _generate_formula(layout: Layout) -> str:
    text = _format_cell_expression(layout, "/")
    if layout.swizzle:
        text = _format_swizzle(text, layout.swizzle, layout.base)
    return text if layout.rank <= 3 else f"lambda {', '.join(_get_variable_names(layout))}: {text}"


def _generate_c_function(layout: Layout) -> str:
    is_64_bit = needs_64_bits(layout)
    integer_type = "int64_t" if is_64_bit else "int"
    parameters = [f"{integer_type} {name}" for name in _get_variable_names(layout)]
    return_type = integer_type
    if isinstance(layout.offset, tuple):
        parameters.append(f"{integer_type} out[{len(layout.components)}]")
        return_type = "void"
        body = [
            f"out[{index}] = {_format_offset_sum(component, '/')};"
            for index, component in enumerate(layout.components)
        ]
    elif layout.swizzle:
        swizzled = _format_swizzle("x", layout.swizzle, layout.base)
        body = [f"{integer_type} x = {_format_offset_sum(layout, '/')};", f"return {swizzled};"]
    else:
        body = [f"return {_format_offset_sum(layout, '/')};"]
    lines = [f"/* {layout.text} */", f"{return_type} offset({', '.join(parameters)}) {{"]
    lines += [f"    {line}" for line in body]
    return "\n".join((["#include <stdint.h>", ""] if is_64_bit else []) + lines + ["}"])


def generate_callback(layout: Layout, function_name: str) -> str:
    """Return the Python function `function_name`, which maps ints to the cells of `layout`."""
    return _generate_python_function(layout, function_name, accepts_arrays=False)


def _generate_python_function(
    layout: Layout, function_name: str = "offset", *, accepts_arrays: bool = True
) -> str:
    names = _get_variable_names(layout)
    body = [f'"""{layout.text}"""']
    # A variable that the sum omits must still broadcast its array shape to the result.
    unused_names = [
        name
        for name, mode in zip(names, layout.modes, strict=True)
        if not any(stride and extent > 1 for extent, stride in mode.leaves)
    ]
    text = _format_cell_expression(layout, "//")
    if accepts_arrays and unused_names and not isinstance(layout.offset, tuple):
        zeros = f"np.zeros_like({' + '.join(unused_names)})"
        text = zeros if text == "0" else f"{text} + {zeros}"
    if layout.swizzle:
        body += [f"x = {text}", f"return {_format_swizzle('x', layout.swizzle, layout.base)}"]
    else:
        body.append(f"return {text}")
    lines = [f"def {function_name}({', '.join(names)}):", *(f"    {line}" for line in body)]
    return "\n".join((["import numpy as np", "", ""] if "np." in text else []) + lines)
