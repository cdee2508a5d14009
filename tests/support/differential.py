"""Differential testing of the frontend against a compiler or an interpreter."""

import collections
import traceback
from pathlib import Path

from layouts.core.errors import LayoutError
from layouts.frontend.program_scan import ProgramScan
from layouts.frontend.scan_result import ScanOptions


def scan_program(text, suffix):
    """Return the scan of the source `text`, whose language is selected by the file `suffix`."""
    return ProgramScan(text, f"program{suffix}", ScanOptions(), Path.read_text)


class OutcomeCounter(collections.Counter):
    """Counts of results that are "correct", "incorrect" or "rejected".

    A rejection, which is a `LayoutError`, is not a failure. An incorrect result or any other
    exception is stored in `failure_reports` with its program.
    """

    def __init__(self):
        super().__init__()
        self.failure_reports, self.rejection_counts = [], collections.Counter()

    def compare_result(self, text, expected, compute_actual):
        """Count the outcome of comparing `compute_actual()` with `expected` for program `text`."""
        try:
            actual = compute_actual()
        except LayoutError as error:
            self["rejected"] += 1
            self.rejection_counts[error.message] += 1
            return
        except Exception:
            actual = traceback.format_exc()
        self["correct" if actual == expected else "incorrect"] += 1
        if actual != expected:
            self.failure_reports.append(f"{text}\nexpected {expected}, not {actual}")

    def assert_accuracy(self, name, min_correct_fraction):
        """Assert that no result is incorrect and at least `min_correct_fraction` are correct."""
        summary = ", ".join(
            f"{self[outcome]} {outcome}" for outcome in ("correct", "rejected", "incorrect")
        )
        print(f"\n{name}: {summary}")
        assert not self.failure_reports, "\n\n".join(sorted(self.failure_reports, key=len)[:6])
        assert self["correct"] >= min_correct_fraction * self.total(), (
            self.rejection_counts.most_common(10)
        )
