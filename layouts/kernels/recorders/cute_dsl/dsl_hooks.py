"""The patches to the CuTe DSL, and the recorder's other uses of the DSL's private names."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
import cutlass.testing
from cutlass._mlir import ir as ir
from cutlass._mlir_helpers import op as user_ops
from cutlass.base_dsl.compiler import EnableTVMFFI
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cute import runtime
from cutlass.cutlass_dsl.cutlass import KernelLauncher
from cutlass.utils.hardware_info import HardwareInfo

from ..protocol import DeviceProperties, DisplaySpec
from ..torch_stubs import L2_BYTES, StubState, make_constant_function

DSL_DIRECTORY = os.path.dirname(cutlass.__file__) + os.sep
# The byte offset of the device type in a DLTensor, and the value of kDLCUDA.
_DLPACK_DEVICE_TYPE_OFFSET, _DLPACK_CUDA = 8, 2
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DslHooks(Protocol):
    """The callbacks that the patched DSL invokes while it traces and compiles."""

    stub_state: StubState

    def trace_jit_function(self, body: Any, arguments: Any, get_module: Callable[[], Any]) -> Any:
        """Return a context manager within which the DSL traces the jit function `body`.

        `arguments` are those of its call. `get_module` returns the IR module, even if incomplete.
        """

    def trace_kernel(self, body: Any, arguments: Any) -> Any:
        """Return a context manager within which the DSL traces `body(*arguments)`.

        It yields a callback, which must be called with the kernel's symbol.
        """

    def handle_traced_module(self, module: Any) -> None:
        """Read the traced IR `module` before the compiler lowers it."""

    def get_stack_location(self) -> tuple[str, int, int] | None:
        """Return the file, line and stack id for a new operation, or None to use the DSL's
        location.
        """

    def compile_function(self, compile_module: Callable[[bool], Any], arguments: Any) -> Any:
        """Return the object that the DSL is to use as the compiled function.

        `compile_module` compiles it, and takes whether the result must be executable. `arguments`
        are the positional and keyword arguments that it is compiled with.
        """


def install_hooks(hooks: DslHooks) -> None:
    """Patch the DSL to call `hooks`, to skip benchmarks, and to answer hardware queries itself."""
    original_launch, device = KernelLauncher.launch, hooks.stub_state.device
    original_generate_ir, original_build_module = BaseDSL.generate_original_ir, BaseDSL.build_module
    original_get_location = user_ops._get_location_from_frame_info

    def generate_ir(dsl: Any, ir_: Any, func: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
        # Without TVM FFI, the arguments are ordinary IR values instead of TVM FFI objects.
        dsl.compile_options.options[EnableTVMFFI].value = False
        dsl.compile_and_cache = functools.partial(compile_and_cache, dsl)
        with hooks.trace_jit_function(body, args[3:5], lambda: dsl.gpu_module.operation.parent):
            return original_generate_ir(dsl, ir_, func, body, *args, **kwargs)

    def build_module(dsl: Any, module: Any, *args: Any) -> Any:
        hooks.handle_traced_module(module)
        return original_build_module(dsl, module, *args)

    def compile_and_cache(dsl: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        def compile_module(is_executable: bool) -> Any:
            *leading_args, no_engine = args
            return type(dsl).compile_and_cache(
                dsl, module, *leading_args, no_engine or not is_executable, **kwargs
            )

        return hooks.compile_function(
            compile_module, (kwargs["dynamic_args"], kwargs["dynamic_kwargs"])
        )

    def launch_kernel(launcher: Any, *args: Any, **kwargs: Any) -> Any:
        # Keyword arguments are omitted, since their order need not be that of the parameters.
        with hooks.trace_kernel(launcher.funcBody, launcher.func_args) as register_symbol:
            result = original_launch(launcher, *args, **kwargs)
            register_symbol(launcher._launch_name)
        return result

    def get_location(frame: Any) -> Any:
        stack_location = hooks.get_stack_location()
        return ir.Location.file(*stack_location) if stack_location else original_get_location(frame)

    def initialize_operation(*args: Any, **kwargs: Any) -> None:
        """Initialize an IR operation, with the current stack location if its `loc` is None.

        The DSL creates some operations without a location, and they would get the host function's.
        """
        if (
            "loc" in kwargs
            and kwargs["loc"] is None
            and (stack_location := hooks.get_stack_location())
        ):
            kwargs["loc"] = ir.Location.file(*stack_location)
        original_operation_init(*args, **kwargs)

    original_operation_init, ir.OpView.__init__ = ir.OpView.__init__, initialize_operation
    BaseDSL.generate_original_ir, BaseDSL.build_module = generate_ir, build_module
    user_ops._get_location_from_frame_info = get_location
    _defer_frame_search()
    KernelLauncher.launch = launch_kernel
    cutlass.testing.benchmark = cute.testing.benchmark = _run_benchmark_once
    cutlass.testing._benchmark_for_autotune = _run_autotune_once
    patch_tensor_device(hooks.stub_state)
    if device.is_real:
        _redirect_hardware_info()
    else:
        _replace_hardware_info(device)


def _defer_frame_search() -> None:
    """Make the DSL's search for the user's frame lazy.

    The DSL searches at every operation, which is unnecessary when the recorder supplies the
    location.
    """
    find_user_frame, get_frame_info = (
        getattr(user_ops, name, None) for name in ("_find_user_frame", "_fast_frameinfo")
    )

    class LazyFrameInfo:
        def __init__(self, frame: Any) -> None:
            self.frame = frame

        def __getattr__(self, name: str) -> Any:
            assert find_user_frame
            assert get_frame_info
            return getattr(get_frame_info(find_user_frame(self.frame) or self.frame), name)

    if find_user_frame and get_frame_info:
        user_ops._find_user_frame, user_ops._fast_frameinfo = lambda frame: frame, LazyFrameInfo


def patch_tensor_device(stub_state: StubState) -> None:
    """Make the DSL treat each torch tensor as being in GPU global memory, and register it.

    Without a GPU the tensors are in CPU memory, which a kernel would reject.
    """
    original_init = runtime._Tensor.__init__

    def initialize_tensor(self: Any, source: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, source, *args, **(kwargs | {"enable_tvm_ffi": False}))
        if hasattr(source, "untyped_storage"):  # a torch tensor
            stub_state.register_tensor(source)
            dltensor_address = _get_capsule_pointer(self._dlpack_data, b"dltensor")
            ctypes.c_int.from_address(
                dltensor_address + _DLPACK_DEVICE_TYPE_OFFSET
            ).value = _DLPACK_CUDA

    runtime._Tensor.__init__ = initialize_tensor


def _run_benchmark_once(function: Any, **kwargs: Any) -> float:
    """Replace the DSL's `benchmark`: call `function` once, and return a nonzero time."""
    arguments = kwargs.get("kernel_arguments") or kwargs["workspace_generator"]()
    function(*arguments.args, **arguments.kwargs)
    return 1.0


