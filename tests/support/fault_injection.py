"""An engine that corrupts the DSL's results, to test that the laws detect it."""

from dataclasses import replace

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.context import Context
from layouts.core.dsl_requests import DslCall
from layouts.core.int_tuple import unflatten
from layouts.core.layout import Layout, concatenate_layouts
from layouts.sheets.sheet import Sheet


class FaultInjectingEngine:
    """An engine that applies `corrupt` to the DSL's replies for one function.

    `has_corrupted` records whether any reply was changed.
    """

    def __init__(self, function, corrupt):
        self.function, self.corrupt, self.has_corrupted = f"cute.{function}", corrupt, False

    def send_request(self, request, architecture, context):
        reply = BLOCKING_CONTEXT.send_request(request, architecture)
        if isinstance(request, DslCall) and request.function.path == self.function:
            corrupted = corrupt_last_item(reply, self.corrupt)
            self.has_corrupted |= corrupted != reply
            return corrupted
        return reply


def corrupt_last_item(reply, corrupt):
    """Return `reply` with its last leaf changed: an int plus 1, a layout by `corrupt`."""
    if isinstance(reply, tuple):
        return (*reply[:-1], corrupt_last_item(reply[-1], corrupt))
    return reply + 1 if isinstance(reply, int) else corrupt(reply)


def double_last_stride(layout):
    """Return `layout` with the last nonzero stride of a mode of extent > 1 doubled."""
    strides = [stride for _, stride in layout.leaves]
    last = max(
        index for index, (extent, stride) in enumerate(layout.leaves) if extent > 1 and stride
    )
    strides[last] = 2 * strides[last]
    return replace(layout, stride=unflatten(strides, layout.shape))


CORRUPTIONS = {
    "unrelated": lambda _: Layout((2, 3, 4), (1, 8, 2)),
    "trivial": lambda _: Layout(1, 0),
    "one stride off": double_last_stride,
    "twice over": lambda layout: concatenate_layouts([Layout(2, 0), layout]),
}


def evaluate_with_engine(text, engine):
    """Return the result of the last statement of `text`, computed by `engine`."""
    sheet = Sheet(text)
    return sheet.compute_result(sheet.find_result_index(), Context(engine))
