"""Generators of test inputs: programs, kernels, tiles and key sequences."""
