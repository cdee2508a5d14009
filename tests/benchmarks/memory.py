"""Benchmark of memory growth over many edits, run in a separate process."""

import asyncio
import subprocess
import sys

import psutil

from tests.benchmarks.measurement import BenchmarkRow
from tests.support.tui_driver import run_sheet_app

EDIT_COUNT, WARMUP_EDIT_COUNT = 5000, 100


def get_resident_bytes():
    """Return the total RSS of this process and its children."""
    process = psutil.Process()
    return sum(member.memory_info().rss for member in (process, *process.children()))


async def run_edits():
    """Edit a stride `EDIT_COUNT` times, printing the RSS after the warm-up and at the end."""
    async with run_sheet_app("zipped_divide((32,32):(10000,1), (4,8))", size=(200, 50)) as pilot:
        app = pilot.app
        for edit_number in range(1, EDIT_COUNT + 1):
            app.main_screen.editor.replace(str(10000 + edit_number), (0, 23), (0, 28))
            while app.main_screen.viewer.result.index_map.operand.stride[0] != 10000 + edit_number:
                await asyncio.sleep(0.002)
            if edit_number in (WARMUP_EDIT_COUNT, EDIT_COUNT):
                await pilot.pause()
                print(get_resident_bytes(), file=sys.__stdout__)


def measure_memory_growth():
    process = subprocess.run([sys.executable, "-m", __name__], capture_output=True, check=True)
    warm_mb, final_mb = (int(line) / 2**20 for line in process.stdout.split())
    detail = f"{final_mb:.0f} MB with the worker; {warm_mb:.0f} MB after {WARMUP_EDIT_COUNT}"
    yield BenchmarkRow(
        f"{EDIT_COUNT:,} edits with algebra", detail, 100 * (final_mb / warm_mb - 1), "% growth", 10
    )


if __name__ == "__main__":
    asyncio.run(run_edits())
