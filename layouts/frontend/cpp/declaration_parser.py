"""Conversion of C++ declarations to the AST: variables, functions, structs and templates."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tree_sitter import Node

from layouts.core.findings import Span
from layouts.frontend.ast import (
    CONSTRUCTOR,
    NONE_LITERAL,
    CallExpression,
    Constant,
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    Identifier,
    LambdaCaptures,
    MemberAccess,
    NamespaceDefinition,
    OperatorExpression,
    Parameter,
    Statement,
    StructDefinition,
    TemplateDefinition,
    TemplateId,
    UnsupportedExpression,
    get_unqualified_name,
    iter_nodes,
)
from layouts.frontend.cpp.expression_parser import (
    AUTO,
    CppExpressionParser,
    build_qualified_type,
    make_unsupported,
)
from layouts.frontend.cpp.parse_tree import (
    find_declarator_id,
    get_node_text,
    get_specifiers,
    has_direct_error,
    list_declarators,
    require_field,
)

STRUCT_NODE_TYPES = ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier")
# With any of these features, the values of its fields do not fully describe an object.
_COPY_OPCODE_PATTERN = re.compile(
    r'"[^"\n]*?(?<![\w.])((?:(?:ld|st|mov)matrix|cp|ld|st|shfl|red|atom|multimem|tcgen05)\.[\w.]+)'
)
_COMPLEX_STRUCT_PATTERN = re.compile(
    r"\b(virtual|mutable|volatile|friend|union)\b|~\s*\w+\s*\(|operator\s*(=\s*\(|\w)"
)


class TemplateHead(NamedTuple):
    """A `template <...>` clause. `text` is its parameter list without whitespace."""

    parameters: tuple[Parameter, ...]
    constraints: tuple[Expression, ...]
    text: str


def _extract_sfinae_constraints(*types: Expression | None) -> tuple[Expression, ...]:
    """Return the `enable_if` conditions that must be true for `types` to be well-formed.

    An overload with a false condition is discarded. Another type whose substitution may fail yields
    an unsupported condition.
    """
    constraints: list[Expression] = []
    for node in iter_nodes(types):
        if isinstance(node, TemplateId) and get_unqualified_name(node).startswith("enable_if"):
            constraints += node.arguments[:1]
    may_fail_substitution = any(
        isinstance(type_expression, MemberAccess)
        or getattr(type_expression, "symbol", "") == "decltype"
        for type_expression in types
    )
    return (
        (
            *constraints,
            UnsupportedExpression("unsupported SFINAE condition in an overload's signature"),
        )
        if may_fail_substitution and not constraints
        else (*constraints,)
    )


def _is_independent_name(expression: Expression | None, parameters: Sequence[Parameter]) -> bool:
    """Return whether `expression` is a qualified name, such as `GMMA::Major`, that involves none of
    `parameters`, so that its substitution cannot fail.
    """
    while isinstance(expression, MemberAccess):
        expression = expression.owner
    return isinstance(expression, Identifier) and all(
        expression.text != parameter.name for parameter in parameters
    )


def _is_block_scope(node: Node) -> bool:
    """Return whether the declaration `node` is inside a function body."""
    nonlocal_parents = (
        "declaration_list",
        "field_declaration_list",
        "template_declaration",
        "translation_unit",
    )
    return node.parent is not None and node.parent.type not in nonlocal_parents


def _get_type_spelling(node: Node) -> str:
    """Return the text of the parameter `node` without its name, default and whitespace."""
    name = get_node_text(find_declarator_id(node.child_by_field_name("declarator")))
    return "".join(
        re.sub(rf"\b{re.escape(name)}\s*$", "", get_node_text(node).partition("=")[0]).split()
    )


class CppDeclarationParser(CppExpressionParser):
    """Converts the parse tree of a declaration to statements."""

    @abstractmethod
    def get_span(self, node: Node) -> Span: ...

    @abstractmethod
    def find_alignment(self, first_node: Node, last_node: Node) -> Expression | None:
        """Return the `alignas` operand on the lines from `first_node` to `last_node`, or None."""

    @abstractmethod
    def parse_body(self, node: Node | None) -> tuple[Statement, ...]:
        """Return the statements of `node`, which is a statement, a list of them or None."""

    @abstractmethod
    def parse_function_body(self, node: Node | None) -> tuple[Statement, ...]:
        """Return the statements of `node`, which is the body of a function or a lambda."""

    def parse_template_head(self, node: Node) -> TemplateHead:
        """Return the parameters and the constraints of the template declaration `node`."""
        parameter_list = require_field(node, "parameters")
        parameters = self._parse_parameters(parameter_list)
        types = (
            type_expression
            for parameter in parameters
            for type_expression in (
                parameter.type,
                None if parameter.type or parameter.name else parameter.default,
            )
            if not _is_independent_name(type_expression, parameters)
        )
        constraints = (
            *_extract_sfinae_constraints(
                *types,
                *(
                    parameter.default
                    for parameter in parameters
                    if isinstance(parameter.default, TemplateId)
                ),
            ),
            *self._parse_requires_clauses(node),
        )
        if parameter_list.has_error:
            constraints += (make_unsupported(""),)
        return TemplateHead(parameters, constraints, "".join(get_node_text(parameter_list).split()))

    def _parse_requires_clauses(self, node: Node) -> tuple[Expression, ...]:
        clauses = (child for child in node.children if child.type == "requires_clause")
        return tuple(
            self.reparse_expression(get_node_text(clause).removeprefix("requires"))
            for clause in clauses
        )

    def _parse_parameters(self, node: Node | None) -> tuple[Parameter, ...]:
        """Return the parameters of the function or template parameter list `node`."""
        parameters = []
        for child in node.children if node else ():
            get_field = child.child_by_field_name
            if child.type == "...":
                parameters.append(Parameter("", kind="variadic"))
            if not child.is_named or child.is_error or get_node_text(child) == "void":
                continue
            if child.type == "template_template_parameter_declaration":
                parameters += self._parse_parameters(child)[-1:]
                continue
            default = get_field("default_value") or get_field("default_type")
            names = (
                identifier
                for identifier in child.named_children
                if identifier.type == "type_identifier" and identifier != default
            )
            parameter = (
                self.parse_declarator(child, get_field("declarator"))
                if get_field("type")
                else Parameter(get_node_text(next(names, None)))
            )
            parameter_kind = "variadic" if "variadic" in child.type else "positional"
            parameters.append(
                parameter._replace(
                    default=default and self.parse_expression(default),
                    kind=parameter_kind,  # type: ignore[arg-type]
                )
            )
        return tuple(parameters)

    def _parse_callable(
        self, node: Node, declarator: Node | None, return_type: Parameter
    ) -> FunctionDefinition:
        """Return an unnamed function with the parameters of `declarator` and the body of `node`.

        A trailing return type replaces `return_type`.
        """
        parameter_list = declarator and declarator.child_by_field_name("parameters")
        for child in declarator.children if declarator else ():
            if child.type == "trailing_return_type":
                type_descriptor = child.named_children[0]
                return_type = self.parse_declarator(
                    type_descriptor, type_descriptor.child_by_field_name("declarator")
                )
        span, body = (
            self.get_span(declarator or node),
            self.parse_function_body(node.child_by_field_name("body")),
        )
        signature = (
            _get_type_spelling(parameter)
            for parameter in (parameter_list.named_children if parameter_list else ())
            if get_node_text(parameter) != "void"
        )
        return FunctionDefinition(
            "",
            span,
            self._parse_parameters(parameter_list),
            body,
            return_type=return_type,
            signature=(*signature,),
        )

    def parse_function(
        self, node: Node, outermost: Node, template_head: TemplateHead | None
    ) -> Iterator[DefinitionStatement]:
        """Yield the function definition or declaration `node`, unless it is deleted or unnamed.

        The `type` of the statement is the class or namespace that qualifies the function's name.
        """
        declarator = next(
            nested for nested in list_declarators(outermost) if nested.type == "function_declarator"
        )
        name_node = find_declarator_id(declarator)
        if name_node is None or "delete_method_clause" in (child.type for child in node.children):
            return
        owner, name, specialization_arguments = self._parse_declared_name(name_node, template_head)
        function = self._parse_callable(node, declarator, self.parse_declarator(node, outermost))
        if (
            not node.child_by_field_name("type")
            and node.parent
            and not name.startswith(("~", "operator"))
        ):
            name = CONSTRUCTOR if owner is None or get_unqualified_name(owner) == name else name
        sfinae_types = (
            parameter.type
            for parameter in function.parameters
            if parameter.default and isinstance(parameter.type, OperatorExpression)
        )
        initializers = (
            initializer
            for child in node.children
            if child.type == "field_initializer_list"
            for initializer in child.named_children
        )
        function = replace(
            function,
            name=get_node_text(name_node).partition("(")[0].rpartition("::")[2]
            if name == CONSTRUCTOR
            else name,
            template_parameters=template_head.parameters if template_head else (),
            kind="virtual" if "virtual" in get_specifiers(node) else "function",
            specialization_arguments=specialization_arguments,
            constraints=(
                *template_head.constraints,
                *_extract_sfinae_constraints(function.return_type.type, *sfinae_types),
                *self._parse_requires_clauses(declarator),
            )
            if template_head
            else (),
            signature=(
                *function.signature,
                f"{template_head and template_head.text} {sorted(get_specifiers(declarator))}",
            ),
            member_initializers=tuple(
                (
                    get_unqualified_name(self.parse_expression(initializer.named_children[0])),
                    self.parse_children(initializer.named_children[-1]),
                )
                for initializer in initializers
                if initializer.named_children
            ),
        )
        has_body = node.type == "function_definition"
        yield DefinitionStatement(
            name, function, function.span, owner, "variable" if has_body else "declared"
        )

    def _parse_declared_name(
        self, node: Node, template_head: TemplateHead | None
    ) -> tuple[Expression | None, str, tuple[Expression, ...] | None]:
        """Return the qualifier, the unqualified name and the specialization arguments of `node`."""
        specialization_arguments: tuple[Expression, ...] | None = (
            () if template_head and not template_head.parameters else None
        )
        if "operator" in get_node_text(node) or "~" in get_node_text(node):
            return None, "".join(get_node_text(node).split()), specialization_arguments
        expression = self.parse_expression(node)
        if isinstance(expression, TemplateId):
            specialization_arguments, expression = expression.arguments, expression.template
        return (
            expression.owner if isinstance(expression, MemberAccess) else None,
            get_unqualified_name(expression) or get_node_text(node),
            specialization_arguments,
        )

    def parse_lambda(self, node: Node) -> Expression:
        declarator, capture_list = (
            node.child_by_field_name("declarator"),
            require_field(node, "captures"),
        )
        explicit, by_reference = [], set()
        for capture in capture_list.named_children:
            is_by_reference = (
                get_node_text(capture).startswith("&") or get_node_text(capture.prev_sibling) == "&"
            )
            if capture.type == "lambda_capture_initializer":
                name, value = (
                    get_node_text(require_field(capture, "left")),
                    self.parse_field(capture, "right"),
                )
                explicit.append(
                    DefinitionStatement(
                        name,
                        value,
                        self.get_span(capture),
                        reference="&" if is_by_reference else "",
                    )
                )
            elif capture.type == "identifier" and is_by_reference:
                by_reference.add(get_node_text(capture))
            elif capture.type == "identifier":
                explicit.append(
                    DefinitionStatement(
                        get_node_text(capture),
                        self.parse_expression(capture),
                        self.get_span(capture),
                    )
                )
        if capture_list.has_error or re.search(r"\*\s*this", get_node_text(capture_list)):
            return make_unsupported(get_node_text(node), "unsupported lambda capture list")
        is_default_copy = bool(re.match(r"\[\s*=", get_node_text(capture_list)))
        captures = LambdaCaptures(
            (*explicit,),
            is_default_copy,
            frozenset(by_reference),
            bool(declarator and "mutable" in get_specifiers(declarator)),
        )
        template_parameters = self._parse_parameters(
            node.child_by_field_name("template_parameters")
        )
        function = self._parse_callable(node, declarator, Parameter(""))
        return replace(
            function,
            span=self.get_span(node),
            template_parameters=template_parameters,
            captures=captures,
        )

    def _parse_enumeration(self, node: Node, name: str, body: Node) -> Iterator[Statement]:
        """Yield the enumeration `name` as a namespace, whose `$base` is the underlying type.

        The enumerators of an unscoped enumeration are defined in the enclosing scope too.
        """
        base, span = node.child_by_field_name("base"), self.get_span(node)
        is_scoped = get_node_text(node.children[1]) in ("class", "struct")
        underlying_type = (
            self.parse_expression(base) if base else Identifier("int") if is_scoped else None
        )
        enumerators: list[DefinitionStatement] = []
        next_value: Expression = Constant(0, "i32")
        for child in body.named_children:
            if child.type != "enumerator":
                next_value = make_unsupported("")
                continue
            value_node, enumerator_name = (
                child.child_by_field_name("value"),
                get_node_text(require_field(child, "name")),
            )
            value = self.parse_expression(value_node) if value_node else next_value
            enumerators.append(
                DefinitionStatement(
                    enumerator_name,
                    value if underlying_type else OperatorExpression("enumerator", (value,)),
                    self.get_span(child),
                    underlying_type,
                    is_constant=True,
                )
            )
            next_value = OperatorExpression("+", (Identifier(enumerator_name), Constant(1, "i32")))
        yield from () if is_scoped else enumerators
        if not is_scoped:
            enumerators = [
                replace(enumerator, value=Identifier(enumerator.name)) for enumerator in enumerators
            ]
        base_alias = DefinitionStatement(
            "$base", underlying_type or Identifier("int"), span, kind="type"
        )
        yield NamespaceDefinition(
            name, tuple(replace(member, is_listed=False) for member in (base_alias, *enumerators))
        )

    def parse_struct(self, node: Node, template_head: TemplateHead | None) -> Iterator[Statement]:
        """Yield the definition or declaration of the struct, class, union or enumeration `node`."""
        name_node, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        owner, name, specialization_arguments = (
            self._parse_declared_name(name_node, template_head)
            if name_node
            else (None, f"${node.start_byte}", None)
        )
        if node.type == "enum_specifier":
            yield from self._parse_enumeration(node, name, body) if body else ()
            return
        clauses = (child for child in node.named_children if child.type == "base_class_clause")
        bases = (
            base
            for clause in clauses
            for base in clause.named_children
            if base.type != "access_specifier"
        )
        members = self.parse_body(body)
        fields = [
            member
            for member in members
            if isinstance(member, DefinitionStatement) and member.kind == "field"
        ]
        is_simple = not (
            node.has_error
            or _COMPLEX_STRUCT_PATTERN.search(get_node_text(node))
            or any(field.reference for field in fields)
        )
        is_simple &= not any(
            child.type == "bitfield_clause"
            for member_node in (body.children if body else ())
            for child in member_node.children
        )
        is_simple &= not re.search(
            rf"\b{re.escape(name)}\s*\(\s*(const\s+)?{re.escape(name)}\b|\bstruct\s*{{",
            get_node_text(body),
        )
        struct = StructDefinition(
            name,
            self.get_span(node),
            tuple(map(self.parse_expression, bases)),
            members,
            template_head.parameters if template_head else (),
            specialization_arguments,
            tuple(field.name for field in fields),
            is_simple,
            template_head.constraints if template_head else (),
            self.find_alignment(node, name_node or node),
            next(iter(_COPY_OPCODE_PATTERN.findall(get_node_text(body))), ""),
        )
        yield DefinitionStatement(name, struct, struct.span, owner, "type" if body else "declared")

    def parse_alias(self, node: Node, template_head: TemplateHead | None) -> DefinitionStatement:
        """Return the definition of the type alias or alias template `node`."""
        value = (
            make_unsupported(get_node_text(node).partition("=")[2])
            if has_direct_error(node)
            else self.parse_field(node, "type")
        )
        name = get_node_text(node.child_by_field_name("name"))
        return DefinitionStatement(
            name,
            TemplateDefinition(template_head.parameters, value) if template_head else value,
            self.get_span(node),
            kind="type",
        )

    def parse_declaration(
        self, node: Node, template_head: TemplateHead | None
    ) -> Iterator[Statement]:
        """Yield the struct that the declaration `node` defines, if any, and each of its
        declarators.
        """
        type_node = node.child_by_field_name("type")
        if (
            type_node
            and type_node.type in STRUCT_NODE_TYPES
            and type_node.child_by_field_name("body")
        ):
            yield from self.parse_struct(type_node, template_head)
        for child_index, declarator in enumerate(node.children):
            if node.field_name_for_child(child_index) != "declarator":
                continue
            next_indices = range(child_index + 1, min(child_index + 3, node.child_count))
            defaults = (
                node.children[index]
                for index in next_indices
                if node.field_name_for_child(index) == "default_value"
            )
            initializer = next(defaults, None) or declarator.child_by_field_name("value")
            innermost = list_declarators(declarator)[-2:][0]
            if innermost.type == "function_declarator" and node.type != "type_definition":
                yield from self._parse_function_declarator(node, declarator, template_head)
            else:
                yield from self._parse_variable(
                    node,
                    declarator,
                    self._parse_initializer(node, declarator, initializer),
                    template_head,
                )

    def _parse_function_declarator(
        self, node: Node, declarator: Node, template_head: TemplateHead | None
    ) -> Iterator[DefinitionStatement]:
        """Yield the function that `declarator` declares or, at block scope, the variable.

        Inside a function, `int n(m);` is treated as a variable definition.
        """
        parameter_list = declarator.child_by_field_name("parameters")
        call = (
            self.reparse_expression(f"f{get_node_text(parameter_list)}")
            if _is_block_scope(node) and parameter_list
            else None
        )
        if isinstance(call, CallExpression) and call.arguments:
            yield from self._parse_variable(
                node, declarator, OperatorExpression("parentheses", call.arguments), template_head
            )
        elif not _is_block_scope(node):
            yield from self.parse_function(node, declarator, template_head)

    def _parse_initializer(
        self, node: Node, declarator: Node, initializer: Node | None
    ) -> Expression | None:
        """Return the expression for `initializer`, or None if the declarator has none."""
        if has_direct_error(node) or has_direct_error(declarator):
            return replace(make_unsupported(get_node_text(node)), assigned_names=())
        if initializer is not None and initializer.type == "argument_list":
            return OperatorExpression("parentheses", self.parse_children(initializer))
        return initializer and self.parse_expression(initializer)

    def _parse_variable(
        self,
        node: Node,
        declarator: Node,
        value: Expression | None,
        template_head: TemplateHead | None,
    ) -> Iterator[DefinitionStatement]:
        """Yield the variable, field, typedef or variable template that `declarator` defines."""
        declared, specifiers, span = (
            self.parse_declarator(node, declarator),
            get_specifiers(node),
            self.get_span(declarator),
        )
        if node.type == "type_definition":
            yield DefinitionStatement(
                declared.name,
                build_qualified_type(declared) if value is None else value,
                span,
                kind="type",
            )
            return
        name_node, owner, name = find_declarator_id(declarator), None, declared.name
        if name_node and (template_head or name_node.type == "qualified_identifier"):
            owner, name, specialization_arguments = self._parse_declared_name(
                name_node, template_head
            )
            if template_head and owner is None:
                value = OperatorExpression(
                    "copy_initialize", (declared.type or AUTO, value or NONE_LITERAL)
                )
                yield DefinitionStatement(
                    name,
                    TemplateDefinition(
                        template_head.parameters,
                        value,
                        specialization_arguments,
                        template_head.constraints,
                    ),
                    span,
                )
                return
        is_shared = bool(
            specifiers
            & {"static", "extern", "__shared__", "__constant__", "thread_local", "volatile"}
        )
        kind: Literal["field", "static", "variable"] = (
            "field"
            if node.type == "field_declaration" and "static" not in specifiers
            else "static"
            if is_shared
            else "variable"
        )
        if owner is not None:  # defined outside its struct, so the user must supply the value
            yield DefinitionStatement(
                name, None, span, owner if template_head else None, "out_of_line", is_listed=False
            )
            return
        if (
            value is None and specifiers & {"extern", "__shared__", "__constant__"}
        ) or "volatile" in specifiers:
            value = OperatorExpression("uninitialized", () if value is None else (value,))
        statement = DefinitionStatement(
            name,
            value,
            span,
            declared.type,
            kind,
            kind != "field",
            declared.is_constant,
            declared.reference,
            self.find_alignment(node, declarator) if kind == "field" else None,
        )
        yield from self._expand_structured_binding(statement, list_declarators(declarator)[-1])

    def _expand_structured_binding(
        self, statement: DefinitionStatement, declarator: Node
    ) -> Iterator[DefinitionStatement]:
        """Yield `statement` or, for a structured binding, a hidden variable and then each name."""
        if declarator.type != "structured_binding_declarator":
            yield statement
            return
        hidden_name = f"${declarator.start_byte}"
        yield replace(statement, name=hidden_name, is_listed=False)
        for index, name in enumerate(declarator.named_children):
            item = OperatorExpression("item", (Identifier(hidden_name), Constant(index, "i32")))
            yield replace(statement, name=get_node_text(name), value=item, type=None)
