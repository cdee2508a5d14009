"""GPU detection through NVML."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from layouts.core.architectures import ARCHITECTURES
from layouts.hardware.waves import Wave, get_assumed_wave

# Families older than every entry of ARCHITECTURES.
_LEGACY_FAMILIES = {30: "Kepler"}


@dataclass(frozen=True)
class GpuDevice:
    """The properties of one GPU, as NVML reports them."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int | None
    driver_version: str
    multiprocessor_count: int | None
    uuid: str = ""
    is_visible: bool = True  # to CUDA programs, given CUDA_VISIBLE_DEVICES

    @property
    def capability_text(self) -> str:
        return "{}.{}".format(*self.capability)

    @property
    def architecture(self) -> str:
        """The family name, such as "Hopper", or `sm_NN` if it is unknown."""
        sm_number = 10 * self.capability[0] + self.capability[1]
        families = _LEGACY_FAMILIES | {
            version: architecture.family for version, architecture in ARCHITECTURES.items()
        }
        return (
            families.get(sm_number) or families.get(sm_number - sm_number % 10) or f"sm_{sm_number}"
        )

    @property
    def memory_text(self) -> str:
        return f"{self.memory_bytes / 2**30:.1f} GiB" if self.memory_bytes else "not reported"


@dataclass(frozen=True)
class GpuDetection:
    """The detected GPUs, with the visible ones first and in CUDA's order.

    `unavailable_reason` says why a CUDA program gets no device.
    """

    devices: tuple[GpuDevice, ...] = ()
    unavailable_reason: str = ""

    @property
    def default_device(self) -> GpuDevice | None:
        """The GPU that is CUDA's device 0, or None."""
        return self.devices[0] if self.devices and self.devices[0].is_visible else None

    def _format_visibility(self, device: GpuDevice) -> str:
        """Return the suffix that marks `device` as hidden, or as device 0 among several."""
        if not device.is_visible:
            return " (hidden by CUDA_VISIBLE_DEVICES)"
        return (
            " (CUDA's device 0)" if device is self.default_device and len(self.devices) > 1 else ""
        )

    def format_lines(self) -> list[str]:
        return [
            line
            for device in self.devices
            for line in (
                f"GPU: {device.name}{self._format_visibility(device)}",
                f"Compute capability: {device.capability_text}",
                f"Architecture: {device.architecture}",
                f"Memory: {device.memory_text}",
                f"Driver: {device.driver_version}",
            )
        ] or [f"GPU: none ({self.unavailable_reason}); only measurements require a GPU"]


@cache
def detect_gpus() -> GpuDetection:
    """Query NVML for the GPUs of this machine. The result is cached."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        is_driver_missing = error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        )
        return GpuDetection(
            unavailable_reason="no NVIDIA driver" if is_driver_missing else f"NVML: {error}"
        )
    devices: dict[int, GpuDevice] = {}
    unavailable_reason = "the driver reports no GPU"
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                devices[index] = _query_device(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:  # one failed GPU must not hide the others
                unavailable_reason = f"NVML: {error}"
    except pynvml.NVMLError as error:
        unavailable_reason = f"NVML: {error}"
    finally:
        pynvml.nvmlShutdown()
    if not devices:
        return GpuDetection(unavailable_reason=unavailable_reason)
    visible_indices = _find_visible_indices(devices)
    hidden_devices = (
        replace(device, is_visible=False)
        for nvml_index, device in devices.items()
        if nvml_index not in visible_indices
    )
    unavailable_reason = "" if visible_indices else "CUDA_VISIBLE_DEVICES hides every GPU"
    return GpuDetection(
        (*(devices[nvml_index] for nvml_index in visible_indices), *hidden_devices),
        unavailable_reason,
    )


def _find_visible_indices(devices: dict[int, GpuDevice]) -> list[int]:
    """Return the NVML indices of the `devices` that CUDA exposes, in CUDA's order.

    NVML itself ignores CUDA_VISIBLE_DEVICES.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = list(map(str, devices)) if setting is None else setting.replace(" ", "").split(",")
    # CUDA orders different GPU models by its own speed heuristic, so query CUDA for the order.
    if len({device.name for device in devices.values()}) > 1:
        known_uuids = {device.uuid for device in devices.values()}
        entries = [uuid for uuid in query_cuda_uuids() if uuid in known_uuids] or entries
    visible_indices: list[int] = []
    for entry in entries:
        if entry.startswith("MIG-"):  # a MIG instance, whose name does not identify its GPU
            return visible_indices or list(devices)[:1]
        uuid_matches = (
            nvml_index
            for nvml_index, device in devices.items()
            if entry and device.uuid.startswith(entry)
        )
        nvml_index = int(entry) if entry.isdecimal() else next(uuid_matches, -1)
        if nvml_index not in devices or nvml_index in visible_indices:
            break  # like CUDA, stop at the first invalid entry
        visible_indices.append(nvml_index)
    return visible_indices


def query_cuda_uuids() -> list[str]:
    """Return the UUIDs of CUDA's devices in its order, or [] if CUDA cannot initialize."""
    import uuid

    try:
        from cuda.bindings import driver

        driver.cuInit(0)
        device_count = driver.cuDeviceGetCount()[1] or 0
        devices = [driver.cuDeviceGet(ordinal)[1] for ordinal in range(device_count)]
        return [
            f"GPU-{uuid.UUID(bytes=driver.cuDeviceGetUuid(device)[1].bytes)}" for device in devices
        ]
    except (ImportError, RuntimeError, OSError):
        return []


def _query_device(nvml: Any, handle: Any) -> GpuDevice:
    def query_optional(query: Any) -> Any:
        try:
            return query(handle)
        except nvml.NVMLError:  # unified-memory and MIG devices do not support every query
            return None

    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = query_optional(nvml.nvmlDeviceGetMemoryInfo)
    core_count = query_optional(nvml.nvmlDeviceGetNumGpuCores)
    # NVML counts cores, not multiprocessors.
    cores_per_multiprocessor = 64 if major == 7 or (major, minor) in ((6, 0), (8, 0)) else 128
    return GpuDevice(
        nvml.nvmlDeviceGetName(handle),
        (major, minor),
        memory and memory.total,
        nvml.nvmlSystemGetDriverVersion(),
        core_count // cores_per_multiprocessor if core_count else None,
        query_optional(nvml.nvmlDeviceGetUUID) or "",
    )


def detect_gpu_architecture() -> str | None:
    """Return the architecture of the default GPU, such as "sm_90", or None if there is none."""
    gpu = detect_gpus().default_device
    return "sm_{}{}".format(*gpu.capability) if gpu else None


def detect_gpu_wave() -> Wave:
    """Return a wave of one block per multiprocessor of the default GPU, or an assumed wave."""
    device = detect_gpus().default_device
    if device is None:
        return get_assumed_wave("no GPU was detected")
    if not device.multiprocessor_count:
        return get_assumed_wave(f"the {device.name} does not report its SM count")
    return Wave(device.multiprocessor_count, f"one per SM of the {device.name}")
