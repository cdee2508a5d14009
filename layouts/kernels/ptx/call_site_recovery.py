"""Recovers the call site of a memory access whose `.loc` does not identify it.

nvcc emits the inlined-at chain of inlined code once. The copies made by loop unrolling name only a
library line, which many user lines may call. Such a copy computes its address from the same
registers as its original, so the two are matched by their address dependencies.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from layouts.kernels.ptx.instructions import AddressOperand, Instruction, get_register_names

_MAX_ANCESTOR_COUNT = 300  # registers per address
_WEIGHT_DECAY = 0.5


def recover_call_sites(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Return `body` with the best-matching debug location on each ambiguous access."""
    file_counts = Counter(
        instruction.debug_location.frames[-1].file
        for instruction in body
        if instruction.debug_location.frames
    )
    user_file = max(file_counts, key=file_counts.__getitem__, default=None)
    accesses = {
        index: instruction
        for index, instruction in enumerate(body)
        if instruction.debug_location.frames
        and any(isinstance(operand, AddressOperand) for operand in instruction.operands)
    }
    unresolved_indices = {
        index
        for index, access in accesses.items()
        if access.debug_location.is_ambiguous or access.debug_location.frames[-1].file != user_file
    }
    dependencies: dict[str, set[str]] = {}
    for instruction in body if unresolved_indices else ():
        for name in filter(None, instruction.results):
            dependencies.setdefault(name, set()).update(get_register_names(instruction.sources))

    @functools.cache
    def compute_ancestor_weights(names: tuple[str, ...]) -> dict[str, float]:
        """Weight the registers that `names` depend on, decaying with def-use distance."""
        weights = dict.fromkeys(worklist := [*names], 1.0)
        for name in worklist:
            new_names = (
                sorted(dependencies.get(name, set()) - weights.keys())
                if len(weights) < _MAX_ANCESTOR_COUNT
                else []
            )
            weights |= dict.fromkeys(new_names, weights[name] * _WEIGHT_DECAY)
            worklist += new_names
        return weights

    def get_address_ancestors(access: Instruction) -> dict[str, float]:
        addresses = (operand for operand in access.operands if isinstance(operand, AddressOperand))
        return compute_ancestor_weights(tuple(get_register_names(addresses)))

    # For each mnemonic and innermost frame, the first access from each call site is the original:
    # it follows the complete inlined-at chain.
    originals: dict[object, dict[object, int]] = {}
    for index, instruction in accesses.items():
        if (
            not instruction.debug_location.is_discontinuous
            and (frames := instruction.debug_location.frames)[-1].file == user_file
        ):
            originals.setdefault((instruction.mnemonic, frames[0]), {}).setdefault(frames, index)

    latest_copies: dict[int, int] = {}  # index of an original -> index of its most recent copy

    def assign_call_site(index: int, access: Instruction) -> Instruction:
        """Return `access` with the debug location of the most similar original, if any."""
        candidates = [
            *originals.get((access.mnemonic, access.debug_location.frames[0]), {}).values()
        ]
        if not candidates or index in candidates:
            return access
        # Ancestors common to all candidates, such as the thread index, distinguish nothing.
        common_ancestors = set(ancestors := get_address_ancestors(access)).intersection(
            *(get_address_ancestors(body[candidate]) for candidate in candidates)
        )
        distinct_ancestors = {
            name: weight for name, weight in ancestors.items() if name not in common_ancestors
        }

        def compute_similarity(original: int) -> tuple[float, bool, int]:
            """Rank `original` by common ancestors, by preceding `access`, then by proximity."""
            ancestor_sets = (
                get_address_ancestors(body[instance])
                for instance in (original, latest_copies.get(original, original))
            )
            similarity = max(
                sum(weight * weights.get(name, 0) for name, weight in distinct_ancestors.items())
                for weights in ancestor_sets
            )
            return similarity, original < index, -abs(index - original)

        latest_copies[best_original := max(candidates, key=compute_similarity)] = index
        return replace(
            access,
            debug_location=body[best_original].debug_location._replace(
                is_ambiguous=len(candidates) > 1
            ),
        )

    return tuple(
        assign_call_site(index, instruction) if index in unresolved_indices else instruction
        for index, instruction in enumerate(body)
    )
