"""The DSL recorder, and its stub for a compiled jit function, which only reports launches."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..child_processes import ProcessHooks
from ..crash_log import CrashLog
from ..protocol import (
    CallsOmitted,
    CallsRepeated,
    DeviceProperties,
    FunctionCalled,
    FunctionCompiled,
    TmaAtomCreated,
    TraceRecord,
    TraceStarted,
)
from ..torch_stubs import NotRunError, NullObject, StubState
from . import dsl_hooks
from .call_arguments import HostArgument, convert_arguments
from .def_use import DefUseGraph
from .dynamic_values import DynamicValues
from .host_interpreter import HostInterpreter
from .interrupted_trace import TraceState
from .llvm_parser import HostBlock, parse_type
from .traced_module import TracedModule
from .variable_tracer import VariableTracer, is_user_file

# The maximum number of calls with distinct arguments that are captured for one function. A call
# counts once more for every `_INDEX_ELEMENTS_PER_CALL` elements in its index tensors.
_MAX_CAPTURED_CALLS = 4096
_INDEX_ELEMENTS_PER_CALL = 4096
_SERIAL_NUMBERS = itertools.count()


def _make_identifier() -> str:
    """Return an identifier that is unique among the script's processes."""
    return f"{os.getpid()}.{next(_SERIAL_NUMBERS)}"


def _summarize_error(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:200] or type(error).__name__


def _find_call_site() -> tuple[str | None, int]:
    """Return the file and line of the innermost frame in the user's code, or `(None, 0)`."""
    frame: Any = sys._getframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, 0)


