"""The messages between the recorder's process and the audit.

Each record is one line: its class name, a space, and its fields as JSON. A DSL type is sent as the
text that the DSL prints, with a `?` for each dynamic value.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

CRASH_LOG_SUFFIX = ".crash"  # follows the path of the records file
REJECTED_ATOM_NAME = "rejected TMA atom"  # the value for a `make_tiled_tma_atom` that raised
# What was running at a failure: the script's own code, a traced function, or the compiler.
type FailurePhase = Literal["script", "tracing", "compilation"]


@dataclass(frozen=True)
class DeviceProperties:
    """The GPU properties that are reported to a script. Unless `is_real`, no GPU is present."""

    name: str
    capability: tuple[int, int]
    multiprocessor_count: int
    shared_bytes: int
    memory_bytes: int
    is_real: bool


@dataclass(frozen=True)
class TmaAtomInfo:
    """The parameters with which a TMA atom is created for a global tensor.

    `shared_layout_type` and `tile_type` are DSL types.
    """

    shared_layout_type: str
    is_swizzled: bool  # here the DSL's swizzle applies to byte offsets
    tile_type: str
    element_type: str
    multicast_count: int
    format_bits: int | None  # the element width in the tensor map's format


@dataclass(frozen=True)
class MmaOperandInfo:
    """The parameters with which MMA descriptors are created for a shared tensor.

    `row_count` is the number of rows that one instruction reads.
    """

    unit: Literal["wgmma", "tcgen05"]
    major: Literal["K", "MN"]
    row_count: int
    element_type: str


@dataclass(frozen=True)
class DisplaySpec:
    """How to display a value: by its DSL type, or as a thread-value layout over a tile or tiler."""

    type: str
    kind: Literal["tiled copy", "tiled mma"] | None = None
    tile: tuple[int, int] | None = None
    tiler: str | None = None
    dynamic_layout: str | None = None  # the layout part of `type`, if it contains a `?`
    # The number of `?`s in a coordinate tensor's origin, which precedes the layout in `type`.
    origin_dynamic_count: int = 0


@dataclass(frozen=True)
class SharedLocation:
    """A byte offset into dynamic shared memory, or into a kernel's static array `array_index`."""

    offset: int
    array_index: int | None = None  # in allocation order
    array_bytes: int = 0
    array_count: int = 0  # the number of static arrays in the kernel
    end_offset: int | None = None  # the end of the allocation that contains `offset`


@dataclass(frozen=True)
class BarrierVariable:
    """A variable of `kernel` that may hold `length` mbarriers, or an unknown number if None.

    For one side of a CUTLASS pipeline, `tx_count` is the bytes that each phase expects, and
    `argument_lines` has the line in `file` of each keyword argument of its `create` call.
    """

    name: str
    kind: Literal["pipeline", "array", "scalar"]
    length: int | None
    tx_count: int | None
    kernel: str | None
    location: SharedLocation
    file: str
    argument_lines: dict[str, int]


@dataclass(frozen=True)
class RecordedValue:
    """A traced variable that holds a layout, tensor, tiled copy or tiled MMA, or a descriptor."""

    name: str
    file: str
    line: int
    kernel: str | None  # the symbol of the enclosing kernel, or None in host code
    display: DisplaySpec
    tma: TmaAtomInfo | None = None
    operand: MmaOperandInfo | None = None
    operand_reads: list[MmaOperandInfo] = field(default_factory=list)  # for a shared tensor
    shared_location: SharedLocation | None = None  # for a shared tensor
    tensor_name: str | None = None  # for a descriptor, the tensor that it describes


@dataclass(frozen=True)
class TensorMapArguments:
    """The arguments that the host code passes to `cuTensorMapEncodeTiled`."""

    data_type: int
    address: int
    dims: list[int]
    strides: list[int]
    box: list[int]
    element_strides: list[int]
    interleave: int
    swizzle: int


@dataclass(frozen=True)
class ParameterPart:
    """A byte range of a kernel parameter whose content is known: an integer or a tensor map.

    For a tensor map, `tma_value_index` is the index of its TMA atom among the recorded values, or
    `map_arguments` is what the driver was asked to encode.
    """

    offset: int
    size: int
    value: int | None = None
    tma_value_index: int | None = None
    map_arguments: TensorMapArguments | None = None


@dataclass(frozen=True)
class HostLaunch:
    """A kernel launch by the host code. A field is None if the arguments do not determine it."""

    kernel: str
    grid: list[int] | None
    block: list[int] | None
    cluster: list[int] | None
    dynamic_shared_bytes: int | None
    parameters: list[list[ParameterPart]]
    launch_count: int = 1  # the number of consecutive identical launches


@dataclass(frozen=True)
class DeviceBuffer:
    """The allocation that a pointer points into."""

    address: int
    size: int


@dataclass(frozen=True)
class IndexTensorSnapshot:
    """The contents of a small integer tensor at the time of a call."""

    address: int
    element_bytes: int
    elements: list[int]


@dataclass(frozen=True)
class PythonUnsupported:
    """The user's Python is too old to run the recorder."""

    version: str


@dataclass(frozen=True)
class DslMissing:
    """The DSL cannot be imported, or lacks a name that the recorder patches."""

    cause: str


