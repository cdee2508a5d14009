"""Measured access costs for comparison with predicted ones, with a disk cache for `tune`."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import platformdirs

from inspector.files import write_text
from inspector.gpu.probe import GpuProbe, open_probe
from layouts.core.errors import LayoutError
from layouts.hardware.access_costs import BankCost
from layouts.hardware.transactions import count_cycles
from layouts.hardware.tuner import TuningReport


class GpuMeasurement(NamedTuple):
    """The measured and predicted cycle counts of each candidate layout that was run.

    A measured count is rounded for each instruction, and then summed.
    """

    measured_cycles: list[int]
    predicted_cycles: list[int]
    gpu_name: str
    is_cached: bool = False

    @property
    def is_as_predicted(self) -> bool:
        return self.measured_cycles == self.predicted_cycles


def _predict_cycles(costs: Sequence[BankCost]) -> int:
    """Return the total predicted cycles of the accesses in `costs`."""
    accesses = (cost.access for cost in costs)
    cycle_arrays = (
        count_cycles(access.addresses, access.active_mask, access.op, access.width)
        for access in accesses
    )
    return sum(int(cycles.sum()) for cycles in cycle_arrays)


def _measure_total_cycles(probe: GpuProbe, costs: Sequence[BankCost]) -> int:
    """Return the total cycles that `probe` measures for the accesses in `costs`."""
    accesses = (cost.access for cost in costs)
    cycle_arrays = (
        probe.measure_cycles(access.addresses, access.active_mask, access.op, access.width)
        for access in accesses
    )
    return sum(int(np.rint(cycles).sum()) for cycles in cycle_arrays)


def measure_banks(cost: BankCost) -> GpuMeasurement:
    """Time the access of `cost` on the GPU. Raise NoGpuError if that is impossible."""
    with open_probe() as probe:
        return GpuMeasurement(
            [_measure_total_cycles(probe, [cost])], [_predict_cycles([cost])], probe.name
        )


def format_bank_measurement(cost: BankCost, measurement: GpuMeasurement) -> list[str]:
    """Return lines that compare the measured and predicted cycles of the access of `cost`."""
    (measured,), (predicted,) = measurement.measured_cycles, measurement.predicted_cycles
    verdict = "agrees" if measurement.is_as_predicted else "DIFFERS"
    line = f"measured on {measurement.gpu_name}: {measured}, predicted {predicted}: {verdict}"
    if predicted == cost.total:
        return [line]
    return [
        line,
        f"the cycle count exceeds the {cost.total} wavefronts because idle phases also take cycles",
    ]


def measure_tuning(tuning: TuningReport, *, use_cache: bool = True) -> GpuMeasurement:
    """Time each candidate of `tuning` on the GPU, and cache the cycle counts on disk.

    With `use_cache`, reuse an earlier measurement of the same accesses on the same compute
    capability.
    """
    candidate_costs = [tuning.compute_costs(candidate) for candidate in tuning.candidates]
    predicted = list(map(_predict_cycles, candidate_costs))
    with open_probe() as probe:
        hasher = hashlib.sha256(repr(probe.capability).encode())
        for access in (cost.access for costs in candidate_costs for cost in costs):
            hasher.update(f"{access.op} {access.width}".encode())
            hasher.update(access.addresses.tobytes() + access.active_mask.tobytes())
        cache_path = (
            platformdirs.user_cache_path("cute-inspect") / f"tune-{hasher.hexdigest()[:32]}.json"
        )
        if use_cache:
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
                cached_record = json.loads(cache_path.read_bytes())
                if cached_record["seal"] == _compute_checksum(
                    cache_path.name, cached_record["counts"], cached_record["gpu"]
                ):
                    return GpuMeasurement(
                        cached_record["counts"], predicted, cached_record["gpu"], is_cached=True
                    )
        measured = [_measure_total_cycles(probe, costs) for costs in candidate_costs]
    record = {
        "counts": measured,
        "gpu": probe.name,
        "seal": _compute_checksum(cache_path.name, measured, probe.name),
    }
    with contextlib.suppress(OSError, LayoutError):  # the cache is optional
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        write_text(cache_path, [json.dumps(record)])
    return GpuMeasurement(measured, predicted, probe.name)


def _compute_checksum(*fields: object) -> str:
    """Return a hash of `fields`, to detect a corrupt cache file that still parses."""
    return hashlib.sha256(repr(fields).encode()).hexdigest()


def format_tuning_measurement(tuning: TuningReport, measurement: GpuMeasurement) -> list[str]:
    """Return lines with each candidate's measured cycles and predicted wavefronts."""
    candidates = zip(tuning.candidates, measurement.measured_cycles, strict=True)
    return [
        f"measured on {measurement.gpu_name}{' (from the cache)' * measurement.is_cached}:",
        *(
            f"  {rank}. {candidate.layout.text}: measured {cycle_count}, "
            f"predicted {candidate.wavefronts}"
            for rank, (candidate, cycle_count) in enumerate(candidates, 1)
        ),
    ]
