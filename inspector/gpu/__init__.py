"""Measurement of shared-memory access costs on the local GPU."""
