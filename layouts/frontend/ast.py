"""The AST that both parsers build, for the subset of C++ and Python that layout code uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, cast

from layouts.core.findings import Finding, Span


@dataclass(frozen=True, eq=False)
class Expression:
    """The base class of expression nodes, which compare by identity. A C++ type is one too."""


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    """A literal."""

    value: int | float | str | None
    type: str = ""  # such as `u32`. The Python parser sets it only for `bool`


@dataclass(frozen=True, eq=False)
class Identifier(Expression):
    """An unqualified name.

    The empty name denotes everything external to the program, and `::` its global scope.
    """

    text: str


@dataclass(frozen=True, eq=False)
class MemberAccess(Expression):
    """A member access or a qualified name: `owner.name` or `owner::name`."""

    owner: Expression
    name: str


@dataclass(frozen=True, eq=False)
class TemplateId(Expression):
    """A template name with its arguments: `template<arguments>`."""

    template: Expression
    arguments: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class CallExpression(Expression):
    """A function call. In `keywords`, a `**` argument has an empty name.

    The execution configuration of a CUDA launch is stored in `keywords` too.
    """

    function: Expression
    arguments: tuple[Expression, ...]
    keywords: tuple[tuple[str, Expression], ...] = ()


@dataclass(frozen=True, eq=False)
class OperatorExpression(Expression):
    """The operator `symbol` applied to `operands`.

    Besides the usual symbols there are `?:`, `[]`, `,`, `...` for unpacking, and `ptr` for a
    pointer type. Each language's interpreter has a table of the symbols that are specific to it.
    """

    symbol: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Assignment(Expression):
    """An assignment. For a compound one, `symbol` is the operator, such as the `+` of `+=`.

    One that `is_postfix`, such as `n++`, evaluates to the old value of `target`.
    """

    target: Expression
    value: Expression
    symbol: str = ""
    is_postfix: bool = False


@dataclass(frozen=True, eq=False)
class UnsupportedExpression(Expression):
    """A construct that is not interpreted, for `reason`.

    It may evaluate and modify its `subexpressions`, and may assign to its `assigned_names`.
    """

    reason: str
    subexpressions: tuple[Expression, ...] = ()
    assigned_names: tuple[str, ...] = ()


class Parameter(NamedTuple):
    """A function or template parameter, or the result of any other declarator.

    `type` excludes the top-level `const` and `&`. `kind` is "variadic" for a parameter pack or
    `*args`, "keyword" for a keyword-only parameter, and "keywords" for `**kwargs`.
    """

    name: str
    type: Expression | None = None
    default: Expression | None = None
    kind: Literal["positional", "variadic", "keyword", "keywords"] = "positional"
    reference: str = ""  # "&", "&&" or empty
    is_constant: bool = False


class LambdaCaptures(NamedTuple):
    """The capture list of a C++ lambda.

    `explicit` defines the named copies and the init-captures. If it `is_default_copy`, as `[=]` is,
    every other variable is copied too, except those that are captured `by_reference`.
    """

    explicit: tuple[DefinitionStatement, ...] = ()
    is_default_copy: bool = False
    by_reference: frozenset[str] = frozenset()
    is_mutable: bool = False


@dataclass(frozen=True, eq=False)
class FunctionDefinition(Expression):
    """A function, a lambda or a comprehension.

    `specialization_arguments` is None unless it specializes a template. All `constraints` must be
    true for it to take part in overload resolution.
    """

    name: str
    span: Span
    parameters: tuple[Parameter, ...]
    body: tuple[Statement, ...]
    template_parameters: tuple[Parameter, ...] = ()
    specialization_arguments: tuple[Expression, ...] | None = None
    return_type: Parameter = Parameter("")  # noqa: RUF009 - it is immutable
    constraints: tuple[Expression, ...] = ()
    # The spelling of each parameter's type, then that of the template head and the qualifiers. A
    # declaration and its definition have the same signature.
    signature: tuple[str, ...] = ()
    member_initializers: tuple[tuple[str, tuple[Expression, ...]], ...] = ()  # of a constructor
    captures: LambdaCaptures = LambdaCaptures()  # noqa: RUF009
    locals: frozenset[str] = frozenset()  # in Python, the names that are local throughout its body
    globals: frozenset[str] = frozenset()
    nonlocals: frozenset[str] = frozenset()
    # A comprehension is a function that is called immediately. Calling a generator does not execute
    # its body.
    kind: Literal["function", "virtual", "comprehension", "generator"] = "function"


@dataclass(frozen=True, eq=False)
class StructDefinition(Expression):
    """A struct or a class. `fields` names its non-static data members, in declaration order.

    `specialization_arguments` is None unless it specializes a template.
    """

    name: str
    span: Span
    bases: tuple[Expression, ...]
    body: tuple[Statement, ...]
    template_parameters: tuple[Parameter, ...] = ()
    specialization_arguments: tuple[Expression, ...] | None = None
    fields: tuple[str, ...] = ()
    is_simple: bool = True  # it has no destructor, bit-field, metaclass or similar feature
    constraints: tuple[Expression, ...] = ()
    alignment: Expression | None = None
    opcode: str = ""  # of the first data-movement instruction in its inline PTX


@dataclass(frozen=True, eq=False)
class TemplateDefinition(Expression):
    """An alias template or a variable template, whose value is `body`."""

    template_parameters: tuple[Parameter, ...]
    body: Expression
    specialization_arguments: tuple[Expression, ...] | None = None
    constraints: tuple[Expression, ...] = ()


@dataclass(frozen=True, eq=False)
class DefinitionStatement:
    """A statement that binds `name` to `value`.

    For the kind "assignment", `value` is the assignment itself. "static" is a variable that other
    calls or threads share, and "field" is a non-static data member. A name that is only "declared"
    is defined by another statement. "out_of_line" is a static member that is defined outside its
    struct, which is not interpreted.

    Only a statement that `is_listed` can become an entry of a scan.
    """

    name: str
    value: Expression | None
    span: Span
    type: Expression | None = None
    kind: Literal[
        "variable", "assignment", "type", "static", "field", "declared", "out_of_line"
    ] = "variable"
    is_listed: bool = True
    is_constant: bool = False
    reference: str = ""
    alignment: Expression | None = None  # only for a field


@dataclass(frozen=True, eq=False)
class IfStatement:
    """A statement that executes `then_body` if `condition` is true, and else `else_body`."""

    condition: Expression
    then_body: tuple[Statement, ...]
    else_body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True, eq=False)
class BlockStatement:
    """A compound statement, which has its own scope."""

    body: tuple[Statement, ...]
    span: Span
    is_switch: bool = False  # a `break` exits it


@dataclass(frozen=True, eq=False)
class LoopStatement:
    """A loop that repeats while `control_expression` is true, or iterates over its items.

    It does the latter if it has an `item_name`, to which each item is bound. `bindings` then
    assigns the loop's `variables` from the item. `increment` ends each iteration, and `else_body`
    is Python's `else` clause. `is_pretest` is false for a `do` loop.
    """

    control_expression: Expression
    body: tuple[Statement, ...]
    span: Span
    item_name: str | None = None
    bindings: tuple[Statement, ...] = ()
    variables: tuple[str, ...] = ()
    increment: tuple[Statement, ...] = ()
    else_body: tuple[Statement, ...] = ()
    is_pretest: bool = True


@dataclass(frozen=True, eq=False)
class TryStatement:
    """A `try` statement.

    Any prefix of `body` may have executed before one of the `handlers` does.
    """

    body: tuple[Statement, ...]
    handlers: tuple[tuple[Statement, ...], ...]
    span: Span


@dataclass(frozen=True, eq=False)
class NamespaceDefinition:
    """A named C++ namespace, or the scope of an enumeration."""

    name: str
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class UsingDirective:
    """A `using namespace` or `using enum` statement."""

    namespace: Expression


@dataclass(frozen=True, eq=False)
class SimpleStatement:
    """An expression statement, an assertion or a jump.

    `text` is the source text of an assertion's condition.
    """

    kind: Literal["return", "assert", "expression", "break", "continue", "raise"]
    value: Expression
    span: Span
    text: str = ""


type Statement = (
    DefinitionStatement
    | IfStatement
    | BlockStatement
    | LoopStatement
    | TryStatement
    | NamespaceDefinition
    | UsingDirective
    | SimpleStatement
)
_NODE_TYPES = (
    Expression,
    DefinitionStatement,
    IfStatement,
    BlockStatement,
    LoopStatement,
    TryStatement,
    NamespaceDefinition,
    UsingDirective,
    SimpleStatement,
)
CONSTRUCTOR = "$new"
NONE_LITERAL = Constant(None)
TRUE, FALSE = Constant(1, "bool"), Constant(0, "bool")


def make_external_path(*path: str) -> Expression:
    """Return an expression for the external name `path`, which the program cannot shadow."""
    return functools.reduce(MemberAccess, path, cast(Expression, Identifier("")))


def get_unqualified_name(expression: Expression | None) -> str:
    """Return the last component of the name `expression`, or "" if it is not a name.

    For `cute::Layout<...>` that is `Layout`.
    """
    if isinstance(expression, TemplateId):
        return get_unqualified_name(expression.template)
    return (
        expression.name if isinstance(expression, MemberAccess) else getattr(expression, "text", "")
    )


def iter_nodes(tree: object) -> Iterator[object]:
    """Yield every statement and expression in `tree`, including `tree` itself."""
    stack = [tree]
    while stack:
        if isinstance(node := stack.pop(), _NODE_TYPES):
            stack += vars(node).values()
            yield node
        elif isinstance(node, tuple):
            stack += node


@functools.lru_cache(maxsize=1 << 14)
def collect_identifiers(tree: object) -> frozenset[str]:
    """Return the unqualified names and the member names that occur in `tree`."""
    identifiers: set[str] = set()
    for node in iter_nodes(tree):
        if isinstance(node, Identifier | MemberAccess):
            identifiers.add(get_unqualified_name(node))
        elif isinstance(node, UnsupportedExpression):
            identifiers.update(node.assigned_names)
    return frozenset(identifiers)


@functools.lru_cache(maxsize=1 << 14)
def collect_unqualified_names(tree: object) -> frozenset[str]:
    """Return the text of every `Identifier` in `tree`. Member names are not included."""
    return frozenset(node.text for node in iter_nodes(tree) if isinstance(node, Identifier))


@functools.lru_cache(maxsize=1 << 14)
def collect_definitions(tree: object) -> tuple[FunctionDefinition | StructDefinition, ...]:
    """Return the functions and structs that are defined anywhere in `tree`."""
    return tuple(
        node for node in iter_nodes(tree) if isinstance(node, FunctionDefinition | StructDefinition)
    )


@functools.lru_cache(maxsize=4096)
def collect_assigned_names(tree: object) -> frozenset[str]:
    """Return the variables, and the attributes as `self.name`, that `tree` directly assigns."""
    assigned_names: set[str] = set()
    for node in iter_nodes(tree):
        match node:
            case Assignment(target=Identifier(text=name)):
                assigned_names.add(name)
            case Assignment(target=MemberAccess(owner=Identifier(text="self"), name=name)):
                assigned_names.add(f"self.{name}")
    return frozenset(assigned_names)


@dataclass(frozen=True)
class ParsedProgram:
    """The statements of `file` and its includes, with an expression parser for its language.

    `uses_architecture` is whether preprocessing depended on the compute capability. `findings`
    reports the missing includes.
    """

    file: str | None
    statements: tuple[Statement, ...]
    parse_expression: Callable[[str], Expression]
    included_files: tuple[Path, ...] = ()
    uses_architecture: bool = False
    findings: tuple[Finding, ...] = ()
