"""Pin the names that users depend on: JSON keys, flags, public names, operations and key bindings.

`data/interface.json` holds them as strings, which a renaming tool does not update. It holds no
prose. `python -m tests.test_interface` adds new names to it, and never removes one.
"""

import contextlib
import inspect
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import click
import msgspec
import numpy as np
import pytest
from textual.actions import parse as parse_action

import layouts
from inspector.cli.commands import cli as command_group
from inspector.gpu import measured_costs
from inspector.gpu.probe import NoGpuError
from inspector.tui.app import InspectorApp
from inspector.tui.screens.audit_screen import AuditScreen
from inspector.tui.screens.dialogs import BaseDialog, FormDialog, PickerDialog, TextDialog
from inspector.tui.screens.scan_screen import ScanScreen
from inspector.tui.screens.sheet_screen import SheetScreen
from inspector.tui.widgets.details_pane import DetailsPane
from inspector.tui.widgets.editor import SheetEditor
from inspector.tui.widgets.grid import CellGrid
from inspector.tui.widgets.viewer import ResultViewer
from layouts.core.findings import SEVERITY_BY_CODE
from layouts.core.report import Report
from layouts.hardware.devices import GpuDetection, GpuDevice
from layouts.kernels.serialization import _SavedAudit, _SavedFinding, serialize_audit
from layouts.sheets.calls import OPERATION_ALIASES
from layouts.sheets.forms import FORMS
from layouts.sheets.registry import OPERATION_REGISTRY
from layouts.sheets.triton_forms import _ENCODING_CLASS_BY_NAME
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY, REPOSITORY_ROOT

RECORD_PATH = DATA_DIRECTORY / "interface.json"
INPUT_DIRECTORY = DATA_DIRECTORY / "interface"
DATA_KEYED_FIELDS = ("lines", "config")  # their keys are file names and a user's parameter names
FAILING_PTXAS_SCRIPT = "#!/bin/sh\necho 'ptxas fatal : Parsing error' >&2; exit 1\n"
REPORT_EXPRESSIONS = (
    'smem_usage(f16, (128,64), arch="sm_80")',
    'smem_usage(f16, (2048,64), arch="sm_80")',
    "banks(32:32, f32)",
    'banks(32:4, f32, make_tv((32,1):(1,0), 32), op="cp.async.ca", source=32:1)',
    "coalescing(32:2, f32)",
    "tune((32,32):(32,1), f32, ld=32:1)",
    "tensor_map(f16, dims=(128,20), strides=(256,), box=(64,16), swizzle=128)",
    "tma((4096,4096):(1,4096), tile_to_shape(Layout_MN_SW128_Atom<half_t>, (128,64,3)), f16)",
    "tma((64,64):(65,1), (8,64):(64,1), f16)",
    "wgmma(Sw<3,3,3> o (64,64):(64,1), f16)",
    "wgmma((64,64):(72,1), f16)",
    "tmem(tmem_ptr[32b](0x0) o (128,96):(65536,1))",
    "tmem(tmem_ptr[32b](0x0) o (128,1024):(65536,1))",
    "convert(make_tv((64,2):(1,64), 128), make_tv((64,2):(2,1), 128), dtype=f32)",
    "elem_less(make_identity_layout((8,8)), (5,8))",
    "one_to_one((2,2):(1,1))",
    "check 4:1 == 2*i",
    "check composition((4,4):(4,1), 4:3) == i",
)
COMMAND_LINES = (
    ("show", "coalesce(smem_ptr[32b](0x400) o (?,8):(8,1))", "--set", "?1=4"),
    ("show", "make_tv((32,2):(2,1), (8,8))"),
    ("show", "to_linear_layout(SharedLinearLayout([[0,3],[1,2],[3,0],[2,3]]), (4,4))"),
    ("show", "size((4,8))"),
    *(("show", expression) for expression in REPORT_EXPRESSIONS),
    ("paste", str(DATA_DIRECTORY / "format-1.cute")),
    ("diff", "(4,4):(4,1)", "(4,4):(1,4)"),
    ("check", "4:1", "--formula", "2*i"),
    ("check", "a = composition((4,4):(4,1), 4:3)\nb = N:1\ncheck 4:1 == 2*i"),
    ("check", "findings.h"),
    ("demo",),
    ("explain", "complement(4:2, 24)"),
    ("template", "gemm", "--tile", "64,64,32", "--dtype", "f16", "--arch", "sm_80"),
    ("scan", "findings.h", "--arch", "sm_90a"),
    ("scan", str(DATA_DIRECTORY / "matmul.ttgir"), "--arch", "sm_90a"),
    ("infer", "--shape", "4,8", "--formula", "row*8+col"),
    ("infer", "--shape", "7", "--formula", "i*i"),
    ("code", "(4,8):(8,1)"),
    ("banks", "32:2", "--dtype", "f32", "--measure"),
    ("coalescing", "32:2", "--dtype", "f32"),
    ("tune", "(32,32):(32,1)", "--dtype", "f32", "--access", "ld=32:1", "--measure"),
    ("atoms", "ldmatrix"),
    ("device",),
)
# The attributes that the manual documents, other than those that are JSON keys.
DOCUMENTED_ATTRIBUTES = {
    "Layout": "shape stride offset swizzle base size cosize rank extents text table",
    "Swizzle": "bits base shift",
    "validation": "ok mismatches cells first",
    "mismatch": "coordinate expected actual",
    "inspection": "value report laws wrong warnings pointer tile run_time",
    "report": "headline",
    "tile view": "extents size table",
    "audit": "failing is_unsettled",
    "error": "kind",
}


