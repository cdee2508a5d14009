"""Audits of whole kernels: their inputs, the PTX simulator, and the analyses of its events."""
