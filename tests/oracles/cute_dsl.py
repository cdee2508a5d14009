"""Run Python source in the CuTe DSL, as an oracle that shares no code with the library."""

import json
import os
import subprocess
import sys

from layouts.core.errors import DslMissingError

DRIVER_PROGRAM = """
import json, sys
import cutlass
import cutlass.cute as cute
from cutlass._mlir import ir
from cutlass.cute.nvgpu import cpasync, tcgen05, warp, warpgroup

results = []
with ir.Context(), ir.Location.unknown():
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        for source in json.load(sys.stdin):
            scope = dict(globals())
            exec(source, scope)
            results.append(scope["answer"])
        print(json.dumps(results, default=int))
"""


def run_in_dsl(sources, architecture="sm_90a"):
    """Run each of `sources` in the DSL and return the values of their `answer` variables."""
    process = subprocess.run(
        [sys.executable, "-c", DRIVER_PROGRAM],
        input=json.dumps(sources),
        capture_output=True,
        text=True,
        env=os.environ | {"CUTE_DSL_ARCH": architecture},
    )
    if "No module named 'cutlass'" in process.stderr:
        raise DslMissingError(process.stderr)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout.splitlines()[-1])
