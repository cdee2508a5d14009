"""Converts mangled C++ symbols to the names that appear in source code."""

from __future__ import annotations

import re

from pycxxfilt import demangle


def demangle_symbol(symbol: str) -> str | None:
    """Return the demangled `symbol`, or None if it is not a valid Itanium C++ name."""
    try:
        return demangle(symbol) if symbol.startswith("_Z") else None
    except ValueError:
        return None


def get_unqualified_name(symbol: str) -> str:
    """Return the function or variable name in `symbol`, or `symbol` if it is not mangled.

    The name has no namespace, template arguments, parameters or return type.
    """
    # nvcc appends `_$_` and a number to each part of an array that it splits.
    name = demangle_symbol(symbol.partition("_$_")[0])
    substitution_count = 1
    while name and substitution_count:
        name, substitution_count = re.subn(r"\([^()]*\)", "", name)
        if not substitution_count:
            name, substitution_count = re.subn(r"<[^<>]*>", "", name)
    return re.split(r"[ :]", name.strip())[-1] if name else symbol
