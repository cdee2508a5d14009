"""Completion of the name at the cursor, and lookup of the enclosing call."""

from __future__ import annotations

import re
from collections.abc import Iterable

from layouts.core.operation import Operation

_TRAILING_NAME = re.compile(r"(?<![\w])[A-Za-z]\w+$")
_CALL_DELIMITER = re.compile(r"(\w*)\(|\)")
_FORMULA_VARIABLES = ("row", "col", "column")


def complete_name(prefix: str, defined_names: Iterable[str]) -> tuple[str, Operation | None]:
    """Return the completion of the name that ends `prefix`, and the operation to show a hint for.

    The completion is only the missing suffix. The operation is the one that is named, or else the
    innermost enclosing call.
    """
    prefix = prefix[-400:]
    name_match, open_calls = _TRAILING_NAME.search(prefix), list[str]()
    for delimiter in _CALL_DELIMITER.finditer(prefix):
        open_calls = open_calls[:-1] if delimiter[0] == ")" else [*open_calls, delimiter[1]]
    if "#" in prefix or prefix.count('"') % 2 or not (name_match or any(open_calls)):
        return "", None
    from layouts.atoms.registry import ATOMS
    from layouts.sheets.registry import OPERATION_REGISTRY

    enclosing_operation = next(
        (OPERATION_REGISTRY[name] for name in reversed(open_calls) if name in OPERATION_REGISTRY),
        None,
    )
    if not name_match:
        return "", enclosing_operation
    atoms = (name for name, entry in ATOMS.items() if entry.is_listed)
    candidates = [*defined_names, *_FORMULA_VARIABLES, "check", *OPERATION_REGISTRY, *atoms]
    matches = [name for name in candidates if name.startswith(name_match[0])]
    if not matches or name_match[0] in matches:
        return "", OPERATION_REGISTRY.get(name_match[0], enclosing_operation)
    return matches[0][len(name_match[0]) :], OPERATION_REGISTRY.get(matches[0], enclosing_operation)
