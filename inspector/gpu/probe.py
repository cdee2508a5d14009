"""Timing of shared-memory accesses on the GPU, using only the CUDA driver API."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from inspector.gpu import probe_kernel
from layouts.core.arrays import AddressArray, LaneMask
from layouts.core.errors import LayoutError
from layouts.core.table import IntArray
from layouts.hardware.transactions import ROW_BYTES

RUN_COUNT = 3  # the minimum is used, since other GPU work can only add cycles
MAX_PATTERN_COUNT = 4096


class NoGpuError(LayoutError):
    """Nothing was measured, because there is no usable GPU or the access cannot be timed on it."""

    kind = "no-gpu"

    def __init__(self, cause: str) -> None:
        super().__init__(f"nothing was measured: {cause}")


class GpuProbe:
    """Runs the probe kernel on CUDA device 0, whose primary context it makes current.

    The context, the device buffer and the loaded modules are released by the `cleanup` stack.
    """

    def __init__(self, driver: Any, cleanup: contextlib.ExitStack) -> None:
        self._driver, self._cleanup = driver, cleanup
        self._functions: dict[tuple[str, int], Any] = {}
        self._call_driver("cuInit", 0)
        device = self._call_driver("cuDeviceGet", 0)
        self.name: str = (
            self._call_driver("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        )
        major_attribute, minor_attribute = (
            getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}")
            for part in ("MAJOR", "MINOR")
        )
        self.capability: tuple[int, int] = (
            self._call_driver("cuDeviceGetAttribute", major_attribute, device),
            self._call_driver("cuDeviceGetAttribute", minor_attribute, device),
        )
        context = self._call_driver("cuDevicePrimaryCtxRetain", device)
        cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
        self._call_driver("cuCtxSetCurrent", context)
        self._device_buffer = self._call_driver("cuMemAlloc", 256)
        cleanup.callback(driver.cuMemFree, self._device_buffer)

    def _call_driver(self, function_name: str, *arguments: Any) -> Any:
        """Call a driver function, and return its first result. Raise NoGpuError if it fails."""
        status, *results = getattr(self._driver, function_name)(*arguments)
        if int(status):
            raise NoGpuError(f"{function_name} returned {status.name}")
        return results[0] if results else None

    def _load_kernel(self, op: str, width: int) -> Any:
        """Return the probe kernel for `op` and `width`, compiling it on first use."""
        if op.startswith("cp.async"):
            raise NoGpuError("the wavefronts of cp.async cannot be timed; use Nsight Compute")
        if self.capability < (min_capability := probe_kernel.get_min_capability(op)):
            raise NoGpuError(
                f"{op} needs compute capability {min_capability[0]}.{min_capability[1]}"
            )
        if (op, width) not in self._functions:
            module = self._call_driver(
                "cuModuleLoadData", probe_kernel.build_probe_ptx(op, width).encode() + b"\0"
            )
            self._cleanup.callback(self._driver.cuModuleUnload, module)
            self._functions[op, width] = self._call_driver("cuModuleGetFunction", module, b"probe")
        return self._functions[op, width]

    def measure_cycles(
        self, addresses: AddressArray, active_mask: LaneMask, op: str, width: int
    ) -> IntArray:
        """Return the measured cycles of each instruction, which is a row of 32 lane `addresses`."""
        lane_offsets = np.array(
            [_relocate_addresses(*row) for row in zip(addresses, active_mask, strict=True)]
        )
        patterns, pattern_indices = np.unique(lane_offsets, axis=0, return_inverse=True)
        if len(patterns) > MAX_PATTERN_COUNT:
            raise NoGpuError(
                f"the access exceeds the limit of {MAX_PATTERN_COUNT} distinct instructions"
            )
        function = self._load_kernel(op, width)
        pattern_cycles = [
            min(self._launch_kernel(function, pattern) for _ in range(RUN_COUNT))
            for pattern in patterns
        ]
        return np.take(
            np.divide(pattern_cycles, probe_kernel.WARP_INSTRUCTION_COUNT), pattern_indices.ravel()
        )

    def _launch_kernel(self, function: Any, lane_offsets: IntArray) -> int:
        """Launch `function` once on `lane_offsets`, and return the elapsed cycles."""
        host_offsets, elapsed_cycles = (
            np.ascontiguousarray(lane_offsets, dtype=np.int32),
            np.zeros(1, dtype=np.uint64),
        )
        buffer_address = int(self._device_buffer)
        self._call_driver(
            "cuMemcpyHtoD", buffer_address, host_offsets.ctypes.data, host_offsets.nbytes
        )
        arguments = (
            (buffer_address, buffer_address + 128, 0),
            (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint32),
        )
        self._call_driver(
            "cuLaunchKernel", function, 1, 1, 1, probe_kernel.THREAD_COUNT, 1, 1, 0, 0, arguments, 0
        )
        self._call_driver(
            "cuMemcpyDtoH", elapsed_cycles.ctypes.data, buffer_address + 128, elapsed_cycles.nbytes
        )
        return int(elapsed_cycles[0])


def _relocate_addresses(addresses: AddressArray, active_mask: LaneMask) -> IntArray:
    """Return `addresses` moved into the kernel's shared buffer, with -1 for inactive lanes.

    Addresses move by whole 128-byte rows, which preserves their banks.
    """
    rows, row_offsets = np.divmod(addresses[active_mask], ROW_BYTES)
    rows -= rows.min(initial=rows.max(initial=0))
    if (rows.max(initial=0) + 1) * ROW_BYTES > probe_kernel.ADDRESSABLE_BYTES:
        rows = np.unique(rows, return_inverse=True)[1]
    lane_offsets = np.full(len(addresses), -1)
    lane_offsets[active_mask] = rows * ROW_BYTES + row_offsets
    return lane_offsets


@contextlib.contextmanager
def open_probe() -> Iterator[GpuProbe]:
    """Yield a GpuProbe, and release its resources on exit. Raise NoGpuError if there is no GPU."""
    with contextlib.ExitStack() as cleanup:
        try:
            from cuda.bindings import driver

            probe = GpuProbe(driver, cleanup)
        except ImportError:
            raise NoGpuError("the cuda-bindings package and an NVIDIA GPU are required") from None
        except (RuntimeError, OSError):  # cuda-bindings could not load the driver's library
            raise NoGpuError("no GPU detected (no NVIDIA driver)") from None
        yield probe
