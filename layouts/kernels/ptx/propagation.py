"""Flow-insensitive propagation of sets from register to register."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def propagate_sets[Member](
    initial_sets: Mapping[str, frozenset[Member]], edges: Sequence[tuple[str, str]]
) -> dict[str, frozenset[Member]]:
    """Return `initial_sets` at the fixed point where each target's set includes its source's.

    `edges` holds (target, source) pairs of register names. A name that no member reaches is absent.
    """
    sets, has_changed = dict(initial_sets), bool(initial_sets)
    while has_changed:
        has_changed = False
        for target, source in edges:
            members = sets.get(target, frozenset())
            if not sets.get(source, frozenset()) <= members:
                sets[target], has_changed = members | sets[source], True
    return sets
