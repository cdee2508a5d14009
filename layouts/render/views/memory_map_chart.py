"""The map of shared memory as a chart, which marks the bytes past the architecture's limit."""

from __future__ import annotations

from layouts.kernels.analysis.costs.resources import KernelResources, MemoryRange
from layouts.render.views import palette
from layouts.render.views.charts import Chart, ChartCell

_MAX_COLUMN_COUNT = 8
_KIB = 1024


def build_memory_map_chart(resources: KernelResources) -> Chart | None:
    """Return a chart with a row for each range in `resources.map`, or None if the use is unknown.

    A column is an interval of addresses, and a cell has the range's size within it, in KiB. The
    last row is the whole block.
    """
    used, limit = resources.shared, resources.shared_limit
    if not used or not limit or min(used, limit) < 0:
        return None
    ranges = [*resources.map, MemoryRange("total", 0, used)]
    end_address = max(item.start + item.size for item in ranges)
    column_bytes = _KIB << ((end_address - 1) // (_MAX_COLUMN_COUNT * _KIB)).bit_length()
    # The limit starts a column, so that no cell is on both sides of it.
    starts = sorted({*range(0, end_address, column_bytes), *[limit] * (limit < end_address)})
    cells = {}
    for row, item in enumerate(ranges):
        end = item.start + item.size
        description = f"{item.name}: {item.size:,} bytes at {item.start:,}"
        description += f", ending {end - limit:,} bytes past the limit" * (end > limit)
        for column, (low, high) in enumerate(zip(starts, [*starts[1:], end_address], strict=True)):
            if (byte_count := min(end, high) - max(item.start, low)) > 0:
                label = str(round(byte_count / _KIB)) if byte_count >= _KIB else "<1"
                cells[row * len(starts) + column] = (
                    ChartCell(f"✗{label}", palette.ERROR_COLOR, description)
                    if low >= limit
                    else ChartCell(label, palette.HIGHLIGHT_COLOR, description)
                )
    return Chart.from_cells(
        "memory map",
        f"shared memory: {used:,} of {limit:,} bytes",
        (len(ranges), len(starts)),
        cells,
        legend="KiB in each address range; ✗ is past the limit",
        focus_cells=(),  # a focus would scroll the first rows out of a short pane
        row_names=[item.name for item in ranges],
        column_names=[f"{start // _KIB}K" for start in starts],
    )
