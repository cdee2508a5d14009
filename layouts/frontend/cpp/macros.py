"""The macros that nvcc and CUTLASS predefine, and the expansion of macros."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from layouts.core import limits
from layouts.core.errors import LayoutError

LITERAL_REGEX = r""""(?:\\.|[^"\\\n])*"|(?<!\d)'(?:\\.|[^'\\\n])+'"""
# a newline, then the number of the next source line
LINE_MARKER_PATTERN = re.compile(r"\n\x01(\d+)\x01")
_IDENTIFIER_PATTERN = re.compile(rf"{LITERAL_REGEX}|\b([A-Za-z_]\w*)")
# These macros affect how code is compiled and not what it computes, so they expand to nothing.
_ATTRIBUTE_MACRO_PATTERN = re.compile(
    r"CUT(?:E|LASS)_(?:HOST|DEVICE|GLOBAL|GRID_CONSTANT|PRAGMA|UNROLL|NO_UNROLL|GCC_UNREACHABLE"
    r"|LAMBDA_FUNC_INLINE)\w*|__(?:forceinline|noinline|grid_constant|restrict|host|device|global)__"
)
_FUNCTION_LIKE_ATTRIBUTES = (
    "__launch_bounds__",
    "__align__",
    "alignas",
    "CUTE_ALIGNAS",
    "_Pragma",
    "__attribute__",
    "__cluster_dims__",
)
# The values for nvcc 13 on Linux, with C++17.
_PREDEFINED_MACROS = {
    "CUTE_STATIC_ASSERT": "static_assert",
    "CUTE_STATIC_ASSERT_V": "static_assert",
    "CUTE_INLINE_CONSTANT": "static constexpr",
    "CUTE_STL_NAMESPACE": "std",
    "__CUDACC__": "1",
    "__NVCC__": "1",
    "__linux__": "1",
    "__CUDACC_VER_MAJOR__": "13",
    "__CUDACC_VER_MINOR__": "0",
    "__cplusplus": "201703L",
    "CHAR_BIT": "8",
    "INT_MAX": "2147483647",
    "UINT_MAX": "4294967295U",
}
_NEVER_DEFINED_PATTERN = re.compile(
    r"_MSC_VER|_WIN(32|64)|__(APPLE|CUDACC_RTC|clang|INTELLISENSE|HIP\w*)__"
)
_RESERVED_NAME_PATTERN = re.compile(
    r"_[_A-Z]|(CUTE|CUTLASS|CUDA|CUDART|NV|CCCL)_|U?(INT|L?LONG|SIZE|SHRT|CHAR)\w*_M(AX|IN)$"
)
_FEATURE_MACRO_PATTERN = re.compile(r"CUT(?:E|LASS)_ARCH_\w*?SM(\d+)([AF]?)\w*_(SUPPORTED|ENABLED)")
_CUTE_REQUIRES_BODY = "std::enable_if_t<(__VA_ARGS__), int> = 0"


class Macro(NamedTuple):
    """A macro's replacement list. `parameters` is None for an object-like macro."""

    body: str
    parameters: tuple[str, ...] | None = None


class ExpansionLimitError(LayoutError):
    """A macro expansion is longer than `limits.PROSE_CHARACTERS`."""


