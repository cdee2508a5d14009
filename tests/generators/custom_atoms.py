"""Record what g++ and CuTe give for the atoms of tests/data/traits, in expected.json there.

Usage: python -m tests.generators.custom_atoms
"""

import json
import re

from tests.oracles.cpp import run_cpp
from tests.support.evaluation import DATA_DIRECTORY

HEADER_DIRECTORY = DATA_DIRECTORY / "traits"
TENSOR = "make_tensor(make_gmem_ptr((half_t*)nullptr), Layout<Shape<_64,_64>,Stride<_72,_1>>{})"
PARTITIONS = (
    ("QuadpairMma", "partition_A"),
    ("NestedMma", "partition_fragment_B"),
    ("DoubleMma", "partition_fragment_C"),
    ("RotateCopy", "partition_D"),
    ("CopyA", "partition_S"),
)


def record_layouts():
    source = "".join(
        (HEADER_DIRECTORY / name).read_text() for name in ("custom_atoms.h", "custom_mma_traits.h")
    )
    expressions = [
        f"{name}{{}}.get_layout{key}_TV()"
        for pattern, keys in ((r"\w+Mma|Tiled", "ABC"), (r"\w+Copy|Copy[ABC]", "SD"))
        for name in re.findall(rf"using ({pattern}) =", source)
        for key in keys
    ]
    expressions += [
        f"{name}{{}}.get_slice(5).{method}({TENSOR}).layout()" for name, method in PARTITIONS
    ]
    prints = "".join(f'print({expression}); puts("");' for expression in expressions)
    lines = run_cpp(f"{source} int main() {{ {prints} }}").splitlines()
    layouts = dict(zip(expressions, lines, strict=True))
    (HEADER_DIRECTORY / "expected.json").write_text(json.dumps(layouts, indent=1) + "\n")


if __name__ == "__main__":
    record_layouts()