def iter_subclasses(base_class):
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def format_parameters(signature):
    """Yield the position, name, kind and default of each public parameter of `signature`."""
    for index, parameter in enumerate(signature.parameters.values()):
        position = "*" if parameter.kind is parameter.KEYWORD_ONLY else index
        text = str(parameter.replace(annotation=parameter.empty)).replace(" ", "")
        if not parameter.name.startswith("_"):
            yield f"{position}:{text}"


def add_keys(names, group, document, owner=None):
    """Add the keys of the JSON `document` to `names[group]`, and nested keys to subgroups.

    Reports are grouped by kind and findings by code, wherever they occur. A key that is also an
    attribute of `owner`, the object that `document` serializes, is added again with a leading dot.
    """
    if isinstance(document, list | tuple):
        owners = owner if isinstance(owner, list | tuple) else [None] * len(document)
        for element, element_owner in zip(document, owners, strict=False):
            add_keys(names, group, element, element_owner)
    elif isinstance(document, dict):
        if "code" in document and "severity" in document:
            group = f"finding {document['code']}"
        elif "kind" in document and "status" in document and "." in group:
            group = f"report {document['kind']}"
        for key, value in document.items():
            names[group] |= {key, f".{key}"} if hasattr(owner, key) else {key}
            if key not in DATA_KEYED_FIELDS:
                add_keys(names, f"{group}.{key}", value, getattr(owner, key, None))


def run_json_command(*arguments, output_format="json"):
    process = run_cli_in_process(*arguments, "--format", output_format, cwd=INPUT_DIRECTORY)
    assert process.stdout, (arguments, process.stderr)
    return json.loads(process.stdout)


def add_command_keys(names):
    gpu = mock.Mock(capability=(9, 0), measure_cycles=lambda addresses, *_: np.ones(len(addresses)))
    gpu.name = "mock"
    with mock.patch.object(measured_costs, "open_probe", lambda: contextlib.nullcontext(gpu)):
        for arguments in COMMAND_LINES:
            add_keys(names, arguments[0], run_json_command(*arguments))
    with mock.patch.object(measured_costs, "open_probe", side_effect=NoGpuError("no GPU")):
        for arguments in (line for line in COMMAND_LINES if "--measure" in line):
            add_keys(names, arguments[0], run_json_command(*arguments))
    detection = GpuDetection((GpuDevice("mock", (9, 0), 1 << 30, "580", 132),))
    with mock.patch("inspector.cli.hardware.detect_gpus", return_value=detection):
        for command in ("device", "demo"):
            add_keys(names, command, run_json_command(command))


