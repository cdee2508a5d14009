"""Patches torch so that a script continues although no kernel runs and there may be no GPU.

Without a GPU, CUDA tensors are stored in CPU memory, and device queries are answered from a
`DeviceProperties`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.abc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from .protocol import DeviceBuffer, DeviceProperties, IndexTensorSnapshot

ALLOCATION_ALIGNMENT = 256
_STORAGE_SPACING = 1 << 40
MAX_INDEX_TENSOR_BYTES = 1 << 20
L2_BYTES = 50 << 20
# These are skipped after a launch: a reference result can take minutes on the CPU, and there is no
# kernel output to compare it with.
_MATMUL_FUNCTIONS = (
    "mm",
    "bmm",
    "matmul",
    "__matmul__",
    "einsum",
    "linear",
    "scaled_dot_product_attention",
)


class NotRunError(Exception):
    """Raised when a script exports a function that was compiled only for the audit."""

    def __init__(self) -> None:
        super().__init__(
            "cannot export a function that was compiled for an audit, since it is not linked"
        )


@dataclass
class StubState:
    """The state that the stubs share: the device, whether a kernel was launched, and torch's
    storages.

    Each storage has a host address, where its data is, and a simulated address, which the audit
    sees.
    """

    device: DeviceProperties
    has_launched: bool = False
    # The size in bytes of each torch storage by its host address, the most recently used last.
    storage_sizes: dict[int, int] = field(default_factory=dict)
    _simulated_starts: dict[int, int] = field(default_factory=dict)
    _host_starts: dict[int, int] = field(default_factory=dict)  # the inverse of `_simulated_starts`
    # A tensor on each small integer storage, by host address. None marks unknown contents.
    _index_tensors: dict[int, Any] = field(default_factory=dict)

    def register_tensor(self, tensor: Any) -> None:
        """Record the size of `tensor`'s storage, and retain `tensor` if it is a small integer
        tensor.
        """
        with contextlib.suppress(AttributeError, RuntimeError):  # not torch's, or it has no data
            storage = tensor.untyped_storage()
            is_new = self.storage_sizes.pop(storage.data_ptr(), None) != storage.nbytes()
            self.storage_sizes[storage.data_ptr()] = storage.nbytes()
            is_integer = str(tensor.dtype).endswith(("int32", "int64"))
            if is_integer and storage.nbytes() <= MAX_INDEX_TENSOR_BYTES:
                self._index_tensors.setdefault(storage.data_ptr(), tensor)
            elif is_new:
                self._index_tensors.pop(storage.data_ptr(), None)

    def _find_storage(self, address: int) -> tuple[int, int | None]:
        """Return the start and size of the most recent storage that contains the host `address`.

        If there is none, return `address` rounded down to the allocation alignment, and None.
        """
        containing = (
            storage
            for storage in reversed(self.storage_sizes.items())
            if 0 <= address - storage[0] < storage[1]
        )
        return next(containing, (address - address % ALLOCATION_ALIGNMENT, None))

    def translate_address(self, address: int) -> tuple[int, DeviceBuffer | None]:
        """Return the simulated address for the host `address`, and its buffer if that is known.

        Storages are spaced far apart, so that an out-of-bounds access does not hit another one.
        """
        host_start, size = self._find_storage(address)
        simulated_start = self._simulated_starts.setdefault(
            host_start, (len(self._simulated_starts) + 1) * _STORAGE_SPACING
        )
        self._host_starts[simulated_start] = host_start
        return simulated_start + address - host_start, None if size is None else DeviceBuffer(
            simulated_start, size
        )

    def invalidate_index_tensor(self, address: int) -> None:
        """Mark the contents of the storage that contains the host `address` as unknown."""
        self._index_tensors[self._find_storage(address)[0]] = None

    def hash_index_tensors(self, buffers: list[DeviceBuffer]) -> tuple[int, ...]:
        """Return a hash of the contents of each of `buffers` that is a small integer tensor."""
        tensors = (self._index_tensors.get(self._host_starts[buffer.address]) for buffer in buffers)
        storages = [tensor.untyped_storage().cpu() for tensor in tensors if tensor is not None]
        return tuple(
            hash(ctypes.string_at(storage.data_ptr(), storage.nbytes())) for storage in storages
        )

    def read_index_tensors(
        self, buffers: list[DeviceBuffer]
    ) -> tuple[list[IndexTensorSnapshot], list[DeviceBuffer]]:
        """Return the contents of the index tensors in `buffers`, and the buffers that they point
        into.

        An element that is a pointer into a known storage is translated to its simulated address.
        """
        snapshots, referenced_buffers, buffer_starts = (
            [],
            list[DeviceBuffer](),
            {argument_buffer.address for argument_buffer in buffers},
        )
        for host_start, tensor in self._index_tensors.items():
            if tensor is not None and self._simulated_starts.get(host_start) in buffer_starts:
                elements = tensor.new_empty(0).set_(tensor.untyped_storage()).tolist()
                for index, element in enumerate(elements):
                    if element >> 32 > 0 and self._find_storage(element)[1]:
                        elements[index], buffer = self.translate_address(element)
                        referenced_buffers += filter(None, [buffer])
                snapshots.append(
                    IndexTensorSnapshot(
                        self._simulated_starts[host_start], tensor.element_size(), elements
                    )
                )
        return snapshots, referenced_buffers


class NullObject:
    """A stream, an event or a context manager that does nothing."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> NullObject:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return make_constant_function(1.0)  # a nonzero elapsed time, safe to divide by


