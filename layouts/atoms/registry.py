"""The registry of MMA, copy and shared-memory layout atoms, keyed by C++ name."""

from __future__ import annotations

import re
from collections.abc import Iterator

from layouts.atoms.copy_atoms import iter_copy_atoms
from layouts.atoms.mma_atoms import iter_mma_atoms
from layouts.atoms.traits import AtomEntry, make_constant_builder, make_dsl_enum


def _iter_smem_atoms() -> Iterator[AtomEntry]:
    """Yield an entry for each `Layout_<kind>_Atom` shared-memory layout."""
    hopper_variants = [
        f"{major}_{width}" for major in ("K", "MN") for width in ("INTER", "SW32", "SW64", "SW128")
    ]
    for kind in [*hopper_variants, "MN_SW128_32B"]:
        module, architecture = (
            ("warpgroup", "sm_90") if kind in hopper_variants else ("tcgen05", "sm_100a")
        )
        build_traits = make_constant_builder(make_dsl_enum(f"{module}.SmemLayoutAtomKind.{kind}"))
        example = "<half_t>" if kind in hopper_variants else "<float>"
        yield AtomEntry(
            f"Layout_{kind}_Atom",
            "smem",
            "shared-memory layout",
            architecture,
            build_traits,
            example,
        )


ATOMS = {
    entry.name: entry
    for iter_family in (iter_mma_atoms, iter_copy_atoms, _iter_smem_atoms)
    for entry in iter_family()
}


def find_atom(name: str) -> AtomEntry | None:
    """Return the registry entry for `name`, or None.

    `MMA_64x...` (from `SM90::GMMA::MMA_64x...`) is an alias of `SM90_64x...`.
    """
    return ATOMS.get(name) or ATOMS.get(re.sub("^MMA_64x", "SM90_64x", name))


def search_atoms(query: str = "") -> list[AtomEntry]:
    """Return the entries whose name, family or architecture contains every word of `query`.

    Entries that are not `is_listed` are returned only if no listed entry matches.
    """
    search_terms = query.lower().split()

    def is_match(entry: AtomEntry) -> bool:
        return all(
            term in f"{entry.name} {entry.family} {entry.architecture}".lower()
            for term in search_terms
        )

    matching_entries = list(filter(is_match, ATOMS.values()))
    return [entry for entry in matching_entries if entry.is_listed] or matching_entries
