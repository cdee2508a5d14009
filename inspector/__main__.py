"""The entry point of `python -m inspector`."""

from inspector.cli import main

main()
