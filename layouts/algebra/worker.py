"""The worker process that runs the CuTe DSL.

Every use that the algebra makes of the DSL's private modules is in this file.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import enum
import gc
import operator
import os
import pickle
import pkgutil
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any

from layouts.algebra.protocol import WorkerReply, receive_message, send_message
from layouts.core.basis import Basis
from layouts.core.dsl_requests import (
    DslAttributeQuery,
    DslCall,
    DslCopyOp,
    DslOffsetQuery,
    DslSymbol,
)
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt
from layouts.core.layout import Layout
from layouts.core.swizzle import Swizzle

MAX_CALLS_PER_CONTEXT = 2000  # an MLIR context takes 8 ms to create, and grows until it is closed
DEFAULT_ARCHITECTURE = "sm_90a"
_PR_SET_PDEATHSIG = 1


class DslBridge:
    """Converts values to and from the DSL's types, and evaluates requests.

    A DSL object crashes the process if it is used after its MLIR context is closed.
    """

    def __init__(self) -> None:
        import cutlass
        import cutlass.cute.nvgpu

        self.cutlass, self.cute = cutlass, cutlass.cute
        self.call_count = 0

    @contextlib.contextmanager
    def open_mlir_context(self) -> Iterator[None]:
        """Enter a new MLIR context and module, and reset `call_count`."""
        from cutlass._mlir import ir

        with ir.Context(), ir.Location.unknown():
            module = ir.Module.create()
            with ir.InsertionPoint(module.body):
                self.call_count = 0
                yield

    def handle_request(self, request: Any, architecture: str | None) -> WorkerReply:
        """Return the reply to `request` for `architecture`: its value, or its error message."""
        from cutlass.cutlass_dsl import CuTeDSL

        try:
            # Set it for every request, so that no request depends on the previous one.
            CuTeDSL._get_dsl().envar.arch = architecture or DEFAULT_ARCHITECTURE
            return WorkerReply("value", self.from_dsl(self.to_dsl(request)))
        except LayoutError as error:
            return WorkerReply("invalid", error.message)
        except Exception as error:
            return WorkerReply("refused", _format_dsl_error(error))

    def to_dsl(self, value: Any) -> Any:
        """Return `value` in the DSL's types, evaluating any requests that it contains."""
        cute = self.cute
        match value:
            case DynamicInt():
                return int(value)
            case tuple():
                return tuple(map(self.to_dsl, value))
            case list():
                return list(map(self.to_dsl, value))
            case Basis():
                return cute.ScaledBasis(value.scale, list(value.path))
            case Layout():
                layout = cute.make_layout(
                    self.to_dsl(value.shape), stride=self.to_dsl(value.stride)
                )
                if not (swizzle := value.swizzle):
                    return layout
                inner = cute.make_swizzle(swizzle.bits, swizzle.base, swizzle.shift)
                return cute.make_composed_layout(inner, self.to_dsl(value.offset), layout)
            case DslSymbol() if value.path.startswith("utils."):  # slow to import, and rarely used
                return pkgutil.resolve_name(f"cutlass.{value.path}")
            case DslSymbol():
                return operator.attrgetter(value.path)(self.cutlass)
            case DslCall():
                self.call_count += 1
                keywords = {name: self.to_dsl(argument) for name, argument in value.keywords}
                return self.to_dsl(value.function)(*self.to_dsl(value.arguments), **keywords)
            case DslAttributeQuery():
                owner = self.to_dsl(value.owner)
                return tuple(operator.attrgetter(name)(owner) for name in value.attributes)
            case DslOffsetQuery():
                self.call_count += len(value.coordinates)
                layout = self.to_dsl(value.layout)
                return tuple(cute.crd2idx(coordinate, layout) for coordinate in value.coordinates)
        return value

    def from_dsl(self, value: Any) -> Any:
        """Return the DSL object `value` in this package's types, which can be pickled."""
        cute = self.cute
        if isinstance(value, tuple | list):
            return tuple(map(self.from_dsl, value))
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, cute.ScaledBasis):
            return Basis(int(value.value), tuple(value.mode)) if value.value else 0
        if isinstance(value, cute.Tensor):
            return self.from_dsl(value.layout).add_offset(self.from_dsl(value.iterator))
        if isinstance(value, cute.ComposedLayout):
            swizzle = Swizzle(value.inner.num_bits, value.inner.num_base, value.inner.num_shift)
            outer = self.from_dsl(value.outer)
            return Layout(outer.shape, outer.stride, offset=int(value.offset), swizzle=swizzle)
        if isinstance(value, cute.Layout):
            return Layout(self.from_dsl(value.shape), self.from_dsl(value.stride))
        if isinstance(value, cute.CopyAtom):
            dtype = value.value_type
            bits = cute.size(value.layout_src_tv, mode=[1]) * dtype.width
            return dataclasses.replace(self.from_dsl(value.op), dtype=dtype.__name__, bits=bits)
        return _describe_copy_op(value) if isinstance(value, cute.atom.CopyOp) else int(value)


def _describe_copy_op(op: Any) -> DslCopyOp:
    """Return the class path and constructor arguments of the DSL's copy `op`."""
    module_path = type(op).__module__.split(".")[3:-1]
    init_values = (
        (field.name, getattr(op, field.name)) for field in dataclasses.fields(op) if field.init
    )
    fields = (
        (name, (type(value).__name__, value.name) if isinstance(value, enum.Enum) else int(value))
        for name, value in init_values
        if value is not None
    )
    return DslCopyOp((*module_path, type(op).__name__), tuple(fields))


def _format_dsl_error(error: Exception) -> str:
    """Return the first line of the message of `error`, with MLIR types shown as layouts."""
    message = str(getattr(error, "message", None) or error) or type(error).__name__
    message = message.rpartition("error: unknown: ")[2].strip().split("\n")[0]
    return re.sub(r"""'?[!#]cute\.\w+<"([^"]*)">'?""", r"\1", message)[:300]


def main() -> None:
    """Import the DSL, send a handshake, and serve requests from stdin until it closes."""
    if sys.platform == "linux":
        import resource

        # An idle worker exits when its pipe closes. This signal also kills one that is blocked
        # inside the DSL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    reply_descriptor = os.dup(1)
    os.dup2(2, 1)  # keep the DSL's own output out of the reply pipe

    def send_reply(reply: WorkerReply) -> None:
        send_message(reply_descriptor, pickle.dumps(reply))

    gc.set_threshold(200_000)  # garbage collection is a fifth of the DSL's import time
    try:
        bridge = DslBridge()
    except Exception as error:
        send_reply(WorkerReply("missing", f"{type(error).__name__}: {error}"))
        return
    gc.freeze()
    gc.set_threshold(700)
    send_reply(WorkerReply("value", None))
    with contextlib.suppress(EOFError):
        while True:
            with bridge.open_mlir_context():
                while bridge.call_count < MAX_CALLS_PER_CONTEXT:
                    send_reply(bridge.handle_request(*receive_message(0)))
