"""DSL helper functions that select a tile, an atom or a size. The DSL itself evaluates them."""

from __future__ import annotations

from collections.abc import Sequence

from layouts.atoms.atom import AtomOption, CopyAtom
from layouts.atoms.dsl_atoms import DTYPES_BY_DSL_NAME
from layouts.atoms.traits import get_dsl_type
from layouts.core.dsl_requests import DslCall, DslCopyOp, DslSymbol, make_cute_call
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.tensor import Tensor
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import ExternalName, KeywordArguments
from layouts.sheets.values import Value, make_call_node, make_path_node, make_value

_HELPERS_BY_MODULE = {
    "utils.blackwell_helpers": """get_tmem_load_op get_smem_store_op compute_epilogue_tile_shape
        cluster_shape_to_tma_atom_A cluster_shape_to_tma_atom_B cluster_shape_to_tma_atom_SFB""",
    "utils.hopper_helpers": "sm90_get_smem_store_op compute_tile_shape_or_override",
    "utils": "get_smem_capacity_in_bytes is_fp8_dtype",
    "cute": "size_in_bytes make_layout_image_mask",
}
_MODULE_BY_HELPER = {
    name: module for module, names in _HELPERS_BY_MODULE.items() for name in names.split()
}


def _to_dsl_argument(payload: object) -> object:
    """Convert `payload` to an argument of a `DslCall`, or raise `LayoutError`."""
    match payload:
        case tuple():
            return tuple(map(_to_dsl_argument, payload))
        case DType():
            return get_dsl_type(payload)
        case AtomOption(enum="LayoutEnum"):
            return DslSymbol(f"utils.LayoutEnum.{payload.member}")
        case Tensor():
            return payload.layout
        case CopyAtom(dtype=DType() as dtype) if payload.traits.dsl_op:
            return make_cute_call("make_copy_atom", payload.traits.dsl_op, get_dsl_type(dtype))
        case Layout() | int() | str() | None:
            return payload
    raise LayoutError(f"cannot pass {str(payload)[:60]} to a CuTe DSL helper function")


def _build_copy_value(interpreter: InterpreterState, copy_op: DslCopyOp) -> Value:
    """Return the copy operation or, if it has a `dtype`, the copy atom that `copy_op` describes."""
    fields = {
        key: make_value(AtomOption(*field_value) if isinstance(field_value, tuple) else field_value)
        for key, field_value in copy_op.fields
    }
    node = make_call_node(make_path_node(*copy_op.path), **fields)
    if copy_op.dtype:
        bit_keywords = (
            {"num_bits_per_copy": make_value(copy_op.bits)}
            if copy_op.path == ("CopyUniversalOp",)
            else {}
        )
        node = make_call_node(
            "make_copy_atom", node, make_value(DTYPES_BY_DSL_NAME[copy_op.dtype]), **bit_keywords
        )
    return interpreter.evaluate_node(node)


def defer_helper_call(
    interpreter: InterpreterState,
    name: ExternalName,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> Lazy | None:
    """Return a deferred call of the DSL helper `name`, or None if it is not a supported helper."""
    function_name = name.path[-1]
    module = (
        _MODULE_BY_HELPER.get(function_name)
        if name.path[0] in ("cutlass", "cute") and not name.owner
        else None
    )
    if (
        module
        and function_name == "get_smem_store_op"
        and name.path[-2] in ("hopper_helpers", "sm90")
    ):
        module = "utils.hopper_helpers"
    if module is None:
        return None
    keyword_values = {key: argument for key, argument in keywords if key not in ("loc", "ip")}

    def call_helper(*values: Value) -> Value:
        dsl_arguments = [
            bool(argument.payload)
            if argument.type.name == "bool"
            else _to_dsl_argument(argument.payload)
            for argument in values
        ]
        dsl_keywords = tuple(zip(keyword_values, dsl_arguments[len(arguments) :], strict=True))
        request = DslCall(
            DslSymbol(f"{module}.{function_name}"),
            tuple(dsl_arguments[: len(arguments)]),
            dsl_keywords,
        )
        response = interpreter.context.send_request(
            request, "sm_90a" if "hopper" in module else "sm_100a"
        )
        value = (
            _build_copy_value(interpreter, response)
            if isinstance(response, DslCopyOp)
            else make_value(response)
        )
        return value.inherit_notes(values)

    return interpreter.defer_call(call_helper, *arguments, *keyword_values.values())
