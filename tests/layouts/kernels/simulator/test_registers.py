"""Tests of each modeled instruction, against register values recorded on a GPU."""

import base64
import json

import numpy as np
import pytest

from layouts.kernels.simulator.events import Deadlock, MemoryAccess
from tests.generators.ptx_snippets import (
    NEAR_MISS_SNIPPETS,
    SNIPPET_THREAD_COUNT,
    SUPPORTED_SNIPPETS,
    build_snippet_kernel,
)
from tests.support.evaluation import DATA_DIRECTORY, simulate_ptx

RECORDED_REGISTERS = json.loads((DATA_DIRECTORY / "hopper-registers.json").read_text())["out"]


def compare_with_gpu(snippet):
    """Assert that the known results of `snippet` match the GPU's.

    Return the mask of threads whose result the simulator knows.
    """
    events = simulate_ptx(
        build_snippet_kernel(snippet, "st.local.u8 [%out], 0;"), SNIPPET_THREAD_COUNT
    )
    assert not any(isinstance(event, Deadlock) for event in events)
    actual, is_known = (
        np.zeros(SNIPPET_THREAD_COUNT, np.int64),
        np.zeros(SNIPPET_THREAD_COUNT, bool),
    )
    for event in events:
        if isinstance(event, MemoryAccess):
            actual = np.where(event.active_mask, event.addresses[0], actual)
            is_known |= event.active_mask & ((event.addresses[1] | event.mask_unknown_flags) == 0)
    expected = np.frombuffer(base64.b64decode(RECORDED_REGISTERS[snippet]), np.uint32)
    assert actual[is_known].tolist() == expected[is_known].tolist(), snippet
    return is_known


@pytest.mark.parametrize("shard", range(8))
def test_modeled_instruction_results_match_gpu(shard):
    assert [
        snippet for snippet in SUPPORTED_SNIPPETS[shard::8] if not compare_with_gpu(snippet).all()
    ] == []


def test_unmodeled_instruction_variant_yields_unknown():
    assert [snippet for snippet in NEAR_MISS_SNIPPETS if compare_with_gpu(snippet).any()] == []
