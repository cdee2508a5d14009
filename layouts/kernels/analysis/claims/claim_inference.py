"""Inference of a claim for each output: a formula that fits the recorded cells."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from layouts.core.errors import LayoutError
from layouts.core.table import sort_unique
from layouts.formulas.formula import as_term, make_variable
from layouts.kernels.analysis.claims.claim import Claim, ParsedClaim, TensorReference
from layouts.kernels.analysis.claims.claim_verifier import VERDICT_MATCH, compute_verdicts
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowSlicer
from layouts.kernels.analysis.provenance.kernel_provenance import KernelProvenance, TensorOutput
from layouts.kernels.analysis.provenance.value_flags import NON_POLYNOMIAL, OPAQUE, UNINITIALIZED
from layouts.kernels.analysis.tensor_elements import AllocatedTensor
from layouts.kernels.simulator.memory_map import REGION_BITS

_SAMPLE_COUNT = 4
_OUTPUT_INDEX_NAMES, _SUMMATION_INDEX_NAMES = "mnlpqrstuvw", "kjdefghabcxyz"


def _assign_index_names(tensor: AllocatedTensor) -> list[str]:
    """Return an index name for each mode of the output `tensor`, or "0" for a mode of extent 1."""
    names = iter(_OUTPUT_INDEX_NAMES)
    return [next(names, "0") if extent > 1 else "0" for extent in tensor.extents]


def _make_reference(tensor: AllocatedTensor, index_names: Sequence[str]) -> TensorReference:
    """Return `tensor` indexed by the variables `index_names`, of which "0" is the constant."""
    indices = (as_term(0) if name == "0" else make_variable(name) for name in index_names)
    return TensorReference(tensor.name, tuple(indices))


def _format_reference(reference: TensorReference) -> str:
    return f"{reference.name}[{','.join(str(index.token) for index in reference.indices)}]"


def _infer_factors(
    provenance: KernelProvenance, tensor: AllocatedTensor, output: TensorOutput
) -> list[TensorReference]:
    """Return the indexed inputs, such as `A[m,k]`, on which sampled cells of `output` depend.

    Each mode of an input must either equal an index of the output, or be used over its whole
    extent. Return [] otherwise.
    """
    sample_indices = np.random.default_rng(0).integers(len(output.cell_indices), size=_SAMPLE_COUNT)
    output_coordinates = tensor.compute_coordinates(output.cell_indices[sample_indices])
    output_names, summed_extents, factors = _assign_index_names(tensor), list[int](), []
    slicer = DataflowSlicer(provenance)
    sample_inputs = [*map(slicer.find_input_addresses, output.node_ids[sample_indices].tolist())]
    for region in provenance.input_regions:
        region_inputs = [
            addresses[addresses >> REGION_BITS == region] for addresses in sample_inputs
        ]
        if not any(map(len, region_inputs)):
            continue
        input_tensor = next(
            (other for other in provenance.tensors.typed_tensors if other.region == region), None
        )
        # A claim can refer to a tensor only by an identifier.
        if input_tensor is None or not input_tensor.name.isidentifier():
            return []
        cell_indices = [*map(input_tensor.compute_cell_indices, region_inputs)]
        if any(not len(sample_cells) or sample_cells.min() < 0 for sample_cells in cell_indices):
            return []
        indices: list[str] = []
        for extent, sample_mode_indices in zip(
            input_tensor.extents,
            zip(*map(input_tensor.compute_coordinates, cell_indices), strict=True),
            strict=True,
        ):
            distinct_by_sample = [sort_unique(mode_indices) for mode_indices in sample_mode_indices]
            matching_names = (
                output_names[position]
                for position, output_indices in enumerate(output_coordinates)
                if tensor.extents[position] == extent
                and all(
                    actual.tolist() == [expected]
                    for actual, expected in zip(distinct_by_sample, output_indices, strict=True)
                )
            )
            if name := next(
                (candidate for candidate in matching_names if candidate not in indices),
                "0" * (extent == 1),
            ):
                indices.append(name)
            elif all(len(distinct_indices) == extent for distinct_indices in distinct_by_sample):
                free_positions = [
                    position
                    for position, summed_extent in enumerate(summed_extents)
                    if summed_extent == extent and _SUMMATION_INDEX_NAMES[position] not in indices
                ]
                summed_extents += [] if free_positions else [extent]
                indices.append(
                    _SUMMATION_INDEX_NAMES[
                        free_positions[0] if free_positions else len(summed_extents) - 1
                    ]
                )
            else:
                return []
        factors.append(_make_reference(input_tensor, indices))
    return factors


def infer_claims(provenance: KernelProvenance) -> Iterator[str]:
    """Yield, for each output, the first product, sum or `<-` claim that all written cells match."""
    for name, output in provenance.outputs.items():
        tensor = provenance.tensors.get_tensor(name)
        value_flags = provenance.value_flags[output.node_ids]
        if (
            not len(value_flags)
            or (value_flags & (OPAQUE | UNINITIALIZED)).any()
            or tensor.element_bits < 8
            or not name.isidentifier()
        ):
            continue
        with contextlib.suppress(LayoutError, IndexError):  # more modes than index names
            factors = tuple(_infer_factors(provenance, tensor, output))
            left = _make_reference(tensor, _assign_index_names(tensor))
            forms = [] if (value_flags & NON_POLYNOMIAL).any() else [("=", " * "), ("=", " + ")]
            for relation, separator in [*forms, ("<-", ", ")] if factors else ():
                text = f"{_format_reference(left)} {relation} " + separator.join(
                    map(_format_reference, factors)
                )
                terms = (factors,) if separator == " * " else tuple((factor,) for factor in factors)
                claim = Claim(ParsedClaim(text, left, relation == "=", terms), provenance.tensors)
                if (compute_verdicts(provenance, claim).codes == VERDICT_MATCH).all():
                    yield text
                    break
