"""Scopes, and the values that exist only in programs: functions, objects and containers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from layouts.frontend.ast import (
    DefinitionStatement,
    FunctionDefinition,
    SimpleStatement,
    StructDefinition,
    TemplateDefinition,
)
from layouts.frontend.interpreter.lazy_values import Lazy, LazyDeclaration, Variable
from layouts.sheets.values import TypeInfo

type KeywordArguments = Sequence[tuple[str, Lazy]]
type Definition = FunctionDefinition | StructDefinition | TemplateDefinition


@dataclass(eq=False)
class Scope:
    """A table of variables. Structs, objects and arrays are scopes too.

    `path` is the qualified name; a block has that of its function. The `parent` of an object is its
    struct.
    """

    path: tuple[str, ...] = ()
    parent: Scope | None = None
    kind: Literal["namespace", "function", "block", "struct", "members", "object", "array"] = (
        "namespace"
    )
    created_time: int = 0
    variables: dict[str, Variable] = field(default_factory=dict)
    # declarations made in outer scopes after this time are not visible from here
    visibility_cutoff: int | None = None
    function: FunctionDefinition | None = None
    struct: StructDefinition | None = None
    overload_set: OverloadSet | None = None  # the definitions of which a C++ struct is an instance
    bases: list[Lazy] = field(default_factory=list)
    # the time and the namespace of each `using namespace`
    using_directives: list[tuple[int, Scope]] = field(default_factory=list)
    # the value that each member statement declares
    members: dict[DefinitionStatement | SimpleStatement, Lazy] = field(default_factory=dict)
    # if the scope is a template instance
    template_arguments: list[Lazy] = field(default_factory=list)
    # the declared qualifiers of its variables
    qualifiers: dict[str, TypeInfo] = field(default_factory=dict)
    traits: set[str] = field(default_factory=set)  # such as "dataclass"

    def __str__(self) -> str:
        return "::".join(self.path) or f"an {self.kind}"

    @property
    def is_cute(self) -> bool:
        return self.path[:1] in (("cute",), ("cutlass",))

    @property
    def is_object(self) -> bool:
        return self.kind in ("object", "array")

    def iter_enclosing(self) -> Iterator[Scope]:
        """Yield this scope and then each enclosing scope, innermost first."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def iter_known_bases(self) -> Iterator[Scope]:
        """Yield the direct base classes that evaluate to a `Scope`."""
        bases = (
            base.resolve_declaration() if isinstance(base, LazyDeclaration) else base
            for base in self.bases
        )
        return (base.payload for base in bases if isinstance(base.payload, Scope))


@dataclass(eq=False)
class OverloadSet:
    """The definitions of one name: a function's overloads, or a struct and its specializations.

    `definition_scopes` maps each definition to the scope in which it looks up nonlocal names.
    """

    definition_scopes: dict[Definition, Scope]
    created_time: int = 0
    template_arguments: tuple[Lazy, ...] = ()  # the explicit arguments of a function template
    receiver: Lazy | None = None  # the `self` of a method
    decorator: str = ""  # the decorator that determines how it is bound, such as "property"
    traits: set[str] = field(default_factory=set)  # such as "cached"
    defaults: dict[str, Lazy] = field(default_factory=dict)
    instances: dict[object, Lazy] = field(default_factory=dict)
    # declarations that have no body yet
    forward_declarations: set[Definition] = field(default_factory=set)
    # the forward declaration of each definition
    first_declarations: dict[Definition, Definition] = field(default_factory=dict)
    # when each definition was first declared
    declaration_times: dict[Definition, int] = field(default_factory=dict)

    @property
    def first_definition(self) -> Definition:
        return next(iter(self.definition_scopes))

    @property
    def functions(self) -> list[FunctionDefinition]:
        return [
            definition
            for definition in self.definition_scopes
            if isinstance(definition, FunctionDefinition)
        ]

    @property
    def structs(self) -> list[StructDefinition]:
        return [
            definition
            for definition in self.definition_scopes
            if isinstance(definition, StructDefinition)
        ]

    def __str__(self) -> str:
        return getattr(self.first_definition, "name", "") or "a function"


