"""Tests of GPU detection and the measurement cache with stubs, and of the probe on a GPU."""

import contextlib
import sys
import types

import numpy as np
import platformdirs
import pynvml
import pytest

from inspector.gpu import measured_costs
from inspector.gpu.probe import NoGpuError, open_probe
from layouts.hardware import devices
from tests.benchmarks.agreement import find_disagreements, load_recorded_cases
from tests.support.evaluation import evaluate_result

TUNE_SHEET = "tune((32,32):(32,1), f32, ld=32:1)"


def detect_with_nvml_stubs(monkeypatch, **stubs):
    """Replace the pynvml functions named in `stubs` and run an uncached GPU detection."""
    for name, stub in stubs.items():
        monkeypatch.setattr(pynvml, name, stub)
    return devices.detect_gpus.__wrapped__()


def make_failing_stub(error_code):
    def raise_nvml_error(*_):
        raise pynvml.NVMLError(error_code)

    return raise_nvml_error


def test_missing_driver_is_reported_in_one_line(monkeypatch):
    detection = detect_with_nvml_stubs(
        monkeypatch, nvmlInit=make_failing_stub(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    )
    assert detection.format_lines() == [
        "GPU: none (no NVIDIA driver); only measurements require a GPU"
    ]


def detect_two_stub_gpus(monkeypatch, visible_devices=None, cuda_uuids=(), **overrides):
    """Return the detection of a stubbed A100 and L4.

    `visible_devices` is $CUDA_VISIBLE_DEVICES, `cuda_uuids` is the CUDA driver's device order, and
    `overrides` replaces NVML stubs.
    """
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(devices, "query_cuda_uuids", lambda: list(cuda_uuids))
    stubs = {
        "nvmlDeviceGetUUID": ["GPU-aaaa", "GPU-bbbb"].__getitem__,
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": ["A100", "L4"].__getitem__,
        "nvmlDeviceGetCudaComputeCapability": [(8, 0), (8, 9)].__getitem__,
        "nvmlDeviceGetNumGpuCores": [6912, 7424].__getitem__,
        "nvmlDeviceGetMemoryInfo": make_failing_stub(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlSystemGetDriverVersion": lambda: "580.1",
    }
    return detect_with_nvml_stubs(monkeypatch, **stubs | overrides)


@pytest.mark.parametrize(
    ("visible_devices", "cuda_uuids", "expected_name"),
    [
        (None, (), "A100"),
        ("1", (), "L4"),
        ("1, 0", (), "L4"),
        ("GPU-bb", (), "L4"),
        (None, ("GPU-bbbb", "GPU-aaaa"), "L4"),
        ("1", ("GPU-aaaa",), "A100"),
        ("", (), None),
        ("-1,0", (), None),
        ("7", (), None),
    ],
)
def test_default_gpu_matches_cuda_device_order(
    monkeypatch, visible_devices, cuda_uuids, expected_name
):
    detection = detect_two_stub_gpus(monkeypatch, visible_devices, cuda_uuids)
    assert (detection.default_device and detection.default_device.name, len(detection.devices)) == (
        expected_name,
        2,
    )


def test_gpu_without_core_count_is_detected(monkeypatch):
    unsupported = make_failing_stub(pynvml.NVML_ERROR_NOT_SUPPORTED)
    detection = detect_two_stub_gpus(monkeypatch, nvmlDeviceGetNumGpuCores=unsupported)
    monkeypatch.setattr(devices, "detect_gpus", lambda: detection)
    assert "the A100 does not report" in devices.detect_gpu_wave().explanation


def test_all_gpus_are_listed_despite_failed_query(monkeypatch):
    detection = detect_two_stub_gpus(monkeypatch)
    summaries = [
        (device.name, device.architecture, device.multiprocessor_count)
        for device in detection.devices
    ]
    assert summaries == [("A100", "Ampere", 108), ("L4", "Ada", 58)]
    assert "Compute capability: 8.9" in detection.format_lines()


def test_measurement_without_driver_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(NoGpuError, match="nothing was measured"):
        measured_costs.measure_tuning(evaluate_result(TUNE_SHEET).report)


def test_tuning_cache_is_keyed_by_problem_and_device_and_tolerates_corruption(monkeypatch):
    probe_calls = []

    def measure_stub_cycles(addresses, *_):
        probe_calls.append(addresses)
        return np.full(len(addresses), 6.9)

    probe = types.SimpleNamespace(
        name="stand-in", capability=(9, 0), measure_cycles=measure_stub_cycles
    )
    monkeypatch.setattr(measured_costs, "open_probe", lambda: contextlib.nullcontext(probe))
    tuning = evaluate_result(TUNE_SHEET).report

    def is_cache_miss(problem=tuning, **options):
        probe_calls.clear()
        measurement = measured_costs.measure_tuning(problem, **options)
        assert measurement.measured_cycles == [7] * len(problem.candidates)
        assert measurement.is_cached == (not probe_calls)
        return bool(probe_calls)

    assert [is_cache_miss(), is_cache_miss(), is_cache_miss(use_cache=False)] == [True, False, True]
    (path,) = platformdirs.user_cache_path("cute-inspect").glob("tune-*")
    for corrupt_text in (path.read_text().replace("[7", "[8"), "{", "[]", "\xff"):
        path.write_text(corrupt_text, encoding="latin-1")
        assert [is_cache_miss(), is_cache_miss()] == [True, False]
    assert is_cache_miss(evaluate_result(TUNE_SHEET.replace("ld=", "st=")).report)
    probe.capability = (8, 0)
    assert is_cache_miss()


def test_measurement_reports_agreement_with_model():
    cost = evaluate_result("banks(32:2, f32)").report
    assert measured_costs.format_bank_measurement(
        cost, measured_costs.GpuMeasurement([3], [2], "GPU")
    )[0].endswith("DIFFERS")
    assert measured_costs.format_bank_measurement(
        cost, measured_costs.GpuMeasurement([2], [2], "GPU")
    )[0].endswith("agrees")


def test_probe_agrees_with_model():
    with contextlib.ExitStack() as stack:
        try:
            probe = stack.enter_context(open_probe())
        except NoGpuError as error:
            pytest.skip(error.message)
        if probe.capability != (9, 0):
            pytest.skip("the rule is for compute capability 9.0")
        assert find_disagreements(probe, load_recorded_cases()[::4]) == []
