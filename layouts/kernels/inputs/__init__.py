"""Builds kernel launches from each kind of input: DSL scripts, CUDA files and `--param` values."""