def add_report_keys(names):
    reports = [layouts.inspect(expression).report for expression in REPORT_EXPRESSIONS]
    for report in reports:
        add_keys(names, "show.report", report.to_json(), report)
    for report_class in iter_subclasses(Report):
        assert any(isinstance(report, report_class) for report in reports), report_class


def add_audit_keys(names):
    def audit_ptx(kernel, **flags):
        flags = {"block": 128, "param": ["X=f32[128]", "Y=f32[128]"]} | flags
        return layouts.audit(INPUT_DIRECTORY / "findings.ptx", kernel=kernel, **flags)

    mapping = {"expect": "y[i,j] = x[j,i]", "follow": "y[1,2]", "tune": True}
    audits = [
        layouts.audit(DATA_DIRECTORY / "scripts" / "careless.py", arch="sm_90a", tune=True),
        layouts.audit(
            REPOSITORY_ROOT / "inspector" / "examples" / "mapping.py", arch="sm_90a", **mapping
        ),
        layouts.audit(DATA_DIRECTORY / "saved" / "format-2-wgmma.json", tune=True),
        audit_ptx("race", ignore="race", baseline=DATA_DIRECTORY / "saved" / "format-2-ptx.json"),
        *map(audit_ptx, ("deadlock", "overrun", "unknown", "column")),
    ]
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, PATH=directory):
        (ptxas := Path(directory, "ptxas")).write_text(FAILING_PTXAS_SCRIPT)
        ptxas.chmod(0o700)
        audits.append(audit_ptx("column"))
    for audit in audits:
        add_keys(names, "audit", serialize_audit(audit), audit)
    for path in (DATA_DIRECTORY / "saved").glob("format-2-*.json"):
        sarif = run_json_command("audit", path, output_format="sarif")
        add_keys(names, "sarif", sarif)
    scan = layouts.scan(INPUT_DIRECTORY / "findings.h", arch="sm_90a")
    add_keys(names, "scan", scan.to_json(), scan)


def collect_json_keys():
    names = defaultdict(set)
    add_command_keys(names)
    add_report_keys(names)
    add_audit_keys(names)
    assert {f"finding {code}" for code in SEVERITY_BY_CODE} <= names.keys()
    assert {*command_group.list_commands(None)} - {"tui"} <= names.keys()
    return names


def collect_decoded_keys():
    """Return the keys that reading a saved audit decodes.

    msgspec matches keys to field names and ignores the rest, so a renamed field that has a default
    would lose its saved value without an error.
    """
    names = defaultdict(set)

    def add_fields(group, type_info):
        for field in getattr(type_info, "fields", ()):
            names[group].add(field.encode_name)
            add_fields(f"{group}.{field.encode_name}", field.type)
        for member in getattr(type_info, "types", ()):
            add_fields(group, member)
        if hasattr(type_info, "item_type"):
            add_fields(group, type_info.item_type)

    add_fields("audit", msgspec.inspect.type_info(_SavedAudit))
    add_fields("finding", msgspec.inspect.type_info(_SavedFinding))
    return names


def collect_flags():
    names = {}
    commands = {
        name: command_group.get_command(None, name) for name in command_group.list_commands(None)
    }
    for name, command in {"cute-inspect": command_group, **commands}.items():
        names[name] = set()
        for option in command.get_params(click.Context(command, **command_group.context_settings)):
            if isinstance(option, click.Option):
                choices = getattr(option.type, "choices", ())
                names[name] |= {flag + "=" * (not option.is_flag) for flag in option.opts}
                names[name] |= {f"{option.opts[0]}={choice}" for choice in choices}
    return names


def collect_public_names():
    names = {"layouts": {name for name in layouts.__all__ if hasattr(layouts, name)}}
    for name in names["layouts"] - {"LayoutError", "LayoutWarning"}:
        names[name] = {*format_parameters(inspect.signature(getattr(layouts, name)))}
    names["Layout.table"] = {*format_parameters(inspect.signature(layouts.Layout(4, 1).table))}
    error_classes = [layouts.LayoutError, *iter_subclasses(layouts.LayoutError)]
    names["error kinds"] = {error_class.kind for error_class in error_classes}
    return names


