"""The quick fixes that F4 offers for a statement, as edits to the sheet's text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from layouts.algebra.byte_swizzles import as_bytes
from layouts.core.dtypes import find_dtype, require_dtype
from layouts.core.errors import LayoutError, UnboundName, UnknownValueError
from layouts.core.int_tuple import format_tuple
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.tensor import get_dtype, get_tile
from layouts.sheets.sheet import Outcome, Sheet
from layouts.sheets.value_types import format_value, to_tensor
from layouts.syntax import ast
from layouts.syntax.parser import parse_expression

if TYPE_CHECKING:
    from layouts.hardware.access_costs import SectorCost
    from layouts.hardware.coalesced_layouts import CoalescedLayout


class LineEdit(NamedTuple):
    """A replacement of the lines `first_line` to `last_line`, inclusive, with `text`.

    The cursor moves to the end of `cursor_line`, or to the end of `text` if that is None.
    """

    first_line: int
    last_line: int
    text: str
    cursor_line: int | None = None


class QuickFix(NamedTuple):
    """A fix for a statement. `build_edit` takes the user's answer to `prompt`.

    If `prompt` is empty, the user is not asked and the answer is the empty string.
    """

    description: str
    build_edit: Callable[[str], LineEdit]
    prompt: str = ""
    hint: str = ""
    default_answer: str = ""


def find_quick_fix(sheet: Sheet, index: int, outcome: Outcome) -> QuickFix | None:
    """Return the fix for statement `index` of `sheet`, whose outcome is `outcome`, or None.

    For a failed check this computes the diagnosis, which can be slow the first time.
    """
    if isinstance(outcome, UnknownValueError):
        return _make_value_fix(sheet, index, outcome.unknowns[0])
    if isinstance(outcome, LayoutError):
        return None
    if outcome.is_ambiguous and not outcome.report and not get_dtype(outcome.value):
        return _make_byte_swizzle_fix(sheet, index, outcome)
    return _find_report_fix(sheet, index, outcome) if outcome.report else None


def _find_report_fix(sheet: Sheet, index: int, result: Result[object]) -> QuickFix | None:
    """Return the fix for the check, tuning, descriptor violation or costly access in `result`."""
    from layouts.descriptors.verdicts import RuleViolation
    from layouts.formulas.validation import Validation
    from layouts.hardware.access_costs import BankCost, SectorCost
    from layouts.hardware.tuner import TuningReport
    from layouts.sheets.checks import CheckReport

    match result.report:
        case CheckReport(is_thread_value=True, wanted=True, ok=False):
            operands = ", ".join(
                operand.strip() for operand in sheet.statements[index].source.split("==")
            )
            line = f"{make_unique_name(sheet, 'moves')} = convert({' '.join(operands.split())})"
            return QuickFix(
                "inserts the conversion between the two layouts",
                lambda _: _make_insertion_edit(sheet, index, line),
            )
        case CheckReport(outcome=Validation(diagnosis=diagnosis)) if diagnosis and diagnosis.layout:
            line = f"{make_unique_name(sheet, 'inferred')} = {diagnosis.layout.text}"
            return QuickFix(
                "inserts the layout that passes the check",
                lambda _: _make_insertion_edit(sheet, index, line),
            )
        case TuningReport():
            tile = _get_call_arguments(sheet, index, "tune").get("tile", "")
            return _make_layout_fix(sheet, index, tile, format_value(result.value), "best", "tuned")
        case (
            RuleViolation(nearest=Layout() as nearest, nearest_for=str() as parameter) as violation
        ):
            argument = _get_call_arguments(sheet, index, violation.kind).get(parameter, "")
            return _make_layout_fix(
                sheet, index, argument, nearest.text, "nearest legal", "legal_tile"
            )
        case BankCost() as cost if cost.status == "costly":
            return _make_tune_fix(sheet, index)
        case SectorCost() as cost if cost.status == "costly":
            return _make_coalescing_fix(sheet, index, cost)
    return None


def make_unique_name(sheet: Sheet, stem: str) -> str:
    """Return the first of `stem`, `stem2`, `stem3`, ... that `sheet` does not define."""
    used_names = {statement.name for statement in sheet.statements}
    candidates = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in used_names)


def _make_insertion_edit(sheet: Sheet, index: int, line: str) -> LineEdit:
    """Return an edit that inserts `line` after statement `index`."""
    last_line = sheet.statements[index].last_line
    return LineEdit(last_line, last_line, f"{sheet.lines[last_line]}\n{line}")


def _make_replacement_edit(
    sheet: Sheet, index: int, start: int, end: int, replacement: str
) -> LineEdit:
    """Return an edit that replaces characters `start` to `end` of statement `index`."""
    statement = sheet.statements[index]
    original = "\n".join(sheet.lines[statement.first_line : statement.last_line + 1])
    start, end = (max(statement.start_offset + offset, 0) for offset in (start, end))
    return LineEdit(
        statement.first_line, statement.last_line, original[:start] + replacement + original[end:]
    )


def _make_value_fix(sheet: Sheet, index: int, unknown: UnboundName) -> QuickFix:
    """Return a fix that prompts for the value of `unknown`.

    A name is defined at the top of the sheet, and a `?` is replaced in place.
    """
    last_line, source_index, hint = sheet.statements[index].last_line, index, ""
    if is_dynamic := unknown.is_dynamic:
        source_index, unknown = next(
            (previous_index, candidate)
            for previous_index in range(index, -1, -1)
            if isinstance(error := sheet.get_cached_outcome(previous_index), UnknownValueError)
            for candidate in error.unknowns
            if candidate.name == unknown.name and candidate.start >= 0
        )
        text = sheet.statements[source_index].source
        before, after = text[: unknown.start][-40:], text[unknown.end :][:20]
        hint = " ".join(f"{before}⟦{text[unknown.start : unknown.end]}⟧{after}".split())

    def build_edit(answer: str) -> LineEdit:
        if not is_dynamic and re.fullmatch(r"[\w:.]+", answer) and find_dtype(answer):
            return LineEdit(0, 0, f"{unknown.name} = {answer}\n{sheet.lines[0]}", last_line + 1)
        if not re.fullmatch(r"-?[0-9]{1,18}", answer):
            raise LayoutError(f"the value must be an integer{'' if is_dynamic else ' or a type'}")
        unknown.require_divisible(value := int(answer))
        if is_dynamic:
            edit = _make_replacement_edit(
                sheet, source_index, unknown.start, unknown.end, str(value)
            )
            return edit._replace(cursor_line=last_line)
        return LineEdit(0, 0, f"{unknown.name} = {value}\n{sheet.lines[0]}", last_line + 1)

    constraint = f", a multiple of {unknown.divisor}" if unknown.divisor > 1 else ""
    prompt = f"{'The dynamic value' if is_dynamic else f'The value of {unknown.name}'}{constraint}"
    return QuickFix(
        "prompts for the value", build_edit, prompt, hint or "An integer, or a type such as half_t"
    )


def _make_byte_swizzle_fix(sheet: Sheet, index: int, result: Result[object]) -> QuickFix:
    """Return a fix that prompts for an element type, and wraps statement `index` in `as_bytes`."""

    def build_edit(answer: str) -> LineEdit:
        dtype, source = require_dtype(answer), sheet.statements[index].source
        as_bytes(to_tensor(result.value), dtype)  # raises if the swizzle would split an element
        return _make_replacement_edit(sheet, index, 0, len(source), f"as_bytes({source}, {dtype})")

    return QuickFix(
        "applies the swizzle to byte offsets",
        build_edit,
        "The element type",
        "Such as f16, f32 or e4m3",
        "f16",
    )


def _get_call_arguments(sheet: Sheet, index: int, function_name: str) -> dict[str, str]:
    """Return the source text of each argument of statement `index`, by parameter name.

    The result is empty unless the statement is a call of `function_name`.
    """
    from layouts.sheets.registry import OPERATION_REGISTRY

    source = sheet.statements[index].source
    call = parse_expression(source)
    if not isinstance(call, ast.Apply) or ast.get_qualified_name(call.target) != [function_name]:
        return {}
    ends = [*(item.position for item in call.items[1:]), len(source) - 1]
    parameter_names, arguments = iter(OPERATION_REGISTRY[function_name].parameters.parameters), {}
    for item, end in zip(call.items, ends, strict=True):
        is_keyword = isinstance(item, ast.Keyword)
        name = item.name if isinstance(item, ast.Keyword) else next(parameter_names, "")
        text = (
            source[item.position : end].partition("=")[2]
            if is_keyword
            else source[item.position : end]
        )
        arguments[name] = " ".join(text.split()).rstrip(",")
    return arguments


def _make_layout_fix(
    sheet: Sheet, index: int, argument: str, layout_text: str, adjective: str, stem: str
) -> QuickFix:
    """Return a fix that redefines `argument` as `layout_text`, if it is a name in `sheet`.

    Otherwise the fix adds a line that defines a new name based on `stem`.
    """
    definition_index = sheet.find_definition(argument, index)
    if definition_index is None:
        line = f"{make_unique_name(sheet, stem)} = {layout_text}"
        return QuickFix(
            f"inserts the {adjective} layout",
            lambda _: _make_insertion_edit(sheet, index, line),
        )
    edit = _make_replacement_edit(
        sheet, definition_index, 0, len(sheet.statements[definition_index].source), layout_text
    )
    return QuickFix(f"redefines `{argument}` as the {adjective} layout", lambda _: edit)


def _make_tune_fix(sheet: Sheet, index: int) -> QuickFix | None:
    """Return a fix that adds a `tune` line for the tile of the `banks` statement `index`.

    It includes the accesses of the earlier `banks` statements on that tile.
    """
    from layouts.hardware.access_costs import BankCost

    arguments = _get_call_arguments(sheet, index, "banks")
    if not {"layout", "dtype", "tv"} <= arguments.keys():
        return None
    tile, dtype = arguments["layout"], arguments["dtype"]
    accesses, count_by_op = [], dict[str, int]()
    for other_index in range(index + 1):
        outcome = sheet.get_cached_outcome(other_index)
        if not isinstance(outcome, Result) or not isinstance(outcome.report, BankCost):
            continue
        other_arguments = _get_call_arguments(sheet, other_index, "banks")
        # Skip a statement that uses a name which has been redefined since, because the name would
        # have a different value on the new line.
        is_current = all(
            sheet.find_definition(".".join(name), index) == definition_index
            for name, definition_index in sheet.get_dependencies(other_index).items()
        )
        if (
            is_current
            and "tv" in other_arguments
            and (other_arguments.get("layout"), other_arguments.get("dtype")) == (tile, dtype)
        ):
            op = outcome.report.access.op.replace(".", "_")
            count_by_op[op] = count = count_by_op.get(op, 0) + 1
            accesses.append(f"{op}{f'_{count}' if count > 1 else ''}={other_arguments['tv']}")
    line = f"{make_unique_name(sheet, 'best')} = tune({tile}, {dtype}, {', '.join(accesses)})"
    return QuickFix(
        "searches for a swizzle or padding", lambda _: _make_insertion_edit(sheet, index, line)
    )


@lru_cache(maxsize=4)  # each update of the details asks for the fix
def _find_coalesced_layout(
    cost: SectorCost, max_bits: int, min_bits: int
) -> CoalescedLayout | None:
    from layouts.hardware.coalesced_layouts import find_coalesced_layout

    return find_coalesced_layout(cost.access, max_bits, min_bits)


def _format_tiled_copy(atom: str, coalesced: CoalescedLayout, extents: tuple[int, ...]) -> str:
    """Return the expression that tiles the copy `atom` as `coalesced`, on data of `extents`."""
    if (layouts := coalesced.split_by_mode(extents)) is None:
        return f"make_tiled_copy({atom}, {coalesced.layout.text}, {format_tuple(extents)})"
    return f"make_tiled_copy_tv({atom}, {layouts[0].text}, {format_tuple(layouts[1])})"


def _make_coalescing_fix(sheet: Sheet, index: int, cost: SectorCost) -> QuickFix | None:
    """Return a fix that gives the `coalescing` statement `index` a coalesced thread-value layout.

    A named layout is redefined, and so is a named tiled copy, which keeps its atom. For any other
    argument, such as an MMA's operand, the fix inserts a new layout and its cost.
    """
    from layouts.atoms.atom import CopyAtom
    from layouts.hardware.vector_access import MAX_VECTOR_BITS

    arguments, extents = _get_call_arguments(sheet, index, "coalescing"), cost.access.data.extents
    if not {"layout", "dtype"} <= arguments.keys():
        return None
    name, atom, value = arguments.get("tv", ""), None, None
    if (definition_index := sheet.find_definition(name, index)) is not None:
        outcome = sheet.get_cached_outcome(definition_index)
        value = outcome.value if isinstance(outcome, Result) else None
        atom = (
            _get_call_arguments(sheet, definition_index, "make_tiled_copy_tv")
            or _get_call_arguments(sheet, definition_index, "make_tiled_copy")
        ).get("atom")
    # If `align` is not a literal, only the current width is known to satisfy it.
    align = arguments.get("align", "16")
    max_bits = min(8 * (int(align) if align.isdecimal() else cost.width), MAX_VECTOR_BITS)
    min_bits = 0
    if atom and isinstance(value, CopyAtom):
        max_bits, min_bits = min(max_bits, value.traits.bits), value.traits.required_bits
    if (coalesced := _find_coalesced_layout(cost, max_bits, min_bits)) is None:
        return None
    if atom and isinstance(value, CopyAtom):
        copy = _format_tiled_copy(atom, coalesced, extents)
        return _make_layout_fix(sheet, index, name, copy, "coalesced", "coalesced")
    tv = f"make_tv({coalesced.layout.text}, {format_tuple(extents)})"
    if get_tile(value) or isinstance(value, Layout):
        text = tv if get_tile(value) else coalesced.layout.text
        return _make_layout_fix(sheet, index, name, text, "coalesced", "coalesced")
    new_name = make_unique_name(sheet, "coalesced")
    align_argument = f", align={align}" if "align" in arguments else ""
    cost_line = (
        f"coalescing({arguments['layout']}, {arguments['dtype']}, {new_name}{align_argument})"
    )
    # Without `tv`, the operand may be one thread's partition, which the new layout cannot index.
    lines = f"{new_name} = {tv}" + (f"\n{cost_line}" if name else "")
    return QuickFix(
        "inserts a coalesced thread-value layout",
        lambda _: _make_insertion_edit(sheet, index, lines),
    )
