"""Claims about a kernel's output: their syntax, and the input elements that they require."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core import limits
from layouts.core.arrays import AddressArray, IndexArray
from layouts.core.errors import LayoutError
from layouts.core.table import IntArray, sort_unique
from layouts.formulas.arithmetic import BoundedValue, UndefinedOperationError, compute_bounds
from layouts.formulas.formula import Term, as_term
from layouts.kernels.analysis.provenance.polynomial_hash import compute_input_hashes
from layouts.kernels.analysis.tensor_elements import AllocatedTensor, GlobalTensors, TensorElement
from layouts.kernels.simulator.memory_map import REGION_BITS
from layouts.sheets.evaluator import SheetEvaluator
from layouts.syntax.brackets import scan_line
from layouts.syntax.normalize import normalize_text
from layouts.syntax.parser import parse_expression

_ACCESS_PATTERN = r"([^\W\d]\w*)\s*\[([^][]*)\]"
_NUMBER_PATTERN = r"\d+\.?\d*(?:[eE][-+]?\d+)?"
_SYNTAX_HINT = "write it as 'C[m,n] = A[m,k] * B[n,k]', or as 'O[q,e] <- Q[q,d], K[j,d], V[j,e]'"
# The addresses of the factors of one product.
FactorAddresses = tuple[int, ...]


class TensorReference(NamedTuple):
    """A tensor in the text of a claim: its name, and a formula for each index."""

    name: str
    indices: tuple[Term, ...]


def _parse_reference(name: str, text: str) -> TensorReference:
    """Parse `text`, the comma-separated index formulas of the tensor `name`."""
    indices = []
    for index_text in text.split(",") if text.strip() else ():
        source = scan_line(normalize_text(index_text), "[", "").code.rstrip("; ")
        variables = tuple(re.findall(r"\b[^\W\d]\w*", source))
        evaluator = SheetEvaluator(BLOCKING_CONTEXT, {}, {}, {}, lambda_parameters=variables)
        try:
            index = evaluator.evaluate_node(parse_expression(source)).value
        except LayoutError:
            index = None
        if not isinstance(index, int | Term):
            raise LayoutError(
                f"the index {index_text.strip()!r} of {name}[{text}] is not an integer expression"
            )
        indices.append(as_term(index))
    return TensorReference(name, tuple(indices))


@dataclass(frozen=True)
class ParsedClaim:
    """A claim that is not yet bound to a kernel's tensors.

    `terms` has the factors of each term on the right. A claim with a `callback` has no `terms`, and
    no indices in `left`.
    """

    text: str
    left: TensorReference
    is_exact: bool = True  # True for `=`, False for `<-`
    terms: tuple[tuple[TensorReference, ...], ...] = ()
    callback: Callable[..., Any] | None = None


def _reject_repeated_terms(products: Sequence[Sequence[tuple[str, str]]]) -> None:
    """Raise LayoutError if a term occurs more than once in `products`.

    Compilers emit the same code for `x + x` and `2 * x`, so a kernel cannot distinguish them.
    """
    factor_texts = (
        sorted(f"{name}[{index_text.replace(' ', '')}]" for name, index_text in product)
        for product in products
    )
    for text, count in Counter(map(" * ".join, factor_texts)).items():
        if text and count > 1:
            raise LayoutError(
                f"{text} is added {count} times; write it once, since coefficients are ignored"
            )


def parse_claim(text: str) -> ParsedClaim:
    """Parse `text` such as 'C[m,n] = A[m,k] * B[n,k]', or raise LayoutError."""
    limits.require_cell_limit(len(text), limits.MAX_STATEMENT_LENGTH, "a claim")
    text = " ".join(text.replace("←", "<-").split())
    if not (match := re.fullmatch(rf"{_ACCESS_PATTERN}\s*(==?|<-)(.*)", text)):
        raise LayoutError(f"{text!r} is not a claim: {_SYNTAX_HINT}")
    is_exact, references = match[3] != "<-", re.findall(_ACCESS_PATTERN, match[4])
    skeleton = re.sub(_NUMBER_PATTERN, "1", re.sub(_ACCESS_PATTERN, "T", match[4])).replace(" ", "")
    if not references or not re.fullmatch(
        r"-?[T1]([-+*][T1]|/1)*" if is_exact else r"T(,T)*", skeleton
    ):
        raise LayoutError(f"the right side of {text!r} has invalid syntax: {_SYNTAX_HINT}")
    factors, term_skeletons = iter(references), filter(None, re.split(r"[-+,]", skeleton))
    products = [
        [*itertools.islice(factors, term_skeleton.count("T"))] for term_skeleton in term_skeletons
    ]
    if is_exact:
        _reject_repeated_terms(products)
    terms = tuple(
        tuple(_parse_reference(*reference) for reference in product) for product in products
    )
    left = _parse_reference(match[1], match[2])
    index_names = [index.token for index in left.indices if index.variables]
    if any(index.operands for index in left.indices) or len(set(index_names)) < len(index_names):
        raise LayoutError(
            f"each index on the left side of {text!r} must be a distinct variable or an integer"
        )
    return ParsedClaim(text, left, is_exact, terms)


def make_callback_claim(name: str, callback: Callable[..., Any]) -> ParsedClaim:
    """Return a claim on tensor `name`, whose terms `callback` returns for each coordinate."""
    text = f"{name} = {getattr(callback, '__name__', 'a callback')}(...)"
    return ParsedClaim(text, TensorReference(name, ()), callback=callback)


class ClaimFactor(NamedTuple):
    """A factor of a claim, bound to a tensor, with one index formula per mode."""

    tensor: AllocatedTensor
    indices: tuple[Term, ...]

    @property
    def variables(self) -> list[str]:
        return [*dict.fromkeys(name for index in self.indices for name in index.variables)]

    def tabulate_addresses(self, values: Mapping[str, IntArray]) -> AddressArray:
        """Return the addresses for all combinations of `values`, with one axis per variable.

        An out-of-bounds element has address 0.
        """
        variable_values = [values[name] for name in self.variables]
        limits.require_cell_limit(
            math.prod(map(len, variable_values)), limits.MAX_CLAIM_CELLS, "a factor of a claim"
        )
        return self.evaluate_addresses(
            dict(zip(self.variables, map(compute_bounds, np.ix_(*variable_values)), strict=True))
        )

    def evaluate_addresses(self, bindings: Mapping[str, BoundedValue]) -> AddressArray:
        """Return the addresses at the variable values in `bindings`, or 0 where out of bounds."""
        try:
            return self.tensor.compute_addresses(
                [np.asarray(index.evaluate_with(bindings)) for index in self.indices]
            )
        except UndefinedOperationError as fault:
            raise LayoutError(f"in an index of {self.tensor.name}: {fault.cause}") from None


def _bind_factor(reference: TensorReference, tensors: GlobalTensors) -> ClaimFactor:
    tensor = tensors.get_tensor(reference.name)
    return ClaimFactor(tensor, tuple(tensor.pad_indices(reference.indices, as_term(0))))


class Claim:
    """A claim bound to one kernel's tensors.

    A cell index is a position in `output` in row-major order. The claim covers the cells that match
    the constant indices on its left side.
    """

    def __init__(self, parsed: ParsedClaim, tensors: GlobalTensors) -> None:
        self.text, self.is_exact = parsed.text, parsed.is_exact
        self.tensors, self.callback = tensors, parsed.callback
        self.output = tensors.get_tensor(parsed.left.name)
        self.left_indices = () if self.callback else _bind_factor(parsed.left, tensors).indices
        self.terms = [
            [_bind_factor(reference, tensors) for reference in term] for term in parsed.terms
        ]
        self.input_regions = {factor.tensor.region for term in self.terms for factor in term}
        self._summation_ranges = [*map(self._infer_summation_ranges, self.terms)]
        self._fixed_indices = {
            mode: index.token
            for mode, index in enumerate(self.left_indices)
            if isinstance(index.token, int)
        }
        self.output.validate_coordinate(
            [self._fixed_indices.get(mode, 0) for mode in range(len(self.output.extents))]
        )

    @property
    def cell_count(self) -> int:
        """The number of cells that the claim covers."""
        return math.prod(
            extent
            for mode, extent in enumerate(self.output.extents)
            if mode not in self._fixed_indices
        )

    def compute_positions(self, cell_indices: IndexArray) -> IndexArray:
        """Return the position of each of `cell_indices` among the covered cells, or else -1."""
        coordinates, extents = self.output.compute_coordinates(cell_indices), self.output.extents
        positions = np.zeros(len(cell_indices), np.int64)
        covered_mask = np.ones(len(cell_indices), bool)
        for mode, indices in enumerate(coordinates):
            if mode in self._fixed_indices:
                covered_mask &= indices == self._fixed_indices[mode]
            else:
                positions = positions * extents[mode] + indices
        return np.where(covered_mask, positions, -1)

    def get_coordinate(self, position: int) -> tuple[int, ...]:
        """Return the coordinate of the cell at `position` among the covered cells."""
        free_extents = [
            1 if mode in self._fixed_indices else extent
            for mode, extent in enumerate(self.output.extents)
        ]
        return tuple(
            int(self._fixed_indices.get(mode, index))
            for mode, index in enumerate(np.unravel_index(position, free_extents))
        )

    def _infer_summation_ranges(self, term: Sequence[ClaimFactor]) -> dict[str, IntArray]:
        """Return the range of each variable of `term` that is not on the left side.

        A variable ranges over the extent of a mode whose index is that variable alone. For an exact
        claim, raise LayoutError if there is no such mode, or if their extents differ.
        """
        left_names = {left_index.token for left_index in self.left_indices}
        extents: dict[str, tuple[int, str]] = {}
        for factor in term if self.is_exact else itertools.chain(term, *self.terms):
            for index, extent in zip(factor.indices, factor.tensor.extents, strict=True):
                if index.variables and not index.operands and index.token not in left_names:
                    first_extent, name = extents.setdefault(
                        str(index.token), (extent, factor.tensor.name)
                    )
                    if first_extent != extent and self.is_exact:
                        raise LayoutError(
                            f"the index {index.token} has extent {first_extent} in {name}, "
                            f"but {extent} in {factor.tensor.name}"
                        )
        ranges = {}
        variables = (variable for factor in term for variable in factor.variables)
        for name in dict.fromkeys(name for name in variables if name not in left_names):
            if name not in extents and self.is_exact:
                raise LayoutError(
                    f"the range of {name} is unknown: use {name} alone as an index of some factor"
                )
            # In `K[j % (q + 1), d]`, j ranges over the mode that it indexes.
            indexed_extents = (
                mode_extent
                for term_factor in term
                for mode_index, mode_extent in zip(
                    term_factor.indices, term_factor.tensor.extents, strict=True
                )
                if name in mode_index.variables
            )
            ranges[name] = np.arange(extents[name][0] if name in extents else max(indexed_extents))
        return ranges

    def _bind_left_variables(self, cell_indices: IndexArray) -> dict[str, IntArray]:
        """Return the values of the variables on the left side at `cell_indices`."""
        pairs = zip(self.left_indices, self.output.compute_coordinates(cell_indices), strict=True)
        return {str(index.token): values for index, values in pairs if index.variables}

    def compute_expected_hashes(self, cell_indices: IndexArray) -> IntArray:
        """Return the polynomial hash that the claim requires at each of `cell_indices`."""
        hashes = np.zeros(len(cell_indices), np.uint64)
        if self.callback:
            for position, cell_index in enumerate(cell_indices.tolist()):
                product_hashes = [
                    compute_input_hashes(np.array(product)).prod(keepdims=True)
                    for product in self.expand_products(cell_index)
                ]
                hashes[position] = np.sum(product_hashes, dtype=np.uint64)
            return hashes
        left_values = {
            variable: np.unique(variable_values, return_inverse=True)
            for variable, variable_values in self._bind_left_variables(cell_indices).items()
        }
        for term, ranges in zip(self.terms, self._summation_ranges, strict=True):
            values = {
                name: variable_values for name, (variable_values, _) in left_values.items()
            } | ranges
            axes = {name: axis for axis, name in enumerate(values)}
            output_variables = [
                name for name in left_values if any(name in factor.variables for factor in term)
            ]
            cell_count = math.prod(len(values[name]) for name in output_variables)
            limits.require_cell_limit(cell_count, limits.MAX_CLAIM_CELLS, "the output of a claim")
            operands: list[Any] = []
            for factor in term:
                operands += (
                    compute_input_hashes(factor.tabulate_addresses(values)),
                    [axes[variable] for variable in factor.variables],
                )
            output_axes = [axes[variable] for variable in output_variables]
            table = np.einsum(*operands, output_axes, optimize=True) if term else 1
            hashes += np.asarray(table, np.uint64)[
                tuple(left_values[name][1] for name in output_variables)
            ]
        return hashes

    def expand_products(self, cell_index: int) -> list[FactorAddresses]:
        """Return the factor addresses of each product at `cell_index`, in the order of the indices.

        Products with an out-of-bounds factor are omitted.
        """
        if self.callback:
            return [*self._iter_callback_products(cell_index)]
        products: list[FactorAddresses] = []
        for term, ranges in zip(self.terms, self._summation_ranges, strict=True):
            values = self._bind_left_variables(np.array([cell_index])) | ranges
            limits.require_cell_limit(
                math.prod(map(len, ranges.values())), limits.MAX_CLAIM_CELLS, "a sum in a claim"
            )
            grids = dict(zip(values, np.ix_(*map(range, map(len, values.values()))), strict=True))
            factor_addresses = [
                factor.tabulate_addresses(values)[tuple(grids[name] for name in factor.variables)]
                for factor in term
            ]
            address_tuples = zip(
                *(array.ravel().tolist() for array in np.broadcast_arrays(*factor_addresses)),
                strict=True,
            )
            products += [product for product in address_tuples if all(product)] if term else [()]
        return products

    def _iter_callback_products(self, cell_index: int) -> Iterator[FactorAddresses]:
        """Yield the factor addresses of each product that `callback` returns for `cell_index`."""
        assert self.callback
        result = self.callback(*self.output.get_element(cell_index).coordinate)
        try:
            for term in result if isinstance(result, list) else [result]:
                factors = [term] if isinstance(term[0], str) else term
                yield tuple(
                    self.tensors.get_element(name, coordinate).address
                    for name, *coordinate in factors
                )
        except (TypeError, IndexError):
            raise LayoutError(
                f"the claim's callback returned {result!r:.60}, expected an element ('X', 3), "
                "a product (('A', 0, 1), ('B', 2, 1)), or a list of those"
            ) from None

    def compute_group_keys(self, cell_indices: IndexArray, region: int) -> IntArray:
        """Return a key per cell. Cells with equal keys require the same elements of `region`."""
        if self.callback:
            return cell_indices
        region_variables = {
            name
            for term in self.terms
            for factor in term
            if factor.tensor.region == region
            for name in factor.variables
        }
        keys = np.zeros(len(cell_indices), np.int64)
        for name, values in self._bind_left_variables(cell_indices).items():
            keys = keys * (values.max() + 1) + values if name in region_variables else keys
        return keys

    def compute_singleton_addresses(
        self, cell_indices: IndexArray, region: int
    ) -> AddressArray | None:
        """Return the one address in `region` that each of `cell_indices` must depend on.

        Return None for a callback, or if a cell may require several elements of `region` or none.
        """
        factors = [
            factor for term in self.terms for factor in term if factor.tensor.region == region
        ]
        if len(factors) != 1:  # a claim with a callback has no factors
            return None
        left_values = self._bind_left_variables(cell_indices)
        if set(factors[0].variables) - left_values.keys():
            return None
        bindings = {name: compute_bounds(values) for name, values in left_values.items()}
        return np.broadcast_to(factors[0].evaluate_addresses(bindings), cell_indices.shape)

    def compute_expected_addresses(self, cell_index: int, region: int) -> AddressArray:
        """Return the sorted addresses in `region` on which the cell at `cell_index` must depend."""
        address_arrays = [np.zeros(1, np.int64)]
        if self.callback:
            addresses = np.fromiter(itertools.chain(*self.expand_products(cell_index)), np.int64)
            address_arrays.append(addresses[addresses >> REGION_BITS == region])
        for term, ranges in zip(self.terms, self._summation_ranges, strict=True):
            address_arrays += (
                factor.tabulate_addresses(
                    self._bind_left_variables(np.array([cell_index])) | ranges
                ).ravel()
                for factor in term
                if factor.tensor.region == region
            )
        return sort_unique(np.concatenate(address_arrays))[1:]

    def find_inconsistent_variable(self, elements: Sequence[TensorElement]) -> str | None:
        """Return an index variable that has two values if `elements` are one product, or None."""
        for term in self.terms:
            sorted_elements = sorted(elements, key=lambda candidate: candidate.name)
            factors = sorted(term, key=lambda candidate: candidate.tensor.name)
            if [entry.name for entry in sorted_elements] == [
                entry.tensor.name for entry in factors
            ]:
                bindings: dict[object, int] = {}
                for factor, element in zip(factors, sorted_elements, strict=True):
                    for index, value in zip(factor.indices, element.coordinate, strict=False):
                        is_bare = index.variables and not index.operands
                        if is_bare and bindings.setdefault(index.token, value) != value:
                            return str(index.token)
        return None
