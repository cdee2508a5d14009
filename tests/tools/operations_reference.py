"""Generate docs/operations.md from the operation registry: `make reference`."""

import itertools

from layouts.sheets.registry import OPERATION_REGISTRY
from tests.support.evaluation import REPOSITORY_ROOT

OUTPUT_PATH = REPOSITORY_ROOT / "docs" / "operations.md"
INTRODUCTION = """# Operations

The operations that a [sheet](sheets.md) can call. The algebra uses the CuTe DSL's names and
argument order, and each result is checked against its [law](laws.md). *Preserves* lists what the
result inherits: a tensor's pointer, or the tile of a
[thread-value layout](sheets.md#tensors-and-thread-value-layouts).
`make reference` generates this page.
"""


def render_reference():
    sections = [INTRODUCTION]
    for group, operations in itertools.groupby(
        OPERATION_REGISTRY.values(), lambda operation: operation.group
    ):
        rows = (
            f"| `{operation.signature}` | {operation.summary} "
            f"| {operation.preserves.value} | `{operation.example}` |\n"
            for operation in operations
        )
        sections.append(
            f"## {group}\n\n| Operation | Returns | Preserves | Example "
            f"|\n|---|---|---|---|\n{''.join(rows)}"
        )
    return "\n".join(sections)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
