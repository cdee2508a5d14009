"""Wrappers for the CUDA toolchain: nvcc, ptxas and C++ symbol demangling."""
