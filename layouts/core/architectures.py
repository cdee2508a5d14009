"""The table of GPU architectures and their hardware limits."""

from __future__ import annotations

import re
from typing import NamedTuple

from layouts.core.errors import LayoutError

NEWEST_ARCHITECTURE = "sm_120a"
_PORTABLE_STATIC_SHARED_BYTES = 48 << 10


class Architecture(NamedTuple):
    """The hardware limits of one compute capability.

    `multiprocessor_count` and `memory_gib` are those of the architecture's best-known device. They
    answer a script's device queries on a machine without a GPU.
    """

    family: str
    max_shared_bytes: int  # per block
    tmem_columns: int
    max_threads_per_sm: int
    max_blocks_per_sm: int
    multiprocessor_count: int
    memory_gib: int
    barrier_count: int | None = 0  # per SM; 0 if barriers never limit occupancy, None if unknown
    reserved_shared_bytes: int = 1024  # the driver's allocation in each block
    shared_granularity: int = 128
    register_partition_count: int = 4
    sm_shared_bytes: int | None = None  # where an SM has more than one block can allocate
    is_estimate: bool = False  # the limits are those of another compute capability


def _make_pre_ampere(
    family: str, sm_shared_kib: int, block_shared_kib: int, multiprocessors: int, memory_gib: int
) -> Architecture:
    """Return an architecture that reserves no shared memory, and allocates it by 256 bytes."""
    return Architecture(
        family, block_shared_kib << 10, 0, 2048, 32, multiprocessors, memory_gib
    )._replace(reserved_shared_bytes=0, shared_granularity=256, sm_shared_bytes=sm_shared_kib << 10)


# By compute capability. The limits are those of the DSL's tables and CUDA's occupancy calculator.
ARCHITECTURES = {
    50: _make_pre_ampere("Maxwell", 64, 48, 5, 2),
    52: _make_pre_ampere("Maxwell", 96, 48, 24, 12),
    60: _make_pre_ampere("Pascal", 64, 48, 56, 16)._replace(register_partition_count=2),
    61: _make_pre_ampere("Pascal", 96, 48, 28, 11),
    70: _make_pre_ampere("Volta", 96, 96, 80, 32),
    72: _make_pre_ampere("Volta", 96, 96, 8, 32),
    75: _make_pre_ampere("Turing", 64, 64, 40, 16)._replace(
        max_threads_per_sm=1024, max_blocks_per_sm=16
    ),
    80: Architecture("Ampere", 163 << 10, 0, 2048, 32, 108, 80),
    86: Architecture("Ampere", 99 << 10, 0, 1536, 16, 84, 48),
    87: Architecture("Ampere", 163 << 10, 0, 1536, 16, 16, 64),
    88: Architecture("Ampere", 99 << 10, 0, 1536, 16, 12, 12),
    89: Architecture("Ada", 99 << 10, 0, 1536, 24, 128, 24),
    90: Architecture("Hopper", 227 << 10, 0, 2048, 32, 132, 80, 64),
    100: Architecture("Blackwell", 227 << 10, 512, 2048, 32, 148, 180, 64),
    101: Architecture("Blackwell", 227 << 10, 512, 1536, 24, 20, 128, 24),
    103: Architecture("Blackwell", 227 << 10, 512, 2048, 32, 148, 270, 64),
    107: Architecture("Rubin", 327 << 10, 576, 1024, 16, 224, 288, None),
    110: Architecture("Blackwell", 227 << 10, 512, 1536, 24, 20, 128, 24),
    120: Architecture("Blackwell", 99 << 10, 0, 1536, 24, 170, 32, 24),
    121: Architecture("Blackwell", 99 << 10, 0, 1536, 24, 48, 128, 24),
}


def parse_compute_capability(name: str) -> int:
    """Return the compute capability of the architecture `name`: 90 for `sm_90a`."""
    if not (match := re.fullmatch(r"(?:sm_?)?(\d{2,3})[af]?", name)):
        raise LayoutError(f"invalid architecture {name}; expected a name such as sm_90a")
    return int(match[1])


def find_nearest_architecture(capability: int) -> Architecture:
    """Return the limits of `capability`, or those of its predecessor, marked `is_estimate`."""
    nearest = max((key for key in ARCHITECTURES if key <= capability), default=min(ARCHITECTURES))
    return ARCHITECTURES[nearest]._replace(is_estimate=nearest != capability)


def get_static_shared_limit(target: str) -> int:
    """Return the bytes of static shared memory that ptxas allows in a kernel for `target`.

    Only an architecture-specific target, such as sm_90a, allows more than 48 KB.
    """
    if target.endswith("a"):
        return find_nearest_architecture(parse_compute_capability(target)).max_shared_bytes
    return _PORTABLE_STATIC_SHARED_BYTES


def resolve_target(ptx_target: str, requested: str) -> str:
    """Return the target for which ptxas assembles PTX of `ptx_target` to run on `requested`.

    Raises `LayoutError` if that PTX cannot run there.
    """
    ptx_capability, capability = map(parse_compute_capability, (ptx_target, requested))
    ptx_suffix, suffix = (name[-1] * name[-1].isalpha() for name in (ptx_target, requested))
    is_compatible = {
        "": capability >= ptx_capability,
        "f": capability >= ptx_capability and capability // 10 == ptx_capability // 10,
        "a": capability == ptx_capability,
    }[ptx_suffix]
    if not is_compatible:
        raise LayoutError(f"PTX with .target {ptx_target} cannot run on --arch {requested}")
    return f"sm_{capability}{'a' if ptx_suffix == 'a' else suffix or ptx_suffix}"