class CompiledFunctionStub:
    """A replacement for a compiled jit function, which interprets its host code instead of running
    it.

    Each call with new arguments is reported. `function_id` identifies the function in the records.
    """

    def __init__(
        self,
        function: Any,
        trace: TracedModule,
        compile_arguments: Any,
        function_id: str,
        recorder: CuteDslRecorder,
    ) -> None:
        self._function, self._trace, self._compile_arguments = function, trace, compile_arguments
        self._function_id, self._stub_state = function_id, recorder.stub_state
        self.was_called, self._recorder = False, recorder
        self._interpreter = HostInterpreter(
            functools.partial(dsl_hooks.format_host_function, function), trace.tma_atoms_by_stack
        )
        self._call_ids: dict[object, str] = {}  # by arguments, or by the error in reading them
        self._remaining_budget, self._has_omitted_calls = _MAX_CAPTURED_CALLS, False
        self._cached_dynamic_values: tuple[list[DynamicValues], list[DynamicValues]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def export_to_c(self, *_: Any, **__: Any) -> None:
        raise NotRunError

    def to(self, *_: Any) -> CompiledFunctionStub:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        all_args = list(args)
        for index, compile_argument in enumerate(self._compile_arguments[0]):
            if dsl_hooks.is_implicit_stream(compile_argument):
                all_args.insert(index, compile_argument)
        self._record_call(lambda: self._marshal_arguments(all_args, kwargs))

    def call_with_compile_arguments(self) -> None:
        """Record a call with the arguments that the function was compiled with."""
        self._record_call(
            lambda: self._marshal_arguments(*self._compile_arguments), uses_compile_arguments=True
        )

    def run_compiled_program(self, pointers: Any) -> None:
        """Record a direct call of a jit function. The DSL calls this method by name."""
        self._record_call(lambda: (pointers, None))

    def _marshal_arguments(self, args: Any, kwargs: Any) -> tuple[Any, object]:
        """Return a pointer to each argument's C representation, and the objects that keep them
        valid.
        """
        tensor_types = (
            parameter_type
            for parameter_type in self._trace.parameter_types
            if parameter_type.startswith("!cute.memref")
        )
        converted = convert_arguments(
            [args, dict(kwargs)], self._compile_arguments, tensor_types, self._stub_state
        )
        pointers, owners = dsl_hooks.marshal_arguments(self._function, *converted)
        return pointers, (converted, owners)

    def _add_argument_data(
        self, call: FunctionCalled, arguments: list[HostArgument]
    ) -> FunctionCalled:
        """Return `call` with the dynamic values, addresses, buffers and index tensors of
        `arguments`.
        """
        trace, argument_addresses = self._trace, [argument.address for argument in arguments]
        argument_values = [argument.dynamic_values for argument in arguments]
        if not self._cached_dynamic_values or self._cached_dynamic_values[0] != argument_values:
            self._cached_dynamic_values = (
                argument_values,
                trace.dynamic_evaluator.evaluate_roots(argument_values),
            )
        dynamic_values, value_count = self._cached_dynamic_values[1], len(trace.values)
        addresses = {
            index: offset.compute_address(argument_addresses, dynamic_values[value_count:])
            for index, offset in trace.global_offsets.items()
        }
        buffers = [argument.buffer for argument in arguments if argument.buffer]
        index_tensors, referenced_buffers = self._stub_state.read_index_tensors(buffers)
        return replace(
            call,
            dynamic_values=dynamic_values[:value_count],
            addresses={
                index: address for index, address in addresses.items() if address is not None
            },
            argument_indices=[*trace.argument_positions],
            buffers=[*dict.fromkeys([*buffers, *referenced_buffers])],
            index_tensors=index_tensors,
        )

    def _read_arguments(self, marshal: Callable[[], tuple[Any, object]]) -> list[HostArgument]:
        """Return the host function's arguments, read through the pointers from `marshal`."""
        pointers, _owners = marshal()
        parameter_types = self._trace.parameter_types
        if len(pointers) != len(parameter_types):
            raise TypeError(f"expected {len(parameter_types)} argument values, got {len(pointers)}")
        llvm_types = (
            parse_type(type_text)
            for _, type_text in next(iter(self._get_blocks().values())).parameters
        )
        return [
            HostArgument(*parameter, self._stub_state)
            for parameter in zip(pointers, parameter_types, llvm_types, strict=True)
        ]

    def _get_blocks(self) -> dict[str, HostBlock]:
        """Return the basic blocks of the lowered host function, by label."""
        blocks = self._interpreter.get_function(self._function.function_name)
        assert blocks
        return blocks

    def _record_call(
        self, marshal: Callable[[], tuple[Any, object]], uses_compile_arguments: bool = False
    ) -> None:
        """Report a call whose arguments `marshal` returns, or count it if it repeats a previous
        call.

        Once the budget of captured calls is exhausted, one `CallsOmitted` record is sent instead.
        """
        if not uses_compile_arguments:
            self._recorder.process_hooks.report_worker_kernel()
            self._recorder.start_diverting()
        self._stub_state.has_launched = self.was_called = True
        with self._recorder.lock:
            arguments, stop_reason, key = None, None, None
            try:
                arguments = self._read_arguments(marshal)
                buffers = [argument.buffer for argument in arguments if argument.buffer]
                key = repr([argument.value for argument in arguments]), *buffers
                key += self._stub_state.hash_index_tensors(buffers)
            except Exception as error:  # the audit continues without the launch, and reports why
                arguments, stop_reason = None, _summarize_error(error)
            if call_id := self._call_ids.get(stop_reason or key):
                self._recorder.repeat_counts[call_id] += 1
            elif self._remaining_budget > 0:
                call_id = self._call_ids[stop_reason or key] = _make_identifier()
                file, line = _find_call_site()
                call = FunctionCalled(
                    self._function_id, uses_compile_arguments, stop_reason=stop_reason
                )
                call = replace(call, call_id=call_id, file=file, line=line)
                self._recorder.send_record(
                    call if arguments is None else self._capture_launches(call, arguments)
                )
            elif not self._has_omitted_calls:
                self._has_omitted_calls = True
                limit = len(self._call_ids)
                self._recorder.send_record(
                    CallsOmitted(self._function_id, limit, *_find_call_site())
                )

    def _capture_launches(
        self, call: FunctionCalled, arguments: list[HostArgument]
    ) -> FunctionCalled:
        """Return `call` with the launches that the host code makes for `arguments`."""
        self._interpreter.reset_state()
        try:
            call = self._add_argument_data(call, arguments)
            self._interpreter.run_function(
                self._get_blocks(), [argument.value for argument in arguments]
            )
        except Exception as error:
            call = replace(call, stop_reason=_summarize_error(error))
        element_count = sum(len(index_tensor.elements) for index_tensor in call.index_tensors)
        self._remaining_budget -= 1 + element_count // _INDEX_ELEMENTS_PER_CALL
        return replace(call, launches=self._interpreter.launches)


class _InternalKernelStub(NullObject):
    """A stub for one of the DSL's own kernels, such as the FP8 conversion, which is not audited."""

    def __init__(self, stub_state: StubState, start_diverting: Callable[[], None]) -> None:
        self._stub_state, self._start_diverting = stub_state, start_diverting

    def run_compiled_program(self, _: Any) -> None:
        self._start_diverting()

    def __call__(self, *args: Any, **_: Any) -> None:
        self._start_diverting()
        for address in filter(None, map(dsl_hooks.get_tensor_address, args)):
            self._stub_state.invalidate_index_tensor(address)  # the kernel might have written to it


class CuteDslRecorder:
    """The implementation of `DslHooks`, which sends a record for each trace and compilation.

    `start_diverting` is called once, before the first launch returns to the script.
    """

    def __init__(self, process_hooks: ProcessHooks, device: DeviceProperties) -> None:
        self.process_hooks, self.stub_state = process_hooks, StubState(device)
        self.start_diverting = functools.cache(process_hooks.file_hooks.start_diverting)
        self.lock = threading.RLock()
        self.repeat_counts = Counter[str]()  # unsent counts, by call id
        os.register_at_fork(after_in_child=self.repeat_counts.clear)
        self.is_trace_incomplete = False  # stays set if tracing a function raises
        self.traced_kernels: set[str] = set()  # their Python names
        self._stubs_by_ir: dict[str, CompiledFunctionStub] = {}
        with process_hooks.file_hooks.use_overlay():
            self._crash_log = CrashLog(process_hooks.records_file)
        self._variable_tracer, self._is_user_function = VariableTracer(self._crash_log), False
        self.trace_state: TraceState | None = None  # of the latest jit function
        self._kernel_names: dict[str, str] = {}
        dsl_hooks.install_hooks(self)

    def send_record(self, record: TraceRecord) -> None:
        """Send the pending counts of repeated calls, and then `record`."""
        with self.lock:
            if self.repeat_counts:
                self.process_hooks.send_record(CallsRepeated(dict(self.repeat_counts)))
                self.repeat_counts.clear()
            self.process_hooks.send_record(record)

    @contextlib.contextmanager
    def trace_jit_function(
        self, body: Any, arguments: Any, get_module: Callable[[], Any]
    ) -> Iterator[None]:
        self._variable_tracer, self._is_user_function = (
            VariableTracer(self._crash_log),
            is_user_file(body.__code__.co_filename),
        )
        self.send_record(TraceStarted(body.__qualname__))
        self.is_trace_incomplete, self._kernel_names = True, {}
        self.trace_state = TraceState(
            body.__qualname__, arguments, get_module, self._variable_tracer
        )
        self._crash_log.set_phase("tracing")
        with self._record_error(), self._variable_tracer.trace_function(body):
            yield
        self.is_trace_incomplete = False

    @contextlib.contextmanager
    def _record_error(self) -> Iterator[None]:
        """Store an exception that leaves the context in the current `trace_state`."""
        state = self.trace_state
        assert state
        try:
            yield
        except Exception as error:
            state.error = error
            raise

    @contextlib.contextmanager
    def trace_kernel(self, body: Any, arguments: Any) -> Iterator[Callable[[str], object]]:
        name = body.__qualname__.rpartition("<locals>.")[2]
        self.traced_kernels.add(body.__name__)
        if any(
            "coord_tensor" in variable.display.type for variable in self._variable_tracer.variables
        ):
            self.send_record(TmaAtomCreated())
        if self.trace_state:
            self.trace_state.kernel_arguments = arguments
        with self._variable_tracer.enter_kernel(body):
            yield lambda symbol: self._kernel_names.setdefault(symbol, name)

    def get_stack_location(self) -> tuple[str, int, int] | None:
        return self._variable_tracer.get_stack_location()

    def handle_traced_module(self, module: Any) -> None:
        self._variable_tracer.stop_tracing()
        if state := self.trace_state:
            state.trace = TracedModule(DefUseGraph(module), self._variable_tracer)
            state.phase = "compilation"
        self._crash_log.set_phase("compilation")
        self._variable_tracer.variables, self._variable_tracer.barrier_pointers = [], []

    def compile_function(self, compile_module: Callable[[bool], Any], arguments: Any) -> Any:
        """Return a stub for the function that was just traced, or the real function if it has no
        kernel.
        """
        with self._record_error():
            function = self._compile_traced_function(compile_module, arguments)
        self._crash_log.set_phase("script")
        return function

    def _compile_traced_function(
        self, compile_module: Callable[[bool], Any], arguments: Any
    ) -> Any:
        trace = self.trace_state.trace if self.trace_state else None
        if trace is None or not trace.has_kernels:
            return compile_module(True)
        if not self._is_user_function and not trace.stacks:
            return _InternalKernelStub(self.stub_state, self.start_diverting)
        # Compile each distinct module once, since a benchmark may call a jit function a thousand
        # times.
        if (ir_text := trace.ir_text) not in self._stubs_by_ir:
            function, trace_fields = (
                compile_module(False),
                (trace.values, trace.stacks, trace.accessed_tensors, trace.barriers),
            )
            function_id = _make_identifier()
            self.send_record(
                FunctionCompiled(
                    function_id, dsl_hooks.get_ptx(function), self._kernel_names, *trace_fields
                )
            )
            self._stubs_by_ir[ir_text] = CompiledFunctionStub(
                function, trace, arguments, function_id, self
            )
        return self._stubs_by_ir[ir_text]

    def record_uncalled_functions(self) -> None:
        """Record a call, with its compile arguments, of each function that was never called."""
        for stub in self._stubs_by_ir.values():
            if not stub.was_called:
                stub.call_with_compile_arguments()
