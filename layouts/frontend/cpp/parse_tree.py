"""Parsing of C++ text with tree-sitter, and accessors for the nodes of its parse tree.

The grammar lacks some constructs and cannot tell type names from other names, so the text is
rewritten around those cases.
"""

from __future__ import annotations

import re
from functools import cache

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

DECLTYPE_CONSTRUCTOR = "__construct"  # replaces `decltype(...){}`
GREATER_EQUAL_ESCAPE = "<=\f"  # replaces `>=`, which the grammar parses as the end of a template-id
_NESTED_PARENTHESES_REGEX = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_POSSIBLE_CAST_PATTERN = re.compile(rb"\(\s*((?:\w+::)*(\w+))\s*\)(?=\s*[-+*&])")


@cache
def _load_language() -> Language:
    return Language(tree_sitter_cuda.language())


def build_parse_tree(text: str) -> Node:
    """Return the root of the parse tree of `text`, after rewriting what the grammar misparses."""
    text = re.sub(r"\btypename[ \t]+(?=decltype\b|\w+\s*(?:::|<))", "", text)
    text = text.replace(" >= ", f" {GREATER_EQUAL_ESCAPE}")
    text = re.sub(
        rf"\bdecltype({_NESTED_PARENTHESES_REGEX})\{{\}}", rf"{DECLTYPE_CONSTRUCTOR}\1", text
    )
    text = re.sub(r"(::type|>)\s*\*\s*=(?=\s*(?:nullptr|0)\s*[>,])", r"\1* _=", text)
    source = text.encode()
    root = Parser(_load_language()).parse(source).root_node

    def disambiguate_cast(match: re.Match[bytes]) -> bytes:
        """Remove the parentheses of `(n) - 1` if it parsed as a cast although `n` is not a type."""
        node = root.descendant_for_byte_range(*match.span())
        type_declaration_regex = (
            rb"\b(?:using|class|typename|struct|enum|typedef[^;]*)\s+%b\b" % match[2]
        )
        is_misparsed = (
            node
            and node.type == "cast_expression"
            and not node.named_children[0]
            .named_children[0]
            .type.endswith(("primitive_type", "specifier"))
        )
        if (
            not is_misparsed
            or match[2].endswith(b"_t")
            or re.search(type_declaration_regex, source)
        ):
            return match[0]
        return b" %b " % match[0][1:-1]

    disambiguated = _POSSIBLE_CAST_PATTERN.sub(disambiguate_cast, source)
    return (
        root if disambiguated == source else Parser(_load_language()).parse(disambiguated).root_node
    )


def is_cpp_body(text: str) -> bool:
    """Return whether `text` parses without errors as a function body or a translation unit."""
    return (
        not build_parse_tree(f"void pasted() {{\n{text}\n}}").has_error
        or not build_parse_tree(text).has_error
    )


def get_node_text(node: Node | None) -> str:
    """Return the source text of `node` with `>=` restored, or "" if `node` is None."""
    return node.text.decode().replace(GREATER_EQUAL_ESCAPE, ">= ") if node and node.text else ""


def has_direct_error(node: Node) -> bool:
    """Return whether `node` is an error, or has a child that is an error or is missing.

    The parser then skipped or inserted tokens, so the remainder may mean something else.
    """
    return node.is_error or any(child.is_error or child.is_missing for child in node.children)


def require_field(node: Node, field_name: str) -> Node:
    """Return the child `field_name` of `node`, which the grammar guarantees to exist."""
    child = node.child_by_field_name(field_name)
    assert child is not None
    return child


def get_specifiers(node: Node) -> set[str]:
    """Return the qualifiers and specifiers directly under `node`, such as `const` and `static`."""
    node_types = ("type_qualifier", "storage_class_specifier", "virtual", "lambda_specifier")
    return {get_node_text(child) for child in node.children if child.type in node_types}


def get_inner_declarator(node: Node) -> Node | None:
    if node.type.endswith(
        ("reference_declarator", "variadic_declarator", "parenthesized_declarator")
    ):
        return node.named_children[-1] if node.named_children else None
    return node.child_by_field_name("declarator")


def list_declarators(node: Node | None) -> list[Node]:
    """Return the nested declarators of `node`, from the outermost to the declared name."""
    declarators = []
    while node is not None:
        declarators.append(node)
        node = get_inner_declarator(node)
    return declarators


def find_declarator_id(declarator: Node | None) -> Node | None:
    """Return the node of the name that `declarator` declares, or None if it is abstract."""
    return next(
        (
            innermost
            for innermost in list_declarators(declarator)[-1:]
            if "declarator" not in innermost.type
        ),
        None,
    )
