"""Record a Hopper GPU's occupancy by barrier count, and its limit on static shared memory.

On the GPU's machine: `python -m tests.tools.record_block_limits > h100-block-limits.jsonl`.
"""

import ctypes
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

from cuda.bindings import driver

KERNEL = """.version 8.7
.target {target}
.address_size 64
.visible .entry k(.param .u64 p) {{
.reg .b32 %r; .reg .b64 %p; .shared .align 4 .b8 tile[{static_bytes}];
mov.u32 %r, 7; st.volatile.shared.u32 [tile+{last_word}], %r;
bar.sync {barrier_id};
ld.volatile.shared.u32 %r, [tile+{last_word}]; ld.param.u64 %p, [p]; st.global.u32 [%p], %r;
ret; }}
"""
STATIC_SIZES = (49152, 49156, 65536, 115712, 115716, 232448, 232452)


def call_driver(function, *arguments):
    status, *results = function(*arguments)
    assert status == 0, (function, status)
    return results[0] if results else None


def load_kernel(target, static_bytes, barrier_id):
    """Return the kernel's handle, or None if ptxas rejects it, and ptxas's log."""
    ptx = KERNEL.format(
        target=target, static_bytes=static_bytes, last_word=static_bytes - 4, barrier_id=barrier_id
    )
    with tempfile.TemporaryDirectory() as directory:
        source, cubin = Path(directory, "k.ptx"), Path(directory, "k.cubin")
        source.write_text(ptx)
        command = ["ptxas", "-v", f"-arch={target}", source, "-o", cubin]
        process = subprocess.run(command, capture_output=True, text=True, timeout=20)
        if process.returncode:
            return None, process.stderr
        module = call_driver(driver.cuModuleLoadData, cubin.read_bytes())
    return call_driver(driver.cuModuleGetFunction, module, b"k"), process.stderr


def can_launch(kernel):
    """Return whether `kernel` runs, and passes its value through the last word of its tile."""
    output, value = call_driver(driver.cuMemAlloc, 4), ctypes.c_int()
    call_driver(driver.cuMemsetD32, output, 0, 1)
    arguments = (int(output),), (ctypes.c_void_p,)
    (status,) = driver.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, 0, arguments, 0)
    call_driver(driver.cuMemcpyDtoH, ctypes.addressof(value), output, 4)
    return status == 0 and value.value == 7


def main():
    call_driver(driver.cuInit, 0)
    device = call_driver(driver.cuDeviceGet, 0)
    call_driver(driver.cuCtxSetCurrent, call_driver(driver.cuDevicePrimaryCtxRetain, device))
    rng, get_occupancy = random.Random(3), driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
    for barrier_id in range(16):
        static_bytes = rng.choice([4, 1000, 4096])
        kernel, log = load_kernel("sm_90a", static_bytes, barrier_id)
        counts = re.search(r"Used (\d+) registers, used (\d+) barriers", log).groups()
        for thread_count in (32, rng.randint(33, 128), rng.randint(129, 512)):
            dynamic_bytes = rng.choice([0, 0, rng.randrange(30000)])
            launch = [thread_count, static_bytes + dynamic_bytes, *map(int, counts)]
            block_count = call_driver(get_occupancy, kernel, thread_count, dynamic_bytes)
            print(json.dumps({"launch": launch, "blocks_per_sm": block_count}))
    for target in ("sm_90", "sm_90a"):
        for static_bytes in STATIC_SIZES:
            kernel, _ = load_kernel(target, static_bytes, 0)
            runs = kernel is not None and can_launch(kernel)
            print(json.dumps({"target": target, "static_bytes": static_bytes, "runs": runs}))


if __name__ == "__main__":
    main()
