"""The sheet grammar's post-lexer: context-dependent tokens and bracket matching."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from lark import Token
from lark.lark import PostLex

from layouts.core import limits
from layouts.core.errors import LayoutError

CLOSING_BRACKETS = {"(": ")", "[": "]", "<": ">"}
_OPERAND_END_TOKENS = {
    "NUMBER",
    "NAME",
    "STRING",
    "PLACEHOLDER",
    "POINTER",
    "MIXED_BITS",
    "SIZED",
    "RPAR",
    "RSQB",
    "RANGLE",
    "ENUM_CAST",
}
_LOGICAL_TOKENS = {"and": "LOGICAL_AND", "or": "LOGICAL_OR", "not": "LOGICAL_NOT"}


class SheetPostLexer(PostLex):
    """Retypes the tokens whose meaning depends on their context.

    `o` and `x` are operators after an operand, and `>>` is two closing brackets in a template
    argument list. Between `if` and `else`, `<` and `>` are comparisons.
    """

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        """Yield the retyped tokens of `stream`, or raise `LayoutError` for unbalanced brackets."""
        open_brackets: list[Token] = []
        previous_type, in_parameters = "", False
        for token, next_token in itertools.pairwise(
            [*_retype_conditionals([*stream]), Token("$END", "")]
        ):
            in_template = bool(open_brackets) and open_brackets[-1] == "<"
            if token.type == "NAME":
                if token in ("o", "x") and previous_type in _OPERAND_END_TOKENS:
                    token = token.update("CHAIN")
                elif token == "lambda":
                    token, in_parameters = token.update("LAMBDA"), True
            elif token == "," and in_parameters:
                token = token.update("_COMMA")
            elif token == ":":
                in_parameters = False
            elif token in ("*", "&") and in_template and next_token in (",", ">", ">>"):
                continue  # drop the `*` of `half_t *`
            elif token == "<<" and previous_type not in _OPERAND_END_TOKENS:
                token = token.update("LANGLE", "<")
                open_brackets.append(token)
                yield token
            elif token == ">>" and in_template:
                token = token.update("RANGLE", ">")
                open_brackets.pop()
                yield token
            _track_bracket(token, open_brackets)
            previous_type = token.type
            yield token
        if open_brackets:
            raise LayoutError(f"unclosed '{open_brackets[-1]}'", open_brackets[-1].start_pos)


def _retype_conditionals(tokens: list[Token]) -> Iterator[Token]:
    """Yield `tokens`, with the keywords and comparisons of conditional expressions retyped.

    A condition may contain a template of one integer, as in `size<0>(a)`. Raise `LayoutError` for
    an `if` without an `else`.
    """
    open_conditions: list[Token] = []
    index = 0
    while index < len(tokens):
        token, following = tokens[index], tokens[index + 1 : index + 4]
        if token == "if" and index and tokens[index - 1].type in _OPERAND_END_TOKENS:
            open_conditions.append(token := token.update("IF"))
        elif not open_conditions:
            pass
        elif token == "else":
            token = token.update("ELSE")
            open_conditions.pop()
        elif token in _LOGICAL_TOKENS:
            token = token.update(_LOGICAL_TOKENS[token])
        elif token == "<" and _is_integer_template(token, following):
            yield from (token, following[0])
            token, index = following[1], index + 2
        elif token in ("<", ">") and following[:1] == ["="]:
            token, index = token.update("RELATION", f"{token}="), index + 1
        elif token in ("<", ">", "==", "!="):
            token = token.update("RELATION")
        yield token
        index += 1
    if open_conditions:
        raise LayoutError(
            "the conditional has no else; write a if condition else b",
            open_conditions[-1].start_pos,
        )


def _is_integer_template(opener: Token, following: list[Token]) -> bool:
    """Return whether `opener` and the `following` tokens are like `<0>(`, with no spaces."""
    return [token.type for token in following] == ["NUMBER", "RANGLE", "LPAR"] and all(
        left.end_pos == right.start_pos for left, right in itertools.pairwise([opener, *following])
    )


def _track_bracket(token: Token, open_brackets: list[Token]) -> None:
    """Push `token` on `open_brackets` if it opens a bracket, or pop the bracket that it closes.

    Raise `LayoutError` for a mismatched bracket, or for nesting deeper than `limits.MAX_DEPTH`.
    """
    if token.type in ("LPAR", "LSQB", "LANGLE"):
        open_brackets.append(token)
        if len(open_brackets) > limits.MAX_DEPTH:
            raise LayoutError(
                f"brackets exceed the nesting limit of {limits.MAX_DEPTH}", token.start_pos
            )
    elif token.type in ("RPAR", "RSQB", "RANGLE"):
        if not open_brackets:
            raise LayoutError(f"unmatched '{token}'", token.start_pos)
        opener = open_brackets.pop()
        if CLOSING_BRACKETS[opener] != token:
            raise LayoutError(
                f"expected '{CLOSING_BRACKETS[opener]}' to close '{opener}', not '{token}'",
                token.start_pos,
            )
