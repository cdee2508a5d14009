"""Matching of a type pattern, such as `Layout<Shape<M, N>, D>`, against a known type.

This selects among specializations and overloads, and deduces template arguments.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, get_layout
from layouts.frontend.ast import (
    Expression,
    Identifier,
    OperatorExpression,
    TemplateId,
    collect_unqualified_names,
    get_unqualified_name,
)
from layouts.frontend.cpp.type_system import (
    ArrayType,
    force_type,
    get_value_type,
    is_same_cpp_type,
    set_qualifiers,
)
from layouts.frontend.cute.int_tuple_functions import get_tuple_items
from layouts.frontend.cute.library import TUPLE_TYPES
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import ItemSequence, OverloadSet, Scope
from layouts.frontend.interpreter.type_values import to_dynamic
from layouts.sheets.values import TypeInfo, Value, make_member_node, make_value

CUTE_TYPES = (*TUPLE_TYPES, "Int", "C", "Swizzle", "Layout", "ComposedLayout", "Tensor")
# as the last index of a position: everything nested at that position is fixed too
ENTIRE_SUBTREE = -2


def find_deducible_names(pattern: Expression | None) -> set[str]:
    """Return the names that matching `pattern` can deduce, which excludes the N of `Int<N + 1>`."""
    if isinstance(pattern, Identifier):
        return {pattern.text}
    subpatterns: Sequence[Expression] = ()
    if isinstance(pattern, TemplateId) and not get_unqualified_name(pattern).endswith("_t"):
        subpatterns = pattern.arguments
    elif isinstance(pattern, OperatorExpression) and pattern.symbol in (
        "ptr",
        "const",
        "ref",
        "array",
        "...",
    ):
        subpatterns = pattern.operands
    return set().union(*map(find_deducible_names, subpatterns))


def make_pack(items: Sequence[Lazy]) -> Lazy:
    return make_ready(ItemSequence("pack", tuple(items)))


def expand_packs(lazies: Sequence[Lazy]) -> list[Lazy]:
    """Return `lazies` with each parameter pack replaced by its items."""
    return [
        item
        for lazy in lazies
        for item in (
            lazy.payload.items
            if isinstance(lazy.payload, ItemSequence) and lazy.payload.kind == "pack"
            else [lazy]
        )
    ]


@dataclass
class TemplateMatch:
    """The state of deducing the template `parameters`, whose values accumulate in `bindings`.

    A position is the path of argument indices to a subpattern.
    """

    interpreter: InterpreterState
    scope: Scope
    parameters: Set[str]
    bindings: dict[str, Lazy] = field(default_factory=dict)
    # the positions whose pattern is more than a new parameter name
    fixed_positions: set[tuple[int, ...]] = field(default_factory=set)
    # non-deducible patterns, which need `bindings`
    deferred_checks: list[tuple[Expression, Lazy]] = field(default_factory=list)

    def match_pattern(
        self, pattern: Expression, argument: Lazy, position: tuple[int, ...] = ()
    ) -> bool:
        """Return whether the type `argument` matches `pattern`, and bind the parameters in it."""
        if (
            isinstance(pattern, Identifier)
            and pattern.text in self.parameters - self.bindings.keys()
        ):
            self.bindings[pattern.text] = argument
            return True
        self.fixed_positions.add(position)
        if isinstance(pattern, Identifier) and pattern.text in self.bindings:
            return is_same_cpp_type(self.interpreter, self.bindings[pattern.text], argument)
        if not collect_unqualified_names(pattern) & self.parameters:
            self.fixed_positions.add((*position, ENTIRE_SUBTREE))
            return is_same_cpp_type(
                self.interpreter,
                self.interpreter.evaluate_expression(pattern, self.scope),
                argument,
            )
        if not find_deducible_names(pattern) & self.parameters:
            self.deferred_checks.append((pattern, argument))
            return True
        argument_type = force_type(self.interpreter, argument)
        if isinstance(pattern, OperatorExpression) and pattern.symbol in ("const", "ref"):
            qualifier = "reference" if pattern.symbol == "ref" else "const"
            is_outermost = argument_type.type.reference == (qualifier == "reference")
            unqualified = set_qualifiers(Lazy.from_outcome(argument_type), **{qualifier: False})
            return (
                getattr(argument_type.type, qualifier)
                and is_outermost
                and self.match_pattern(pattern.operands[0], unqualified, (*position, 0))
            )
        components = (
            None
            if argument_type.type.const or argument_type.type.reference
            else self._decompose_type(pattern, argument_type)
        )
        subpatterns = (
            pattern.arguments
            if isinstance(pattern, TemplateId)
            else getattr(pattern, "operands", ())
        )
        return components is not None and self.match_all(subpatterns, components, position)

    def match_all(
        self,
        patterns: Sequence[Expression],
        arguments: Sequence[Lazy],
        position: tuple[int, ...] = (),
    ) -> bool:
        """Return whether `arguments` match `patterns`; the last may be a pack expansion."""
        last_pattern, last_index = patterns[-1] if patterns else None, len(patterns) - 1
        if isinstance(last_pattern, OperatorExpression) and last_pattern.symbol == "...":
            return (
                len(arguments) >= last_index
                and self.match_all(patterns[:-1], arguments[:last_index], position)
                and self.match_pack(
                    last_pattern.operands[0], arguments[last_index:], (*position, last_index)
                )
            )
        # a fixed argument count is more specialized than a pack
        self.fixed_positions.add((*position, -1))
        pairs = enumerate(zip(patterns, arguments, strict=False))
        return len(patterns) == len(arguments) and all(
            self.match_pattern(*pair, (*position, index)) for index, pair in pairs
        )

    def match_pack(
        self, pattern: Expression, arguments: Sequence[Lazy], position: tuple[int, ...]
    ) -> bool:
        """Return whether all `arguments` match `pattern`, as in `Int<Ns>...`, and bind its names to
        packs.
        """
        names = find_deducible_names(pattern) & self.parameters
        if names & self.bindings.keys():
            raise LayoutError(
                "unsupported template argument pattern: a parameter pack occurs twice"
            )
        matches = [
            TemplateMatch(
                self.interpreter, self.scope, self.parameters, fixed_positions=self.fixed_positions
            )
            for _ in arguments
        ]
        if not all(
            submatch.match_pattern(pattern, argument, position)
            for submatch, argument in zip(matches, arguments, strict=True)
        ):
            return False
        if any(submatch.deferred_checks for submatch in matches):
            raise LayoutError(
                "unsupported template argument pattern: a non-deduced context in a pack expansion"
            )
        self.bindings |= {
            name: make_pack([submatch.bindings[name] for submatch in matches]) for name in names
        }
        return True

    def check_deferred(self, scope: Scope) -> bool:
        """Return whether the `deferred_checks` match, given the template arguments in `scope`."""
        evaluate = self.interpreter.evaluate_expression
        return all(
            is_same_cpp_type(self.interpreter, evaluate(pattern, scope), argument)
            for pattern, argument in self.deferred_checks
        )

    def _decompose_type(self, pattern: Expression, argument_type: Value) -> list[Lazy] | None:
        """Return the components of `argument_type` if it has the form of `pattern`, else None."""
        payload = argument_type.payload
        if isinstance(pattern, OperatorExpression):
            return _decompose_pointer(argument_type, pattern.symbol)
        assert isinstance(pattern, TemplateId)
        name, template = (
            get_unqualified_name(pattern),
            self.interpreter.evaluate_expression(pattern.template, self.scope).payload,
        )
        overload_set = template.overload_set if isinstance(template, Scope) else template
        if isinstance(overload_set, OverloadSet) and overload_set.structs:
            is_instance = (
                isinstance(payload, Scope)
                and payload.overload_set is overload_set
                and not argument_type.type.element
            )
            return expand_packs(payload.template_arguments) if is_instance else None  # type: ignore[attr-defined]
        if name == "array" and isinstance(payload, ArrayType):
            return _decompose_pointer(argument_type, "array") if payload.is_std_array else None
        if name not in CUTE_TYPES or isinstance(overload_set, OverloadSet):
            raise LayoutError(f"template argument deduction from {name} is not supported")
        return self._decompose_cute_type(name, argument_type, len(pattern.arguments))

    def _decompose_cute_type(
        self, name: str, argument_type: Value, argument_count: int
    ) -> list[Lazy] | None:
        """Return the template arguments of `argument_type` if it is CuTe's `name`, else None."""
        payload, layout = argument_type.payload, get_layout(argument_type.payload)
        is_tensor = isinstance(payload, Tensor) and not payload.pointer.is_placeholder
        components: Sequence[Value] = ()
        members: Sequence[str] = ()
        if name in TUPLE_TYPES and isinstance(payload, tuple):
            return [
                Lazy.from_outcome(get_value_type(component))
                for component in get_tuple_items(argument_type)
            ]
        if name in ("Int", "C") and type(payload) is int:
            return [Lazy.from_outcome(to_dynamic(argument_type))]
        if name == "Swizzle" and isinstance(payload, Swizzle):
            components = [
                make_value(component).inherit_notes([argument_type])
                for component in (payload.bits, payload.base, payload.shift)
            ]
        elif name == "Tensor" and is_tensor:
            members = ("data", "layout")
        elif name == "ComposedLayout" and layout and layout.swizzle and not is_tensor:
            members = ("inner", "offset", "outer")
        elif name == "Layout" and isinstance(payload, Layout) and not payload.swizzle:
            members = ("shape", "stride")
        components = components or [
            self.interpreter.evaluate_node(make_member_node(argument_type, member))
            for member in members
        ]
        if components and argument_count < len(components):
            raise LayoutError(
                f"unsupported template argument pattern: it omits arguments of {name}"
            )
        return [Lazy.from_outcome(get_value_type(component)) for component in components] or None


