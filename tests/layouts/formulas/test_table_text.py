"""Tests of parsing tables of offsets from CSV, array reprs and printed output."""

import pytest

from layouts import LayoutError
from layouts.formulas.table_text import parse_table

EXPECTED_TABLE = [[0, 1, 4], [2, 3, 6]]


@pytest.mark.parametrize(
    "text",
    [
        "0,1,4\n2,3,6\n",
        "\ufeff0;1;4\r\n\r\n2;3;6\r\n;;\r\n",
        "0\t1\t4\t\n2\t3\t6\t\n",
        '"0","1","4"\n"2","3","6"',
        "  0  1  4\n  2  3  6",
        "0.0,1.00,4\n2,+3,0x6",
        "0,0;1,0;4,0\n2,0;3,0;6,0",
        "Offsets of tile 3,,\n,,\n0,1,4\n2,3,6",
        ",0,1,2\n0,0,1,4\n1,2,3,6",
        "row\\col,1,2,3\n1,0,1,4\n2,2,3,6",
        "0E+00,1,4\n2,3,0.6e1",
        ",0.0,1.0,2.0\n0.0,0,1,4\n1.0,2,3,6",
        "a,b,c\n0,1,4\n2,3,6",
        ",c0,c1,c2\nr0,0,1,4\nr1,2,3,6",
        "row,a,b,c\n0,0,1,4\n1,2,3,6",
        ",,,\n,0,1,4\n,2,3,6",
        "   0 1 2\n0  0 1 4\n1  2 3 6",
        "[[0, 1, 4],\n [2, 3, 6]]",
        "[[0, 1, 4], [2, 3, 6]]",
        "tensor([[0, 1, 4],\n        [2, 3, 6]], device='cuda:0')",
        "[[0 1 4]\n [2 3 6]]",
        "(_2,_3):(_2,_1)\n      0   1   2 \n    +---+---+---+\n 0  | 0 | 1 | 4 |\n"
        "    +---+---+---+\n 1  | 2 | 3 | 6 |\n    +---+---+---+\n",
        "ptr[32b](0x7f00) o (_2,_3):(_2,_1):\n    0    1    4\n    2    3    6\n",
        "ptr[32b](0x7f00) o (2,3):(2,1):\n  0.00e+00  1.00e+00  4.00e+00\n"
        "  2.00e+00  3.00e+00  6.00e+00",
        "t = [[0, 1, 4],\n [2, 3, 6]]",
        "t = [\n  [0, 1, 4],\n  [2, 3, 6],\n]",
        "offsets: [[0 1 4]\n [2 3 6]]",
        "offsets [[0 1 4]\n [2 3 6]]",
        "idx = np.array([[0, 1, 4],\n       [2, 3, 6]], dtype=int32)",
        "Out[3]: \narray([[0, 1, 4],\n       [2, 3, 6]])",
        "offs: tensor([[0., 1., 4.],\n        [2., 3., 6.]], device='cuda:0',\n  "
        "dtype=torch.float16)",
        "[[0 1\n  4]\n [2 3\n  6]]",
        "T0: 0 1 4\nT1: 2 3 6",
        "T1: 2 3 6\nT0: 0 1 4",
        "thread 0 = 0, 1, 4\nthread 1 = 2, 3, 6",
        "0: 0 1 4\n1: 2 3 6",
        "row[0]: [0, 1, 4]\nrow[1]: [2, 3, 6]",
        "size: 6\nT0: 0 1 4\nT1: 2 3 6",
        "T0 0 1 4\nT1 2 3 6",
        "Saved 2026-01-05 12:30\n0 1 4\n2 3 6",
        '{"table": [[0, 1, 4], [2, 3, 6]]}',
    ],
)
def test_table_format_variants_are_parsed(text):
    assert parse_table(text).table.cells.tolist() == EXPECTED_TABLE


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("0,1,4\n2,3\n", 2, "has 2 cells"),
        ("0,1,4\n2,,6\n", 2, "empty"),
        ("#N/A,1,4\n2,3,6\n", 1, "'#N/A'"),
        ("0,1,4\n#N/A,#N/A,#N/A\n", 2, "'#N/A'"),
        ("ptr[32b](0x1) o (_2,_2):(_1,_10000):\n    010000\n    110001", 2, "has 4 elements"),
        ("0,x,4\n2,3,6\n", 1, "'x'"),
        ("0,1,4\n2,3.5,6\n", 2, "'3.5'"),
        ("0;1.024\n2;3", 1, "ambiguous"),
        ('0,"1,024"\n2,3', 1, "ambiguous"),
        ("0 1.02e+03\n1 2", 1, "rounded"),
        ("0,1,4\n2,3,6\nTotal,4,10", 3, "'Total'"),
        ("(8),(7)\n0,1\n2,3", 1, "'(8)'"),
        ("8px,7px\n0,1\n2,3", 1, "'8px'"),
        ("$8 $7\n0 1\n2 3", 1, "'$8'"),
        ("a,b,c\n0,1,\n2,3,", 1, "the column 'c' has no cells"),
        (",0,1,2\n0,0,1,\n1,2,3,", 2, "empty"),
        ("t = 0 1\n2 3\n4 5", 1, "labelled 't'"),
        ("T0: 0 1\nT0: 2 3", 2, "also the label"),
        ("T0: 0\nT1: 2 3\nT2: 4 5", 2, "has 2 cells"),
        ("[[0, 1],\n [2, 3],", 2, "unclosed"),
        ("[[0 1 ... 7]\n [8 9 ... 15]]", 1, "'...'"),
    ],
)
def test_ambiguous_table_error_has_line_and_cause(text, line, expected_message):
    with pytest.raises(LayoutError) as raised:
        parse_table(text)
    assert raised.value.position.line == line
    assert expected_message in raised.value.message


def test_explicit_header_option_skips_headers():
    assert parse_table("0,1,2\n0,1,4\n2,3,6", "row").table.cells.tolist() == EXPECTED_TABLE
    assert parse_table("0,0,1,4\n1,2,3,6", "column").table.cells.tolist() == EXPECTED_TABLE
    assert parse_table("9,0,1,2\n0,0,1,4\n1,2,3,6", "both").table.cells.tolist() == EXPECTED_TABLE


@pytest.mark.parametrize(
    ("text", "expected_note"),
    [
        ("0,1,4\n2,3,6", "the table was read as 2x3"),
        ("Offsets of tile 3\n\n0,1,4\n# 9,9,9\n2,3,6", "a comment: lines 1, 4"),
        ("0,1,4,\n2,3,6,", "skipped empty column 4"),
        (",0,1,2\n0,0,1,4\n1,2,3,6", "the first column was read as row labels"),
        ("T1: 2 3 6\nT0: 0 1 4", "sorted by their labels"),
    ],
)
def test_skipped_text_is_reported_in_notes(text, expected_note):
    table, notes = parse_table(text)
    assert table.cells.tolist() == EXPECTED_TABLE
    assert any(expected_note in note.text for note in notes)
