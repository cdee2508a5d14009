"""TMA tensor maps and tensor-core matrix descriptors, with their legality rules."""
