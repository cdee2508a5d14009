"""Conversion of tree-sitter's expression and type nodes to the AST, where both are expressions."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from tree_sitter import Node

from layouts.frontend.ast import (
    FALSE,
    NONE_LITERAL,
    TRUE,
    Assignment,
    CallExpression,
    Constant,
    Expression,
    Identifier,
    MemberAccess,
    OperatorExpression,
    Parameter,
    TemplateId,
    UnsupportedExpression,
    get_unqualified_name,
    make_external_path,
)
from layouts.frontend.cpp.parse_tree import (
    DECLTYPE_CONSTRUCTOR,
    find_declarator_id,
    get_node_text,
    get_specifiers,
    has_direct_error,
    list_declarators,
    require_field,
)

AUTO = Identifier("auto")
_NAME_NODE_TYPES = (
    "identifier",
    "type_identifier",
    "field_identifier",
    "namespace_identifier",
    "primitive_type",
    "this",
)
_WRAPPER_NODE_TYPES = ("parenthesized_expression", "dependent_type", "dependent_name")
_TEMPLATE_NODE_TYPES = ("template_type", "template_function", "template_method")
_NAMED_CASTS = ("static_cast", "reinterpret_cast", "const_cast", "dynamic_cast")
_ALTERNATIVE_TOKENS = {
    "and": "&&",
    "or": "||",
    "not": "!",
    "bitand": "&",
    "bitor": "|",
    "xor": "^",
    "compl": "~",
    "not_eq": "!=",
    "and_eq": "&=",
    "or_eq": "|=",
    "xor_eq": "^=",
}
_ASSIGNMENT_TARGET_PATTERN = re.compile(
    r"\b([A-Za-z_]\w*)\s*(?:\.data\(\)\s*)?(?:[-+*/%&|^]|<<|>>)?=(?!=)"
)


def make_unsupported(
    text: str, reason: str = "unsupported or invalid C++ syntax"
) -> UnsupportedExpression:
    """Return an `UnsupportedExpression` that may modify every name in `text`."""
    identifiers = dict.fromkeys(re.findall(r"(?<![\w.])[A-Za-z_]\w*", text))
    return UnsupportedExpression(
        reason, tuple(map(Identifier, identifiers)), tuple(_ASSIGNMENT_TARGET_PATTERN.findall(text))
    )


def build_qualified_type(declared: Parameter) -> Expression:
    """Return the type of `declared`, including its top-level `const` and `&`."""
    type_expression = declared.type or AUTO
    type_expression = (
        OperatorExpression("const", (type_expression,)) if declared.is_constant else type_expression
    )
    return OperatorExpression("ref", (type_expression,)) if declared.reference else type_expression


class CppExpressionParser(ABC):
    """Converts the parse tree of an expression or a type to an `Expression`."""

    @abstractmethod
    def parse_lambda(self, node: Node) -> Expression:
        """Return the function for the lambda expression `node`."""

    @abstractmethod
    def reparse_expression(self, text: str) -> Expression:
        """Parse `text` as an expression, for source that tree-sitter misparsed in its context."""

    def parse_children(self, node: Node | None) -> tuple[Expression, ...]:
        """Return an expression for each named child of `node`."""
        if node is not None and has_direct_error(node):
            # their count is unknown too
            return (OperatorExpression("...", (make_unsupported(get_node_text(node)),)),)
        return tuple(map(self.parse_expression, node.named_children)) if node else ()

    def parse_field(self, node: Node, field_name: str) -> Expression:
        return self.parse_expression(require_field(node, field_name))

    def parse_expression(self, node: Node) -> Expression:
        """Return the expression or type for `node`, or else an `UnsupportedExpression`."""
        node_type = node.type
        # an error in its body affects only the statement that has it
        if node_type == "lambda_expression":
            return self.parse_lambda(node)
        if node.is_missing or has_direct_error(node):
            return make_unsupported(get_node_text(node))
        if node_type in _NAME_NODE_TYPES:
            return Identifier(get_node_text(node))
        if rewritten_text := _rewrite_misparsed(node):
            return self.reparse_expression(rewritten_text)
        if node_type in _WRAPPER_NODE_TYPES:
            return self.parse_expression(node.named_children[-1])
        if node_type in _TEMPLATE_NODE_TYPES or node_type == "qualified_identifier":
            return self._parse_qualified_name(None, node)
        expression = (
            _EXPRESSION_PARSERS[node_type](self, node) if node_type in _EXPRESSION_PARSERS else None
        )
        return expression or make_unsupported(
            get_node_text(node), f"unsupported C++ construct: {node_type.replace('_', ' ')}"
        )

    def parse_declarator(self, node: Node, declarator: Node | None) -> Parameter:
        """Return the name and type that `declarator` declares, given the specifiers of `node`."""
        type_node, specifiers = node.child_by_field_name("type"), get_specifiers(node)
        type_expression = self.parse_expression(type_node) if type_node else AUTO
        if "volatile" in specifiers and node.type == "type_descriptor":
            type_expression = UnsupportedExpression("volatile types are not supported")
        is_constant, reference = (
            "const" in specifiers,
            "&" if get_node_text(type_node) == "decltype(auto)" else "",
        )
        for nested in list_declarators(declarator):
            match nested.type.removeprefix("abstract_"):
                case "pointer_declarator":
                    type_expression = OperatorExpression(
                        "ptr",
                        (
                            build_qualified_type(
                                Parameter("", type_expression, is_constant=is_constant)
                            ),
                        ),
                    )
                    is_constant = "const" in get_specifiers(nested)
                case "array_declarator":
                    size_node = nested.child_by_field_name("size")
                    type_expression = OperatorExpression(
                        "array",
                        (
                            type_expression,
                            self.parse_expression(size_node) if size_node else NONE_LITERAL,
                        ),
                    )
                case "reference_declarator":
                    reference = get_node_text(nested.children[0])
                case "function_declarator":
                    if "parenthesized" in getattr(
                        nested.child_by_field_name("declarator"), "type", ""
                    ):
                        # a function pointer
                        return Parameter(get_node_text(find_declarator_id(declarator)), AUTO)
                    break
        name = "".join(get_node_text(find_declarator_id(declarator)).split())
        is_constant |= "constexpr" in specifiers and node.type != "function_definition"
        return Parameter(name, type_expression, reference=reference, is_constant=is_constant)

    def _parse_qualified_name(self, owner: Expression | None, node: Node) -> Expression:
        """Return the name `node` as a member of `owner`, or as a free name if `owner` is None.

        tree-sitter nests `a::b<c>::d` to the right, whereas the AST nests it to the left.
        """
        if node.has_error:
            return make_unsupported(get_node_text(node))
        if node.type == "qualified_identifier":
            scope = node.child_by_field_name("scope")
            return self._parse_qualified_name(
                self._parse_qualified_name(owner, scope) if scope else Identifier("::"),
                require_field(node, "name"),
            )
        if node.type == "dependent_name":
            return self._parse_qualified_name(owner, node.named_children[-1])
        if node.type in _TEMPLATE_NODE_TYPES:
            return TemplateId(
                self._parse_qualified_name(owner, require_field(node, "name")),
                self.parse_children(require_field(node, "arguments")),
            )
        return (
            self.parse_expression(node)
            if owner is None
            else MemberAccess(owner, get_node_text(node))
        )

    def _parse_member_access(self, node: Node) -> Expression:
        owner = self.parse_field(node, "argument")
        symbol = get_node_text(require_field(node, "operator"))
        if symbol.endswith("*") or require_field(node, "field").type == "qualified_identifier":
            return make_unsupported(
                get_node_text(node), "unsupported pointer-to-member or qualified member access"
            )
        return self._parse_qualified_name(
            OperatorExpression("deref", (owner,)) if symbol == "->" else owner,
            require_field(node, "field"),
        )

    def _parse_call(self, node: Node) -> Expression:
        """Parse a call, or a named cast or a `decltype` that tree-sitter parses as one.

        The execution configuration of a kernel launch becomes keyword arguments.
        """
        function, arguments = (
            self.parse_field(node, "function"),
            self.parse_children(require_field(node, "arguments")),
        )
        name = get_unqualified_name(function)
        if name in ("decltype", DECLTYPE_CONSTRUCTOR) and len(arguments) == 1:
            type_expression = self._parse_decltype(require_field(node, "arguments"))
            return (
                type_expression
                if name == "decltype"
                else OperatorExpression("{}", (type_expression,))
            )
        if (
            name in _NAMED_CASTS
            and isinstance(function, TemplateId)
            and len(arguments) == len(function.arguments) == 1
        ):
            return OperatorExpression("cast", (*function.arguments, *arguments))
        launch_nodes = (
            child for child in node.named_children if child.type == "kernel_call_syntax"
        )
        configuration = (
            operand for child in launch_nodes for operand in self.parse_children(child)
        )
        keywords = ("grid", "block", "shared", "stream")
        return CallExpression(
            function, arguments, tuple(zip(keywords, configuration, strict=False))
        )

    def _parse_decltype(self, node: Node) -> Expression:
        """Parse `decltype(x)`. A `,` operator marks the extra parentheses of `decltype((x))`."""
        if (operand := node.named_children[-1]).type == "parenthesized_expression":
            return OperatorExpression(
                "decltype", (OperatorExpression(",", (self.parse_expression(operand),)),)
            )
        return OperatorExpression("decltype", (self.parse_expression(operand),))

    def _parse_operator(self, node: Node) -> Expression:
        symbol = _get_operator_symbol(node)
        if node.type == "pointer_expression":
            symbol = "deref" if symbol == "*" else "address"
        return OperatorExpression(symbol, self.parse_children(node))

    def _parse_assignment(self, node: Node) -> Expression:
        """Parse an assignment. `t.data() = p` becomes an assignment of a rebased tensor to `t`."""
        left, right, symbol = (
            require_field(node, "left"),
            self.parse_field(node, "right"),
            _get_operator_symbol(node)[:-1],
        )
        data_access = re.fullmatch(r"(\w+)\.data\(\)", get_node_text(left))
        if (
            data_access
            and not symbol
            and not re.search(rf"\b{data_access[1]}\b", get_node_text(require_field(node, "right")))
        ):
            return Assignment(
                Identifier(data_access[1]),
                OperatorExpression("rebase", (Identifier(data_access[1]), right)),
            )
        return Assignment(self.parse_expression(left), right, symbol)

    def _parse_increment(self, node: Node) -> Expression:
        """Parse `++` or `--` as a compound assignment."""
        is_postfix = node.children[0] == require_field(node, "argument")
        return Assignment(
            self.parse_field(node, "argument"),
            Constant(1, "i32"),
            _get_operator_symbol(node)[0],
            is_postfix,
        )

    def _parse_fold(self, node: Node) -> Expression:
        """Parse a fold expression. The `...` side of a unary fold becomes `NONE_LITERAL`."""
        operands = (
            self.parse_expression(operand)
            if (operand := require_field(node, field_name)).is_named
            else NONE_LITERAL
            for field_name in ("left", "right")
        )
        return OperatorExpression("fold", (Constant(_get_operator_symbol(node)), *operands))

    def _parse_designated_initializer(self, node: Node) -> Expression | None:
        designators = node.children_by_field_name("designator")
        if [designator.type for designator in designators] != ["field_designator"]:
            return OperatorExpression("...", (make_unsupported(get_node_text(node)),))
        return OperatorExpression(
            "designated",
            (Constant(get_node_text(designators[0])[1:].strip()), self.parse_field(node, "value")),
        )

    def _parse_sizeof(self, node: Node) -> Expression:
        is_pack_size = any(child.type == "..." for child in node.children)
        return OperatorExpression("count" if is_pack_size else "sizeof", self.parse_children(node))


def _get_operator_symbol(node: Node) -> str:
    """Return the operator of `node`, with an alternative token such as `and` as its symbol."""
    operator = require_field(node, "operator")
    if (node.text or b"")[operator.end_byte - node.start_byte :].startswith(b"\f"):
        return ">="
    return _ALTERNATIVE_TOKENS.get(get_node_text(operator), get_node_text(operator))


def _rewrite_misparsed(node: Node) -> str | None:
    """Return an unambiguous spelling of `node` if tree-sitter misparsed it, else None.

    These constructs are ambiguous to a parser that does not know which names are types.
    """
    if node.type == "binary_expression" and get_node_text(require_field(node, "operator")) == ">":
        # `Bits<a * b>::value` is not a comparison with a global `::value`.
        left, right = (
            get_node_text(require_field(node, field_name)) for field_name in ("left", "right")
        )
        return f"{left}>{{}}.{right[2:]}" if right.startswith("::") and "<" in left else None
    declarator = node.child_by_field_name("declarator") if node.type == "type_descriptor" else None
    # `a * (b)` and `f(b)` are not function types, and `a[1]` is not an array type.
    return f"({get_node_text(node)})" if get_node_text(declarator).endswith((")", "]")) else None


def _parse_number(text: str) -> Expression:
    """Return the integer or floating-point literal `text` as a `Constant` of its C++ type."""
    if text[0] in "+-":
        return OperatorExpression(text[0], (_parse_number(text[1:]),))
    text = text.replace("'", "").lower()
    digits = re.fullmatch(
        r"(0x[\da-f]{1,16}|0b[01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})([ulz]*)", text
    )
    if not digits:
        is_floating = re.fullmatch(r"(\d*\.\d*|\d+(?=e))(e[-+]?\d+)?f?", text)
        return (
            Constant(
                float(text.removesuffix("f").rstrip(".") or 0), "f32" if text[-1] == "f" else "f64"
            )
            if is_floating
            else UnsupportedExpression(f"unsupported numeric literal {text}")
        )
    integer, suffix = int(digits[1], 8 if re.match(r"0\d", text) else 0), digits[2]
    # Select the first type that can represent it, among those that its base and suffix allow.
    signs = "u" if "u" in suffix else "iu" if text[0] == "0" else "i"
    type_names = (
        f"{sign}{bits}" for bits in ((64,) if suffix.strip("u") else (32, 64)) for sign in signs
    )
    return Constant(
        integer,
        next(
            (
                type_name
                for type_name in type_names
                if not integer >> int(type_name[1:]) - (type_name[0] == "i")
            ),
            "u64",
        ),
    )


def _parse_character(text: str) -> Expression | None:
    """Return the character literal `text` as an `i8`, or None unless it is unescaped ASCII."""
    return Constant(ord(text[1]), "i8") if len(text) == 3 and text.isascii() else None


def _parse_sized_type(node: Node) -> Expression | None:
    """Return the canonical name of a type such as `unsigned long`, or None if it is no integer."""
    keywords = get_node_text(node).split()
    if not {*keywords} <= {"signed", "unsigned", "char", "short", "int", "long"}:
        return None
    bits = next(
        (
            width
            for keyword, width in (("char", 8), ("short", 16), ("long", 64))
            if keyword in keywords
        ),
        32,
    )
    name = "long long" if keywords.count("long") > 1 else f"int{bits}_t"
    return Identifier(f"u{name}" if "unsigned" in keywords else name)


def _parse_elaborated_type(parser: CppExpressionParser, node: Node) -> Expression:
    """Return the name in a specifier such as `struct S`. An unnamed type is `$<byte offset>`."""
    name = node.child_by_field_name("name")
    return parser.parse_expression(name) if name else Identifier(f"${node.start_byte}")


_NodeParser = Callable[[CppExpressionParser, Node], "Expression | None"]
_EXPRESSION_PARSERS: dict[str, _NodeParser] = {
    "number_literal": lambda _, node: _parse_number(get_node_text(node)),
    "char_literal": lambda _, node: _parse_character(get_node_text(node)),
    "true": lambda *_: TRUE,
    "false": lambda *_: FALSE,
    "nested_namespace_specifier": lambda self, node: self.reparse_expression(get_node_text(node)),
    "null": lambda *_: make_external_path("nullptr"),
    "sized_type_specifier": lambda _, node: _parse_sized_type(node),
    "type_descriptor": lambda self, node: build_qualified_type(
        self.parse_declarator(node, node.child_by_field_name("declarator"))
    ),
    "decltype": CppExpressionParser._parse_decltype,
    "field_expression": CppExpressionParser._parse_member_access,
    "call_expression": CppExpressionParser._parse_call,
    "assignment_expression": CppExpressionParser._parse_assignment,
    "update_expression": CppExpressionParser._parse_increment,
    "fold_expression": CppExpressionParser._parse_fold,
    "initializer_pair": CppExpressionParser._parse_designated_initializer,
    "sizeof_expression": CppExpressionParser._parse_sizeof,
    "compound_literal_expression": lambda self, node: OperatorExpression(
        "{}", (self.parse_field(node, "type"), *self.parse_children(require_field(node, "value")))
    ),
    "cast_expression": lambda self, node: OperatorExpression("cast", self.parse_children(node)),
    "conditional_expression": lambda self, node: (
        OperatorExpression("?:", self.parse_children(node)) if node.named_child_count == 3 else None
    ),
    "comma_expression": lambda self, node: OperatorExpression(",", self.parse_children(node)),
    "subscript_expression": lambda self, node: OperatorExpression(
        "[]",
        (self.parse_field(node, "argument"), *self.parse_children(require_field(node, "indices"))),
    ),
    "parameter_pack_expansion": lambda self, node: OperatorExpression(
        "...", self.parse_children(node)
    ),
    "initializer_list": lambda self, node: OperatorExpression("braces", self.parse_children(node)),
    **dict.fromkeys(("auto", "placeholder_type_specifier"), lambda *_: AUTO),
    **dict.fromkeys(
        ("string_literal", "concatenated_string", "raw_string_literal"),
        lambda _, node: Constant(get_node_text(node)),
    ),
    **dict.fromkeys(
        ("binary_expression", "unary_expression", "pointer_expression"),
        CppExpressionParser._parse_operator,
    ),
    **dict.fromkeys(
        ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier"),
        _parse_elaborated_type,
    ),
}
