"""The parameters of a template, their validation, and the search for the nearest valid tile."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from layouts.core.architectures import ARCHITECTURES, parse_compute_capability
from layouts.core.dtypes import DType, require_dtype
from layouts.core.errors import LayoutError

TEMPLATE_ARCHITECTURES = {
    80: "sm_80",
    86: "sm_86",
    87: "sm_87",
    89: "sm_89",
    90: "sm_90a",
    100: "sm_100a",
    120: "sm_120a",
    121: "sm_121a",
}
MATRIX_EXTENT = 4096  # of each mode of the global matrices in a sheet
_SUGGESTED_EXTENTS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024)


class TemplateRequest(NamedTuple):
    """The parameters that all templates have. `capability` is 90 for sm_90a."""

    tile: tuple[int, ...]
    dtype: DType
    capability: int

    @property
    def arch(self) -> str:
        return TEMPLATE_ARCHITECTURES[self.capability]

    @property
    def max_shared_bytes(self) -> int:
        return ARCHITECTURES[self.capability].max_shared_bytes

    def format_flags(self) -> str:
        return f"--tile {','.join(map(str, self.tile))} --dtype {self.dtype} --arch {self.arch}"


def parse_request(tile: str, mode_names: str, dtype: str, arch: str) -> TemplateRequest:
    """Return the request for the texts `tile`, `dtype` and `arch`, or raise LayoutError.

    `tile` has one extent for each letter of `mode_names`, as in 128,128,64 or 128x128x64.
    """
    extents = re.split(r"\s*[,xX]\s*", tile.strip().removeprefix("(").removesuffix(")").strip())
    if len(extents) != len(mode_names) or not all(
        re.fullmatch(r"[0-9]{1,4}", extent) and 0 < int(extent) <= MATRIX_EXTENT
        for extent in extents
    ):
        raise LayoutError(
            f"the tile must be {','.join(mode_names)}: {len(mode_names)} integers from 1 to "
            f"{MATRIX_EXTENT}, not {tile!r}"
        )
    capability = parse_compute_capability(arch)
    if capability not in TEMPLATE_ARCHITECTURES:
        raise LayoutError(
            f"no template exists for {arch}; use one of "
            + ", ".join(TEMPLATE_ARCHITECTURES.values())
        )
    return TemplateRequest(tuple(map(int, extents)), require_dtype(dtype), capability)


def parse_choice(name: str, text: str, choices: tuple[str, ...]) -> str:
    """Return the one of `choices` that equals `text` in any case. `name` is for the error."""
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise LayoutError(f"{name} must be {' or '.join(choices)}, not {text!r}")


def parse_count(name: str, text: str, maximum: int) -> int | None:
    """Return `text` as an integer from 1 to `maximum`, or None if it is `auto` or empty."""
    if text in ("", "auto"):
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= maximum:
        raise LayoutError(f"{name} must be auto or an integer from 1 to {maximum}, not {text!r}")
    return int(text)


def _iter_nearby_tiles(tile: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Return an iterator over tiles, sorted by the ratios of their extents to those of `tile`."""

    def list_extents(extent: int) -> list[int]:
        rounded = ((extent // step + offset) * step for step in (16, 32, 64) for offset in (0, 1))
        return sorted({extent, *_SUGGESTED_EXTENTS, *filter(None, rounded)})

    def compute_distance(candidate: tuple[int, ...]) -> float:
        # The constant term favors a change to fewer modes.
        return sum(
            abs(math.log2(new / old)) + 0.25
            for new, old in zip(candidate, tile, strict=True)
            if new != old
        )

    return iter(sorted(itertools.product(*map(list_extents, tile)), key=compute_distance))


def find_nearest_tile(
    request: TemplateRequest, validate: Callable[[TemplateRequest], object]
) -> TemplateRequest | None:
    """Return `request` with the nearest tile for which `validate` raises no LayoutError."""
    for tile in _iter_nearby_tiles(request.tile):
        try:
            validate(candidate := request._replace(tile=tile))
        except LayoutError:
            continue
        return candidate
    return None
