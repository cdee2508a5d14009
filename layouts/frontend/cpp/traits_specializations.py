"""Registration and matching of a program's specializations of MMA_Traits and Copy_Traits.

CuTe's headers are never parsed, so the primary templates are synthesized.
"""

from __future__ import annotations

from layouts.frontend.ast import (
    Expression,
    Identifier,
    Parameter,
    StructDefinition,
    TemplateId,
)
from layouts.frontend.cpp.template_deduction import TemplateMatch
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy, Variable, make_ready
from layouts.frontend.interpreter.scopes import ExternalName, OverloadSet

TRAITS_TEMPLATES = ("MMA_Traits", "Copy_Traits")
_TRAITS_MARKER = "atom_traits"


def is_traits_template(payload: object) -> bool:
    """Return whether `payload` is the overload set of MMA_Traits or of Copy_Traits."""
    return isinstance(payload, OverloadSet) and _TRAITS_MARKER in payload.traits


def find_traits_template(interpreter: InterpreterState, name: str) -> OverloadSet | None:
    """Return the overload set of the traits template `name`, or None if it is not specialized."""
    variable = interpreter.global_scope.variables.get(f"${name}")
    payload = variable and variable.value.payload
    return payload if isinstance(payload, OverloadSet) else None


def declare_traits_template(
    interpreter: InterpreterState, specialization: StructDefinition
) -> OverloadSet:
    """Return the overload set that receives `specialization`, creating it if necessary.

    Its variable is hidden, so that the template's name still refers to the library.
    """
    if overload_set := find_traits_template(interpreter, specialization.name):
        return overload_set
    parameters = (Parameter("Arguments", kind="variadic"),)
    primary = StructDefinition(specialization.name, specialization.span, (), (), parameters)
    overload_set = OverloadSet(
        {primary: interpreter.global_scope}, traits={_TRAITS_MARKER}, forward_declarations={primary}
    )
    hidden_name = f"${specialization.name}"
    interpreter.global_scope.variables[hidden_name] = Variable(
        hidden_name, make_ready(overload_set), 0, is_constant=True
    )
    return overload_set


class OperationMatch(TemplateMatch):
    """A match in which an operation that the program does not declare is compared by name."""

    def match_pattern(
        self, pattern: Expression, argument: Lazy, position: tuple[int, ...] = ()
    ) -> bool:
        if position != (0,) or (
            isinstance(pattern, Identifier) and pattern.text in self.parameters
        ):
            return super().match_pattern(pattern, argument, position)
        template = pattern.template if isinstance(pattern, TemplateId) else pattern
        expected = self.interpreter.evaluate_expression(template, self.scope).payload
        actual = argument.payload
        if not isinstance(expected, ExternalName):
            return not isinstance(actual, ExternalName) and super().match_pattern(
                pattern, argument, position
            )
        self.fixed_positions.add(position)
        return (
            isinstance(actual, ExternalName)
            and actual.path[-1:] == expected.path[-1:]
            and self.match_all(
                pattern.arguments if isinstance(pattern, TemplateId) else (),
                actual.template_arguments or (),
                position,
            )
        )
