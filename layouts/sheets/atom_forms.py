"""Evaluation of atoms as source code writes them: C++ templates and the DSL's op classes."""

from __future__ import annotations

from collections.abc import Sequence

from layouts.atoms.atom import AtomOption
from layouts.atoms.constructors import build_atom
from layouts.atoms.dsl_atoms import build_dsl_atom
from layouts.atoms.registry import find_atom
from layouts.atoms.traits import TemplateArguments
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.sheets.evaluator_protocol import EvaluatorProtocol
from layouts.sheets.value_types import to_int
from layouts.syntax import ast
from layouts.syntax.ast import Node


def evaluate_atom(
    evaluator: EvaluatorProtocol, path: Sequence[str], items: Sequence[Node]
) -> Result[object]:
    """Return the atom with the qualified name `path` and the argument nodes `items`."""
    results = evaluator.evaluate_all(
        [item.value if isinstance(item, ast.Keyword) else item for item in items]
    )
    if path[-1].endswith("Op"):
        keys = (item.name if isinstance(item, ast.Keyword) else None for item in items)
        arguments = [(key, result.value) for key, result in zip(keys, results, strict=True)]
        return build_dsl_atom(evaluator.context, path, arguments).inherit_notes(results)
    entry = find_atom(path[-1])
    if entry is None:
        raise LayoutError(
            f"unknown atom {path[-1]}; `cute-inspect atoms` lists the supported atoms"
        )
    if entry.family == "TMA" and not results:
        return Result(AtomOption("Tma", entry.name))
    options = [result.value for result in results if isinstance(result.value, AtomOption)]
    majors = [option.major for option in options if option.enum == "Major"]
    values = [result.value for result in results if not isinstance(result.value, AtomOption)]
    dtypes = [value for value in values if isinstance(value, DType)]
    integers = [to_int(value) for value in values if not isinstance(value, DType)]
    return build_atom(
        evaluator.context, entry, TemplateArguments(integers, dtypes, majors)
    ).inherit_notes(results)