def _run_autotune_once(function: Any, *args: Any, **_: Any) -> float:
    """Replace the autotuner's benchmark: call `function` once, and return a nonzero time."""
    function(*args)
    return 1.0


_HARDWARE_QUERY_SOURCE = """\
import sys, cutlass.utils
from cuda.bindings import driver
device, query, *numbers = sys.argv[1:]
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(int(device))[1])
print(getattr(cutlass.utils.HardwareInfo(int(device)), query)(*map(int, numbers)))"""


@functools.cache
def _query_hardware_info(*arguments: object) -> int:
    """Return the result of a `HardwareInfo` method, called in a separate process.

    `arguments` are the device index, the method name and its integer arguments. The separate
    process is needed since the DSL compiles and loads a kernel to answer some queries.
    """
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")
    }
    command = [sys.executable, "-c", _HARDWARE_QUERY_SOURCE, *map(str, arguments)]
    return int(subprocess.check_output(command, env=environment).split()[-1])


def _redirect_hardware_info() -> None:
    """Make `HardwareInfo` query the real GPU from a separate process."""
    HardwareInfo.__init__ = lambda self, device_id=0: setattr(self, "device_id", device_id)
    HardwareInfo.get_max_active_clusters = lambda self, cluster_size, stream=None: (
        _query_hardware_info(self.device_id, "get_max_active_clusters", cluster_size)
    )
    for query in ("get_device_multiprocessor_count", "get_l2_cache_size_in_bytes"):
        setattr(
            HardwareInfo,
            query,
            lambda self, query=query: _query_hardware_info(self.device_id, query),
        )


