"""Parser from PTX text to functions whose instructions carry their debug locations."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.kernels.ptx.call_site_recovery import recover_call_sites
from layouts.kernels.ptx.instructions import (
    DebugFrame,
    DebugLocation,
    Instruction,
    Register,
    ScalarType,
    parse_mnemonic,
    parse_scalar_type,
)
from layouts.kernels.ptx.operand_parser import IDENTIFIER_PATTERN, parse_operands


class PtxVariable(NamedTuple):
    """A variable or parameter declared in PTX."""

    name: str
    space: str
    size: int  # in bytes; 0 for dynamic shared memory
    alignment: int
    is_pointer: bool = False
    is_array: bool = False  # a struct passed by value is declared as a byte array


@dataclass(frozen=True)
class PtxFunction:
    """A `.entry` (kernel) or `.func` definition.

    `required_block` and `required_cluster` are empty if the directive is absent.
    """

    name: str
    is_kernel: bool
    parameters: tuple[PtxVariable, ...]
    results: tuple[PtxVariable, ...]
    body: tuple[Instruction, ...]
    variables: tuple[PtxVariable, ...]
    required_block: tuple[int, ...] = ()  # from `.reqntid`
    required_cluster: tuple[int, ...] = ()


@dataclass(frozen=True)
class PtxModule:
    """A parsed PTX file: its functions, module-scope variables and `.target`."""

    functions: dict[str, PtxFunction]
    variables: tuple[PtxVariable, ...]
    target: str

    @property
    def kernels(self) -> list[PtxFunction]:
        return [function for function in self.functions.values() if function.is_kernel]


_COMMENT_PATTERN = re.compile(r'"[^"\n]*"|(//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL)
_TOKEN_PATTERN = re.compile(
    r"\s*(?:(?P<line>\.(?:loc|file|version|target|address_size)\b[^\n]*)"
    r"|(?P<section>\.section\b[^{]*\{[^}]*\})"
    r"|(?P<head>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b"
    r"(?:\.pragma\b[^;]*;|(?!\.pragma\b)[^{;])*[{;])"
    rf"|(?P<brace>[{{}}])|(?P<label>{IDENTIFIER_PATTERN})\s*:(?!:)|(?P<statement>[^;]*);)"
)
_FUNCTION_HEADER_PATTERN = re.compile(
    rf"\.(entry|func)\s*(?:\(([^)]*)\))?\s*({IDENTIFIER_PATTERN})\s*(?:\(([^)]*)\))?([^()]*)$"
)
_INSTRUCTION_PATTERN = re.compile(
    rf"(?:@\s*(!?)\s*({IDENTIFIER_PATTERN})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL
)
_STATE_SPACE_PATTERN = re.compile(r"\.(shared|global|const|local|param|reg)\b")


def _parse_declaration(text: str) -> list[PtxVariable]:
    """Return the variables of one declaration, such as `.shared .align 4 .b8 a[1024]`."""
    text = text.partition("=")[0]
    qualifiers = re.findall(r"\.(\w+)", text)
    scalar_type = next(filter(None, map(parse_scalar_type, qualifiers)), ScalarType("b", 8))
    vector_length = next((length for length in (2, 4, 8) if f"v{length}" in qualifiers), 1)
    element_size = scalar_type.total_bytes * vector_length
    alignment_match = re.search(r"\.align\s+(\d{1,9})", text)
    alignment = max(int(alignment_match[1]), 1) if alignment_match else element_size
    space = space_match[1] if (space_match := _STATE_SPACE_PATTERN.search(text)) else ""
    return [
        PtxVariable(
            name,
            space,
            element_size
            * math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", suffix)),
            alignment,
            is_pointer="ptr" in qualifiers,
            is_array=bool(suffix),
        )
        for name, suffix in re.findall(
            rf"(?<![.\w$])({IDENTIFIER_PATTERN})((?:\s*\[\d{{0,12}}\])*)", text
        )
    ]


def _decode_file_name(name: str) -> str:
    """Decode the octal escapes that compilers emit for the non-ASCII bytes of `name`."""
    return os.fsdecode(
        re.sub(rb"\\([0-3][0-7]{2})", lambda escape: bytes([int(escape[1], 8)]), os.fsencode(name))
    )


class _DebugLocationTracker:
    """Tracks the current `DebugLocation` across `.loc` directives.

    nvcc emits a chain of inlined-at frames only once and later names just the direct caller.
    `locations_by_frame` therefore keeps every chain recorded for a frame, most recent last.
    """

    def __init__(self, text: str) -> None:
        file_directives = re.findall(r'^[ \t]*\.file\s+(\d+)\s+"([^"\n]*)"', text, re.MULTILINE)
        self.file_names = {
            file_index: _decode_file_name(name) for file_index, name in file_directives
        }
        self.locations_by_frame: dict[DebugFrame, dict[DebugLocation, None]] = {}
        # The locations that were emitted since the last instruction.
        self.pending_locations: dict[DebugFrame, DebugLocation] = {}
        self.current_location = DebugLocation()
        self.previous_frame: DebugFrame | None = None
        self.is_in_inline_assembly = False

    def apply_directive(self, directive: str) -> None:
        """Update `current_location` from the `.loc` line `directive`."""
        positions = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d{1,9})\s+(\d{1,9})", directive)
        frames = [
            DebugFrame(
                self.file_names.get(file_index, f"file {file_index}"), int(line), int(column)
            )
            for file_index, line, column in positions
        ]
        # A repeated position starts inline assembly, whose lines are numbered as if they were
        # source lines. Those positions are ignored.
        previous_frame, self.previous_frame = self.previous_frame, frames[0] if frames else None
        if frames and frames[0] == previous_frame and frames[0] in self.pending_locations:
            self.is_in_inline_assembly = True
        elif (
            frames
            and previous_frame
            and self.is_in_inline_assembly
            and frames[0]._replace(line=previous_frame.line) == previous_frame
        ):
            if frames[0].line > previous_frame.line:
                return
        else:
            self.is_in_inline_assembly = False
        if not frames:
            return
        if not frames[0].line:  # line 0 marks compiler-generated code or several merged lines
            self.current_location = self.current_location._replace(
                is_ambiguous=True, is_discontinuous=True
            )
            return
        caller = DebugLocation()
        if len(frames) > 1:
            candidates = [*self.locations_by_frame.get(frames[1], [DebugLocation((frames[1],))])]
            has_several_chains = len({candidate.frames for candidate in candidates}) > 1
            inferred_caller = DebugLocation(
                candidates[-1].frames,
                candidates[-1].is_ambiguous or has_several_chains,
                has_several_chains,
            )
            if frames[1] in (current_frames := self.current_location.frames):
                inferred_caller = DebugLocation(
                    current_frames[current_frames.index(frames[1]) :],
                    inferred_caller.is_ambiguous,
                    self.current_location.is_discontinuous,
                )
            caller = self.pending_locations.get(frames[1], inferred_caller)
        self.current_location = DebugLocation(
            (frames[0], *caller.frames[: limits.MAX_DEPTH]), *caller[1:]
        )
        self.pending_locations[frames[0]] = self.current_location
        recorded_locations = self.locations_by_frame.setdefault(frames[0], {})
        recorded_locations.pop(self.current_location, None)
        recorded_locations[self.current_location] = None


class _BraceScope(NamedTuple):
    """An open `{ }` scope of a function, with the names that it declares."""

    start_index: int  # index of its first instruction in the function body
    declared_names: list[str]
    vector_lengths: dict[str, int]  # by vector register name


def _expand_vector_registers(
    instruction: Instruction, vector_lengths: dict[str, int]
) -> Instruction:
    """Replace each vector register `v` in `instruction` by its elements `{v.x, v.y, ...}`.

    The aliases `v.r`, `v.g`, `v.b` and `v.a` become `v.x`, `v.y`, `v.z` and `v.w`.
    """
    color_aliases = {
        f"{name}.{color}": f"{name}.{axis}"
        for name in vector_lengths
        for color, axis in zip("rgba", "xyzw", strict=True)
    }
    operands = (
        tuple(Register(f"{operand.name}.{axis}") for axis in "xyzw"[: vector_lengths[operand.name]])
        if isinstance(operand, Register) and operand.name in vector_lengths
        else operand
        for operand in instruction.operands
    )
    return replace(instruction, operands=tuple(operands)).rename_registers(color_aliases)


class _PtxParser:
    """Builds functions and variables from the tokens that `_TOKEN_PATTERN` matches."""

    def __init__(self, text: str) -> None:
        self.location_tracker = _DebugLocationTracker(text)
        self.functions: dict[str, PtxFunction] = {}
        self.module_variables: list[PtxVariable] = []
        self.function_variables: list[PtxVariable] = []
        self.current_function: PtxFunction | None = None
        self.body: list[Instruction] = []
        self.scopes: list[_BraceScope] = []
        self.closed_scope_count = 0

    def parse_token(self, kind: str, text: str, line: int) -> None:
        """Process the token `text` on PTX line `line`. `kind` is its `_TOKEN_PATTERN` group."""
        if kind == "line" and text.startswith(".loc"):
            self.location_tracker.apply_directive(text)
        elif kind == "head":
            self._start_function(text)
        elif kind == "statement" and text.startswith("."):
            self._parse_directive(text)
        elif kind in ("line", "section") or not text:
            return
        elif not self.scopes:
            raise LayoutError(f"{text.split()[0][:40]!r} is outside any .entry or .func")
        elif kind == "label":
            self.scopes[-1].declared_names.append(text)
            self.body.append(Instruction(parse_mnemonic("label"), (Register(text),), line))
        elif text == "{":
            self.scopes.append(_BraceScope(len(self.body), [], {}))
            if len(self.scopes) > limits.MAX_DEPTH:
                raise LayoutError(f"braces are nested more than {limits.MAX_DEPTH} levels deep")
        elif text == "}":
            self._close_scope()
        elif instruction_match := _INSTRUCTION_PATTERN.fullmatch(text):
            negation, guard_name, mnemonic, operands = instruction_match.groups()
            self.body.append(
                Instruction(
                    parse_mnemonic(mnemonic),
                    parse_operands(operands),
                    line,
                    Register(guard_name, bool(negation)) if guard_name else None,
                    self.location_tracker.current_location,
                )
            )
            self.location_tracker.pending_locations = {}
        else:
            raise LayoutError(f"expected an instruction, got {' '.join(text.split())[:60]!r}")

    def _start_function(self, text: str) -> None:
        """Parse the function header `text`, and open its scope unless it is a prototype."""
        header_match = _FUNCTION_HEADER_PATTERN.search(re.sub(r"\.attribute\s*\(.*?\)\)", "", text))
        if self.scopes or not header_match:
            raise LayoutError(
                "expected '}' before this function header"
                if self.scopes
                else "malformed .entry or .func header"
            )
        if text.endswith(";"):  # a prototype without a body
            return
        results, parameters = (
            tuple(
                variable
                for declaration in (header_match[group_index] or "").split(",")
                for variable in _parse_declaration(declaration)[:1]
            )
            for group_index in (2, 4)
        )
        directive_matches = [
            re.search(rf"\.{directive}([\d\s,]+)", header_match[5])
            for directive in ("reqntid", "reqnctapercluster")
        ]
        block, cluster = (
            tuple(map(int, re.findall(r"\d{1,9}", directive_match[1]))) if directive_match else ()
            for directive_match in directive_matches
        )
        self.current_function = PtxFunction(
            header_match[3], header_match[1] == "entry", parameters, results, (), (), block, cluster
        )
        self.scopes, self.body, self.function_variables = [_BraceScope(0, [], {})], [], []
        self.location_tracker.current_location = DebugLocation()

    def _parse_directive(self, text: str) -> None:
        """Record the variables, registers or `.branchtargets` list that `text` declares."""
        if text.startswith(".branchtargets") and self.body:
            self.body[-1] = replace(
                self.body[-1],
                mnemonic=parse_mnemonic("targets"),
                operands=(
                    *self.body[-1].operands,
                    *parse_operands(text.removeprefix(".branchtargets")),
                ),
            )
        for variable in (
            _parse_declaration(text)
            if _STATE_SPACE_PATTERN.search(text) and "callprototype" not in text
            else ()
        ):
            if variable.space in ("reg", "param") and self.scopes:
                range_match = re.search(rf"{re.escape(variable.name)}<(\d{{1,3}})>", text)
                indices = range(int(range_match[1]) if range_match else 0)
                names, scope = (
                    [f"{variable.name}{index}" for index in ("", *indices)],
                    self.scopes[-1],
                )
                if variable.space == "reg" and (vector_match := re.search(r"\.v([24])\b", text)):
                    scope.vector_lengths.update(dict.fromkeys(names, int(vector_match[1])))
                    names = [f"{name}.{axis}" for name in names for axis in "xyzw"]
                scope.declared_names.extend(names)
            else:
                (self.function_variables if self.scopes else self.module_variables).append(variable)

    def _close_scope(self) -> None:
        """Close the innermost scope, and finish the function if it was the outermost.

        Inline assembly reuses the same names in many scopes, so the names declared in a nested
        scope get a unique `#N` suffix.
        """
        start_index, declared_names, vector_lengths = self.scopes.pop()
        if vector_lengths:
            self.body[start_index:] = [
                _expand_vector_registers(instruction, vector_lengths)
                for instruction in self.body[start_index:]
            ]
        self.closed_scope_count += 1
        if self.scopes and declared_names:
            unique_names = {name: f"{name}#{self.closed_scope_count}" for name in declared_names}
            self.body[start_index:] = [
                instruction.rename_registers(unique_names)
                for instruction in self.body[start_index:]
            ]
        elif not self.scopes and self.current_function:
            function = replace(
                self.current_function,
                body=recover_call_sites(self.body),
                variables=tuple(self.function_variables),
            )
            self.functions[function.name] = function


def parse_ptx(text: str, file: str) -> PtxModule:
    """Parse the PTX module `text`. `file` names it in the LayoutError raised for bad syntax."""
    text = re.sub(r"(?m)^[ \t]*// end inline asm", ".loc //", text)
    text = _COMMENT_PATTERN.sub(
        lambda comment: "\n" * comment[0].count("\n") + " " if comment[1] else comment[0], text
    ).rstrip("\0 \t\r\n")
    if not (target_match := re.search(r"^[ \t]*\.target\s+(\w+)", text, re.MULTILINE)):
        raise LayoutError(f"{file} is not PTX: it has no .target directive")
    parser, position, counted_position, line = _PtxParser(text), 0, 0, 1
    while position < len(text):
        token = _TOKEN_PATTERN.match(text, position)
        kind = token and token.lastgroup
        start = token.start(kind) if token and kind else len(text) - len(text[position:].lstrip())
        line, counted_position = line + text.count("\n", counted_position, start), start
        try:
            if not token or not kind:
                raise LayoutError(
                    "expected ';' after the last statement; the file may be truncated"
                )
            parser.parse_token(kind, token[kind].strip(), line)
        except LayoutError as error:
            raise error.replace_message(f"{file}:{line}: {error.message}") from None
        position = token.end()
    if parser.scopes:
        raise LayoutError(
            f"{file}:{line}: expected '}}' after the last function; the file may be truncated"
        )
    return PtxModule(parser.functions, tuple(parser.module_variables), target_match[1])
