"""Fault localization: why a claim fails at its first mismatch, and on which source lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray
from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.kernels.analysis.claims.claim import Claim, FactorAddresses
from layouts.kernels.analysis.claims.claim_verifier import (
    VERDICT_MATCH,
    ElementVerdicts,
    compute_verdicts,
)
from layouts.kernels.analysis.claims.layout_fixes import format_layout_fix
from layouts.kernels.analysis.claims.layout_mismatch import (
    LayoutMismatch,
    OperandUse,
    collect_cluster_uses,
    collect_shared_writes,
    find_layout_mismatch,
    find_misplaced_outputs,
    is_required_in_cluster,
    is_summed_in_order,
    iter_operand_uses,
)
from layouts.kernels.analysis.provenance.dataflow_paths import DataflowSlicer, PathStep, TapeSlice
from layouts.kernels.analysis.provenance.polynomial_expansion import (
    MAX_MONOMIAL_COUNT,
    Monomial,
    expand_monomials,
    trace_moves,
)
from layouts.kernels.analysis.provenance.polynomial_hash import (
    compute_polynomial_hashes,
)
from layouts.kernels.analysis.provenance.tape import (
    ElementwiseOp,
    MoveOp,
    UndefOp,
)
from layouts.kernels.analysis.provenance.value_flags import NON_POLYNOMIAL, UNINITIALIZED
from layouts.kernels.analysis.tensor_elements import TensorElement, format_bounding_box
from layouts.kernels.simulator.memory_map import REGION_BITS

_UNCLAIMED = ", which the claim does not include"


class _FaultDiagnosis(NamedTuple):
    """The parts of a mismatch finding.

    `summary` is a predicate for the output element, such as "is never written". `label` describes
    the line at `span`.
    """

    summary: str
    span: Span | None
    label: str = ""
    related: Sequence[RelatedLocation] = ()
    fix: str | None = None
    witness: dict[str, Any] | None = None


def _label_path(path_steps: Iterable[PathStep], element: TensorElement) -> list[RelatedLocation]:
    """Return a label for each of `path_steps`, the dataflow path of `element`."""
    return [RelatedLocation(step.span, f"path of {element}: {step}") for step in path_steps]


class FaultLocalizer:
    """Explains the mismatch of `claim` at the output coordinate `first_mismatch`.

    `node_id` is the value of that element, or None if nothing writes it.
    """

    def __init__(
        self,
        slicer: DataflowSlicer,
        claim: Claim,
        verdicts: ElementVerdicts,
        first_mismatch: tuple[int, ...],
    ) -> None:
        self.slicer, self.provenance, self.verdicts = slicer, slicer.provenance, verdicts
        self.claim, self.tensors, self.symbolizer = claim, claim.tensors, self.provenance.symbolizer
        self.element = claim.tensors.get_element(claim.output.name, first_mismatch)
        self.cell_index = int(np.ravel_multi_index(first_mismatch, claim.output.extents))
        node_ids = verdicts.node_ids[verdicts.cell_indices == self.cell_index]
        self.node_id = int(node_ids[0]) if len(node_ids) else None
        self._shared_writes_cache: dict[tuple[int, int], list[tuple[int, int]]] = {}

    def build_finding(self, kernel_span: Span) -> tuple[str, Finding]:
        """Return the message for the claim's result, and the mismatch finding.

        The finding is at `kernel_span` if neither the fault nor a store to the output has a line.
        Each source line gets one label, however many instructions it compiles to.
        """
        diagnosis = self._diagnose_mismatch()
        span = (
            diagnosis.span or self._find_global_move_span(self.element.region, True) or kernel_span
        )
        path_steps = self._trace_backwards(self.node_id)[::-1] if self.node_id else ()
        labels_by_line: dict[object, RelatedLocation] = {}
        for label in (*diagnosis.related, *_label_path(path_steps, self.element)):
            if label.span[:2] != span[:2]:
                labels_by_line.setdefault(label.span[:2], label)
        primary_labels = [RelatedLocation(span, diagnosis.label)] if diagnosis.label else []
        witness = {"claim": self.claim.text, "cell": [*self.element.coordinate]}
        return f"the element {diagnosis.summary}", Finding.from_code(
            "mismatch",
            span,
            f"{self.element} {diagnosis.summary}",
            related=(*labels_by_line.values(), *primary_labels),
            witness=witness | (diagnosis.witness or {}),
            fix=diagnosis.fix,
        )

    def _trace_backwards(self, node_id: int, within: TapeSlice | None = None) -> list[PathStep]:
        """Return the steps that lead to `node_id`, earliest first, among the nodes `within`."""
        return self.slicer.build_path_steps(
            self.slicer.slice_backwards(np.array([node_id]), within)
        )

    def _find_global_move_span(self, region: int, is_write: bool) -> Span | None:
        """Return the span of the first store to (`is_write`) or load from `region`, or None."""
        region_moves = (
            op
            for _, op in self.provenance.tape.ops
            if isinstance(op, MoveOp)
            and (op.space, op.is_write, op.addresses[0] >> REGION_BITS)
            == ("global", is_write, region)
        )
        return next((self.symbolizer.get_span(move.instruction) for move in region_moves), None)

    def _format_product(self, addresses: Iterable[int]) -> str:
        """Format the term whose factors are at `addresses`, such as 'A[0,1] * B[2,1]'."""
        return " * ".join(map(str, map(self.tensors.resolve_address, addresses))) or "a constant"

    def _diagnose_mismatch(self) -> _FaultDiagnosis:
        """Diagnose `element`, by the method that suits the claim and the element's value flags."""
        if self.node_id is None:
            label = (
                f"writes {self.element.name}, but never {self.element}"
                if len(self.verdicts.cell_indices)
                else ""
            )
            fix = "make the grid, the store's indices and its predicate cover every element"
            return _FaultDiagnosis("is never written", None, label, fix=fix)
        value_flags = self.provenance.value_flags[self.node_id]
        if value_flags & UNINITIALIZED:
            return self._diagnose_uninitialized(self.node_id)
        if self.claim.is_exact and not value_flags & NON_POLYNOMIAL:
            return self._diagnose_polynomial(self.node_id)
        return self._diagnose_dependencies(self.node_id)

    def _diagnose_uninitialized(self, node_id: int) -> _FaultDiagnosis:
        """Locate the first uninitialized read on which `node_id` depends."""
        tape_slice = self.slicer.slice_backwards(np.array([node_id]))
        for op_index, node_indices in sorted(tape_slice.items()):
            if isinstance(op := self.slicer.ops[op_index][1], UndefOp):
                location = self.symbolizer.symbolize_address(
                    op.space, int(op.addresses[node_indices[0]]), op.instruction
                )
                return _FaultDiagnosis(
                    f"depends on {location.text}, which no thread has written",
                    self.symbolizer.get_span(op.instruction),
                    f"reads {location.text} before any write to it",
                    witness=location.witness,
                )
        return _FaultDiagnosis("depends on memory that no thread has written", None)

    def _diagnose_dependencies(self, node_id: int) -> _FaultDiagnosis:
        """Diagnose `node_id` by its dependency sets: extra or missing inputs, or byte order."""
        set_pairs = []
        for region in sorted({*self.provenance.input_regions, *self.claim.input_regions}):
            sets = self.provenance.get_dependency_sets(region)
            expected = self.claim.compute_expected_addresses(self.cell_index, region)
            set_pairs.append((sets.get_members([int(sets.set_ids[node_id])])[0], expected))
        for actual, expected in set_pairs:
            if len(extra := np.setdiff1d(actual, expected)):
                return self._diagnose_extra_input(node_id, extra, np.setdiff1d(expected, actual))
        for actual, expected in set_pairs:
            if len(missing := np.setdiff1d(expected, actual)):
                summary = f"does not depend on {self._format_elements(missing)}"
                return self._diagnose_missing_term(summary, missing[:1].tolist())
        op = trace_moves(self.provenance, node_id)[1]
        span = self.symbolizer.get_span(op.instruction) if isinstance(op, ElementwiseOp) else None
        label = f"permutes the bytes of {self.element}" if span else ""
        return _FaultDiagnosis("has its bytes in the wrong order", span, label)

    def _diagnose_extra_input(
        self, node_id: int, extra: AddressArray, missing: AddressArray
    ) -> _FaultDiagnosis:
        """Locate the read through which `node_id` depends on the first of `extra`.

        `missing` are the addresses in the same tensor on which it should depend, but does not.
        """
        element = self.tensors.resolve_address(int(extra[0]))
        path_steps = self._trace_backwards(node_id, self.slicer.slice_forwards(element.address))
        reads = [step for step in path_steps if step.action == "reads"]
        # If no output of the cluster needs the element, its global load is the fault.
        if is_required_in_cluster(
            self.provenance, self.claim, self.verdicts, node_id, element.address
        ):
            reads = [step for step in reads if step.space == "shared"] or reads
        contrast = f" instead of {self._format_elements(missing)}" if len(missing) else _UNCLAIMED
        return _FaultDiagnosis(
            f"depends on {self._format_elements(extra)}{contrast}",
            reads[0].span if reads else None,
            f"path of {element}: {reads[0]}" if reads else "",
            _label_path(path_steps, element),
        )

    def _format_elements(self, addresses: AddressArray) -> str:
        """Format the bounding box of `addresses` in the tensor of the first of them."""
        first_element = self.tensors.resolve_address(int(addresses[0]))
        if not first_element.coordinate:
            return str(first_element)
        tensor = self.tensors.get_tensor(first_element.name)
        cell_indices = tensor.compute_cell_indices(addresses)
        return format_bounding_box(
            first_element.name, tensor.compute_coordinates(cell_indices[cell_indices >= 0])
        )

    def _diagnose_missing_term(self, summary: str, addresses: Sequence[int]) -> _FaultDiagnosis:
        """Locate a missing term by the one of its factors' `addresses` whose path ends earliest."""
        if not addresses:  # a constant term has no path
            return _FaultDiagnosis(summary, None)
        paths = [
            (self.slicer.build_path_steps(self.slicer.slice_forwards(address)), address)
            for address in addresses
        ]
        path_steps, address = min(
            paths,
            key=lambda path: (any(step.action == "computes" for step in path[0]), len(path[0])),
        )
        element = self.tensors.resolve_address(address)
        if not path_steps:
            span = self._find_global_move_span(element.region, False)
            label = (
                f"reads {element.name}, but never {element}" if span else f"{element} is never read"
            )
            return _FaultDiagnosis(summary, span, label)
        last_step = next(
            (step for step in reversed(path_steps) if step.action == "computes"), path_steps[-1]
        )
        span, label = last_step.span, f"the path of {element} ends here: {last_step}"
        is_in_shared = (last_step.action, last_step.space) == ("writes", "shared")
        if is_in_shared and (reader_span := self._find_next_reader(element)):
            span, label = reader_span, f"never reads {element} from {last_step.place}"
        return _FaultDiagnosis(summary, span, label, _label_path(path_steps, element))

    def _find_next_reader(self, element: TensorElement) -> Span | None:
        """Return the span of the next move that reads elements written together with `element`."""
        op_index = max(self.slicer.slice_forwards(element.address))
        node_range = self.slicer.ops[op_index][0]
        readers = (
            op
            for _, op in self.slicer.ops[op_index:]
            if isinstance(op, MoveOp)
            and (
                (op.source_node_ids >= node_range.start) & (op.source_node_ids < node_range.stop)
            ).any()
        )
        return next((self.symbolizer.get_span(op.instruction) for op in readers), None)

    def _diagnose_polynomial(self, node_id: int) -> _FaultDiagnosis:
        """Diagnose `node_id` by comparing its monomials with the products of the claim."""
        actual, expected = (
            expand_monomials(self.provenance, node_id),
            self.claim.expand_products(self.cell_index),
        )
        if len(actual) >= MAX_MONOMIAL_COUNT:
            return self._diagnose_dependencies(node_id)
        expected_counts = Counter(tuple(sorted(product)) for product in expected)
        actual_counts = Counter(monomial.sorted_addresses for monomial in actual)
        missing = [*(expected_counts - actual_counts).elements()]
        remaining_counts, extra_indices = expected_counts.copy(), []
        for term_index, monomial in enumerate(actual):
            remaining_counts[monomial.sorted_addresses] -= 1
            extra_indices += [term_index] if remaining_counts[monomial.sorted_addresses] < 0 else []
        if missing and not (extra_indices and actual[extra_indices[0]].factors):
            others = f" and {len(missing) - 1:,} more of its {len(expected):,} terms"
            summary = (
                f"is missing {self._format_product(missing[0])}{others if missing[1:] else ''}"
            )
            return self._diagnose_missing_term(summary, missing[0])
        if not extra_indices:
            return self._diagnose_dependencies(node_id)
        return self._diagnose_extra_term(node_id, actual, expected, extra_indices[0], missing)

    def _diagnose_extra_term(
        self,
        node_id: int,
        actual: Sequence[Monomial],
        expected: Sequence[FactorAddresses],
        term_index: int,
        missing: Sequence[tuple[int, ...]],
    ) -> _FaultDiagnosis:
        """Diagnose `actual[term_index]`, the first monomial in excess of `expected`."""
        extra_term = actual[term_index]
        is_repeated = any(
            tuple(sorted(product)) == extra_term.sorted_addresses for product in expected
        )
        summary = self._describe_extra_term(extra_term, is_repeated, missing)
        output_uses = (
            find_misplaced_outputs(self.provenance, self.claim, self.verdicts, node_id)
            if extra_term.product_op
            else []
        )
        output_use = next(
            (use for use in output_uses if use.expected_address == self.element.address), None
        )
        in_order = is_summed_in_order(actual, expected)
        term_uses = iter_operand_uses(
            [extra_term], expected[term_index:] if in_order else expected, in_order=in_order
        )
        mismatched_uses = [use for use in term_uses if not use.is_correct]
        # Two misindexed factors rarely yield exactly the sum of another output element.
        if (
            output_use
            and output_use.moves
            and (output_use.shared_exchange or len(mismatched_uses) != 1)
        ):
            target = self.tensors.resolve_address(output_use.actual_address)
            summary = f"has the value that belongs in {target}"
            if output_use.shared_exchange:
                return self._diagnose_operand_use(
                    summary, output_use, {self.element.region: output_uses}
                )
            span = self.symbolizer.get_span(output_use.moves[0].op.instruction)
            return _FaultDiagnosis(summary, span, f"stores the value of {target} to {self.element}")
        is_counted_twice = missing and not extra_term.product_op and is_repeated
        if is_counted_twice and not any(use.shared_exchange for use in mismatched_uses):
            return self._diagnose_missing_term(summary, missing[0])
        if mismatched_uses:
            uses_by_region = {
                region: collect_cluster_uses(
                    self.provenance,
                    self.claim,
                    self.verdicts,
                    node_id,
                    region,
                    term_index if in_order else None,
                )
                for region in {factor.address >> REGION_BITS for factor in extra_term.factors}
            }
            faulty_use, cluster_uses = self._rewind_to_faulty_exchange(
                mismatched_uses[-1], uses_by_region
            )
            diagnosis = self._diagnose_operand_use(summary, faulty_use, cluster_uses)
            is_copy = len(actual) == len(extra_term.factors) == 1 and not faulty_use.shared_exchange
            if (output_use or is_copy) and (moves := trace_moves(self.provenance, node_id)[0]):
                store_span = self.symbolizer.get_span(moves[0].op.instruction)
                # Either index may be wrong. The label is dropped if both are on one line.
                store_label = RelatedLocation(
                    store_span, f"stores to {self.element}; check this index too"
                )
                related = (other for other in diagnosis.related if other.span[:2] != store_span[:2])
                return diagnosis._replace(related=[*related, store_label])
            return diagnosis
        op = extra_term.product_op or next(
            (factor.moves[0].op for factor in extra_term.factors if factor.moves), None
        )
        label = (
            f"produces the term {self._format_product(extra_term.sorted_addresses)}" if op else ""
        )
        return _FaultDiagnosis(summary, op and self.symbolizer.get_span(op.instruction), label)

    def _describe_extra_term(
        self, extra_term: Monomial, is_repeated: bool, missing: Sequence[tuple[int, ...]]
    ) -> str:
        """Return the summary for `extra_term`, which the claim includes once if `is_repeated`."""
        product = self._format_product(extra_term.sorted_addresses)
        summary = f"adds {product} again" if is_repeated else f"is computed from {product}"
        if variable := self.claim.find_inconsistent_variable(
            [self.tensors.resolve_address(factor.address) for factor in extra_term.factors]
        ):
            return f"{summary}, whose {variable} indices differ"
        if missing:
            return f"{summary} instead of {self._format_product(missing[0])}"
        return summary if is_repeated else summary + _UNCLAIMED

    def _get_shared_writes(self, use: OperandUse) -> list[tuple[int, int]]:
        """Return the cached result of `collect_shared_writes` for `use`."""
        key = use.actual_address, len(use.moves)
        if key not in self._shared_writes_cache:
            self._shared_writes_cache[key] = collect_shared_writes(self.provenance, use)
        return self._shared_writes_cache[key]

    def _rewind_to_faulty_exchange(
        self, use: OperandUse, uses_by_region: Mapping[int, Sequence[OperandUse]]
    ) -> tuple[OperandUse, Mapping[int, Sequence[OperandUse]]]:
        """Rewind `use` to the last shared tile to which its expected element is also written.

        If there is none, all its exchanges are dropped. The uses of the same region in
        `uses_by_region` are rewound as far.
        """
        region = use.actual_address >> REGION_BITS
        while use.shared_exchange and use.expected_address not in dict(
            self._get_shared_writes(use)
        ):
            use = use.drop_last_exchange()
            uses_by_region = {
                **uses_by_region,
                region: [other_use.drop_last_exchange() for other_use in uses_by_region[region]],
            }
        return use, uses_by_region

    def _diagnose_operand_use(
        self, summary: str, use: OperandUse, uses_by_region: Mapping[int, Sequence[OperandUse]]
    ) -> _FaultDiagnosis:
        """Locate the read that delivers the wrong element for `use`, and infer its layouts.

        `uses_by_region` has the cluster's uses of each tensor.
        """
        symbolizer, instructions = self.symbolizer, [move.op.instruction for move in use.moves]
        actual = self.tensors.resolve_address(use.actual_address)
        expected = self.tensors.resolve_address(use.expected_address)
        related = [
            RelatedLocation(symbolizer.get_span(instruction), f"moves {actual}")
            for instruction in instructions[::-1]
        ] + symbolizer.get_related_frames(*instructions)
        if not (exchange := use.shared_exchange):
            reads = [move.op for move in use.moves if not move.op.is_write]
            span = symbolizer.get_span(reads[-1].instruction) if reads else None
            return _FaultDiagnosis(summary, span, f"reads {actual}, expected {expected}", related)
        read, write = (move.op.instruction for move in exchange)
        read_span, write_span = symbolizer.get_span(read), symbolizer.get_span(write)
        location = symbolizer.symbolize_address("shared", exchange[0].address, read)
        read_label, witness = f"reads {location.text}, expecting {expected}", location.witness
        write_label, fix = f"writes {actual} to {location.text}", None
        mismatches = self._find_layout_mismatches(use, uses_by_region)
        if mismatch := mismatches.pop(actual.region, None):
            witness["written"], witness["read"] = (
                layout.text for layout in mismatch.infer_layouts()
            )
            read_label += f" (layout {witness['read']})"
            write_label += f" (layout {witness['written']})"
            if fix := format_layout_fix(mismatch, exchange, symbolizer):
                fix += self._describe_fix_outcome(mismatch, [*mismatches.values()])
        label = f"{write_label}; {read_label}" if write_span[:2] == read_span[:2] else read_label
        related = [RelatedLocation(write_span, write_label), *related]
        return _FaultDiagnosis(summary, read_span, label, related, fix, witness)

    def _find_layout_mismatches(
        self, use: OperandUse, uses_by_region: Mapping[int, Sequence[OperandUse]]
    ) -> dict[int, LayoutMismatch]:
        """Return the layout mismatch of each region in `uses_by_region` that has one.

        Each is inferred around the first wrong use in its region, or around `use` in its own.
        """
        wrong_uses = {
            region: next((other for other in uses if not other.is_correct), None)
            for region, uses in uses_by_region.items()
        } | {use.actual_address >> REGION_BITS: use}
        mismatches = {
            region: find_layout_mismatch(
                self.tensors.get_tensor(self.tensors.resolve_address(other.expected_address).name),
                other,
                uses_by_region[region],
                self._get_shared_writes(other),
            )
            for region, other in wrong_uses.items()
            if other and other.shared_exchange
        }
        return {region: mismatch for region, mismatch in mismatches.items() if mismatch}

    def _describe_fix_outcome(
        self, mismatch: LayoutMismatch, others: Sequence[LayoutMismatch]
    ) -> str:
        """Return a clause that the claim holds once `mismatch` is fixed, or "" if it does not.

        The clause names the tensors of `others` if those must be fixed too.
        """
        if self._verify_layout_fix([mismatch]):
            return "; the claim then holds"
        if others and self._verify_layout_fix([mismatch, *others]):
            names = " and ".join(other.tensor.name for other in others)
            return f", and likewise {names}; the claim then holds"
        return ""

    def _verify_layout_fix(self, mismatches: Sequence[LayoutMismatch]) -> bool:
        """Return whether the claim holds once all `mismatches` are written as they are read."""
        provenance, claim = self.provenance, self.claim
        if mismatches[0].tensor.region == claim.output.region:
            addresses = claim.output.compute_addresses(
                claim.output.compute_coordinates(self.verdicts.cell_indices)
            )
            inverse = mismatches[0]._replace(
                write_offsets=mismatches[0].read_offsets, read_offsets=mismatches[0].write_offsets
            )
            cell_indices = claim.output.compute_cell_indices(inverse.remap_addresses(addresses))
            return bool(
                (cell_indices >= 0).all()
                and (
                    provenance.polynomial_hashes[self.verdicts.node_ids]
                    == claim.compute_expected_hashes(cell_indices)
                ).all()
            )
        remappings = {mismatch.tensor.region: mismatch.remap_addresses for mismatch in mismatches}
        hashes = compute_polynomial_hashes(provenance.tape, provenance.value_flags, remappings)
        codes = compute_verdicts(provenance, claim, hashes).codes
        return bool((codes == VERDICT_MATCH).all()) and (
            len(codes) == claim.cell_count or not provenance.is_complete
        )


def add_layout_definition(finding: Finding, span: Span, name: str) -> Finding:
    """Return `finding` with a label at `span`, which defines the layout of the tensor `name`."""
    return replace(
        finding, related=(*finding.related, RelatedLocation(span, f"defines the layout of {name}"))
    )
