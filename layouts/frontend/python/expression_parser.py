"""Translation of Python expressions and `match` patterns to the front end's syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layouts.core.findings import Span
from layouts.frontend.ast import (
    NONE_LITERAL,
    TRUE,
    Assignment,
    CallExpression,
    Constant,
    Expression,
    FunctionDefinition,
    Identifier,
    IfStatement,
    LoopStatement,
    MemberAccess,
    OperatorExpression,
    Parameter,
    SimpleStatement,
    Statement,
    UnsupportedExpression,
    get_unqualified_name,
    make_external_path,
)

OPERATOR_SYMBOLS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.Div: "/", ast.MatMult: "@",
    ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^",
    ast.USub: "-", ast.UAdd: "+", ast.Invert: "~", ast.Not: "!", ast.And: "and", ast.Or: "or",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip
# These exhaust a generator immediately, so no variable can change while it is suspended.
_EAGER_CONSUMERS = ("tuple", "list", "sum", "min", "max", "sorted", "prod", "dict", "extend")
_Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp
_SCOPE_NODE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def iter_scope_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants in the same scope.

    The bodies of nested functions and classes, and the targets of comprehensions, are skipped.
    """
    worklist = list(nodes)
    while worklist:
        yield (node := worklist.pop())
        if isinstance(node, ast.comprehension):
            worklist += (node.iter, *node.ifs)
        elif not isinstance(node, _SCOPE_NODE_TYPES):
            worklist += ast.iter_child_nodes(node)


def find_bound_names(*nodes: ast.AST) -> tuple[str, ...]:
    """Return the names that `nodes` bind or delete in their own scope."""
    names: list[str | None] = []
    for node in iter_scope_nodes(nodes):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.append(node.id)
            case ast.alias():
                names.append(node.asname or node.name.partition(".")[0])
            case ast.MatchMapping():
                names.append(node.rest)
            case _:
                names.append(getattr(node, "name", None))
    return tuple(dict.fromkeys(name for name in names if isinstance(name, str)))


def make_temporary_name(node: ast.expr | ast.stmt | ast.pattern) -> Identifier:
    """Return an identifier that is derived from the position of `node` and is invalid in Python."""
    return Identifier(f"${node.lineno}_{node.col_offset}_{node.end_col_offset}")


def _has_default_format(node: ast.expr) -> bool:
    """Return whether the f-string part `node` has neither a conversion nor a format specifier."""
    return not isinstance(node, ast.FormattedValue) or (
        node.conversion < 0 and not node.format_spec
    )


def _make_builtin_call(name: str, *arguments: Expression) -> Expression:
    return CallExpression(make_external_path(name), arguments)


