"""Run the recorded shared-memory accesses on the local GPU and compare with the model.

Usage: python -m tests.benchmarks.agreement
"""

import collections
import json
from pathlib import Path

import numpy as np

from inspector.gpu.probe import open_probe
from layouts.hardware.transactions import ADDRESS_LANE_COUNTS, count_cycles, count_wavefronts

DATA_DIRECTORY = Path(__file__).parent.parent / "data"


def load_recorded_cases():
    """Return the recorded shared-memory loads and stores, which the probe can repeat."""
    files = DATA_DIRECTORY / "h100-accesses.json", DATA_DIRECTORY / "h100-partial-warps.json"
    return [case for file in files for case in json.loads(file.read_text()) if "wavefronts" in case]


def unpack_access(case):
    """Return the (addresses, active mask, op, width) of `case`, as a batch of one warp."""
    addresses = np.array([[address or 0 for address in case["addresses"]]])
    active_mask = np.array([[address is not None for address in case["addresses"]]])
    return addresses, active_mask, case["op"], case["width"]


def predict_cost(count_cost, case):
    """Apply the cost model `count_cost` to the lanes that take part in the access `case`."""
    addresses, active_mask, op, width = unpack_access(case)
    return count_cost(addresses, active_mask & (np.arange(32) < ADDRESS_LANE_COUNTS[op]), op, width)


def find_disagreements(probe, cases):
    """Return (case, measured cycles) for the `cases` in which `probe` and the model differ."""
    measurements = ((case, float(probe.measure_cycles(*unpack_access(case))[0])) for case in cases)
    return [
        (case, cycles)
        for case, cycles in measurements
        if round(cycles) != predict_cost(count_cycles, case)[0]
    ]


def main():
    groups = collections.defaultdict(list)
    for case in load_recorded_cases():
        suffix = ", some lanes inactive" if None in case["addresses"] else ""
        groups[case["op"].removesuffix(".x4") + suffix].append(case)
    with open_probe() as probe:
        print(probe.name)
        for name, cases in sorted(groups.items()):
            disagreements = find_disagreements(probe, cases)
            idle_phase_case_count = sum(
                predict_cost(count_cycles, case)[0] != predict_cost(count_wavefronts, case)[0][0]
                for case in cases
            )
            agreement = f"{len(cases) - len(disagreements)} of {len(cases)} agree"
            print(f"{name}: {agreement}; {idle_phase_case_count} with idle phases")
            for case, cycles in disagreements[:3]:
                print(f"  {cycles:.2f} cycles for {case}")


if __name__ == "__main__":
    main()
