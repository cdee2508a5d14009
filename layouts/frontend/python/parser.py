"""Translation of Python statements to the front end's syntax tree, using the `ast` module.

Nothing is imported or run.
"""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.frontend.ast import (
    NONE_LITERAL,
    TRUE,
    Assignment,
    CallExpression,
    Constant,
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    Identifier,
    IfStatement,
    LoopStatement,
    OperatorExpression,
    ParsedProgram,
    SimpleStatement,
    Statement,
    StructDefinition,
    TryStatement,
    UnsupportedExpression,
    make_external_path,
)
from layouts.frontend.python.expression_parser import (
    OPERATOR_SYMBOLS,
    PythonExpressionParser,
    find_bound_names,
    iter_scope_nodes,
    make_temporary_name,
)

# If a class defines one of these, reading an attribute may not return what was stored in it.
_ATTRIBUTE_HOOKS = (
    "__new__",
    "__setattr__",
    "__getattribute__",
    "__init_subclass__",
    "__get__",
    "__set__",
)


def _parse_ast(text: str, mode: str) -> ast.AST:
    """Return `ast.parse(text, mode=mode)`, converting a syntax error to a `LayoutError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as invalid escapes in the user's strings
            tree: ast.AST = ast.parse(text, mode=mode)
    except SyntaxError as error:
        raise LayoutError(f"line {error.lineno}: Python syntax error: {error.msg}") from None
    except (ValueError, MemoryError) as error:
        raise LayoutError(f"invalid Python source: {error}") from None
    return tree


@functools.lru_cache(maxsize=256)  # selecting another instance reparses the same text
def parse_python(text: str, file: str | None) -> tuple[Statement, ...]:
    """Return the statements of the module `text`, with spans that refer to `file`."""
    module = _parse_ast(text, "exec")
    assert isinstance(module, ast.Module)
    parser = _PythonStatementParser(file)
    parser.text = text
    return parser.convert_body(module.body)


def parse_python_expression(text: str) -> Expression:
    tree = _parse_ast(text.strip(), "eval")
    assert isinstance(tree, ast.Expression)
    return PythonExpressionParser(None).convert_expression(tree.body)


def _find_mem_range_element(annotation: ast.expr) -> ast.expr | None:
    """Return the element type if `annotation` contains a `MemRange[type, size]`, else None.

    Such annotations declare the fields of a `cute.struct`.
    """
    for node in ast.walk(annotation):
        match node:
            case ast.Subscript(slice=ast.Tuple(elts=[element, _])) if ast.unparse(
                node.value
            ).endswith("MemRange"):
                return element
    return None


def _make_binding(name: str, value: Expression, span: Span) -> DefinitionStatement:
    """Return a statement that assigns `value` to `name`, and is not listed in the scan."""
    return DefinitionStatement(
        name, Assignment(Identifier(name), value), span, kind="assignment", is_listed=False
    )


class _PythonStatementParser(PythonExpressionParser):
    """Translates statements. `text` is the module's source, used to detect unused imports."""

    text = ""

    def convert_body(self, nodes: Sequence[ast.stmt]) -> tuple[Statement, ...]:
        return tuple(
            statement
            for node in nodes
            for statement in self._convert_statement(node, self.get_span(node))
        )

    def _convert_statement(self, node: ast.stmt, span: Span) -> Iterator[Statement]:
        match node:
            case ast.Assign():
                yield from self._convert_assignment(node.targets, node.value, span)
            case ast.AnnAssign(value=value) if value:
                yield from self._convert_assignment([node.target], value, span)
            case ast.AnnAssign(target=ast.Name(id=name)) if element := _find_mem_range_element(
                node.annotation
            ):
                yield _make_binding(
                    name, OperatorExpression("ptr", (self.convert_expression(element),)), span
                )
            case ast.AugAssign():
                ((name, assignment),) = self.iter_assignments(
                    node.target, self.convert_expression(node.value)
                )
                update = replace(assignment, symbol=OPERATOR_SYMBOLS[type(node.op)])
                yield DefinitionStatement(
                    name, update, span, kind="assignment", is_listed=bool(name)
                )
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                is_class = isinstance(node, ast.ClassDef)
                definition = self._convert_class(node) if is_class else self._convert_function(node)  # type: ignore[arg-type]
                for decorator in reversed(node.decorator_list):
                    definition = CallExpression(self.convert_expression(decorator), (definition,))
                yield _make_binding(node.name, definition, span)
            case ast.Import() | ast.ImportFrom():
                yield from (self._convert_import(node, alias, span) for alias in node.names)
            case ast.Delete():
                for target in node.targets:
                    yield SimpleStatement(
                        "expression",
                        Assignment(
                            self.convert_expression(target), OperatorExpression("deleted", ())
                        ),
                        span,
                    )
            case ast.AnnAssign() | ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                yield from self._convert_compound_statement(node, span) or [
                    self._convert_simple_statement(node, span)
                ]

    def _convert_simple_statement(self, node: ast.stmt, span: Span) -> SimpleStatement:
        """Convert an expression statement or a jump. Any other `node` is marked as unsupported."""
        match node:
            case ast.Expr():
                return SimpleStatement("expression", self.convert_expression(node.value), span)
            case ast.Return():
                return SimpleStatement(
                    "return",
                    self.convert_expression(node.value) if node.value else NONE_LITERAL,
                    span,
                )
            case ast.Assert():
                return SimpleStatement(
                    "assert", self.convert_expression(node.test), span, ast.unparse(node.test)
                )
            case ast.Raise():
                return SimpleStatement("raise", NONE_LITERAL, span)
            case ast.Break() | ast.Continue():
                return SimpleStatement(
                    "break" if isinstance(node, ast.Break) else "continue", NONE_LITERAL, span
                )
        names = (child.id for child in ast.walk(node) if isinstance(child, ast.Name))
        reason = f"unsupported statement on line {span.line}"
        return SimpleStatement(
            "expression",
            UnsupportedExpression(reason, tuple(map(Identifier, names)), find_bound_names(node)),
            span,
        )

    def _convert_compound_statement(self, node: ast.stmt, span: Span) -> Sequence[Statement]:
        """Convert an `if`, `for`, `while`, `with`, `match` or `try`; return [] for any other
        `node`.
        """
        match node:
            case ast.If():
                return [
                    IfStatement(
                        self.convert_expression(node.test),
                        self.convert_body(node.body),
                        self.convert_body(node.orelse),
                        span,
                    )
                ]
            case ast.For():
                loop = self.make_for_loop(
                    node.target, self.convert_expression(node.iter), self.convert_body(node.body)
                )
                return [replace(loop, else_body=self.convert_body(node.orelse))]
            case ast.While():
                else_body = self.convert_body(node.orelse)
                return [
                    LoopStatement(
                        self.convert_expression(node.test),
                        self.convert_body(node.body),
                        span,
                        else_body=else_body,
                    )
                ]
            case ast.With():
                return self._convert_with(node, span)
            case ast.Match():
                match_value, branches = make_temporary_name(node), tuple[Statement, ...]()
                for case in reversed(node.cases):
                    guard = self.convert_expression(case.guard) if case.guard else TRUE
                    test = OperatorExpression(
                        "and", (self.convert_pattern(case.pattern, match_value), guard)
                    )
                    branches = (IfStatement(test, self.convert_body(case.body), branches, span),)
                return [
                    SimpleStatement(
                        "expression",
                        Assignment(match_value, self.convert_expression(node.subject)),
                        span,
                    ),
                    *branches,
                ]
        return self._convert_try(node, span) if hasattr(node, "handlers") else []  # type: ignore[arg-type]

    def _convert_with(self, node: ast.With, span: Span) -> list[Statement]:
        """Convert a `with`. Its managers are not interpreted, and `suppress` acts as a `try`."""
        managers = self.convert_all([item.context_expr for item in node.items])
        enter_effect = UnsupportedExpression(
            "context managers are not interpreted", managers, find_bound_names(*node.items)
        )
        body = self.convert_body(node.body)
        if any("suppress" in ast.unparse(item) for item in node.items):
            body = (TryStatement(body, ((),), span),)
        return [SimpleStatement("expression", enter_effect, span), *body]

    def _convert_try(self, node: ast.Try, span: Span) -> list[Statement]:
        def convert_handler(handler: ast.ExceptHandler) -> tuple[Statement, ...]:
            caught = UnsupportedExpression(
                "a caught exception is not evaluated", (), (handler.name or "$_",)
            )
            return SimpleStatement("expression", caught, span), *self.convert_body(handler.body)

        body, final_body = (
            self.convert_body([*node.body, *node.orelse]),
            self.convert_body(node.finalbody),
        )
        statements: list[Statement] = [
            TryStatement(body, tuple(map(convert_handler, node.handlers)), span),
            *final_body,
        ]
        jump_types = ast.Return | ast.Break | ast.Continue
        if final_body and any(isinstance(child, jump_types) for child in iter_scope_nodes([node])):
            # `finally` also runs on these jumps, which is not modeled, so it is treated as a
            # callback.
            names = frozenset(find_bound_names(*node.finalbody))
            callback = FunctionDefinition(
                "", span, (), final_body, nonlocals=names, kind="comprehension"
            )
            statements.insert(
                0,
                SimpleStatement(
                    "expression",
                    UnsupportedExpression("unsupported `finally` clause", (callback,)),
                    span,
                ),
            )
        return statements

    def _convert_import(self, node: ast.stmt, alias: ast.alias, span: Span) -> Statement:
        """Convert the import of one `alias`.

        Besides the module's location, the operator holds the external name to use if no file is
        found.
        """
        if isinstance(node, ast.ImportFrom):
            level, module, member = node.level, node.module or "", alias.name
            path = [*(["package"] if level else []), *filter(None, module.split(".")), member]
        else:
            path = alias.name.split(".")[: None if alias.asname else 1]
            level, module, member = 0, ".".join(path), ""
        name = alias.asname or member or path[0]
        # may bind any name
        fallback = (
            CallExpression(make_external_path("$star"), ())
            if member == "*"
            else make_external_path(*path)
        )
        is_used = member or len(re.findall(rf"\b{name}\b", self.text)) > 1
        fields = Constant(level), Constant(module), Constant(member), Constant(int(not is_used))
        import_expression = OperatorExpression("import", (fallback, *fields))
        return (
            SimpleStatement("expression", import_expression, span)
            if member == "*"
            else _make_binding(name, import_expression, span)
        )

    def _convert_assignment(
        self, targets: Sequence[ast.expr], node: ast.expr, span: Span
    ) -> Iterator[Statement]:
        """Yield the statements that assign the expression `node` to each of `targets`."""
        is_unpacked = all(isinstance(target, ast.Tuple | ast.List) for target in targets)
        value = self.convert_iterable(node) if is_unpacked else self.convert_expression(node)
        if len(targets) > 1:
            yield SimpleStatement("expression", Assignment(make_temporary_name(node), value), span)
            value = make_temporary_name(node)
        for name, assignment in (
            pair for target in targets for pair in self.iter_assignments(target, value)
        ):
            yield DefinitionStatement(
                name, assignment, span, kind="assignment", is_listed=bool(name)
            )

    def _convert_function(self, node: ast.FunctionDef) -> Expression:
        body_nodes = [*iter_scope_nodes(node.body)]
        global_names, nonlocal_names = (
            frozenset(
                name for child in body_nodes if isinstance(child, node_type) for name in child.names
            )
            for node_type in (ast.Global, ast.Nonlocal)
        )
        is_generator = type(node) is not ast.FunctionDef or any(
            isinstance(child, ast.Yield | ast.YieldFrom) for child in body_nodes
        )
        return FunctionDefinition(
            node.name,
            self.get_span(node),
            self.convert_parameters(node.args),
            self.convert_body(node.body),
            locals=frozenset(find_bound_names(*node.body)) - global_names - nonlocal_names,
            globals=global_names,
            nonlocals=nonlocal_names,
            kind="generator" if is_generator else "function",
        )

    def _convert_class(self, node: ast.ClassDef) -> Expression:
        annotated = (child for child in node.body if isinstance(child, ast.AnnAssign))
        fields = (
            ast.unparse(declaration.target)
            for declaration in annotated
            if "ClassVar" not in ast.unparse(declaration.annotation)
        )
        has_no_hooks = not {*_ATTRIBUTE_HOOKS} & {*find_bound_names(*node.body)} and all(
            ast.unparse(keyword.value).endswith("ABCMeta") for keyword in node.keywords
        )
        bases, body = self.convert_all(node.bases), self.convert_body(node.body)
        return StructDefinition(
            node.name, self.get_span(node), bases, body, fields=(*fields,), is_simple=has_no_hooks
        )


def parse_python_program(text: str, file: str) -> ParsedProgram:
    return ParsedProgram(file, parse_python(text, file), parse_python_expression)
