"""The `cute-inspect` program. Its commands and flags are public; its modules are not."""

__version__ = "0.1.0"
