"""Fuzz tests: no input text raises anything but a LayoutError."""

import random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from layouts import LayoutError
from layouts.core.table import to_index_array
from layouts.render.text.summary import format_remarks
from layouts.render.views.view_selection import ViewSettings, get_view_factories
from layouts.sheets.forms import FORMS
from layouts.sheets.log_import import convert_log_to_sheet
from layouts.sheets.registry import OPERATION_REGISTRY
from layouts.sheets.sheet import Sheet
from layouts.syntax.grammar import parse_with_grammar
from layouts.syntax.parser import parse_layout_literal
from layouts.syntax.splitter import split_statements, update_statements
from tests.oracles import brute_force

deterministic_settings = settings(
    max_examples=3 * brute_force.RANDOM_CASE_COUNT,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TERMINALS = """0 1 2 3 4 8 -1 _4 64 2**62 ? int _ None row col i A f16 "C" "row" ()
4:1 8:2 (4,8) (2,2):(1,1)
(4,8):(8,1) (2,(2,2)):(-1,(0,3)) 1@0 (2,3):(1@0,1@1) Sw<1,0,1> ptr[16b](unset) LayoutRight [0,1]
SM75_U32x4_LDSM_N SM80_16x8x8_F32F16F16F32_TN raster((4,4),2) partition_view((4,4),(2,2))"""
PUNCTUATION = (
    "( ) < > [ ] { } , : ; = == != + - * / // % ^ @ << >> o x . ! # \" ' check lambda cute::"
)
FUNCTION_NAMES = [*OPERATION_REGISTRY, *(name.replace("!", "!cute.") for name in FORMS)]


def build_compound_strategy(operands):
    """Return a strategy for calls, tuples, operators and attributes over `operands`."""
    arguments = st.lists(operands, max_size=4).map(", ".join)
    return st.one_of(
        st.builds("{}({})".format, st.sampled_from(FUNCTION_NAMES), arguments),
        st.builds("{}<{}>".format, st.sampled_from(FUNCTION_NAMES), arguments),
        st.builds("({})".format, arguments),
        st.builds("{} {} {}".format, operands, st.sampled_from(list(":ox+*/@%")), operands),
        st.builds("{}.{}".format, operands, st.sampled_from(["shape", "A", "src", "inner"])),
        st.builds("{}({})".format, operands, arguments),
    )


terminals = st.sampled_from(TERMINALS.split())
expressions = st.recursive(terminals, build_compound_strategy, max_leaves=8)
calls = st.builds(
    "{}({})".format,
    st.sampled_from(FUNCTION_NAMES),
    st.lists(terminals, min_size=1, max_size=4).map(",".join),
)
token_lists = st.lists(
    st.sampled_from([*TERMINALS.split(), *PUNCTUATION.split(), " ", "\n", *FUNCTION_NAMES[:40]]),
    max_size=14,
)


def evaluate_and_render(text):
    """Evaluate each statement of `text` and render its views, as the TUI does."""
    try:
        sheet = Sheet("A = Sw<1,0,1> o 2 o (4,4):(4,1)\n" + text)
        convert_log_to_sheet(text)
    except LayoutError:
        return
    for index in range(1, len(sheet.statements)):
        try:
            result = sheet.compute_display_result(index)
            format_remarks(result)
            for view_factory in get_view_factories(result, ViewSettings()).values():
                view = view_factory()
                view.render_window(
                    *(to_index_array(range(min(extent, 3))) for extent in view.grid_shape)
                ).get_labels()
                view.describe_position(0, 0)
        except LayoutError as error:
            assert error.message


@deterministic_settings
@given(st.one_of(st.text(max_size=40), token_lists.map("".join), token_lists.map(" ".join)))
def test_arbitrary_text_never_crashes(text):
    evaluate_and_render(text)


@deterministic_settings
@given(st.one_of(expressions, st.builds("check {} == {}".format, terminals, expressions)))
def test_arbitrary_expression_never_crashes(text):
    evaluate_and_render(text)


@deterministic_settings
@given(calls)
def test_arbitrary_arguments_never_crash(text):
    evaluate_and_render(text)


def test_fast_path_parser_matches_grammar():
    rng, fast_path_count = random.Random(0), 0

    def generate_tuple(depth):
        if depth == 0 or rng.random() < 0.4:
            return rng.choice(["0", "1", "_8", "64", " 7 ", "9" * 18])
        return (
            "("
            + rng.choice([",", ", "]).join(
                generate_tuple(depth - 1) for _ in range(rng.randint(1, 3))
            )
            + ")"
        )

    for _ in range(3000):
        text = f"{generate_tuple(3)}:{generate_tuple(3)}"
        if rng.random() < 0.6:
            position = rng.randrange(len(text))
            text = (
                text[:position]
                + rng.choice(["", *"(),:_09 -x\t²"])
                + text[position + rng.randint(0, 1) :]
            )
        if fast_path_tree := parse_layout_literal(text):
            fast_path_count += 1
            assert repr(fast_path_tree) == repr(parse_with_grammar(text)), text
    assert 1200 < fast_path_count < 2400


_CONTEXT_LINES = [
    *(
        "",
        "B = (4,8):(8,1)",
        "A = 7",
        "o (4,8):(8,1)",
        ":(1,4)",
        "+ 2",
        "  - 1",
        "(4,8)",
        ")",
        "1 2",
    ),
    *("C = composition(A,", "/*", "*/", "# a remark", "if x:", "check A == B", "sA: (2,2):(1,2)"),
    *("Sw<3,3,3>", "+---+", "def f():", "  D = 3", "stride: (8,1)", "struct S {", "};", "N:1"),
]
_RIGHT_HAND_SIDES = [
    "(4,8):(8,1)",
    "Sw<3,3,3> o 8:1",
    "logical_divide(B, (2,4))",
    "2 * 3",
    "tensor(x)",
]


def test_incremental_split_matches_full_split(monkeypatch):
    rng, incremental_count, split_calls = random.Random(1), 0, []
    monkeypatch.setattr(
        "layouts.syntax.splitter.split_statements",
        lambda argument: split_calls.append(argument) or split_statements(argument),
    )
    for _ in range(1000):
        lines = rng.choices(_CONTEXT_LINES, k=rng.randrange(7))
        line_index = rng.randint(0, len(lines))
        lines.insert(line_index, f"A = {rng.choice(_RIGHT_HAND_SIDES)}")
        statements = split_statements(lines)
        for _ in range(4):
            column, inserted = (
                rng.randint(0, len(lines[line_index])),
                rng.choice([*"1(), :o+<>x", ""]),
            )
            edited = (
                lines[line_index][:column]
                + inserted
                + lines[line_index][column + rng.choice([0, 0, 1, 99]) :]
            )
            new_lines = [*lines[:line_index], edited, *lines[line_index + 1 :]]
            actual = update_statements(new_lines, lines, statements)
            assert actual == split_statements(new_lines), (lines, edited)
            # otherwise it fell back to a full split
            incremental_count += split_calls[-1] is not new_lines
            lines, statements = new_lines, actual
    assert incremental_count > 100
