"""Differential tests of random programs, against g++ and CPython.

`make fuzz` runs 3,000 programs in each language.
"""

import os
import random
import re

import pytest

from tests.generators import cpp_programs, python_programs
from tests.oracles.brute_force import RANDOM_CASE_COUNT
from tests.oracles.cpp import CPP_SKIP_REASON, get_compiler_errors, run_cpp
from tests.support.differential import OutcomeCounter, scan_program

SEED = int(os.environ.get("SEED", "1"))
BATCH_SIZE = 300
CPP_INCLUDES = "".join(
    f"#include <{header}>\n" for header in ("algorithm", "array", "cstdint", "cstdio", "unistd.h")
)
# Each program runs in its own process, because an overflow traps.
CPP_MAIN = """
#include <sys/wait.h>
void run(void (*probe)()) {
  if (!fork()) { probe(); fflush(stdout); _exit(0); }
  wait(nullptr); puts(""); fflush(stdout);
}
int main() { %s }"""
CPP_REPORT_FUNCTION = (
    'void report(long long a, long long b, long long c) { printf("%lld %lld %lld", a, b, c); }\n'
)


def compare_results(tally, text, suffix, expected_values):
    """Record in `tally` whether r0, r1, ... of the program `text` equal `expected_values`."""
    scans = []

    def evaluate_variable(name):
        scans.append(scans[0] if scans else scan_program(text, suffix))
        return scans[0].find_entry(name).result.value

    for index, expected in enumerate(expected_values):
        tally.compare_result(
            f"{text}\nr{index}", int(expected), lambda index=index: evaluate_variable(f"r{index}")
        )


def run_cpp_programs(programs):
    """Compile and run `programs`; return pairs of a program and the numbers it printed.

    A program that g++ rejects is omitted, and one that traps has no numbers.
    """
    prelude, compilable = (
        CPP_INCLUDES + cpp_programs.OPAQUE_DEFINITIONS + CPP_REPORT_FUNCTION,
        dict(enumerate(programs)),
    )

    def build_source():
        return prelude + "".join(
            f'#line 1 "p{index}"\n{text}\n' for index, text in compilable.items()
        )

    while errors := get_compiler_errors(build_source()):
        rejected = {
            int(number) for number in re.findall(r"^p(\d+):\d+:\d+: ", errors, re.MULTILINE)
        }
        assert rejected, errors
        compilable = {index: text for index, text in compilable.items() if index not in rejected}
    calls = "".join(f"run(p{index}::probe);" for index in compilable)
    flags = "-O0", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
    output_lines = run_cpp(build_source() + CPP_MAIN % calls, *flags).split("\n")
    return zip(compilable.values(), map(str.split, output_lines), strict=False)


def rename_macros(text, index):
    """Append `index` to each macro name in `text`, so that programs can share a file."""
    return re.sub(r"\b(h\d+)\b", rf"\1_{index}", text)


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
def test_random_cpp_matches_gpp_or_raises():
    rng, tally = random.Random(SEED), OutcomeCounter()
    for start in range(0, RANDOM_CASE_COUNT, BATCH_SIZE):
        indices = range(min(BATCH_SIZE, RANDOM_CASE_COUNT - start))
        programs = [
            rename_macros(cpp_programs.generate_cpp_program(rng, f"p{index}"), index)
            for index in indices
        ]
        for text, expected_values in run_cpp_programs(programs):
            compare_results(tally, text, ".cu", expected_values)
    tally.assert_accuracy("C++", 0.55)
    assert tally.total() > 2 * RANDOM_CASE_COUNT


def test_random_python_matches_cpython_or_raises():
    rng, tally = random.Random(SEED), OutcomeCounter()
    for _ in range(RANDOM_CASE_COUNT):
        text, namespace = python_programs.generate_python_program(rng), {}
        try:
            exec(python_programs.OPAQUE_DEFINITIONS + text, namespace)
            expected_values = namespace["probe"]()
        except (ArithmeticError, LookupError, NameError, SyntaxError, ValueError):
            continue
        compare_results(tally, text, ".py", expected_values)
    tally.assert_accuracy("Python", 0.6)
    assert tally.total() > 2 * RANDOM_CASE_COUNT
