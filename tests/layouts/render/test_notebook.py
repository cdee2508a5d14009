"""Tests of Jupyter output, and of NumPy, torch and DSL objects as layouts."""

import html.parser
import importlib.util
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import layouts
from layouts.render.views import palette
from tests.support.evaluation import DATA_DIRECTORY, REPOSITORY_ROOT

NOTEBOOK_PATH = REPOSITORY_ROOT / "docs" / "notebook.ipynb"


class ParsedHtml(html.parser.HTMLParser):
    """The tables, tags, text and cell styles of an HTML string or a `_repr_html_`."""

    def __init__(self, source):
        super().__init__()
        self.tables, self.tags, self.text, self.styles, self._cell = [], set(), "", [], None
        self.feed(source if isinstance(source, str) else source._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self._cell = self.tables[-1][-1]
            self._cell.append("")
            self.styles.append(dict(attributes).get("style", ""))

    def handle_endtag(self, tag):
        self._cell = None

    def handle_data(self, data):
        self.text += data + "\n"
        if self._cell is not None:
            self._cell[-1] += data

    @property
    def grid(self):
        """The cell texts of the layout table, keyed by their row and column headers."""
        (_, *columns), *rows = next(table for table in self.tables if table and table[0][0] == "")
        return {
            (int(row), int(column)): cell
            for row, *cells in rows
            for column, cell in zip(columns, cells, strict=True)
        }


def test_layout_renders_cells_with_tui_palette():
    page = ParsedHtml(layouts.evaluate("(3,5):(7,2)"))
    assert page.grid == {(i, j): str(7 * i + 2 * j) for i in range(3) for j in range(5)}
    lowest_color = palette.get_background_colors(is_dark=False)[palette.map_to_gradient(0, 0, 22)]
    assert sum(f"background-color:{lowest_color}" in style for style in page.styles) == 1


def test_large_table_is_truncated_with_note():
    page = ParsedHtml(layouts.evaluate("(1048576,1048576)"))
    assert len(page.grid) == 32 * 32 and page.grid[31, 2] == str(31 + 2 * 1048576)
    assert "only rows 0..31 of 1,048,576 and columns 0..31 of 1,048,576" in page.text


def test_validation_window_contains_first_mismatch():
    def compute_offset(i, j, k):
        return i + 100 * j + 10000 * k + ((i, j, k) == (70, 45, 2))

    page = ParsedHtml(layouts.validate("(100,100,3)", compute_offset))
    assert {coordinate: cell for coordinate, cell in page.grid.items() if "≠" in cell} == {
        (70, 45): "24570≠24571"
    }
    assert page.tables[0][0][1].startswith("FAIL at (70, 45, 2)")


def test_result_and_report_render_verdict_first():
    inspection = layouts.inspect("banks((32,32):(32,1), f32, 32:1)")
    assert ParsedHtml(inspection).grid[5, 0] == "✗0"
    for page in (ParsedHtml(inspection), ParsedHtml(inspection.report)):
        assert page.tables[0][0] == ["Verdict", "32-way conflict: 32 wavefronts, ideal 1 (ld)"]
    assert "WRONG" in ParsedHtml(layouts.inspect("composition((4,4):(4,1), 4:3)")).tables[0][0][1]


def test_user_text_is_html_escaped():
    label = "<img src=x onerror=alert(1)> & </table>"
    page = ParsedHtml(layouts.inspect(f'check "{label}": 4:1 == i'))
    assert label in page.text and page.tags == {"div", "table", "tr", "th", "td"}


@pytest.mark.parametrize(
    "text", ["Sw<3,3,3>", "size(8:1)", "raster((4,4),2)", "(2,3):(1@0,1@1)", "SM75_U32x4_LDSM_N"]
)
def test_every_value_type_renders(text):
    assert ParsedHtml(layouts.inspect(text)).text.strip()


def test_documentation_notebook_runs(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [ParsedHtml(output.data["text/html"]) for output in outputs]
    assert pages[0].grid[1, 2] == "6"
    assert [page.tables[0][0][1].partition(":")[0] for page in pages[2:5]] == [
        "FAIL at (1, 0)",
        "8-way conflict",
        "Sw<3,3,3> o 0 o (8,64)",
    ]


@pytest.mark.parametrize(
    "make_view",
    [
        lambda array: array.T,
        lambda array: array[1:, ::2],
        lambda array: array[::-1],
        lambda array: np.broadcast_to(array[0], (3, 6)),
    ],
)
def test_numpy_array_converts_to_strided_layout(make_view):
    """Each element equals its own offset, so NumPy indexing is the oracle."""
    array = make_view(np.arange(24.0).reshape(4, 6))
    assert layouts.evaluate(array).table().tolist() == (array - array[0, 0]).tolist()
    assert layouts.validate(array, lambda i, j: int(array[i, j] - array[0, 0]))
    assert layouts.evaluate("A(1,2)", {"A": array}) == array[1, 2] - array[0, 0]


def test_array_resembling_offset_table_warns():
    with pytest.warns(layouts.LayoutWarning, match="infer"):
        assert layouts.validate("(2,2):(2,1)", np.array([[0, 2], [1, 3]]))


@pytest.mark.parametrize("value", [np.zeros(3, "i4,i2")["f0"], np.zeros((0, 2)), [1], None])
def test_object_without_layout_raises(value):
    with pytest.raises(layouts.LayoutError):
        layouts.evaluate(value)


DSL_SCRIPT = """
import cutlass, cutlass.cute as cute, layouts, numpy, pytest

kept = []

def look(tensor, layout, swizzled, mma):
    assert layouts.evaluate(tensor) == layouts.Layout((4, 8), (8, 1))
    for each, shape in ((layout, (4, 8)), (swizzled, (8, 64))):
        assert layouts.evaluate(each).extents == shape
    assert layouts.validate(layout, lambda i, j: cute.crd2idx((i, j), layout))
    assert layouts.evaluate("A(1,0)", {"A": swizzled}) == 72
    with pytest.raises(layouts.LayoutError, match="several layouts"):
        layouts.evaluate(mma)
    kept.append(layout)

@cute.jit
def traced(tensor: cute.Tensor):
    rows = cute.make_layout((8, 64), stride=(64, 1))
    op = cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (16, 8, 16))
    look(
        tensor,
        cute.make_layout((4, (2, 4)), stride=(8, (4, 1))),
        cute.make_composed_layout(cute.make_swizzle(3, 3, 3), 0, rows),
        cute.make_tiled_mma(op),
    )

array = numpy.zeros((4, 8), "float32")
dynamic = cute.runtime.from_dlpack(array.T).mark_layout_dynamic()
assert str(layouts.evaluate(dynamic)) == "(8,4):(1,8)"
cute.compile(traced, cute.runtime.from_dlpack(array))
with pytest.raises(layouts.LayoutError, match="while its function is traced"):
    layouts.evaluate(kept[0])
"""


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="the DSL has no wheel here")
def test_dsl_objects_convert_during_tracing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    (script := tmp_path / "live.py").write_text(DSL_SCRIPT)
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_torch_tensor_converts_to_layout():
    torch = pytest.importorskip("torch", reason="torch is no dependency; `make tracer` has it")
    tensor = torch.arange(24.0).reshape(4, 6)[1:, ::2].T
    assert layouts.evaluate(tensor).table().tolist() == (tensor - tensor[0, 0]).tolist()
    assert str(layouts.infer(torch.arange(6).reshape(2, 3))) == "(2,3):(3,1)"
    with pytest.raises(layouts.LayoutError, match="sparse"):
        layouts.evaluate(tensor.to_sparse())


def test_audit_renders_findings_and_worst_warp():
    audit = layouts.audit(DATA_DIRECTORY / "audit-format-1.json")
    page = ParsedHtml(audit)
    assert "warning[bank-conflict]" in page.text and "= tile[lane" in page.text
    assert len(page.grid) == 32 * 32 and "1,056 wavefronts" in page.text
    assert "Sw<5,0,5>" in ParsedHtml(audit.kernels[0].findings[0]).text


def test_scan_renders_values_and_escapes_names(tmp_path):
    (tmp_path / "<b>.h").write_text("using L = Layout<Shape<_2,_3>>;\nstatic_assert(size(L{})<6);")
    scan = layouts.scan(tmp_path / "<b>.h")
    page = ParsedHtml(scan)
    assert "error[false-assertion]" in page.text and "b" not in page.tags
    assert ParsedHtml(scan.values[0]).grid[1, 2] == "5" and scan.values[0].layout(1, 2) == 5