@dataclass
class MacroTable:
    """The predefined macros for one compute capability, and those that the source defines.

    `dependencies` maps each macro that is defined or undefined inside an unresolved conditional to
    the macro of that condition, which only the compiler knows. `uses_architecture` is set once a
    lookup depends on `capability`.
    """

    capability: int  # 90 for sm_90
    definitions: dict[str, Macro | None] = field(default_factory=dict)  # None after an #undef
    dependencies: dict[str, str] = field(default_factory=dict)
    uses_architecture: bool = False

    def find_macro(self, name: str) -> Macro | None:
        """Return the macro `name`, or None if it is not known to be defined."""
        if name in self.definitions or not name.startswith(
            ("CU", "_", "alignas", "CHAR", "INT", "UINT")
        ):
            return self.definitions.get(name)
        if _ATTRIBUTE_MACRO_PATTERN.fullmatch(name):
            return Macro("")
        if name in (*_FUNCTION_LIKE_ATTRIBUTES, "__CUTE_REQUIRES"):
            return Macro("" if name in _FUNCTION_LIKE_ATTRIBUTES else _CUTE_REQUIRES_BODY, ("...",))
        if name == "__CUDA_ARCH__":
            self.uses_architecture = True
            return Macro(str(10 * self.capability))
        if feature := _FEATURE_MACRO_PATTERN.fullmatch(name):
            self.uses_architecture |= feature[3] == "ENABLED"
            is_enabled = self.capability == int(feature[1]) or (
                self.capability > int(feature[1]) < 90
            )
            return Macro("1") if is_enabled or feature[3] == "SUPPORTED" else None
        return Macro(_PREDEFINED_MACROS[name]) if name in _PREDEFINED_MACROS else None

    def find_unresolved_macro(self, name: str) -> str | None:
        """Return the macro that the user must supply to decide whether `name` is defined.

        Return None if that is already known.
        """
        if (
            name in self.dependencies
            or name in self.definitions
            or self.find_macro(name)
            or _NEVER_DEFINED_PATTERN.fullmatch(name)
        ):
            return self.dependencies.get(name)
        feature = _FEATURE_MACRO_PATTERN.fullmatch(name)
        is_too_new = feature and int(feature[1]) > self.capability
        return name if _RESERVED_NAME_PATTERN.match(name) and not is_too_new else None

    def has_open_invocation(self, line: str) -> bool:
        """Return whether the argument list of a function-like macro continues past `line`."""
        if line.count("(") <= line.count(")"):
            return False
        for identifier in _IDENTIFIER_PATTERN.finditer(line):
            macro, remainder = (
                self.find_macro(identifier[1] or ""),
                line[identifier.end() :].lstrip(),
            )
            is_unterminated = (
                macro and remainder[:1] == "(" and _split_macro_arguments(remainder, 0)[0] is None
            )
            if is_unterminated and self._find_trailing_macro(self.expand_macros(identifier[1])):
                return True
        return False

    def _find_trailing_macro(self, text: str) -> str:
        """Return the name of the function-like macro that `text` ends with, or ""."""
        name = re.split(r"\W", text.rstrip()[-200:])[-1]
        return name if (macro := self.find_macro(name)) and macro.parameters is not None else ""

    def expand_macros(self, line: str, disabled_macros: frozenset[str] = frozenset()) -> str:
        """Return `line` with every macro expanded recursively, except the `disabled_macros`.

        Raise `LayoutError` past the nesting limit, and `ExpansionLimitError` past the length limit.
        """
        fragments, position = [], 0
        while identifier := _IDENTIFIER_PATTERN.search(line, position):
            name, end = identifier[1], identifier.end()
            macro = self.find_macro(name) if name and name not in disabled_macros else None
            body = macro and macro.body
            if macro and macro.parameters is not None:
                arguments, end = _split_macro_arguments(line, end)
                body = (
                    None
                    if arguments is None
                    else self._substitute_arguments(macro, arguments, disabled_macros)
                )
            if body is None:
                fragments.append(line[position:end])
            else:
                if len(disabled_macros) > limits.MAX_DEPTH:
                    raise LayoutError(
                        f"macro nesting exceeds the depth limit of {limits.MAX_DEPTH}"
                    )
                # The space keeps `-N` from becoming `--1` if N is `-1`.
                separator = " " if body.strip()[:1] in ("+", "-") else ""
                fragments += [
                    line[position : identifier.start()],
                    separator,
                    self.expand_macros(body, disabled_macros | {name}),
                ]
                # A trailing function-like macro takes the arguments that follow, as in `#define F
                # G`.
                trailing_macro = (
                    self._find_trailing_macro(fragments[-1])
                    if line[end:].lstrip()[:1] == "("
                    else ""
                )
                if trailing_macro and trailing_macro not in (name, *disabled_macros):
                    fragments[-1] = fragments[-1].rstrip().removesuffix(trailing_macro)
                    line, end = trailing_macro + line[end:], 0
                if sum(map(len, fragments)) > limits.MAX_LOG_LINE_LENGTH:
                    raise ExpansionLimitError(
                        f"the expansion of {name} exceeds {limits.MAX_LOG_LINE_LENGTH:,} characters"
                    )
            position = end
        return "".join(fragments) + line[position:]

    def _substitute_arguments(
        self, macro: Macro, arguments: list[str], disabled_macros: frozenset[str]
    ) -> str:
        """Return the body of `macro` with `arguments` substituted and `##` applied.

        A stringized argument becomes an empty string literal.
        """
        parameters = macro.parameters or ()
        bindings = dict(zip(parameters, arguments, strict=False))
        bindings["__VA_ARGS__"] = ",".join(arguments[max(len(parameters) - 1, 0) :])

        def substitute_parameter(match: re.Match[str]) -> str:
            if match[2] not in bindings:
                return match[0]
            text = bindings[match[2]].strip(" \t")
            if match[1] == "#":
                return '""'
            if match[1] or match[3]:
                return match[1] + LINE_MARKER_PATTERN.sub(" ", text).strip()
            return (" " if text[:1] in "+-" else "") + self.expand_macros(text, disabled_macros)

        body = (
            macro.body
            if bindings["__VA_ARGS__"].strip()
            else re.sub(r",\s*##\s*__VA_ARGS__", "", macro.body)
        )
        return re.sub(
            r"\s*##\s*", "", re.sub(r"(##\s*|#|)\b(\w+)(?=(\s*##)?)", substitute_parameter, body)
        )


def count_open_parentheses(line: str) -> int:
    """Return how many more parentheses `line` opens than it closes, ignoring literals."""
    without_literals = re.sub(LITERAL_REGEX, "", line)
    return without_literals.count("(") - without_literals.count(")")


def _split_macro_arguments(line: str, start: int) -> tuple[list[str] | None, int]:
    """Return the parenthesized arguments at `start` in `line`, and the position after them.

    Return `(None, start)` if no complete argument list starts there.
    """
    if not line[start:].lstrip().startswith("("):
        return None, start
    arguments, depth, argument_start = [], 0, line.index("(", start) + 1
    for delimiter in re.compile(rf"{LITERAL_REGEX}|[(),]").finditer(line, start):
        depth += {"(": 1, ")": -1}.get(delimiter[0], 0)
        if depth == 0 or (depth, delimiter[0]) == (1, ","):
            arguments.append(line[argument_start : delimiter.start()])
            argument_start = delimiter.end()
        if depth == 0:
            return arguments, delimiter.end()
    return None, start
