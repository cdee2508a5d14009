"""The templates by name, with the text fields from which the CLI and the app build them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from layouts.core.context import Context
from layouts.hardware.devices import detect_gpus
from layouts.templates.data_movement import (
    MovementOptions,
    build_copy_sheet,
    build_transpose_sheet,
    require_valid_movement,
)
from layouts.templates.gemm import build_gemm_sheet
from layouts.templates.gemm_plan import GemmOptions, plan_gemm
from layouts.templates.request import (
    TEMPLATE_ARCHITECTURES,
    parse_choice,
    parse_count,
    parse_request,
)

type SheetBuilder = Callable[[Context], str]

_MAX_STAGE_COUNT = 64
_MAX_THREAD_COUNT = 1024


class TemplateField(NamedTuple):
    """A parameter of a template. `name` is that of its flag, without the dashes."""

    name: str
    default: str
    metavar: str
    description: str


class Template(NamedTuple):
    """A kind of sheet.

    `parse_fields` takes the text of each field by name. It is fast, raises LayoutError for an
    invalid combination, and returns the slower function that builds the sheet.
    """

    description: str
    fields: tuple[TemplateField, ...]
    parse_fields: Callable[[Mapping[str, str]], SheetBuilder]


def _resolve_architecture(text: str) -> str:
    """Return `text`, or for `auto` the GPU's architecture if it has templates, or else sm_80."""
    if text != "auto":
        return text
    gpu = detect_gpus().default_device
    capability = 10 * gpu.capability[0] + gpu.capability[1] if gpu else 0
    return TEMPLATE_ARCHITECTURES.get(capability, "sm_80")


def _parse_gemm_fields(fields: Mapping[str, str]) -> SheetBuilder:
    arch = _resolve_architecture(fields["arch"])
    request = parse_request(fields["tile"], "MNK", fields["dtype"], arch)
    a_major, b_major = (
        parse_choice(name, "MN" if fields[name].upper() == mode else fields[name], ("K", "MN"))
        for name, mode in (("a-major", "M"), ("b-major", "N"))
    )
    stage_count = parse_count("stages", fields["stages"], _MAX_STAGE_COUNT)
    return partial(
        build_gemm_sheet, plan_gemm(request, GemmOptions((a_major, b_major), stage_count))
    )


def _parse_movement_fields(kind: str, fields: Mapping[str, str]) -> SheetBuilder:
    arch = _resolve_architecture(fields["arch"])
    request = parse_request(fields["tile"], "MN", fields["dtype"], arch)
    options = MovementOptions(
        parse_choice("order", fields["order"], ("row", "column")),
        parse_count("threads", fields["threads"], _MAX_THREAD_COUNT),
    )
    require_valid_movement(kind, request, options)
    return partial(build_copy_sheet if kind == "copy" else build_transpose_sheet, request, options)


_DTYPE_FIELD = TemplateField("dtype", "f16", "TYPE", "The element type, such as f16, f32 or e4m3.")
_ARCH_FIELD = TemplateField(
    "arch",
    "auto",
    "ARCH",
    "sm_80, sm_89, sm_90a, sm_100a or sm_120a. auto is the GPU's, or sm_80 without one.",
)
_GEMM_FIELDS = (
    TemplateField("tile", "128,128,64", "M,N,K", "The extents of the tile."),
    _DTYPE_FIELD,
    _ARCH_FIELD,
    TemplateField("a-major", "K", "K|MN", "The contiguous mode of A."),
    TemplateField("b-major", "K", "K|MN", "The contiguous mode of B."),
    TemplateField("stages", "auto", "N", "The stage count. auto is the most that fit, up to 8."),
)
_MOVEMENT_FIELDS = (
    TemplateField("tile", "64,64", "M,N", "The extents of the tile."),
    _DTYPE_FIELD,
    _ARCH_FIELD,
    TemplateField("order", "row", "row|column", "The source is row-major or column-major."),
    TemplateField("threads", "auto", "N", "The maximum thread count. auto is 128."),
)
TEMPLATES = {
    "gemm": Template(
        "A GEMM tile: its MMA, copies, shared layouts and stages.", _GEMM_FIELDS, _parse_gemm_fields
    ),
    "copy": Template(
        "A coalesced copy through shared memory.",
        _MOVEMENT_FIELDS,
        partial(_parse_movement_fields, "copy"),
    ),
    "transpose": Template(
        "A coalesced transpose through shared memory.",
        _MOVEMENT_FIELDS,
        partial(_parse_movement_fields, "transpose"),
    ),
}