@dataclass(frozen=True)
class TraceStarted:
    """The DSL has started to trace the jit function whose qualified name is `function`."""

    function: str


@dataclass(frozen=True)
class TmaAtomCreated:
    """The function being traced has a coordinate tensor, which accompanies a TMA atom."""


@dataclass(frozen=True)
class FunctionCompiled:
    """A jit function was compiled to `ptx`, whose `.loc` columns are 1-based indices into `stacks`.

    `accessed_tensors` maps a kernel's symbol and a stack id to the indices in `values` of the
    shared tensors that are accessed there, with None for one that was not identified.
    """

    function_id: str  # unique among the script's processes
    ptx: str
    kernel_names: dict[str, str]  # by symbol, in launch order
    values: list[RecordedValue]
    # Each frame is a file, a line and a column, and the innermost frame is first.
    stacks: list[list[tuple[str, int, int | None]]]
    accessed_tensors: dict[str, dict[int, list[int | None]]]
    barriers: list[BarrierVariable]


@dataclass(frozen=True)
class FunctionCalled:
    """A call of a compiled function with arguments that no previous call had.

    `dynamic_values` has the values of each recorded value's `?`s, or None if they are unknown.
    `addresses` maps the index of a recorded value in global memory to its address, and
    `argument_indices` lists the recorded values that are the function's arguments. `buffers` are
    all allocations that the arguments, or pointers stored in `index_tensors`, point into.
    """

    function_id: str
    # The script never called the function, so the arguments are those that it was compiled with.
    uses_compile_arguments: bool
    launches: list[HostLaunch] = field(default_factory=list)
    dynamic_values: list[list[int] | None] = field(default_factory=list)
    addresses: dict[int, int] = field(default_factory=dict)
    argument_indices: list[int] = field(default_factory=list)
    buffers: list[DeviceBuffer] = field(default_factory=list)
    index_tensors: list[IndexTensorSnapshot] = field(default_factory=list)
    stop_reason: str | None = None  # why the host code was not interpreted to its end
    call_id: str = ""
    file: str | None = None  # with `line`, the call site in the script
    line: int = 0


@dataclass(frozen=True)
class CallsRepeated:
    """The number of further calls with the arguments of each `FunctionCalled`, by `call_id`."""

    counts: dict[str, int]


@dataclass(frozen=True)
class CallsOmitted:
    """A function has had `limit` calls with distinct arguments, and no more are captured."""

    function_id: str
    limit: int
    file: str | None
    line: int


@dataclass(frozen=True)
class ProcessUntraced:
    """The script runs the Python program `command` or, if that is None, a kernel in a worker."""

    file: str | None
    line: int
    command: str | None = None


@dataclass(frozen=True)
class ScriptFailed:
    """The script raised an exception, or exited with a failure status."""

    cause: str
    # `driver` means that the script needs the CUDA driver. `comparison` (an assertion) and
    # `afterwards` (another error) mean that it failed with no kernel left to launch.
    kind: Literal["failure", "driver", "comparison", "afterwards"] = "failure"
    phase: FailurePhase = "script"
    function: str | None = None  # the jit function, unless `phase` is `script`
    stack: list[tuple[str, int]] = field(default_factory=list)  # files and lines, innermost first
    message: str = ""  # the exception's type and message, without a location
    suggestion: str | None = None  # the DSL's


@dataclass(frozen=True)
class FailedCall:
    """The call of the DSL's `function` that raised an exception.

    Each of `operands` is an index into the recorded values, the text of a static tuple, or None.
    """

    function: str
    operands: dict[str, int | str | None]  # by parameter name


@dataclass(frozen=True)
class TraceRecovered:
    """The values of the function that failed. This may follow `ScriptFailed`.

    `dynamic_values` has the values of each recorded value's `?`s, or None if they are unknown.
    """

    values: list[RecordedValue]
    dynamic_values: list[list[int] | None]
    barriers: list[BarrierVariable]
    call: FailedCall | None = None


@dataclass(frozen=True)
class ScriptEnded:
    """The script has finished. This is the last record."""

    modules: list[str]  # those that the script imported, of the modules that are slow to import


TraceRecord = (
    PythonUnsupported
    | DslMissing
    | TraceStarted
    | TmaAtomCreated
    | FunctionCompiled
    | FunctionCalled
    | CallsRepeated
    | CallsOmitted
    | ProcessUntraced
    | ScriptFailed
    | TraceRecovered
    | ScriptEnded
)


# Each line of the overlay's journal is a JSON array of one of these events and its argument.
type JournalEvent = Literal[
    "started",  # the script started, at this time in nanoseconds
    "launched",  # the first kernel was launched
    "preexisting",  # this file of the user's was changed before the first launch
    "written",  # a write to this path was diverted
    "hidden",  # the script no longer sees the original at this path
    "restored",  # this file was restored to its contents from before the script
    "executed",  # this command was run after the first launch
]


def serialize_record(record: TraceRecord) -> str:
    """Return `record` as one line: its class name, a space, and its fields as JSON."""
    return f"{type(record).__name__} {json.dumps(asdict(record))}\n"
