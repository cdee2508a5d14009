"""Helpers shared by test modules: sheet evaluation and drivers for the CLI and TUI."""
