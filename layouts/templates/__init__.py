"""Generators of commented sheets for a GEMM, a copy and a transpose, whose checks all pass."""