def _replace_hardware_info(device: DeviceProperties) -> None:
    """Make `HardwareInfo` answer from `device`, and disable the creation of a CUDA context."""
    HardwareInfo.__init__ = make_constant_function(None)
    HardwareInfo.get_max_active_clusters = lambda _, cluster_size, stream=None: (
        device.multiprocessor_count // cluster_size
    )
    HardwareInfo.get_device_multiprocessor_count = make_constant_function(
        device.multiprocessor_count
    )
    HardwareInfo.get_l2_cache_size_in_bytes = make_constant_function(L2_BYTES)
    cutlass.cuda.initialize_cuda_context = make_constant_function(None)


def get_ir_value(dsl_object: object) -> Any:
    """Return the IR value of a traced layout, tensor, tiled copy or tiled MMA, or else None."""
    supported_types = (cute.Layout, cute.ComposedLayout, cute.Tensor, cute.TiledCopy, cute.TiledMma)
    if not isinstance(dsl_object, supported_types) or type(dsl_object) in (
        runtime._Tensor,
        runtime._FakeTensor,
    ):
        return None
    wrapper: Any = dsl_object
    wrapper = wrapper._trait if isinstance(wrapper, cute.Atom) else wrapper
    value = wrapper if isinstance(wrapper, ir.Value) else getattr(wrapper, "value", None)
    return value if isinstance(value, ir.Value) else None


class BarrierPointer(NamedTuple):
    """The IR `value` of a pointer to memory that may hold mbarriers. See `BarrierVariable`."""

    value: Any
    name: str
    kind: Literal["pipeline", "array", "scalar"]
    length: int | None = None
    tx_count: int | None = None


def iter_barrier_pointers(name: str, dsl_object: Any) -> Iterator[BarrierPointer]:
    """Yield the 64-bit pointers, struct fields and pipeline barriers in the variable `name`."""
    fields: Any = getattr(dsl_object, "__dict__", {})
    type_name = type(dsl_object).__name__
    if type_name == "_ScalarData":
        for pointer in iter_barrier_pointers(name, fields.get("_ptr")):
            yield pointer._replace(kind="scalar", length=1)
    elif type_name == "_MemRangeData" and dsl_object._dtype.width == 64:
        yield BarrierPointer(dsl_object._base.value, name, "array", dsl_object._size)
    elif type_name == "_Pointer" and isinstance(value := fields.get("value"), ir.Value):
        if str(value.type).startswith("!cute.ptr<i64, smem"):
            yield BarrierPointer(value, name, "array")
    elif str(fields.get("__name__")).startswith("cute.struct::"):
        for field, member in fields.items():
            yield from iter_barrier_pointers(f"{name}.{field}", member)
    elif "sync_object_full" in fields:
        for side in ("full", "empty"):
            if hasattr(array := fields.get(f"sync_object_{side}"), "mbarrier_base"):
                value, length = array.mbarrier_base.value, array.num_stages
                yield BarrierPointer(value, f"{name}.{side}", "pipeline", length, array.tx_count)
    elif pipeline := fields.get(f"_{type_name}__pipeline"):  # a producer or a consumer
        yield from iter_barrier_pointers(name, pipeline)


