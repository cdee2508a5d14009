"""Evaluation of the names that a file takes from CuTe. Most mean the same as in a sheet."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from layouts.atoms.atom import Atom, AtomOption
from layouts.atoms.copy_atoms import TMEM_LANE_STRIDE_BITS
from layouts.core.dsl_requests import DslAttributeQuery
from layouts.core.dtypes import DType
from layouts.core.dynamic import has_dynamic_leaf
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_leaves
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import LayoutWrapper, get_layout
from layouts.formulas.formula import GRID_MODE_BY_VARIABLE, MODE_BY_VARIABLE
from layouts.frontend.cute.builtins import (
    SharedMemoryAllocator,
    call_builtin,
    find_builtin,
    is_library_path,
)
from layouts.frontend.cute.int_tuple_functions import (
    TUPLE_FUNCTION_PARAMETERS,
    TUPLE_FUNCTIONS,
    UNSUPPORTED_TUPLE_FUNCTIONS,
    normalize_slice,
    propagate_signedness,
)
from layouts.frontend.interpreter.dynamic_layouts import (
    ACTIVE_PLACEHOLDER,
    StaticLevel,
    mark_all_dynamic,
    rebase_pointer,
    to_coordinate,
    use_placeholder,
)
from layouts.frontend.interpreter.integers import is_integer_type
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import ExternalName, KeywordArguments
from layouts.frontend.interpreter.type_values import make_pointer, to_static
from layouts.frontend.values import NotLayoutError, UnknownFunctionError, make_unknown_error
from layouts.sheets.calls import OPERATION_ALIASES
from layouts.sheets.evaluator import is_atom_name
from layouts.sheets.forms import FORMS
from layouts.sheets.registry import OPERATION_REGISTRY
from layouts.sheets.values import (
    Value,
    make_apply_node,
    make_call_node,
    make_member_node,
    make_path_node,
    make_value,
    to_node,
)
from layouts.syntax import ast
from layouts.syntax.ttgir import GLUON_LAYOUT_PATTERN

# A definition that uses a matching identifier concerns layouts, so its failure is reported.
LAYOUT_NAME_PATTERN = re.compile(
    r"Layout|Tensor$|Tiled(MMA|Mma|Copy)|Thr(MMA|Copy)|^(Shape|Swizzle|(Copy|MMA)_(Atom|Traits)|composition"
    r"|coalesce|complement|filter_zeros|retile\w*|recast\w*"
    r"|make_\w*(layout|tensor|tiled|fragment|atom)\w*|\w+_(divide|product|inverse)|partition_\w+"
    r"|local_(tile|partition)|tile_to_shape|get_(thread_)?slice|group_modes|allocate_tensor"
    r"|make_tma_\w+|tma_partition|get_tma_tensor|\w+_selector|tile_\w*to_\w*shape\w*)$"
)
# Functions that return a layout if an argument is one.
_LAYOUT_PRESERVING_PATTERN = re.compile(
    r"layout|get|select|take|group|flatten|filter|append|prepend|slice_?|dice|compose|(up|down)cast"
)
# Modules that must qualify a name in a sheet, because another module defines the same name.
_DISAMBIGUATING_MODULES = ("warp", "warpgroup", "tcgen05", "cpasync", "sm100", "blackwell_helpers")
# Groups of sheet operations that CuTe lacks. In a source file their names refer to other code.
_INSPECTOR_ONLY_GROUPS = ("Formulas", "Memory", "Conversions", "Tile views", "Launch order")
_INSPECTOR_ONLY_NAMES = ("owners", "define_mma_atom", "define_copy_atom")
# Each is modeled as a pointer to its elements, whose type is its first template argument.
CONTAINER_TYPES = (
    "device_vector", "host_vector", "universal_vector", "vector", "DeviceAllocation",
    "ArrayEngine", "array_aligned", "array_subbyte",
)  # fmt: skip
_CONSTANTS = {
    "NumThreadsPerWarp": 32,
    "WARP_SIZE": 32,
    "NumThreadsPerWarpGroup": 128,
    "NumWarpsPerWarpGroup": 4,
    "true_type": 1,
    "false_type": 0,
    "DP_b": TMEM_LANE_STRIDE_BITS,
}
TUPLE_TYPES = ("Shape", "Stride", "Step", "Coord", "Tile", "tuple")


# Functions that propagate the dynamic mark, so that an unmarked integer in the result is static.
_PRESERVES_DYNAMIC_PATTERN = re.compile(
    r"make_(shape|stride|coord|step|tile|tuple)|cosize|stride|layout|value|width|partition_shape_."
    r"|Shape|Stride|Coord|Tile|tuple|size_in_bytes|" + "|".join(TUPLE_FUNCTIONS)
)
_NEW_LAYOUT_PATTERN = re.compile(r"layout|\w*_(fragment\w*|like)|make_(rmem_tensor|\w*layout)")
# The index and the keyword of each function's coordinate parameter.
_COORDINATE_PARAMETERS = {
    **dict.fromkeys(("get_slice", "get_thread_slice"), (1, "thr_idx")),
    **dict.fromkeys(("get_flat_coord", "get_hier_coord"), (1, "idx")),
    "idx2crd": (0, "idx"),
    "local_tile": (2, "coord"),
    "local_partition": (2, "index"),
    "domain_offset": (0, "coord"),
    "tma_partition": (1, "cta_coord"),
    "slice_": (1, "coord"),
    "slice": (0, "coord"),
}


def get_static_level(function_name: str) -> StaticLevel:
    """Return which results of `function_name` are static if they contain no dynamic integer."""
    return (
        StaticLevel.LAYOUTS
        if _NEW_LAYOUT_PATTERN.fullmatch(function_name)
        else StaticLevel.INTEGERS
    )


def _evaluate_layout_enum_method(layout_enum: AtomOption, method: str) -> Value:
    if method.endswith("mma_major_mode"):
        return make_value(AtomOption("OperandMajorMode", layout_enum.major))
    if not re.fullmatch(r"is_([km]_major_a|[kn]_major_b|[nm]_major_c)", method):
        raise LayoutError(f"unsupported member {method} of {layout_enum}")
    tests_row_major = method[3] == "k" or method == "is_n_major_c"
    return make_value(int(tests_row_major == (layout_enum.major == "K")))


def is_cute_name(name: str) -> bool:
    """Return whether `name` is a CuTe or Gluon name that the sheet evaluator supports."""
    if entry := OPERATION_REGISTRY.get(OPERATION_ALIASES.get(name, name)):
        return entry.group not in _INSPECTOR_ONLY_GROUPS and name not in _INSPECTOR_ONLY_NAMES
    return name in FORMS or is_atom_name(name) or bool(GLUON_LAYOUT_PATTERN.fullmatch(name))


def is_cute_function(name: ExternalName) -> bool:
    """Return whether `name` is a supported CuTe function, which modifies none of its arguments."""
    function_name = name.path[-1]
    is_supported = is_cute_name(function_name) or function_name in TUPLE_FUNCTIONS
    if name.owner:
        return is_supported or function_name in ("allocate_tensor", "allocate", "get_tensor")
    return bool(find_builtin(name)) or (
        is_supported and not name.is_unknown and is_library_path(name.path)
    )


def _to_positional(name: str, arguments: Sequence[Lazy], keywords: KeywordArguments) -> list[Lazy]:
    """Return `arguments` followed by `keywords`, in the parameter order of the function `name`."""
    remaining_names, keyword_values = (
        TUPLE_FUNCTION_PARAMETERS.get(name, ())[len(arguments) :],
        dict(keywords),
    )
    if {*remaining_names[: len(keyword_values)]} != keyword_values.keys():
        raise LayoutError(
            f"unsupported keyword arguments for {name} of a tuple: {', '.join(keyword_values)}"
        )
    return [
        *arguments,
        *(keyword_values[parameter] for parameter in remaining_names[: len(keyword_values)]),
    ]


@dataclass(frozen=True)
class CuteLibrary:
    """Evaluates CuTe's constants, types, attributes and calls for `interpreter`."""

    interpreter: InterpreterState
    has_extended_shapes: bool = False  # whether the build enables the extended wgmma shapes

    def _force_template_arguments(self, name: ExternalName) -> list[Value]:
        """Return the template arguments of `name`, made static unless it is a tuple type."""
        values = self.interpreter.force_all(name.template_arguments or ())
        return values if name.path[-1] in TUPLE_TYPES else [*map(to_static, values)]

    def defer_call(
        self, name: ExternalName, arguments: Sequence[Lazy], keywords: KeywordArguments = ()
    ) -> Lazy:
        """Return a `Lazy` that calls `name` with the arguments' current values when forced."""
        capture_snapshot, function_name = self.interpreter.capture_snapshot, name.path[-1]
        argument_snapshots = [*map(capture_snapshot, arguments)]
        keyword_snapshots = [
            (key, capture_snapshot(argument))
            for key, argument in keywords
            if key not in ("loc", "ip")
        ]

        def compute_value() -> Value:
            try:
                value = self.evaluate_call(name, argument_snapshots, keyword_snapshots)
            except NotLayoutError as error:
                raise (
                    LayoutError(error.message)
                    if LAYOUT_NAME_PATTERN.search(function_name)
                    else error
                ) from None
            return (
                value
                if _PRESERVES_DYNAMIC_PATTERN.fullmatch(function_name)
                else mark_all_dynamic(value)
            )

        lazy = Lazy(compute_value, get_static_level(function_name))
        sources = [*argument_snapshots, *filter(None, [name.owner])]
        lazy.may_be_layout = bool(
            LAYOUT_NAME_PATTERN.search(function_name)
            or (
                _LAYOUT_PRESERVING_PATTERN.fullmatch(function_name)
                and any(argument.may_be_layout for argument in sources)
            )
        )
        return lazy

    def evaluate_name(self, name: ExternalName) -> Value:
        """Return the value of `name`, which is a constant, a type or an attribute."""
        if name.owner:
            if name.template_arguments is not None:
                raise LayoutError(f"unsupported member template {name}")
            owner = self.interpreter.force_value(name.owner)
            return propagate_signedness(self._get_attribute(owner, name.path[0]), [owner])
        unqualified_name, template_arguments = name.path[-1], name.template_arguments
        if unqualified_name in CONTAINER_TYPES and template_arguments and not name.is_unknown:
            return make_pointer(self.interpreter.force_value(template_arguments[0]))
        if arch_match := re.fullmatch(
            r"(?:cutlass\.)?arch\.Sm(\d+)\.kMinComputeCapability", str(name)
        ):
            return make_value(int(arch_match[1]))
        if (
            name.is_unknown
            or not is_library_path(name.path)
            or (template_arguments is None and _is_formula_variable(name.path))
        ):
            raise make_unknown_error(str(name), name.cause)
        if template_arguments is not None:
            values = self._force_template_arguments(name)
            return propagate_signedness(self._instantiate_template(name, values), values)
        if unqualified_name in _CONSTANTS:
            return make_value(_CONSTANTS[unqualified_name])
        return self.interpreter.evaluate_node(make_path_node(*name.path))

    def _instantiate_template(self, name: ExternalName, values: Sequence[Value]) -> Value:
        """Return the value of the template `name` with the template arguments `values`."""
        template_name, evaluate_node = name.path[-1], self.interpreter.evaluate_node
        match trait := re.sub(r"_[tv]$", "", template_name), values:
            case "bool_constant", [value]:
                return make_value(int(bool(value.payload))).inherit_notes(values)
            case "size" | "cosize" | "rank" | "depth" | "tuple_size", [value]:
                return self.evaluate_call(
                    ExternalName(("rank" if trait == "tuple_size" else trait,)),
                    [Lazy.from_outcome(value)],
                    (),
                )
            case "sizeof_bits", _:
                return evaluate_node(make_apply_node("sizeof_bits_v", "<", values))
        tuples = (argument.payload for argument in values if isinstance(argument.payload, tuple))
        if template_name not in TUPLE_TYPES and any(
            isinstance(element, DType) for element in get_leaves((*tuples,))
        ):
            raise LayoutError(
                f"{template_name}<...> is a type with dynamic integers, whose values are unknown"
            )
        _require_cute_name(name)
        items = [*map(to_node, values)]
        if template_name.endswith("s_op_selector") and self.has_extended_shapes:
            items.append(ast.Keyword(0, "extended", to_node(make_value(1))))
        return evaluate_node(make_apply_node(template_name, "<", items))

    def _get_attribute(self, owner: Value, name: str) -> Value:
        match name, payload := owner.payload:
            case ("value" | "type", _) | ("begin" | "data" | "get" | "data_ptr", Pointer()):
                return owner
            case "value_type" | "element_type", Pointer(dtype=dtype) if dtype:
                return make_value(dtype).inherit_notes([owner])
            case "width", DType() as dtype:
                return make_value(dtype.width).inherit_notes([owner])
            case "is_integer" | "is_float", DType() as dtype:
                is_true = is_integer_type(dtype) == (name == "is_integer")
                return make_value(int(is_true)).with_type("bool").inherit_notes([owner])
            case _, AtomOption(enum="LayoutEnum") as option:
                return _evaluate_layout_enum_method(option, name).inherit_notes([owner])
            case "max_alignment", Layout() as layout if not has_dynamic_leaf(layout):
                return make_value(
                    self.interpreter.context.send_request(DslAttributeQuery(layout, (name,)))[0]
                ).inherit_notes([owner])
            case "rank" | "size", _ if get_layout(payload):
                return self.interpreter.evaluate_node(make_call_node(name, owner))
        if not isinstance(payload, Atom | Layout | LayoutWrapper):
            raise LayoutError(f"unsupported member {name} of {str(payload)[:60]}")
        return self.interpreter.evaluate_node(make_member_node(owner, name))

    def evaluate_call(
        self, name: ExternalName, arguments: Sequence[Lazy], keywords: KeywordArguments
    ) -> Value:
        """Return the result of calling the library function or method `name`."""
        if ACTIVE_PLACEHOLDER.get():
            with use_placeholder(0):  # template arguments are never run-time integers
                self.interpreter.force_all(name.template_arguments or ())
        if name.owner:
            owner = self.interpreter.force_value(name.owner)
            if result := self._call_method(owner, name, arguments, keywords):
                return propagate_signedness(result, [owner])
            name, arguments = replace(name, owner=None), [Lazy.from_outcome(owner), *arguments]
        elif result := call_builtin(self.interpreter, name, arguments):
            return result
        if is_library_path(name.path) and (
            result := self._call_tuple_function(name, arguments, keywords)
        ):
            return result
        _require_cute_name(name)
        function_name = name.path[-1]
        if not arguments and not keywords and not function_name.endswith("Op"):
            return self.interpreter.force_value(make_ready(name))
        if (
            name.template_arguments
            and function_name in FORMS
            and function_name not in ("shape", "stride", "make_tensor")
        ):
            raise LayoutError(
                f"unsupported call of {function_name} with both template and function arguments"
            )
        keyed_arguments = [*((None, argument) for argument in arguments), *keywords]
        for index, (key, argument) in enumerate(keyed_arguments):
            if (key or index) in _COORDINATE_PARAMETERS.get(function_name, ()):
                keyed_arguments[index] = (
                    key,
                    Lazy.from_outcome(
                        to_coordinate(self.interpreter.force_all([*arguments, argument])[-1])
                    ),
                )
        operands = [
            *(name.template_arguments or ()),
            *(argument for _, argument in keyed_arguments if not _to_address_space_node(argument)),
        ]
        values = self.interpreter.force_all(operands)
        value_iterator = iter(values)
        is_ambiguous = function_name.endswith("Op") or function_name in (
            "tma_partition",
            "make_smem_layout_epi",
        )
        callee = make_path_node(
            *[
                component
                for component in name.path
                if is_ambiguous and component in _DISAMBIGUATING_MODULES
            ][:1],
            function_name,
        )
        if name.template_arguments:
            callee = make_apply_node(
                callee, "<", [to_static(next(value_iterator)) for _ in name.template_arguments]
            )
        nodes = [
            (key, _to_address_space_node(argument) or to_node(next(value_iterator)))
            for key, argument in keyed_arguments
        ]
        items = [ast.Keyword(0, key, node) if key else node for key, node in nodes]
        value = self.interpreter.evaluate_node(make_apply_node(callee, "(", items))
        if function_name in ("slice", "slice_"):
            sliced_value = values[-1 if self.interpreter.is_coordinate_first else 0]
            value = normalize_slice(self.interpreter, sliced_value, value)
        return propagate_signedness(value, values[len(name.template_arguments or ()) :])

    def _call_method(
        self,
        owner: Value,
        name: ExternalName,
        arguments: Sequence[Lazy],
        keywords: KeywordArguments,
    ) -> Value | None:
        """Call an allocator or pointer method, or a nullary accessor; else return None."""
        match owner.payload, name.path[-1]:
            case SharedMemoryAllocator(), "allocate_tensor":
                return self._allocate_tensor(arguments, keywords)
            case Pointer(), "align":
                return rebase_pointer(owner)
            case SharedMemoryAllocator(), "allocate":
                return make_pointer(None)
            case Pointer(dtype=element_type), "get_tensor":
                bound_arguments = dict(zip(("layout", "swizzle", "dtype"), arguments, strict=False))
                bound_arguments |= dict(keywords)
                dtype = bound_arguments.pop("dtype", None) or Lazy.from_outcome(
                    make_value(element_type)
                )
                return self._allocate_tensor([dtype], [*bound_arguments.items()])
        is_bare = not (arguments or keywords or name.template_arguments)
        return self._get_attribute(owner, name.path[-1]) if is_bare else None

    def _call_tuple_function(
        self, name: ExternalName, arguments: Sequence[Lazy], keywords: KeywordArguments
    ) -> Value | None:
        """Call `name` if it is a tuple function and its operand is a tuple; else return None.

        These functions return a tuple for a tuple, where a sheet would return a layout.
        """
        function_name, template_arguments = name.path[-1], name.template_arguments or ()
        if (
            function_name not in TUPLE_FUNCTIONS
            and function_name not in UNSUPPORTED_TUPLE_FUNCTIONS
        ):
            return None
        tuple_index = len(template_arguments)
        if function_name in ("slice", "dice") and self.interpreter.is_coordinate_first:
            tuple_index += 1
        first_keyword = [
            argument
            for key, argument in keywords
            if (key,) == TUPLE_FUNCTION_PARAMETERS.get(function_name, ())[:1]
        ]
        values = self.interpreter.force_all(
            [
                *template_arguments,
                *arguments,
                *first_keyword,
                *(argument for _, argument in keywords),
            ]
        )
        if tuple_index >= len(values) or not isinstance(
            int_tuple := values[tuple_index].payload, tuple
        ):
            return None
        if function_name not in TUPLE_FUNCTIONS:
            raise LayoutError(f"{function_name} of a tuple is not supported")
        values = self.interpreter.force_all(
            [*template_arguments, *_to_positional(function_name, arguments, keywords)]
        )
        other_arguments = [
            argument.payload for argument in (*values[:tuple_index], *values[tuple_index + 1 :])
        ]
        result = make_value(
            TUPLE_FUNCTIONS[function_name](int_tuple, other_arguments, len(template_arguments))
        ).inherit_notes(values)
        return propagate_signedness(result, values[len(template_arguments) :])

    def _allocate_tensor(self, arguments: Sequence[Lazy], keywords: KeywordArguments) -> Value:
        """Return the shared-memory tensor that `SmemAllocator.allocate_tensor` creates."""
        parameter_names, evaluate_node = (
            ("element_type", "layout", "byte_alignment", "swizzle"),
            self.interpreter.evaluate_node,
        )
        bound_arguments = dict(zip(parameter_names, arguments, strict=False)) | dict(keywords)
        if not {"element_type", "layout"} <= bound_arguments.keys():
            raise LayoutError("allocate_tensor needs an element type and a layout")
        dtype, layout = self.interpreter.force_all(
            [bound_arguments["element_type"], bound_arguments["layout"]]
        )
        pointer = evaluate_node(make_call_node("make_smem_ptr", dtype))
        swizzle = (
            self.interpreter.force_value(bound_arguments["swizzle"])
            if "swizzle" in bound_arguments
            else make_value(None)
        )
        if swizzle.payload is not None:
            pointer = evaluate_node(make_call_node("recast_ptr", pointer, swizzle))
        return evaluate_node(make_call_node("make_tensor", pointer, layout))


def _to_address_space_node(argument: Lazy) -> ast.Node | None:
    """Return the name node of `argument` if it is an address space, else None.

    An address space has no value in a sheet, which accepts it as a bare name.
    """
    payload = argument.payload
    is_address_space = isinstance(payload, ExternalName) and payload.path[-2:-1] == (
        "AddressSpace",
    )
    return (
        make_path_node(*payload.path)
        if isinstance(payload, ExternalName) and is_address_space
        else None
    )


def _is_formula_variable(path: Sequence[str]) -> bool:
    """Return whether a sheet would treat `path` as a free variable of a formula."""
    return len(path) == 1 and (
        path[0] in MODE_BY_VARIABLE or path[0] in GRID_MODE_BY_VARIABLE or not path[0]
    )


def _require_cute_name(name: ExternalName) -> None:
    """Raise `LayoutError` unless `name` is a supported name of CuTe's library."""
    if name.is_unknown:
        raise make_unknown_error(name.path[0], name.cause)
    if not is_library_path(name.path) or not is_cute_name(name.path[-1]):
        raise UnknownFunctionError(
            f"{name} is not defined in this file and is not a supported CuTe name"
        )
