"""The command-line interface of `cute-inspect`."""

import atexit
import gc
import os


def main() -> None:
    """Configure the interpreter for a fast start, and run the command line."""
    # Nothing here uses BLAS, and starting its threads is a large part of NumPy's import time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports allocate many objects and no garbage, so a high GC threshold cuts startup time by a
    # tenth. Freezing the objects at exit skips the interpreter's final collection.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from inspector.cli.commands import run_cli

    run_cli()
