"""Extraction of the statements of one logical line. Their expressions are not parsed here."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence, Set
from typing import Literal, NamedTuple

from layouts.core import lazy_regex, limits
from layouts.core.errors import SourcePosition
from layouts.syntax.binding import Binding, QualifiedName, strip_block_names
from layouts.syntax.logical_lines import CHECK_PATTERN, LogicalLine
from layouts.syntax.logs import LAYOUT_PREFIX_REGEX, find_layouts

_NAME_REGEX = r"[^\W\d]\w*"
_DEFINITION_PATTERN = lazy_regex.compile_pattern(
    rf"\s*(?P<type>(?:[\w:]{{1,60}}[&*]?\s+){{0,5}})"
    rf"(?P<owner>(?:{_NAME_REGEX}(?:\.|::))*)(?P<others>(?:{_NAME_REGEX}\s*,\s*)*)"
    rf"(?P<name>{_NAME_REGEX})\s*(?::\s*[\w.]+\s*)?(?P<update>[-+*/%^&|]{{1,2}}|<<|>>)?=(?!=)"
)
_LABEL_PATTERN = lazy_regex.compile_pattern(
    rf"\s*(?!lambda\b)(?P<name>{_NAME_REGEX}(?:[ .-]\w+){{0,4}})"
    r"(?P<index>\([^()]*\)|\[[^\]]*\])?\s*:(?!:)"
)
# `tidx, _, _ = cute.arch.thread_idx()`
_INDEX_UNPACKING_PATTERN = lazy_regex.compile_pattern(
    rf"\s*\(?({_NAME_REGEX}), *({_NAME_REGEX}), *({_NAME_REGEX})\)? *= *"
    r"(?:\w+\.)*(thread|block|grid)_(idx|dim)\(\)\s*"
)
# `TiledMma mma;` declares a value of that type, and in a sheet a type denotes its value.
_DECLARATION_PATTERN = lazy_regex.compile_pattern(
    r"\s*(?:(?:static|constexpr|const|typename)\s+)*"
    rf"(?P<type>(?P<head>[\w:]+)(?:<[^;=]*>)?)\s+(?P<name>{_NAME_REGEX})\s*(?:\{{\}})?\s*;\s*"
)
_CUTE_TYPE_PATTERN = lazy_regex.compile_pattern(
    r"(?:cute::)?(?:TiledMMA|TiledCopy|MMA_Atom|Copy_Atom)$"
)
_LAYOUT_LITERAL_PATTERN = lazy_regex.compile_pattern(
    rf"(?:({_NAME_REGEX}) ?([=:]) +)?\(\) ?: ?\(\)"
)
_EXPRESSION_PREFIX_PATTERN = lazy_regex.compile_pattern(r"\s*(?:return\b|>>>|\{\})?\s*")
_TERM_REGEX = (
    r"(?:[!?]?[\w.@]+(?:::\w+)*|[?]|\(\)|\[\]|<>)(?:\s?(?:\(\)|\[\]|<>|\{[^{}]*\})|\.\w+)*"
)
_OPERATOR_REGEX = r"\s*(?:[-+*/%^&|:∘×=]+|<<|>>|(?<=[\s)>])[ox]\b)\s*"
_EXPRESSION_PATTERN = lazy_regex.compile_pattern(
    rf"(?:lambda\b[^:]*:\s*)?[-+~\s]*{_TERM_REGEX}(?:{_OPERATOR_REGEX}[-+~]*{_TERM_REGEX})*"
)
_LAYOUT_START_PATTERN = lazy_regex.compile_pattern(
    rf"{LAYOUT_PREFIX_REGEX}|\([\s(]*[-\d_?]|_?\d+\s*:\s*[-_\d?]+(?:@\d+)*\s*(?:$|[ox∘] )"
)
_CONTAINS_LAYOUT_PATTERN = lazy_regex.compile_pattern(
    rf"(?<![\w:])(?:{LAYOUT_PREFIX_REGEX})|\)\s*:\s*\(|\b(?:make|tile)_\w+\("
)
SKIPPED_FIELD_PATTERN = lazy_regex.compile_pattern(r"(?i)Value[ _]?Type|ThrIdx|Thr[ _]VMNK")
_SECOND_LABEL_PATTERN = lazy_regex.compile_pattern(
    r"\s[A-Za-z]\w*\s*[=:]\s*\S|(?i:stride)|torch\.Size"
)
# Compilers list template arguments, and the types of a call's arguments, in brackets.
_COMPILER_LIST_PATTERN = lazy_regex.compile_pattern(r"\[with |\((?:const )?(?:cute|cutlass)::")
_MLIR_VALUE_PATTERN = lazy_regex.compile_pattern(
    r"\b(?:BlockArgument|OpResult|Value)\((?:%|<block)"
)


class SheetStatement(NamedTuple):
    """A definition, expression, check or line of prose, with its location.

    `source` is its expression, which starts `start_offset` characters into `first_line`; offsets
    and lines are 0-based. `warning_text` is attached to its result, and `error_text` is raised
    instead of evaluating it.
    """

    first_line: int
    last_line: int
    start_offset: int
    source: str
    name: str | None = None
    kind: Literal["value", "check", "prose"] = "value"
    label: str | None = None
    is_from_log: bool = False  # surrounding text was dropped, so this is program output
    tile: str | None = None  # the tile of a thread-value layout, from another line of its dump
    warning_text: str | None = None
    error_text: str | None = None
    is_commented: bool = False  # it follows a `//`
    is_stride: bool = False  # a log labels it as strides, so it is not a shape
    qualifier: QualifiedName = ()  # the prefix of its name, such as `self.` or `Small::`
    is_declaration: bool = False  # a type precedes its name, so it is local to its block
    scope: QualifiedName = ()

    @property
    def cache_key(self) -> tuple[object, ...]:
        """The fields that determine the result, apart from the values of the names used."""
        return (
            self.source,
            self.name,
            self.kind,
            self.tile,
            self.warning_text,
            self.error_text,
            self.is_stride,
        )

    @property
    def qualified_name(self) -> QualifiedName:
        assert self.name
        scope = self.scope if self.is_declaration else strip_block_names(self.scope)
        if self.qualifier[:1] == ("self",):
            scope = scope[:-1]  # an attribute outlives the method that sets it
        return (*scope, *self.qualifier, self.name)

    def to_binding(self, file: str | None) -> Binding:
        return Binding(self.qualified_name, self.source, file, self.first_line + 1)

    @property
    def has_layout(self) -> bool:
        """Whether `source` appears to contain a layout, judging by its text alone."""
        return bool(
            _LAYOUT_START_PATTERN.match(self.source) or _CONTAINS_LAYOUT_PATTERN.search(self.source)
        )

    def get_position(self, lines: Sequence[str], offset: int, file: str | None) -> SourcePosition:
        """Return the line and column in `lines` of the character at `offset` in `source`."""
        line, column = self.first_line, max(self.start_offset + offset, 0)
        while line < self.last_line and column > len(lines[line]):
            column -= len(lines[line]) + 1
            line += 1
        return SourcePosition(line + 1, min(column, len(lines[line])) + 1, lines[line], file)


def extract_statements(
    logical_line: LogicalLine, defined_names: Set[str]
) -> Sequence[SheetStatement]:
    """Return the statements of `logical_line`: usually one, but prose may contain several.

    `N: 1` is a layout if `N` is in `defined_names`, and may otherwise be a label.
    """
    return _extract_cached(
        logical_line,
        _find_words(logical_line.code) & defined_names if defined_names else frozenset(),
    )


@functools.lru_cache(maxsize=limits.LINE_CACHE_SIZE)
def _find_words(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", code))


@functools.lru_cache(maxsize=limits.LINE_CACHE_SIZE)
def _extract_cached(logical_line: LogicalLine, defined_names: Set[str]) -> Sequence[SheetStatement]:
    return tuple(_iter_statements(logical_line, defined_names))


def _iter_statements(
    logical_line: LogicalLine, defined_names: Set[str]
) -> Iterator[SheetStatement]:
    if len(logical_line.code.strip()) > limits.MAX_LOG_LINE_LENGTH:
        error_text = f"the line exceeds the limit of {limits.MAX_LOG_LINE_LENGTH:,} characters"
        definition = _DEFINITION_PATTERN.match(logical_line.code[:200])
        yield SheetStatement(
            logical_line.first_line,
            logical_line.last_line,
            0,
            "",
            definition and definition["name"],
            error_text=error_text,
        )
        return
    if check := CHECK_PATTERN.match(logical_line.code):
        label = check["label"] and check["label"][1:-1]
        yield _make_statement(logical_line, check.end())._replace(kind="check", label=label)
        return
    # fast path for the most common line
    if literal := _LAYOUT_LITERAL_PATTERN.fullmatch(logical_line.skeleton):
        start = logical_line.code.index("(")
        source = logical_line.code[start:].rstrip()
        yield SheetStatement(
            logical_line.first_line,
            logical_line.last_line,
            start,
            source,
            literal[1],
            is_from_log=literal[2] == ":",
        )
        return
    if "()" in logical_line.code and (
        unpacked := _INDEX_UNPACKING_PATTERN.fullmatch(logical_line.code)
    ):
        for name, axis in zip(unpacked.groups()[:3], "xyz", strict=True):
            if name != "_":
                source = f"{unpacked[4]}{unpacked[5].title()}.{axis}"
                yield SheetStatement(
                    logical_line.first_line, logical_line.last_line, unpacked.start(4), source, name
                )
        return
    declaration = (
        _DECLARATION_PATTERN.fullmatch(logical_line.code) if ";" in logical_line.code else None
    )
    if declaration and (
        declaration["head"].split("::")[-1] in defined_names
        or _CUTE_TYPE_PATTERN.match(declaration["head"])
    ):
        start = declaration.start("head")
        yield SheetStatement(
            logical_line.first_line,
            logical_line.last_line,
            start,
            declaration["type"],
            declaration["name"],
            is_declaration=True,
        )
        return
    head = _DEFINITION_PATTERN.match(logical_line.code) if "=" in logical_line.skeleton else None
    qualifier = tuple(re.findall(r"\w+", head["owner"])) if head else ()
    is_declaration = bool(head and head["type"])
    if head and (head["update"] or (head["others"] and "make_layout_tv" not in logical_line.code)):
        error_text = (
            "augmented and multiple assignments are unsupported; write a definition such as N = 2*M"
        )
        yield _make_statement(logical_line, head.end())._replace(
            name=head["name"], qualifier=qualifier, error_text=error_text
        )
        return
    label = None if head else _match_label(logical_line, defined_names)
    head = head or label
    name = re.sub(r"\W", "_", head["name"]) if head else None
    statement = _make_statement(logical_line, head.end() if head else 0)._replace(
        name=name, is_from_log=bool(label), qualifier=qualifier, is_declaration=is_declaration
    )
    if _MLIR_VALUE_PATTERN.search(logical_line.code) and (
        types := [*_iter_embedded_layouts(logical_line)]
    ):
        # The last type is the result's; the others are those of the operands.
        yield types[-1]._replace(name=name, error_text=None)
        return
    skeleton = (
        logical_line.skeleton.partition(":" if label else "=")[2] if head else logical_line.skeleton
    )
    skeleton = skeleton.strip(" \t;:,.").removeprefix("return").strip()
    has_second_label = _SECOND_LABEL_PATTERN.search(skeleton) is not None
    has_separate_strides = "torch.Size" in skeleton or re.search(r"(?i)[\s,;]strides?", skeleton)
    is_compiler_note = _COMPILER_LIST_PATTERN.match(statement.source) and (label or not head)
    is_expression = (
        len(skeleton) < 2000 and not is_compiler_note and _EXPRESSION_PATTERN.fullmatch(skeleton)
    )
    begins_as_layout = not has_second_label and _LAYOUT_START_PATTERN.match(statement.source)
    if (
        (is_expression and not has_separate_strides)
        or begins_as_layout
        or (name and skeleton.endswith("("))
    ):
        yield statement
        return
    embedded = list(_iter_embedded_layouts(logical_line))
    is_call = re.match(r"[\w.:]+(<>)?\(", skeleton)
    if embedded and not (head and not label and not has_second_label and is_call):
        yield from embedded
    else:
        yield statement._replace(kind="value" if embedded else "prose")


def _match_label(logical_line: LogicalLine, defined_names: Set[str]) -> re.Match[str] | None:
    """Return the match of a leading label, as in `sA: (4,8):(8,1)`, or None, as for `N:1`."""
    label = _LABEL_PATTERN.match(logical_line.code)
    if (
        not label
        or re.fullmatch(r"_\d+", label["name"])
        or re.search(r"\s[ox]\s|-|\sif\s.*\selse\s", label["name"])
    ):
        return None
    remainder = logical_line.skeleton.partition(":")[2].strip()
    source = logical_line.code[label.end() :]
    if re.match(r"[^\s:]+\s*:(?!:)\s*\S", remainder) or re.match(
        rf"\s*(?:{LAYOUT_PREFIX_REGEX})", source
    ):
        return label
    is_stride = (
        label["index"] or label["name"] in defined_names or re.fullmatch(r"[-\w*/+@ ]*", remainder)
    )
    is_field = SKIPPED_FIELD_PATTERN.fullmatch(label["name"]) or " " in label["name"]
    return label if is_field or (source[:1].isspace() and not is_stride) else None


def _make_statement(logical_line: LogicalLine, start: int) -> SheetStatement:
    """Return an unnamed statement for the code of `logical_line` from the offset `start`.

    Trailing punctuation is removed, and a shape's missing first `(` is restored with a warning.
    """
    prefix = _EXPRESSION_PREFIX_PATTERN.match(logical_line.code, start)
    start = prefix.end() if prefix else start
    source = logical_line.code[start:].rstrip(" \t\n;,")
    if (referenced_type := source.rstrip("&").removesuffix("const").rstrip()).endswith(">"):
        source = referenced_type  # a type that is followed by `const&`
    # print_tensor's output ends with a colon, but `(4,8):` is a layout whose stride is missing.
    if source.endswith(":") and (":" in source[:-1] or source[-2:-1] in ">}"):
        source = source[:-1]
    statement = SheetStatement(logical_line.first_line, logical_line.last_line, start, source)
    shape, colon, _ = source.partition(":")
    if colon and shape.count(")") == shape.count("(") + 1 and re.fullmatch(r"[\s\d_?,()]+", shape):
        warning_text = "the shape's first '(' is missing, and was inserted"
        return statement._replace(
            start_offset=start - 1, source="(" + source, warning_text=warning_text
        )
    return statement


def _iter_embedded_layouts(logical_line: LogicalLine) -> Iterator[SheetStatement]:
    """Yield a statement for each layout in the unstructured text of `logical_line`."""
    for match in find_layouts(logical_line.code):
        start, source, warning_text = match.start, match.source, None
        if match.numpy_dtype:
            start -= len("from_bytes(")
            source = f"from_bytes({source}, {match.numpy_dtype})"
        elif match.numpy_dtype is not None:
            warning_text = (
                "the strides are read as elements, but NumPy's are in bytes; for byte strides, "
                "write from_bytes(layout, f16) with the element type"
            )
        statement = SheetStatement(
            logical_line.first_line,
            logical_line.last_line,
            start,
            source,
            match.name,
            is_from_log=True,
        )
        yield statement._replace(warning_text=warning_text, error_text=match.error_text)
