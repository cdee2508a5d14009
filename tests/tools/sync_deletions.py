"""Delete each synchronization statement of some CUTLASS examples in turn, and audit the result.

The outcome of every deletion is printed. One that no check detects needs manual review to confirm
that it is harmless.
"""

import ast
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import layouts
from tests.tools.audit_corpus import DSL_EXAMPLES, infer_architecture

# These sizes have more k blocks than pipeline stages, so that every stage is reused.
ARGUMENTS_BY_EXAMPLE = {
    "ampere/kernel/dense_gemm/tensorop_gemm.py": "--mnkl 128,128,200,1",
    "ampere/kernel/attention/flash_attention_v2.py": (
        "--batch_size 1 --num_head 1 --seqlen_q 128 --seqlen_k 300 --head_dim 64 --skip_ref_check"
    ),
    "hopper/kernel/dense_gemm/dense_gemm.py": "--mnkl 256,256,768,1 --cluster_shape_mn 2,1",
    "blackwell/kernel/dense_gemm/dense_gemm.py": (
        "--mnkl 256,256,768,1 --use_tma_store --use_2cta_instrs --cluster_shape_mn 2,1 "
        "--mma_tiler_mn 256,256"
    ),
}
SYNC_CALL_PATTERN = re.compile(r"sync|barrier|wait|fence|acquire|release|commit|arrive|tail")


def iter_deletions(source):
    """Yield (line number, callee, edited source) for each synchronization call in `source`."""
    lines = source.split("\n")
    kernels = (
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).startswith("cute.") for decorator in node.decorator_list)
    )
    statements = {
        node for kernel in kernels for node in ast.walk(kernel) if isinstance(node, ast.Expr)
    }
    for statement in sorted(statements, key=lambda node: node.lineno):
        callee = ast.unparse(statement.value.func) if isinstance(statement.value, ast.Call) else ""
        if SYNC_CALL_PATTERN.search(callee.rpartition(".")[2]):
            replacement = [" " * statement.col_offset + "pass"] + [""] * (
                statement.end_lineno - statement.lineno
            )
            edited_lines = (
                lines[: statement.lineno - 1] + replacement + lines[statement.end_lineno :]
            )
            yield statement.lineno, callee, "\n".join(edited_lines)


def audit_source(example, source):
    """Audit `source` as `example` and describe its first error, or else its first coverage gap."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, Path(example).name)).write_text(source)
        audit = layouts.audit(
            path,
            ARGUMENTS_BY_EXAMPLE[example].split(),
            arch=infer_architecture(example),
            python=os.environ.get("AUDIT_PYTHON"),
            quiet=True,
            blocks="all",
        )
    assert not audit.failure, audit.failure
    errors = [finding for finding in audit.active_findings if finding.severity == "error"]
    gaps = audit.all_gaps
    if errors:
        return f"{errors[0].code} at {errors[0].line}"
    return f"unknown at {gaps[0].line}" if gaps else "passed"


def main(filters):
    with ProcessPoolExecutor() as pool:
        for example in (
            example
            for example in ARGUMENTS_BY_EXAMPLE
            if not filters or any(substring in example for substring in filters)
        ):
            source = (DSL_EXAMPLES / "cute" / example).read_text()
            outcome = audit_source(example, source)
            assert outcome == "passed", f"unedited {example}: {outcome}"
            line_numbers, callees, edited_sources = zip(*iter_deletions(source), strict=True)
            outcomes = [*pool.map(audit_source, [example] * len(edited_sources), edited_sources)]
            detected_count = sum(
                not outcome.startswith(("passed", "unknown")) for outcome in outcomes
            )
            print(f"{example}: {detected_count} of {len(outcomes)} deletions are detected")
            for row in zip(line_numbers, callees, outcomes, strict=True):
                print("    {}: {}: {}".format(*row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
