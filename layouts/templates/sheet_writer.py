"""`SheetWriter`, which evaluates a sheet while it is generated."""

from __future__ import annotations

import textwrap

from layouts.core.context import Context
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.report import Report
from layouts.core.result import Result
from layouts.sheets.sheet import Sheet

_COMMENT_WIDTH = 56  # the editor wraps longer lines in a terminal of 80 columns


class SheetWriter:
    """The lines of a sheet. A generator evaluates alternatives before it appends one of them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lines: list[str] = []
        self._sheet: Sheet | None = None  # the last evaluated text, whose results are reused

    def add_lines(self, *lines: str) -> None:
        self._lines += lines

    def add_comment(self, text: str) -> None:
        self._lines += (f"# {line}" for line in textwrap.wrap(text, _COMMENT_WIDTH))

    def start_section(self, comment: str) -> None:
        """Append an empty line and `comment`."""
        self.add_lines("")
        self.add_comment(comment)

    def add_legality_check(self, label: str, name: str, expression: str) -> None:
        """Define `name` as `expression`, and check that it is legal."""
        self.add_lines(f"{name} = {expression}", f'check "{label}": legal({name})')

    def add_cost_check(self, subject: str, name: str, expression: str) -> None:
        """Define `name` as `expression`, a call of `banks` or `coalescing`, and check its cost.

        `subject` names the access in the check's label. If the cost is not ideal, a comment gives
        it, and the check asserts only that the access is legal.
        """
        report = self.compute_report(expression)
        if report.status != "ideal":
            self.add_comment(
                f"The lowest cost found for this tile is not ideal ({report.headline})."
            )
            self.add_legality_check(f"{subject} are legal", name, expression)
            return
        claim = "are coalesced" if report.kind == "coalescing" else "have no bank conflict"
        self.add_lines(f"{name} = {expression}", f'check "{subject} {claim}": ideal({name})')

    def add_tma_check(self, label: str, name: str, cpp_call: str, dsl_call: str) -> None:
        """Define `name` as a TMA atom, and check that it is legal.

        It is built by `cpp_call`, or by `dsl_call` if a mode needs more than one box.
        """
        try:
            self.compute_result(cpp_call)
        except HardwareRuleError as error:
            self.add_comment(f"This is the DSL's constructor, because {error.message}.")
            self.add_legality_check(label, name, f"{dsl_call}[0]")
        else:
            self.add_legality_check(label, name, cpp_call)

    def _parse_lines(self, *extra_lines: str) -> Sheet:
        self._sheet = Sheet("\n".join([*self._lines, *extra_lines]), previous=self._sheet)
        return self._sheet

    def compute_result(self, *lines: str) -> Result[object]:
        """Return the result of the last of `lines`, as if they were appended."""
        sheet = self._parse_lines(*lines)
        return sheet.compute_result(len(sheet.statements) - 1, self._context)

    def compute_report(self, *lines: str) -> Report:
        """Return the report of the last of `lines`, as if they were appended."""
        report = self.compute_result(*lines).report
        assert report is not None
        return report

    def build_text(self) -> str:
        """Return the sheet's text. Raise LayoutError if any statement fails."""
        sheet = self._parse_lines()
        for index, statement in enumerate(sheet.statements):
            result = sheet.compute_result(index, self._context)
            if result.has_failed:
                cause = result.broken_law.text if result.broken_law else ""
                cause = cause or (result.report.headline if result.report else "")
                raise LayoutError(f"`{statement.source}` fails: {cause}")
        return "\n".join(self._lines) + "\n"
