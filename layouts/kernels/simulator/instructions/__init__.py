"""Semantics of the PTX instructions that compute register values."""
