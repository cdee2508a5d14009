"""Derivations: the steps of CuTe's definition of an operation, each a sheet expression."""
