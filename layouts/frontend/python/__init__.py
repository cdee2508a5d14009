"""The Python front end: a parser built on the standard `ast` module, and Python's semantics.

No user code is imported or run. `interpreter` is the entry point; the other modules model name
resolution, objects, sequences, operators, builtins and torch tensors.
"""