def _decompose_pointer(argument_type: Value, symbol: str) -> list[Lazy] | None:
    """Return the element type of a pointer or array type, or None for another type.

    If `symbol` is "array", the element count follows it.
    """
    payload = argument_type.payload
    if isinstance(payload, ArrayType):
        return [payload.element, Lazy.from_outcome(to_dynamic(make_value(payload.length)))][
            : 2 if symbol == "array" else 1
        ]
    if isinstance(payload, Scope) and argument_type.type.element:
        return [Lazy.from_outcome(argument_type.with_type(argument_type.type.element))]
    if isinstance(payload, Pointer) and (symbol == "array" or not payload.dtype):
        raise LayoutError("the element type of a pointer or array argument is unknown")
    is_raw = isinstance(payload, Pointer) and payload.space == "generic"
    return (
        [
            Lazy.from_outcome(
                make_value(payload.dtype).with_type(argument_type.type.element or TypeInfo())  # type: ignore[attr-defined]
            )
        ]
        if is_raw
        else None
    )


def select_most_specialized[Candidate](
    matches: Sequence[tuple[TemplateMatch, Candidate]],
) -> list[tuple[TemplateMatch, Candidate]]:
    """Return the `matches` that fix every position that any of them fixes.

    C++ requires that there is exactly one.
    """

    def is_fixed(match: TemplateMatch, position: tuple[int, ...]) -> bool:
        enclosing_subtrees = ((*position[:end], ENTIRE_SUBTREE) for end in range(len(position) + 1))
        return position in match.fixed_positions or not match.fixed_positions.isdisjoint(
            enclosing_subtrees
        )

    positions = {position for match, _ in matches for position in match.fixed_positions}
    return [
        candidate
        for candidate in matches
        if all(is_fixed(candidate[0], position) for position in positions)
    ]
