"""Compile and run C++ against CuTe's headers, as an oracle.

The headers come from `$CUTLASS/include`, or else from NVIDIA's `nvidia-cutlass` package, which
`make test` installs. They include CUDA's headers, so those are required too.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGED_CUTLASS_ROOT = Path(sys.prefix) / "cutlass" / "cutlass_library" / "source"
CUTLASS_INCLUDE = Path(os.environ.get("CUTLASS") or PACKAGED_CUTLASS_ROOT) / "include"
CUDA_INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
REQUIREMENTS = {
    "g++": shutil.which("g++"),
    "CUTLASS's headers": (CUTLASS_INCLUDE / "cute").is_dir(),
    "CUDA's headers": (CUDA_INCLUDE / "cuda_runtime_api.h").exists(),
}
# Empty if all requirements are installed.
CPP_SKIP_REASON = ", ".join(
    f"needs {name}" for name, is_available in REQUIREMENTS.items() if not is_available
)

COMPILE_COMMAND = ["g++", "-std=c++17", "-w", "-ftrapv"]
COMPILE_COMMAND += [
    f"-I{directory}" for directory in (CUTLASS_INCLUDE, CUDA_INCLUDE, CUDA_INCLUDE / "cccl")
]


def get_compiler_errors(source):
    """Return g++'s diagnostics for a syntax check of `source`, or "" if it compiles."""
    command = [*COMPILE_COMMAND, "-fsyntax-only", "-x", "c++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def run_cpp(source, *flags):
    """Compile `source` with `flags`, run it and return its output. Signed overflow traps."""
    with tempfile.TemporaryDirectory() as directory:
        source_path, executable = Path(directory, "oracle.cpp"), Path(directory, "oracle")
        source_path.write_text(source)
        command = [*COMPILE_COMMAND, *flags, source_path, "-o", executable]
        compilation = subprocess.run(command, capture_output=True, text=True)
        assert compilation.returncode == 0, compilation.stderr[:6000]
        return subprocess.run([executable], check=True, capture_output=True, text=True).stdout


def precompile_header():
    """Precompile <cute/tensor.hpp>.

    A small program that starts with this header then compiles in a sixth of the time.
    """
    (stub := Path(sys.prefix, "precompiled.hpp")).write_text("#include <cute/tensor.hpp>")
    subprocess.run(
        [*COMPILE_COMMAND, stub, "-o", CUTLASS_INCLUDE / "cute" / "tensor.hpp.gch"], check=True
    )


if __name__ == "__main__" and not CPP_SKIP_REASON:
    precompile_header()
