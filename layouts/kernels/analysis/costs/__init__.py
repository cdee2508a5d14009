"""Wavefronts and sectors of each memory access, and a kernel's use of SM resources."""
