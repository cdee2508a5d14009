"""The description of a result as lines grouped by topic, for the TUI and for notebooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from layouts.core.grouping import group_by
from layouts.core.report import Report
from layouts.core.result import NON_WARNING_LEVELS, LawOutcome, Result
from layouts.hardware.waves import Wave, get_assumed_wave
from layouts.render.text.summary import describe_result_properties

# The display order of topics. A topic that is not listed takes the position of "".
_TOPIC_ORDER = (
    "Selection", "Verdict", "Finding", "Lines", "Error", "Warning", "Fix", "Found in", "Compared",
    "Measured", "Value", "Cell", "Lane", "In C++", "Why", "", "Modes", "Layout", "Table", "Memory",
    "Law", "Notes", "Basis", "Kernel", "Search", "Code", "Registers",
)  # fmt: skip
STATUS_ROLES = {"passed": "good", "failed": "bad", "ideal": "good", "costly": "warning"}


class DetailLine(NamedTuple):
    """One line of text under a `topic`. `role` names a text color in views/palette.py."""

    topic: str
    text: str
    role: str = ""


def make_detail_lines(topic: str, texts: Iterable[str], role: str = "") -> list[DetailLine]:
    """Return one `DetailLine` for each of `texts`, all with the same `topic` and `role`."""
    return [DetailLine(topic, text, role) for text in texts]


def format_report_verdict(report: Report) -> str:
    """Return the headline of `report`, or PASS for a `!=` check that holds.

    The headline of such a check describes the mismatch and so reads FAIL.
    """
    from layouts.sheets.checks import CheckReport

    is_expected_mismatch = isinstance(report, CheckReport) and report.ok and not report.wanted
    return "PASS: the two sides differ, as != expects" if is_expected_mismatch else report.headline


def build_verdict_details(result: Result[object]) -> list[DetailLine]:
    """Return the verdict and the warnings of `result`, which need no further computation."""
    report = result.report
    details = make_detail_lines(
        "Verdict", (f"WRONG: {law.text}" for law in result.laws if law.level == "wrong"), "bad"
    )
    if report and not (details and report.status == "failed"):  # the report would repeat the law
        details.append(
            DetailLine("Verdict", format_report_verdict(report), STATUS_ROLES[report.status])
        )
    if not details:
        details = make_detail_lines("Verdict", (law.text for law in result.laws), "good")
    warnings = (note.text for note in result.notes if note.level in ("warning", "ambiguous"))
    return details + make_detail_lines("Warning", warnings, "warning")


def build_explanation_details(
    result: Result[object], get_wave: Callable[[], Wave] = get_assumed_wave
) -> list[DetailLine]:
    """Return the report details, the properties and the notes of `result`. This may be slow."""
    lines = [
        *(result.report.get_details() if result.report else ()),
        *describe_result_properties(result, get_wave),
    ]
    return [
        DetailLine(topic, text, "muted" if topic == "Basis" else "") for topic, text in lines
    ] + [
        DetailLine("Law" if isinstance(note, LawOutcome) else "Notes", note.text)
        for note in result.notes
        if note.level in NON_WARNING_LEVELS
    ]


def group_by_topic(details: Iterable[DetailLine]) -> list[DetailLine]:
    """Return `details` in topic order, without text that an earlier topic already contains."""
    groups = group_by(details, lambda detail: detail.topic)
    emitted_texts: set[str] = set()
    ordered = []
    for topic in sorted(
        groups, key=lambda name: _TOPIC_ORDER.index(name if name in _TOPIC_ORDER else "")
    ):
        # Duplicates within one topic are kept, because code may repeat a line.
        ordered += [detail for detail in groups[topic] if detail.text not in emitted_texts]
        emitted_texts.update(detail.text for detail in groups[topic])
    return ordered