def collect_operations():
    names = {
        name: {*format_parameters(operation.parameters)}
        for name, operation in OPERATION_REGISTRY.items()
    }
    return names | {"(aliases)": {f"{alias}={name}" for alias, name in OPERATION_ALIASES.items()}}


def collect_sheet_forms():
    """Return the names of the pasted forms, and the keywords of each Triton encoding."""
    names = {"(forms)": {*FORMS}}
    for name, encoding_class in _ENCODING_CLASS_BY_NAME.items():
        names[name] = {*format_parameters(inspect.signature(encoding_class))}
    return names


BINDING_OWNERS = {
    "sheet screen": SheetScreen,
    "scan screen": ScanScreen,
    "audit screen": AuditScreen,
    "editor": SheetEditor,
    "grid": CellGrid,
    "details": DetailsPane,
    "dialog": BaseDialog,
    "form": FormDialog,
    "picker": PickerDialog,
    "help": TextDialog,
}


def collect_key_bindings():
    return {
        name: {key for binding in owner.BINDINGS for key in binding.key.split(",")}
        for name, owner in BINDING_OWNERS.items()
    }


COLLECTORS = {
    "JSON keys": collect_json_keys,
    "decoded keys": collect_decoded_keys,
    "flags": collect_flags,
    "public names": collect_public_names,
    "operations": collect_operations,
    "sheet forms": collect_sheet_forms,
    "key bindings": collect_key_bindings,
}


def flatten_names(groups):
    return {(group, name) for group, names in groups.items() for name in ("", *names)}


@pytest.mark.parametrize("section", COLLECTORS)
def test_interface_matches_record(section):
    record = json.loads(RECORD_PATH.read_text())[section]
    expected = flatten_names({group: names.split() for group, names in record.items()})
    actual = flatten_names(COLLECTORS[section]())
    assert not sorted(expected - actual), "released names were removed or renamed"
    assert not sorted(actual - expected), "pin new names with `python -m tests.test_interface`"


@pytest.mark.parametrize("name", DOCUMENTED_ATTRIBUTES)
def test_documented_attributes_exist(name):
    instances = {
        "Layout": layouts.Layout(4, 1),
        "Swizzle": layouts.Swizzle(3, 3, 3),
        "validation": (validation := layouts.validate("4:1", "2*i")),
        "mismatch": validation.first,
        "inspection": (inspection := layouts.inspect("banks(32:32, f32)")),
        "report": inspection.report,
        "tile view": layouts.evaluate("load(3:1, 1, 2)"),
        "audit": layouts.audit(DATA_DIRECTORY / "saved" / "format-2-ptx.json"),
        "error": layouts.LayoutError("message"),
    }
    for attribute in DOCUMENTED_ATTRIBUTES[name].split():
        assert hasattr(instances[name], attribute), attribute


@pytest.mark.parametrize("name", BINDING_OWNERS)
def test_key_bindings_name_existing_methods(name):
    """Textual looks actions up by name, and ignores a key whose action has no method."""
    for binding in BINDING_OWNERS[name].BINDINGS:
        namespace, action, arguments = parse_action(binding.action)
        assert hasattr(InspectorApp if namespace else BINDING_OWNERS[name], f"action_{action}"), (
            action
        )
        if action == "call_viewer":
            assert hasattr(ResultViewer, arguments[0]), binding.action


def extend_record():
    """Add the names of the current tree to `RECORD_PATH`."""
    record = json.loads(RECORD_PATH.read_text())
    for section, collect_names in COLLECTORS.items():
        groups = record.setdefault(section, {})
        for group, names in collect_names().items():
            groups[group] = " ".join(sorted({*groups.get(group, "").split(), *names}))
    RECORD_PATH.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory  # the mock GPU's timings must not be kept
        extend_record()
