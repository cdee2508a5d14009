"""Code common to Triton's encodings: TTGIR and Gluon syntax, validation, and bases."""

from __future__ import annotations

import dataclasses
import functools
import operator
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.linear_layout import TritonEncoding
from layouts.core.result import Result, make_warning
from layouts.core.table import Table

type Sizes = tuple[int, ...]  # one integer for each dimension of the tensor
type Vectors = tuple[Sizes, ...]
MAX_INDEX_BITS = 40
MAX_TENSOR_RANK = 16


class GluonEncoding(TritonEncoding):
    """The base class of the encodings, whose fields have Gluon's names in Gluon's order.

    `ttgir_keys` maps each TTGIR key to its field name.
    """

    ttgir_name: ClassVar[str]
    gluon_name: ClassVar[str]
    ttgir_keys: ClassVar[dict[str, str]]

    @property
    @abstractmethod
    def natural_shape(self) -> Sizes:
        """The smallest tensor shape that contains the encoding's whole pattern."""

    @abstractmethod
    def build_table(
        self, shape: Sizes, dtype: DType | None, allocation_shape: Sizes = ()
    ) -> Result[Table]:
        """Return the layout of a tensor of `shape` and `dtype` with this encoding.

        `allocation_shape` is the shape of the whole buffer, if `shape` is a subslice of one.
        """

    def build_sample_table(self) -> Result[Table]:
        shape_text = "x".join(map(str, self.natural_shape))
        return self.build_table(self.natural_shape, None).add_notes(
            make_warning(
                f"an encoding has no shape, so it is drawn for {shape_text}; set the shape with "
                f"to_linear_layout(encoding, shape) or tensor<{shape_text}xf16, encoding>"
            )
        )

    def get_explicit_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, keyed by name."""
        field_values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return {field.name: value for field, value in field_values if value != field.default}

    def get_ttgir_fields(self) -> dict[str, Any]:
        """Return the explicit fields, keyed by their TTGIR names."""
        explicit_fields = self.get_explicit_fields()
        return {
            key: explicit_fields[name]
            for key, name in self.ttgir_keys.items()
            if name in explicit_fields
        }

    def __str__(self) -> str:
        assignments = (
            f"{key} = {_format_ttgir_value(value)}"
            for key, value in self.get_ttgir_fields().items()
        )
        return f"#ttg.{self.ttgir_name}<{{{', '.join(assignments)}}}>"

    @property
    def gluon_constructor(self) -> str:
        """The Python expression that constructs this encoding in Gluon."""
        arguments = (
            f"{name}={_format_python_value(value)}"
            for name, value in self.get_explicit_fields().items()
        )
        return f"gl.{self.gluon_name}({', '.join(arguments)})"


def format_as_list(value: object) -> str:
    """Format `value`, with square brackets for tuples at any depth."""
    return f"[{', '.join(map(format_as_list, value))}]" if isinstance(value, tuple) else str(value)


def _format_ttgir_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else format_as_list(value)


def _format_python_value(value: object) -> str:
    return value.gluon_constructor if isinstance(value, GluonEncoding) else format_as_list(value)


def require_condition(condition: object, message: str) -> None:
    """Raise LayoutError with `message` if `condition` is false."""
    if not condition:
        raise LayoutError(message)


def compute_log2(size: int) -> int:
    """Return the base-2 logarithm of `size`, rounded down, or 0 if `size` is below 1."""
    return max(size, 1).bit_length() - 1


def require_powers_of_two(name: str, sizes: Iterable[int]) -> None:
    for size in sizes:
        require_condition(
            size > 0 and size.bit_count() == 1, f"{name} requires powers of two, not {size}"
        )


def require_rank(rank: int, **fields: Sequence[object]) -> None:
    """Raise LayoutError unless `rank` is supported and each of `fields` has `rank` items."""
    require_condition(
        0 < rank <= MAX_TENSOR_RANK,
        f"a tensor must have 1 to {MAX_TENSOR_RANK} dimensions, not {rank}",
    )
    for name, sizes in fields.items():
        require_condition(len(sizes) == rank, f"{name} has rank {len(sizes)}, expected {rank}")


def require_permutation(order: Sizes) -> None:
    require_condition(
        sorted(order) == [*range(len(order))],
        f"the order {format_as_list(order)} is not a permutation",
    )


def require_valid_bases(bases: Vectors) -> None:
    """Raise LayoutError unless `bases` is non-empty, of one rank, and non-negative."""
    require_condition(bases, "a linear layout requires at least one basis")
    for basis in bases:
        require_rank(len(bases[0]), **{f"the basis {format_as_list(basis)}": basis})
        require_condition(min(basis) >= 0, f"the basis {format_as_list(basis)} is negative")


def require_single_cta(cga_layout: Sequence[object]) -> None:
    """Raise LayoutError if `cga_layout` is not empty: multi-CTA layouts are unsupported."""
    require_condition(not cga_layout, "a layout over a multi-CTA cluster is not supported")


def compute_spanned_shape(coordinates: Iterable[Sizes], rank: int) -> Sizes:
    """Return the smallest shape with power-of-two extents that contains `coordinates`."""
    rows = [(0,) * rank, *coordinates]
    return tuple(1 << max(column).bit_length() for column in zip(*rows, strict=True))


def invert_bases(bases: Sequence[int]) -> dict[int, int]:
    """Invert the linear map with `bases` by Gaussian elimination over GF(2).

    The result has one key for each pivot bit, in increasing order, so its length is the rank. If
    the bases span every bit below their highest, each value is the input that produces exactly that
    bit.
    """
    pivot_rows: dict[int, tuple[int, int]] = {}  # highest output bit -> (output, input)
    for bit, output in enumerate(bases):
        input_bits = 1 << bit
        while row := pivot_rows.get(output.bit_length() - 1):
            output, input_bits = output ^ row[0], input_bits ^ row[1]
        if output:
            pivot_rows[output.bit_length() - 1] = output, input_bits
    inverse: dict[int, int] = {}
    for pivot_bit, (output, input_bits) in sorted(pivot_rows.items()):
        lower_inputs = (lower_input for bit, lower_input in inverse.items() if output >> bit & 1)
        inverse[pivot_bit] = functools.reduce(operator.xor, lower_inputs, input_bits)
    return inverse


class BasisAllocator:
    """Allocates the bits of a tensor coordinate as bases, lowest first in each dimension."""

    def __init__(self, rank: int) -> None:
        self.covered_extents = [1] * rank

    def allocate_dimension(self, dim: int, size: int) -> list[Sizes]:
        """Return the bases that multiply the covered extent of `dim` by `size`."""
        start = self.covered_extents[dim]
        self.covered_extents[dim] *= max(size, 1)
        dims = range(len(self.covered_extents))
        return [
            tuple((start << bit) * (axis == dim) for axis in dims)
            for bit in range(compute_log2(size))
        ]

    def allocate_dimensions(
        self, sizes: Sizes, order: Iterable[int], broadcast_dim: int | None = None
    ) -> list[Sizes]:
        """Return the bases for `sizes[dim]` steps along each dimension in `order`.

        The bases along `broadcast_dim` are zero, so those steps replicate the same elements.
        """
        zero = (0,) * len(self.covered_extents)
        bases_by_dim = (
            [zero] * compute_log2(sizes[dim])
            if dim == broadcast_dim
            else self.allocate_dimension(dim, sizes[dim])
            for dim in order
        )
        return [basis for bases in bases_by_dim for basis in bases]

    def fill_shape(self, shape: Sequence[int], order: Iterable[int]) -> list[Sizes]:
        """Return the bases that cover the remainder of `shape`, by the dimensions in `order`."""
        return [
            basis
            for dim in order
            for basis in self.allocate_dimension(dim, shape[dim] // self.covered_extents[dim])
        ]
