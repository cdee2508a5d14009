"""Conversion of preprocessed C++ or CUDA source to AST statements, using tree-sitter."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from tree_sitter import Node

from layouts.core.findings import Span
from layouts.frontend.ast import (
    FALSE,
    NONE_LITERAL,
    TRUE,
    Assignment,
    BlockStatement,
    Constant,
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    Identifier,
    IfStatement,
    LoopStatement,
    NamespaceDefinition,
    OperatorExpression,
    SimpleStatement,
    Statement,
    StructDefinition,
    TemplateDefinition,
    TryStatement,
    UnsupportedExpression,
    UsingDirective,
    get_unqualified_name,
)
from layouts.frontend.cpp.declaration_parser import (
    STRUCT_NODE_TYPES,
    CppDeclarationParser,
    TemplateHead,
)
from layouts.frontend.cpp.expression_parser import make_unsupported
from layouts.frontend.cpp.parse_tree import (
    build_parse_tree,
    get_node_text,
    has_direct_error,
    list_declarators,
    require_field,
)
from layouts.frontend.cpp.preprocessor import PreprocessedSource, UnresolvedConditional

_LIST_NODE_TYPES = (
    "compound_statement",
    "declaration_list",
    "field_declaration_list",
    "translation_unit",
)
_WRAPPER_NODE_TYPES = (
    "linkage_specification",
    "attributed_statement",
    "else_clause",
    "init_statement",
)
_DECLARATION_NODE_TYPES = ("declaration", "field_declaration", "type_definition")
_LEAF_NODE_TYPES = (
    *_DECLARATION_NODE_TYPES,
    "alias_declaration",
    "return_statement",
    "static_assert_declaration",
    "enum_specifier",
)
_JUMP_KIND_BY_KEYWORD: dict[str, Literal["return", "break", "continue", "raise"]] = {
    "return": "return",
    "break": "break",
    "continue": "continue",
    "throw": "raise",
}
_IGNORED_NODE_TYPES = (
    "access_specifier",
    "attribute_declaration",
    "string_literal",
    "concept_definition",
    "template_instantiation",
    "friend_declaration",
)


@functools.lru_cache(maxsize=256)  # a new template argument does not change `source`
def parse_cpp(
    source: PreprocessedSource,
    file: str | None,
    included_statements: tuple[tuple[Statement, ...], ...] = (),
) -> tuple[Statement, ...]:
    """Return the statements of the preprocessed `source` of `file`.

    `included_statements` holds those of each `#include` that remains in `source`, by index.
    """
    return _CppParser(source, file, included_statements).parse_body(build_parse_tree(source.text))


def parse_cpp_expression(text: str) -> Expression:
    """Parse `text` as an expression or else as a type, or return an `UnsupportedExpression`."""
    expression = _parse_declared_value(f"auto x = {text};") or _parse_declared_value(
        f"using x = {text};"
    )
    return expression or UnsupportedExpression(f"{text[:60]} is not a C++ expression")


def _parse_declared_value(declaration: str) -> Expression | None:
    """Return the initializer or aliased type of `declaration`, if it is a single definition."""
    tree = build_parse_tree(declaration)
    match (
        ()
        if tree.has_error
        else _CppParser(PreprocessedSource(declaration), None, ()).parse_body(tree)
    ):
        case [DefinitionStatement(value=value)]:
            return value
    return None


def _build_disjunction(conditions: Sequence[Expression]) -> Expression:
    """Return `conditions` joined by `||`, or `FALSE` if there are none."""
    return (
        OperatorExpression("||", (_build_disjunction(conditions[:-1]), conditions[-1]))
        if conditions
        else FALSE
    )


def _guard_with_macro(statement: Statement, macro: str, span: Span) -> Statement:
    """Return `statement` made conditional on `macro`, whose value only the compiler knows."""
    condition = OperatorExpression("unknown_macro", (Constant(macro),))
    match statement:
        case DefinitionStatement(
            value=FunctionDefinition() | StructDefinition() | TemplateDefinition() as value
        ):
            return replace(
                statement, value=replace(value, constraints=(condition, *value.constraints))
            )
        case NamespaceDefinition():
            return replace(
                statement,
                body=tuple(_guard_with_macro(member, macro, span) for member in statement.body),
            )
        case DefinitionStatement(kind="assignment"):
            pass
        case DefinitionStatement():
            return replace(
                statement,
                value=OperatorExpression(
                    "?:", (condition, statement.value or condition, condition)
                ),
            )
        case SimpleStatement(kind="return" | "assert"):
            statement = replace(
                statement, value=OperatorExpression("?:", (condition, statement.value, condition))
            )
            if statement.kind == "assert":
                return statement
        case UsingDirective():
            return statement
    return IfStatement(condition, (statement,), (), span)


class _CppParser(CppDeclarationParser):
    """Converts the parse tree of one preprocessed file to statements."""

    def __init__(
        self,
        source: PreprocessedSource,
        file: str | None,
        included_statements: Sequence[Sequence[Statement]],
    ) -> None:
        self.source, self.file, self.included_statements = source, file, included_statements
        self._conditionals = dict(source.conditionals)
        # that of the enclosing statement
        self._enclosing_conditional: UnresolvedConditional | None = None
        self._function_text = ""  # the body of the enclosing function

    def get_span(self, node: Node) -> Span:
        row, column = node.start_point
        return Span(self.file, self.source.get_line_number(row), column + 1)

    def find_alignment(self, first_node: Node, last_node: Node) -> Expression | None:
        alignment_by_line = dict(self.source.alignments)
        lines = (
            (0, *range(self.get_span(first_node).line, self.get_span(last_node).line + 1))
            if alignment_by_line
            else ()
        )
        operands = [alignment_by_line[line] for line in lines if line in alignment_by_line]
        if not operands:
            return None
        return (
            self.reparse_expression(operands[0])
            if operands[0] and len(operands) == 1
            else UnsupportedExpression("unsupported alignment specifier")
        )

    def reparse_expression(self, text: str) -> Expression:
        return _parse_declared_value(f"auto x = {text};") or make_unsupported(text)

    def parse_function_body(self, node: Node | None) -> tuple[Statement, ...]:
        outer_text, self._function_text = self._function_text, get_node_text(node)
        try:
            return self.parse_body(node)
        finally:
            self._function_text = outer_text

    def parse_body(self, node: Node | None) -> tuple[Statement, ...]:
        nodes = node.named_children if node and node.type in _LIST_NODE_TYPES else [node]
        return tuple(
            statement
            for child in nodes
            if child
            for statement in self._parse_guarded_statement(child)
        )

    def _parse_guarded_statement(self, node: Node) -> list[Statement]:
        """Return the statements of `node`, guarded if it is in a new unresolved conditional.

        Any row of a leaf statement counts, but only the first row of another statement.
        """
        first_row, last_row = node.start_point[0], node.end_point[0]
        is_leaf = node.type in _LEAF_NODE_TYPES
        rows = (
            range(first_row, last_row + 1 if is_leaf else first_row + 1)
            if self._conditionals
            else ()
        )
        conditional = next(
            (
                candidate
                for row in rows
                if (candidate := self._conditionals.get(row))
                not in (None, self._enclosing_conditional)
            ),
            None,
        )
        if conditional is None:
            return [*self.parse_statement(node)]
        outer_conditional, self._enclosing_conditional = self._enclosing_conditional, conditional
        statements = [
            _guard_with_macro(statement, conditional.macro, self.get_span(node))
            for statement in self.parse_statement(node)
        ]
        self._enclosing_conditional = outer_conditional
        return statements

    def parse_statement(
        self, node: Node, template_head: TemplateHead | None = None
    ) -> Iterator[Statement]:
        """Yield the AST statements for the statement or declaration `node`."""
        node_type = node.type
        if node_type in _WRAPPER_NODE_TYPES:
            yield from (
                statement for child in node.named_children for statement in self.parse_body(child)
            )
        elif node_type == "template_declaration":
            yield from self.parse_statement(node.named_children[-1], self.parse_template_head(node))
        elif node_type in STRUCT_NODE_TYPES:
            yield from self.parse_struct(node, template_head)
        elif node_type == "function_definition":
            yield from self._parse_function_definition(node, template_head)
        elif node_type == "alias_declaration":
            yield self.parse_alias(node, template_head)
        elif node_type in _DECLARATION_NODE_TYPES:
            yield from self.parse_declaration(node, template_head)
        elif node_type in _STATEMENT_PARSERS and not (
            has_direct_error(node) and node_type not in _ERROR_TOLERANT_NODE_TYPES
        ):
            yield from _STATEMENT_PARSERS[node_type](self, node, self.get_span(node))
        elif node_type not in _IGNORED_NODE_TYPES:
            yield from self._parse_unsupported_statement(get_node_text(node), self.get_span(node))

    def _parse_unsupported_statement(self, text: str, span: Span) -> Iterator[Statement]:
        """Yield a conservative model of the unsupported statement `text`.

        It may modify every name in `text`, and may take each jump whose keyword occurs there.
        """
        unsupported = make_unsupported(text, f"unsupported statement on line {span.line}")
        for name in unsupported.assigned_names:
            yield DefinitionStatement(
                name, replace(unsupported, assigned_names=(name,)), span, kind="assignment"
            )
        yield SimpleStatement("expression", unsupported, span)
        for keyword in dict.fromkeys(re.findall(r"\b(?:return|break|continue)\b", text)):
            yield IfStatement(
                UnsupportedExpression(unsupported.reason),
                (SimpleStatement(keyword, UnsupportedExpression(unsupported.reason), span),),
                (),
                span,
            )

    def _parse_error_node(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield the complete statements in the error `node`, after a model of its other text.

        If that text has control flow, the statements may execute any number of times.
        """
        complete_nodes = [
            child
            for child in node.named_children
            if child.type.endswith(("statement", "declaration", "definition"))
            or child.type in STRUCT_NODE_TYPES
        ]
        unparsed_text = " ".join(
            get_node_text(child) for child in node.children if child not in complete_nodes
        )
        statements = (
            *self._parse_unsupported_statement(unparsed_text, span),
            *(
                statement
                for child in complete_nodes
                for statement in self._parse_guarded_statement(child)
            ),
        )
        has_control_flow = re.search(
            r"\b(if|else|for|while|do|switch|case)\b|\[[&=]?\]", unparsed_text
        )
        yield from (
            [LoopStatement(make_unsupported(""), statements, span)]
            if has_control_flow and self._function_text
            else statements
        )

    def _parse_function_definition(
        self, node: Node, template_head: TemplateHead | None
    ) -> Iterator[Statement]:
        """Yield the function that `node` defines.

        A block after an unknown macro parses as a definition too. In a function it becomes a loop
        with an unknown condition, and elsewhere a function with a generated name.
        """
        declarator, span = require_field(node, "declarator"), self.get_span(node)
        is_method = getattr(node.parent, "type", "") in (
            "field_declaration_list",
            "template_declaration",
        )
        if (is_method or not self._function_text) and any(
            nested.type == "function_declarator" for nested in list_declarators(declarator)
        ):
            yield from self.parse_function(node, declarator, template_head)
        elif declarator.type != "operator_cast":  # an unknown macro precedes a block
            body = self.parse_function_body(node.child_by_field_name("body"))
            condition = make_unsupported(get_node_text(node).partition("{")[0])
            function = FunctionDefinition(
                get_node_text(declarator).partition("(")[0], span, (), body
            )
            yield (
                LoopStatement(condition, body, span)
                if self._function_text
                else DefinitionStatement(f"${node.start_byte}", function, span)
            )

    def _parse_namespace(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield the namespace `node` or, if it is unnamed, its members."""
        statements, names = (
            self.parse_body(node.child_by_field_name("body")),
            get_node_text(node.child_by_field_name("name")).split("::"),
        )
        for name in reversed([component.strip() for component in names if component]):
            statements = (NamespaceDefinition(name, statements),)
        yield from statements
        if get_node_text(node.children[0]) == "inline" and names[0]:
            yield UsingDirective(Identifier(names[0]))

    def _parse_using(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield a using-directive, a using-declaration or a namespace alias."""
        value = self.parse_expression(node.named_children[-1])
        if node.type == "using_declaration" and get_node_text(node.children[1]) in (
            "namespace",
            "enum",
        ):
            yield UsingDirective(value)
        elif name := get_node_text(node.child_by_field_name("name")) or get_unqualified_name(value):
            yield DefinitionStatement(name, value, span, kind="declared", is_listed=False)

    def _parse_static_assert(self, node: Node, span: Span) -> Iterator[Statement]:
        condition = node.child_by_field_name("condition")
        expression = (
            self.parse_expression(condition)
            if condition and not has_direct_error(node)
            else make_unsupported("")
        )
        yield SimpleStatement(
            "assert", expression, span, " ".join(get_node_text(condition).split())
        )

    def _parse_expression_statement(self, node: Node, span: Span) -> Iterator[Statement]:
        for child in node.named_children:
            match value := self.parse_expression(child):
                case Assignment(target=Identifier(text=name), symbol=""):
                    yield DefinitionStatement(name, value, span, kind="assignment")
                case UnsupportedExpression():
                    yield from self._parse_unsupported_statement(get_node_text(child), span)
                case _:
                    yield SimpleStatement("expression", value, span)

    def _parse_condition(self, node: Node) -> tuple[tuple[Statement, ...], Expression]:
        """Return the statements that precede the condition of `node`, and the condition itself.

        Those are the init-statement and the variable that the condition declares.
        """
        clause = require_field(node, "condition")
        if has_direct_error(clause):
            return (), make_unsupported(get_node_text(clause))
        init_statements, value = (
            self.parse_body(clause.child_by_field_name("initializer")),
            clause.child_by_field_name("value") or clause.named_children[-1],
        )
        if value.type != "declaration":
            return init_statements, self.parse_expression(value)
        declared = self.parse_declarator(value, value.child_by_field_name("declarator"))
        variable = DefinitionStatement(
            declared.name,
            self.parse_field(value, "value"),
            self.get_span(value),
            declared.type,
            reference=declared.reference,
        )
        return (*init_statements, variable), Identifier(declared.name)

    def _parse_block(self, node: Node | None, span: Span) -> tuple[Statement, ...]:
        return (BlockStatement(self.parse_body(node), span),) if node else ()

    def _parse_if(self, node: Node, span: Span) -> Iterator[Statement]:
        init_statements, condition = self._parse_condition(node)
        bodies = (
            self._parse_block(node.child_by_field_name(field_name), span)
            for field_name in ("consequence", "alternative")
        )
        branch = IfStatement(condition, next(bodies), next(bodies), span)
        yield BlockStatement((*init_statements, branch), span) if init_statements else branch

    def _parse_while(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield the `while` or `do` loop `node`."""
        init_statements, condition = self._parse_condition(node)
        body = self._parse_block(require_field(node, "body"), span)
        if init_statements:
            body, condition = (
                (
                    *init_statements,
                    IfStatement(
                        condition, body, (SimpleStatement("break", NONE_LITERAL, span),), span
                    ),
                ),
                TRUE,
            )
        yield LoopStatement(condition, body, span, is_pretest=node.type == "while_statement")

    def _parse_for(self, node: Node, span: Span) -> Iterator[Statement]:
        initializer, condition, update = map(
            node.child_by_field_name, ("initializer", "condition", "update")
        )
        init_statements: Sequence[Statement] = (
            [SimpleStatement("expression", self.parse_expression(initializer), span)]
            if initializer and initializer.type != "declaration"
            else self.parse_body(initializer)
        )
        increment = (
            (SimpleStatement("expression", self.parse_expression(update), span),) if update else ()
        )
        updated_names = re.findall(r"\w+", get_node_text(update))
        loop_variables = [
            statement.name
            for statement in init_statements
            if isinstance(statement, DefinitionStatement)
            and statement.name in updated_names
            and not statement.reference
        ]
        init_statements = [
            replace(statement, is_listed=False)
            if isinstance(statement, DefinitionStatement)
            else statement
            for statement in init_statements
        ]
        control_expression, body = (
            self.parse_expression(condition) if condition else TRUE,
            self._parse_block(require_field(node, "body"), span),
        )
        yield BlockStatement(
            (
                *init_statements,
                LoopStatement(
                    control_expression,
                    body,
                    span,
                    variables=(*loop_variables,),
                    increment=increment,
                ),
            ),
            span,
        )

    def _parse_range_for(self, node: Node, span: Span) -> Iterator[Statement]:
        item_name = f"${node.start_byte}_item"
        bindings = [
            replace(binding, is_listed=False)
            for binding in self._parse_variable(
                node, require_field(node, "declarator"), Identifier(item_name), None
            )
        ]
        loop_variables = tuple(
            binding.name for binding in bindings if not binding.name.startswith("$")
        )
        loop = LoopStatement(
            self.parse_field(node, "right"),
            self._parse_block(require_field(node, "body"), span),
            span,
            item_name,
            (*bindings,),
            loop_variables,
        )
        yield BlockStatement(
            (*self.parse_body(node.child_by_field_name("initializer")), loop), span
        )

    def _parse_switch(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield the `switch` statement `node` as a sequence of `if` statements.

        Each case is taken if its label matches, or if the previous case falls through.
        """
        (init_statements, selector), cases = (
            self._parse_condition(node),
            require_field(node, "body").named_children,
        )
        if any(
            case_node.type != "case_statement" or has_direct_error(case_node) for case_node in cases
        ):
            yield from self._parse_unsupported_statement(get_node_text(node), span)
            return
        value, entered = (
            Identifier(f"${node.start_byte}_{suffix}") for suffix in ("value", "entered")
        )
        label_conditions = {
            case_node: OperatorExpression("==", (value, self.parse_expression(label)))
            for case_node in cases
            if (label := case_node.child_by_field_name("value"))
        }
        body = [
            *init_statements,
            DefinitionStatement(value.text, selector, span, is_listed=False),
            DefinitionStatement(entered.text, FALSE, span, is_listed=False),
        ]
        for case_node in cases:
            condition = label_conditions.get(case_node) or OperatorExpression(
                "!", (_build_disjunction([*label_conditions.values()]),)
            )
            case_body = (
                statement
                for child in case_node.named_children[case_node in label_conditions :]
                for statement in self._parse_guarded_statement(child)
            )
            body.append(
                IfStatement(
                    _build_disjunction([entered, condition]),
                    (SimpleStatement("expression", Assignment(entered, TRUE), span), *case_body),
                    (),
                    span,
                )
            )
        yield BlockStatement(tuple(body), span, is_switch=True)

    def _parse_jump(self, node: Node, span: Span) -> Iterator[Statement]:
        jump_kind = _JUMP_KIND_BY_KEYWORD[node.type.removesuffix("_statement")]
        yield SimpleStatement(
            jump_kind,
            self.parse_expression(node.named_children[0]) if node.named_children else NONE_LITERAL,
            span,
        )

    def _parse_goto_or_label(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield a conservative model of a `goto` or a label, and then the labeled statement.

        If the function has a `goto`, any of its side effects may have occurred at this point.
        """
        if re.search(r"\bgoto\b", self._function_text):
            unsupported = make_unsupported(self._function_text, "`goto` is not supported")
            yield SimpleStatement("expression", replace(unsupported, assigned_names=()), span)
            yield SimpleStatement(
                "expression",
                OperatorExpression(
                    "mark_volatile", tuple(map(Identifier, unsupported.assigned_names))
                ),
                span,
            )
            yield IfStatement(
                UnsupportedExpression(unsupported.reason),
                (SimpleStatement("return", UnsupportedExpression(unsupported.reason), span),),
                (),
                span,
            )
        yield from (
            statement
            for child in node.named_children[1:]
            for statement in self._parse_guarded_statement(child)
        )

    def _parse_try(self, node: Node, span: Span) -> Iterator[Statement]:
        def parse_handler(clause: Node) -> tuple[Statement, ...]:
            parameters = self._parse_parameters(clause.child_by_field_name("parameters"))
            variables = (
                DefinitionStatement(
                    parameter.name, OperatorExpression("uninitialized", ()), span, is_listed=False
                )
                for parameter in parameters
            )
            return (
                BlockStatement((*variables, *self.parse_body(require_field(clause, "body"))), span),
            )

        handlers = (
            parse_handler(child) for child in node.named_children if child.type == "catch_clause"
        )
        yield TryStatement(
            self._parse_block(require_field(node, "body"), span), tuple(handlers), span
        )

    def _parse_include(self, node: Node, span: Span) -> Iterator[Statement]:
        """Yield the statements of the header whose index the preprocessor left in `node`."""
        yield from self.included_statements[
            int(get_node_text(require_field(node, "path")).strip('"'))
        ]


_ERROR_TOLERANT_NODE_TYPES = (
    "ERROR",
    "compound_statement",
    "namespace_definition",
    "static_assert_declaration",
)
_STATEMENT_PARSERS: dict[
    str, Callable[[_CppParser, Node, Span], Iterator[Statement] | Sequence[Statement]]
] = {
    "ERROR": _CppParser._parse_error_node,
    "compound_statement": _CppParser._parse_block,
    "namespace_definition": _CppParser._parse_namespace,
    "static_assert_declaration": _CppParser._parse_static_assert,
    "expression_statement": _CppParser._parse_expression_statement,
    "if_statement": _CppParser._parse_if,
    "for_statement": _CppParser._parse_for,
    "for_range_loop": _CppParser._parse_range_for,
    "switch_statement": _CppParser._parse_switch,
    "try_statement": _CppParser._parse_try,
    "preproc_include": _CppParser._parse_include,
    **dict.fromkeys(("using_declaration", "namespace_alias_definition"), _CppParser._parse_using),
    **dict.fromkeys(("while_statement", "do_statement"), _CppParser._parse_while),
    **dict.fromkeys(("goto_statement", "labeled_statement"), _CppParser._parse_goto_or_label),
    **{f"{keyword}_statement": _CppParser._parse_jump for keyword in _JUMP_KIND_BY_KEYWORD},
}
