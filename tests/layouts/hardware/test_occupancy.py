"""Tests of CTAs per SM, against CUDA's occupancy calculator and an H100's driver."""

import json
import random

import pytest

from layouts.core.architectures import ARCHITECTURES, get_static_shared_limit
from layouts.hardware.occupancy import compute_occupancy_limits
from tests.oracles.cpp import CPP_SKIP_REASON, run_cpp
from tests.support.evaluation import DATA_DIRECTORY

# The shared memory of an SM, from the CUDA programming guide's table of compute capabilities.
SM_SHARED_KIB = {50: 64, 52: 96, 60: 64, 61: 96, 70: 96, 72: 96, 75: 64, 80: 164, 86: 100, 87: 164}
SM_SHARED_KIB |= dict.fromkeys((90, 100, 101, 103, 110), 228)
SM_SHARED_KIB |= dict.fromkeys((88, 89, 120, 121), 100)
CPP_PRELUDE = """#include <cstdio>
#include <cuda_occupancy.h>
void print_occupancy(int capability, int max_threads, size_t max_shared, size_t sm_bytes,
                     int threads, size_t shared, int registers, int barrier_count) {
  cudaOccDeviceProp device; cudaOccFuncAttributes kernel; cudaOccDeviceState state;
  device.computeMajor = capability / 10; device.computeMinor = capability % 10;
  device.numSms = 1; device.warpSize = 32;
  device.maxThreadsPerBlock = 1024; device.maxThreadsPerMultiprocessor = max_threads;
  device.regsPerBlock = device.regsPerMultiprocessor = 65536;
  device.sharedMemPerBlock = 48 << 10; device.sharedMemPerBlockOptin = max_shared;
  device.reservedSharedMemPerBlock = capability < 80 ? 0 : 1024;
  device.sharedMemPerMultiprocessor = sm_bytes; kernel.numBlockBarriers = barrier_count;
  kernel.maxThreadsPerBlock = 1024; kernel.numRegs = registers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN; kernel.maxDynamicSharedSizeBytes = max_shared;
  cudaOccResult result;
  int error =
      cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, shared);
  printf("%d\\n", error ? -error : result.activeBlocksPerMultiprocessor);
}
"""


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_ctas_per_sm_match_cuda_calculator():
    rng, calls, actual = random.Random(1), [], []
    for capability in [*SM_SHARED_KIB] * 100:
        architecture = ARCHITECTURES[capability]
        launch = (
            rng.randint(1, rng.choice([64, 1024])),
            rng.randrange(rng.choice([1, 20_000, architecture.max_shared_bytes])),
            rng.randint(16, rng.choice([32, 255])),
            rng.choice([0, 1, rng.randint(2, 16)]),
        )
        limits = (
            architecture.max_threads_per_sm,
            architecture.max_shared_bytes,
            SM_SHARED_KIB[capability] << 10,
        )
        calls.append(f"print_occupancy{(capability, *limits, *launch)};")
        actual.append(min(compute_occupancy_limits(architecture, *launch).values()))
    expected = map(int, run_cpp(f"{CPP_PRELUDE}int main() {{ {''.join(calls)} }}").split())
    assert [row for row in zip(calls, actual, expected, strict=True) if row[1] != row[2]] == []


def test_ctas_per_sm_match_h100_driver():
    cases = [*map(json.loads, (DATA_DIRECTORY / "h100-occupancy.jsonl").read_text().splitlines())]
    actual = [
        min(compute_occupancy_limits(ARCHITECTURES[90], *case[:3]).values()) for case in cases
    ]
    assert actual == [case[3] for case in cases] and len(set(actual)) > 10


def load_block_limits(key):
    lines = (DATA_DIRECTORY / "h100-block-limits.jsonl").read_text().splitlines()
    return [case for case in map(json.loads, lines) if key in case]


def test_barrier_limit_matches_h100_driver():
    cases = load_block_limits("launch")
    limits = [compute_occupancy_limits(ARCHITECTURES[90], *case["launch"]) for case in cases]
    actual = [min(limit.values()) for limit in limits]
    assert actual == [case["blocks_per_sm"] for case in cases]
    assert any(min(limit, key=limit.get) == "barriers" for limit in limits)


def test_static_shared_limit_matches_h100():
    cases = load_block_limits("static_bytes")
    actual = [case["static_bytes"] <= get_static_shared_limit(case["target"]) for case in cases]
    assert actual == [case["runs"] for case in cases] and len(set(actual)) == 2