@dataclass(frozen=True)
class PythonExpressionParser:
    """Translates `ast` expressions. `file` is the file name for their spans."""

    file: str | None

    def get_span(self, node: ast.expr | ast.stmt) -> Span:
        return Span(self.file, node.lineno, node.col_offset + 1)

    def convert_all(self, nodes: Sequence[ast.expr | None]) -> tuple[Expression, ...]:
        return tuple(self.convert_expression(node) if node else NONE_LITERAL for node in nodes)

    def convert_iterable(self, node: ast.expr) -> Expression:
        """Convert `node` in a context that iterates over all of its items immediately.

        Generator expressions and set literals are supported only in such a context.
        """
        if isinstance(node, ast.Set):
            return OperatorExpression("set", self.convert_all(node.elts))
        return (
            self._convert_comprehension(node)
            if isinstance(node, ast.GeneratorExp)
            else self.convert_expression(node)
        )

    def convert_expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value=value) if isinstance(value, int | float | str | None):
                return Constant(int(value), "bool") if isinstance(value, bool) else Constant(value)
            case ast.Name():
                return Identifier(node.id)
            case ast.Attribute():
                return MemberAccess(self.convert_expression(node.value), node.attr)
            case ast.Call():
                return self._convert_call(node)
            case ast.Compare():
                return self._convert_comparison(node)
            case ast.NamedExpr():
                return Assignment(
                    self.convert_expression(node.target), self.convert_expression(node.value)
                )
            case ast.ListComp() | ast.DictComp():
                return self._convert_comprehension(node)
            case ast.Lambda():
                body = SimpleStatement(
                    "return", self.convert_expression(node.body), self.get_span(node)
                )
                return FunctionDefinition(
                    "", body.span, self.convert_parameters(node.args), (body,)
                )
        return self._convert_operator(node) or self.convert_unsupported(node)

    def _convert_operator(self, node: ast.expr) -> Expression | None:
        """Convert `node` if it is an operator, a subscript or a container literal, else return
        None.
        """
        match node:
            case ast.Tuple() | ast.List():
                return OperatorExpression(
                    "tuple" if type(node) is ast.Tuple else "list", self.convert_all(node.elts)
                )
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                parts = (
                    OperatorExpression("tuple", (self._convert_pair(pair),))
                    if pair[0]
                    else self.convert_expression(pair[1])
                    for pair in pairs
                )
                return _make_builtin_call("dict", *parts)
            case ast.JoinedStr() if all(_has_default_format(part) for part in node.values):
                return OperatorExpression(
                    "text",
                    self.convert_all(
                        [
                            part.value if isinstance(part, ast.FormattedValue) else part
                            for part in node.values
                        ]
                    ),
                )
            case ast.Starred():
                return OperatorExpression("...", (self.convert_iterable(node.value),))
            case ast.BinOp():
                return OperatorExpression(
                    OPERATOR_SYMBOLS[type(node.op)], self.convert_all([node.left, node.right])
                )
            case ast.UnaryOp():
                return OperatorExpression(
                    OPERATOR_SYMBOLS[type(node.op)], self.convert_all([node.operand])
                )
            case ast.BoolOp():
                return OperatorExpression(
                    OPERATOR_SYMBOLS[type(node.op)], self.convert_all(node.values)
                )
            case ast.IfExp():
                return OperatorExpression(
                    "?:", self.convert_all([node.test, node.body, node.orelse])
                )
            case ast.Subscript(slice=ast.Slice(lower=lower, upper=upper, step=step)):
                return OperatorExpression("[:]", self.convert_all([node.value, lower, upper, step]))
            case ast.Subscript():
                return OperatorExpression("[]", self.convert_all([node.value, node.slice]))
        return None

    def _convert_pair(self, pair: Sequence[ast.expr | None]) -> Expression:
        return OperatorExpression("tuple", self.convert_all(pair))

    def convert_unsupported(self, node: ast.expr) -> Expression:
        """Return an unsupported expression for `node` that preserves its possible side effects."""
        reason = f"unsupported expression {ast.unparse(node)[:40]}"
        if isinstance(node, ast.GeneratorExp):  # its body runs at an unknown later time
            return UnsupportedExpression(
                reason,
                (
                    self._make_comprehension_function(
                        node, self.convert_expression(node.generators[0].iter)
                    ),
                ),
            )
        if isinstance(node, ast.FormattedValue | ast.JoinedStr):  # it only reads its values
            formatted = (
                child.value for child in ast.walk(node) if isinstance(child, ast.FormattedValue)
            )
            return OperatorExpression(
                ",", (*self.convert_all([*formatted]), UnsupportedExpression(reason))
            )
        subexpressions = (
            child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)
        )
        iterables = (
            child.iter
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.comprehension)
        )
        return UnsupportedExpression(
            reason, self.convert_all([*subexpressions, *iterables]), find_bound_names(node)
        )

    def _convert_call(self, node: ast.Call) -> Expression:
        function = self.convert_expression(node.func)
        match node.args:
            case [ast.GeneratorExp() as generator] if ast.unparse(node.func) in ("any", "all"):
                return self._convert_comprehension(generator, get_unqualified_name(function))
            case [ast.GeneratorExp() as generator, *default] if ast.unparse(node.func) == "next":
                first_match = self._convert_comprehension(generator, "next")
                return OperatorExpression(
                    "[]",
                    (
                        OperatorExpression(
                            "+",
                            (first_match, OperatorExpression("list", self.convert_all(default))),
                        ),
                        Constant(0),
                    ),
                )
        convert = (
            self.convert_iterable
            if get_unqualified_name(function) in _EAGER_CONSUMERS
            else self.convert_expression
        )
        keywords = tuple(
            (keyword.arg or "", self.convert_expression(keyword.value)) for keyword in node.keywords
        )
        return CallExpression(function, tuple(map(convert, node.args)), keywords)

    def _convert_comparison(self, node: ast.Compare) -> Expression:
        """Convert a comparison chain to a conjunction that evaluates each operand once."""
        left, comparisons = self.convert_expression(node.left), []
        for symbol, comparator in zip(node.ops, node.comparators, strict=True):
            right = (
                self.convert_iterable(comparator)
                if isinstance(comparator, ast.Set)
                else self.convert_expression(comparator)
            )
            temporary = make_temporary_name(comparator)
            right = right if comparator is node.comparators[-1] else Assignment(temporary, right)
            comparisons.append(OperatorExpression(OPERATOR_SYMBOLS[type(symbol)], (left, right)))
            left = temporary
        return (
            OperatorExpression("and", tuple(comparisons))
            if len(comparisons) > 1
            else comparisons[0]
        )

    def convert_parameters(self, arguments: ast.arguments) -> tuple[Parameter, ...]:
        def convert_parameter(node: ast.arg, default: ast.expr | None) -> Parameter:
            annotation, default_value = (
                self.convert_expression(child) if child else None
                for child in (node.annotation, default)
            )
            return Parameter(node.arg, annotation, default_value)

        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        parameters = [*map(convert_parameter, positional, defaults)]
        if arguments.vararg:
            parameters.append(Parameter(arguments.vararg.arg, kind="variadic"))
        keyword_only = map(convert_parameter, arguments.kwonlyargs, arguments.kw_defaults)
        parameters += (parameter._replace(kind="keyword") for parameter in keyword_only)
        if arguments.kwarg:
            parameters.append(Parameter(arguments.kwarg.arg, kind="keywords"))
        return tuple(parameters)

    def iter_assignments(
        self, target: ast.expr, value: Expression
    ) -> Iterator[tuple[str, Assignment]]:
        """Yield the simple assignments that bind `value` to `target`, in order.

        Each is paired with the name under which the scan lists it, or with "".
        """
        if not isinstance(target, ast.Tuple | ast.List):
            name = ast.unparse(target)
            is_listed = name.removeprefix("self.").isidentifier() and name != "_"
            yield name if is_listed else "", Assignment(self.convert_expression(target), value)
            return
        # The value is stored first, so that `a, b = b, a` reads the old values.
        star_index = next(
            (
                index
                for index, element in enumerate(target.elts)
                if isinstance(element, ast.Starred)
            ),
            None,
        )
        temporary, shape_operands = (
            make_temporary_name(target),
            (Constant(len(target.elts)), Constant(star_index)),
        )
        yield "", Assignment(temporary, OperatorExpression("unpacked", (value, *shape_operands)))
        for index, element in enumerate(target.elts):
            element_target = element.value if isinstance(element, ast.Starred) else element
            yield from self.iter_assignments(
                element_target, OperatorExpression("[]", (temporary, Constant(index)))
            )

    def make_for_loop(
        self, target: ast.expr, iterable: Expression, body: Sequence[Statement]
    ) -> LoopStatement:
        span, item = self.get_span(target), f"{make_temporary_name(target).text}_item"
        bindings = (
            SimpleStatement("expression", assignment, span)
            for _, assignment in self.iter_assignments(target, Identifier(item))
        )
        return LoopStatement(
            iterable, tuple(body), span, item, tuple(bindings), find_bound_names(target)
        )

    def _convert_comprehension(self, node: _Comprehension, consumer: str = "") -> Expression:
        """Convert the comprehension `node` to an immediate call of a generated function.

        `consumer` is "any", "all" or "next" if that builtin receives it; the loop then
        short-circuits.
        """
        function = self._make_comprehension_function(node, Identifier("$first"), consumer)
        call = CallExpression(function, (self.convert_iterable(node.generators[0].iter),))
        return _make_builtin_call("dict", call) if isinstance(node, ast.DictComp) else call

    def _make_comprehension_function(
        self, node: _Comprehension, first_iterable: Expression, consumer: str = ""
    ) -> FunctionDefinition:
        """Return a function that runs the loops of `node`, the outermost over `first_iterable`."""
        span, result_list = self.get_span(node), Identifier("$made")
        item = (
            self._convert_pair([node.key, node.value])
            if isinstance(node, ast.DictComp)
            else self.convert_expression(node.elt)
        )
        loop_body: Statement = SimpleStatement(
            "expression", CallExpression(MemberAccess(result_list, "append"), (item,)), span
        )
        final_return = SimpleStatement("return", result_list, span)
        if consumer == "next":
            loop_body = SimpleStatement("return", OperatorExpression("list", (item,)), span)
        elif consumer:
            stop_value = consumer == "any"
            early_return, final_return = (
                SimpleStatement("return", Constant(int(truth_value), "bool"), span)
                for truth_value in (stop_value, not stop_value)
            )
            loop_body = IfStatement(
                item if stop_value else OperatorExpression("!", (item,)), (early_return,), (), span
            )
        for generator in reversed(node.generators):
            for condition in reversed(generator.ifs):
                loop_body = IfStatement(self.convert_expression(condition), (loop_body,), (), span)
            iterable = (
                first_iterable
                if generator is node.generators[0]
                else self.convert_iterable(generator.iter)
            )
            loop_body = self.make_for_loop(generator.target, iterable, [loop_body])
        body = (
            SimpleStatement(
                "expression", Assignment(result_list, OperatorExpression("list", ())), span
            ),
            loop_body,
            final_return,
        )
        parameters, nonlocal_names = (Parameter("$first"),), frozenset(find_bound_names(node))
        return FunctionDefinition(
            "", span, parameters, body, nonlocals=nonlocal_names, kind="comprehension"
        )

    def convert_pattern(self, pattern: ast.pattern, match_value: Expression) -> Expression:
        """Return a condition that tests `match_value` against `pattern` and binds its names."""
        match pattern:
            case ast.MatchValue():
                return OperatorExpression(
                    "==", (match_value, self.convert_expression(pattern.value))
                )
            case ast.MatchSingleton():
                return OperatorExpression(
                    "is", (match_value, self.convert_expression(ast.Constant(pattern.value)))
                )
            case ast.MatchOr():
                return OperatorExpression(
                    "or",
                    tuple(
                        self.convert_pattern(subpattern, match_value)
                        for subpattern in pattern.patterns
                    ),
                )
            case ast.MatchAs(pattern=inner_pattern, name=name):
                test = self.convert_pattern(inner_pattern, match_value) if inner_pattern else TRUE
                binding = Assignment(Identifier(name or "$_"), match_value)
                return OperatorExpression("and", (test, OperatorExpression(",", (binding, TRUE))))
            case ast.MatchStar():
                return self.convert_pattern(ast.MatchAs(None, pattern.name), match_value)
            case ast.MatchSequence(patterns=subpatterns):
                return self._convert_sequence_pattern(
                    make_temporary_name(pattern), subpatterns, match_value
                )
            case ast.MatchClass() if not pattern.patterns or ast.unparse(pattern.cls) in (
                "int",
                "str",
                "tuple",
                "list",
            ):
                keyword_patterns = zip(pattern.kwd_patterns, pattern.kwd_attrs, strict=True)
                tests = [
                    self.convert_pattern(subpattern, match_value) for subpattern in pattern.patterns
                ]
                tests += (
                    self.convert_pattern(subpattern, MemberAccess(match_value, name))
                    for subpattern, name in keyword_patterns
                )
                type_test = _make_builtin_call(
                    "isinstance", match_value, self.convert_expression(pattern.cls)
                )
                return OperatorExpression("and", (type_test, *tests))
        reason = f"unsupported match pattern {ast.unparse(pattern)[:40]}"
        return UnsupportedExpression(reason, (match_value,), find_bound_names(pattern))

    def _convert_sequence_pattern(
        self, temporary: Identifier, subpatterns: Sequence[ast.pattern], match_value: Expression
    ) -> Expression:
        star_index = next(
            (
                index
                for index, subpattern in enumerate(subpatterns)
                if isinstance(subpattern, ast.MatchStar)
            ),
            None,
        )
        sequence_types = OperatorExpression(
            "tuple",
            (make_external_path("tuple"), make_external_path("list"), make_external_path("range")),
        )
        symbol, min_length = (
            ("==", len(subpatterns)) if star_index is None else (">=", len(subpatterns) - 1)
        )
        unpacked = OperatorExpression(
            "unpacked", (match_value, Constant(len(subpatterns)), Constant(star_index))
        )
        items = (
            OperatorExpression("[]", (temporary, Constant(index)))
            for index in range(len(subpatterns))
        )
        tests = (
            _make_builtin_call("isinstance", match_value, sequence_types),
            OperatorExpression(
                symbol, (_make_builtin_call("len", match_value), Constant(min_length))
            ),
            OperatorExpression(",", (Assignment(temporary, unpacked), TRUE)),
        )
        return OperatorExpression("and", (*tests, *map(self.convert_pattern, subpatterns, items)))