class _NullProfiler(NullObject):
    """A replacement for `torch.profiler.profile` that records no events."""

    def key_averages(self, *_: Any, **__: Any) -> _NullProfiler:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def make_constant_function(value: object) -> Callable[..., Any]:
    """Return a function that ignores its arguments and returns `value`."""
    return lambda *_, **__: value


class _PostImportHook(importlib.abc.MetaPathFinder):
    """An import hook that passes the module `module_name` to `callback` once it has been executed.

    A script that does not use the module therefore does not wait for its import.
    """

    def __init__(self, module_name: str, callback: Callable[[Any], None]) -> None:
        self.module_name, self.callback = module_name, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.module_name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later_finders)
        if spec := next(filter(None, specs), None):
            loader: Any = spec.loader
            exec_module = loader.exec_module

            def load_and_patch(module: Any) -> None:
                exec_module(module)
                self.callback(module)

            loader.exec_module = load_and_patch
        return spec


def call_after_import(module_name: str, callback: Callable[[Any], None]) -> None:
    """Pass the module `module_name` to `callback`: now if it is loaded, else after its import."""
    if module_name in sys.modules:
        callback(sys.modules[module_name])
    else:
        sys.meta_path.insert(0, _PostImportHook(module_name, callback))


def patch_torch(stub_state: StubState, torch: Any) -> None:
    """Make comparisons pass after a launch, and emulate `torch.cuda` if there is no GPU."""

    def skip_after_launch(compare: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: stub_state.has_launched or compare(*args, **kwargs)

    torch.testing.assert_close = skip_after_launch(torch.testing.assert_close)
    has_gpu = torch.cuda.is_available()
    mode_class = _build_mode_class(stub_state, torch, has_gpu)
    mode_class().__enter__()
    if has_gpu:
        return
    device = stub_state.device
    properties = SimpleNamespace(
        name=device.name,
        major=device.capability[0],
        minor=device.capability[1],
        multi_processor_count=device.multiprocessor_count,
        shared_memory_per_block_optin=device.shared_bytes,
        total_memory=device.memory_bytes,
        L2_cache_size=L2_BYTES,
        warp_size=32,
        max_threads_per_multi_processor=2048,
    )
    query_results = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_capability": tuple(device.capability),
        "get_device_name": properties.name,
        "current_stream": NullObject(),
        "default_stream": NullObject(),
        "stream": NullObject(),
        **dict.fromkeys(("synchronize", "set_device", "empty_cache", "init", "_lazy_init")),
    }
    for name, result in query_results.items():
        setattr(torch.cuda, name, make_constant_function(result))
    torch.cuda.Event = torch.cuda.Stream = torch.cuda.device = NullObject
    torch.cuda.CUDAGraph = torch.cuda.graph = NullObject
    torch.profiler.profile = _NullProfiler
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = make_constant_function(0)
    torch.set_default_device = make_constant_function(None)
    original_custom_op = torch.library.custom_op

    def wrap_in_mode(function: Any) -> Any:
        @functools.wraps(function)
        def call_in_mode(*args: Any, **kwargs: Any) -> Any:
            with mode_class():
                return function(*args, **kwargs)

        return call_in_mode

    def custom_op(name: str, function: Any = None, /, **kwargs: Any) -> Any:
        """Register `function` for every device type, with tensors kept on the CPU while it runs."""
        if function is None:
            return functools.partial(custom_op, name, **kwargs)
        kwargs.pop("device_types", None)
        schema = kwargs.pop("schema", None) or torch.library.infer_schema(
            function, mutates_args=kwargs["mutates_args"]
        )
        return original_custom_op(name, wrap_in_mode(function), schema=schema, **kwargs)

    torch.library.custom_op = custom_op
    # torch disables our mode while the mode handles a call, and `backward` is such a call.
    backward_class = torch.autograd.function.BackwardCFunction
    backward_class.apply = wrap_in_mode(backward_class.apply)