@dataclass(frozen=True)
class ExternalName:
    """A name that the file does not define: a library's, or one that the user must supply."""

    path: tuple[str, ...]
    template_arguments: tuple[Lazy, ...] | None = None
    owner: Lazy | None = None  # the value of which this is a member
    # a parameter or variable with no value, even if a library has the same name
    is_unknown: bool = False
    cause: str = ""  # why it has no value
    is_runtime: bool = False  # a variable, or a member of one, that gets its value at run time
    # the object that may inherit this member from a class in another file
    derived_object: Scope | None = None

    def __str__(self) -> str:
        return ".".join(self.path)

    @property
    def is_bare(self) -> bool:
        """Whether the name has neither an `owner` nor template arguments."""
        return self.owner is None and self.template_arguments is None


@dataclass(frozen=True, eq=False)
class ItemSequence:
    """A sequence of values, some of which may be unknown.

    `keys` holds the keys of a dictionary or the field names of a record.
    """

    kind: Literal["tuple", "list", "dict", "set", "range", "pack", "braces"]
    items: tuple[Lazy, ...]
    keys: tuple[Lazy, ...] = ()
    struct: Scope | None = None  # the class of a named tuple
    name: str = ""

    def __str__(self) -> str:
        return "a braced list" if self.kind == "braces" else f"a {self.kind}"


@dataclass(frozen=True)
class MutableContainer:
    """A Python list or dictionary. All aliases share `variable`, which holds its `ItemSequence`."""

    variable: Variable
    kind: Literal["list", "dict"]

    def __str__(self) -> str:
        return f"a {self.kind}"


@dataclass(frozen=True)
class VariableAddress:
    """A pointer or reference to `variable`."""

    variable: Variable

    def __str__(self) -> str:
        return f"the address of {self.variable.name}"


@dataclass(frozen=True, eq=False)
class NativeObject:
    """A callable or an iterator that the language itself builds from the `captured` values."""

    captured: tuple[Lazy, ...]
    call: Callable[[Sequence[Lazy], KeywordArguments], Lazy] | None = None
    iterate: Callable[[], Iterator[Lazy]] | None = None
    get_member: Callable[[str], Lazy] | None = None
    set_member: Callable[[str, Lazy], None] | None = None
    callbacks: tuple[Lazy, ...] = ()  # the functions that it calls for each item
    yields_integers: bool = False
    is_single_pass: bool = False  # iteration exhausts it

    def __str__(self) -> str:
        return "an iterator" if self.iterate else "a function"


# Values of these types are tracked as each statement executes, so a Lazy must never defer one.
EAGER_TYPES = (Scope, OverloadSet, ItemSequence, MutableContainer, VariableAddress, NativeObject)


def collect_references(lazy: Lazy) -> frozenset[object]:
    """Return the variables, objects and functions that are directly reachable from `lazy`."""
    nested: Sequence[Lazy] = ()
    match payload := lazy.payload:
        case MutableContainer() | VariableAddress():
            return frozenset([payload.variable])
        case Scope() if payload.is_object:
            return frozenset([payload])
        case OverloadSet() if payload.functions:
            return frozenset([payload])
        case ItemSequence():
            nested = (*payload.items, *payload.keys)
        case NativeObject():
            nested = payload.captured
        case ExternalName(owner=Lazy() as owner):
            nested = (owner,)
    return lazy.references.union(*map(collect_references, nested)) if nested else lazy.references


def copy_with_aliases(lazy: Lazy, sources: Sequence[Lazy]) -> Lazy:
    """Return a copy of `lazy` that may alias any of `sources`, or a part of one.

    The copy has the outcome of `lazy`, which is typically unknown, and the references of all of
    them.
    """
    copy = lazy.copy_outcome()
    copy.references = lazy.references.union(*map(collect_references, sources))
    copy.may_be_layout = any(source.may_be_layout for source in (lazy, *sources))
    return copy
