"""Timers, and the rows of the benchmark table."""

import statistics
import time
from typing import NamedTuple


class BenchmarkRow(NamedTuple):
    """A measured `value` and its `target`, which is an upper bound unless `is_lower_bound`."""

    workload: str
    detail: str
    value: float
    unit: str
    target: float
    is_lower_bound: bool = False

    def __str__(self):
        meets_target = (
            self.value >= self.target if self.is_lower_bound else self.value <= self.target
        )
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        target = f"{'≥' if self.is_lower_bound else '≤'} {self.target:,g}{self.unit}"
        target += "" if meets_target else ", **missed**"
        return f"| {self.workload} | {self.detail} | {value}{self.unit} | {target} |"


def time_call(function):
    """Return the wall-clock duration of `function()` in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def sample_medians(round_count, *samplers):
    """Return the median of `round_count` samples from each of `samplers`.

    The samplers are interleaved, so that drift in machine speed affects them equally.
    """
    samples = [[sampler() for sampler in samplers] for _ in range(round_count)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def time_medians(round_count, *functions):
    """Return the median duration in seconds of each of `functions`, over interleaved calls."""
    return sample_medians(
        round_count, *(lambda function=function: time_call(function) for function in functions)
    )


def format_ms(seconds):
    return f"{1000 * seconds:,.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"