def _build_mode_class(stub_state: StubState, torch: Any, has_gpu: bool) -> Any:
    """Return a `TorchFunctionMode` subclass that intercepts every torch call.

    It registers tensors whose address is taken, and makes comparisons pass after a launch. Unless
    `has_gpu`, it also redirects CUDA tensors to the CPU and skips matrix products after a launch.
    """
    cuda_device = torch.device("cuda", 0)

    def is_cuda_device(value: Any) -> bool:
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    def replace_cuda_device(value: Any) -> Any:
        return "cpu" if is_cuda_device(value) else value

    def is_emulated_cuda_tensor(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and "_is_on_gpu" in vars(value)

    def make_zero_result(function: Any, args: Any, kwargs: Any) -> Any:
        """Return zeros with the shape and type of `function`'s result, without computing it."""

        def to_meta_tensor(value: Any) -> Any:
            return value.to("meta") if isinstance(value, torch.Tensor) else value

        if function.__name__ == "_scaled_grouped_mm_v2":  # torch cannot infer its shape
            a, b, offsets, dtype = args[0], args[1], args[8], args[10]
            group_shape = [len(b if b.dim() == 3 else offsets)] if a.dim() == b.dim() else []
            return torch.zeros(
                *group_shape, a.shape[-2], b.shape[-1], dtype=dtype or torch.bfloat16
            )
        meta_result = function(
            *map(to_meta_tensor, args),
            **{keyword: to_meta_tensor(argument) for keyword, argument in kwargs.items()},
        )
        return torch.zeros_like(meta_result, device=cuda_device if has_gpu else "cpu")

    def align_storage(tensor: Any, inputs: Any, *, keep_contents: bool) -> None:
        """Move `tensor` to storage with CUDA's alignment, unless it shares that of one of `inputs`.

        The DSL checks the alignment, and the CPU allocator does not guarantee it.
        """
        storage = tensor.untyped_storage()
        input_addresses = (
            argument.untyped_storage().data_ptr()
            for argument in inputs
            if isinstance(argument, torch.Tensor)
        )
        if storage.data_ptr() % ALLOCATION_ALIGNMENT and storage.data_ptr() not in input_addresses:
            padded = torch.UntypedStorage(storage.nbytes() + ALLOCATION_ALIGNMENT)
            aligned = padded[-padded.data_ptr() % ALLOCATION_ALIGNMENT :][: storage.nbytes()]
            aligned = aligned.copy_(storage) if keep_contents else aligned
            tensor.data = tensor.new_empty(0).set_(
                aligned, tensor.storage_offset(), tensor.shape, tensor.stride()
            )

    def handle_torch_function(
        _: Any, function: Any, __: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Implement `__torch_function__` for the call of `function` with `args` and `kwargs`."""
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("data_ptr", "__dlpack__"):
            stub_state.register_tensor(args[0])
        if stub_state.has_launched and name in ("allclose", "equal"):
            return True
        if has_gpu:
            return function(*args, **kwargs)
        if stub_state.has_launched and name in _MATMUL_FUNCTIONS and "out" not in kwargs:
            return make_zero_result(function, args, kwargs)
        member_name = function.__self__.__name__ if name == "__get__" else name
        if member_name in ("is_cuda", "device", "get_device"):
            return {"is_cuda": True, "device": cuda_device, "get_device": 0}[member_name]
        if member_name == "pin_memory":
            return args[0]
        is_copy_to_gpu = member_name == "cuda" or (
            name == "to" and any(map(is_cuda_device, [*args, *kwargs.values()]))
        )
        if is_copy_to_gpu and not is_emulated_cuda_tensor(args[0]):
            # A copy on the GPU is dense, and starts its own allocation.
            args = (args[0].clone(), *args[1:])
            align_storage(args[0], (), keep_contents=True)
        try:
            result = args[0] if member_name == "cuda" else call_on_cpu(function, name, args, kwargs)
        except (NotImplementedError, ValueError):
            if "scaled" not in name:
                raise
            # a reference that only a GPU can compute
            result = make_zero_result(function, args, kwargs)
        if (
            is_copy_to_gpu
            or any(map(is_cuda_device, kwargs.values()))
            or any(map(is_emulated_cuda_tensor, args))
        ):
            for output in (
                result if isinstance(result, tuple | list) and name != "tolist" else [result]
            ):
                if isinstance(output, torch.Tensor) and name != "cpu" and not output.is_sparse:
                    output._is_on_gpu = True
                    align_storage(output, args, keep_contents=not name.startswith("empty"))
        return result

    def call_on_cpu(function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Call `function` with the CPU in place of any CUDA device, and without pinned memory."""
        kwargs = dict(kwargs)
        if kwargs.get("device") is not None and function is not torch.device:
            kwargs["device"] = "meta" if str(kwargs["device"]) == "meta" else "cpu"
        kwargs.pop("pin_memory", None)
        return function(*(map(replace_cuda_device, args) if name == "to" else args), **kwargs)

    return type(
        "OnCpu", (torch.overrides.TorchFunctionMode,), {"__torch_function__": handle_torch_function}
    )
