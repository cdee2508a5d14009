"""Print the table of docs/performance.md: `make bench`.

Arguments select benchmarks by function name without the prefix `measure_`.
"""

import compileall
import os
import sys
import tempfile

from tests.benchmarks import (
    audits,
    callbacks,
    derivations,
    library,
    memory,
    screen,
    selections,
    source,
)
from tests.support.evaluation import REPOSITORY_ROOT

BENCHMARKS = [
    library.measure_table,
    screen.measure_key_latency,
    screen.measure_thread_step,
    derivations.measure_derivation_step,
    selections.measure_selection_change,
    callbacks.measure_callbacks,
    screen.measure_startup,
    screen.measure_show,
    memory.measure_memory_growth,
    library.measure_check,
    library.measure_operations,
    library.measure_paste,
    library.measure_inference,
    library.measure_tuning,
    library.measure_conversion,
    source.measure_scan,
    source.measure_instance_edit,
    audits.measure_scripts,
    audits.measure_claims,
    audits.measure_audit_on_save,
    audits.measure_dataflow_query,
    audits.measure_recorded_ptx,
]

for package in ("layouts", "inspector"):  # precompile bytecode, as pip does on install
    compileall.compile_dir(REPOSITORY_ROOT / package, quiet=1)
with tempfile.TemporaryDirectory() as state_directory:
    os.environ["XDG_STATE_HOME"] = state_directory
    print("| Workload | Detail | Result | Target |\n|---|---|---|---|")
    for benchmark in BENCHMARKS:
        if benchmark.__name__.removeprefix("measure_") in sys.argv or len(sys.argv) == 1:
            for measurement in benchmark():
                print(measurement, flush=True)
