"""Tests of one language rule per small program (a probe), against g++ and the DSL.

In a probe file, a probe's name follows `////` or `####`. Then come optional top-level lines up to
`====`, and the body of a function that defines `L`. A probe whose name ends in `?` may raise a
LayoutError.
"""

import functools
import json
import re
import textwrap

import pytest

from layouts.core.errors import LayoutError
from tests.oracles.cpp import CPP_SKIP_REASON, run_cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.differential import scan_program
from tests.support.evaluation import DATA_DIRECTORY

CPP_HEADERS = ("cute/tensor.hpp", "array", "cstring", "limits", "tuple", "vector")
CPP_PRELUDE = (
    "".join(f"#include <{header}>\n" for header in CPP_HEADERS) + "using namespace cute;\n"
)
PYTHON_PRELUDE = "import cutlass\nimport cutlass.cute as cute\n"


def load_probes(file):
    """Return the probes in `file` as a map from name to [top-level lines, body]."""
    text = (DATA_DIRECTORY / "source" / file).read_text()
    _, *parts = re.split(r"^(?:////|####) (.*)\n", text, flags=re.MULTILINE)
    sections = (re.split(r"^====\s", probe, flags=re.MULTILINE) for probe in parts[1::2])
    return {name: ["", *section][-2:] for name, section in zip(parts[::2], sections, strict=True)}


CPP_PROBES, PYTHON_PROBES = load_probes("probes.cu.txt"), load_probes("probes.py.txt")


def build_cpp_probe(top_level, body, epilogue=""):
    """Return C++ source with `top_level` and a function `probe` of `body` and `epilogue`."""
    return f"{top_level}void probe() {{\n{body}{epilogue}}}\n"


def build_python_probe(top_level, body):
    """Return Python source with `top_level` and a function `probe` that returns L."""
    return f"{PYTHON_PRELUDE}{top_level}def probe():\n{textwrap.indent(body, '    ')}    return L\n"


@functools.cache
def run_cpp_probes():
    """Return the layout that each C++ probe prints, by probe name."""
    texts, calls = [], []
    for index, (top_level, body) in enumerate(CPP_PROBES.values()):
        text = build_cpp_probe(top_level, body, 'print(L); puts("");')
        is_global = "::kGlobal" in text
        texts.append(text if is_global else f"namespace p{index} {{\n{text}}}\n")
        calls.append("probe();" if is_global else f"p{index}::probe();")
    output = run_cpp(f"{CPP_PRELUDE}{''.join(texts)}int main() {{ {''.join(calls)} }}", "-O0")
    return dict(zip(CPP_PROBES, output.replace("_", "").splitlines(), strict=True))


@functools.cache
def run_dsl_probes():
    """Return the layout that each Python probe returns in the DSL, by probe name."""
    sources = [
        f"{build_python_probe(*probe)}answer = str(probe())" for probe in PYTHON_PROBES.values()
    ]
    return dict(zip(PYTHON_PROBES, run_in_dsl(sources), strict=True))


def assert_probe_layout(text, suffix, expected, may_raise):
    """Assert that L in the probe `text` equals `expected`, or is an error if `may_raise`."""
    entry = scan_program(text, suffix).find_entry("probe::L" if suffix == ".cu" else "probe.L")
    if may_raise and isinstance(entry.outcome, LayoutError):
        assert entry.error
    else:
        assert entry.result and str(entry.layout).replace(" ", "") == expected.replace(" ", "")


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
@pytest.mark.parametrize("name", CPP_PROBES)
def test_cpp_probe_matches_gpp(name):
    assert_probe_layout(
        CPP_PRELUDE + build_cpp_probe(*CPP_PROBES[name]),
        ".cu",
        run_cpp_probes()[name],
        name.endswith("?"),
    )


@pytest.mark.parametrize("name", PYTHON_PROBES)
def test_python_probe_matches_dsl(name):
    assert_probe_layout(
        build_python_probe(*PYTHON_PROBES[name]), ".py", run_dsl_probes()[name], name.endswith("?")
    )


@pytest.mark.parametrize(
    "case",
    json.loads((DATA_DIRECTORY / "semantics.json").read_text()),
    ids=lambda case: case["kind"],
)
def test_probe_matches_recorded_layout(case):
    assert_probe_layout(case["text"], case["suffix"], case["layout"], may_raise=False)
