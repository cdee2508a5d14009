"""Simulated memory: kernel parameters, known integer values, and access footprints."""
