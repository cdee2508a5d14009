"""Tests of `inspect`, report attributes, error pickling and the evaluation context."""

import json
import pickle

import pytest

import layouts
from inspector.gpu.probe import NoGpuError
from layouts.algebra.contexts import BLOCKING_CONTEXT, NONBLOCKING_CONTEXT
from layouts.core.context import WouldBlock
from layouts.core.dsl_requests import DslAttributeQuery, DslCall, DslSymbol, make_cute_call
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.sheets.coercion import coerce_argument
from layouts.sheets.registry import OPERATION_REGISTRY
from layouts.sheets.sheet import Sheet
from tests.support.evaluation import capture_layout_error, evaluate_result

EXPECTED_REPORTS = {
    "banks(32:32, f32)": {"kind": "banks", "status": "costly", "wavefronts": 32, "ideal": 1},
    "coalescing(32:1, f32)": {"kind": "coalescing", "status": "ideal", "sectors": 4, "ideal": 4},
    "tune((32,32):(32,1), f32, ld=32:1)": {"kind": "tune", "given": 32, "wavefronts": 1},
    "one_to_one((2,2):(1,1))": {"kind": "claim", "status": "failed", "ok": False},
    "check 4:1 == 2*i": {"kind": "check", "status": "failed", "mismatches": 3, "cells": 4},
    "check 4:1 != 2*i": {"kind": "check", "status": "passed", "mismatches": 3},
}


@pytest.mark.parametrize("text", EXPECTED_REPORTS)
def test_report_exposes_json_fields_as_attributes(text):
    inspection, expected = layouts.inspect(text), EXPECTED_REPORTS[text]
    assert {name: getattr(inspection.report, name) for name in expected} == expected
    assert json.loads(json.dumps(inspection.report.to_json())).items() >= expected.items()
    assert inspection.value == layouts.evaluate(text)


def test_inspect_returns_errors_and_warnings_as_data():
    inspection = layouts.inspect("composition((4,4):(4,1), 4:3)")
    assert inspection.laws[0].status == "broken" and inspection.laws[0].witness in inspection.wrong
    assert len(layouts.inspect("S<3,4,3> o 0 o (8,64):(64,1)").warnings) == 1


@pytest.mark.parametrize(
    "text",
    ["gmem_ptr[16b](0x10) o (4,8):(8,1)", "make_tv((4,8):(8,1), (8,4))", "banks((4,8):(8,1), f16)"],
)
def test_evaluate_unwraps_result_to_layout(text):
    assert layouts.evaluate(text) == Layout((4, 8), (8, 1))


def test_inspect_returns_pointer_and_tile():
    pointer = layouts.inspect("gmem_ptr[16b](0x1010) o 4:1").pointer
    assert (pointer.dtype.bits, pointer.space, pointer.address) == (16, "gmem", 0x1010)
    assert layouts.inspect("SM80_16x8x8_F32F16F16F32_TN.B").tile == (8, 8)


@pytest.mark.parametrize(
    "error_factory",
    [
        lambda: capture_layout_error("(4,"),
        lambda: capture_layout_error("(?{div=8},N)"),
        lambda: capture_layout_error("a = infer(3, i*i)\nb = a\nb"),
        lambda: capture_layout_error("composition((8,3):(5,1), 12:1)"),
        lambda: NoGpuError("there is none"),
    ],
)
def test_errors_round_trip_through_pickle(error_factory):
    error = error_factory()
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.position) == (type(error), str(error), error.position)
    assert getattr(copy, "unknowns", None) == getattr(error, "unknowns", None)


def test_dependent_error_keeps_origin_and_class():
    error = capture_layout_error("a = infer(3, i*i)\nb = a\nc = b")
    assert (type(error), error.root_cause.position.line, error.position.line) == (
        NoLayoutError,
        1,
        3,
    )
    assert error.message.count("is undefined because") == 1


def test_every_operation_parameter_type_is_coercible():
    samples = [Result(value) for value in (4, "f16", evaluate_result("SM75_U32x4_LDSM_N").value)]
    texts = ("SM75_U32x4_LDSM_N", "SM61_DP4A", "elem_less(make_identity_layout(4), 3)")
    texts += (
        "SM90_TMA_LOAD",
        OPERATION_REGISTRY["make_tma_atom"].example,
        "NVMMASharedLayout(128, 16)",
    )
    samples += [Sheet(text).compute_result(0) for text in texts]
    for entry in OPERATION_REGISTRY.values():
        for parameter in entry.parameters.parameters.values():
            assert not isinstance(parameter.annotation, str)
            assert any(can_coerce(sample, parameter.annotation) for sample in samples), parameter


def can_coerce(result, annotation):
    """Return whether `result` can be coerced to the type `annotation`."""
    try:
        coerce_argument(result, annotation)
    except LayoutError:
        return False
    return True


@pytest.mark.parametrize(
    "text",
    [
        "ComposedLayout<Layout<_32,_2>,_0,Layout<_4,_1>>",
        "A = 4:1\nLayout<Shape<_2>, Stride<_1>> o A",
        "make_tensor(0, 4:1, 2:8)",
        "check 4:1 == i",
        "coalesce(4:1)",
    ],
)
def test_nonblocking_context_raises_would_block(text):
    sheet = Sheet(text)
    with pytest.raises(WouldBlock):
        sheet.compute_outcome(len(sheet.statements) - 1, NONBLOCKING_CONTEXT)
    assert not sheet.compute_result(len(sheet.statements) - 1).has_failed


def test_literal_layout_evaluates_without_blocking():
    for text in ("(4,8):(8,1)", "(4,0) o (2,2):(1@0,1@1)", "make_layout((4,8), stride=(8,1))"):
        assert Sheet(text).compute_result(0, NONBLOCKING_CONTEXT).value.rank == 2


def test_request_architecture_does_not_leak_to_next_request():
    def query_architecture(requested, cache_buster):
        read_request = DslAttributeQuery(
            DslCall(DslSymbol("cutlass_dsl.CuTeDSL._get_dsl"), (), ()), ("envar.arch",)
        )
        # a new argument avoids the reply cache
        return BLOCKING_CONTEXT.send_request(
            (read_request, make_cute_call("size", cache_buster)), requested
        )[0][0]

    default_architecture = query_architecture(None, 1)
    assert query_architecture("sm_100a", 2) == "sm_100a" != default_architecture
    assert query_architecture(None, 3) == default_architecture