def parse_display_spec(type_text: str) -> DisplaySpec:
    """Return the display specification for the DSL type `type_text`.

    The last quoted part of the type is its layout, and any quoted part before that is its origin.
    """
    *origin, layout = type_text.split('"')[1::2] or [""]
    dynamic_layout = layout if "?" in layout else None
    return DisplaySpec(
        type_text, dynamic_layout=dynamic_layout, origin_dynamic_count="".join(origin).count("?")
    )


def build_display_specs(dsl_object: Any, value: Any) -> dict[str, DisplaySpec]:
    """Return the display specifications of `dsl_object`, whose IR value is `value`, by name suffix.

    A tiled MMA has three: C with no suffix, `.A` and `.B`. Any other object has one.
    """
    if isinstance(dsl_object, cute.TiledCopy):  # its type ends with the quoted layout and tiler
        layout, _, tiler, _ = str(value.type).split('"')[-4:]
        return {"": DisplaySpec(layout, "tiled copy", tiler=tiler)}
    if not isinstance(dsl_object, cute.TiledMma):
        return {"": parse_display_spec(str(value.type))}
    scratch_module = ir.Module.create()  # the queries below emit IR
    with ir.InsertionPoint(scratch_module.body):
        m, n, k = (int(dsl_object.get_tile_size(mode)) for mode in range(3))
        a, b, c = (str(getattr(dsl_object, f"tv_layout_{name}_tiled")) for name in "ABC")
    return {
        "": DisplaySpec(c, "tiled mma", (m, n)),
        ".A": DisplaySpec(a, None, (m, k)),
        ".B": DisplaySpec(b, None, (n, k)),
    }


def get_operation_call(frame: FrameType) -> tuple[Any, Any, dict[str, Any]] | None:
    """Return the function, the positional and the keyword arguments of a call of a DSL operation.

    Return None unless `frame` belongs to the wrapper that the DSL puts around its operations.
    """
    variables = frame.f_locals
    if not all(name in variables for name in ("opFunc", "args", "kwargs")):
        return None
    return variables["opFunc"], variables["args"], variables["kwargs"]


def get_ptx(function: Any) -> str:
    return str(function.__ptx__ or "")


def format_host_function(compiled: Any, name: str) -> str | None:
    """Return the generic MLIR text of the function `name` in the lowered module of `compiled`.

    Return None if the module does not define it.
    """
    for operation in compiled.ir_module.body.operations:
        is_function = operation.operation.name == "llvm.func" and len(operation.regions[0].blocks)
        if is_function and operation.attributes["sym_name"].value == name:
            print_options = {"print_generic_op_form": True, "use_local_scope": True}
            return str(operation.operation.get_asm(enable_debug_info=True, **print_options)).strip()
    return None


def marshal_arguments(function: Any, args: Any, kwargs: Any) -> tuple[list[Any], object]:
    """Return a pointer for each parameter of the host function, and the objects that keep them
    valid.
    """
    pointers, owners = function.execution_args.generate_execution_args(tuple(args), kwargs)
    return pointers, owners


def get_tensor_address(argument: Any) -> int | None:
    """Return the host address of `argument` if it is a DSL runtime tensor, and otherwise None."""
    return int(argument.data_ptr) if type(argument) is runtime._Tensor else None


def is_fake_tensor(argument: object) -> bool:
    return type(argument) is runtime._FakeTensor


def is_dsl_numeric(argument: object) -> bool:
    return isinstance(argument, cutlass.Numeric)


def is_pointer(argument: object) -> bool:
    return type(argument) is runtime._Pointer


def is_implicit_stream(argument: object) -> bool:
    """Return whether `argument` is a stream that TVM FFI supplies, so that callers omit it."""
    return bool(getattr(argument, "use_tvm_ffi_env_stream", False))
